"""`--arena-budget`, and the report of what was rewritten."""

import math
import subprocess
import sys

from harness import ROOT, CommandTest, read_npy

COSTLY = {"attention_fusion", "norm_fusion", "chain_fusion", "tiling", "recomputation"}


def kinds(report):
    return {rewrite["kind"] for rewrite in report["rewrites"]}


class RewriteTest(CommandTest):
    def setUp(self):
        super().setUp()
        self.model, self.tokens = self.tmp / "llama.pt2", self.tmp / "tokens.npy"
        self.make_llama("--size", "tiny", "--input-out", self.tokens)

    def make_llama(self, *flags):
        script = ROOT / "examples" / "make_llama.py"
        command = [sys.executable, "-B", script, "--layers", "2", "-o", self.model]
        subprocess.run([*command, *flags], check=True, capture_output=True)

    def planned(self, *flags):
        report = self.report("plan", self.model, *flags)
        self.assertEqual(
            sum(rewrite["saved_bytes"] for rewrite in report["rewrites"]),
            report["as_given_bytes"] - report["lower_bound_bytes"],
        )
        for rewrite in report["rewrites"]:
            self.assertEqual(rewrite["count"], len(rewrite["sites"]))
            self.assertGreater(rewrite["count"], 0)
        return report

    def profiled(self, *flags):
        plan, weights = self.plan, self.weights
        self.planned("-o", plan, "--weights-out", weights, *flags)
        self.call("verify", plan, "--model", self.model)
        arguments = ["--weights", weights, "--input", self.tokens]
        report = self.report("profile", plan, *arguments, "--output-dir", self.out)
        return report, read_npy(self.out / "output_0.npy")[2]

    def test_as_given_and_unshared_plans_are_not_rewritten(self):
        for flags in (["--as-given"], ["--algorithm", "none"]):
            report = self.planned(*flags, "--arena-budget", "min")
            self.assertEqual(report["rewrites"], [])

    def test_the_default_adds_no_arithmetic_and_says_what_min_would_save(self):
        default, smallest = self.planned(), self.planned("--arena-budget", " MIN")
        self.assertIn("attention_fusion", kinds(default))
        self.assertFalse(kinds(default) & {"tiling", "recomputation"})
        self.assertFalse(kinds(self.planned("--target", "custom")) & COSTLY)
        self.assertEqual(default["extra_flops_ratio"], 0)
        self.assertLess(default["arena_bytes"], default["as_given_bytes"])
        self.assertEqual(default["smallest_bytes"], smallest["lower_bound_bytes"])
        self.assertIsNone(smallest["smallest_bytes"])
        self.assertTrue(smallest["options"]["arena_budget_min"])
        self.assertLessEqual(smallest["extra_flops_ratio"], 0.05)
        self.call("plan", self.model, says=["min would save another", "in place"])

    def test_a_budget_that_the_default_meets_changes_no_arithmetic(self):
        default = self.planned()
        report = self.planned("--arena-budget", default["arena_bytes"])
        self.assertEqual(kinds(report), kinds(default))

    def test_every_budget_down_to_min_is_met(self):
        high = self.planned()["arena_bytes"]
        low = self.planned("--arena-budget", "min")["arena_bytes"]
        for step in range(6):
            budget = low + (high - low) * step // 6
            report = self.planned("--arena-budget", budget)
            self.assertLessEqual(report["arena_bytes"], budget)

    def test_a_capacity_leaves_a_budget(self):
        smallest = self.planned("--arena-budget", "min")
        report = self.planned("--capacity", smallest["required_bytes"])
        self.assertLessEqual(report["required_bytes"], smallest["required_bytes"])

    def test_a_missed_budget_names_the_smallest_arena_and_its_buffers(self):
        smallest = self.planned("--arena-budget", "min")
        report = self.report("plan", self.model, "--arena-budget", 4096, status=1)
        self.assertLessEqual(report["arena_bytes"], smallest["arena_bytes"])
        buffers = report["peak"]["buffers"]
        self.assertEqual(sum(b["bytes"] for b in buffers), report["lower_bound_bytes"])
        words = ["smallest schedule found", buffers[0]["name"]]
        self.call("plan", self.model, "--arena-budget", 4096, status=1, says=words)

    def test_the_smallest_plan_runs_in_less_and_gives_the_same(self):
        given, wanted = self.profiled("--as-given")
        smallest, got = self.profiled("--arena-budget", "min")
        self.assertLess(smallest["measured_bytes"], 0.6 * given["measured_bytes"])
        self.assertLess(math.dist(got, wanted), 1e-5 * math.hypot(*wanted))

    def test_a_llama_of_8b_fits_256_mib(self):
        self.make_llama("--size", "8b")
        report = self.planned("--arena-budget", "256MiB")
        self.assertLessEqual(report["arena_bytes"], 256 << 20)
        self.assertLessEqual(report["extra_flops_ratio"], 0.05)

    def test_a_budget_also_shrinks_buffers_that_are_over_the_cap(self):
        default = self.planned()["arena_bytes"]
        smallest = self.planned("--arena-budget", "min")["arena_bytes"]
        cap = ["--max-allocation", smallest, "--target", "custom"]
        self.call("plan", self.model, *cap, status=2, says=["cannot be split"])
        report = self.planned(*cap, "--arena-budget", 2 * default)
        self.assertLessEqual(max(p["arena_bytes"] for p in report["pools"]), smallest)

    def test_a_header_describes_the_graph_as_given(self):
        flags = ["--header", self.tmp / "llama.h"]
        self.assertEqual(self.planned(*flags)["rewrites"], [])
        flags += ["--arena-budget", "min"]
        self.call("plan", self.model, *flags, status=2, says=["as given"])

    def test_input_policies(self):
        wanted = self.profiled()[1]
        report, got = self.profiled("--input-policy", "External")
        self.assertEqual(got, wanted)
        self.assertEqual(report["external_bytes"], 8 * len(read_npy(self.tokens)[2]))
        name = report["entry_points"][0]["inputs"][0]["name"]
        report, got = self.profiled("--input-policy", f"{name}=preserve")
        self.assertEqual(got, wanted)
        rules = report["options"]["input_policy"]
        self.assertEqual(rules, [{"name": name, "policy": "preserve"}])
        for text, words in (("keep", "preserve or"), ("nope=external", name)):
            flags = ["--input-policy", text]
            self.call("plan", self.model, *flags, status=2, says=[words])

    def test_a_rewritten_plan_runs_in_pools(self):
        flags = ["--arena-budget", "min"]
        whole, wanted = self.profiled(*flags)
        flags += ["--pool", f"sram={whole['arena_bytes'] // 4}", "--pool", "dram"]
        report, got = self.profiled(*flags)
        self.assertTrue(all(pool["arena_bytes"] for pool in report["pools"]))
        self.assertEqual(got, wanted)
