"""Recurrent layers and Fourier transforms with random arguments."""

import os
import random

import pytest
import torch
from harness import FORMS, Function, check, export
from torch import nn

SEEDS = range(int(os.environ.get("MEMPLAN_SEEDS", "4")))
FLAGS = [[], ["--as-given"], ["--arena-budget", "min"]]


def check_plans(module, inputs, form, folder, tolerance=1e-5):
    program = export(module, inputs, form)
    for flags in FLAGS:
        check(module, inputs, form, folder, tolerance, flags, program)


class WithStates(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, *states):
        return self.layer(x, states[0] if len(states) == 1 else states or None)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", ["LSTM", "GRU", "RNN"])
def test_layers(kind, seed, form, tmp_path):
    draw = random.Random(f"{kind}{seed}")
    torch.manual_seed(seed)
    # Decomposition unrolls the steps.
    steps = draw.choice([1, 2, 3] if form == "core" else [1, 5, 37, 64, 101])
    width, units = draw.choice([1, 5, 24]), draw.choice([3, 16, 21])
    options = {
        name: draw.random() < 0.5 for name in ("bias", "batch_first", "bidirectional")
    }
    more = {
        "LSTM": {"proj_size": draw.choice([0, 2])},
        "GRU": {},
        "RNN": {"nonlinearity": draw.choice(["tanh", "relu"])},
    }[kind]
    layer = getattr(nn, kind)(width, units, draw.randint(1, 3), **options, **more)
    batch = draw.choice([[], [1], [3]])
    shape = [*batch, steps] if layer.batch_first else [steps, *batch]
    inputs = [torch.randn(*shape, width)]
    if draw.random() < 0.5:
        count = layer.num_layers * (1 + layer.bidirectional)
        sizes = [layer.proj_size or units, units][: 2 if kind == "LSTM" else 1]
        inputs += [torch.randn(count, *batch, size) for size in sizes]
    check_plans(WithStates(layer).eval(), inputs, form, tmp_path)


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.bfloat16, 5e-2)]
)
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_layers_of_other_types(kind, dtype, tolerance, tmp_path):
    torch.manual_seed(0)
    layer, x = kind(6, 8, 2).to(dtype), torch.randn(41, 2, 6).to(dtype)
    check_plans(WithStates(layer).eval(), [x], "raw", tmp_path, tolerance)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("kind", ["LSTM", "GRU", "tanh", "relu"])
def test_cells(kind, form, tmp_path):
    torch.manual_seed(0)
    if kind.isupper():
        cell = getattr(nn, f"{kind}Cell")(5, 7)
    else:
        cell = nn.RNNCell(5, 7, kind == "tanh", kind)
    states = [torch.randn(3, 7) for _ in range(2 if kind == "LSTM" else 1)]
    check_plans(WithStates(cell), [torch.randn(3, 5), *states], form, tmp_path)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("seed", SEEDS)
def test_stft(seed, form, tmp_path):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    frame = [400, 512, 9, 2048, 16][seed % 5]
    span = draw.choice([frame, frame - 3, frame // 2])
    window = draw.choice(["hann", "hamming", "blackman", None])
    periodic = draw.random() < 0.5
    options = {
        name: draw.random() < 0.5 for name in ("center", "normalized", "onesided")
    }
    options["hop_length"] = draw.choice([None, 5, 160])
    options["pad_mode"] = draw.choice(["reflect", "constant"])

    def front_end(x):
        taper = window and getattr(torch, f"{window}_window")(span, periodic)
        y = torch.stft(
            x, frame, win_length=span, window=taper, return_complex=True, **options
        )
        scaled = y * y.abs() / 3
        parts = torch.view_as_real(y), y.real, y.imag, torch.view_as_real(y**2)
        return *parts, y[..., :-1].abs() ** 2, scaled.div_(x.abs().sum()).imag

    x = torch.randn(*draw.choice([[], [1], [3]]), 2 * frame + draw.randint(160, 400))
    check_plans(Function(front_end), [x], form, tmp_path)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("norm", [None, "forward", "ortho"])
def test_transforms(norm, form, tmp_path):
    def transforms(x):
        z = torch.view_as_complex(x)
        spectra = [
            torch.fft.rfft(x, dim=1, norm=norm),
            torch.fft.rfft(x[..., 0], 11, norm=norm),
            torch.fft.fft(x[..., 1], 4, 0, norm),
            torch.fft.fft(z, dim=1, norm=norm),
            torch.fft.ifft(z, norm=norm),
            torch.fft.ifft(torch.view_as_complex(x.repeat(1, 1, 150, 1)), norm=norm),
            torch.fft.rfft(x.flatten(), 16000, norm=norm),
        ]
        signals = torch.fft.irfft(z, norm=norm), torch.fft.irfft(z, 5, 1, norm)
        return *map(torch.view_as_real, spectra), *signals, z.angle(), (z * 1e30).abs()

    torch.manual_seed(0)
    check_plans(Function(transforms), [torch.randn(5, 6, 7, 2)], form, tmp_path)
