"""Seeded random image networks, tall enough that `min` streams their rows."""

import math

from networks import NONE, RELU, RELU6, SAME, VALID, Network

# Activations and weights.
SCHEMES = [
    ("int8", "int8"),
    ("int16", "int8"),
    ("int8", "int4"),
    ("int8", "int8"),
    ("float32", "int8"),
]
MOST_ELEMENTS = 40_000


class RandomNetwork(Network):
    def __init__(self, seed):
        dtype, self.weights = SCHEMES[seed % len(SCHEMES)]
        super().__init__(dtype, seed)
        self.images = []

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def between(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def pair(self, *choices):
        first = self.pick(*choices)
        return first, self.pick(first, first, self.pick(*choices))

    def window(self, x, keep_size):
        window, dilation = self.pair(1, 2, 3, 3, 3, 5), self.pair(1, 1, 1, 2, 3)
        fits = all((window[i] - 1) * dilation[i] < x.shape[1 + i] for i in (0, 1))
        padding = self.pick(SAME, SAME, VALID) if fits and not keep_size else SAME
        stride = (1, 1) if keep_size else self.pair(1, 1, 1, 2, 2, 3)
        return window, stride, dilation, padding

    def convolve(self, x, channels=None, keep_size=False, depthwise=False):
        if depthwise:
            channels = x.shape[3] * (self.pick(1, 1, 2) if x.shape[3] < 16 else 1)
        return self.conv(
            x,
            channels or self.between(1, 24),
            *self.window(x, keep_size),
            self.pick(NONE, RELU, RELU6),
            depthwise=depthwise,
            per_channel=self.pick(True, True, False),
            weights=self.weights,
        )

    def pointwise(self, x, channels):
        return self.conv(x, channels, (1, 1), weights=self.weights)

    def resized(self, x, size):
        names = ["RESIZE_NEAREST_NEIGHBOR"] + ["RESIZE_BILINEAR"] * (
            self.dtype != "int16"
        )
        mode = self.pick((False, False), (True, False), (False, True))
        return self.resize(self.pick(*names), x, size, *mode)

    # Each of these takes an image and gives one.

    def separable(self, x):
        return self.pointwise(self.convolve(x, depthwise=True), self.between(2, 20))

    def residual(self, x):
        y = self.convolve(x, keep_size=True)
        y = self.convolve(y, keep_size=True, depthwise=self.pick(False, True))
        operands = self.pick(1, -1)
        a, b = [x, self.pointwise(y, x.shape[3])][::operands]
        return self.binary(
            self.pick("ADD", "ADD", "SUB", "MUL"), a, b, self.pick(NONE, RELU)
        )

    def branches(self, x):
        parts = [self.convolve(x, self.between(1, 8), True) for _ in range(2)]
        return self.concat(parts + [x] * self.pick(0, 1), 3)

    def padded(self, x):
        pads = [[0, 0], *([self.between(0, 2) for _ in "ab"] for _ in "hw"), [0, 0]]
        x = self.pad(x, pads)
        if min(x.shape[1:3]) < 3:
            return x
        return self.conv(x, self.between(2, 16), stride=self.pair(1, 2), padding=VALID)

    def pooled(self, x):
        window, stride, _, padding = self.window(x, False)
        name = self.pick("MAX_POOL_2D", "AVERAGE_POOL_2D")
        return self.pool(name, x, window, stride, padding)

    def activated(self, x):
        names = ["LOGISTIC", "TANH", "RELU"] + ["HARD_SWISH"] * (self.dtype != "int16")
        name = self.pick(*names, "LEAKY_RELU")
        y = self.unary(name, x, **({"alpha": 0.2} if name == "LEAKY_RELU" else {}))
        return self.binary("MUL", x, y) if name == "LOGISTIC" else y

    def excited(self, x):
        gate = self.pointwise(self.reduce("MEAN", x, [1, 2]), x.shape[3])
        return self.binary("MUL", x, self.unary("LOGISTIC", gate))

    def shifted(self, x):
        bias = self.random(self.activation([x.shape[-1]], reach=1))
        return self.binary(self.pick("ADD", "MUL"), x, bias)

    def cropped(self, x):
        begin = [0, *(self.between(0, n // 4) for n in x.shape[1:])]
        size = [
            n - b - self.between(0, n // 4) for n, b in zip(x.shape, begin, strict=True)
        ]
        return self.move("SLICE", x, [begin, size], size)

    def enlarged(self, x):
        if self.pick(False, True):
            return self.resized(
                x, [self.pick(2 * n, 2 * n - 1, n + 3) for n in x.shape[1:3]]
            )
        window, stride = self.pair(2, 3, 4), self.pair(1, 2, 2)
        return self.transposed(
            x, self.between(1, 8), window, stride, self.pick(SAME, VALID)
        )

    def skipped(self, x):
        """Joins an earlier image, as a U-Net does."""
        earlier = self.pick(*self.images)
        y = self.resized(self.pointwise(x, earlier.shape[3]), earlier.shape[1:3])
        joined = self.pick(self.concat, None)
        return joined([y, earlier], 3) if joined else self.binary("ADD", y, earlier)


def random_network(seed):
    n = RandomNetwork(seed)
    x = n.input(
        n.pick(1, 1, 1, 2), n.between(17, 64), n.between(5, 24), n.between(1, 4)
    )
    layers = [n.convolve, n.separable, n.residual] * 2
    layers += [n.branches, n.padded, n.pooled, n.activated, n.excited, n.shifted]
    layers += [n.cropped, n.enlarged, n.skipped]
    for _ in range(n.between(3, 9)):
        n.images.append(x)
        large = math.prod(x.shape) > MOST_ELEMENTS
        x = n.conv(x, 4, stride=(2, 2)) if large else n.pick(*layers)(x)
    # A small result leaves the images in the middle as the peak.
    ending = n.pick("image", "thin", "thin", "classes")
    if ending == "thin":
        x = n.conv(x, 2, stride=(2, 2))
    elif ending == "classes":
        x = n.dense(n.reduce("MEAN", x, [1, 2], keep=False), 10)
    return n.file(x, *[n.pick(*n.images)] * (n.between(0, 5) == 0))
