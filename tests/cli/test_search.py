"""The search's limits, its progress line and Ctrl-C."""

import json
import os
import pty
import random
import signal
import subprocess

from harness import MEMPLAN, CommandTest

ERASE = b"\r\x1b[K"
# Greedy by size puts a and d at 0, so that c must go above b.
TRAP = "id,lower,upper,size\na,0,1,5\nb,0,2,4\nc,1,3,3\nd,2,3,6\n"


def endless():
    """A list whose optimum lies above the bound and is out of any proof's reach."""
    draw = random.Random(1)
    rows = (
        f"{i},{i // 4},{i // 4 + draw.randrange(1, 60)},{draw.randrange(1, 9999)},"
        f"{draw.choice((64, 81, 125))}\n"
        for i in range(1000)
    )
    return "id,lower,upper,size,alignment\n" + "".join(rows)


class LimitTest(CommandTest):
    def test_a_budget_is_met_where_greedy_misses_it(self):
        self.write("list.csv", TRAP)
        flags = ("plan", "list.csv", "--arena-budget", 9)
        greedy = self.report(*flags, "--algorithm", "greedy", status=1)
        self.assertEqual((greedy["proved"], greedy["search_ended"]), (False, None))
        report = self.report(*flags)
        self.assertEqual(
            (report["arena_bytes"], report["search_ended"]), (9, "answered")
        )
        self.call("plan", "list.csv", "--capacity", 19, "--reserve", 10)

    def test_a_proof_above_the_bound_is_kept_in_the_plan(self):
        self.write("list.csv", "id,lower,upper,size,alignment\na,0,1,1,8\nb,0,1,1,8\n")
        self.call("plan", "list.csv", "-o", self.plan)
        report = self.report("inspect", self.plan)
        self.assertEqual(
            [report[key] for key in ("lower_bound_bytes", "floor_bytes", "optimal")],
            [2, 9, True],
        )
        report = self.report("plan", "list.csv", "--arena-budget", 5, status=1)
        self.assertEqual((report["shortfall_bytes"], report["proved"]), (4, True))

    def test_a_time_limit_is_named_and_still_gives_a_plan(self):
        self.write("list.csv", endless())
        flags = ("plan", "list.csv", "--time-limit", 0)
        text = self.call(*flags, "-o", self.plan, says=["time limit of 0 s"])
        self.assertTrue(self.call("inspect", self.plan).endswith(text))
        report = self.report("verify", self.plan)
        self.assertEqual(
            (report["search_ended"], report["work_limit"]), ("time_limit", None)
        )
        budget = report["arena_bytes"] - 1
        missed = self.report(*flags, "--arena-budget", budget, status=1)
        self.assertIn("time limit", missed["error"])
        self.assertEqual((missed["shortfall_bytes"], missed["proved"]), (1, False))

    def test_the_work_limit_is_named_and_threads_change_no_byte(self):
        self.write("list.csv", endless())
        self.call("plan", "list.csv", "--threads", 2, "-o", "two", says=["work limit"])
        report = self.report("plan", "list.csv", "--threads", 3, "-o", "three")
        self.assertEqual(report["search_ended"], "work_limit")
        self.assertEqual(
            (self.tmp / "two").read_bytes(), (self.tmp / "three").read_bytes()
        )

    def test_limits_that_make_no_sense(self):
        self.write("list.csv", TRAP)
        for flag, values in (
            ("--time-limit", ("-1", "nan", "inf", "5s", " ")),
            ("--threads", ("0", "-1", "two", "100000")),
        ):
            for value in values:
                self.call("plan", "list.csv", f"{flag}={value}", status=2, says=[flag])


class TerminalTest(CommandTest):
    def start(self, *args, **streams):
        process = subprocess.Popen(
            [MEMPLAN, *map(str, args)],
            cwd=self.tmp,
            env={**os.environ, "TERM": "xterm"},
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            stdout=subprocess.PIPE,
            **streams,
        )
        self.enterContext(process)
        self.addCleanup(process.kill)
        return process

    def test_ctrl_c_writes_the_best_plan_and_clears_the_progress(self):
        self.write("list.csv", endless())
        screen, terminal = pty.openpty()
        for descriptor in (screen, terminal):
            self.addCleanup(os.close, descriptor)
        flags = ("--time-limit", 600, "-o", self.plan, "--json")
        process = self.start("plan", "list.csv", *flags, stderr=terminal)
        shown = b""
        while b"Searching" not in shown:
            shown += os.read(screen, 4096)

        process.send_signal(signal.SIGINT)

        report = json.loads(process.communicate()[0])
        self.assertEqual(
            (process.returncode, report["search_ended"]), (0, "interrupted")
        )
        os.write(terminal, b"$")
        while not shown.endswith(b"$"):
            shown += os.read(screen, 4096)
        self.assertTrue(shown.endswith(ERASE + b"$"))
        self.assertNotIn(b"\n", shown)
        self.call("inspect", self.plan, says=["was interrupted"])

    def test_a_pipe_gets_no_progress(self):
        self.write("list.csv", endless())
        process = self.start(
            "plan", "list.csv", "--time-limit", 0.7, stderr=subprocess.PIPE
        )
        self.assertEqual(process.communicate()[1], b"")

    def test_ctrl_c_while_writing_leaves_no_file(self):
        rows = "".join(f"{i},{i},{i + 1},8\n" for i in range(20_000))
        self.write("list.csv", "id,lower,upper,size\n" + rows)
        os.mkfifo(self.tmp / "pipe")
        before = sorted(self.tmp.iterdir())
        process = self.start("plan", "list.csv", "-o", self.plan, "--buffers", "pipe")
        # The plan is staged by now, and the list is more than a pipe holds.
        with (self.tmp / "pipe").open():
            process.send_signal(signal.SIGINT)
            self.assertEqual(process.wait(), -signal.SIGINT)
        self.assertEqual(sorted(self.tmp.iterdir()), before)
