"""Builds .tflite models with the host's own schema, in floats or quantised.

Real values stay near 1 from layer to layer, and scales are drawn to suit, so that
results use their type's range and some saturate.
"""

import math
from dataclasses import dataclass

import flatbuffers
import numpy as np
from flatbuffers import flexbuffers
from tflite_micro.tensorflow.lite.micro.python import schema_py_generated as schema

SAME, VALID = 0, 1
NONE, RELU, RELU_N1_TO_1, RELU6, TANH = range(5)
# Options that are not named like their operator.
OPTIONS = {
    "AVERAGE_POOL_2D": "Pool2D",
    "MAX_POOL_2D": "Pool2D",
    "L2_POOL_2D": "Pool2D",
    "L2_NORMALIZATION": "L2Norm",
    **dict.fromkeys(
        ["MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_ALL"], "Reducer"
    ),
}


@dataclass
class Tensor:
    index: int
    shape: list
    dtype: str
    scale: float | None
    zero: int


def window_count(size, window, stride, dilation, padding):
    reach = (window - 1) * dilation + 1 if padding == VALID else 1
    return (size - reach) // stride + 1


def options_table(name, fields):
    wanted = (OPTIONS.get(name, name).replace("_", "") + "Options").lower()
    (kind,) = (k for k in vars(schema.BuiltinOptions) if k.lower() == wanted)
    return getattr(schema.BuiltinOptions, kind), getattr(schema, kind + "T")(**fields)


def file_of(model):
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


