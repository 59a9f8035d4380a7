"""What a verdict counts, where it holds, and what the gate sees through rewrites."""

import json
import os
import struct
import sys

from decoder_harness import DecoderTest
from harness import FIXTURES, ROOT, field, follow, write_npy
from onnx_writer import F32, OnnxTest, graph, info, ints, node, tensor

sys.path.insert(0, str(ROOT / "examples"))
from pt2_writer import DType, Graph

RELEASED = FIXTURES.parent / "released"
SIDE = 256
MATRIX = 4 * SIDE * SIDE
# What a thread packs of it at a time.
PANEL = 4 * SIDE * 64


def words(text):
    return " ".join(text.split())


class ExportTest(OnnxTest):
    def export(self, edit=None, meta=False):
        g = Graph("Net", __file__, meta=meta)
        w = g.parameter("w", (16, 16), float)
        if edit == "unread":
            g.parameter("spare", (64, 16), float)
        x = g.input("x", DType.FLOAT32, (64, 16))
        h = g.matmul(x, w)
        if edit == "clone":
            h = g.map("add.Tensor", g.clone(h), other=h)
        elif edit == "unused":
            g.matmul(h, g.permute(h, 1, 0))
        h = g.map("relu" if edit == "functional" else "relu_", h)
        path = self.tmp / "model.pt2"
        g.save(path, x, h)
        return path


class GateTest(ExportTest):
    baseline = "memory.json"

    def check(self, path, *flags, **expected):
        return self.report(
            "check", path, "--baseline", self.baseline, *flags, **expected
        )

    def regressed(self, path):
        report = self.check(path, status=1)
        grown = {
            each["kind"]: each["bytes"] - each["baseline_bytes"]
            for each in report["comparisons"]
            if each["outcome"] == "regressed"
        }
        return grown, [cause["name"] for cause in report["causes"]]

    def test_edits_that_rewrites_undo_fail(self):
        self.check(self.export(), "--update")
        self.check(self.export())
        grown, causes = self.regressed(self.export("unused"))
        self.assertEqual(grown, {"exported_peak": 4 * 64 * 64})
        self.assertEqual(causes[0], "mm_1")
        grown, causes = self.regressed(self.export("clone"))
        self.assertEqual(grown, {"exported_peak": 8192})
        self.check(self.export("clone"), "--tolerance", "8KiB")

    def test_a_lost_in_place_operator_fails(self):
        def widened(op):
            g = Graph("Net", __file__, meta=False)
            w = g.parameter("w", (16, 64), float)
            x = g.input("x", DType.FLOAT32, (16, 16))
            g.save(self.tmp / "model.pt2", x, g.map(op, g.matmul(x, w)))
            return self.tmp / "model.pt2"

        self.check(widened("relu_"), "--update")
        grown, _ = self.regressed(widened("relu"))
        self.assertEqual(grown, {"exported_peak": 4096})

    def test_the_caller_holds_the_inputs(self):
        self.check(self.export(), "--update")
        freed = self.check(self.export())["as_given_bytes"]
        path = self.export("functional")
        self.assertEqual(self.report("plan", path)["as_given_bytes"], freed)
        self.assertEqual(self.regressed(path)[0], {"exported_peak": 4096})

    def test_an_unread_weight_fails_with_or_without_data(self):
        for meta in (False, True):
            self.check(self.export(meta=meta), "--update")
            self.assertEqual(
                self.regressed(self.export("unread", meta)),
                ({"stored_weights": 4096}, ["spare"]),
            )

    def test_onnx_weights_count_unread_and_shapes_do_not(self):
        def model(*constants):
            nodes = [node("Relu", "x", "y")]
            return self.save(graph([info("x", [4])], nodes, "y", constants))

        self.check(model(), "--update")
        self.check(model(ints("shape", 2, 2)))
        self.assertEqual(
            self.regressed(model(tensor("spare", F32, [8], [0.0] * 8))),
            ({"stored_weights": 32}, ["spare"]),
        )


