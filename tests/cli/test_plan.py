"""`plan`, `inspect` and `verify`."""

import json
import os
import resource
import shutil
import subprocess
import sys
from pathlib import Path

from harness import FIXTURES, ROOT, CommandTest, field, follow

CHAIN = "id,lower,upper,size\ninput,0,2,256\nhidden,1,3,64\noutput,2,3,192\n"
KV_CACHE = FIXTURES / "kv_cache" / "model.pt2"


class ReportTest(CommandTest):
    def test_the_figures_add_up_and_reopen(self):
        report = self.report("plan", KV_CACHE, "-o", self.plan)
        self.assertEqual((report["schema_version"], report["status"]), (1, "ok"))
        self.assertEqual(report["options"]["alignment"], 64)
        self.assertGreater(report["state_bytes"], 0)
        self.assertEqual(
            report["total_bytes"],
            sum(report[key] for key in ("arena_bytes", "weight_bytes", "state_bytes")),
        )
        self.assertEqual(report["ranks"][0]["arena_bytes"], report["arena_bytes"])
        inspected = self.report("inspect", self.plan)
        self.assertEqual({key: inspected[key] for key in report}, report)
        self.assertEqual(
            sum(buffer["bytes"] for buffer in inspected["peak"]["buffers"]),
            report["lower_bound_bytes"],
        )

    def test_the_plan_does_not_depend_on_the_path_or_the_threads(self):
        self.call("plan", KV_CACHE, "-o", "first")
        shutil.copy(KV_CACHE, self.tmp / "renamed")
        self.call(
            "plan",
            "renamed",
            "-o",
            "second",
            env={**os.environ, "OMP_NUM_THREADS": "1"},
        )
        self.assertEqual(
            (self.tmp / "first").read_bytes(), (self.tmp / "second").read_bytes()
        )

    def test_inspect_traces_the_peak_to_modules_and_lines(self):
        script = ROOT / "examples" / "make_llama.py"
        subprocess.run(
            [
                sys.executable,
                script,
                "--size",
                "8b",
                "--layers",
                "2",
                "-o",
                self.tmp / "m.pt2",
            ],
            check=True,
            capture_output=True,
        )
        text = self.call(
            "inspect",
            "m.pt2",
            says=["Live bytes over time", "self_attn", ".py:", "last used by"],
        )
        self.assertLessEqual(max(map(len, text.splitlines())), 80)

    def test_opaque_operators_are_planned_and_listed(self):
        report = self.report("plan", FIXTURES / "opaque" / "model.pt2")
        self.assertEqual(
            report["opaque_operators"], [{"name": "example.blur.default", "count": 1}]
        )

    def test_ranks_are_in_the_order_of_their_numbers(self):
        shutil.copy(KV_CACHE, self.tmp / "rank10.pt2")
        for name in ("rank1.pt2", "rank2.pt2"):
            shutil.copy(FIXTURES / "no_nodes" / "model.pt2", self.tmp / name)
        for order, last in (
            (("1", "10", "2"), 2),
            (("10", "1", "2"), 2),
            (("2", "10", "1"), 1),
        ):
            report = self.report("plan", *(f"rank{number}.pt2" for number in order))
            self.assertEqual(
                [rank["rank"] for rank in report["ranks"] if rank["state_bytes"]],
                [last],
            )
            self.assertEqual(report["peak_rank"], last)

    def test_a_name_cannot_steer_the_terminal(self):
        self.write("list.csv", "id,lower,upper,size\nred\x1b[31m,0,1,8\n")
        self.assertNotIn("\x1b", self.call("inspect", "list.csv", says=["red"]))


