"""Exports tiny models with random weights, by both of PyTorch's exporters.

usage: export.py FOLDER NAME...
Files that are there already are kept.
"""

import sys
import tempfile
from pathlib import Path

import timm
import torch
import torchvision.models as vision
import transformers as hf

TEXT = {
    "vocab_size": 97,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
DECODER = {**TEXT, "num_key_value_heads": 2, "use_cache": False}
WHISPER = {
    "vocab_size": 97,
    "d_model": 32,
    "num_mel_bins": 8,
    "max_source_positions": 12,
    "use_cache": False,
    **dict.fromkeys(["encoder_layers", "decoder_layers"], 1),
    **dict.fromkeys(["encoder_attention_heads", "decoder_attention_heads"], 4),
    **dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim"], 48),
    **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 0),
    "decoder_start_token_id": 0,
}


class FirstOutput(torch.nn.Module):
    def __init__(self, model, keywords=None):
        super().__init__()
        self.model = model
        self.keywords = keywords

    def forward(self, *inputs):
        if self.keywords:
            return self.model(**dict(zip(self.keywords, inputs, strict=True)))[0]
        y = self.model(*inputs)
        return y if torch.is_tensor(y) else y[0]


# Each gives a module, its inputs and the names of their dynamic axes.


def text(model):
    ids = torch.randint(97, (2, 9))
    module = FirstOutput(model, ["input_ids", "attention_mask"])
    return module, (ids, torch.ones_like(ids)), [{0: "batch", 1: "seq"}] * 2


def image(model, axes=("batch", None, "height", "width")):
    # Fresh statistics would make every batch norm the identity.
    x = torch.randn(4, 3, 64, 64)
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    model(x)
    dynamic = {axis: name for axis, name in enumerate(axes) if name}
    return FirstOutput(model), (x[:2],), [dynamic]


def whisper():
    model = hf.WhisperForConditionalGeneration(hf.WhisperConfig(**WHISPER))
    _, tokens, axes = text(model)
    keywords = ["decoder_input_ids", "decoder_attention_mask", "input_features"]
    return (
        FirstOutput(model, keywords),
        (*tokens, torch.randn(2, 8, 24)),
        [*axes, {0: "batch"}],
    )


MODELS = {
    "llama": lambda: text(hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER))),
    "qwen3": lambda: text(hf.Qwen3ForCausalLM(hf.Qwen3Config(**DECODER, head_dim=8))),
    "gpt2": lambda: text(hf.GPT2LMHeadModel(hf.GPT2Config(**TEXT, use_cache=False))),
    "bert": lambda: text(hf.BertModel(hf.BertConfig(**TEXT))),
    "whisper": whisper,
    "vit": lambda: image(hf.ViTModel(hf.ViTConfig(**TEXT, image_size=64)), ["batch"]),
    "timm_vit": lambda: image(
        timm.create_model("vit_tiny_patch16_224", img_size=64, depth=1), ["batch"]
    ),
    "resnet": lambda: image(vision.ResNet(vision.resnet.BasicBlock, [1, 1, 1, 1], 10)),
    "mobilenet_v2": lambda: image(vision.mobilenet_v2(width_mult=0.25, num_classes=10)),
    "mobilenet_v3": lambda: image(vision.mobilenet_v3_small(num_classes=10)),
    "densenet": lambda: image(vision.DenseNet(4, (2, 2), 8, num_classes=10)),
}


def export(model, exporter, shapes, path):
    torch.manual_seed(0)
    module, inputs, axes = MODELS[model]()
    names = [f"x{i}" for i in range(len(inputs))]
    # Opset 23 is the first with Attention, RMSNormalization and RotaryEmbedding.
    options = {
        "dynamo": {"dynamo": True},
        "dynamo23": {"dynamo": True, "opset_version": 23},
        "script": {"dynamo": False},
        "script14": {"dynamo": False, "opset_version": 14},
    }[exporter]
    if shapes == "dynamic" and options["dynamo"]:
        options["dynamic_shapes"] = {"inputs": tuple(axes)}
    elif shapes == "dynamic":
        options["dynamic_axes"] = dict(zip(names, axes, strict=True))
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        torch.onnx.export(
            module.eval(),
            inputs,
            Path(scratch) / path.name,
            input_names=names,
            verbose=False,
            **options,
        )
        # The model comes last, after its external data.
        for file in sorted(Path(scratch).iterdir(), reverse=True):
            file.rename(path.parent / file.name)


def main():
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    for name in sys.argv[2:]:
        path = folder / f"{name}.onnx"
        try:
            if not path.exists():
                export(*name.split("-"), path)
        except Exception as failure:
            print(f"{name}: {failure}", file=sys.stderr)


if __name__ == "__main__":
    main()