class PlanAsBaselineTest(GateTest):
    baseline = "memory.mplan"

    def test_a_rewritten_plan_holds_the_inputs_too(self):
        def model(*ops):
            g = Graph("Net", __file__, meta=False)
            w = g.parameter("w", (16, 64), float)
            x = g.input("x", DType.FLOAT32, (16, 16))
            h = g.matmul(x, w)
            for op in ops:
                h = g.map(op, h)
            g.save(self.tmp / "model.pt2", x, h)
            return self.tmp / "model.pt2"

        self.assertTrue(self.check(model("relu", "relu_"), "--update")["rewrites"])
        self.assertEqual(self.check(model("relu", "relu_"))["notes"], [])
        compared = self.check(model("relu", "relu"))["comparisons"]
        peak = next(each for each in compared if each["kind"] == "exported_peak")
        self.assertEqual(peak["baseline_bytes"], 1024 + 2 * 4096)


class OlderBaselineTest(ExportTest):
    def older(self, **options):
        arguments = ("check", self.export(), "--baseline", "memory.json")
        report = self.report(*arguments, "--update")
        stored = json.loads((self.tmp / "memory.json").read_text())
        del stored["options"]["target"], stored["options"]["target_threads"]
        rank = stored["ranks"][0]
        del rank["as_given_bytes"], rank["stored_weight_bytes"]
        del rank["exported_peak_bytes"]
        stored["options"] |= {key: report[name] for key, name in options.items()}
        self.write("memory.json", json.dumps(stored))
        return arguments

    def test_it_passes_and_says_what_it_lacks(self):
        arguments = self.older()
        text = words(self.call(*arguments))
        self.assertIn("older: the exported peak and the stored weights", text)
        self.call(*arguments, "--update")
        self.assertNotIn("older", self.call(*arguments))

    def test_its_capacity_leaves_out_the_workspace(self):
        report = self.report(*self.older(capacity="total_bytes"))
        self.assertIn("kernel workspace", report["not_counted"])

    def test_a_released_plan_is_a_baseline(self):
        model = FIXTURES / "kv_cache" / "model.pt2"
        self.call("check", model, "--baseline", RELEASED / "kv_cache.mplan")


