"""Records a graph of Core ATen operators and saves it as torch.export.save does.

It has only the operators that the examples use, and needs no PyTorch.
"""

import contextlib
import enum
import json
import math
import traceback
import zipfile
from array import array
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

Json = dict[str, object]
Shape = tuple[int, ...]


class DType(enum.Enum):
    """Numbered as in the export schema."""

    INT64 = 5
    FLOAT32 = 7
    BOOL = 12


class MemoryFormat(enum.Enum):
    CONTIGUOUS = 1


@dataclass(frozen=True)
class Device:
    type: str

    def json(self) -> Json:
        return {"type": self.type, "index": None}


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: DType
    shape: Shape
    strides: Shape
    offset: int = 0


def contiguous_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def broadcast(shapes: Sequence[Shape]) -> Shape:
    rank = max(map(len, shapes))
    padded = [(1,) * (rank - len(shape)) + shape for shape in shapes]
    return tuple(max(extents) for extents in zip(*padded, strict=True))


def with_item(values: Shape, axis: int, value: int) -> Shape:
    return (*values[:axis], value, *values[axis + 1 :])


def encode(value: object) -> Json:
    """An operator's argument. A tuple holds integers, and a list tensors."""
    match value:
        case Tensor():
            return {"as_tensor": {"name": value.name}}
        case list():
            return {"as_tensors": [{"name": tensor.name} for tensor in value]}
        case tuple():
            return {"as_ints": value}
        case bool():
            return {"as_bool": value}
        case int():
            return {"as_int": value}
        case float():
            return {"as_float": value if math.isfinite(value) else json.dumps(value)}
        case DType():
            return {"as_scalar_type": value.value}
        case MemoryFormat():
            return {"as_memory_format": value.value}
        case Device():
            return {"as_device": value.json()}
    raise TypeError(f"cannot encode {value!r}")


def tree_spec(kind: str | None, context: str | None, *children: Json) -> Json:
    return {"type": kind, "context": context, "children_spec": children}


