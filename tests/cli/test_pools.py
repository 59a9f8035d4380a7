"""`--pool` and `--max-allocation`."""

import csv
import random

from harness import FIXTURES, CommandTest, numbered

GIB = 1 << 30
HEADER = "id,lower,upper,size"
FOUR = f"{HEADER}\nA,0,2,192\nB,1,3,128\nC,2,4,96\nD,0,4,600\n"
CHAIN = f"{HEADER}\na,0,2,{3 * GIB}\nb,1,3,{3 * GIB}\nc,2,4,{3 * GIB}\n"
TIERS = ("--pool", "sram=256", "--pool", "dram")


def sizes(report):
    return {pool["name"]: pool["arena_bytes"] for pool in report["pools"]}


class ListTest(CommandTest):
    def place(self, text, *flags):
        """The report, and each buffer's pool."""
        self.write("list.csv", text)
        report = self.report(
            "plan", "list.csv", "-o", self.plan, "--buffers", "placed.csv", *flags
        )
        for placement in (self.plan, "placed.csv"):
            verified = self.report("verify", placement, "--model", "list.csv")
            self.assertEqual(verified["arena_bytes"], report["arena_bytes"])
        inspected = self.report("inspect", self.plan)
        self.assertEqual({key: inspected[key] for key in report}, report)
        with (self.tmp / "placed.csv").open() as placed:
            return report, {
                row["id"]: row.get("pool") for row in csv.DictReader(placed)
            }

    def refuse(self, text, *flags, says):
        self.call("plan", self.write("list.csv", text), *flags, status=2, says=says)

    def test_the_fast_pool_gets_the_most_bytes(self):
        report, pools = self.place(FOUR, *TIERS)
        self.assertEqual(pools, {"A": "sram", "B": "dram", "C": "sram", "D": "dram"})
        self.assertEqual(sizes(report), {"sram": 192, "dram": 728})
        self.assertEqual((report["arena_bytes"], report["optimal"]), (920, True))
        self.assertEqual(report["pools"][0]["capacity_bytes"], 256)
        self.assertEqual(
            report["options"]["pools"],
            [{"name": "sram", "size": 256}, {"name": "dram", "size": None}],
        )
        self.call("inspect", self.plan, says=["  sram", "Fits: pool sram 192 bytes"])

    def test_uses_weigh_the_bytes(self):
        text = f"{HEADER},uses\nA,0,2,192,\nB,1,3,128,5\nC,2,4,96,1\nD,0,4,600,9\n"
        report, pools = self.place(text, *TIERS)
        self.assertEqual(pools, {"A": "dram", "B": "sram", "C": "sram", "D": "dram"})
        self.assertEqual((report["arena_bytes"], report["optimal"]), (1016, False))

    def test_uses_are_read_only_for_several_pools(self):
        text = f"{HEADER},uses\nA,0,2,192,by the first layer\n"
        self.call("plan", self.write("list.csv", text), says=["not read: 'uses'"])
        self.refuse(text, *TIERS, says=["line 2", "'uses'"])

    def test_a_cap_splits_only_what_does_not_fit(self):
        report, pools = self.place(CHAIN, "--max-allocation", "4GiB")
        self.assertEqual(sizes(report), {"arena.0": 3 * GIB, "arena.1": 3 * GIB})
        self.assertEqual(pools["a"], pools["c"])
        self.assertEqual(sizes(self.report("plan", "placed.csv")), sizes(report))
        report, pools = self.place(CHAIN, "--max-allocation", "6GiB")
        self.assertEqual((sizes(report), pools["a"]), ({"arena": 6 * GIB}, None))

    def test_pools_and_a_cap_combine(self):
        report, _ = self.place(FOUR, *TIERS, "--max-allocation", 600)
        self.assertEqual(sizes(report), {"sram": 192, "dram.0": 600, "dram.1": 128})
        self.assertEqual(report["pools"][2]["tier"], "dram")

    def test_a_buffer_that_passes_the_cap_is_named(self):
        cap = ("--max-allocation", "4GiB")
        self.refuse(CHAIN + f"huge,0,1,{5 * GIB}\n", *cap, says=["'huge'"])
        self.refuse(
            f"{HEADER},offset\nhigh,0,1,8,{4 * GIB}\n", *cap, says=["'high' is pinned"]
        )

    def test_pins_stay_in_the_main_pool_unless_a_cell_names_another(self):
        text = f"{HEADER},offset,pool\na,0,1,8,8,\nb,0,1,8,8,sram\nc,0,1,8,,dram\n"
        report, pools = self.place(text + "d,0,1,8,,\n", *TIERS)
        self.assertEqual(pools, {"a": "dram", "b": "sram", "c": "dram", "d": "sram"})
        self.assertEqual(sizes(report), {"sram": 16, "dram": 16})
        self.refuse(text, "--pool", "dram", says=["'b' asks for pool 'sram'"])

    def test_a_pool_column_alone_is_honoured(self):
        report, pools = self.place(f"{HEADER},pool\na,0,1,8,x\nb,1,2,4,y\nc,2,3,2,\n")
        self.assertEqual(sizes(report), {"x": 8, "y": 4, "arena": 2})
        self.assertEqual(pools, {"a": "x", "b": "y", "c": "arena"})
        for baseline in ("base.json", "base.mplan"):
            self.call("check", "list.csv", "--baseline", baseline, "--update")
            self.call("check", "list.csv", "--baseline", baseline)

    def test_pools_that_differ_only_in_case_are_refused(self):
        for one, other in (("sram", "SRAM"), ("Arena", "")):
            self.write("list.csv", f"{HEADER},pool\na,0,2,8,{one}\nb,0,2,8,{other}\n")
            says = [f"'{one}' and '{other or 'arena'}'", "letter case"]
            self.call("plan", "list.csv", status=2, says=says)

    def test_a_split_that_the_clock_ends_is_valid_and_tight(self):
        rng = random.Random(0)
        rows = [f"{HEADER},alignment", "empty,0,9,0,1"]
        for i in range(20_000):
            lower, length = rng.randrange(20_000), rng.randrange(1, 10_000)
            size, alignment = rng.randrange(1, 4096), rng.choice((1, 4, 48, 64))
            rows.append(f"b{i},{lower},{lower + length},{size},{alignment}")
        self.write("list.csv", "\n".join(rows))
        whole = self.report("plan", "list.csv", "--time-limit", 0)["arena_bytes"]
        flags = ("--time-limit", 0, "--max-allocation", whole // 8, "-o", self.plan)
        report = self.report("plan", "list.csv", *flags)
        self.call("verify", self.plan, "--model", "list.csv")
        self.assertEqual(report["search_ended"], "time_limit")
        self.assertLessEqual(max(sizes(report).values()), whole // 8)
        self.assertLess(report["arena_bytes"], whole * 1.3)

    def test_verify_tells_pools_apart(self):
        rows = f"{HEADER},offset,pool\na,0,1,8,0,x\nb,0,1,8,0,{{}}\n"
        self.call("verify", self.write("apart.csv", rows.format("y")))
        self.call("verify", self.write("same.csv", rows.format("x")), status=1)
        model = self.write("model.csv", rows.format("z"))
        self.call("verify", "apart.csv", "--model", model, status=1, says=["in 'z'"])

    def test_pools_that_are_too_small_give_the_shortfall_and_no_plan(self):
        self.write("list.csv", FOUR)
        flags = ("--pool", "sram=256", "--pool", "dram=700", "-o", self.plan)
        report = self.report("plan", "list.csv", *flags, status=1, says=["pool dram"])
        self.assertEqual((report["shortfall_bytes"], report["proved"]), (28, True))
        self.assertEqual(report["findings"], [])
        self.assertFalse(self.plan.exists())

    def test_a_budget_is_for_all_pools_together(self):
        self.place(FOUR, *TIERS, "--arena-budget", 920)
        report = self.report(
            "plan", "list.csv", *TIERS, "--arena-budget", 900, status=1
        )
        self.assertEqual((report["shortfall_bytes"], report["proved"]), (20, True))

    def test_pools_may_be_empty(self):
        report, _ = self.place(FOUR, "--pool", "none=0", "--pool", "all=1KiB", *TIERS)
        self.assertEqual(sizes(report), {"none": 0, "all": 920, "sram": 0, "dram": 0})
        self.place(f"{HEADER}\n", *TIERS, "--max-allocation", 1)

    def test_flags_that_make_no_sense(self):
        for flags, cause in (
            (("--pool", "a=1", "--pool", "a"), "twice"),
            (("--pool", "256KiB"), "cannot name a pool"),
            (("--pool", "=1"), "cannot name a pool"),
            (("--pool", "dram.0"), "cannot name a pool"),
            (("--pool", "sram="), "not a size"),
            (("--pool", "sram=256K"), "ambiguous"),
            (("--pool", "dram", "--pool", "sram=256"), "'dram' has no size"),
            (("--max-allocation", 0), "at least one byte"),
        ):
            self.refuse(FOUR, *flags, says=[cause])


class RunTest(CommandTest):
    def outputs(self, fixture, *flags):
        arguments = self.prepare(fixture, "--as-given", *flags)
        self.call("verify", self.plan, "--model", FIXTURES / fixture / "model.pt2")
        self.call("run", *arguments, "--output-dir", self.out)
        report = self.report("profile", *arguments)
        self.assertTrue(report["outputs_match"])
        self.assertLessEqual(report["measured_bytes"], report["arena_bytes"])
        return report, [path.read_bytes() for path in numbered(self.out, "output")]

    def test_each_pool_is_bound_and_the_outputs_stay(self):
        for fixture in ("attention", "norms"):
            whole, wanted = self.outputs(fixture)
            half = whole["arena_bytes"] // 2
            tiers = (
                "--pool",
                "none=0",
                "--pool",
                f"sram={half // 2}",
                "--pool",
                "dram",
            )
            cap = ("--max-allocation", half)
            for flags, least in ((tiers, 2), (cap, 2), (tiers + cap, 3)):
                with self.subTest(fixture=fixture, flags=flags):
                    report, got = self.outputs(fixture, *flags)
                    used = [size for size in sizes(report).values() if size]
                    self.assertGreaterEqual(len(used), least)
                    self.assertEqual(got, wanted)
