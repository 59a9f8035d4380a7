"""Writes .tflite files, and reads their plans, with the standard library."""

import math
import struct
from collections import deque
from dataclasses import dataclass, field

PLAN = "OfflineMemoryAllocation"
# The format's number and the width in bytes.
TYPES = {
    "f32": (0, 4),
    "f16": (1, 2),
    "i32": (2, 4),
    "u8": (3, 1),
    "i64": (4, 8),
    "string": (5, 0),
    "bool": (6, 1),
    "i16": (7, 2),
    "i8": (9, 1),
    "u64": (12, 8),
    "resource": (13, 4),
    "u32": (15, 4),
    "i4": (17, 1),
}
# The operator's number, and that of its options where the tests give any.
BUILTINS = {
    "ADD": (0, 11),
    "AVERAGE_POOL_2D": (1, 5),
    "CONCATENATION": (2, 10),
    "CONV_2D": (3, 1),
    "DEPTHWISE_CONV_2D": (4, 2),
    "DEPTH_TO_SPACE": (5, 94),
    "DEQUANTIZE": (6, 0),
    "EMBEDDING_LOOKUP": (7, 0),
    "FLOOR": (8, 0),
    "FULLY_CONNECTED": (9, 8),
    "L2_NORMALIZATION": (11, 12),
    "L2_POOL_2D": (12, 5),
    "LOGISTIC": (14, 0),
    "MAX_POOL_2D": (17, 5),
    "MUL": (18, 21),
    "RELU": (19, 0),
    "RELU6": (21, 0),
    "RESHAPE": (22, 0),
    "RESIZE_BILINEAR": (23, 15),
    "SOFTMAX": (25, 9),
    "SPACE_TO_DEPTH": (26, 19),
    "SVDF": (27, 6),
    "TANH": (28, 0),
    "CALL": (31, 16),
    "PAD": (34, 0),
    "GATHER": (36, 23),
    "BATCH_TO_SPACE_ND": (37, 0),
    "TRANSPOSE": (39, 0),
    "MEAN": (40, 27),
    "SUB": (41, 28),
    "DIV": (42, 0),
    "SQUEEZE": (43, 0),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": (44, 71),
    "STRIDED_SLICE": (45, 32),
    "EXP": (47, 0),
    "LOG_SOFTMAX": (50, 0),
    "PRELU": (54, 0),
    "MAXIMUM": (55, 0),
    "MINIMUM": (57, 0),
    "LESS": (58, 0),
    "NEG": (59, 0),
    "PADV2": (60, 0),
    "SLICE": (65, 0),
    "TRANSPOSE_CONV": (67, 49),
    "EXPAND_DIMS": (70, 0),
    "SUM": (74, 27),
    "SQRT": (75, 0),
    "RSQRT": (76, 0),
    "REDUCE_MAX": (82, 27),
    "RESIZE_NEAREST_NEIGHBOR": (97, 74),
    "LEAKY_RELU": (98, 75),
    "SQUARED_DIFFERENCE": (99, 0),
    "MIRROR_PAD": (100, 77),
    "ABS": (101, 0),
    "CEIL": (104, 0),
    "ADD_N": (106, 0),
    "GATHER_ND": (107, 0),
    "ELU": (111, 0),
    "QUANTIZE": (114, 0),
    "ROUND": (116, 0),
    "HARD_SWISH": (117, 0),
    "IF": (118, 92),
    "WHILE": (119, 93),
    "BATCH_MATMUL": (126, 101),
    "CALL_ONCE": (129, 103),
    "VAR_HANDLE": (142, 111),
    "READ_VARIABLE": (143, 0),
    "ASSIGN_VARIABLE": (144, 0),
}
CUSTOM = 32


@dataclass
class Scalar:
    code: str
    value: float


@dataclass
class Array:
    code: str
    values: list


