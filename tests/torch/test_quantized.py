"""PT2E and torchao exports, against the float simulation that they hold."""

import copy
import json

import pytest
import torch
from harness import FORMS, check, export, memplan, run
from torch import nn
from torch.nn import functional
from torchao import quantization as ao
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86
from torchao.quantization.pt2e.quantizer.embedding_quantizer import EmbeddingQuantizer
from torchao.testing.pt2e import _xnnpack_quantizer as xnnpack
from torchao.utils import unwrap_tensor_subclass
from torchvision.models.mobilenetv2 import InvertedResidual
from torchvision.models.resnet import BasicBlock


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Conv2d(3, 16, 3, padding=1)
        self.inner = nn.Conv2d(16, 16, 3, padding=1)
        self.last = nn.Conv2d(32, 2, 1)

    def forward(self, x):
        skip = self.first(x).relu()
        x = self.inner(functional.max_pool2d(skip, 2)).relu()
        return self.last(
            torch.cat([functional.interpolate(x, scale_factor=2), skip], 1)
        )


def classifier(block):
    stem = nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(inplace=True)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 40)
    return nn.Sequential(*stem, block, *head)


def mlp():
    return nn.Sequential(nn.Linear(64, 96), nn.GELU(), nn.Linear(96, 64, bias=False))


IMAGE = 2, 3, 32, 32
MODELS = {
    "mobile": (lambda: classifier(InvertedResidual(16, 16, 1, 4)), IMAGE),
    "residual": (lambda: classifier(BasicBlock(16, 16)), IMAGE),
    "unet": (UNet, IMAGE),
    "mlp": (mlp, (2, 7, 64)),
}


def for_xnnpack(**options):
    config = xnnpack.get_symmetric_quantization_config(**options)
    return xnnpack.XNNPACKQuantizer().set_global(config)


def for_x86(**options):
    config = x86.get_default_x86_inductor_quantization_config(**options)
    return x86.X86InductorQuantizer().set_global(config)


QUANTIZERS = {
    "per_tensor": for_xnnpack,
    "per_channel": lambda: for_xnnpack(is_per_channel=True),
    "int4": lambda: for_xnnpack(is_per_channel=True, weight_qmin=-8, weight_qmax=7),
    "dynamic": lambda: for_xnnpack(is_per_channel=True, is_dynamic=True),
    "x86": for_x86,
    "x86_dynamic": lambda: for_x86(is_dynamic=True),
}


def converted(module, quantizer, x, **options):
    # The x86 quantiser finds its layers by what only a strict export records.
    program = torch.export.export(module, (x,), strict=True)
    prepared = prepare_pt2e(program.module(), quantizer)
    prepared(x)
    return convert_pt2e(prepared, **options)


def compare(floats, quantized, x, form, folder):
    """A rounding that falls the other way spreads, but stays below the error of
    quantising itself."""
    with torch.no_grad():
        wanted = quantized(x)
        noise = (wanted - floats(x)).norm()
    program = export(quantized, [x], form)
    for flags in [], ["--arena-budget=min"], ["--as-given"]:
        error = (torch.tensor(run(program, [x], folder, *flags)[0]) - wanted).norm()
        assert error <= noise / 2, flags
        print(flags, f"{error / noise:.3f}")
    return json.loads(memplan("plan", folder / "m.pt2", "--json"))


@pytest.mark.parametrize("scheme", QUANTIZERS)
@pytest.mark.parametrize("name", MODELS)
def test_pt2e(name, scheme, tmp_path):
    torch.manual_seed(0)
    make, shape = MODELS[name]
    module, x = make().eval(), torch.randn(shape)
    if "dynamic" in scheme and name != "mlp":
        pytest.skip("only linear layers are quantised dynamically")
    fold = scheme != "per_tensor"
    quantized = converted(
        copy.deepcopy(module), QUANTIZERS[scheme](), x, fold_quantize=fold
    )
    form = FORMS[scheme in ("per_channel", "x86_dynamic")]
    report = compare(module, quantized, x, form, tmp_path)
    assert "integer_fusion" in str(report["rewrites"])
    floats = sum(weight.nbytes for weight in module.parameters())
    assert report["weight_bytes"] < floats / 2
    print(name, scheme, report["arena_bytes"], report["weight_bytes"], floats)


def test_an_embedding_dequantises_only_its_rows(tmp_path):
    torch.manual_seed(0)
    module, x = nn.Sequential(nn.Embedding(500, 32)).eval(), torch.randint(500, (2, 5))
    quantized = converted(copy.deepcopy(module), EmbeddingQuantizer(), x)
    assert compare(module, quantized, x, "raw", tmp_path)["arena_bytes"] < 500 * 32


@pytest.mark.parametrize("activations", [False, True])
@pytest.mark.parametrize("granularity", [ao.PerAxis(0), ao.PerGroup(32)])
def test_torchao(granularity, activations, tmp_path):
    torch.manual_seed(0)
    module, x = mlp().eval(), torch.randn(2, 7, 64)
    quantized = copy.deepcopy(module)
    if activations:
        config = ao.Int8DynamicActivationIntxWeightConfig(torch.int4, granularity)
    else:
        config = ao.IntxWeightOnlyConfig(torch.int4, granularity)
    ao.quantize_(quantized, config)
    compare(module, unwrap_tensor_subclass(quantized), x, "core", tmp_path)


@pytest.mark.parametrize(
    "config", [ao.Int8WeightOnlyConfig, ao.Int8DynamicActivationInt8WeightConfig]
)
def test_torchao_int8(config, tmp_path):
    torch.manual_seed(0)
    module, x = mlp().eval(), torch.randn(3, 8, 64)
    quantized = copy.deepcopy(module)
    ao.quantize_(quantized, config())
    compare(module, unwrap_tensor_subclass(quantized), x, "core", tmp_path)


def test_fake_quantisation(tmp_path):
    def fake(x, scales, zeros):
        return (
            torch.fake_quantize_per_tensor_affine(x, 0.03, 7, 0, 127),
            torch.fake_quantize_per_channel_affine(x, scales, zeros, 1, -8, 7),
        )

    torch.manual_seed(0)
    inputs = torch.randn(2, 3, 9), torch.rand(3) / 2, torch.tensor([-2, 0, 3]).int()
    check(fake, inputs, "raw", tmp_path)
