"""Random XNNPACK graphs, of every kind of node and type."""

import math
import random

import xnnpack_graphs as xnn

# Sigmoid, floor, square root, hardswish, square, abs, GELU, tanh and exp.
FUNCTIONS = (4, 17, 22, 24, 28, 30, 42, 43, 44)


def steps(rng, g, x, earlier):
    """The ways to go on from an image."""
    batch, height, width, depth = shape = g.shapes[x]
    kind = g.types[x]
    channels = rng.choice([1, 3, 8, 20, 32, 64, 72, 130])
    size, stride = rng.choice([1, 3, 3, 5, 7]), rng.choice([1, 1, 2])
    twin = rng.choice([v for v in earlier if g.shapes[v] == shape])
    weights = rng.choice([None, xnn.CHANNELS8])
    groups = math.gcd(depth, channels, 4)

    def function():
        if kind != xnn.INT8:
            return g.unary(rng.choice(FUNCTIONS), x)
        y = g.unary(rng.choice(FUNCTIONS), g.unary(xnn.CONVERT, x, xnn.F32))
        return g.unary(xnn.CONVERT, y, kind)

    def attend():
        rows = g.reshape(x, batch * height, width, depth)
        keys = g.transpose(g.reshape(twin, batch * height, width, depth), 0, 2, 1)
        scores = g.unary(xnn.SOFTMAX, g.matmul(rows, keys))
        return g.reshape(g.matmul(scores, rows), *shape)

    yield function
    yield lambda: g.conv(x, channels, size, stride)
    yield lambda: g.conv(x, channels, size, stride, groups)
    yield lambda: g.conv(g.pad(x, [0, 1, 1, 0]), channels, 3, 2)
    yield lambda: g.conv(x, depth, size, stride, depth, xnn.DEPTHWISE)
    yield lambda: g.conv(x, channels, rng.randint(2, 4), stride, 1, xnn.TRANSPOSED_CONV)
    yield lambda: g.linear(x, channels, weights)
    yield lambda: g.binary(xnn.ADD, x, twin, limited=rng.random() < 0.5)
    yield lambda: g.binary(xnn.MULTIPLY, x, g.mean(x))
    yield lambda: g.binary(xnn.MULTIPLY, x, g.constant(1, kind=kind))
    yield lambda: g.node(xnn.CLAMP, [x], shape, kind, limited=True)
    yield lambda: g.unary(xnn.COPY, x)
    yield lambda: g.pool(xnn.MAX_POOL, x, 3, stride, 1)
    yield lambda: g.resize(x, rng.randint(4, 60), rng.randint(4, 60))
    yield lambda: g.pad(x, [0, 1, 0, 2])
    yield lambda: g.transpose(x, 0, 2, 1, 3)
    yield lambda: g.reshape(x, batch, width, height, depth)
    yield lambda: g.reshape(x, *shape)
    yield lambda: g.slice(x, batch, height, width, depth // 2 + 1)
    yield lambda: g.concat(x, twin)
    if kind == xnn.INT8:
        return
    yield attend
    yield lambda: g.binary(xnn.MINIMUM, x, g.constant(1, kind=kind))
    yield lambda: g.pool(xnn.AVERAGE_POOL, x, 3, stride, 1)
    yield lambda: g.conv(x, channels, size, stride, kind=xnn.CHANNELS8)
    if depth % 32 == 0:
        yield lambda: g.linear(x, channels, rng.choice([xnn.CHANNELS4, xnn.GROUPS4]))


def random_graph(rng, kind):
    g = xnn.Graph()
    sides = rng.randint(8, 60), rng.randint(8, 60)
    images = [g.input(rng.choice([1, 1, 2]), *sides, rng.choice([3, 32]), kind=kind)]
    for _ in range(rng.randint(1, 25)):
        x = rng.choice(images[-3:] + images[-1:] * 6)
        if math.prod(g.shapes[x]) < 2**20:
            images.append(rng.choice(list(steps(rng, g, x, images)))())
    g.outputs = list({images[-1], rng.choice(images[1:])})
    return g


def random_program(seed, data=True):
    rng = random.Random(seed)
    kind = (xnn.F32, xnn.INT8, xnn.F32, xnn.F16)[seed % 4]
    graphs = [random_graph(rng, kind) for _ in range(rng.randint(1, 3))]
    return xnn.delegating(*graphs, blobs=[graph.blob(data) for graph in graphs])
