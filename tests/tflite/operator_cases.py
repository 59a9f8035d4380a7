"""A small model for each operator, type and option that the host runs.

CASES maps a name to a function that gives the file.
"""

import functools
import itertools

import numpy as np
from networks import NONE, RELU, RELU6, RELU_N1_TO_1, SAME, VALID, Network, schema

CASES = {}
FLOAT, BYTES = ["float32"], ["float32", "int8"]
QUANTIZED = ["int8", "int16"]
USUAL = FLOAT + QUANTIZED
EVERY = [*USUAL, "int32"]
ACTIVATIONS = [NONE, RELU, RELU_N1_TO_1, RELU6]


def build(body, dtype, arguments):
    n = Network(dtype)
    outputs = body(n, *arguments)
    return n.file(*(outputs if isinstance(outputs, list) else [outputs]))


def case(dtypes, *choices):
    """Adds a case for each type and each combination of the function's arguments."""

    def register(body):
        for dtype, *arguments in itertools.product(dtypes, *choices):
            name = "-".join(map(str, [body.__name__, dtype, *arguments]))
            CASES[name.replace(" ", "")] = functools.partial(
                build, body, dtype, arguments
            )
        return body

    return register


WINDOWS = [
    {"window": (1, 1)},
    {"window": (3, 3), "activation": RELU6},
    {"window": (3, 3), "stride": (2, 2), "activation": RELU},
    {"window": (4, 2), "stride": (1, 3), "activation": RELU_N1_TO_1},
    {"window": (2, 3), "dilation": (3, 2), "padding": VALID},
    {"window": (3, 3), "dilation": (2, 2), "stride": (2, 1), "per_channel": False},
    {"window": (10, 1), "padding": VALID},
]


@case(USUAL, [*WINDOWS, {"groups": 2}, {"bias": False}])
def conv(n, options):
    return n.conv(n.input(2, 10, 9, 6), 10, **options)


@case(USUAL, [1, 3], WINDOWS)
def depthwise(n, multiplier, options):
    return n.conv(n.input(2, 10, 9, 5), 5 * multiplier, depthwise=True, **options)


@case(["int8"], [3, 8], [False, True])
def int4_conv(n, depth, depthwise):
    return n.conv(n.input(1, 6, 5, depth), depth, weights="int4", depthwise=depthwise)


@case(["int16"])
def conv_with_narrow_bias(n):
    return n.conv(n.input(1, 6, 5, 4), 7, bias="int32")


@case(USUAL, [((3, 3), (2, 2)), ((2, 2), (2, 2)), ((4, 1), (3, 2))], [SAME, VALID])
def transposed(n, geometry, padding):
    bias, activation = (None, RELU) if padding == SAME else (False, NONE)
    return n.transposed(n.input(2, 5, 4, 6), 7, *geometry, padding, activation, bias)


@case(USUAL, [(1, 70), (2, 3, 9)], [{}, {"bias": False}, {"activation": RELU6}])
@case(QUANTIZED, [(3, 33)], [{"per_channel": True}, {"bias": "int32"}])
@case(["int8"], [(3, 33), (1, 32)], [{"weights": "int4"}])
def dense(n, shape, options):
    return n.dense(n.input(*shape), 19, **options)


@case(["int16"], range(3))
def dense_rounding(n, skipped):
    """So many results that an error in a multiplier's last bits shows."""
    n.rng.random(skipped)
    return n.dense(n.input(1000, 3), 50, bias="int32")


@case(USUAL, [False, True], [False, True], [False, True])
def batch_matmul(n, adjoin_a, adjoin_b, constant):
    a = n.input(2, 1, *((7, 5) if adjoin_a else (5, 7)))
    b = n.activation([3, *((4, 7) if adjoin_b else (7, 4))], reach=1)
    b = n.random(b) if constant else n.feed(b)
    y = n.activation([2, 3, 5, 4])
    return n.add("BATCH_MATMUL", [a, b], y, adjX=adjoin_a, adjY=adjoin_b)


