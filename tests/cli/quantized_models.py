"""Quantised .tflite models, whose results have the same bits on any machine."""

import math
import random
import struct

from tflite_files import Array, Model, Scalar

SAME, VALID = Scalar("b", 0), Scalar("b", 1)
NONE, RELU, RELU6 = (Scalar("b", number) for number in (0, 1, 3))
ON, OFF = Scalar("?", True), Scalar("?", False)
# The struct code and the largest magnitude.
INTEGERS = {
    "i4": ("b", 7),
    "i8": ("b", 127),
    "i16": ("h", 32767),
    "i32": ("i", 2000),
    "i64": ("q", 200000),
}


class Network:
    """Builds the main subgraph. Every operator's result is an output."""

    def __init__(self, dtype="i8"):
        self.model, self.dtype = Model(), dtype
        self.graph, self.rng = self.model.main, random.Random(0)

    def shape(self, x):
        return self.graph.tensors[x].shape

    def integers(self, dtype, count):
        most = INTEGERS[dtype][1]
        return [int((self.rng.random() * 2 - 1) * most) for _ in range(count)]

    def scheme(self, scale=None, zero=None):
        wide = self.dtype == "i16"
        scale = scale or (0.02 + self.rng.random() / 50) / (256 if wide else 1)
        if zero is None:
            zero = 0 if wide else int(self.rng.random() * 40) - 20
        return {4: {2: Array("f", [scale]), 3: Array("q", [zero])}}

    def like(self, x):
        return self.graph.tensors[x].fields

    def input(self, *shape):
        return self.graph.input(list(shape), self.dtype, fields=self.scheme())

    def ints(self, values, shape=None):
        return self.graph.constant(shape or [len(values)], values, "i32")

    def constant(self, shape, dtype, scales, axis=0):
        values = self.integers(dtype, math.prod(shape))
        if dtype == "i4":
            pairs = zip(values[::2], [*values[1::2], 0], strict=False)
            data = bytes(low & 15 | (high & 15) << 4 for low, high in pairs)
        else:
            data = struct.pack(f"<{len(values)}{INTEGERS[dtype][0]}", *values)
        scheme = {2: Array("f", scales), 3: Array("q", [0] * len(scales)), 6: axis}
        buffer = self.model.buffer({0: data})
        return self.graph.tensor(shape, dtype, buffer, fields={4: scheme})

    def parameters(self, x, shape, axis=0, dtype="i8", per_channel=True):
        """A weight and a bias."""
        size = math.sqrt(shape[axis] / math.prod(shape)) / INTEGERS[dtype][1]
        count = shape[axis] if per_channel else 1
        scales = [size * (1 + self.rng.random()) for _ in range(count)]
        units = [scale * self.like(x)[4][2].values[0] for scale in scales]
        sums = "i64" if self.dtype == "i16" else "i32"
        return [
            self.constant(shape, dtype, scales, axis),
            self.constant([shape[axis]], sums, units),
        ]

    def op(self, name, inputs, shape=None, options=(), scheme=None):
        fields = scheme or self.scheme()
        y = self.graph.op(name, inputs, shape, options, dtype=self.dtype, fields=fields)
        self.graph.outputs.append(y)
        return y

    def move(self, name, x, arguments, shape, options=()):
        return self.op(name, [x, *arguments], shape, options, self.like(x))