def flatbuffer(root):
    """A table is a dict by field number. A bare int is 32 bits wide."""
    out = bytearray(b"\0\0\0\0TFL3")
    waiting = deque([(0, root)])

    def pad(multiple, remainder=0):
        out.extend(bytes((remainder - len(out)) % multiple))

    def slot(value):
        if isinstance(value, int):
            value = Scalar("i", value)
        if isinstance(value, Scalar):
            out.extend(struct.pack("<" + value.code, value.value))
        else:
            waiting.append((len(out), value))
            out.extend(bytes(4))

    while waiting:
        reference, value = waiting.popleft()
        if isinstance(value, dict):
            # Each field gets eight bytes, which aligns any of them.
            places = {number: 8 + 8 * i for i, number in enumerate(value)}
            vtable = [places.get(n, 0) for n in range(max(value, default=-1) + 1)]
            vtable = [4 + 2 * len(vtable), 8 + 8 * len(value), *vtable]
            pad(8, -2 * len(vtable))
            out.extend(struct.pack(f"<{len(vtable)}H", *vtable))
            start = len(out)
            for item in [2 * len(vtable), *value.values()]:
                slot(item)
                pad(8)
        else:
            pad(16, 12)
            start = len(out)
            if isinstance(value, str):
                value = value.encode()
            if isinstance(value, bytes):
                out.extend(struct.pack("<I", len(value)) + value + b"\0")
            elif isinstance(value, Array):
                count = len(value.values)
                out.extend(struct.pack(f"<I{count}{value.code}", count, *value.values))
            else:
                for item in [len(value), *value]:
                    slot(item)
        struct.pack_into("<I", out, reference, start - reference)
    return bytes(out)


def flexbuffer(options):
    """A map of numbers, with slots of four bytes."""
    out, starts = bytearray(), []
    keys = sorted(options)
    for key in keys:
        starts.append(len(out))
        out += key.encode() + b"\0"
    out += bytes(-len(out) % 4) + struct.pack("<I", len(keys))
    names = len(out)
    for start in starts:
        out += struct.pack("<I", len(out) - start)
    out += struct.pack("<3I", len(out) - names, 4, len(keys))
    values = len(out)
    reals = [isinstance(options[key], float) for key in keys]
    for key, real in zip(keys, reals, strict=True):
        out += struct.pack("<f" if real else "<i", options[key])
    # A type is 1 for an integer, 3 for a float and 9 for a map, above the width.
    out += bytes((3 if real else 1) << 2 | 2 for real in reals)
    return bytes(out + bytes([len(out) - values, 9 << 2 | 2, 1]))


class Table:
    """A table of a file; the root unless a position is given."""

    def __init__(self, data, at=None):
        self.data = data
        self.at = self.follow(0) if at is None else at

    def read(self, code, at):
        return struct.unpack_from("<" + code, self.data, at)[0]

    def follow(self, at):
        return at + self.read("I", at)

    def place(self, number):
        vtable = self.at - self.read("i", self.at)
        entry = 4 + 2 * number
        offset = entry < self.read("H", vtable) and self.read("H", vtable + entry)
        return offset and self.at + offset

    def scalar(self, number, code="i"):
        return self.place(number) and self.read(code, self.place(number))

    def bytes(self, number):
        at = self.follow(self.place(number))
        return self.data[at + 4 : at + 4 + self.read("I", at)]

    def tables(self, number):
        if not self.place(number):
            return []
        at = self.follow(self.place(number))
        return [
            Table(self.data, self.follow(at + 4 + 4 * i))
            for i in range(self.read("I", at))
        ]


def metadata(data):
    root = Table(data)
    buffers = root.tables(4)
    return [
        (entry.bytes(0).decode(), buffers[entry.scalar(1)].bytes(0))
        for entry in root.tables(6)
    ]


def offsets_in(data):
    (plan,) = (contents for name, contents in metadata(data) if name == PLAN)
    return [word for (word,) in struct.iter_unpack("<i", plan)][3:]