POOLS = [
    ((2, 2), (2, 2), VALID, NONE),
    ((3, 3), (2, 2), SAME, RELU),
    ((4, 2), (1, 3), SAME, RELU_N1_TO_1),
    ((10, 9), (10, 9), VALID, NONE),
]


@case(USUAL, ["AVERAGE_POOL_2D", "MAX_POOL_2D"], POOLS)
@case(FLOAT, ["L2_POOL_2D"], POOLS)
def pool(n, name, options):
    return n.pool(name, n.input(2, 10, 9, 5), *options)


@case(EVERY, ["ADD", "MUL"], [(2, 5, 4, 7), (7,), (2, 1, 4, 1)], [NONE])
@case(USUAL, ["SUB", "SQUARED_DIFFERENCE"], [(2, 5, 4, 7), (7,)], [NONE])
@case(USUAL, ["ADD", "SUB", "MUL"], [(5, 1, 7)], ACTIVATIONS[1:])
def binary(n, name, shape, activation):
    return n.binary(name, n.input(2, 5, 4, 7), n.input(*shape), activation)


@case(["int16"], ["ADD", "SUB", "MUL", "RELU", "ABS"])
def rounding(n, name):
    """As dense_rounding."""
    x = n.input(40000)
    if name in ("RELU", "ABS"):
        return n.unary(name, x)
    return n.binary(name, x, n.input(40000))


@case(USUAL, ["ADD", "SUB", "MUL"], [(), (7,)])
def constant_first(n, name, shape):
    return n.binary(name, n.random(n.activation(shape)), n.input(3, 5, 7))


@case(EVERY, ["MAXIMUM", "MINIMUM"])
def extreme(n, name):
    x = n.input(3, 5, 7)
    return n.binary(name, x, n.feed(n.like(x, [5, 1])))


@case(["float32", "int32"], ["DIV"])
@case(FLOAT, ["FLOOR_DIV", "FLOOR_MOD"])
def divide(n, name):
    return n.binary(name, n.input(9, 4), n.constant([3, -7, 1, 250], n.dtype))


@case(["int8"])
def divide_quantized(n):
    by = n.constant([30, -70, 101, 55], n.dtype, scale=0.02)
    return n.binary("DIV", n.input(60, 4), by)


@case(BYTES)
def add_n(n):
    x = n.input(5, 9)
    parts = [x, n.feed(n.like(x)), n.feed(n.like(x))]
    return n.add("ADD_N", parts, n.activation(x.shape))


@case(USUAL, ["LOGISTIC", "TANH", "RELU", "RELU6", "ABS"])
@case(BYTES, ["HARD_SWISH", "ELU", "LOG_SOFTMAX"])
@case(FLOAT, ["EXP", "NEG", "SIN", "COS", "SQUARE", "FLOOR", "CEIL", "ROUND"])
def unary(n, name):
    x = n.feed(n.activation([30, 40], reach=7))
    # The host's int8 RELU6 ignores its result's scheme.
    return n.add(name, [x], n.like(x)) if name == "RELU6" else n.unary(name, x)


@case(FLOAT, ["SQRT", "LOG"])
@case(USUAL, ["RSQRT"])
def of_positives(n, name):
    x = n.input(20, 30)
    floor = n.holding(n.like(x, [1]), np.array([x.zero + 1], n.dtype).tobytes())
    return n.unary(name, n.binary("MAXIMUM", x, floor))


@case(["int16"], ["LOGISTIC", "TANH"], [2**-15, 2**-12, 2**-11, 2**-10, 3e-6, 0.01])
def logistic_scales(n, name, scale):
    return n.unary(name, n.feed(n.tensor([20000], "int16", scale)))


@case(USUAL, [0.1, 1.5])
def leaky_relu(n, alpha):
    return n.unary("LEAKY_RELU", n.input(20, 30), alpha=alpha)


