"""Small models that TFLite Micro can run. Activations have the shape [1, width]."""

import math
import random

from tflite_files import Model, Scalar

BALLAST_BYTES = 32 << 10
KEEP_AXES = [Scalar("?", True)]


def weights(graph, shape):
    rng = random.Random(len(graph.model.buffers))
    return graph.constant(
        shape, [rng.uniform(-0.3, 0.3) for _ in range(math.prod(shape))]
    )


def width(graph, x):
    return graph.tensors[x].shape[-1]


def dense(graph, x, *widths):
    for to in widths:
        matrix = weights(graph, [to, width(graph, x)])
        x = graph.op("FULLY_CONNECTED", [x, matrix, -1], [1, to])
    return x


def wasteful(graph, x):
    """Greedy by size needs 704 bytes for these layers, and 576 are enough."""
    return dense(graph, x, 96, 48, 48, 80, 4)


def function(model, size, body=wasteful):
    graph = model.subgraph()
    graph.outputs = [dense(graph, body(graph, graph.input([1, size])), size)]
    return graph.number


def branch(graph, x, then, otherwise):
    flag = graph.op("LESS", [dense(graph, x, 1), weights(graph, [1, 1])], dtype="bool")
    return graph.op("IF", [flag, x], graph.tensors[x].shape, [then, otherwise])


def repeat(graph, x, layers=wasteful):
    """Three iterations."""
    shape = graph.tensors[x].shape
    test, body = graph.model.subgraph(), graph.model.subgraph()
    limit = test.constant([1], [3])
    test.outputs = [test.op("LESS", [test.input([1]), limit], dtype="bool")]
    test.input(shape)
    body.outputs = [
        body.op("ADD", [body.input([1]), body.constant([1], [1])]),
        dense(body, layers(body, body.input(shape)), shape[-1]),
    ]
    results = [graph.tensor([1]), graph.tensor(shape)]
    start = graph.constant([1], [0])
    graph.add("WHILE", [start, x], results, [test.number, body.number])
    return results[1]


def svdf(graph, x, units=8):
    state = graph.tensor([1, 3 * units], variable=True)
    feature = weights(graph, [units, width(graph, x)])
    operands = [x, feature, weights(graph, [units, 3]), weights(graph, [units]), state]
    return graph.op("SVDF", operands, [1, units], [1])


def lstm(graph, x, units=12):
    size = width(graph, x)
    operands = [graph.op("RESHAPE", [x], [1, 1, size])]
    operands += [weights(graph, [units, n]) for n in [size] * 4 + [units] * 4]
    operands += [-1] * 3 + [weights(graph, [units]) for _ in range(4)] + [-1] * 2
    operands += [graph.tensor([1, units], variable=True) for _ in range(2)] + [-1] * 4
    tanh = [Scalar("b", 4)]
    y = graph.op("UNIDIRECTIONAL_SEQUENCE_LSTM", operands, [1, 1, units], tanh)
    return graph.op("RESHAPE", [y], [1, units])


def whole(layers):
    """The model that applies `layers` to 8 numbers."""
    model = Model()
    model.main.outputs = [layers(model.main, model.main.input([1, 8]))]
    return model


def chain():
    return whole(wasteful)