def products(dtype="i8", weights="i8"):
    n = Network(dtype)
    x = n.input(2, 7, 6, 4)
    filters = n.parameters(x, [5, 3, 2, 4], dtype=weights)
    y = n.op("CONV_2D", [x, *filters], [2, 4, 6, 5], [SAME, 1, 2, RELU6])
    filters = n.parameters(y, [1, 2, 3, 10], 3, weights)
    n.op(
        "DEPTHWISE_CONV_2D", [y, *filters], [2, 2, 4, 10], [VALID, 1, 1, 2, NONE, 1, 2]
    )
    for rows in (14, 21):
        matrix = n.parameters(
            x, [9, 336 // rows], 0, weights, weights == "i8" and rows > 20
        )
        n.op("FULLY_CONNECTED", [x, *matrix], [rows, 9], [RELU])
    weight, bias = n.parameters(x, [3, 3, 4, 4])
    shape = [2, 14, 18, 3]
    n.op("TRANSPOSE_CONV", [n.ints(shape), weight, x, bias], shape, [SAME, 3, 2])
    n.move("AVERAGE_POOL_2D", x, [], [2, 4, 3, 4], [SAME, 2, 2, 3, 3, NONE])
    n.move("MAX_POOL_2D", x, [], [2, 3, 5, 4], [VALID, 1, 2, 2, 3, RELU])
    n.op(
        "MEAN",
        [x, n.ints([1, 2])],
        [2, 4],
        [OFF],
        n.scheme(n.like(x)[4][2].values[0] / 5),
    )
    n.op("SUM", [x, n.ints([0, -1])], [7, 6], [OFF])
    return n


def pointwise(dtype="i8"):
    n = Network(dtype)
    a, b = n.input(3, 20, 16), n.input(20, 1)
    for name in ("ADD", "SUB", "MUL"):
        n.op(name, [a, b], options=[RELU6 if name == "ADD" else NONE])
    n.op("SQUARED_DIFFERENCE", [a, b])
    for name in ("RELU", "ABS", "QUANTIZE"):
        n.op(name, [a])
    n.move("RELU6", a, [], None)
    n.op("LEAKY_RELU", [a], options=[Scalar("f", 0.3)])
    n.op("PRELU", [a, n.constant([16], "i8", [0.01])])
    n.op("RSQRT", [n.op("ABS", [a])])
    if dtype == "i16":
        return n
    for name in ("HARD_SWISH", "ELU"):
        n.op(name, [a])
    n.op("LOGISTIC", [a], scheme=n.scheme(1 / 256, -128))
    n.op("SOFTMAX", [a], None, [Scalar("f", 1.5)], n.scheme(1 / 256, -128))
    n.op("LOG_SOFTMAX", [a], scheme=n.scheme(1 / 16, 127))
    n.op("TANH", [a], scheme=n.scheme(1 / 128, 0))
    n.op("L2_NORMALIZATION", [a], None, [NONE], n.scheme(1 / 128, 0))
    n.op("BATCH_MATMUL", [a, a], [3, 16, 16], [ON, OFF], n.scheme(0.2))
    return n


def moves():
    n = Network()
    x = n.input(2, 4, 6, 4)
    pads = n.ints([0, 0, 1, 2, 3, 0, 0, 1], [4, 2])
    n.move("PAD", x, [pads], [2, 7, 9, 5])
    for mode in (0, 1):
        n.move("MIRROR_PAD", x, [pads], [2, 7, 9, 5], [Scalar("b", mode)])
    n.move("CONCATENATION", x, [x], [2, 4, 12, 4], [-2])
    n.move("TRANSPOSE", x, [n.ints([2, 0, 3, 1])], [6, 2, 4, 4])
    ranges = [n.ints(v) for v in ([1, 3, 0, -3], [2, 0, 0, 9], [1, -2, 4, 1])]
    n.move("STRIDED_SLICE", x, ranges, [2, 2, 3], [0, 4, 0, 0, 1])
    n.move("DEPTH_TO_SPACE", x, [], [2, 8, 12, 1], [2])
    blocks = [n.ints([2, 1]), n.ints([1, 2, 0, 1], [2, 2])]
    n.move("BATCH_TO_SPACE_ND", x, blocks, [1, 5, 5, 4])
    n.move("GATHER", x, [n.ints([5, 0, 2])], [2, 4, 3, 4], [2])
    for size in ([8, 12], [7, 21], [3, 16]):
        for corners, centers in ((OFF, OFF), (ON, OFF), (OFF, ON)):
            arguments = x, [n.ints(size)], [2, *size, 4]
            n.move("RESIZE_BILINEAR", *arguments, [0, 0, corners, centers])
            n.move("RESIZE_NEAREST_NEIGHBOR", *arguments, [corners, centers])
    return n


# With the CRC-32 of the bytes of all outputs, as TFLite Micro computes them.
MODELS = {
    "products": (products, 0x42D3A9A2),
    "products of 4 bits": (lambda: products(weights="i4"), 0xEF472583),
    "products of 16 bits": (lambda: products("i16"), 0x088A55BF),
    "pointwise": (pointwise, 0x4A6D49D8),
    "pointwise of 16 bits": (lambda: pointwise("i16"), 0xDF0BFFAA),
    "moves": (moves, 0xADE43F80),
}


def inputs_of(n):
    """The shape and the values of each."""
    shapes = [n.shape(x) for x in n.graph.inputs]
    return [(shape, n.integers(n.dtype, math.prod(shape))) for shape in shapes]