class Network:
    """`dtype` is that of activations. Options take the schema's names."""

    def __init__(self, dtype, seed=0):
        self.dtype, self.rng = dtype, np.random.default_rng(seed)
        self.graph = schema.SubGraphT(tensors=[], inputs=[], outputs=[], operators=[])
        self.model = schema.ModelT(3, [], [self.graph], buffers=[schema.BufferT()])
        self.names = []

    @property
    def quantized(self):
        return self.dtype in ("int8", "int16")

    def file(self, *outputs):
        self.graph.outputs = [x.index for x in outputs]
        return file_of(self.model)

    def tensor(self, shape, dtype, scale=None, zero=0, axis=0, **fields):
        index, shape = len(self.graph.tensors), [int(n) for n in shape]
        kind = getattr(schema.TensorType, dtype.upper())
        table = schema.TensorT(shape, kind, name=f"t{index}", **fields)
        if scale is not None:
            scales = np.atleast_1d(np.float32(scale))
            table.quantization = schema.QuantizationParametersT(
                scale=scales, zeroPoint=[zero] * len(scales), quantizedDimension=axis
            )
        self.graph.tensors.append(table)
        return Tensor(index, shape, dtype, scale, zero)

    def activation(self, shape, dtype=None, reach=3.0, **fields):
        """If quantised, it spans about -reach to reach."""
        dtype = dtype or self.dtype
        if dtype not in ("int8", "uint8", "int16"):
            return self.tensor(shape, dtype, **fields)
        steps = 32768 if dtype == "int16" else 128
        scale = np.float32(reach / steps * self.rng.uniform(0.7, 1.4))
        zero = 0 if dtype == "int16" else int(self.rng.integers(-40, 40))
        zero += 128 * (dtype == "uint8")
        return self.tensor(shape, dtype, scale, zero, **fields)

    def like(self, x, shape=None):
        return self.tensor(
            x.shape if shape is None else shape, x.dtype, x.scale, x.zero
        )

    def feed(self, x):
        self.graph.inputs.append(x.index)
        return x

    def input(self, *shape, dtype=None):
        return self.feed(self.activation(shape, dtype, reach=2))

    def holding(self, x, data):
        self.graph.tensors[x.index].buffer = len(self.model.buffers)
        self.model.buffers.append(schema.BufferT(np.frombuffer(data, np.uint8)))
        return x

    def constant(self, values, dtype="int32", **scheme):
        values = np.asarray(values, dtype)
        return self.holding(
            self.tensor(values.shape, dtype, **scheme), values.tobytes()
        )

    def random(self, x):
        """Makes an activation a constant."""
        return self.holding(x, random_array(self.rng, x.shape, x.dtype).tobytes())

    def weight(self, shape, terms, axis=None, dtype="int8"):
        """For sums of `terms` products. With `axis`, each channel has a scale."""
        if not self.quantized:
            values = self.rng.normal(0, terms**-0.5, shape)
            return self.constant(values, self.dtype)
        top = {"int4": 7, "int8": 127, "int16": 2047}[dtype]
        values = self.rng.integers(-top, top + 1, shape)
        count = None if axis is None else shape[axis]
        scale = np.float32(self.rng.uniform(1, 3, count) / top / terms**0.5)
        if dtype != "int4":
            return self.constant(values, dtype, scale=scale, axis=axis or 0)
        halves = np.append(values, [0] * (values.size % 2)).astype(np.uint8) & 15
        x = self.tensor(shape, dtype, scale, axis=axis or 0)
        return self.holding(x, (halves[::2] | halves[1::2] << 4).tobytes())

    def bias(self, x, weight, count, dtype=None):
        """`dtype` may be False for none."""
        if dtype is False:
            return None
        values = self.rng.normal(0, 0.3, count)
        if not self.quantized:
            return self.constant(values, self.dtype)
        scale = x.scale * weight.scale
        dtype = dtype or ("int64" if x.dtype == "int16" else "int32")
        return self.constant(np.round(values / scale), dtype, scale=scale)

    def add(self, name, inputs, outputs, **options):
        """Returns `outputs`, which is one tensor or a list."""
        number = getattr(schema.BuiltinOperator, name, schema.BuiltinOperator.CUSTOM)
        custom = number == schema.BuiltinOperator.CUSTOM
        if name not in self.names:
            self.names.append(name)
            code = schema.OperatorCodeT(min(number, 127), builtinCode=number)
            code.customCode = name if custom else None
            self.model.operatorCodes.append(code)
        operator = schema.OperatorT(
            self.names.index(name),
            [-1 if x is None else x.index for x in inputs],
            [y.index for y in (outputs if isinstance(outputs, list) else [outputs])],
        )
        if custom:
            operator.customOptions = list(flexbuffers.Dumps(options))
        elif options:
            table = options_table(name, options)
            operator.builtinOptionsType, operator.builtinOptions = table
        self.graph.operators.append(operator)
        return outputs

    def move(self, name, x, arguments, shape, **options):
        """An operator that keeps x's scheme, and takes lists of integers."""
        inputs = [x, *map(self.constant, arguments)]
        return self.add(name, inputs, self.like(x, shape), **options)

    # Layers. Images are [N, H, W, C], and pairs give the height first.

    def conv(
        self,
        x,
        channels,
        window=(3, 3),
        stride=(1, 1),
        dilation=(1, 1),
        padding=SAME,
        activation=NONE,
        *,
        groups=1,
        depthwise=False,
        per_channel=True,
        weights="int8",
        bias=None,
    ):
        options = {
            "padding": padding,
            "strideH": stride[0],
            "strideW": stride[1],
            "dilationHFactor": dilation[0],
            "dilationWFactor": dilation[1],
            "fusedActivationFunction": activation,
        }
        depth = 1 if depthwise else x.shape[3] // groups
        shape = [1, *window, channels] if depthwise else [channels, *window, depth]
        axis = 3 * depthwise if per_channel else None
        weight = self.weight(shape, math.prod(window) * depth, axis, weights)
        if depthwise:
            options["depthMultiplier"] = channels // x.shape[3]
        size = map(window_count, x.shape[1:3], window, stride, dilation, [padding] * 2)
        y = self.activation([x.shape[0], *size, channels])
        operands = [x, weight, self.bias(x, weight, channels, bias)]
        name = "DEPTHWISE_CONV_2D" if depthwise else "CONV_2D"
        return self.add(name, [t for t in operands if t], y, **options)

    def transposed(
        self, x, channels, window, stride, padding=SAME, activation=NONE, bias=None
    ):
        size = [
            n * s if padding == SAME else (n - 1) * s + k
            for n, k, s in zip(x.shape[1:3], window, stride, strict=True)
        ]
        y = self.activation([x.shape[0], *size, channels])
        terms = x.shape[3] * max(1, math.prod(window) // math.prod(stride))
        weight = self.weight([channels, *window, x.shape[3]], terms, 0)
        bias = self.bias(x, weight, channels, bias)
        return self.add(
            "TRANSPOSE_CONV",
            [t for t in (self.constant(y.shape), weight, x, bias) if t],
            y,
            padding=padding,
            strideH=stride[0],
            strideW=stride[1],
            fusedActivationFunction=activation,
        )

    def dense(
        self, x, units, activation=NONE, per_channel=False, weights="int8", bias=None
    ):
        axis = 0 if per_channel else None
        weight = self.weight([units, x.shape[-1]], x.shape[-1], axis, weights)
        return self.add(
            "FULLY_CONNECTED",
            [x, weight, self.bias(x, weight, units, bias)],
            self.activation([*x.shape[:-1], units]),
            fusedActivationFunction=activation,
            keepNumDims=len(x.shape) > 2,
        )

    def pool(self, name, x, window, stride, padding=SAME, activation=NONE):
        size = map(window_count, x.shape[1:3], window, stride, (1, 1), [padding] * 2)
        return self.add(
            name,
            [x],
            self.like(x, [x.shape[0], *size, x.shape[3]]),
            padding=padding,
            strideH=stride[0],
            strideW=stride[1],
            filterHeight=window[0],
            filterWidth=window[1],
            fusedActivationFunction=activation,
        )

    def binary(self, name, a, b, activation=NONE):
        shape = np.broadcast_shapes(a.shape, b.shape)
        if name in ("MAXIMUM", "MINIMUM"):
            return self.add(name, [a, b], self.like(a, shape))
        options = {"fusedActivationFunction": activation}
        if name in ("ADD", "SUB"):
            options["potScaleInt16"] = False
        elif name not in ("MUL", "DIV"):
            options = {}
        return self.add(name, [a, b], self.activation(shape, a.dtype), **options)

    def unary(self, name, x, **options):
        """Some operators prescribe their result's scheme."""
        y = self.activation(x.shape)
        fixed = {"LOGISTIC": (1 / 256, -128), "SOFTMAX": (1 / 256, -128)}
        fixed |= {"TANH": (1 / 128, 0), "L2_NORMALIZATION": (1 / 128, 0)}
        fixed |= {"LOG_SOFTMAX": (1 / 16, 127)}
        if self.quantized and name in fixed:
            scale, zero = fixed[name] if x.dtype == "int8" else (2**-15, 0)
            y = self.rescheme(y, scale, zero)
        return self.add(name, [x], y, **options)

    def rescheme(self, x, scale, zero=0):
        table = self.graph.tensors[x.index].quantization
        table.scale, table.zeroPoint = [scale], [zero]
        return Tensor(x.index, x.shape, x.dtype, np.float32(scale), zero)

    def pad(self, x, pads, name="PAD", **options):
        shape = np.sum(pads, 1) + x.shape
        return self.move(name, x, [pads], shape, **options)

    def concat(self, parts, axis):
        first = parts[0]
        if self.quantized:
            parts = [
                x
                if (x.scale, x.zero) == (first.scale, first.zero)
                else self.add("QUANTIZE", [x], self.like(first, x.shape))
                for x in parts
            ]
        shape = np.concatenate([np.empty(x.shape) for x in parts], axis).shape
        return self.add("CONCATENATION", parts, self.like(first, shape), axis=axis)

    def resize(self, name, x, size, corners=False, centers=False):
        shape = [x.shape[0], *size, x.shape[3]]
        options = {"alignCorners": corners, "halfPixelCenters": centers}
        return self.move(name, x, [size], shape, **options)

    def reduce(self, name, x, axes, keep=True, same_scheme=False):
        shape = np.empty(x.shape, bool).any(tuple(axes), keepdims=keep).shape
        reach = 12 if name == "SUM" else 1.5
        y = self.like(x, shape) if same_scheme else self.activation(shape, None, reach)
        return self.add(name, [x, self.constant(axes)], y, keepDims=keep)

    def svdf(self, x, units, rank, memory, state="int16", activation=RELU):
        batch, size = x.shape
        state = state if self.quantized else self.dtype
        kept = self.activation(
            [batch, units * rank * memory], state, 6, isVariable=True
        )
        feature = self.weight([units * rank, size], size)
        time = self.weight([units * rank, memory], rank * memory, dtype=state)
        return self.add(
            "SVDF",
            [x, feature, time, self.bias(kept, time, units, "int32"), kept],
            self.activation([batch, units]),
            rank=rank,
            fusedActivationFunction=activation,
        )

    def lstm(self, x, units, time_major=False, clip=0.0, cell_scale=2**-12):
        shape, size = [x.shape[int(time_major)], units], x.shape[2]
        hidden = self.activation(shape, reach=1, isVariable=True)
        cell = ("int16", cell_scale) if self.quantized else (self.dtype,)
        weights = [self.weight([units, n], n / 4) for n in [size] * 4 + [units] * 4]
        operands = [x, *weights, *[None] * 3]
        operands += [self.bias(x, weight, units) for weight in weights[:4]]
        operands += [None, None, hidden, self.tensor(shape, *cell, isVariable=True)]
        return self.add(
            "UNIDIRECTIONAL_SEQUENCE_LSTM",
            operands + [None] * 4,
            self.like(hidden, [*x.shape[:2], units]),
            fusedActivationFunction=TANH,
            cellClip=clip,
            timeMajor=time_major,
        )


def random_array(rng, shape, dtype):
    """Integers span their type, or if wide a part in which products fit."""
    dtype = np.dtype(dtype)
    if dtype.kind == "f":
        return rng.uniform(-2, 2, shape).astype(dtype)
    if dtype.kind == "b":
        return rng.integers(0, 2, shape).astype(dtype)
    limits = np.iinfo(dtype if dtype.itemsize < 4 else np.int16)
    return rng.integers(limits.min, limits.max + 1, shape).astype(dtype)
