"""The gate, on small ONNX graphs whose nodes may say where they came from."""

import json
import os
import subprocess
from xml.etree import ElementTree

from harness import FIXTURES, MEMPLAN
from onnx_writer import F32, OnnxTest, graph, info, node, pairs, tensor

KIB = 1024
HOSTILE = "</failure>&\"'\x1b[31m```|<b>\uffff"


def weight(name, columns=16):
    return tensor(name, F32, [16, columns], [0.5] * 16 * columns)


def chain(*tail, first="a", rows=16, outputs="y"):
    """Three products of 1 KiB, and the nodes of `tail` after them."""
    nodes = [
        node("MatMul", "x w", first),
        node("MatMul", f"{first} w", "b"),
        node("MatMul", "b w", "c" if tail else "y"),
        *tail,
    ]
    return graph([info("x", [rows, 16])], nodes, outputs, [weight("w")])


def with_skip(first="kept", **options):
    return chain(node("Mul", f"c {first}", "y"), first=first, **options)


def layers(count, late_use=False, shift=0):
    """As PyTorch exports it. `shift` renumbers the nodes and moves the lines."""
    nodes, value = [], "x"

    def add(op, inputs, layer, line, code):
        name = f"{op.lower()}_{len(nodes) + shift}"
        trace = f'File "net.py", line {line + shift}, in forward\n    {code}'
        where = {
            "pkg.torch.onnx.stack_trace": trace,
            "pkg.torch.onnx.name_scopes": repr(["", f"layers.{layer}", name]),
        }
        nodes.append(node(op, inputs, name) + pairs(9, where))
        return name

    for i in range(count):
        w = f"layers.{i}.w"
        hidden = add("MatMul", f"{value} {w}", i, 10, "h = self.up(x)")
        value = add("Relu", hidden, i, 11, "g = h.relu()")
        value = add("MatMul", f"{value} {w}", i, 12, "y = self.down(g)")
        if late_use:
            value = add("Add", f"{value} {hidden}", i, 13, "return y + h")
    weights = [weight(f"layers.{i}.w") for i in range(count)]
    return graph([info("x", [16, 16])], nodes, value, weights)


class GateTest(OnnxTest):
    baseline = "memory.json"

    def record(self, source, *flags):
        (self.tmp / self.baseline).unlink(missing_ok=True)
        self.check(source, "--update", *flags)
        return (self.tmp / self.baseline).read_bytes()

    def check(self, source, *flags, **expected):
        path = source if isinstance(source, os.PathLike) else self.save(source)
        return self.call("check", path, "--baseline", self.baseline, *flags, **expected)

    def causes(self, source, *flags):
        report = json.loads(self.check(source, "--json", *flags, status=1))
        keys = ("change", "name", "count", "added_bytes")
        return [tuple(cause[key] for key in keys) for cause in report["causes"]]