class LimitTest(CommandTest):
    def test_a_budget_that_is_missed_gives_the_shortfall_and_no_plan(self):
        self.write("list.csv", CHAIN)
        self.call("plan", "list.csv", "--arena-budget", 320, says=["Fits"])
        report = self.report(
            "plan", "list.csv", "--arena-budget", 300, "-o", self.plan, status=1
        )
        self.assertEqual((report["shortfall_bytes"], report["proved"]), (20, True))
        self.assertFalse(self.plan.exists())
        report = self.report(
            "plan", "list.csv", "--arena-budget", 320, "--algorithm", "none", status=1
        )
        self.assertEqual((report["shortfall_bytes"], report["proved"]), (192, False))

    def test_capacity_counts_the_reserve_and_not_weights_in_rom(self):
        report = self.report("plan", KV_CACHE)
        total = report["total_bytes"] + report["workspace_bytes"]
        self.call(
            "plan", KV_CACHE, "--capacity", total, says=["+ weights", "+ reserve 0"]
        )
        self.call("plan", KV_CACHE, "--capacity", total, "--reserve", 1, status=1)
        self.call(
            "plan",
            KV_CACHE,
            "--capacity",
            total - report["weight_bytes"],
            "--weights-in",
            "rom",
        )

    def test_sizes(self):
        self.write("list.csv", CHAIN)
        for text, size in (
            ("4096", 4096),
            ("256MiB", 256 << 20),
            ("1.5GB", 1_500_000_000),
            ("2 kib", 2048),
        ):
            self.assertEqual(
                self.report("plan", "list.csv", "--capacity", text)["options"][
                    "capacity"
                ],
                size,
            )
        for text, cause in (
            ("256K", "ambiguous"),
            ("1.5", "not a size"),
            ("MiB", "not a size"),
            ("1,024", "not a size"),
            ("9999999TiB", "limit"),
        ):
            self.call("plan", "list.csv", "--capacity", text, status=2, says=[cause])
        self.call(
            "plan", "list.csv", "--alignment", 48, status=2, says=["power of two"]
        )
        self.assertEqual(
            self.report("plan", "list.csv", "--alignment", 256)["arena_bytes"], 512
        )


class VerifyTest(CommandTest):
    def test_a_plan_belongs_to_its_model_only(self):
        self.call("plan", KV_CACHE, "-o", self.plan, "--buffers", "placed.csv")
        for placement in (self.plan, "placed.csv"):
            self.call("verify", placement, "--model", KV_CACHE, says=["valid"])
            self.call(
                "verify",
                placement,
                "--model",
                FIXTURES / "swap" / "model.pt2",
                status=1,
                says=["not made from"],
            )

    def test_a_plan_remembers_its_dimensions(self):
        model = FIXTURES / "dynamic" / "model.pt2"
        self.call("plan", model, status=2, says=["--dim inputs_0.0=N"])
        dims = ["--dim=inputs_0.0=4", "--dim=inputs_0.1=6", "--dim=inputs_1.0=8"]
        self.call("plan", model, *dims, "-o", self.plan)
        self.call("verify", self.plan, "--model", model)
        self.call(
            "verify", self.plan, "--model", KV_CACHE, status=1, says=["not made from"]
        )

    def test_an_overlap_is_a_no_that_names_both(self):
        self.write(
            "bad.csv", "id,lower,upper,size,offset\nfirst,0,2,64,0\nsecond,1,3,64,32\n"
        )
        for command in ("verify", "plan"):
            self.call(
                command,
                "bad.csv",
                status=1,
                says=["'first' and 'second' share bytes [32, 64)"],
            )

    def test_a_gap_may_be_used(self):
        rows = "id,lower,upper,size,offset,gaps\na,0,3,64,0,1-2@0:32\nb,1,2,32,{},\n"
        self.call("verify", self.write("fits.csv", rows.format(32)))
        self.call("verify", self.write("overlaps.csv", rows.format(31)), status=1)

    def test_a_misaligned_offset_is_a_no(self):
        self.write("list.csv", "id,lower,upper,size,offset\na,0,1,64,32\n")
        self.call(
            "verify",
            "list.csv",
            "--alignment",
            64,
            status=1,
            says=["not a multiple of 64"],
        )

    def test_a_placement_must_keep_its_model_s_constraints(self):
        self.write("placed.csv", "id,lower,upper,size,offset\na,0,1,8,10\n")
        for column, value, cause in (
            ("alignment", 16, "aligns it to 16"),
            ("offset", 0, "pins it at 0"),
        ):
            self.write("model.csv", f"id,lower,upper,size,{column}\na,0,1,8,{value}\n")
            self.call(
                "verify", "placed.csv", "--model", "model.csv", status=1, says=[cause]
            )

    def test_a_list_without_offsets_is_no_placement(self):
        self.call("verify", self.write("list.csv", CHAIN), status=2, says=["no offset"])


