"""All the heap that ExecuTorch takes, inside its delegates too."""

import random
import struct

import xnnpack_graphs as xnn
from harness import CommandTest
from pte_files import Method, program, union
from random_xnnpack import random_program

# What tests/executorch/heap.cc measured for the random programs of seeds 0 on,
# with ExecuTorch 1.6.0 on x86-64 with AVX-512 and two threads.
MEASURED = (
    *(2696104, 1246600, 249408, 2307856, 1064576, 3939232, 4575264, 559280),
    *(866768, 1086688, 2303176, 959360, 5481616, 662256, 257400, 542800),
    *(2940728, 1672960, 723144, 3937728, 3754736, 3545904, 249936, 1958432),
)
# Of a float image of 256 by 256 by 4.
MIB = 2**20


def graph(build, kind=xnn.F32, shape=(1, 256, 256, 4)):
    g = xnn.Graph()
    g.outputs = [build(g, g.input(*shape, kind=kind))]
    return g


def turn(g, x):
    """A node that neither fuses nor runs in place."""
    return g.transpose(x, 0, 2, 1, 3)


def two_convs(stride):
    return graph(lambda g, x: g.mean(g.conv(g.conv(x, 16, 3, stride), 8, 3)))


class HeapTest(CommandTest):
    def save(self, data, name="model.pte"):
        (self.tmp / name).write_bytes(data)
        return name

    def need(self, data):
        (need,) = self.report("plan", self.save(data))["host_needs"]
        return need

    def parts(self, data):
        need = self.need(data)
        self.assertEqual(need["unknowns"], [])
        return {part["name"]: part["bytes"] for part in need["parts"]}

    def mebibytes(self, data, *names):
        parts = self.parts(data)
        return [round(parts.get(name, 0) / MIB, 1) for name in names]

    def workspace(self, build, **options):
        return self.mebibytes(xnn.delegating(graph(build, **options)), "workspace")[0]

    def test_it_is_never_below_the_measured_heap_and_mostly_near(self):
        ratios = sorted(
            self.need(random_program(seed, data=False))["bytes"] / measured
            for seed, measured in enumerate(MEASURED)
        )
        self.assertGreaterEqual(ratios[0], 1)
        self.assertLess(ratios[len(ratios) * 3 // 4], 1.15)

    def test_the_gate_sees_a_stride_change_inside_a_delegate(self):
        self.call("plan", self.save(xnn.delegating(two_convs(4))), "-o", self.plan)
        self.call("check", "model.pte", "--baseline", self.plan)
        self.call("check", "model.pte", "--capacity", "4MiB")
        self.save(xnn.delegating(two_convs(1)))
        says = ["heap grew", "workspace"]
        self.call("check", "model.pte", "--baseline", self.plan, status=1, says=says)
        self.call("check", "model.pte", "--capacity", "4MiB", status=1)

    def test_a_function_runs_in_place_only_between_single_readers(self):
        def alone(g, x):
            y = g.unary(xnn.SIGMOID, turn(g, x))
            return g.concat(y, y)

        def shared(g, x):
            y = g.unary(xnn.SIGMOID, turn(g, x))
            return g.binary(xnn.MULTIPLY, y, g.mean(y))

        self.assertEqual(self.workspace(alone), 1)
        self.assertEqual(self.workspace(shared), 2)

    def test_fused_nodes_take_no_room(self):
        def through_floats(g, x):
            y = g.unary(xnn.SIGMOID, g.unary(xnn.CONVERT, x, xnn.F32))
            return g.unary(xnn.CONVERT, y, xnn.INT8)

        for build in (
            lambda g, x: g.conv(g.pad(x, [0, 1, 1, 0]), 4, 3),
            lambda g, x: g.unary(xnn.CLAMP, g.linear(x, 4)),
            lambda g, x: g.unary(xnn.COPY, turn(g, x)),
        ):
            self.assertEqual(self.workspace(build), 0)
        self.assertEqual(self.workspace(through_floats, kind=xnn.INT8), 0)
        self.assertEqual(self.workspace(lambda g, x: turn(g, turn(g, x))), 1)

    def test_weights_are_packed_in_their_own_type(self):
        kinds = {xnn.F32: 4, xnn.CHANNELS8: 1, xnn.CHANNELS4: 0.5}
        for kind, expected in kinds.items():
            g = graph(lambda g, x, k=kind: g.linear(x, 1024, k), shape=(1, 1024))
            data = xnn.delegating(g, blobs=[g.blob(data=False)])
            self.assertEqual(self.mebibytes(data, "packed_weights"), [expected])

    def test_weights_in_another_file_count_once(self):
        g = graph(lambda g, x: g.linear(x, 512), shape=(1, 512))
        data = xnn.delegating(g, g, blobs=[g.blob(data=False, key="w")] * 2)
        self.assertEqual(self.mebibytes(data, "unplanned", "packed_weights"), [1, 2])

    def test_delegates_share_a_workspace_that_is_briefly_there_twice(self):
        def twice(g, x):
            return turn(g, turn(g, x))

        small, large = graph(twice), graph(twice, shape=(3, 256, 256, 4))
        for data, expected in (
            (xnn.delegating(large, small), [3, 0]),
            (xnn.delegating(small, large), [3, 1]),
            (xnn.delegating(large, bounded=True), [3, 3]),
        ):
            self.assertEqual(self.mebibytes(data, "workspace", "transient"), expected)

    def test_the_calls_bounds_decide_the_shapes(self):
        example, bounds = (
            graph(lambda g, x: turn(g, turn(g, x)), shape=(batch, 256, 256, 4))
            for batch in (1, 5)
        )
        data = xnn.delegating(bounds, blobs=[example.blob()], bounded=True)
        self.assertEqual(self.mebibytes(data, "workspace"), [5])

    def test_unplanned_tensors_and_every_method_count(self):
        methods = [Method("first"), Method("second")]
        for m in methods:
            m.outputs = [m.call([m.call([m.input(50)], m.tensor(2, 0))], m.tensor(9))]
        parts = self.parts(program(*methods))
        self.assertEqual((parts["arenas"], parts["unplanned"]), (64, 2 * 59 * 16))

    def test_what_cannot_be_read_is_named_and_needs_a_reserve(self):
        g, new_node, new_field = (two_convs(4) for _ in range(3))
        new_node.nodes[0] = union(200, {})
        new_field.nodes[0][1][20] = ("I", 1)
        m = Method()
        m.outputs = [m.call([m.input(1, 0)], m.tensor(1, 1), operator="my::op.out")]
        for words, data in {
            "CoreMLBackend": xnn.delegating(g, backend="CoreMLBackend"),
            "node kind 200": xnn.delegating(new_node),
            "unknown field": xnn.delegating(new_field),
            "format is": xnn.delegating(g, blobs=[g.blob().replace(b"XN01", b"XN02")]),
            "truncated": xnn.delegating(g, blobs=[g.blob()[:99]]),
            "my::op": program(m),
        }.items():
            check = ("check", self.save(data), "--capacity", "1GiB")
            self.assertIn(words, " ".join(self.call(*check, status=1).split()))
            self.call(*check, "--reserve", "1MiB")

    def test_the_gate_sees_an_unknown_delegate_change(self):
        def other(blob=b"a" * 40, specs=(("threads", b"1"),)):
            return xnn.delegating(two_convs(4), blobs=[blob], backend="X", specs=specs)

        self.call("plan", self.save(other()), "-o", self.plan)
        self.call("check", "model.pte", "--baseline", self.plan)
        for changed in (other(blob=b"b" * 40), other(specs=[("threads", b"2")])):
            self.call("check", self.save(changed), "--baseline", self.plan, status=1)

    def test_a_damaged_blob_never_stops_the_report(self):
        rng = random.Random(2)
        whole = random_program(7, data=False)
        begin = whole.index(b"XH00")
        for _ in range(60):
            data = bytearray(whole)
            for _ in range(3):
                at = rng.randrange(begin, len(data) - 4) // 4 * 4
                number = rng.choice([0, 1, 2, 7, 2**16, 2**31, 2**32 - 1])
                struct.pack_into("<I", data, at, number)
            self.assertGreater(self.need(data)["bytes"], 0)