class CausesTest(GateTest):
    def test_a_skip_connection_is_named_without_source_lines(self):
        self.record(chain())
        self.check(chain(first="renamed"), says=["no figure changed"])
        self.assertEqual(self.causes(with_skip()), [("lives_longer", "kept", 1, KIB)])

    def test_the_late_use_comes_first_and_the_lost_overwrite_is_no_cause(self):
        after = layers(4, late_use=True, shift=7)
        causes = [
            ("lives_longer", "matmul_7", 1, KIB),
            ("appeared", "layers.3.w", 1, KIB),
        ]
        # Only without epilogues is the ReLU a step that overwrites.
        for target in ("cpu", "custom"):
            self.record(layers(3), "--target", target)
            self.assertEqual(self.causes(after), causes)
        lines = self.check(after, status=1).splitlines()
        self.assertIn("net.py:20: return y + h", lines[1])
        self.assertIn("net.py:17: h = self.up(x)", lines[3])
        self.assertIn("overwritten in place by g = h.relu()", lines[4])

    def test_larger_buffers_are_named(self):
        self.record(chain())
        self.assertEqual(
            self.causes(chain(rows=48)),
            [("grew", "x", 1, 2 * KIB), ("grew", "a", 1, 2 * KIB)],
        )

    def test_a_new_output_lives_longer(self):
        self.record(chain())
        self.check(chain(outputs="y a"), status=1, says=["'a'", "as an output"])

    def test_repeats_are_folded(self):
        self.record(layers(2))
        self.assertEqual(self.causes(layers(5)), [("appeared", "layers.2.w", 3, 3072)])

    def test_a_list_s_buffers_are_matched_by_size_and_length(self):
        def listed(rows):
            text = f"id,lower,upper,size {rows}".replace(" ", "\n")
            return self.write("l.csv", text)

        self.record(listed("a,0,2,64 b,1,3,32 c,2,4,48"))
        self.assertEqual(
            self.causes(listed("p,0,4,64 q,1,3,32 r,2,4,56 s,2,3,16")),
            [
                ("lives_longer", "p", 1, 64),
                ("appeared", "s", 1, 16),
                ("grew", "r", 1, 8),
            ],
        )

    def test_a_budget_s_rewrites_do_not_hide_a_regression(self):
        def wide(columns):
            nodes = [node("MatMul", "x w", "h"), node("Gemm", "h w", "y", transB=1)]
            return graph([info("x", [256, 16])], nodes, "y", [weight("w", columns)])

        self.record(wide(64), "--arena-budget", "96KiB")
        self.check(wide(64), says=["no figure changed"])
        flags = ("--tolerance", "16KiB")
        says = ["unrewritten peak grew", "rewritten more"]
        self.check(wide(256), *flags, status=1, says=says)
        self.assertEqual(self.causes(wide(256), *flags), [("grew", "h", 1, 192 * KIB)])

    def test_a_change_away_from_a_budget_s_peak_is_named(self):
        def blocks(result):
            nodes = []
            for source, target in ("xp", "pq", "qr"):
                nodes.append(node("MatMul", f"{source} w", f"{target}_wide"))
                nodes.append(node("Gemm", f"{target}_wide w", target, transB=1))
            nodes.append(node("Add", result, "y"))
            return graph([info("x", [1024, 16])], nodes, "y", [weight("w", 256)])

        self.record(blocks("r r"), "--arena-budget", "512KiB")
        change, name, *_ = self.causes(blocks("r p"))[0]
        self.assertEqual((change, name.split(".")[0]), ("lives_longer", "p"))


class PlanAsBaselineTest(CausesTest):
    baseline = "memory.mplan"