class FileTest(CommandTest):
    def test_bad_input_leaves_existing_files_alone(self):
        self.plan.write_text("earlier")
        (self.tmp / "cut.pt2").write_bytes(KV_CACHE.read_bytes()[:700])
        self.write("foreign.pt2", "not an archive")
        self.write(
            "huge.csv", "id,lower,upper,size\n" + f"a,0,1,{1 << 60}\nb,0,1,{1 << 60}\n"
        )
        before = sorted(self.tmp.iterdir())
        for name in ("cut.pt2", "foreign.pt2", "huge.csv", "absent.pt2"):
            report = self.report("plan", name, "-o", self.plan, status=2)
            self.assertIn(name, report["error"])
        self.call(
            "plan",
            FIXTURES / "meta" / "model.pt2",
            "-o",
            self.plan,
            "--weights-out",
            self.weights,
            status=2,
            says=["meta"],
        )
        self.call(
            "plan",
            KV_CACHE,
            "-o",
            self.plan,
            "--buffers",
            "absent/list.csv",
            status=2,
            says=["absent/list.csv"],
        )
        self.call(
            "plan",
            KV_CACHE,
            "-o",
            self.plan,
            "--buffers",
            self.plan,
            status=2,
            says=["two outputs"],
        )
        self.assertEqual(self.plan.read_text(), "earlier")
        self.assertEqual(sorted(self.tmp.iterdir()), before)

    def test_a_failed_write_is_the_environment_s_fault(self):
        self.plan.write_text("earlier")

        def limit():
            resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))

        self.call("plan", KV_CACHE, "-o", self.plan, status=3, preexec_fn=limit)
        self.assertEqual(self.plan.read_text(), "earlier")
        self.assertEqual(list(self.tmp.iterdir()), [self.plan])
        self.call("plan", KV_CACHE, "-o", "/dev/full", status=3)

    def test_an_input_is_not_overwritten_under_any_name(self):
        source = self.write("list.csv", CHAIN)
        (self.tmp / "link.csv").symlink_to(source)
        self.call(
            "plan",
            "list.csv",
            "--buffers",
            "link.csv",
            status=2,
            says=["also an input"],
        )
        self.assertEqual(source.read_text(), CHAIN)

    def test_devices_and_links_survive(self):
        (self.tmp / "model.pt2").symlink_to(KV_CACHE)
        self.call("plan", "model.pt2", "-o", os.devnull, "--weights-out", os.devnull)
        self.assertTrue(Path(os.devnull).is_char_device())
        (self.tmp / "100%").mkdir()
        target = self.write("100%/target", "earlier")
        target.chmod(0o640)
        self.plan.symlink_to(target)
        self.call("plan", "model.pt2", "-o", self.plan)
        self.assertTrue(self.plan.is_symlink())
        self.assertEqual(target.stat().st_mode & 0o777, 0o640)
        self.call("verify", target)
        target.unlink()
        self.call("plan", "model.pt2", "-o", self.plan)
        self.call("verify", target)

    def test_the_weights_are_valid_safetensors(self):
        self.call("plan", KV_CACHE, "--weights-out", self.weights)
        data = self.weights.read_bytes()
        end = 8 + int.from_bytes(data[:8], "little")
        entries = json.loads(data[8:end])
        del entries["__metadata__"]
        ranges = sorted(entry["data_offsets"] for entry in entries.values())
        self.assertEqual(
            [begin for begin, _ in ranges], [0] + [stop for _, stop in ranges[:-1]]
        )
        self.assertEqual(ranges[-1][1], len(data) - end)

    def test_a_newer_or_damaged_plan_is_refused(self):
        self.call("plan", KV_CACHE, "-o", self.plan)
        data = bytearray(self.plan.read_bytes())
        (self.tmp / "cut").write_bytes(data[: len(data) // 2])
        self.call("inspect", "cut", status=2, says=["cut off"])
        data[field(data, follow(data, 0), 0)] += 1  # Plan.format_version
        self.plan.write_bytes(data)
        for command in ("inspect", "verify", "profile"):
            self.call(command, self.plan, status=2, says=["newer", "upgrade"])

    def test_usage_errors_are_json_too(self):
        for args in (
            (),
            ("plan",),
            ("plan", KV_CACHE, "--algorithm", "best"),
            ("replan",),
        ):
            self.assertEqual(self.report(*args, status=2)["status"], "bad_input")
