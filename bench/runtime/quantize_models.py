"""Writes the folders of export_models.py again in int8, as ONNX and as TFLite.

usage: quantize_models.py FOLDER...
ONNX Runtime's own tool makes int8.onnx, with weights per channel and the
unsigned activations that it runs fastest. int8.tflite has the same layers and
scales, unless one has no rule here. It pads as TensorFlow does.
"""

import sys
from pathlib import Path
from typing import Any

import flatbuffers  # type: ignore[import-not-found]
import numpy as np  # type: ignore[import-not-found]
import onnx  # type: ignore[import-not-found]
from ai_edge_litert import schema_py_generated as tfl  # type: ignore[import-not-found]
from onnxruntime import quantization  # type: ignore[import-not-found]


class Samples(quantization.CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, feed: dict[str, Any]) -> None:
        self.feeds = iter([feed])

    def get_next(self) -> Any:
        return next(self.feeds, None)


def table(kind: str, **fields: Any) -> Any:
    made = getattr(tfl, f"{kind}T")()
    for name, value in fields.items():
        setattr(made, name, value)
    return made


def channels_last(shape: list[int]) -> list[int]:
    return [shape[0], *shape[2:], shape[1]]


class Converter:
    """Each operator of a QDQ graph, with its neighbours, becomes one of TFLite's."""

    def __init__(self, model: Any) -> None:
        graph = onnx.shape_inference.infer_shapes(model).graph
        self.values = {x.name: onnx.numpy_helper.to_array(x) for x in graph.initializer}
        self.shapes = {
            x.name: [axis.dim_value for axis in x.type.tensor_type.shape.dim]
            for x in (*graph.input, *graph.value_info)
        }
        self.makers = {node.output[0]: node for node in graph.node}
        self.numbers: dict[str, int] = {}
        self.graph = table("SubGraph", tensors=[], operators=[])
        self.model = table("Model", version=3, subgraphs=[self.graph])
        self.model.buffers, self.model.operatorCodes = [table("Buffer")], []
        for node in graph.node:
            if node.op_type == "QuantizeLinear":
                self.convert(node)
        self.graph.outputs = [self.read(graph.output[0].name)]

    def tensor(self, shape: Any, scheme: Any = None, data: Any = None) -> int:
        wide = data is not None and data.dtype == np.int32
        made = table("Tensor", shape=list(shape), quantization=scheme)
        made.type = tfl.TensorType.INT32 if wide else tfl.TensorType.INT8
        if data is not None:
            made.buffer = len(self.model.buffers)
            bits = np.frombuffer(data.tobytes(), np.uint8)
            self.model.buffers.append(table("Buffer", data=bits))
        self.graph.tensors.append(made)
        return len(self.graph.tensors) - 1

    def scheme(self, node: Any, axis: int = 0) -> Any:
        scale, zero = (self.values[name].ravel() for name in node.input[1:])
        signed = zero.astype(np.int64) - (128 if zero.dtype == np.uint8 else 0)
        fields = {"scale": scale, "zeroPoint": signed, "quantizedDimension": axis}
        return table("QuantizationParameters", **fields)

    def read(self, name: str) -> int:
        return self.numbers[self.makers[name].input[0]]

    def weight(self, name: str, order: Any = None) -> int:
        node = self.makers[name]
        data = self.values[node.input[0]].transpose(order or (0,))
        return self.tensor(
            data.shape, self.scheme(node, (order or (0,)).index(0)), data
        )

    def integers(self, values: list[int]) -> int:
        return self.tensor([len(values)], data=np.array(values, np.int32))

    def convert(self, quantize: Any) -> None:
        source = quantize.input[0]
        shape = channels_last(self.shapes[source])
        y = self.numbers[quantize.output[0]] = self.tensor(shape, self.scheme(quantize))
        if source not in self.makers:
            self.graph.inputs = [y]
            return
        name, inputs, options = self.operator(self.makers[source], shape)
        code = getattr(tfl.BuiltinOperator, name)
        made = table("Operator", inputs=inputs, outputs=[y], builtinOptions=options)
        made.opcodeIndex = len(self.model.operatorCodes)
        if options:
            kind = type(options).__name__.removesuffix("T")
            made.builtinOptionsType = getattr(tfl.BuiltinOptions, kind)
        self.model.operatorCodes.append(
            table("OperatorCode", builtinCode=code, deprecatedBuiltinCode=code)
        )
        self.graph.operators.append(made)

    def operator(self, node: Any, shape: list[int]) -> tuple[str, list[int], Any]:
        # The tool leaves a classifier's mean, which is then reshaped, in floats.
        if self.makers[node.input[0]].op_type == "ReduceMean":
            node = self.makers[node.input[0]]
        given = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
        kind, x = node.op_type, self.read(node.input[0])
        window = {"padding": tfl.Padding.VALID}
        window["strideH"], window["strideW"] = given.get("strides", (1, 1))
        if any(given.get("pads", ())):
            window["padding"] = tfl.Padding.SAME
        if kind in ("Add", "Mul"):
            inputs = list(map(self.read, node.input))
            return kind.upper(), inputs, table(f"{kind}Options")
        if kind == "ReduceMean":
            options = table("ReducerOptions", keepDims=len(shape) == 4)
            return "MEAN", [x, self.integers([1, 2])], options
        if kind == "Reshape" and len(shape) == 2:
            return "RESHAPE", [x, self.integers(shape)], None
        if kind == "MaxPool" and not given.get("ceil_mode"):
            window["filterHeight"], window["filterWidth"] = given["kernel_shape"]
            return "MAX_POOL_2D", [x], table("Pool2DOptions", **window)
        groups = given.get("group", 1)
        if kind == "Gemm":
            name, order, options = "FULLY_CONNECTED", [0, 1], "FullyConnectedOptions"
        elif kind == "Conv" and groups == 1:
            name, order, options = "CONV_2D", [0, 2, 3, 1], "Conv2DOptions"
        elif kind == "Conv" and groups == shape[-1]:
            name, order = "DEPTHWISE_CONV_2D", [1, 2, 3, 0]
            options, window["depthMultiplier"] = "DepthwiseConv2DOptions", 1
        else:
            raise NotImplementedError(kind)
        inputs = [
            x,
            self.weight(node.input[1], order),
            *map(self.weight, node.input[2:]),
        ]
        if len(inputs) == 2:
            scales = [self.graph.tensors[i].quantization.scale for i in inputs]
            zeros = np.zeros(shape[-1], np.int32)
            scheme = table("QuantizationParameters", zeroPoint=zeros.astype(np.int64))
            scheme.scale = scales[0] * scales[1]
            inputs.append(self.tensor(zeros.shape, scheme, zeros))
        return name, inputs, table(options, **window)

    def save(self, path: Path) -> None:
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), b"TFL3")
        path.write_bytes(builder.Output())


def quantize(folder: Path) -> None:
    name = onnx.load(folder / "model.onnx").graph.input[0].name
    quantization.quantize_static(
        folder / "model.onnx",
        folder / "int8.onnx",
        Samples({name: np.load(folder / "input.npy")}),
        per_channel=True,
        activation_type=quantization.QuantType.QUInt8,
    )
    try:
        Converter(onnx.load(folder / "int8.onnx")).save(folder / "int8.tflite")
    except (NotImplementedError, KeyError) as error:
        print(f"{folder.name}: no rule for {error} in TFLite", file=sys.stderr)


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        quantize(Path(argument))