def ballasted(model):
    """Adds a tensor that is always live, and larger than all that loading takes.

    Without it, a small model's offsets make no difference to its tensor arena.
    """
    g = model.main
    g.outputs = [*g.outputs, g.input([BALLAST_BYTES // 4])]
    return model


def with_if():
    def layers(g, x):
        arms = function(g.model, 8), function(g.model, 8, lambda g, x: dense(g, x, 64))
        return g.op("ADD", [branch(g, x, *arms), x])

    return whole(layers)


def with_while():
    return whole(lambda g, x: g.op("ADD", [repeat(g, x), x]))


def called_twice_and_never():
    def layers(g, x):
        shared, _ = function(g.model, 8), function(g.model, 8, lambda g, x: x)
        return branch(g, g.op("TANH", [branch(g, x, shared, shared)]), shared, shared)

    return whole(layers)


def variables():
    """The later one has the number, within its subgraph, of an activation."""

    def layers(g, x):
        arm = function(g.model, 8, svdf)
        x = dense(g, wasteful(g, svdf(g, x)), 8)
        return branch(g, x, arm, arm)

    return whole(layers)


def resource_variables():
    def handle(g):
        return g.op("VAR_HANDLE", [], [], ["", "total"], dtype="resource")

    def layers(g, x):
        start = g.model.subgraph()
        start.add("ASSIGN_VARIABLE", [handle(start), weights(start, [1, 4])], [])
        g.add("CALL_ONCE", [], [], [start.number])
        total, y = handle(g), wasteful(g, x)
        y = g.op("ADD", [y, g.op("READ_VARIABLE", [total], [1, 4])])
        g.add("ASSIGN_VARIABLE", [total, y], [])
        return y

    return whole(layers)


def counter(computed):
    """Adds its input to a variable that starts as [5, 7], and gives the old value."""
    model = Model()
    g, start = model.main, model.subgraph()
    handle, inner = (
        graph.op("VAR_HANDLE", [], [], ["", "total"], dtype="resource")
        for graph in (g, start)
    )
    first = start.constant([2], [5, 7])
    if computed:
        first = start.op("ADD", [start.op("READ_VARIABLE", [inner], [2]), first])
    start.add("ASSIGN_VARIABLE", [inner, first], [])
    g.add("CALL_ONCE", [], [], [start.number])
    g.outputs = [g.op("READ_VARIABLE", [handle], [2])]
    g.add("ASSIGN_VARIABLE", [handle, g.op("ADD", [*g.outputs, g.input([2])])], [])
    return model


def large_scratch():
    """The 48 sums of the transposed convolution outweigh what placement gains."""
    model = Model()
    g = model.main
    int8 = {"dtype": "i8", "scale": 0.05}

    def layer(x, to):
        size = width(g, x)
        values = [(7 * i) % 11 - 5 for i in range(to * size)]
        shape = g.constant([4], [1, 1, 1, to], "i32")
        kernel = g.constant([to, 1, 1, size], values, **int8)
        if to == 48:
            options = [Scalar("b", 1), 1, 1]
            inputs = [shape, kernel, x]
            return g.op("TRANSPOSE_CONV", inputs, [1, 1, 1, to], options, **int8)
        g.tensors[kernel].shape = [to, size]
        return g.op("FULLY_CONNECTED", [x, kernel, -1], [1, 1, 1, to], **int8)

    x = g.input([1, 1, 1, 16], **int8)
    for to in (192, 48, 96, 160, 16):
        x = layer(x, to)
    g.outputs = [x]
    return model


def small_scratch():
    """160 bytes, which fit beside the tensors but could land above them."""
    return whole(lambda g, x: wasteful(g, svdf(g, dense(g, x, 4), 40)))


def int4_filter():
    def layers(g, x):
        int8 = {"dtype": "i8", "scale": 0.05}
        x = g.op("QUANTIZE", [g.op("QUANTIZE", [x], dtype="i8", scale=0.1)], **int8)
        packed = [(37 * i) % 251 - 125 for i in range(400)]
        matrix = g.constant([100, 8], packed, "i4", scale=0.05)
        x = g.op("FULLY_CONNECTED", [x, matrix, -1], [1, 100], **int8)
        return wasteful(g, dense(g, g.op("DEQUANTIZE", [x]), 4))

    return whole(layers)


def elementwise():
    def layers(g, x):
        x = dense(g, x, 128)
        for name in ("MAXIMUM", "SUB", "MINIMUM", "ADD"):
            x = g.op(name, [weights(g, [1, 128]), x])
        for name in ("TANH", "ABS", "SQRT", "EXP", "RSQRT", "NEG", "ELU", "HARD_SWISH"):
            x = g.op(name, [x])
        x = g.op("LEAKY_RELU", [x], options=[Scalar("f", 0.5)])
        x = g.op("SOFTMAX", [g.op("LOGISTIC", [x])], options=[Scalar("f", 1)])
        x = g.op("DIV", [weights(g, [1, 128]), x])
        x = g.op("MUL", [x, weights(g, [1, 1])])
        x = g.op("RELU6", [g.op("RELU", [g.op("NEG", [x])])])
        for name in ("ROUND", "CEIL"):
            x = g.op(name, [g.op("ADD", [x, x])])
        x = g.op("EXPAND_DIMS", [x, g.constant([1], [0], "i32")], [1, 1, 128])
        return dense(g, g.op("RESHAPE", [x], [1, 128]), 4)

    return whole(layers)


def rewritten_shapes():
    """Every result's stored shape is wrong, and the kernels correct it."""

    def layers(g, x):
        wrong = [1, 1, 1, 1]
        x = g.op("RESHAPE", [dense(g, x, 64)], [1, 4, -1, 4])
        x = g.op("DEPTH_TO_SPACE", [x], wrong, [2])
        x = g.op("L2_POOL_2D", [x], wrong, [Scalar("b", 1), 2, 1, 2, 3])
        x = g.op("SPACE_TO_DEPTH", [x], wrong, [2])
        picks = g.constant([5], [0, 2, 1, 1, 0], "i32")
        x = g.op("GATHER", [x, picks], wrong, [1])
        return g.op("GATHER_ND", [x, g.constant([3, 1], [0, 0, 0], "i32")], wrong)

    model = whole(layers)
    g = model.main
    results = zip(g.operators[1:], (64, 64, 24, 24, 40, 120), strict=True)
    g.outputs = [g.op("RESHAPE", op.outputs, [size]) for op, size in results]
    rows = [g.constant([2], [3, 1], "i32"), weights(g, [4, 8])]
    x = g.op("EMBEDDING_LOOKUP", rows, [9, 9])
    x = g.op("BATCH_MATMUL", [x, weights(g, [3, 8, 5])], [1, 1, 30], [Scalar("?", 0)])
    x = g.op("GATHER", [x, g.constant([1], [2], "i32")], [1, 1, 1], [0])
    g.outputs.append(g.op("RESHAPE", [x], [10]))
    return model


def awkward():
    """An unused input and tensor, an empty one, and outputs of every kind."""

    def layers(g, x):
        g.input([1, 40])
        g.tensor([1, 24])
        g.tensor([0, 3])
        dense(g, x, 12)
        return wasteful(g, x)

    model = whole(layers)
    g = model.main
    g.outputs += [g.outputs[0], g.inputs[0], weights(g, [2])]
    return model


BUILT = [
    chain,
    with_if,
    with_while,
    called_twice_and_never,
    variables,
    resource_variables,
    small_scratch,
    large_scratch,
    int4_filter,
    elementwise,
    rewritten_shapes,
    awkward,
]


def random_model(seed, scratch):
    """Layers of uneven widths with skips and nested subgraphs.

    With `scratch`, also operators that have state or ask for scratch.
    """
    rng = random.Random(seed)
    kinds = ["dense"] * 4 + ["unary", "binary", "join", "if", "while"]
    if scratch:
        kinds += ["svdf", "lstm", "reduce", "sum", "mirror"]

    def layer(g, x, other, depth):
        kind, size = rng.choice(kinds), width(g, x)

        def nested(g, x):
            return layers(g, x, depth + 1)

        if kind == "unary":
            return g.op(rng.choice(["TANH", "RELU", "NEG", "RESHAPE", "FLOOR"]), [x])
        if kind == "binary":
            operands = rng.sample([x, dense(g, other, size)], 2)
            return g.op(rng.choice(["ADD", "SUB", "MAXIMUM"]), operands)
        if kind == "join" and size < 100:
            return g.op("CONCATENATION", [x, other], [1, size + width(g, other)], [1])
        if kind == "if" and depth < 2:
            arms = [function(g.model, size, nested) for _ in range(2)]
            # The host crashes on scratch in a subgraph that nothing enters.
            return branch(g, x, *(arms if scratch else rng.choices(arms, k=2)))
        if kind == "while" and depth < 2:
            return repeat(g, x, nested)
        if kind in ("svdf", "lstm"):
            return (svdf if kind == "svdf" else lstm)(g, x, rng.randint(2, 30))
        if kind == "reduce":
            operands = [x, g.constant([1], [0], "i32")]
            return g.op(rng.choice(["MEAN", "REDUCE_MAX"]), operands, None, KEEP_AXES)
        if kind == "sum":
            return g.op("ADD_N", [x, dense(g, other, size), x])
        if kind == "mirror":
            pads = g.constant([2, 2], [0, 0, 1, 1], "i32")
            return g.op("MIRROR_PAD", [x, pads], [1, size + 2], [Scalar("b", 1)])
        return dense(g, x, rng.randint(2, 60))

    def layers(g, x, depth=0):
        made = [x]
        for _ in range(rng.randint(1, 4 if depth else 12)):
            made.append(layer(g, made[-1], rng.choice(made), depth))
        return made[-1]

    return whole(layers)
