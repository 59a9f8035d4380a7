"""Builds ExecuTorch programs, reads their plans back and simulates them."""

import struct
from dataclasses import dataclass, field

from harness import field as field_at
from harness import follow

# The simulation's unit of memory, and the default alignment.
CELL = 16
FLOAT = 6


def pad(data, multiple, ahead=0):
    data.extend(bytes(-(len(data) + ahead) % multiple))


def serialise(data, item):
    """Appends an item and what it refers to, and returns where it starts.

    A table is a dict by field number, a number is (format, value), and a vector
    is (format, list) or a list of tables. Zeros are left out, as flatc does.
    """
    children = []
    if isinstance(item, dict):
        body, places = bytearray(4), [0] * (max(item, default=-1) + 1)
        for number, value in item.items():
            scalar = isinstance(value, tuple) and not isinstance(value[1], list)
            if value is None or (scalar and not value[1]):
                continue
            packed = struct.pack("<" + value[0], value[1]) if scalar else bytes(4)
            pad(body, len(packed))
            places[number] = len(body)
            if not scalar:
                children.append((len(body), value))
            body += packed
        pad(data, 2)
        vtable = len(data)
        data += struct.pack(
            f"<HH{len(places)}H", 4 + 2 * len(places), len(body), *places
        )
        pad(data, 8)
        struct.pack_into("<i", body, 0, len(data) - vtable)
    else:
        pad(data, 8, ahead=4)
        if isinstance(item, str):
            body = struct.pack("<I", len(item)) + item.encode() + b"\0"
        elif isinstance(item, tuple):
            body = struct.pack(f"<I{len(item[1])}{item[0]}", len(item[1]), *item[1])
        else:
            body = struct.pack("<I", len(item)) + bytes(4 * len(item))
            children = [(4 + 4 * i, table) for i, table in enumerate(item)]
    start = len(data)
    data += body
    for place, child in children:
        at = start + place
        struct.pack_into("<I", data, at, serialise(data, child) - at)
    return start


def union(kind, table):
    return {0: ("B", kind), 1: table}