@case(BYTES, [(1, 1, 7), (5, 4, 1)])
def prelu(n, shape):
    x, alpha = n.input(2, 5, 4, 7), n.random(n.activation(shape, reach=1))
    return n.add("PRELU", [x, alpha], n.activation(x.shape))


@case(USUAL, [(40, 1), (20, 3), (2, 3, 200)], [1.0, 3.7])
def softmax(n, shape, beta):
    return n.unary("SOFTMAX", n.input(*shape), beta=beta)


@case(["int8"])
def softmax_to_16_bits(n):
    y = n.tensor([9, 12], "int16", 2**-16, -32768)
    return n.add("SOFTMAX", [n.input(9, 12)], y, beta=1.0)


@case(BYTES)
def l2_normalization(n):
    return n.unary("L2_NORMALIZATION", n.input(12, 21), fusedActivationFunction=NONE)


@case(["float32", "int16", "int8"], ["int8", "int16"])
@case(["int8"], ["uint8"])
@case(["uint8"], ["int8"])
def quantize(n, to):
    return n.add("QUANTIZE", [n.input(900)], n.activation([900], to, 1.5))


@case(QUANTIZED)
def quantize_to_32_bits(n):
    return n.add("QUANTIZE", [n.input(900)], n.tensor([900], "int32", 7e-5))


@case([*QUANTIZED, "uint8"])
def dequantize(n):
    return n.add("DEQUANTIZE", [n.input(900)], n.tensor([900], "float32"))


@case([*EVERY, "bool"], ["float32", "int32", "int16", "int8"])
def cast(n, to):
    return n.add("CAST", [n.input(90)], n.tensor([90], to))


@case(USUAL, ["MEAN", "SUM"], [(1, 2), (3,), (0, -2)], [False, True])
@case(BYTES, ["REDUCE_MAX", "REDUCE_MIN"], [(1, 2), (3,)], [True])
def reduce(n, name, axes, same_scheme):
    x = n.input(2, 7, 5, 6)
    return n.reduce(name, x, axes, keep=len(axes) == 2, same_scheme=same_scheme)


@case(BYTES, ["ARG_MAX", "ARG_MIN"], [1, -1])
def position(n, name, axis):
    x, y = n.input(3, 40, 40), n.tensor([3, 40], "int32")
    return n.add(name, [x, n.constant([axis])], y, outputType=2)


@case(BYTES, [False, True], [False, True])
def cumsum(n, exclusive, reverse):
    operands, y = [n.input(3, 6, 5), n.constant(1)], n.activation([3, 6, 5])
    return n.add("CUMSUM", operands, y, exclusive=exclusive, reverse=reverse)


@case(BYTES, ["EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"])
def compare(n, name):
    return n.add(name, [n.input(40, 1), n.input(50)], n.tensor([40, 50], "bool"))


@case(["bool"], ["LOGICAL_AND", "LOGICAL_OR"])
def logical(n, name):
    return n.unary("LOGICAL_NOT", n.binary(name, n.input(6, 5), n.input(5)))


@case(USUAL)
def select(n):
    x = n.input(4, 5)
    operands = [n.input(4, 1, dtype="bool"), x, n.feed(n.like(x, [5]))]
    return n.add("SELECT_V2", operands, n.like(x))


SIZES = [(10, 14), (13, 9), (3, 4), (1, 1)]


@case(USUAL, ["RESIZE_NEAREST_NEIGHBOR"], SIZES, ["plain", "corners", "centers"])
@case(BYTES, ["RESIZE_BILINEAR"], SIZES, ["plain", "corners", "centers"])
def resize(n, name, size, mode):
    x = n.input(2, 5, 7, 3)
    return n.resize(name, x, size, mode == "corners", mode == "centers")


PADS = [[0, 0], [1, 2], [3, 0], [0, 1]]


