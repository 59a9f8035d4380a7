"""Training steps of small models, and the ways in which users capture one."""

import copy

import torch
import torch.nn.functional as F
import transformers as hf
from harness import as_array, export
from torch.export.experimental import _export_forward_backward
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel
from torchvision.models import resnet


class Loss(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x, labels):
        y = self.model(x)
        logits = y if torch.is_tensor(y) else y[0]
        return F.cross_entropy(logits.flatten(0, -2), labels.flatten())


class Traced(torch.nn.Module):
    """The loss and each parameter's gradient, traced through autograd."""

    def __init__(self, module, inputs):
        super().__init__()
        module = copy.deepcopy(module)
        state = dict(module.named_parameters()) | dict(module.named_buffers())

        def step(tensors, *arguments):
            named = dict(zip(state, tensors, strict=True))
            loss = torch.func.functional_call(module, named, arguments)
            return loss, *torch.autograd.grad(
                loss, [x for x in tensors if x.requires_grad]
            )

        self.graph = make_fx(step, tracing_mode="fake")(list(state.values()), *inputs)
        for i, tensor in enumerate(state.values()):
            self.register_buffer(f"tensor_{i}", tensor.detach())

    def forward(self, *inputs):
        return self.graph(list(self.buffers(recurse=False)), *inputs)


def traced(module, inputs, form="raw"):
    return export(Traced(module, inputs), inputs, form)


# PyTorch 2.16 fails to decompose a view that it traced after flash attention.
def core(module, inputs):
    with sdpa_kernel(SDPBackend.MATH):
        return traced(module, inputs, "core")


def joint(module, inputs):
    return _export_forward_backward(export(copy.deepcopy(module), inputs, "raw"))


CAPTURES = {"traced": traced, "core": core, "joint": joint}


def loss_and_gradients(module, inputs):
    module = copy.deepcopy(module)
    loss = module(*inputs)
    outputs = loss, *torch.autograd.grad(loss, list(module.parameters()))
    return dict(enumerate(map(as_array, outputs)))


def text_step(family, batch=2, **config):
    config = hf.AutoConfig.for_model(
        family,
        vocab_size=97,
        hidden_size=32,
        num_hidden_layers=4,
        num_attention_heads=4,
        max_position_embeddings=128,
        tie_word_embeddings=False,
        use_cache=False,
        initializer_range=0.1,
        **config,
    )
    auto = hf.AutoModelForTokenClassification
    if family != "bert":
        auto = hf.AutoModelForCausalLM
    labels = torch.randint(97, (batch, 128))
    labels[0, :9] = -100
    # Evaluation turns off dropout, whose random numbers are opaque.
    model = Loss(auto.from_config(config)).eval()
    return model, [torch.randint(97, (batch, 128)), labels]


def resnet_step():
    norm = torch.nn.BatchNorm2d
    narrowing = torch.nn.Sequential(torch.nn.Conv2d(8, 16, 1, 2, bias=False), norm(16))
    model = torch.nn.Sequential(
        torch.nn.Conv2d(3, 8, 7, 2, 3, bias=False),
        norm(8),
        torch.nn.ReLU(),
        torch.nn.MaxPool2d(3, 2, 1),
        *(resnet.BasicBlock(8, 8) for _ in range(4)),
        resnet.BasicBlock(8, 16, 2, narrowing),
        torch.nn.AdaptiveAvgPool2d(1),
        torch.nn.Flatten(),
        torch.nn.Linear(16, 10),
    )
    return Loss(model), [torch.randn(4, 3, 48, 48), torch.randint(10, (4,))]


STEPS = {
    "llama": lambda: text_step("llama", intermediate_size=96, num_key_value_heads=2),
    # PyTorch 2.16 fails to make GPT-2's joint graph with a larger batch.
    "gpt2": lambda: text_step("gpt2", batch=1),
    "bert": lambda: text_step("bert", intermediate_size=96, num_labels=97),
    "resnet": resnet_step,
}
