"""Branches, loops and symbolic sizes in .pt2 files."""

import copy
import itertools
import json
import random
import subprocess
import zipfile

from harness import FIXTURES, MEMPLAN, CommandTest, read_npy, write_npy

SIGNS = list(itertools.product([1, -1], repeat=3))
WHOLE = {"as_int": 4}, {"as_int": 1}


def model(name):
    return FIXTURES / name / "model.pt2"


def conds(graph):
    return [node for node in graph["nodes"] if node["target"].endswith(".cond")]


def arm(node, number):
    return node["inputs"][1 + number]["arg"]["as_graph"]["graph"]


class ControlFlowTest(CommandTest):
    def edited(self, name, edit):
        """The fixture, after `edit` has changed its graph."""
        path = self.tmp / "edited.pt2"
        with zipfile.ZipFile(model(name)) as old, zipfile.ZipFile(path, "w") as new:
            for entry in old.namelist():
                data = old.read(entry)
                if entry.endswith("models/model.json"):
                    root = json.loads(data)
                    edit(root["graph_module"]["graph"])
                    data = json.dumps(root)
                new.writestr(entry, data)
        return path

    def make(self, path, *flags):
        outputs = "-o", self.plan, "--weights-out", self.weights
        report = self.report("plan", path, *outputs, *flags)
        self.call("verify", self.plan, "--model", path)
        return report

    def execute(self, *inputs):
        """Profiles the plan on (shape, values) pairs; returns its first output."""
        arguments = [self.plan, "--weights", self.weights, "--output-dir", self.out]
        for i, (shape, values) in enumerate(inputs):
            write_npy(self.tmp / f"{i}.npy", "<f4", shape, values)
            arguments += ["--input", f"{i}.npy"]
        report = self.report("profile", *arguments)
        self.assertTrue(report["outputs_match"])
        self.assertLessEqual(report["measured_live_bytes"], report["lower_bound_bytes"])
        return read_npy(self.out / "output_0.npy")[2]

    def assert_close(self, got, wanted):
        for value, expected in zip(got, wanted, strict=True):
            self.assertAlmostEqual(value, expected, delta=1e-4 * (1 + abs(expected)))


