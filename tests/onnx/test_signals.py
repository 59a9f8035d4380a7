"""Recurrent layers and Fourier transforms with random attributes, against ONNX
Runtime."""

import os
import random

import numpy as np
import pytest
from harness import output_shapes, plan, run, session
from test_peer import save

SEEDS = range(int(os.environ.get("MEMPLAN_SEEDS", "12")))
FLAGS = [[], ["--as-given"], ["--arena-budget", "min"]]
# With how many of alpha and beta each takes.
ACTIVATIONS = {"Relu": 0, "Tanh": 0, "Sigmoid": 0, "Softsign": 0, "Softplus": 0}
ACTIVATIONS |= {"LeakyRelu": 1, "Elu": 1, "ThresholdedRelu": 1}
ACTIVATIONS |= {"Affine": 2, "ScaledTanh": 2, "HardSigmoid": 2}


def compare(folder, inputs, expected, tolerance):
    for flags in FLAGS:
        report = plan(folder / "m.onnx", folder, *flags)
        assert report["opaque_operators"] == []
        assert output_shapes(report) == [y.shape for y in expected]
        for y, wanted in zip(run(folder, inputs), expected, strict=True):
            bound = tolerance * np.abs(wanted).max()
            np.testing.assert_allclose(y, wanted, rtol=0, atol=bound, err_msg=flags)


def noise(draw, *shape, scale=1.0):
    values = np.random.default_rng(draw.getrandbits(32)).standard_normal(shape)
    return np.float32(scale * values)


def activations(draw, op, count):
    # ONNX Runtime's RNN takes an alpha and a beta for each direction.
    known = [name for name, n in ACTIVATIONS.items() if op != "RNN" or n != 1]
    names = draw.choices(known, k=count)
    if op == "RNN":
        names = names[:1] * count
    chosen = {"activations": names}
    for place, key in enumerate(["activation_alpha", "activation_beta"]):
        if values := [draw.uniform(0.2, 0.6) for n in names if ACTIVATIONS[n] > place]:
            chosen[key] = values
    return chosen


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("op", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_recurrent(op, gates, seed, tmp_path):
    draw = random.Random(f"{op}{seed}")
    steps, batch = draw.choice([1, 2, 7, 37, 64, 101]), draw.choice([1, 1, 2, 5])
    width, units = draw.choice([1, 5, 24]), draw.choice([1, 3, 16, 21])
    direction = draw.choice(["forward", "reverse", "bidirectional"])
    ways = 2 if direction == "bidirectional" else 1

    def maybe(*shape):
        return noise(draw, *shape, scale=0.5) if draw.random() < 0.6 else None

    lengths = np.int32([draw.choice([0, steps, draw.randint(1, steps)])] * batch)
    lengths[1:] = [draw.randint(1, steps) for _ in range(batch - 1)]
    inputs = [
        noise(draw, steps, batch, width),
        noise(draw, ways, gates * units, width, scale=0.5 / width**0.5),
        noise(draw, ways, gates * units, units, scale=0.4 / units**0.5),
        maybe(ways, 2 * gates * units),
        lengths if draw.random() < 0.4 else None,
        maybe(ways, batch, units),
    ]
    attributes = {"direction": direction, "hidden_size": units}
    if op == "LSTM":
        inputs += [maybe(ways, batch, units), maybe(ways, 3 * units)]
        attributes["input_forget"] = int(draw.random() < 0.3)
    if op == "GRU":
        attributes["linear_before_reset"] = draw.randint(0, 1)
    # Unbounded activations need a clip, and few steps, to stay finite.
    if steps < 10 and draw.random() < 0.7:
        attributes |= activations(draw, op, ways * max(gates - 1, 1))
    if "activations" in attributes or draw.random() < 0.3:
        attributes["clip"] = 0.9
    results = range(3 if op == "LSTM" else 2)
    wanted = sorted(draw.sample(results, draw.randint(1, len(results))))
    model = tmp_path / "m.onnx"
    given = save(model, op, inputs, len(results), 21, attributes)
    expected = session(model).run(None, given)
    # ONNX Runtime has no layout 1.
    if draw.random() < 0.4:
        attributes["layout"] = 1
        for i in 0, 5, 6:
            if i < len(inputs) and inputs[i] is not None:
                inputs[i] = inputs[i].swapaxes(0, 1).copy()
        states = [state.swapaxes(0, 1) for state in expected[1:]]
        expected = [expected[0].transpose(2, 0, 1, 3), *states]
    given = save(model, op, inputs, wanted, 21, attributes)
    compare(tmp_path, given, [expected[i] for i in wanted], 1e-4)


@pytest.mark.parametrize("seed", SEEDS)
def test_stft(seed, tmp_path):
    draw = random.Random(seed)
    frame = [1, 9, 16, 400, 512, 1031, 1125, 2048][seed % 8]
    hop = draw.choice([1, 7, 160])
    parts = draw.choice([1, 1, 2])
    x = noise(draw, draw.randint(1, 3), frame + draw.randint(0, 12 * hop), parts)
    window = noise(draw, frame) if draw.random() < 0.7 else None
    half = parts == 1 and draw.random() < 0.7
    inputs = [x, np.int64(hop), window, np.int64(frame)]
    given = save(tmp_path / "m.onnx", "STFT", inputs, 1, 17, {"onesided": int(half)})
    # NumPy's transform in f64 is a closer reference than ONNX Runtime's.
    signal = np.float64(x) @ [1, 1j][:parts]
    frames = np.lib.stride_tricks.sliding_window_view(signal, frame, 1)[:, ::hop]
    y = np.fft.fft(frames * (1 if window is None else window))
    y = y[..., : frame // 2 + 1] if half else y
    compare(tmp_path, given, [np.stack([y.real, y.imag], -1)], 3e-6)


@pytest.mark.parametrize("seed", SEEDS)
def test_dft(seed, tmp_path):
    draw = random.Random(seed)
    parts = draw.randint(1, 2)
    x = noise(draw, 2, draw.randint(2, 20), draw.randint(2, 20), parts)
    inverse = draw.randint(0, 1)
    half = int(parts == 1 + inverse and draw.random() < 0.6)
    length = np.int64(draw.randint(2, 24)) if draw.random() < 0.5 else None
    axis = draw.choice([1, 2, -2, -3])
    inputs = [x, length, np.int64(axis)]
    model = tmp_path / "m.onnx"
    given = save(model, "DFT", inputs, 1, 20, {"inverse": inverse, "onesided": half})
    if half and inverse:
        # ONNX Runtime departs from ONNX's reference if it must crop or pad.
        expected = [np.fft.irfft(x @ [1, 1j], length, axis % 4)[..., None]]
    else:
        expected = session(model).run(None, given)
    compare(tmp_path, given, expected, 1e-4)