@dataclass
class Tensor:
    cells: int
    offset: int | None
    memory: int = 1
    fields: dict = field(default_factory=dict)

    def allocation(self):
        if self.offset is None:
            return None
        high, low = divmod(self.offset, 2**32)
        return {0: ("I", self.memory), 1: ("I", low), 2: ("I", high)}

    def table(self):
        shape = ("i", [self.cells, CELL // 4])
        return union(5, {0: ("b", FLOAT), 2: shape, 6: self.allocation()} | self.fields)


class Method:
    """Each instruction is kept twice: as the file has it, and as it behaves."""

    def __init__(self, name="forward"):
        self.name, self.arenas = name, None
        self.values, self.inputs, self.outputs = [], [], []
        self.instructions, self.effects = [], []
        self.operators, self.delegates, self.scratch = [], [], []

    def value(self, value):
        self.values.append(value)
        return len(self.values) - 1

    def tensor(self, cells, at=None, memory=1, fields=None):
        """`at` counts cells."""
        offset = None if at is None else at * CELL
        return self.value(Tensor(cells, offset, memory, fields or {}))

    def input(self, cells, at=None):
        self.inputs.append(self.tensor(cells, at))
        return self.inputs[-1]

    def flag(self, supplied=True):
        flag = self.value(union(3, {}))
        if supplied:
            self.inputs.append(flag)
        return flag

    def list_of(self, tensors, optional=False):
        return self.value(union(11 if optional else 10, {0: ("i", list(tensors))}))

    def view(self, base):
        like = self.values[base]
        return self.value(Tensor(like.cells, like.offset, like.memory))

    def add(self, kind, table, *effect):
        self.instructions.append(union(kind, table))
        self.effects.append(effect)

    def kernel(self, operator, arguments, *effect):
        name, _, overload = operator.partition(".")
        self.operators.append({0: name, 1: overload})
        call = {0: ("i", len(self.operators) - 1), 1: ("i", list(arguments))}
        self.add(1, call, *effect)

    def call(self, reads, *outs, operator="aten::add.out", listed=False):
        operands = [self.list_of([-1, *reads], optional=True)] if listed else reads
        result = outs[0] if len(outs) == 1 else self.list_of(outs)
        self.kernel(operator, [*operands, *outs, result], "compute", reads, outs)
        return outs[0]

    def copy_into(self, target, source):
        self.kernel(
            "aten::copy_", [target, source, target], "compute", [source], [target]
        )

    def update(self, target, source):
        both = [target, source]
        self.kernel("aten::add_.Tensor", [*both, target], "compute", both, [target])

    def dynamic_view(self, base):
        view, shape = self.view(base), self.value(union(7, {}))
        operator = "executorch_prim::et_view.default"
        self.kernel(operator, [base, shape, view], "point", base, view)
        return view

    def delegate(self, reads, outs, backend="SomeBackend", scratch=None):
        self.delegates.append({0: backend})
        call = {0: ("i", len(self.delegates) - 1), 1: ("i", [*reads, *outs])}
        if scratch:
            self.scratch.append((len(self.instructions), scratch))
            call[2] = [{0: scratch.allocation(), 1: ("Q", scratch.cells * CELL)}]
        self.add(2, call, "compute", reads, outs)

    def move(self, source, target):
        self.add(3, {0: ("i", source), 1: ("i", target)}, "point", source, target)

    def jump(self, flag, destination=0):
        self.add(4, {0: ("i", flag), 1: ("i", destination)}, "jump", flag)
        return self.instructions[-1][1]

    def land(self, jump):
        jump[1] = ("i", len(self.instructions))

    def cond(self, flag, result, then, otherwise):
        skip = self.jump(flag)
        self.move(then(), result)
        done = self.jump(self.flag(supplied=False))
        self.land(skip)
        self.move(otherwise(), result)
        self.land(done)
        return result

    def map(self, result, body):
        """Runs once for each cell of the result."""
        head, done = len(self.instructions), self.flag(supplied=False)
        row, index = body(), self.value(union(2, {}))
        operator = "executorch_prim::et_copy_index.tensor"
        self.kernel(operator, [result, row, index], "row", row, result, index)
        operator = "executorch_prim::eq.Scalar"
        self.kernel(operator, [index, index, done], "count", index, result, done)
        self.jump(done, head)
        return result

    def tensors(self):
        return {i: v for i, v in enumerate(self.values) if isinstance(v, Tensor)}

    def table(self):
        tensors = [*self.tensors().values(), *(s for _, s in self.scratch)]
        sizes = [0] * max(t.memory for t in tensors)
        for t in tensors:
            if t.offset is not None:
                sizes[t.memory - 1] = max(
                    sizes[t.memory - 1], t.offset + t.cells * CELL
                )
        return {
            0: self.name,
            2: [v.table() if isinstance(v, Tensor) else v for v in self.values],
            3: ("i", self.inputs),
            4: ("i", self.outputs),
            5: [{2: self.instructions}],
            6: self.operators,
            7: self.delegates,
            8: ("q", [0, *(self.arenas or sizes)]),
        }


def program(*methods, segment=None, header=32, page=128, fields=None):
    data = bytearray(b"\0\0\0\0ET12")
    root = {1: [method.table() for method in methods]} | (fields or {})
    if segment:
        data += bytes(header)
        root.setdefault(4, [{1: ("Q", len(segment))}])
    struct.pack_into("<I", data, 0, serialise(data, root))
    if segment:
        size = len(data)
        pad(data, page)
        words = struct.pack("<4sIQQQ", b"eh00", header, size, len(data), len(segment))
        data[8 : 8 + header] = words[:header]
        data += segment
    return bytes(data)


class Table:
    def __init__(self, data, at=None):
        self.data, self.at = data, follow(data, 0) if at is None else at

    def find(self, number):
        vtable = self.at - struct.unpack_from("<i", self.data, self.at)[0]
        if 4 + 2 * number >= struct.unpack_from("<H", self.data, vtable)[0]:
            return None
        at = field_at(self.data, self.at, number)
        return None if at == self.at else at

    def number(self, number, code="I"):
        at = self.find(number)
        return 0 if at is None else struct.unpack_from("<" + code, self.data, at)[0]

    def table(self, number):
        at = self.find(number)
        return at and Table(self.data, follow(self.data, at))

    def vector(self, number, code):
        at = follow(self.data, self.find(number))
        count = struct.unpack_from("<I", self.data, at)[0]
        return list(struct.unpack_from(f"<{count}{code}", self.data, at + 4))

    def tables(self, number):
        start = follow(self.data, self.find(number)) + 4
        return [
            Table(self.data, start + 4 * i + step)
            for i, step in enumerate(self.vector(number, "I"))
        ]


def place(allocation):
    return allocation.number(0), allocation.number(1) + (allocation.number(2) << 32)


def plan_of(data, index=0):
    """A method's arena sizes, and each planned value's memory id and offset."""
    method = Table(data).tables(1)[index]
    places = {
        i: place(value.table(1).table(6))
        for i, value in enumerate(method.tables(2))
        if value.number(0, "B") == 5 and value.table(1).find(6)
    }
    return method.vector(8, "q")[1:], places


def simulate(method, data, calls, index=0):
    """What every step and call sees under the file's plan. A call is its flags."""
    sizes, places = plan_of(data, index)
    arenas = [[0] * (size // CELL) for size in sizes]
    instructions = Table(data).tables(1)[index].tables(5)[0].tables(2)

    def locate(memory, offset, cells):
        assert offset % CELL == 0 and offset + cells * CELL <= sizes[memory - 1]
        return arenas[memory - 1], offset // CELL, cells

    handles = {
        i: locate(*places[i], t.cells) if i in places else ([0] * t.cells, 0, t.cells)
        for i, t in method.tensors().items()
    }
    scratch = {
        at: locate(*place(instructions[at].table(1).tables(2)[0].table(0)), s.cells)
        for at, s in method.scratch
    }

    def read(value):
        memory, start, cells = handles[value]
        return tuple(memory[start : start + cells])

    def write(handle, seed):
        memory, start, cells = handle
        memory[start : start + cells] = [hash((seed, i)) for i in range(cells)]

    returned = []
    for number, flags in enumerate(calls):
        supplied = [i for i in method.inputs if i not in handles]
        scalars = dict(zip(supplied, flags, strict=False))
        for value in method.inputs:
            if value in handles:
                write(handles[value], (number, value))
        at = 0
        while at < len(method.effects):
            kind, *a = method.effects[at]
            if kind == "compute":
                # Like a real kernel, it may write before it has read everything.
                for handle in [handles[out] for out in a[1] if out not in a[0]]:
                    if all(handle != handles[value] for value in a[0]):
                        write(handle, -1)
                if at in scratch:
                    write(scratch[at], -2)
                seed = (at, *map(read, a[0]))
                returned.append(hash(seed))
                for out in a[1]:
                    write(handles[out], (seed, out))
                if at in scratch:
                    write(scratch[at], -2)
            elif kind == "point":
                handles[a[1]] = handles[a[0]]
            elif kind == "row":
                memory, start, _ = handles[a[1]]
                write((memory, start + scalars.get(a[2], 0), 1), read(a[0]))
            elif kind == "count":
                scalars[a[0]] = (scalars.get(a[0], 0) + 1) % handles[a[1]][2]
                scalars[a[2]] = scalars[a[0]] == 0
            elif not scalars.get(a[0]):
                at = method.instructions[at][1][1][1] - 1
            at += 1
        returned.append([read(value) for value in method.outputs])
    return returned