class VerdictTest(GateTest):
    def test_tolerances(self):
        self.record(chain())
        for tolerance, status in (
            ("50%", 0),
            ("49.9%", 1),
            ("1KiB", 0),
            ("1023", 1),
            ("0.5", 2),
            ("-1%", 2),
            ("nan%", 2),
            ("1K", 2),
        ):
            self.check(with_skip(), f"--tolerance={tolerance}", status=status)

    def test_an_improvement_passes_and_an_update_accepts_growth(self):
        self.record(with_skip())
        self.check(chain(), says=["improved", "--update"])
        self.record(chain())
        self.check(with_skip(), "--update", says=["Baseline written", "kept"])
        self.check(with_skip(), says=["no figure changed"])

    def test_usage(self):
        path = self.save(chain())
        self.call("check", path, status=2, says=["--baseline", "--capacity"])
        self.check(path, status=2, says=["no such baseline", "--update"])
        self.check(path, "--update", "--time-limit", 1, status=2, says=["refuses"])
        self.call("check", path, "--baseline", path, "--update", status=2)
        self.assertEqual(os.listdir(self.tmp), ["model.onnx"])

    def test_a_capacity_only_judges(self):
        path = self.save(with_skip())
        # An arena of 3 KiB and weights of 1.
        needed = 4 * KIB + self.report("plan", path)["workspace_bytes"]
        self.call("check", path, "--capacity", needed, says=["Fits"])
        report = self.report("check", path, "--capacity", needed - 1, status=1)
        self.assertEqual((report["arena_bytes"], report["shortfall_bytes"]), (3072, 1))
        self.assertEqual(sum(each["added_bytes"] for each in report["causes"]), 3072)
        before = self.record(chain())
        self.check(with_skip(), "--update", "--capacity", needed - 1, status=1)
        self.assertEqual((self.tmp / self.baseline).read_bytes(), before)

    def test_the_baseline_s_options_are_used_and_not_contradicted(self):
        dynamic = chain(rows="n")
        flags = ["--dim", "n=8", "--alignment", 256, "--input-policy", "x=preserve"]
        flags += ["--pool", "fast=512", "--pool", "slow", "--as-given"]
        wanted = self.report("plan", self.save(dynamic), *flags, "-o", self.plan)
        self.record(dynamic, *flags)
        for baseline in (self.plan, "memory.json"):
            self.baseline = baseline
            report = json.loads(self.check(dynamic, "--json"))
            self.assertLessEqual(wanted["options"].items(), report["options"].items())
            self.check(dynamic, *flags)
        for flag in ("--dim=n=4", "--dim=x.0=4", "--alignment=64", "--pool=slow"):
            self.check(dynamic, flag, status=2, says=["in the baseline", "--update"])
        self.check(dynamic, "--dim=n=4", "--update", says=["'dims'"])
        options = json.loads(self.check(dynamic, "--json"))["options"]
        self.assertEqual((options["dims"], options["alignment"]), ({"x.0": 4}, 256))

    def test_a_plan_made_under_a_capacity_passes_its_own_model(self):
        self.baseline = self.plan
        path = self.save(chain(rows=1024))
        self.call("plan", path, "--capacity", "100KiB", "-o", self.plan)
        self.check(path, says=["no figure changed"])

    def test_ranks(self):
        small = self.save(chain()).rename(self.tmp / "small.onnx")
        large = self.save(with_skip())
        flags = ("--baseline", self.baseline)
        self.call("check", large, small, *flags, "--update")
        self.call("check", small, large, *flags, status=1, says=["rank 1 arena grew"])
        self.call("check", large, *flags, status=1, says=["ranks changed from 2 to 1"])

    def test_state_that_appears_is_named(self):
        self.record(chain())
        model = FIXTURES / "kv_cache" / "model.pt2"
        self.check(model, status=1, says=["state grew by 512 B", "state '"])


class ReportsTest(GateTest):
    def test_names_stay_text(self):
        self.record(chain())
        flags = ("--markdown", "r.md", "--junit", "r.xml")
        text = self.check(with_skip(HOSTILE), *flags, status=1)
        self.assertNotIn("\x1b", text)
        failure = ElementTree.parse(self.tmp / "r.xml").find(".//failure")
        self.assertIn("</failure>&\"'", failure.text)
        parts = (self.tmp / "r.md").read_text().split("\n````")
        self.assertEqual(["<b>" in part for part in parts], [False, True, False])

    def test_reports_are_short_and_written_on_a_pass_too(self):
        self.record(chain())
        self.check(with_skip("n" * 100_000), "--markdown", "r.md", status=1)
        self.assertLess((self.tmp / "r.md").stat().st_size, 2000)
        self.check(chain(), "--markdown", "r.md", "--junit", "r.xml")
        self.assertIn("Passed", (self.tmp / "r.md").read_text())
        suite = ElementTree.parse(self.tmp / "r.xml").find("testsuite")
        self.assertEqual((suite.get("tests"), suite.get("failures")), ("5", "0"))
        self.check(chain(), "--junit", self.baseline, status=2, says=["also an input"])

    def test_a_step_summary_and_standard_output_are_appended_to(self):
        self.record(chain())
        log = self.write("summary.md", "earlier\n")
        environment = os.environ | {"GITHUB_STEP_SUMMARY": str(log)}
        self.check(chain(), "--markdown", log, env=environment)
        command = [MEMPLAN, "check", "model.onnx", "--baseline", self.baseline]
        with log.open("a") as out:
            command += ["--markdown", "/dev/stdout"]
            subprocess.run(command, stdout=out, cwd=self.tmp, check=True)
        self.assertTrue(log.read_text().startswith("earlier\n"))
        self.assertEqual(log.read_text().count("Passed"), 2)
        self.check(chain(), "--markdown", "/dev/stdout", "--json", status=2)

    def test_a_log_behind_either_standard_stream_survives(self):
        self.record(chain())
        for stream, command, words in (
            ("stderr", ["check", "--capacity", "1", "--junit"], "memplan: Does not"),
            ("stdout", ["inspect", "--html"], "</html>"),
        ):
            log = self.write("log", "earlier\n")
            with log.open("a") as out:
                subprocess.run(
                    [MEMPLAN, *command, f"/dev/{stream}", "model.onnx"],
                    cwd=self.tmp,
                    check=False,
                    **{"stdout": subprocess.DEVNULL, stream: out},
                )
            self.assertTrue(log.read_text().startswith("earlier\n<"))
            self.assertIn(words, log.read_text())