class Graph:
    """A model of one input and one output. On the meta device it has no data.

    Nodes name as their source the lines of the file `source` that made them.
    """

    # Arguments that ATen takes only by keyword.
    KEYWORDS = frozenset({"dtype", "device", "memory_format"})

    def __init__(self, model_class: str, source: str, *, meta: bool) -> None:
        self.device = Device("meta" if meta else "cpu")
        self._source = source
        self._modules = [("", model_class)]
        self._names: Counter[str] = Counter()
        self._tensors: dict[str, Json] = {}
        self._nodes: list[Json] = []
        self._weights: list[Tensor] = []
        self._weight_specs: list[Json] = []
        self._weight_config: Json = {}
        self._weight_files: dict[str, bytes] = {}

    @contextlib.contextmanager
    def module(self, name: str, class_name: str) -> Iterator[None]:
        self._modules.append((self._path(name), class_name))
        yield
        self._modules.pop()

    def input(self, name: str, dtype: DType, shape: Shape) -> Tensor:
        return self._declare(Tensor(name, dtype, shape, contiguous_strides(shape)))

    def parameter(self, name: str, shape: Shape, at: Callable[[int], float]) -> Tensor:
        """A float32 weight of the current module, whose element i is at(i)."""
        path = self._path(name)
        tensor = self.input("p_" + path.replace(".", "_"), DType.FLOAT32, shape)
        if self.device.type == "meta":
            file, data = "weight_0", b""
        else:
            file = f"weight_{len(self._weights)}"
            data = array("f", map(at, range(math.prod(shape)))).tobytes()
        self._weights.append(tensor)
        self._weight_files[file] = data
        self._weight_specs.append(
            {"parameter": {"arg": {"name": tensor.name}, "parameter_name": path}}
        )
        self._weight_config[path] = {
            "path_name": file,
            "is_param": True,
            "use_pickle": False,
            "tensor_meta": self._tensors[tensor.name],
        }
        return tensor

    def call(
        self, op: str, dtype: DType, shape: Shape, /, **arguments: object
    ) -> Tensor:
        """An operator with a fresh, contiguous result."""
        return self._node(op, arguments, dtype, shape, contiguous_strides(shape), 0)

    def map(self, op: str, x: Tensor, /, **others: object) -> Tensor:
        """An elementwise operator whose result has the type of `x`."""
        shapes = [t.shape for t in (x, *others.values()) if isinstance(t, Tensor)]
        return self.call(op, x.dtype, broadcast(shapes), self=x, **others)

    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        op = "mm" if len(a.shape) == 2 else "bmm"
        return self.call(op, a.dtype, (*a.shape[:-1], b.shape[-1]), self=a, mat2=b)

    def cat(self, parts: list[Tensor], axis: int) -> Tensor:
        shape = with_item(parts[0].shape, axis, sum(p.shape[axis] for p in parts))
        return self.call("cat", parts[0].dtype, shape, tensors=parts, dim=axis)

    def clone(self, x: Tensor) -> Tensor:
        return self.map("clone", x, memory_format=MemoryFormat.CONTIGUOUS)

    def view(self, x: Tensor, *shape: int) -> Tensor:
        """Requires that `x` is contiguous."""
        assert x.strides == contiguous_strides(x.shape)
        assert math.prod(shape) == math.prod(x.shape)
        return self._alias("view", x, shape, contiguous_strides(shape), size=shape)

    def permute(self, x: Tensor, *axes: int) -> Tensor:
        shape = tuple(x.shape[axis] for axis in axes)
        strides = tuple(x.strides[axis] for axis in axes)
        return self._alias("permute", x, shape, strides, dims=axes)

    def expand(self, x: Tensor, axis: int, extent: int) -> Tensor:
        shape = with_item(x.shape, axis, extent)
        strides = with_item(x.strides, axis, 0)
        return self._alias("expand", x, shape, strides, size=shape)

    def slice(self, x: Tensor, axis: int, start: int, end: int) -> Tensor:
        return self._node(
            "slice.Tensor",
            {"self": x, "dim": axis, "start": start, "end": end},
            x.dtype,
            with_item(x.shape, axis, end - start),
            x.strides,
            x.offset + start * x.strides[axis],
        )

    def save(self, path: Path, user_input: Tensor, output: Tensor) -> None:
        files = {
            "archive_format": b"pt2",
            "archive_version": b"0",
            "byteorder": b"little",
            ".data/version": b"6\n",
            "models/model.json": json.dumps(self._program(user_input, output)).encode(),
            # Example inputs are optional, and would be a pickle.
            "data/sample_inputs/model.pt": b"",
            "data/constants/model_constants_config.json": b'{"config": {}}',
            "data/weights/model_weights_config.json": json.dumps(
                {"config": self._weight_config}
            ).encode(),
        }
        files |= {f"data/weights/{n}": data for n, data in self._weight_files.items()}
        with zipfile.ZipFile(path, "w") as archive:
            for name, data in files.items():
                # A bare ZipInfo has a fixed date, so the file is reproducible.
                archive.writestr(zipfile.ZipInfo(f"archive/{name}"), data)

    def _path(self, name: str) -> str:
        return f"{self._modules[-1][0]}.{name}".lstrip(".")

    def _declare(self, tensor: Tensor) -> Tensor:
        self._tensors[tensor.name] = {
            "dtype": tensor.dtype.value,
            "sizes": [encode(extent) for extent in tensor.shape],
            "requires_grad": False,
            "device": self.device.json(),
            "strides": [encode(stride) for stride in tensor.strides],
            "storage_offset": encode(tensor.offset),
            "layout": 7,  # Strided.
        }
        return tensor

    def _alias(
        self, op: str, x: Tensor, shape: Shape, strides: Shape, **others: object
    ) -> Tensor:
        return self._node(op, {"self": x, **others}, x.dtype, shape, strides, x.offset)

    def _node(
        self,
        op: str,
        arguments: Json,
        dtype: DType,
        shape: Shape,
        strides: Shape,
        offset: int,
    ) -> Tensor:
        base, _, overload = op.partition(".")
        name = f"{base}_{self._names[base]}" if self._names[base] else base
        self._names[base] += 1
        result = self._declare(Tensor(name, dtype, shape, strides, offset))
        inputs = [
            {"name": key, "arg": encode(value), "kind": 1 + (key in self.KEYWORDS)}
            for key, value in arguments.items()
        ]
        self._nodes.append(
            {
                "target": f"torch.ops.aten.{base}.{overload or 'default'}",
                "inputs": inputs,
                "outputs": [encode(result)],
                "metadata": self._origin(),
            }
        )
        return result

    def _origin(self) -> Json:
        file = Path(self._source).name
        frames = [f for f in traceback.extract_stack() if f.filename == self._source]
        return {
            "stack_trace": "\n  ".join(
                f'File "{file}", line {f.lineno}, in {f.name}\n    {f.line}'
                for f in frames
            ),
            "nn_module_stack": ";".join(
                f"L__self__{path},{path},{kind}" for path, kind in self._modules
            ),
        }

    def _program(self, user_input: Tensor, output: Tensor) -> Json:
        leaf = tree_spec(None, None)
        args_and_kwargs = tree_spec(
            "builtins.tuple",
            "null",
            tree_spec("builtins.tuple", "null", leaf),
            tree_spec("builtins.dict", "[]"),
        )
        call_signature = {
            "inputs": [],
            "outputs": [],
            "in_spec": json.dumps([1, args_and_kwargs]),
            "out_spec": json.dumps([1, leaf]),
            "forward_arg_names": [user_input.name],
        }
        graph = {
            "inputs": [encode(tensor) for tensor in (*self._weights, user_input)],
            "outputs": [encode(output)],
            "nodes": self._nodes,
            "tensor_values": self._tensors,
            "sym_int_values": {},
            "sym_bool_values": {},
            "is_single_tensor_return": False,
        }
        signature = {
            "input_specs": [
                *self._weight_specs,
                {"user_input": {"arg": encode(user_input)}},
            ],
            "output_specs": [{"user_output": {"arg": encode(output)}}],
        }
        return {
            "graph_module": {
                "graph": graph,
                "signature": signature,
                "module_call_graph": [{"fqn": "", "signature": call_signature}],
            },
            "opset_version": {"aten": 10},
            "range_constraints": {},
            "schema_version": {"major": 8, "minor": 15},
            "verifiers": ["ATEN"],
        }
