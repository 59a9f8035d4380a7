"""Each supported family of models, tiny and with random weights."""

import pytest
import timm
import torch
import torchvision.models as vision
import transformers as hf
from harness import FORMS, FirstOutput, check

TEXT = {
    "vocab_size": 97,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
DECODER = {**TEXT, "num_key_value_heads": 2, "use_cache": False}


def text(model, batch=2):
    return FirstOutput(model), torch.randint(97, (batch, 9))


def image(model):
    # Fresh statistics would make every batch norm the identity.
    x = torch.randn(4, 3, 64, 64)
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    model(x)
    return FirstOutput(model), x[:2]


MODELS = {
    "llama": lambda: text(hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER))),
    "qwen2": lambda: text(hf.Qwen2ForCausalLM(hf.Qwen2Config(**DECODER))),
    "qwen3": lambda: text(hf.Qwen3ForCausalLM(hf.Qwen3Config(**DECODER, head_dim=8))),
    # PyTorch 2.16 fails to decompose GPT-2 with a larger batch.
    "gpt2": lambda: text(hf.GPT2LMHeadModel(hf.GPT2Config(**TEXT, use_cache=False)), 1),
    "bert": lambda: text(hf.BertModel(hf.BertConfig(**TEXT))),
    "vit": lambda: image(hf.ViTModel(hf.ViTConfig(**TEXT, image_size=64))),
    "timm_vit": lambda: image(
        timm.create_model("vit_tiny_patch16_224", img_size=64, depth=2)
    ),
    "resnet": lambda: image(vision.ResNet(vision.resnet.BasicBlock, [1, 1, 1, 1], 10)),
    "mobilenet_v2": lambda: image(vision.mobilenet_v2(width_mult=0.25, num_classes=10)),
    "mobilenet_v3": lambda: image(vision.mobilenet_v3_small(num_classes=10)),
    "densenet": lambda: image(vision.DenseNet(4, (2, 2), 8, num_classes=10)),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", MODELS)
def test_model(name, form, tmp_path):
    torch.manual_seed(0)
    model, x = MODELS[name]()
    check(model.eval(), [x], form, tmp_path, 1e-4)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.bfloat16, 5e-2), (torch.float16, 1e-2)]
)
@pytest.mark.parametrize("name", ["llama", "bert", "densenet"])
def test_half_precision(name, dtype, tolerance, form, tmp_path):
    torch.manual_seed(0)
    model, x = MODELS[name]()
    x = x.to(dtype) if x.is_floating_point() else x
    check(model.eval().to(dtype), [x], form, tmp_path, tolerance)
