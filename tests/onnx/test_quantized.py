"""Models from ONNX Runtime's quantiser, against ONNX Runtime."""

import re

import numpy as np
import onnx
import pytest
from harness import plan, run
from onnx import helper, numpy_helper
from onnxruntime import GraphOptimizationLevel, InferenceSession, SessionOptions
from onnxruntime import quantization as q


class Net:
    """Builds a float model with seeded weights."""

    def __init__(self, *shape):
        self.random = np.random.default_rng(0)
        self.shape, self.nodes, self.weights = shape, [], []

    def constant(self, values):
        name = f"w{len(self.weights)}"
        self.weights.append(numpy_helper.from_array(np.asarray(values), name))
        return name

    def weight(self, *shape, scale=0.3):
        return self.constant(np.float32(self.random.standard_normal(shape) * scale))

    def op(self, name, *inputs, **attributes):
        result = f"t{len(self.nodes)}"
        self.nodes.append(
            helper.make_node(name, inputs, [result], result, **attributes)
        )
        return result

    def conv(self, x, inputs, outputs, size=3, stride=1, group=1):
        scale = (2 * group / inputs) ** 0.5 / size
        weight = self.weight(outputs, inputs // group, size, size, scale=scale)
        window = {"pads": [size // 2] * 4, "strides": [stride] * 2, "group": group}
        return self.op("Conv", x, weight, self.weight(outputs), **window)

    def linear(self, x, inputs, outputs):
        product = self.op("MatMul", x, self.weight(inputs, outputs, scale=inputs**-0.5))
        return self.op("Add", product, self.weight(outputs))

    def reshape(self, x, *shape):
        return self.op("Reshape", x, self.constant(np.int64(shape)))

    def save(self, y, path):
        x = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, self.shape)
        y = helper.make_tensor_value_info(y, onnx.TensorProto.FLOAT, None)
        graph = helper.make_graph(self.nodes, "net", [x], [y], self.weights)
        opsets = [helper.make_opsetid("", 21)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
        onnx.save(onnx.shape_inference.infer_shapes(model), path)

    def sample(self):
        return {"x": np.float32(self.random.standard_normal(self.shape))}


def mobile():
    net = Net(1, 3, 32, 32)
    six = net.constant(np.float32(0)), net.constant(np.float32(6))
    x = net.op("Clip", net.conv("x", 3, 8), *six)
    wide = net.conv(x, 8, 48, 1)
    wide = net.op("Mul", wide, net.op("Sigmoid", wide))
    wide = net.op("HardSwish", net.conv(wide, 48, 48, group=48))
    gate = net.conv(net.op("GlobalAveragePool", wide), 48, 48, 1)
    wide = net.op("Mul", wide, net.op("HardSigmoid", gate))
    return net, net.op("Add", x, net.conv(wide, 48, 8, 1))


def residual():
    net = Net(2, 3, 32, 32)
    x = net.op("Relu", net.conv("x", 3, 32, 5))
    x = net.op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    y = net.conv(net.op("Relu", net.conv(x, 32, 32, group=4)), 32, 32)
    x = net.op("Relu", net.op("Add", x, y))
    x = net.op("AveragePool", x, kernel_shape=[3, 3], strides=[3, 3])
    x = net.op("Flatten", x)
    weight = net.weight(40, 800, scale=0.03)
    return net, net.op("Gemm", x, weight, net.weight(40), transB=1)


def unet():
    net = Net(1, 1, 32, 32)
    skip = net.op("LeakyRelu", net.conv("x", 1, 16), alpha=0.1)
    x = net.op("Pad", skip, net.constant(np.int64([0, 0, 0, 0, 0, 0, 1, 1])))
    x = net.op("Relu", net.conv(x, 16, 16, stride=2))
    x = net.op("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2])
    x = net.op("Resize", x, "", net.constant(np.float32([1, 1, 2, 2])))
    x = net.op("ConvTranspose", x, net.weight(16, 16, 2, 2), strides=[2, 2])
    return net, net.conv(net.op("Concat", x, skip, axis=1), 32, 2)


def transformer():
    net = Net(2, 12, 64)
    x = net.op("LayerNormalization", "x", net.weight(64, scale=1), net.weight(64))
    heads = [net.reshape(net.linear(x, 64, 64), 2, 12, 4, 16) for _ in range(3)]
    query, value = (net.op("Transpose", h, perm=[0, 2, 1, 3]) for h in heads[:2])
    scores = net.op("MatMul", query, net.op("Transpose", heads[2], perm=[0, 2, 3, 1]))
    scores = net.op("Softmax", net.op("Mul", scores, net.constant(np.float32(0.25))))
    mixed = net.op("Transpose", net.op("MatMul", scores, value), perm=[0, 2, 1, 3])
    x = net.op("Add", "x", net.linear(net.reshape(mixed, 2, 12, 64), 64, 64))
    return net, net.linear(net.op("Gelu", net.linear(x, 64, 160)), 160, 64)


class Samples(q.CalibrationDataReader):
    def __init__(self, net):
        self.left = [net.sample() for _ in range(4)]

    def get_next(self):
        return self.left.pop() if self.left else None


def static(activations="QUInt8", weights="QInt8", form="QDQ", channels=True, **extra):
    def quantize(net, source, target):
        q.quantize_static(
            source,
            target,
            Samples(net),
            quant_format=q.QuantFormat[form],
            activation_type=q.QuantType[activations],
            weight_type=q.QuantType[weights],
            per_channel=channels,
            extra_options=extra,
        )

    return quantize


def dynamic(weights, channels):
    def quantize(net, source, target):
        q.quantize_dynamic(
            source, target, per_channel=channels, weight_type=q.QuantType[weights]
        )

    return quantize


SCHEMES = {
    "uint8": static(),
    "symmetric": static("QInt8", ActivationSymmetric=True),
    "per_tensor": static("QInt8", channels=False, DedicatedQDQPair=True),
    "uint8_weights": static(weights="QUInt8", WeightSymmetric=False),
    "float_weights": static(AddQDQPairToWeight=True, QuantizeBias=False),
    "int16": static("QInt16"),
    "uint16": static("QUInt16"),
    "int4": static(weights="QInt4"),
    "uint4": static(weights="QUInt4", WeightSymmetric=False),
    "operators": static(form="QOperator"),
    "int8_operators": static("QInt8", form="QOperator", channels=False),
    "dynamic": dynamic("QInt8", True),
    "dynamic_uint8": dynamic("QUInt8", False),
}


def expected(path, inputs):
    """Of the operators as they stand, since ONNX Runtime's fusions round too."""
    options = SessionOptions()
    options.graph_optimization_level = GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    return InferenceSession(path, options).run(None, inputs)[0]


def rms(x):
    return np.sqrt(np.mean(np.square(x)))


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("make", [mobile, residual, unet, transformer])
def test_matches_onnx_runtime(make, scheme, tmp_path):
    net, y = make()
    floats, model = tmp_path / "float.onnx", tmp_path / "m.onnx"
    net.save(y, floats)
    SCHEMES[scheme](net, floats, model)
    inputs = net.sample()
    wanted = expected(model, inputs)
    # A rounding that falls the other way spreads, but stays below this.
    noise = rms(wanted - expected(floats, inputs))
    arenas = []
    for flags in [], ["--arena-budget=min"], ["--as-given"]:
        report = plan(model, tmp_path, *flags)
        assert report["opaque_operators"] == []
        error = rms(run(tmp_path, inputs)[0] - wanted)
        assert error <= noise / 2, flags
        arenas.append(report["arena_bytes"])
        print(make.__name__, scheme, flags, f"{error / noise:.3f}", arenas[-1])
    # The other forms leave some operators in floats.
    if make is not transformer and not re.search("dynamic|operators", scheme):
        share = 0.7 if "16" in scheme else 0.4
        assert arenas[0] <= share * plan(floats, tmp_path)["arena_bytes"]