class WorkspaceTest(OnnxTest):
    def setUp(self):
        super().setUp()
        nodes = [node("MatMul", "x x", "h"), node("MatMul", "h x", "y")]
        self.model = self.save(graph([info("x", [SIDE, SIDE])], nodes, "y"))
        write_npy(self.tmp / "x.npy", "<f4", (SIDE, SIDE), [1.0] * SIDE * SIDE)

    def profile(self, threads, **expected):
        env = os.environ | {"OMP_NUM_THREADS": str(threads)}
        return self.report(
            "profile", self.plan, "--input", "x.npy", env=env, **expected
        )

    def test_a_capacity_counts_it(self):
        report = self.report("plan", self.model, "--reserve", 7)
        self.assertEqual(report["workspace_bytes"], 16 * PANEL)
        needed = 3 * MATRIX + 16 * PANEL
        self.assertEqual(report["required_bytes"], needed + 7)
        self.call("check", self.model, "--capacity", needed, says=["workspace"])
        self.call(
            "check",
            self.model,
            "--capacity",
            needed - 1,
            status=1,
            says=["--target-threads"],
        )

    def test_fit_counts_it(self):
        inputs = [info("x", ["n", 64]), info("w", [64, 64])]
        path = self.save(graph(inputs, [node("MatMul", "x w", "y")], "y"))
        report = self.report("fit", path, "--vary", "n", "--capacity", "1MiB")
        # w, a packed copy for each of 16 threads, and 512 bytes a row.
        self.assertEqual(report["value"], (2**20 - 17 * 4 * 64 * 64) // 512)

    def test_no_run_takes_more_than_was_counted(self):
        flags = ("--target-threads", 3, "--capacity", 3 * (MATRIX + PANEL))
        self.call("plan", self.model, *flags, "-o", self.plan)
        for threads, used in ((1, 1), (2, 2), (8, 3)):
            report = self.profile(threads)
            self.assertTrue(report["outputs_match"])
            self.assertEqual(report["workspace_bytes"], used * PANEL)
            needed = report["verdicts"][0]["needed_bytes"]
            self.assertEqual(needed, 3 * MATRIX + used * PANEL)

    def test_the_plan_does_not_depend_on_the_cores(self):
        plans = set()
        for threads in ("1", "64"):
            env = os.environ | {"OMP_NUM_THREADS": threads}
            self.call("plan", self.model, "-o", self.plan, env=env)
            plans.add(self.plan.read_bytes())
        self.assertEqual(len(plans), 1)

    def test_profile_fails_a_plan_that_counted_too_little(self):
        flags = ("--target-threads", 1, "--capacity", 3 * MATRIX + PANEL)
        self.call("plan", self.model, *flags, "-o", self.plan)
        data = bytearray(self.plan.read_bytes())
        programs = follow(data, field(data, follow(data, 0), 4))
        at = field(data, follow(data, programs + 4), 34)
        self.assertEqual(struct.unpack_from("<q", data, at), (PANEL,))
        struct.pack_into("<q", data, at, 0)
        self.plan.write_bytes(data)
        self.profile(1)
        self.assertEqual(self.profile(2, status=1)["shortfall_bytes"], PANEL)

    def test_it_is_what_the_kernels_of_real_models_take(self):
        for fixture in ("small_cnn", "attention", "kv_cache"):
            for flags in ((), ("--arena-budget", "min")):
                arguments = self.prepare(fixture, "--target-threads", 1, *flags)
                self.assertEqual(
                    self.report("inspect", self.plan)["workspace_bytes"],
                    self.report("profile", *arguments)["workspace_bytes"],
                )

    def test_other_targets_count_none(self):
        for flags, target, unknown in (
            (("--target", "cortex-m4"), "cortex-m4", False),
            (("--target", "custom"), "custom", True),
            (("--header", "model.h"), "custom", True),
        ):
            report = self.report("plan", self.model, "--capacity", 3 * MATRIX, *flags)
            self.assertEqual((report["target"], report["workspace_bytes"]), (target, 0))
            self.assertEqual("kernel workspace" in report["not_counted"], unknown)

    def test_flags_that_cannot_hold_are_refused(self):
        listed = self.write("l.csv", "id,lower,upper,size\na,0,1,8\n")
        for arguments in (
            (self.model, "--target-threads", 0),
            (self.model, "--target", "custom", "--target-threads", 2),
            (listed, "--target", "cpu"),
        ):
            self.call("plan", *arguments, status=2, says=["--target"])


class ScopeTest(OnnxTest):
    def test_every_verdict_says_where_it_holds(self):
        path = self.save(graph([info("x", ["n"])], [node("Relu", "x", "y")], "y"))
        for capacity, status in (("1MiB", 0), (1, 1)):
            for command in (
                ("plan", path, "--dim", "n=4"),
                ("check", path, "--dim", "n=4"),
                ("check", path, "--dim", "n=4", "--markdown", "/dev/stdout"),
                ("fit", path, "--vary", "n"),
            ):
                text = words(self.call(*command, "--capacity", capacity, status=status))
                self.assertIn("holds for memplan's runtime on the CPU. Not count", text)

    def test_opaque_operators_are_a_condition(self):
        nodes = [node("com.example.Mystery", "x", "y")]
        source = graph([info("x", [4])], nodes, "y", infos=[info("y", [4])])
        self.assertIn("your own kernels", self.planned(source)["holds_for"])


class TrainingTest(DecoderTest):
    def test_an_exported_backward_pass_names_its_missing_optimizer(self):
        for fixture, missing in (("training", True), ("small_cnn", False)):
            report = self.report("plan", FIXTURES / fixture / "model.pt2")
            self.assertEqual("optimizer" in " ".join(report["not_counted"]), missing)

    def test_a_budget_hides_no_gradient_and_names_early_updates(self):
        self.make_model(num_hidden_layers=4, hidden_size=64, intermediate_size=256)
        step = ("plan", "model", "--mode", "train", "--seq", 4, "--dtype", "bf16")
        free = self.report(*step)
        self.assertEqual(free["sharded"]["gradients"], free["sharded"]["parameters"])
        self.assertNotIn("early_update", [each["kind"] for each in free["rewrites"]])
        self.assertNotIn("optimizer", " ".join(free["not_counted"]))

        # Less than even the gradients in bf16.
        capacity = free["required_bytes"] - free["arena_bytes"]
        capacity += free["sharded"]["gradients"] * 9 // 20
        tight = self.report(*step, "--capacity", capacity)
        self.assertEqual(tight["sharded"], free["sharded"])
        self.assertIn("early_update", [each["kind"] for each in tight["rewrites"]])
        self.call(*step, "--capacity", capacity, says=["Early update", "clipping"])
