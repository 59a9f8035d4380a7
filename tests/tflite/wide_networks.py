"""Seeded random networks whose images outweigh their ports, so that stripes pay.

They also have all that a rewrite must keep: a signature, metadata, a description
and associated files.
"""

import io
import math
import zipfile

import numpy as np
from networks import NONE, RELU, RELU6, SAME, VALID, schema
from random_networks import RandomNetwork

LEAST_ELEMENTS, MOST_ELEMENTS = 6_000, 60_000


class WideNetwork(RandomNetwork):
    def __init__(self, seed):
        super().__init__(seed)
        self.biases = {}

    def bias(self, x, weight, count, dtype=None):
        """Converters let layers share a bias of zeros."""
        if self.quantized or self.pick(True, False):
            return super().bias(x, weight, count, dtype)
        if count not in self.biases:
            self.biases[count] = super().bias(x, weight, count, dtype)
        return self.biases[count]

    def window(self, x, keep_size):
        window, dilation = self.pair(1, 2, 3, 3, 3, 4, 5, 7), self.pair(1, 1, 1, 2, 3)
        if x.shape[1] == 1:
            window = (1, window[1])
        fits = all((window[i] - 1) * dilation[i] < x.shape[1 + i] for i in (0, 1))
        padding = self.pick(SAME, SAME, VALID) if fits and not keep_size else SAME
        stride = (1, 1) if keep_size else self.pair(1, 1, 1, 2, 2, 3, 4)
        return window, stride, dilation, padding

    def border(self, x, most):
        pads = [[0, 0], *([self.between(0, most) for _ in "ab"] for _ in "hw"), [0, 0]]
        if self.pick(True, False):
            return self.pad(x, pads)
        value = self.random(self.like(x, [1]))
        y = self.like(x, np.sum(pads, 1) + x.shape)
        return self.add("PADV2", [x, self.constant(pads), value], y)

    # Each of these takes an image and gives one.

    def inverted(self, x):
        wide = self.conv(
            x, self.between(13, 48), (1, 1), activation=RELU6, weights=self.weights
        )
        keep_size = self.pick(True, False)
        if not keep_size and self.pick(True, False):
            wide = self.border(wide, 2)
        y = self.convolve(wide, keep_size=keep_size, depthwise=True)
        y = self.pointwise(y, x.shape[3] if keep_size else self.between(2, 12))
        return self.binary("ADD", x, y) if keep_size else y

    def shortcut(self, x):
        channels, stride = self.between(4, 24), self.pair(1, 2)
        y = self.conv(x, channels, stride=stride, activation=RELU)
        y = self.convolve(y, channels, keep_size=True)
        return self.binary("ADD", self.conv(x, channels, (1, 1), stride), y, RELU)

    def padded_as_same(self, x):
        """As PyTorch pads, or as Keras does before a stride."""
        side, stride = self.pick(3, 3, 5), self.pair(1, 2)
        pads = [side // 2 - self.pick(0, 0, 1), side // 2]
        x = self.pad(x, [[0, 0], pads, pads, [0, 0]])
        if min(x.shape[1:3]) < side:
            return x
        if self.between(0, 3) == 0:
            return self.pool("MAX_POOL_2D", x, (side, side), stride, VALID)
        return self.conv(x, self.between(4, 24), (side, side), stride, padding=VALID)

    def bordered(self, x):
        return self.convolve(self.border(x, 5))

    def deepened(self, x):
        return self.pad(x, [[0, 0]] * 3 + [[self.between(0, 3), self.between(1, 5)]])

    def broadcast(self, x):
        shape = [self.pick(1, n) for n in x.shape][self.between(0, 3) :]
        other = self.random(self.activation(shape, reach=1))
        a, b = [x, other][:: self.pick(1, -1)]
        return self.binary(self.pick("ADD", "SUB", "MUL"), a, b, self.pick(NONE, RELU))

    def gated_by_rows(self, x):
        gate = self.reduce("MEAN", x, [self.between(1, 3)])
        return self.binary(self.pick("ADD", "MUL"), x, gate)

    def sloped(self, x):
        if self.dtype == "int16":
            return self.binary("MAXIMUM", x, self.random(self.like(x, [1])))
        slopes = self.random(self.activation([1, 1, x.shape[3]], reach=0.5))
        return self.add("PRELU", [x, slopes], self.activation(x.shape))

    def halved(self, x):
        axis = self.pick(3, 3, 1, 2)
        if x.shape[axis] % 2:
            return x
        shape = [n // 2 if i == axis else n for i, n in enumerate(x.shape)]
        halves = [self.like(x, shape) for _ in range(2)]
        self.add("SPLIT", [self.constant(axis), x], halves, numSplits=2)
        y = self.convolve(halves[1], shape[3], keep_size=True)
        return self.concat([y, halves[0]], self.pick(axis, axis - 4, 3))

    def trimmed(self, x):
        begin = [0, *(self.between(0, n // 4) for n in x.shape[1:])]
        end = [n - self.between(0, n // 4) for n in x.shape]
        mask = self.between(0, 15)
        shape = [e - (0 if mask >> i & 1 else begin[i]) for i, e in enumerate(end)]
        arguments = [begin, end, [1] * 4]
        return self.move("STRIDED_SLICE", x, arguments, shape, beginMask=mask)

    def repeated(self, x):
        times = self.pair(2, 2, 3, 4)
        size = [n * k for n, k in zip(x.shape[1:3], times, strict=True)]
        centers = self.pick(True, False)
        y = self.resize("RESIZE_NEAREST_NEIGHBOR", x, size, centers=centers)
        return self.convolve(y, self.between(2, 8))

    def grouped(self, x):
        """CMSIS-NN has no groups for int16."""
        if x.shape[3] % 2 or self.dtype == "int16":
            return self.unary("SOFTMAX", x, beta=1.0)
        return self.conv(x, 2 * self.between(2, 12), groups=2)

    def as_sequence(self, x):
        """As converters put the layers between 1-D convolutions."""
        if x.shape[1] > 1:
            return x
        shape = [x.shape[0], *x.shape[2:]]
        x = self.move("RESHAPE", x, [shape], shape)
        x = self.pick(self.activated, self.shifted, lambda x: x)(x)
        if self.pick(True, False):
            x = self.pad(x, [[0, 0], [self.between(0, 8), self.between(0, 1)], [0, 0]])
        shape = [x.shape[0], 1, *x.shape[1:]]
        return self.convolve(self.move("RESHAPE", x, [shape], shape))

    def start(self):
        sides = [self.between(19, 72), self.between(*self.pick((3, 12), (13, 48)))]
        sides = self.pick(*[sides, sides[::-1]] * 3, [1, self.between(200, 900)])
        shape = [self.pick(1, 1, 1, 2), *sides, self.between(1, 3)]
        port = self.pick(None, None, "uint8", "float32")
        if self.dtype != "int8" or port is None:
            return self.input(*shape)
        x = self.input(*shape, dtype=port)
        return self.add("QUANTIZE", [x], self.activation(shape, reach=2))

    def end(self, x):
        """Thin, though any wrong row shows in it."""
        y = self.pointwise(x, self.between(1, 2))
        port = self.pick(None, None, None, "uint8", "float32")
        if self.dtype != "int8" or port is None:
            return y
        name = "QUANTIZE" if port == "uint8" else "DEQUANTIZE"
        return self.add(name, [y], self.activation(y.shape, port))

    def described(self, outputs):
        def ports(indices):
            return [schema.TensorMapT(f"port{i}", n) for i, n in enumerate(indices)]

        model, results = self.model, ports(y.index for y in outputs)
        model.description = "a random network"
        model.signatureDefs = [
            schema.SignatureDefT(ports(self.graph.inputs), results, "serve")
        ]
        model.metadata = [schema.MetadataT("notes", len(model.buffers))]
        model.buffers.append(schema.BufferT(np.frombuffer(b"some words", np.uint8)))
        file = io.BytesIO(self.file(*outputs))
        with zipfile.ZipFile(file, "a") as archive:
            archive.writestr(zipfile.ZipInfo("labels.txt"), "cat\ndog\n")
        return file.getvalue()


def wide_network(seed):
    n = WideNetwork(seed)
    x = n.start()
    layers = [n.convolve, n.inverted, n.inverted, n.separable, n.residual] * 2
    layers += [n.shortcut, n.padded_as_same, n.pooled, n.broadcast, n.activated] * 2
    layers += [n.branches, n.bordered, n.deepened, n.gated_by_rows, n.excited]
    layers += [n.sloped, n.halved, n.cropped, n.trimmed, n.grouped, n.repeated]
    layers += [n.as_sequence] * 20 * (x.shape[1] == 1)
    for _ in range(n.between(2, 7)):
        pixels = math.prod(x.shape[:3])
        if pixels * x.shape[3] > MOST_ELEMENTS:
            x = n.conv(x, 4, stride=(2, 2))
        elif pixels * x.shape[3] < LEAST_ELEMENTS and n.between(0, 2) > 0:
            channels = min(LEAST_ELEMENTS // pixels + n.between(4, 16), 32)
            x = n.convolve(x, channels, keep_size=n.pick(True, True, False))
        else:
            x = n.pick(*layers)(x)
        n.images.append(x)
    extra = [n.pick(*n.images) for _ in range(n.pick(0, 0, 0, 1, 2))]
    return n.described([n.end(y) for y in [x, *extra]])
