"""What `inspect` says about a peak."""

import contextlib
import os
import pty
import re
import subprocess
import sys
import unicodedata

from harness import FIXTURES, MEMPLAN, ROOT
from onnx_writer import OnnxTest, graph, info, ints, node

KIB = 1024
X = [info("x", [16, 16])]
TWICE = [ints("twice", 2, 1)]


def columns(line):
    return sum(
        0
        if unicodedata.combining(each)
        else 1 + (unicodedata.east_asian_width(each) in "WF")
        for each in line
    )


def late_use(name="early"):
    """`name` waits while three steps go through two buffers of twice its size."""
    return graph(
        X,
        [
            node("MatMul", "x x", name),
            node("Tile", "x twice", "tall"),
            node("MatMul", "tall x", "wide"),
            node("ReduceSum", "wide", "sum"),
            node("Mul", f"{name} sum", "y"),
        ],
        "y",
        TWICE,
    )


class InspectTest(OnnxTest):
    def buffers(self, *args):
        peak = self.report("inspect", *args)["peak"]
        return {buffer["name"]: buffer for buffer in peak["buffers"]}

    def spans(self, *rows):
        lines = [f"b{i},{a},{b},{size}" for i, (a, b, size) in enumerate(rows)]
        return self.write("list.csv", "\n".join(["id,lower,upper,size", *lines]))

    def test_layers_fold_and_the_parts_add_up(self):
        script = ROOT / "examples" / "make_llama.py"
        subprocess.run(
            [sys.executable, script, "--size", "8b", "--layers", "3", "-o", "m.pt2"],
            check=True,
            capture_output=True,
            cwd=self.tmp,
        )
        self.call("plan", "m.pt2", "--as-given", "-o", self.plan)
        report = self.report("inspect", self.plan)
        peak = report["peak"]
        kinds = ("weights", "state", "activations", "communication", "unused")
        self.assertEqual(
            sum(peak["by_kind"][kind] for kind in kinds), report["total_bytes"]
        )
        tops = [module for module in peak["by_module"] if module["depth"] == 0]
        self.assertEqual(sum(top["live_bytes"] for top in tops), peak["live_bytes"])
        self.assertEqual(
            sum(line["bytes"] for line in peak["by_line"]), peak["live_bytes"]
        )
        (mlp,) = (m for m in peak["by_module"] if m["module"].endswith("layers.*.mlp"))
        self.assertEqual(mlp["instances"], 3)
        self.assertEqual(mlp["weight_bytes"] % (3 * 3 * 4096 * 14336), 0)
        self.assertGreater(mlp["weight_bytes"], 0)
        in_attention = [
            each
            for each in report["peaks"]
            if "self_attn" in (each["at"]["module"] or "")
        ]
        self.assertEqual(in_attention[0]["count"], 3)
        self.assertNotEqual(*(each["at"]["source"] for each in report["peaks"][:2]))
        text = self.call("inspect", self.plan, says=["layers.* (3)", "--as-given"])
        self.assertIn(peak["by_line"][0]["code"][:20], text)
        self.assertLessEqual(len(text.splitlines()), 100)

    def test_a_late_use_is_named_with_the_wait_for_it(self):
        path = self.save(late_use())
        early = self.buffers(path, "--as-given")["early"]
        self.assertEqual(
            (early["shape"], early["idle_steps"], early["next_use"]["operator"]),
            ("float32[16, 16]", 3, "Mul"),
        )
        self.call(
            "inspect",
            path,
            "--as-given",
            says=["early (1.00 KiB) waits 3 steps for Mul", "idle for 3 steps"],
        )

    def test_a_buffer_lists_its_values_and_views(self):
        nodes = [
            node("MatMul", "x x", "a"),
            node("Relu", "a", "b"),
            node("Transpose", "b", "t"),
            node("MatMul", "t b", "y"),
        ]
        a = self.buffers(self.save(graph(X, nodes, "y")), "--target", "custom")["a"]
        self.assertEqual([value["at_peak"] for value in a["values"]], [True, False])
        self.assertEqual([view["how"] for view in a["views"]], ["permuted"])

    def test_an_output_in_an_input_s_buffer_is_not_a_kept_input(self):
        path = self.save(graph(X, [node("Relu", "x", "y")], "y"))
        self.assertEqual(self.buffers(path)["x"]["role"], "input_then_output")
        text = self.call("inspect", path, says=["an output then reuses its bytes"])
        self.assertNotIn("kept", text)
        kept = self.buffers(path, "--input-policy", "preserve")
        self.assertEqual(
            (kept["x"]["role"], kept["y"]["role"]), ("kept_input", "output")
        )

    def test_what_a_collective_makes_is_communication(self):
        nodes = [node("_c10d_functional.all_gather", "x", "y")]
        path = self.save(graph(X, nodes, "y", infos=[info("y", [32, 16])]))
        kinds = self.report("inspect", path)["peak"]["by_kind"]
        self.assertEqual(
            (kinds["communication"], kinds["activations"], kinds["inputs"]),
            (2 * KIB, KIB, KIB),
        )

    def test_repeats_and_flanks_are_not_the_next_peak(self):
        # 900 at step 0 is the flank of 1000, which recurs. 600 stands alone.
        path = self.spans((0, 2, 900), (1, 2, 100), (3, 4, 1000), (5, 6, 600))
        peaks = self.report("inspect", path)["peaks"]
        self.assertEqual(
            [(each["time"], each["live_bytes"], each["count"]) for each in peaks],
            [(1, 1000, 2), (5, 600, 1)],
        )
        self.call("inspect", path, says=["occurs twice", "at most 400 B"])

    def test_a_miss_comes_first(self):
        path = self.spans((0, 1, 3 * KIB))
        text = self.call("inspect", path, "--capacity", "2KiB", status=1)
        self.assertRegex(text, r"\ADoes not fit: .* 1.00 KiB over the capacity")

    def test_any_rank_can_be_chosen(self):
        ranks = [FIXTURES / name / "model.pt2" for name in ("no_nodes", "kv_cache")]
        self.assertEqual(self.report("inspect", *ranks)["peak"]["rank"], 1)
        report = self.report("inspect", *ranks, "--rank", 0)
        self.assertEqual(
            (report["peak"]["rank"], report["peak"]["by_kind"]["state"]), (0, 0)
        )
        self.call("inspect", *ranks, "--rank", 0, says=["Rank 0 needs", "By rank"])
        for wrong in ("2", "one"):
            self.call("inspect", *ranks, "--rank", wrong, status=2, says=["0 to 1"])

    def test_an_empty_list_has_no_peak(self):
        self.call("inspect", self.spans(), says=["Nothing is ever live"])

    def test_no_name_widens_or_steers_the_terminal(self):
        for name in ("n" * 500, "幅" * 90, "🙂" * 90, "a\x9b31m\u202e" * 40):
            path = self.save(late_use(name))
            text = self.call("inspect", path, "--as-given", "--pool", "p" * 32)
            self.assertIn(name[0] * 2 if name[0] != "a" else "a?31m?", text)
            self.assertLessEqual(max(map(columns, text.split("\n"))), 80)
            self.assertNotRegex(text, "[\x1b\x9b\u202e]")

    def on_terminal(self, path, **variables):
        screen, terminal = pty.openpty()
        self.addCleanup(os.close, screen)
        env = {**os.environ, "TERM": "xterm", "NO_COLOR": "", **variables}
        shown = b""
        with subprocess.Popen([MEMPLAN, "inspect", path], stdout=terminal, env=env):
            os.close(terminal)
            # Linux reports the terminal's end as an error.
            with contextlib.suppress(OSError):
                while part := os.read(screen, 4096):
                    shown += part
        return shown.decode().replace("\r", "")

    def test_colour_is_only_for_a_terminal_that_wants_it(self):
        path = self.save(late_use())
        plain = self.call("inspect", path)
        coloured = self.on_terminal(path)
        self.assertNotEqual(coloured, plain)
        self.assertEqual(re.sub("\x1b\\[[0-9;]*m", "", coloured), plain)
        self.assertEqual(self.on_terminal(path, NO_COLOR="1"), plain)
        self.assertEqual(self.on_terminal(path, TERM="dumb"), plain)