@case(EVERY)
def pad(n):
    return n.pad(n.input(2, 5, 4, 3), PADS)


@case(USUAL)
def pad_with_value(n):
    x = n.input(2, 5, 4, 3)
    operands = [x, n.constant(PADS), n.random(n.like(x, [1]))]
    return n.add("PADV2", operands, n.like(x, [2, 8, 7, 4]))


@case(BYTES, [0, 1])
def mirror_pad(n, mode):
    return n.pad(n.input(2, 5, 4, 3), PADS, "MIRROR_PAD", mode=mode)


@case(EVERY, [0, 2, -1])
def concatenation(n, axis):
    x = n.input(2, 3, 4, 5)
    return n.concat([x, n.feed(n.like(x)), x], axis)


# Each operator's constant arguments, result's shape and options, for [2, 4, 6, 8].
MOVES = {
    "RESHAPE": ([[8, -1]], [8, 48], {}),
    "EXPAND_DIMS": ([[-2]], [2, 4, 6, 1, 8], {}),
    "TRANSPOSE": ([[2, 0, 3, 1]], [6, 2, 8, 4], {}),
    "SLICE": ([[1, 0, 2, 3], [1, -1, 3, 2]], [1, 4, 3, 2], {}),
    "REVERSE_V2": ([[1, 2]], [2, 4, 6, 8], {}),
    "DEPTH_TO_SPACE": ([], [2, 8, 12, 2], {"blockSize": 2}),
    "SPACE_TO_DEPTH": ([], [2, 2, 3, 32], {"blockSize": 2}),
    "SPACE_TO_BATCH_ND": ([[2, 3], [[1, 1], [2, 1]]], [12, 3, 3, 8], {}),
    "BATCH_TO_SPACE_ND": ([[2, 1], [[1, 2], [0, 1]]], [1, 5, 5, 8], {}),
    "GATHER": ([[[5, 0], [2, 2]]], [2, 4, 2, 2, 8], {"axis": 2}),
    "GATHER_ND": ([[[1, 3], [0, 2], [1, 0]]], [3, 6, 8], {}),
    "BROADCAST_TO": ([[3, 2, 4, 6, 8]], [3, 2, 4, 6, 8], {}),
    "ZEROS_LIKE": ([], [2, 4, 6, 8], {}),
}


@case(BYTES, MOVES)
def move(n, name):
    arguments, shape, options = MOVES[name]
    return n.move(name, n.input(2, 4, 6, 8), arguments, shape, **options)


@case(BYTES, [(), (2,)])
def squeeze(n, axes):
    shape = [1, 3, 4] if axes else [3, 4]
    return n.move("SQUEEZE", n.input(1, 3, 1, 4), [], shape, squeezeDims=list(axes))


@case(
    BYTES,
    [
        ([0, 1, -5], [9, -1, 7], [1, 2, 3], [4, 2, 2], {}),
        ([3, 0, 6], [0, 0, 1], [-1, -2, -2], [3, 3, 3], {"beginMask": 2, "endMask": 2}),
        ([1, -2, 0], [2, -1, 4], [1, 1, 1], [4], {"shrinkAxisMask": 3}),
    ],
)
def strided_slice(n, given):
    *arguments, shape, options = given
    options = {"beginMask": 0} | options
    return n.move("STRIDED_SLICE", n.input(4, 6, 7), arguments, shape, **options)


@case(USUAL)
def split(n):
    x = n.input(2, 6, 3)
    parts = [n.like(x, [2, 2, 3]) for _ in range(3)]
    n.add("SPLIT", [n.constant(1), x], parts, numSplits=3)
    uneven = [n.like(x, [2, 6, size]) for size in (1, 2)]
    operands = [x, n.constant([1, 2]), n.constant(-1)]
    return parts + n.add("SPLIT_V", operands, uneven, numSplits=2)