@dataclass
class Tensor:
    shape: list
    dtype: str
    buffer: int
    variable: bool
    fields: dict

    @property
    def size(self):
        return math.prod(self.shape) * TYPES[self.dtype][1]


@dataclass
class Operator:
    name: str
    inputs: list
    outputs: list
    options: list
    fields: dict


@dataclass
class Subgraph:
    model: "Model"
    number: int
    tensors: list = field(default_factory=list)
    inputs: list = field(default_factory=list)
    outputs: list = field(default_factory=list)
    operators: list = field(default_factory=list)

    def tensor(
        self, shape, dtype="f32", buffer=0, variable=False, scale=None, fields=()
    ):
        fields = dict(fields)
        if scale:
            fields[4] = {2: Array("f", [scale]), 3: Array("q", [0])}
        self.tensors.append(Tensor(shape, dtype, buffer, variable, fields))
        return len(self.tensors) - 1

    def input(self, *args, **kwargs):
        self.inputs.append(self.tensor(*args, **kwargs))
        return self.inputs[-1]

    def constant(self, shape, values, dtype="f32", scale=None):
        code = {"f32": "f", "i32": "i", "i16": "h", "i8": "b", "i4": "b"}[dtype]
        data = struct.pack(f"<{len(values)}{code}", *values)
        return self.tensor(shape, dtype, self.model.buffer({0: data}), scale=scale)

    def add(self, name, inputs, outputs, options=(), fields=()):
        """`options` lists the fields of the operator's options in order."""
        self.operators.append(Operator(name, inputs, outputs, options, dict(fields)))

    def op(self, name, inputs, shape=None, options=(), **kwargs):
        """An operator with one new result, by default of its first input's shape."""
        if shape is None:
            shape = self.tensors[inputs[0]].shape
        result = self.tensor(shape, **kwargs)
        self.add(name, inputs, [result], options)
        return result


class Model:
    def __init__(self):
        self.subgraphs, self.buffers, self.metadata, self.fields = [], [{}], [], {}
        self.main = self.subgraph()

    def subgraph(self):
        self.subgraphs.append(Subgraph(self, len(self.subgraphs)))
        return self.subgraphs[-1]

    def buffer(self, table):
        self.buffers.append(table)
        return len(self.buffers) - 1

    def with_plan(self, offsets, count=None):
        words = [1, len(self.subgraphs), count or len(offsets), *offsets]
        data = struct.pack(f"<{len(words)}i", *words)
        self.metadata.append({0: PLAN, 1: self.buffer({0: data})})
        return self

    def file(self):
        names = sorted({op.name for s in self.subgraphs for op in s.operators})

        def code(name):
            number = BUILTINS.get(name, [CUSTOM])[0]
            table = {0: Scalar("b", min(number, 127)), 3: number}
            return table | {1: name} if number == CUSTOM else table

        def operator(op):
            table = {0: names.index(op.name), 1: op.inputs, 2: op.outputs}
            if op.options:
                table[3] = Scalar("B", BUILTINS[op.name][1])
                table[4] = dict(enumerate(op.options))
            return table | op.fields

        def tensor(name, t):
            kind, variable = Scalar("b", TYPES[t.dtype][0]), Scalar("?", t.variable)
            return {0: t.shape, 1: kind, 2: t.buffer, 3: name, 5: variable} | t.fields

        subgraphs = [
            {
                0: [tensor(f"s{s.number}t{i}", t) for i, t in enumerate(s.tensors)],
                1: s.inputs,
                2: s.outputs,
                3: [operator(op) for op in s.operators],
            }
            for s in self.subgraphs
        ]
        root = {0: 3, 1: [code(n) for n in names], 2: subgraphs, 4: self.buffers}
        if self.metadata:
            root[6] = self.metadata
        return flatbuffer(root | self.fields)