class BranchTest(ControlFlowTest):
    def test_every_way_through_gives_pytorch_s_outputs(self):
        for name in ("branches", "branches_raw", "branch_writes", "loops"):
            folder = FIXTURES / name.removesuffix("_raw")
            x = read_npy(folder / "input_0.npy")[1:]
            _, (_, width), rows = read_npy(folder / "by_signs.npy")
            self.assertEqual(self.make(model(name))["opaque_operators"], [])
            for i, signs in enumerate(SIGNS):
                with self.subTest(name, signs=signs):
                    wanted = rows[i * width : (i + 1) * width]
                    self.assert_close(self.execute(x, ([3], signs)), wanted)

    def test_arms_write_the_result_themselves_and_share_their_own_buffers(self):
        unfused = ["--target", "custom"]
        self.call("plan", model("two_branches"), *unfused, "--buffers", "b.csv")
        rows = [line.split(",") for line in (self.tmp / "b.csv").read_text().split()]
        live = {name: range(int(low), int(high)) for name, low, high, *_ in rows[1:]}
        self.assertTrue(live.keys().isdisjoint({"exp", "mul", "tanh", "add"}))
        self.assertLessEqual(live["sin"].stop, live["cos"].start)
        # The last arm of all captures x.
        self.assertGreater(live["x"].stop, live["matmul"].stop)

    def test_an_arm_may_return_its_input_or_a_view_of_it(self):
        def edit(graph):
            first = conds(graph)[0]
            same, turned = arm(first, 0), arm(first, 1)
            same.update(nodes=[], outputs=same["inputs"])
            node = turned["nodes"][0] | {"target": "torch.ops.aten.t.default"}
            turned.update(nodes=[node], outputs=node["outputs"])
            turned["tensor_values"]["cos"]["strides"] = WHOLE[::-1]

        self.make(self.edited("two_branches", edit))
        # Whatever y the first branch gives, the second leaves (y + x) - y.
        x = [4, 4], range(16)
        self.assert_close(self.execute(x, ([3], [-1, -1, 1])), range(16))
        # With one row of ones, y @ y is y for x and for its transpose alike.
        x = [4, 4], [1] * 4 + [0] * 12
        one = 0.761594 - 1
        self.assert_close(self.execute(x, ([3], [1, 1, 1])), [one] * 4 + [0] * 12)
        self.assert_close(self.execute(x, ([3], [-1, 1, 1])), [one, 0, 0, 0] * 4)

    def test_a_size_picks_the_arm_when_planning(self):
        for size, wanted in (3, [3, 6, 9]), (5, [0, 6]):
            self.make(model("branch_by_size"), "--dim", f"inputs_0.0={size}")
            self.assertEqual(self.execute(([size], range(size))), wanted)

    def test_arms_of_different_sizes_need_a_bound(self):
        path, first = model("uneven_branch"), ("--dim", "inputs_0.0=2")
        self.make(path, *first, "--dim", "inputs_1.0=2")
        y = [2, 2], [1, 2, 3, 4]
        self.assertEqual(self.execute(y, y), [8, 12])
        self.assertEqual(self.execute(([2, 2], [-1] * 4), y), [6, 8])

        flags = *first, "--dim", "inputs_1.0=500"
        self.call("plan", path, *flags, status=2, says=["order.cond", "--dim u0=N"])
        self.call("plan", path, *flags, "--dim", "u0=499", status=2, says=["raise it"])
        report = self.make(path, *flags, "--dim", "u0=500", "--as-given")
        self.assertGreaterEqual(report["arena_bytes"], 3 * 4000)
        self.assertTrue(report["opaque_operators"])

    def test_a_plan_belongs_to_its_predicate(self):
        def edit(graph):
            node = next(n for n in graph["nodes"] if n["target"] == "_operator.ne")
            node["target"] = "_operator.eq"

        self.make(model("branches"))
        other = self.edited("branches", edit)
        self.call("verify", self.plan, "--model", other, status=1)

    def test_a_while_loop_s_body_is_counted_but_does_not_run(self):
        report = self.make(model("while_loop"), "--as-given")
        self.assertGreater(report["arena_bytes"], 64 * 4 * 4 * 4)
        arguments = *self.prepare("while_loop"), "--output-dir", self.out
        self.call("run", *arguments, status=2, says=["while_loop"])

    def test_branches_nest_only_so_deep(self):
        def edit(graph):
            outer = copy.deepcopy(graph)
            for _ in range(16):
                node = conds(graph)[0]
                operands = [item["as_tensor"] for item in outer["inputs"][-2:]]
                node["inputs"][3]["arg"] = {"as_tensors": operands}
                graph = arm(node, 0)
                graph.update(copy.deepcopy(outer), inputs=outer["inputs"][-2:])

        path = self.edited("two_branches", edit)
        self.call("plan", path, status=2, says=["nest more than 16"])

    def test_damaged_subgraphs_are_refused_or_planned(self):
        def places(item):
            if isinstance(item, dict | list):
                for key in item if isinstance(item, dict) else range(len(item)):
                    if key not in ("metadata", "device", "requires_grad"):
                        yield item, key
                        yield from places(item[key])

        def damage(graph):
            found = list(places(graph))
            holder, key = draw.choice(found)
            if isinstance(holder, list) and draw.random() < 0.5:
                del holder[key]
            else:
                alike = [other[key] for other, same in found if same == key]
                holder[key] = copy.deepcopy(draw.choice(alike))

        draw = random.Random(0)
        for name in ["loops", "while_loop", "two_branches"] * 40:
            command = [MEMPLAN, "plan", self.edited(name, damage), "--algorithm=greedy"]
            done = subprocess.run(command, capture_output=True, text=True, check=False)
            self.assertIn(done.returncode, (0, 2), done.stderr)


class SymbolTest(ControlFlowTest):
    def test_an_example_with_gaps_needs_only_its_sizes(self):
        self.make(model("dynamic_gaps"), "--dim", "inputs_0.0=3")
        self.assertEqual(self.execute(([3, 3], range(9))), [6, 8, 10, 12, 14, 16])

    def test_a_derived_axis_may_be_given_if_it_agrees(self):
        path = model("dynamic_sum")
        flags = "--dim=inputs_0.0=2", "--dim=inputs_1.0=3"
        self.call("plan", path, "--dim=inputs_2.0=6", *flags, status=2, says=["it 5"])
        self.call("plan", path, "--dim=inputs_2.0=5", status=2, says=["inputs_1.0=N"])
        self.make(path, "--dim=inputs_2.0=5", *flags)
        got = self.execute(([2], [1, 2]), ([3], [3, 4, 5]), ([5], [10] * 5))
        self.assertEqual(got, [11, 12, 13, 14, 15])

    def test_sizes_that_depend_on_data_plan_with_bounds_and_do_not_run(self):
        path = model("masked")
        asks = "node 'index'", "--dim u0=N (at most 16) --dim u1=N (at most 64)"
        self.call("plan", path, status=2, says=asks)
        self.call("plan", path, "--dim=u0=17", status=2, says=["at most 16"])
        self.call("plan", path, "--dim=u7=1", status=2, says=["u7", "no such"])
        flags = "--dim=u0=16", "--dim=u1=40"
        self.make(path, *flags, "--alignment=1", "--buffers=b.csv")
        rows = [line.split(",") for line in (self.tmp / "b.csv").read_text().split()]
        sizes = {row[0]: row[3] for row in rows}
        self.assertEqual((sizes["index"], sizes["zeros"]), ("160", "400"))
        arguments = *self.prepare("masked", *flags), "--output-dir", self.out
        self.call("run", *arguments, status=2, says=["aten.index"])

    def test_a_write_at_a_place_that_depends_on_data_makes_state(self):
        report = self.make(model("write_at_item"), "--dim=u2=60")
        self.assertEqual((report["state_bytes"], report["weight_bytes"]), (256, 0))