@case(BYTES)
def pack(n):
    x = n.input(2, 3, 4)
    parts = n.add("UNPACK", [x], [n.like(x, [2, 4]) for _ in range(3)], num=3, axis=1)
    return n.add("PACK", parts[::-1], n.like(x, [2, 4, 3]), valuesCount=3, axis=-1)


@case(BYTES)
def fill(n):
    value, shape = n.input(), n.tensor([2], "int32")
    n.add("SHAPE", [n.input(3, 5)], shape, outType=2)
    return [shape, n.add("FILL", [n.constant([3, 5]), value], n.like(value, [3, 5]))]


@case(BYTES)
def embedding_lookup(n):
    table = n.input(6, 5)
    return n.add(
        "EMBEDDING_LOOKUP", [n.constant([4, 0, 4]), table], n.like(table, [3, 5])
    )


@case(BYTES)
def dynamic_update_slice(n):
    x = n.input(6, 5)
    operands = [x, n.feed(n.like(x, [2, 3])), n.input(2, dtype="int32")]
    return n.add("DYNAMIC_UPDATE_SLICE", operands, n.like(x))


@case(["int8"], [1, 3], [1, 2], [1, 7], ["int8", "int16"])
@case(FLOAT, [1, 3], [1, 2], [1, 7], ["float32"])
def svdf(n, batch, rank, memory, state):
    return n.svdf(n.input(batch, 13), 5, rank, memory, state)


@case(FLOAT, [NONE, RELU_N1_TO_1, RELU6, 4])
def svdf_activation(n, activation):
    return n.svdf(n.input(2, 13), 5, 2, 4, activation=activation)


@case(USUAL, [(1, 1, 9), (3, 5, 9)], [False, True], [0.0, 0.8])
def lstm(n, shape, time_major, clip):
    return n.lstm(n.input(*shape), 7, time_major, clip)


@case(QUANTIZED, [2**-15, 2**-13, 2**-11, 2**-9, 3e-4])
def lstm_cell(n, scale):
    return n.lstm(n.input(2, 4, 9), 7, cell_scale=scale)


@case(["int8"], [1, 5])
def circular_buffer(n, slots):
    """The host keeps the result in its arena, so nothing else may use those bytes."""
    x = n.input(1, 1, 2, 3)
    return n.add("CIRCULAR_BUFFER", [x], n.like(x, [1, slots, 2, 3]), cycles_max=1)


def signal(n, name, inputs, *results, **options):
    """Each result is a shape and a type."""
    outputs = [n.tensor(*result) for result in results]
    return n.add("Signal" + name, inputs, outputs, **options)


def as_signed(n, x):
    """The host's Python interface takes no uint32."""
    return n.add("CAST", [x], n.tensor(x.shape, "int32"))


def as_unsigned(n, x):
    return n.add("CAST", [x], n.tensor(x.shape, "uint32"))


def wide_input(n, size):
    """A uint32 of any magnitude."""
    a, b = n.input(size, dtype="int32"), n.input(size, dtype="int32")
    shifts = n.constant(2 ** n.rng.integers(0, 31, size))
    return as_unsigned(n, n.binary("DIV", n.binary("MUL", a, b), shifts))


def if_valid(n, y, valid):
    """The host leaves a result that is not valid unwritten."""
    zero = n.constant([0], "int16")
    return [n.add("SELECT_V2", [valid, y, zero], n.like(y)), valid]


def samples(n, *shape):
    return n.feed(n.tensor(shape, n.dtype))


@case(["int16"], [0, 3, 20])
def delay(n, length):
    return signal(
        n, "Delay", [samples(n, 2, 8)], ([2, 8], "int16"), delay_length=length
    )


@case(["int16"], [4, 10, 12], [False, True])
def framer(n, size, prefill):
    results = ([2, 2, size], "int16"), ([], "bool")
    options = {"frame_size": size, "frame_step": 4, "prefill": prefill}
    return if_valid(n, *signal(n, "Framer", [samples(n, 2, 8)], *results, **options))


