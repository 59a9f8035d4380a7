"""Recurrent layers and Fourier transforms, against their definitions."""

import cmath
import math
from itertools import chain

from aten_writer import FLOAT, Name, argument, aten, write_pt2
from onnx_writer import F32, I64, OnnxTest, graph, info, ints, model, node
from test_onnx_compute import dot, noise, rows, single

MODES = [], ["--as-given"], ["--arena-budget", "min"]


def sigmoid(x):
    return 1 / (1 + math.exp(-x))


def gates(weight, x, count):
    """The product of a flat matrix and a vector, in `count` equal parts."""
    sums = [dot(row, x) for row in rows(weight, len(x))]
    return rows(sums, len(sums) // count)


def lstm(steps, w, r, units):
    """ONNX's, without a bias. Gives each step's output."""
    h, c, outputs = [0.0] * units, [0.0] * units, []
    for x in steps:
        i, o, f, g = (
            [a + b for a, b in zip(*pair, strict=True)]
            for pair in zip(gates(w, x, 4), gates(r, h, 4), strict=True)
        )
        c = [
            sigmoid(f[k]) * c[k] + sigmoid(i[k]) * math.tanh(g[k]) for k in range(units)
        ]
        h = [sigmoid(o[k]) * math.tanh(c[k]) for k in range(units)]
        outputs.append(h)
    return outputs


def scaled(x, factor):
    return x[0], x[1], [factor * value for value in x[2]]


class SignalsTest(OnnxTest):
    def check(self, source, inputs, expected, tolerance=1e-5):
        for flags in MODES:
            actual = self.outputs(source, *inputs, flags=flags)[0]
            error = max(abs(a - b) for a, b in zip(actual, expected, strict=True))
            self.assertLess(error, tolerance * max(map(abs, expected)), flags)

    def pt2(self, call, inputs, **results):
        tensors = {name: (FLOAT, x[1]) for name, x in inputs.items()}
        tensors |= {name: (FLOAT, shape) for name, shape in results.items()}
        call["outputs"] = [argument(Name(name)) for name in results]
        return write_pt2(self.tmp / "m.pt2", list(inputs), [call], "y", tensors)

    def test_an_lstm_runs_both_ways_within_each_length(self):
        # 37 steps are several chunks and a shorter one.
        x, w, r = noise(37, 2, 5), noise(2, 8, 5), scaled(noise(2, 8, 2), 0.3)
        lengths = [37, 20]
        expected = [[[[0.0, 0.0]] * 2 for _ in range(2)] for _ in range(37)]
        for way, weights in enumerate(zip(rows(w[2], 40), rows(r[2], 16), strict=True)):
            for sample, length in enumerate(lengths):
                order = range(length)[:: -1 if way else 1]
                steps = [rows(x[2], 5)[2 * t + sample] for t in order]
                for t, h in zip(order, lstm(steps, *weights, 2), strict=True):
                    expected[t][way][sample] = h
        inputs = [x, w, r, (I64, [2], lengths)]
        source = single(
            "LSTM", inputs, names="x0 x1 x2 - x3", direction="bidirectional"
        )
        self.check(source, inputs, list(chain(*chain(*chain(*expected)))))
        inputs[3] = I64, [2], [38, 1]
        self.outputs(source, *inputs, status=2, says=["longer than the input"])

    def test_a_gru_of_both_readers(self):
        x, w, r = noise(23, 1, 4), noise(6, 4), scaled(noise(6, 2), 0.3)
        h, expected = [0.5, -1.0], []
        first = F32, [1, 1, 2], h
        for step in rows(x[2], 4):
            (xr, xz, xn), (hr, hz, hn) = gates(w[2], step, 3), gates(r[2], h, 3)
            n = [math.tanh(xn[k] + sigmoid(xr[k] + hr[k]) * hn[k]) for k in (0, 1)]
            h = [n[k] + sigmoid(xz[k] + hz[k]) * (h[k] - n[k]) for k in (0, 1)]
            expected += h
        call = aten(
            "gru.input",
            "y",
            input=Name("x"),
            hx=Name("h"),
            params=[Name("w"), Name("r")],
            has_biases=False,
            num_layers=1,
        )
        named = {"x": x, "h": first, "w": w, "r": r}
        source = self.pt2(call, named, y=[23, 1, 2], last=[1, 1, 2])
        self.check(source, named.values(), expected)

        def reordered(weight):
            reset, update, candidate = rows(weight[2], len(weight[2]) // 3)
            return F32, [1, *weight[1]], update + reset + candidate

        inputs = [x, reordered(w), reordered(r), first]
        source = single("GRU", inputs, names="x0 x1 x2 - - x3", linear_before_reset=1)
        self.check(source, inputs, expected)

    def test_a_layer_in_a_loop_of_its_own_length(self):
        x, w, r = noise(3, 3, 1, 2), noise(1, 8, 2), noise(1, 8, 2)
        body = graph([info("row", [3, 1, 2])], [node("LSTM", "row w r", "h")], "h")
        ports = [info("x", x[1]), info("w", w[1]), info("r", r[1])]
        scan = node("Scan", "x", "y", body=body, num_scan_inputs=1)
        expected = [lstm(rows(row, 2), w[2], r[2], 2) for row in rows(x[2], 6)]
        source = model(graph(ports, [scan], "y"), 23)
        self.check(source, [x, w, r], list(chain(*chain(*expected))))

    def test_a_long_layer_needs_little_besides_its_input_and_output(self):
        inputs = [(F32, [10**5, 1, 8]), (F32, [1, 64, 8]), (F32, [1, 64, 16])]
        report = self.planned(single("LSTM", inputs), "-o", self.plan)
        self.assertLess(report["arena_bytes"], 1.01 * 10**5 * (8 + 16) * 4)
        self.assertLess(self.plan.stat().st_size, 8192)

    def test_an_unknown_activation_is_opaque(self):
        inputs = [(F32, [3, 1, 2]), (F32, [1, 2, 2]), (F32, [1, 2, 2])]
        report = self.planned(single("RNN", inputs, activations=["Mish"]))
        self.assertEqual(report["opaque_operators"][0]["name"], "RNN")
        self.refused(single("RNN", inputs, direction="up"), "direction must be")
        self.refused(single("RNN", inputs, hidden_size=3), "hidden_size is 3")

    def test_short_time_transforms_of_both_readers(self):
        # The last is split into two transforms.
        for length in 9, 1050:
            x, window, bins = noise(1, length + 11), noise(length), length // 2 + 1
            turns = [cmath.exp(-2j * math.pi * n / length) for n in range(length)]
            frames = [
                [a * b for a, b in zip(x[2][start:], window[2], strict=False)]
                for start in (0, 7)
            ]
            spectra = [
                [
                    sum(v * turns[k * n % length] for n, v in enumerate(frame))
                    for k in range(bins)
                ]
                for frame in frames
            ]
            source = single("STFT", [x, window], [ints("c", 7)], names="x0 c x1")
            parts = [part for z in chain(*spectra) for part in (z.real, z.imag)]
            self.check(source, [x, window], parts)

            call = aten(
                "stft",
                "y",
                self=Name("x"),
                n_fft=length,
                hop_length=7,
                window=Name("w"),
            )
            source = self.pt2(call, {"x": x, "w": window}, y=[1, bins, 2, 2])
            by_bin = chain(*zip(*spectra, strict=True))
            parts = [part for z in by_bin for part in (z.real, z.imag)]
            self.check(source, [x, window], parts)
