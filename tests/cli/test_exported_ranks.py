"""One .pt2 file for each rank, joined by functional collectives."""

import csv
import json
import math
import sys

from harness import ROOT, CommandTest, read_npy, write_npy

sys.path.append(str(ROOT / "examples"))
from pt2_writer import DType, Graph, Tensor, contiguous_strides, encode

KIB = 1024


class Rank(Graph):
    """A graph of one input, `x`, that can also call `_c10d_functional`."""

    def __init__(self, rank, size, shape):
        super().__init__("Rank", __file__, meta=False)
        self.rank, self.size = rank, size
        self.x = self.input("x", DType.FLOAT32, shape)

    def c10d(self, op, like, **arguments):
        """`like` is the result's shape, a tensor that it aliases, or a list of them."""

        def result(form):
            name = f"{op}_{len(self._tensors)}"
            if isinstance(form, Tensor):
                layout = form.shape, form.strides, form.offset
            else:
                layout = form, contiguous_strides(form)
            return self._declare(Tensor(name, DType.FLOAT32, *layout))

        y = list(map(result, like)) if isinstance(like, list) else result(like)
        inputs = [
            {
                "name": key,
                "arg": {"as_string": arg} if isinstance(arg, str) else encode(arg),
                "kind": 1 + (key == "out"),
            }
            for key, arg in arguments.items()
        ]
        self._nodes.append(
            {
                "target": f"torch.ops._c10d_functional.{op}.default",
                "inputs": inputs,
                "outputs": [encode(y)],
                "metadata": self._origin(),
            }
        )
        return y

    def wait(self, x):
        return self.c10d("wait_tensor", x, tensor=x)

    def all_reduce(self, x, op="sum", group="0", in_place=False):
        name, like = ("all_reduce_", x) if in_place else ("all_reduce", x.shape)
        return self.c10d(name, like, input=x, reduce_op=op, group_name=group)

    def all_gather(self, x, size=None, group="0"):
        size = size or self.size
        shape = (x.shape[0] * size, *x.shape[1:])
        return self.c10d(
            "all_gather_into_tensor", shape, input=x, group_size=size, group_name=group
        )

    def reduce_scatter(self, x, op="sum"):
        return self.c10d(
            "reduce_scatter_tensor",
            (x.shape[0] // self.size, *x.shape[1:]),
            input=x,
            reduce_op=op,
            group_size=self.size,
            group_name="0",
        )

    def all_to_all(self, x, sent, received):
        return self.c10d(
            "all_to_all_single",
            (sum(received), *x.shape[1:]) if received else x.shape,
            input=x,
            output_split_sizes=received,
            input_split_sizes=sent,
            group_name="0",
        )

    def broadcast(self, x, source, group="0", in_place=False):
        name, like = ("broadcast_", x) if in_place else ("broadcast", x.shape)
        return self.c10d(name, like, input=x, src=source, group_name=group)

    def times(self, x, factor):
        return self.map("mul.Tensor", x, other=factor)

    def plus(self, x, y):
        return self.map("add.Tensor", x, other=y)


def values(rank, count=6):
    """Small integers, so that every sum is exact; no rank always has the largest."""
    return [float((7 * i + 11 * rank + i * rank) % 23 - 9) for i in range(count)]


def combined(function, ranks, count=6):
    return [function(x) for x in zip(*(values(r, count) for r in ranks), strict=True)]


def transposed(flat):
    """Of a [3, 2] tensor."""
    return flat[0::2] + flat[1::2]


def summed(g):
    return g.wait(g.all_reduce(g.x))


def gathered(g):
    return g.wait(g.all_gather(g.x))


class RanksTest(CommandTest):
    def export(self, model, size, shape=(3, 2)):
        self.shape = shape
        files = [f"rank{rank}.pt2" for rank in range(size)]
        for rank, name in enumerate(files):
            g = Rank(rank, size, shape)
            g.save(self.tmp / name, g.x, model(g))
        return files

    def outputs(self, files, *flags):
        saved = ["-o", self.plan, "--weights-out", self.weights]
        self.planned = self.report("plan", *files, *saved, *flags)
        command = ["run", self.plan, "--weights", self.weights, "--timeout", 20]
        ranks = range(len(files))
        for rank in ranks:
            x = values(rank, math.prod(self.shape))
            write_npy(self.tmp / f"x{rank}.npy", "<f4", self.shape, x)
            command += ["--input", f"{rank}:x=x{rank}.npy"]
        self.call(*command, "--output-dir", self.out)
        return [read_npy(self.out / f"rank_{r}" / "output_0.npy")[2] for r in ranks]

    def assert_runs(self, model, wanted, *flags, shape=(3, 2)):
        """`wanted` has each rank's output."""
        files = self.export(model, len(wanted), shape)
        for mode in (["--as-given"], [], ["--arena-budget", "min"]):
            with self.subTest(mode=mode):
                self.assertEqual(self.outputs(files, *mode, *flags), wanted)

    def sent(self):
        return [rank["sent_bytes"] for rank in self.planned["ranks"]]


class CollectiveTest(RanksTest):
    def test_all_reduce(self):
        for op, function in (
            ("sum", sum),
            ("max", max),
            ("min", min),
            ("avg", lambda x: sum(x) / 4),
        ):
            with self.subTest(op):
                self.assert_runs(
                    lambda g, op=op: g.wait(g.all_reduce(g.x, op)),
                    [combined(function, range(4))] * 4,
                )
                self.assertEqual(self.sent(), [2 * 24 * 3 // 4] * 4)

    def test_a_group_of_unknown_size_is_noted(self):
        files = self.export(lambda g: g.wait(g.all_reduce(g.x)), 2)
        self.call("plan", *files, says=["group '0'", "taken to be all 2 ranks"])
        self.assertEqual(self.report("plan", *files, "--group", "0=0,1")["notes"], [])

    def test_all_gather(self):
        self.assert_runs(gathered, [values(0) + values(1) + values(2)] * 3)
        self.assertEqual(self.sent(), [48] * 3)

    def test_reduce_scatter(self):
        total = combined(sum, range(3))
        self.assert_runs(
            lambda g: g.wait(g.reduce_scatter(g.x)), [total[:2], total[2:4], total[4:]]
        )
        self.assertEqual(self.sent(), [16] * 3)

    def test_all_to_all_in_equal_parts(self):
        # Twenty ranks have more messages than one step holds.
        for size in (3, 20):
            self.assert_runs(
                lambda g: g.wait(g.all_to_all(g.x, (), ())),
                [[values(r, size)[to] for r in range(size)] for to in range(size)],
                shape=(size,),
            )
            self.assertEqual(self.sent(), [4 * (size - 1)] * size)

    def test_all_to_all_in_unequal_parts(self):
        rows = [(1, 2, 0), (0, 0, 3), (1, 1, 1)]

        def model(g):
            received = tuple(sent[g.rank] for sent in rows)
            return g.wait(g.all_to_all(g.x, rows[g.rank], received))

        a, b, c = map(values, range(3))
        self.assert_runs(model, [a[:2] + c[:2], a[2:] + c[2:4], b + c[4:]])

    def test_broadcast(self):
        self.assert_runs(lambda g: g.wait(g.broadcast(g.x, 1)), [values(1)] * 3)
        self.assertEqual(self.sent(), [0, 48, 0])

    def test_a_coalesced_collective(self):
        def model(g):
            parts = g.c10d(
                "all_reduce_coalesced",
                [g.x.shape] * 2,
                inputs=[g.x, g.times(g.x, 2)],
                reduce_op="sum",
                group_name="0",
            )
            return g.cat([g.wait(part) for part in reversed(parts)], 0)

        total = combined(sum, range(2))
        self.assert_runs(model, [[2 * x for x in total] + total] * 2)

    def test_inputs_that_are_not_contiguous(self):
        def across(g):
            return g.permute(g.x, 1, 0)

        a, b = (transposed(values(rank)) for rank in range(2))
        total = transposed(combined(sum, range(2)))
        for model, wanted in (
            (lambda g: g.all_reduce(across(g)), [total] * 2),
            (lambda g: g.all_gather(across(g)), [a + b] * 2),
            (lambda g: g.reduce_scatter(across(g)), [total[:3], total[3:]]),
            (lambda g: g.broadcast(across(g), 1), [b] * 2),
            (lambda g: g.all_to_all(across(g), (), ()), [a[:3] + b[:3], a[3:] + b[3:]]),
        ):
            self.assert_runs(lambda g, model=model: g.wait(model(g)), wanted)

    def test_in_place_forms_show_in_the_base(self):
        def reduces(g):
            base = g.clone(g.x)
            g.wait(g.all_reduce(g.slice(base, 1, 0, 1), in_place=True))
            return base

        def broadcasts(g):
            base = g.clone(g.x)
            g.wait(g.broadcast(g.slice(base, 1, 0, 1), 1, in_place=True))
            return base

        for model, column in (
            (reduces, combined(sum, (0, 1))),
            (broadcasts, values(1)),
        ):
            wanted = [values(0), values(1)]
            for own in wanted:
                own[0::2] = column[0::2]
            self.assert_runs(model, wanted)

    def test_a_gather_into_the_tensor_that_holds_its_input(self):
        def model(g, part):
            whole = g.cat([g.x, g.x], 0)
            own = g.slice(whole, 0, 3 * part, 3 * part + 3)
            group = {"group_size": 2, "group_name": "0"}
            op = "all_gather_into_tensor_out"
            return g.wait(g.c10d(op, whole, input=own, **group, out=whole))

        wanted = [values(0) + values(1)] * 2
        self.assert_runs(lambda g: model(g, g.rank), wanted)
        self.assert_runs(lambda g: model(g, 1 - g.rank), wanted)

    def test_a_rank_that_ignores_the_result_still_takes_part(self):
        def model(g):
            total = summed(g)
            return g.times(g.x, 1) if g.rank else total

        self.assert_runs(model, [combined(sum, range(2)), values(1)])

    def test_a_missing_wait_is_added(self):
        self.assert_runs(lambda g: g.all_reduce(g.x), [combined(sum, range(2))] * 2)

    def test_a_product_stays_opaque(self):
        files = self.export(lambda g: g.wait(g.all_reduce(g.x, "product")), 2)
        report = self.report("plan", *files)
        self.assertIn("all_reduce", json.dumps(report["opaque_operators"]))
        self.assertIsNone(report["sent_bytes"])


class LifetimeTest(RanksTest):
    @staticmethod
    def overlapped(g):
        """No node but the collective reads `sent`, and others run before the wait."""
        sent = g.times(g.x, 2)
        pending = g.all_reduce(sent)
        beside = g.times(g.times(g.x, 3), 5)
        return g.plus(g.wait(pending), beside)

    @staticmethod
    def prompt(g):
        total = g.wait(g.all_reduce(g.times(g.x, 2)))
        return g.plus(total, g.times(g.times(g.x, 3), 5))

    def test_the_input_and_the_result_live_until_the_wait(self):
        # x * 3 and x * 15 live beside the result, and until a late wait, `sent`.
        for ranks in (1, 2):
            for model, buffers in ((self.prompt, 3), (self.overlapped, 4)):
                with self.subTest(ranks=ranks, model=model.__name__):
                    files = self.export(model, ranks, (256,))
                    report = self.report("plan", *files, "--as-given")
                    self.assertEqual(report["arena_bytes"], buffers * KIB)

    def test_no_rewrite_hands_out_their_bytes(self):
        files = self.export(self.overlapped, 2, (256,))
        self.call("plan", *files, "--buffers", "b.csv")
        with open(self.tmp / "b.csv") as file:
            rows = {row["id"]: row for row in csv.DictReader(file)}
        sent, beside = rows["mul"], rows.get("mul_1") or rows["x"]
        self.assertGreater(int(sent["upper"]), int(beside["lower"]))
        self.assertNotEqual(sent["offset"], beside["offset"])

    def test_a_receive_returns_its_argument(self):
        def model(g):
            place = g.times(g.x, 0)
            filled = g.c10d("irecv", place, tensor=place, src=0, tag=0, group_name="0")
            return g.wait(filled)

        report = self.report("plan", *self.export(model, 1, (256,)))
        self.assertEqual(report["arena_bytes"], KIB)

    def test_work_beside_a_collective_gives_the_right_numbers(self):
        count = 4096
        total = combined(sum, range(2), count)
        wanted = [
            [2 * t + 15 * x for t, x in zip(total, values(r, count), strict=True)]
            for r in range(2)
        ]
        self.assert_runs(self.overlapped, wanted, shape=(count,))

    def test_waits_may_come_in_any_order(self):
        def model(g):
            pending = [g.all_reduce(g.times(g.x, 2)), g.all_gather(g.times(g.x, 3))]
            order = pending if g.rank else pending[::-1]
            done = {x: g.wait(x) for x in order}
            return g.cat([done[x] for x in pending], 0)

        wanted = [2 * x for x in combined(sum, range(2))]
        wanted += [3 * x for x in values(0) + values(1)]
        self.assert_runs(model, [wanted] * 2)

    def test_a_write_to_the_input_follows_the_transfer(self):
        def model(g):
            sent = g.clone(g.x)
            pending = g.all_reduce(sent)
            g.map("mul_.Tensor", sent, other=0)
            return g.plus(g.wait(pending), sent)

        self.assert_runs(model, [combined(sum, range(2))] * 2)


def mesh(g):
    """Gathers along the rows of a 2 x 2 mesh, then sums along its columns."""
    return g.wait(g.all_reduce(g.wait(g.all_gather(g.x, 2, "row")), group="column"))


MESH = ["--group", "row=0,1/2,3", "--group", "column=0,2/1,3"]


class GroupTest(RanksTest):
    def test_subgroups(self):
        wanted = combined(sum, (0, 2)) + combined(sum, (1, 3))
        self.assert_runs(mesh, [wanted] * 4, *MESH)
        self.assertEqual(
            self.planned["options"]["groups"],
            [
                {"name": "column", "ranks": "0,2/1,3"},
                {"name": "row", "ranks": "0,1/2,3"},
            ],
        )

    def test_each_set_may_have_a_name_of_its_own(self):
        def model(g):
            return g.wait(g.all_reduce(g.x, group="2" if g.rank > 2 else "1"))

        wanted = [combined(sum, (0, 1, 2))] * 3 + [values(3)]
        self.assert_runs(model, wanted, "--group", "1=0-2", "--group", "2=3")

    def test_a_source_is_numbered_within_its_group(self):
        self.assert_runs(
            lambda g: g.wait(g.broadcast(g.x, 1)),
            [values(2), values(3)] * 2,
            *("--group", "0=2,0", "--group", "0=1,3"),
        )

    def test_bad_groups_name_the_cause(self):
        files = self.export(mesh, 4)
        for group, says in (
            ("row", "is not NAME=RANKS"),
            ("row=0,,1", "is not NAME=RANKS"),
            ("row=0,1//2,3", "is not NAME=RANKS"),
            ("row=3-0", "is not NAME=RANKS"),
            ("=0,1", "is not NAME=RANKS"),
            ("tp=0,1", "no such group; the files' groups are 'column' (on ranks 0-3)"),
            ("row=0,1/2,4", "rank 4 has no file"),
            ("row=0,1/1,2", "rank 1 is listed twice"),
            ("row=0,1", "rank 2 (rank2.pt2) uses it and is in no set"),
            ("row=0-2/3", "exported for a group of 2, not 3"),
        ):
            with self.subTest(group):
                self.call("plan", *files, "--group", group, status=2, says=[says])
        says = ["group 'row' is taken to be all 4 ranks", "--group row="]
        self.call("plan", *files, status=2, says=says)

    def test_a_source_outside_its_group(self):
        files = self.export(lambda g: g.wait(g.broadcast(g.x, 2)), 4)
        says = ["member 2, in a group of 2"]
        self.call("plan", *files, "--group", "0=0,1/2,3", status=2, says=says)

    def test_other_inputs_have_no_groups(self):
        path = self.write("list.csv", "id,lower,upper,size\na,0,1,8\n")
        self.call("plan", path, "--group", "0=0", status=2, says=["is for .pt2 files"])

    def test_files_that_disagree(self):
        for other, says in (
            (lambda g: g.wait(g.all_reduce(g.x, "max")), "an all-reduce (max)"),
            (lambda g: g.wait(g.all_reduce(g.slice(g.x, 0, 0, 1))), "of 2 float32"),
            (gathered, "an all-gather"),
            (lambda g: g.clone(g.x), "rank 1 has 0 collectives"),
        ):
            with self.subTest(says):
                files = self.export(lambda g, f=other: f(g) if g.rank else summed(g), 2)
                words = ["collectives do not match", says]
                self.call("plan", *files, "-o", self.plan, status=2, says=words)
                self.assertFalse(self.plan.exists())

    def test_without_every_file_the_collectives_stay_opaque(self):
        for model, count, says in (
            (summed, 1, "has no other rank here"),
            (gathered, 1, "has at least 3 ranks"),
            (gathered, 2, "has at least 3 ranks"),
        ):
            report = self.report("plan", *self.export(model, 3)[:count])
            self.assertIn(says, " ".join(report["notes"]))
            self.assertIn("_c10d_functional", json.dumps(report["opaque_operators"]))
            self.assertIsNone(report["sent_bytes"])

    def test_verify_compares_the_groups_that_are_typed(self):
        files = self.export(mesh, 4)
        self.call("plan", *files, *MESH, "-o", self.plan)
        verify = ["verify", self.plan, "--model", *files]
        self.call(*verify)
        self.call(*verify, *MESH)
        says = ["not made with --group row=0,2/1,3"]
        self.call(*verify, "--group", "row=0,2/1,3", status=1, says=says)


class BaselineTest(RanksTest):
    def test_a_baseline_keeps_the_groups(self):
        for baseline in ("memory.json", "memory.mplan"):
            with self.subTest(baseline):
                check = ["check", *self.export(mesh, 4), "--baseline", baseline]
                self.call(*check, *MESH, "--update")
                self.call(*check)
                self.call(*check, *MESH)
                swapped = ["--group", "row=0,2/1,3", "--group", "column=0,1/2,3"]
                self.call(*check, *swapped, status=2, says=["group"])
                self.export(mesh, 4, (300, 2))
                self.call(*check, status=1, says=["arena grew"])

    def test_an_update_drops_a_group_that_the_model_has_lost(self):
        check = ["check", *self.export(mesh, 4), "--baseline", "memory.json"]
        self.call(*check, *MESH, "--update")
        self.export(summed, 4)
        self.call(*check, status=2, says=["no such group"])
        self.call(*check, "--update")
        self.call(*check)
