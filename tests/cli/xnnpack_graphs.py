"""Builds programs with XNNPACK delegates, which ExecuTorch can run.

Images are NHWC, and all constants share one run of bytes.
"""

import math
import struct

from pte_files import FLOAT, Method, pad, program, serialise, union

F32, F16, INT8, INT32, CHANNELS8, CHANNELS4, DYNAMIC8, GROUPS4 = 1, 2, 3, 5, 6, 8, 9, 10
SCALAR_TYPES = {F32: FLOAT, F16: 5, INT8: 1}
ADD, LINEAR, SOFTMAX, SIGMOID, TRANSPOSE, CLAMP, CONV = range(1, 8)
RESIZE, PAD, AVERAGE_POOL, MINIMUM, DEPTHWISE, MAX_POOL, MULTIPLY = range(9, 16)
CONVERT, MEAN, RESHAPE = 18, 19, 20
CONCAT, SLICE, MATMUL, TRANSPOSED_CONV, COPY = 32, 35, 37, 39, 46
NO_VALUE = 2**32 - 1


def numbers(*fields):
    """A table of whole numbers and lists of them."""
    return {i: ("I", each) for i, each in enumerate(fields)}


class Graph:
    def __init__(self):
        self.shapes, self.types, self.nodes = [], [], []
        self.constants, self.inputs, self.outputs = set(), [], []
        self.token_axes = {}

    def value(self, shape, kind):
        self.shapes.append(list(shape))
        self.types.append(kind)
        return len(self.shapes) - 1

    def input(self, *shape, kind=F32):
        self.inputs.append(self.value(shape, kind))
        return self.inputs[-1]

    def constant(self, *shape, kind=F32):
        self.constants.add(value := self.value(shape, kind))
        return value

    def node(self, operation, fields, shape, kind, flags=0, limited=False):
        result = self.value(shape, kind)
        table = union(operation, numbers(*fields, result, flags))
        self.nodes.append(table | {3: {1: ("f", 6.0)} if limited else None})
        return result

    def unary(self, operation, x, kind=None):
        return self.node(operation, [x], self.shapes[x], kind or self.types[x])

    def binary(self, operation, x, y, limited=False):
        return self.node(operation, [x, y], self.shapes[x], self.types[x], 0, limited)

    def operands(self, x, shape, width, kind, token_axes):
        """A product's input, weights and bias."""
        bias = INT32 if self.types[x] == INT8 else self.types[x]
        if kind in (CHANNELS8, CHANNELS4, GROUPS4) and self.types[x] != INT8:
            x, bias = self.unary(CONVERT, x, DYNAMIC8), F32
            self.token_axes[x] = token_axes
        if kind == F32:
            bias = F32
        weights = self.constant(*shape, kind=kind or self.types[x])
        return [x, weights, self.constant(width, kind=bias)]

    def linear(self, x, width, kind=None):
        *rows, depth = self.shapes[x]
        fields = self.operands(x, (width, depth), width, kind, 1)
        return self.node(LINEAR, fields, [*rows, width], self.types[x])

    def matmul(self, x, y):
        shape = [*self.shapes[x][:-1], self.shapes[y][-1]]
        return self.node(MATMUL, [x, y], shape, self.types[x])

    def conv(self, x, width, size, stride=1, groups=1, operation=CONV, kind=None):
        batch, *sides, depth = self.shapes[x]
        padding = (size - 1) // 2
        if operation == TRANSPOSED_CONV:
            sides = [(side - 1) * stride + size - 2 * padding for side in sides]
        else:
            sides = [(side + 2 * padding - size) // stride + 1 for side in sides]
        shape = (width, size, size, depth // groups)
        if operation == DEPTHWISE:
            shape = (1, size, size, width)
        if operation == TRANSPOSED_CONV and self.types[x] == F16:
            kind = F32
        fields = [*[padding] * 4, size, size, stride, stride, 1, 1]
        fields += [depth // groups, width // groups, groups, 0, 0]
        fields += self.operands(x, shape, width, kind, 3)
        return self.node(operation, fields, [batch, *sides, width], self.types[x])

    def pool(self, operation, x, size, stride, padding=0):
        batch, *sides, depth = self.shapes[x]
        sides = [(side + 2 * padding - size) // stride + 1 for side in sides]
        fields = [*[padding] * 4, size, size, stride, stride, 1, 1, x]
        return self.node(operation, fields, [batch, *sides, depth], self.types[x])

    def mean(self, x):
        shape = [self.shapes[x][0], 1, 1, self.shapes[x][3]]
        return self.node(MEAN, [x], shape, self.types[x], flags=64)

    def resize(self, x, height, width):
        shape = [self.shapes[x][0], height, width, self.shapes[x][3]]
        return self.node(RESIZE, [height, width, x], shape, self.types[x])

    def pad(self, x, after):
        shape = map(sum, zip(self.shapes[x], after, strict=True))
        return self.node(PAD, [[0] * len(after), after, 0, x], shape, self.types[x])

    def transpose(self, x, *order):
        shape = [self.shapes[x][axis] for axis in order]
        return self.node(TRANSPOSE, [len(order), list(order), x], shape, self.types[x])

    def reshape(self, x, *shape):
        return self.node(RESHAPE, [len(shape), list(shape), x], shape, self.types[x])

    def slice(self, x, *shape):
        fields = [len(shape), [0] * len(shape), list(shape), x]
        return self.node(SLICE, fields, shape, self.types[x])

    def concat(self, x, y):
        shape = [*self.shapes[x][:-1], self.shapes[x][-1] + self.shapes[y][-1]]
        return self.node(CONCAT, [len(shape) - 1, x, y, 0, 0], shape, self.types[x])

    def value_table(self, value):
        shape, kind = self.shapes[value], self.types[value]
        ports = self.inputs + self.outputs
        place = ports.index(value) if value in ports else NO_VALUE
        flags = (value in self.inputs) + 2 * (value in self.outputs)
        constant = int(value in self.constants)
        tensor = numbers(0, len(shape), shape, constant, place, flags, value)
        tensor[0] = ("h", kind)
        if kind in (INT8, INT32):
            scaling = 2, {0: ("f", 1.0)}
        elif kind in (CHANNELS8, CHANNELS4):
            scaling = 1, {0: ("f", [1.0] * shape[0])}
        elif kind == DYNAMIC8:
            scaling = 3, numbers(self.token_axes[value])
        elif kind == GROUPS4:
            scaling = 4, {0: ("f", [1.0] * (math.prod(shape) // 32)), 2: ("i", 32)}
        else:
            return union(1, tensor)
        return union(2, {0: tensor, 1: ("B", scaling[0]), 2: scaling[1]})

    def blob(self, data=True, key=None):
        """Without `data` it is small, but cannot run unless `key` names it."""
        sizes = [4 * math.prod(self.shapes[value]) for value in self.constants]
        size = max(sizes, default=0) * data + 64
        graph = bytearray(b"\0\0\0\0XN01")
        root = {
            1: self.nodes,
            2: [self.value_table(value) for value in range(len(self.shapes))],
            3: ("I", len(self.inputs + self.outputs)),
            8: [{}, {1: ("Q", max(sizes) if key else size), 2: key}],
        }
        struct.pack_into("<I", graph, 0, serialise(graph, root))
        pad(graph, 16)
        fields = (b"XH00", 30, 32, len(graph), 32 + len(graph), size)
        return struct.pack("<4x4sHIIIQ2x", *fields) + graph + b"\x3c" * size


def delegating(*graphs, blobs=None, backend="XnnpackBackend", specs=(), bounded=False):
    """A program that calls each graph on inputs of its own."""
    m, top, segment, segments = Method(), 0, bytearray(), [{}]
    for graph, blob in zip(graphs, blobs or [g.blob() for g in graphs], strict=True):
        ports = []
        for value in graph.inputs + graph.outputs:
            shape, cells = graph.shapes[value], math.prod(graph.shapes[value]) // 4 + 2
            fields = {
                0: ("b", SCALAR_TYPES[graph.types[value]]),
                2: ("i", shape),
                3: ("B", list(range(len(shape)))),
                8: ("b", int(bounded)),
            }
            ports.append(m.tensor(cells, top, fields=fields))
            top += cells
        inputs, outputs = ports[: len(graph.inputs)], ports[len(graph.inputs) :]
        m.inputs += inputs
        m.outputs += outputs
        m.delegate(inputs, outputs, backend)
        m.delegates[-1][1] = {0: ("b", 1), 1: ("I", len(segments))}
        m.delegates[-1][2] = [{0: key, 1: ("B", list(value))} for key, value in specs]
        segments.append({0: ("Q", len(segment)), 1: ("Q", len(blob))})
        segment += blob
        pad(segment, 128)
    return program(m, segment=segment, fields={4: segments, 5: {1: ("Q", [0])}})
