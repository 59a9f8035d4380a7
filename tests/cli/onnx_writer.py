"""Writes small ONNX files with the standard library, and runs them."""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass

from harness import CommandTest, numbered, read_npy, write_npy

F32, I8, I32, I64, STRING, BOOL, F16, F64 = 1, 3, 6, 7, 8, 9, 10, 11
U32, F8, INT4, INT2, F6 = 12, 17, 22, 26, 27
PACKING = {F32: "f", I32: "i", I64: "q", BOOL: "B"}
NPY_TYPES = {F32: "<f4", I8: "|i1", I32: "<i4", I64: "<i8", BOOL: "|b1"}

Shape = Sequence[int | str | None]


def varint(value: int) -> bytes:
    value %= 1 << 64
    if value < 128:
        return bytes([value])
    return bytes([value & 127 | 128]) + varint(value >> 7)


def field(number: int, *values: int | float | str | bytes) -> bytes:
    """The protobuf field, once for each value."""
    encoded = b""
    for value in values:
        if isinstance(value, int):
            encoded += varint(number << 3) + varint(value)
        elif isinstance(value, float):
            encoded += varint(number << 3 | 5) + struct.pack("<f", value)
        else:
            data = value.encode() if isinstance(value, str) else value
            encoded += varint(number << 3 | 2) + varint(len(data)) + data
    return encoded


def pairs(number: int, entries: dict[str, str]) -> bytes:
    return field(number, *(field(1, k) + field(2, v) for k, v in entries.items()))


def header(name: str, dtype: int, shape: Sequence[int]) -> bytes:
    """A tensor without its data."""
    return field(1, *shape) + field(2, dtype) + field(8, name)


def tensor(
    name: str, dtype: int, shape: Sequence[int], values: Sequence[float]
) -> bytes:
    raw = struct.pack(f"<{len(values)}{PACKING[dtype]}", *values)
    return header(name, dtype, shape) + field(9, raw)


def ints(name: str, *values: int) -> bytes:
    return tensor(name, I64, [len(values)], values)


def external(name: str, shape: Sequence[int], **entries: str) -> bytes:
    return header(name, F32, shape) + pairs(13, entries) + field(14, 1)


def info(name: str, shape: Shape | None = None, dtype: int = F32) -> bytes:
    described = field(1, dtype)
    if shape is not None:
        extents = (
            b"" if each is None else field(1 if isinstance(each, int) else 2, each)
            for each in shape
        )
        described += field(2, field(1, *extents))
    return field(1, name) + field(2, field(1, described))


@dataclass(frozen=True)
class Graph:
    data: bytes


@dataclass(frozen=True)
class Reference:
    """To an attribute of the enclosing function."""

    name: str


Attribute = int | float | str | bytes | list[int] | list[str] | Graph | Reference


def attribute(name: str, value: Attribute) -> bytes:
    """Bytes are a tensor."""
    if isinstance(value, Reference):
        return field(1, name) + field(21, value.name)
    if isinstance(value, Graph):
        return field(1, name) + field(6, value.data) + field(20, 5)
    if isinstance(value, list) and value and isinstance(value[0], str):
        return field(1, name) + field(9, *value) + field(20, 8)
    if isinstance(value, list):
        return field(1, name) + field(8, *value) + field(20, 7)
    kind = [float, int, str, bytes].index(type(value)) + 1
    return field(1, name) + field(kind + 1, value) + field(20, kind)


def node(op: str, inputs: str, outputs: str, /, **attributes: Attribute) -> bytes:
    """Names are separated by spaces, and `-` leaves one out."""
    domain, _, name = op.rpartition(".")
    return (
        field(1, *(each.strip("-") for each in inputs.split()))
        + field(2, *(each.strip("-") for each in outputs.split()))
        + field(4, name)
        + field(5, *(attribute(*each) for each in attributes.items()))
        + field(7, domain)
    )


def graph(
    inputs: Sequence[bytes],
    nodes: Sequence[bytes],
    outputs: str,
    constants: Sequence[bytes] = (),
    infos: Sequence[bytes] = (),
) -> Graph:
    return Graph(
        field(1, *nodes)
        + field(5, *constants)
        + field(11, *inputs)
        + field(12, *(field(1, name) for name in outputs.split()))
        + field(13, *infos)
    )


def function(
    name: str, inputs: str, nodes: Sequence[bytes], outputs: str, **defaults: Attribute
) -> bytes:
    """In the domain `local`."""
    return (
        field(1, name)
        + field(4, *inputs.split())
        + field(5, *outputs.split())
        + field(7, *nodes)
        + field(10, "local")
        + field(11, *(attribute(*each) for each in defaults.items()))
    )


def model(main: Graph, opset: int = 21, functions: Sequence[bytes] = ()) -> bytes:
    return (
        field(1, 10)
        + field(7, main.data)
        + field(25, *functions)
        + field(8, field(2, opset))
    )


def counting(*shape: int) -> tuple[int, Sequence[int], list[float]]:
    """An input that holds 0, 1, 2 and so on."""
    return F32, shape, list(range(math.prod(shape)))


class OnnxTest(CommandTest):
    def save(self, source):
        path = self.tmp / "model.onnx"
        path.write_bytes(model(source) if isinstance(source, Graph) else source)
        return path

    def planned(self, source, *flags):
        return self.report("plan", self.save(source), "--as-given", *flags)

    def refused(self, source, *says, flags=()):
        self.call("plan", self.save(source), *flags, status=2, says=says)

    def shapes(self, source, *flags):
        outputs = self.planned(source, *flags)["entry_points"][0]["outputs"]
        return [output["shape"] for output in outputs]

    def outputs(self, source, *inputs, flags=(), **ending):
        """The values of each output. An input is a type, a shape and values."""
        path = self.save(source) if isinstance(source, Graph | bytes) else source
        self.call("plan", path, "-o", self.plan, "--weights-out", self.weights, *flags)
        arguments = [self.plan, "--weights", self.weights, "--output-dir", self.out]
        for index, (dtype, shape, values) in enumerate(inputs):
            write_npy(self.tmp / f"{index}.npy", NPY_TYPES[dtype], shape, values)
            arguments += ["--input", f"{index}.npy"]
        for stale in numbered(self.out, "output"):
            stale.unlink()
        self.call("run", *arguments, **ending)
        return [read_npy(each)[2] for each in numbered(self.out, "output")]
