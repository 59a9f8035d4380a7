"""One operator for each way in which CMSIS-NN's kernels take memory.

CASES maps a name to a model. Constants are zeros, since only sizes matter.
"""

import math

from tflite_files import TYPES, Array, Model, Scalar

SAME, VALID = 0, 1
BIAS = {"f32": "f32", "i8": "i32", "i16": "i64"}
SCALE = 1 / 16


class Single:
    """A model of one operator, whose activations have this type."""

    def __init__(self, dtype):
        self.model, self.dtype = Model(), dtype
        self.scale = SCALE if dtype in ("i8", "i16") else None
        self.filters = "f32" if dtype == "f32" else "i8"

    def input(self, shape, dtype=None):
        return self.model.main.input(shape, dtype or self.dtype, scale=self.scale)

    def state(self, shape, dtype):
        return self.model.main.tensor(shape, dtype, variable=True, scale=self.scale)

    def constant(self, shape, dtype, scale=SCALE, axis=None):
        """With `axis`, each channel has a scale."""
        size = math.prod(shape) * TYPES[dtype][1]
        buffer = self.model.buffer({0: bytes(-(-size // 2) if dtype == "i4" else size)})
        count = 1 if axis is None else shape[axis]
        scheme = {2: Array("f", [scale] * count), 3: Array("q", [0] * count)}
        fields = {4: scheme | {6: axis or 0}} if self.scale else {}
        return self.model.main.tensor(shape, dtype, buffer, fields=fields)

    def bias(self, count, dtype=None):
        return self.constant([count], dtype or BIAS[self.dtype], SCALE * SCALE)

    def integers(self, shape, values):
        return self.model.main.constant(shape, values, "i32")

    def ending(self, name, inputs, shape, options=(), **scheme):
        g = self.model.main
        scheme = {"dtype": self.dtype, "scale": self.scale} | scheme
        g.outputs = [g.op(name, inputs, shape, options, **scheme)]
        return self.model


def conv(
    image,
    window,
    channels=10,
    *,
    dtype="i8",
    filters=None,
    stride=1,
    dilation=1,
    padding=SAME,
    groups=1,
    bias=None,
    depthwise=False,
):
    n = Single(dtype)
    reach = [(k - 1) * dilation + 1 if padding == VALID else 1 for k in window]
    size = [(image[1 + i] - reach[i]) // stride + 1 for i in (0, 1)]
    depth = image[3] // groups
    shape = [1, *window, channels] if depthwise else [channels, *window, depth]
    weight = n.constant(shape, filters or n.filters, axis=3 * depthwise)
    options = [Scalar("b", padding), stride, stride]
    options += [channels // image[3]] * depthwise + [Scalar("b", 0), dilation, dilation]
    return n.ending(
        "DEPTHWISE_CONV_2D" if depthwise else "CONV_2D",
        [n.input(image), weight, n.bias(channels, bias)],
        [image[0], *size, channels],
        options,
    )


def depthwise(image, window, multiplier=1, **options):
    return conv(image, window, image[3] * multiplier, depthwise=True, **options)


def transposed(image, window, stride, dtype="i8", bias=None):
    n = Single(dtype)
    shape = [image[0], image[1] * stride[0], image[2] * stride[1], 6]
    weight = n.constant([6, *window, image[3]], n.filters, axis=0)
    inputs = [n.integers([4], shape), weight, n.input(image), n.bias(6, bias)]
    options = [Scalar("b", SAME), stride[1], stride[0]]
    return n.ending("TRANSPOSE_CONV", inputs, shape, options)


def dense(shape, dtype="i8", filters=None, per_channel=False, fed=None, bias=None):
    """`fed` names the operand that is an input of the model, not a constant."""
    n, units = Single(dtype), 50
    matrix, axis = [units, shape[-1]], 0 if per_channel else None
    weight = (
        n.input(matrix)
        if fed == "filter"
        else n.constant(matrix, filters or n.filters, axis=axis)
    )
    added = (
        n.model.main.input([units], "i32", scale=SCALE * SCALE)
        if fed == "bias"
        else n.bias(units, bias)
    )
    inputs = [n.input(shape), weight, added]
    return n.ending("FULLY_CONNECTED", inputs, [*shape[:-1], units], [Scalar("b", 0)])


def matmul(dtype, left=False, right=False, batch=(2,)):
    """The flags say which operands are stored transposed."""
    n = Single(dtype)
    a, b = [30, 20][:: -1 if left else 1], [20, 25][:: -1 if right else 1]
    inputs = [n.input([*batch, *a]), n.input([*batch, *b])]
    options = [Scalar("?", left), Scalar("?", right)]
    return n.ending("BATCH_MATMUL", inputs, [*batch, 30, 25], options)


def pool(name, dtype):
    n = Single(dtype)
    options = [Scalar("b", VALID), 2, 2, 2, 2]
    return n.ending(name, [n.input([1, 10, 10, 21])], [1, 5, 5, 21], options)


def svdf(dtype, state, fed=False):
    n = Single(dtype)
    feature = n.input([42, 900]) if fed else n.constant([42, 900], n.filters)
    inputs = [n.input([3, 900]), feature, n.constant([42, 5], state), n.bias(21)]
    return n.ending("SVDF", [*inputs, n.state([3, 210], state)], [3, 21], [2])


def lstm(dtype, steps=100, fed=False):
    n, units = Single(dtype), 13
    inputs = [n.input([2, steps, 20])]
    inputs += [n.input([units, 20]) if fed else n.constant([units, 20], n.filters)]
    inputs += [n.constant([units, k], n.filters) for k in [20] * 3 + [units] * 4]
    inputs += [-1] * 3 + [n.bias(units) for _ in range(4)] + [-1] * 2
    cell = "f32" if dtype == "f32" else "i16"
    inputs += [n.state([2, units], kind) for kind in (dtype, cell)] + [-1] * 4
    tanh = [Scalar("b", 4)]
    return n.ending("UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, [2, steps, units], tanh)


def softmax(dtype):
    n = Single(dtype)
    scale, zero = (1 / 256, -128) if dtype == "i8" else (1 / 32768, 0)
    fields = {4: {2: Array("f", [scale]), 3: Array("q", [zero])}} if n.scale else {}
    inputs, beta = [n.input([40, 50])], [Scalar("f", 1)]
    return n.ending("SOFTMAX", inputs, None, beta, scale=None, fields=fields)


def binary(name, dtype, shape=(40, 50)):
    n = Single(dtype)
    return n.ending(name, [n.input(list(shape)), n.input(list(shape))], None)


def moved(name, rank):
    """Pads nothing, or keeps the order of the axes."""
    n = Single("i8")
    how = ([rank, 2], [0] * 2 * rank) if "PAD" in name else ([rank], range(rank))
    return n.ending(name, [n.input([6] * rank), n.integers(*how)], None)


def with_zero_point(model):
    g = model.main
    g.tensors[g.outputs[0]].fields[4][3] = Array("q", [3])
    return model


def without_bias(model):
    model.main.operators[0].inputs.pop()
    return model


IMAGE, ROW, GREY = [1, 14, 12, 15], [1, 1, 90, 36], [1, 40, 40, 1]
CASES = {
    "conv": conv(IMAGE, (3, 3)),
    "conv_f32": conv(IMAGE, (3, 3), dtype="f32"),
    "conv_i4": conv(IMAGE, (3, 3), filters="i4"),
    "conv_i16": conv(IMAGE, (3, 3), dtype="i16"),
    "conv_i16_narrow_bias": conv(IMAGE, (3, 3), dtype="i16", bias="i32"),
    "conv_tiny": conv([1, 2, 2, 1], (1, 1), 40),
    "conv_1x1": conv(IMAGE, (1, 1)),
    "conv_1x1_i16": conv(IMAGE, (1, 1), dtype="i16"),
    "conv_1x1_strided": conv(IMAGE, (1, 1), stride=2),
    "conv_1x1_dilated": conv(IMAGE, (1, 1), dilation=2),
    "conv_1x1_grouped": conv(IMAGE, (1, 1), groups=5),
    "conv_row": conv(ROW, (1, 5)),
    "conv_row_valid": conv(ROW, (1, 5), padding=VALID),
    "conv_row_uneven": conv(ROW, (1, 2)),
    "conv_row_strided": conv(ROW, (1, 7), stride=2),
    "conv_row_with_remainder": conv(ROW, (1, 3), stride=2, padding=VALID),
    "conv_row_all_padded": conv([1, 1, 3, 800], (1, 5)),
    "conv_row_dilated": conv(ROW, (1, 5), dilation=2),
    "conv_row_grouped": conv(ROW, (1, 5), groups=2),
    "conv_row_odd_depth": conv([1, 1, 90, 35], (1, 5)),
    "conv_row_tall_filter": conv(ROW, (3, 5)),
    "conv_row_unread": conv(ROW, (1, 4), stride=3, padding=VALID),
    "conv_row_all_padded_i4": conv([1, 1, 3, 800], (1, 5), filters="i4"),
    "conv_grouped_i4": conv(IMAGE, (3, 3), groups=5, filters="i4"),
    "conv_grouped_i16": conv(IMAGE, (3, 3), groups=5, dtype="i16"),
    "depthwise_3x3": depthwise(IMAGE, (3, 3)),
    "depthwise_5x3": depthwise(IMAGE, (5, 3)),
    "depthwise_f32": depthwise(IMAGE, (5, 3), dtype="f32"),
    "depthwise_i4": depthwise(IMAGE, (3, 3), filters="i4"),
    "depthwise_i16": depthwise(IMAGE, (5, 3), dtype="i16"),
    "depthwise_tiny": depthwise([2, 1, 1, 20], (1, 1)),
    "depthwise_batched": depthwise([2, *IMAGE[1:]], (5, 3)),
    "depthwise_dilated": depthwise(IMAGE, (5, 3), dilation=2),
    "depthwise_multiplied": depthwise(IMAGE, (5, 3), 2),
    "depthwise_grey": depthwise(GREY, (5, 3)),
    "depthwise_grey_multiplied": depthwise(GREY, (5, 3), 8),
    "depthwise_grey_1x1": depthwise(GREY, (1, 1), 8),
    "depthwise_grey_i4": depthwise(GREY, (5, 3), 8, filters="i4"),
    "transposed": transposed([1, 9, 8, 16], (3, 3), (2, 2)),
    "transposed_deep": transposed([1, 9, 8, 17], (3, 3), (2, 2)),
    "transposed_far": transposed([1, 9, 8, 17], (2, 2), (3, 1)),
    "transposed_wide": transposed([1, 9, 8, 17], (2, 4), (1, 3)),
    "transposed_f32": transposed([1, 9, 8, 5], (3, 3), (2, 2), "f32"),
    "transposed_i16": transposed([1, 9, 8, 5], (3, 3), (2, 2), "i16"),
    "transposed_i16_bias": transposed([1, 9, 8, 5], (3, 3), (2, 2), "i16", "i16"),
    "dense": dense([30, 64]),
    "dense_f32": dense([30, 64], "f32"),
    "dense_i4": dense([30, 64], filters="i4"),
    "dense_i16": dense([30, 64], "i16"),
    "dense_tiny": dense([1, 4]),
    "dense_per_channel": dense([30, 64], per_channel=True),
    "dense_fed_filter": dense([30, 64], fed="filter"),
    "dense_fed_bias": dense([30, 64], fed="bias"),
    "dense_rank_3": dense([2, 15, 64]),
    "dense_rank_3_per_channel": dense([2, 15, 64], per_channel=True),
    "dense_rank_3_odd_depth": dense([2, 15, 63]),
    "dense_rank_1": dense([2000]),
    "dense_rank_5": dense([1, 1, 2, 15, 64]),
    "dense_i16_per_channel": dense([30, 64], "i16", per_channel=True),
    "dense_i16_narrow_bias": dense([30, 64], "i16", bias="i32"),
    "matmul_left": matmul("i8", left=True),
    "matmul_right": matmul("i8", right=True),
    "matmul_rank_5": matmul("i8", batch=(1, 2, 2)),
    "svdf_f32": svdf("f32", "f32"),
    "svdf_i8": svdf("i8", "i8"),
    "svdf_i16": svdf("i8", "i16"),
    "svdf_fed": svdf("i8", "i8", fed=True),
    "lstm_tiny": lstm("i8", steps=1),
    "lstm_fed": lstm("i8", fed=True),
    "maximum_rank_5": binary("MAXIMUM", "f32", [4] * 5),
    "transpose": moved("TRANSPOSE", 3),
    "transpose_rank_5": moved("TRANSPOSE", 5),
    "pad": moved("PAD", 4),
    "pad_rank_5": moved("PAD", 5),
    "padv2_rank_5": moved("PADV2", 5),
    "minimum_rank_5": binary("MINIMUM", "i8", [4] * 5),
    "transposed_i16_no_bias": without_bias(transposed(IMAGE, (3, 3), (2, 2), "i16")),
    "add_zero_point": with_zero_point(binary("ADD", "i16")),
    "conv_zero_point": with_zero_point(conv(IMAGE, (3, 3), dtype="i16")),
    "dense_zero_point": with_zero_point(dense([30, 64], "i16")),
    "depthwise_zero_point": with_zero_point(depthwise(IMAGE, (3, 3), dtype="i16")),
}
for kind in BIAS:
    CASES |= {
        f"matmul_{kind}": matmul(kind),
        f"average_{kind}": pool("AVERAGE_POOL_2D", kind),
        f"max_pool_{kind}": pool("MAX_POOL_2D", kind),
        f"lstm_{kind}": lstm(kind),
        f"softmax_{kind}": softmax(kind),
        f"add_{kind}": binary("ADD", kind),
        f"mul_{kind}": binary("MUL", kind),
    }