@case(["int16"], [(0, 0, 1), (2, 0, 1), (1, 2, 3), (2, 1, 4)])
def stacker(n, context):
    left, right, step = context
    results = ([5 * (left + right + 1)], "int16"), ([], "bool")
    options = {"stacker_left_context": left, "stacker_right_context": right}
    options |= {"num_channels": 5, "stacker_step": step}
    return if_valid(n, *signal(n, "Stacker", [samples(n, 5)], *results, **options))


def type_option(n):
    return {"T": getattr(schema.TensorType, n.dtype.upper())}


@case(["int16", "float32"], [1, 3], [2, 7])
def overlap_add(n, frames, step):
    x, result = samples(n, 2, frames, 7), ([2, frames * step], n.dtype)
    return signal(n, "OverlapAdd", [x], result, frame_step=step, **type_option(n))


@case(["int16"], [0, 12])
def window(n, shift):
    operands = [samples(n, 3, 20), n.random(n.tensor([20], "int16"))]
    return signal(n, "Window", operands, ([3, 20], "int16"), shift=shift)


@case(["int16"], [1, 9])
def auto_scale(n, size):
    return signal(
        n, "FftAutoScale", [samples(n, size)], ([size], "int16"), ([], "int32")
    )


@case(["int16", "int32", "float32"], [4, 8, 64, 512], ["Rfft", "Irfft"])
def fourier(n, length, name):
    sizes = (length - 1, length + 2) if name == "Rfft" else (length + 2, length)
    x, result = samples(n, 2, sizes[0]), ([2, sizes[1]], n.dtype)
    return signal(n, name, [x], result, fft_length=length, **type_option(n))


@case(["int16"])
def energy(n):
    range_ = {"start_index": 0, "end_index": 9}
    (y,) = signal(n, "Energy", [samples(n, 18)], ([9], "uint32"), **range_)
    return as_signed(n, y)


@case(["int32"], [0, 3])
def filter_bank(n, scale_bits):
    widths = n.rng.integers(0, 5, 13)
    lists = [n.rng.integers(0, 4097, widths.sum()) for _ in range(2)]
    lists += [n.rng.integers(0, 26, 13), widths.cumsum() - widths, widths]
    operands = [wide_input(n, 30), *(n.constant(values, "int16") for values in lists)]
    (y,) = signal(n, "FilterBank", operands, ([12], "uint64"), num_channels=12)
    operands = [y, n.constant(scale_bits)]
    return as_signed(n, *signal(n, "FilterBankSquareRoot", operands, ([12], "uint32")))


@case(["int32"], [False, True], [0, 10])
def spectral_subtraction(n, clamping, bits):
    options = {"smoothing": 409, "one_minus_smoothing": 15975, "smoothing_bits": bits}
    options |= {"alternate_smoothing": 983, "alternate_one_minus_smoothing": 15401}
    options |= {"min_signal_remaining": 819, "spectral_subtraction_bits": 14}
    options |= {"num_channels": 31, "clamping": clamping}
    name, results = "FilterBankSpectralSubtraction", [([31], "uint32")] * 2
    outputs = signal(n, name, [wide_input(n, 31)], *results, **options)
    return [as_signed(n, y) for y in outputs]


@case(["int32"], [6, 20])
def gain_control(n, shift):
    operands = [
        wide_input(n, 99),
        wide_input(n, 99),
        n.random(n.tensor([125], "int16")),
    ]
    return as_signed(n, *signal(n, "PCAN", operands, ([99], "uint32"), snr_shift=shift))


@case(["int32"], [(0, 1600), (3, 64), (1, 40000)])
def logarithm(n, given):
    options = {"input_correction_bits": given[0], "output_scale": given[1]}
    return signal(n, "FilterBankLog", [wide_input(n, 99)], ([99], "int16"), **options)