class StoredTest(GateTest):
    def test_of_too_many_groups_the_largest_are_kept(self):
        def listed(last):
            sizes = [*range(2001, 5000), last]
            rows = "".join(f"b{i},0,1,{size}\n" for i, size in enumerate(sizes))
            return self.write("list.csv", "id,lower,upper,size\n" + rows)

        rank = json.loads(self.record(listed(5000)))["ranks"][0]
        self.assertEqual(rank["listed_from_bytes"], 3072)
        self.assertEqual(len(rank["buffers"]), 1929)
        self.assertEqual(self.causes(listed(6000)), [("grew", "b2999", 1, 1000)])

    def test_renumbering_changes_no_byte_and_layers_add_no_lines(self):
        stored = self.record(layers(3))
        self.assertEqual(self.record(layers(3, shift=5)), stored)
        self.assertEqual(self.record(layers(30)).count(b"\n"), stored.count(b"\n"))

    def test_a_released_baseline_still_names_the_cause(self):
        """Format 1, of layers(3). Never write the file again."""
        self.baseline = FIXTURES.parent / "released" / "baseline.json"
        self.check(layers(3))
        self.assertEqual(
            self.causes(layers(3, late_use=True), "--target", "custom"),
            [("lives_longer", "matmul_0", 1, KIB)],
        )

    def test_edited_files_are_read(self):
        text = self.record(chain()).decode()
        other = json.loads(text) | {"comment": "ours", "producer": "memplan 0.0.1"}
        for data in (
            text.replace("\n", "\r\n").encode("utf-8-sig"),
            text.encode("utf-16"),
            json.dumps(other, sort_keys=True).encode(),
        ):
            (self.tmp / self.baseline).write_bytes(data)
            self.assertEqual(self.causes(with_skip())[0][1], "kept")
        self.check(chain(), says=["from memplan 0.0.1"])

    def test_damaged_files_are_explained_and_left_alone(self):
        text = self.record(chain()).decode()
        for damaged, words in (
            (text.replace('  "ranks', '<<<<<<< HEAD\n  "ranks'), "merge conflict"),
            ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
            (text.replace('baseline": 1', 'baseline": 3'), "upgrade memplan"),
            (text.replace(": 2048", ': "2KiB"'), "ranks[0].arena_bytes must be"),
            (text.replace("state_bytes", "state"), "state_bytes is missing"),
            (text.replace('"auto"', '"best"'), "options.algorithm must be"),
            (text[:200], "not valid JSON"),
            ("{}", "not a baseline"),
            ('{"a\\"]": ' + "[" * 200_000, "nests deeper than 64"),
        ):
            path = self.write(self.baseline, damaged)
            self.check(chain(), "--update", status=2, says=[self.baseline, words])
            self.assertEqual(path.read_text(), damaged)
