"""What the cases of compare.py share: timing, device memory and calling memplan."""

import gc
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch  # type: ignore[import-not-found]

HERE = Path(__file__).resolve().parent
MEMPLAN = os.environ.get("MEMPLAN", HERE.parents[1] / "build" / "bin" / "memplan")
WARM_UP_RUNS = 3
TIMED_RUNS = 20
USED_MIB = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]


@dataclass(frozen=True)
class Cost:
    seconds: float
    # Of the whole process, with its context and libraries.
    device_mib: int


@dataclass(frozen=True)
class Outcome:
    name: str
    # Whether the results are right. A missed goal is reported, and fails nothing.
    passed: bool
    lines: list[str]


class Bench:
    """Runs both sides on the first GPU, which nothing else may be using."""

    def __init__(self, folder: Path, device: str, toy: bool) -> None:
        self.folder, self.device, self.toy = folder, device, toy
        # What the next plans are made for.
        self.target = device
        self.idle_mib = self.used_mib()

    def used_mib(self) -> int:
        if self.device == "cpu":
            return 0
        return int(subprocess.check_output([*USED_MIB, "--id=0"]))

    def release(self) -> None:
        """Has PyTorch give back the memory that it no longer uses."""
        gc.collect()
        torch.cuda.empty_cache()

    def eager(self, work: Callable[[], object], runs: int = TIMED_RUNS) -> Cost:
        """The median call. PyTorch's allocator still holds its peak afterwards."""
        self.release()
        seconds = []
        for _ in range(WARM_UP_RUNS + runs):
            start = time.perf_counter()
            work()
            if self.device == "cuda":
                torch.cuda.synchronize()
            seconds.append(time.perf_counter() - start)
        median = statistics.median(seconds[WARM_UP_RUNS:])
        return Cost(median, self.used_mib() - self.idle_mib)

    def call(self, *arguments: object) -> Any:
        """The command's JSON. A note means that something ran on a slow path.

        A plan for another device is expected to.
        """
        command = [str(word) for word in (MEMPLAN, *arguments, "--json")]
        done = subprocess.run(
            command, capture_output=True, text=True, cwd=self.folder, check=False
        )
        print(done.stderr, end="", file=sys.stderr)
        if done.returncode != 0:
            said = (done.stderr.strip() or done.stdout.strip()).rpartition("\n")[2]
            sys.exit(f"{arguments[0]} exited with {done.returncode}: {said}")
        report = json.loads(done.stdout)
        if arguments[0] != "plan":
            for note in report["notes"]:
                if self.target == self.device or "tuned for a CPU" not in note:
                    sys.exit(f"{arguments[0]}: {note}")
        return report

    def plan(self, *arguments: object) -> Any:
        files = ["-o", "plan", "--weights-out", "weights"]
        return self.call("plan", *arguments, "--target", self.target, *files)

    def run(self, command: str, *arguments: object) -> tuple[Any, int]:
        """Runs the last plan. Gives the report, and the most MiB that it took."""
        words = [command, "plan", "--weights", "weights", "--device", self.device]
        if self.device == "cpu":
            return self.call(*words, *arguments), 0
        before = self.used_mib()
        sampler = [*USED_MIB, "--id=0", "--loop-ms=50"]
        with subprocess.Popen(sampler, stdout=subprocess.PIPE) as meter:
            try:
                report = self.call(*words, *arguments)
            finally:
                meter.terminate()
            samples = map(int, meter.communicate()[0].split())
        return report, max([before, *samples]) - before


def describe(ours: Cost, eager: Cost, goal: float) -> list[str]:
    def verdict(met: bool) -> str:
        return "met" if met else "missed"

    ratio = ours.seconds / eager.seconds
    return [
        f"{1e3 * ours.seconds:.2f} ms; eager {1e3 * eager.seconds:.2f} ms; "
        f"ratio {ratio:.2f} (goal of {goal} {verdict(ratio <= goal)})",
        f"device peak {ours.device_mib:,} MiB; eager {eager.device_mib:,} MiB "
        f"(goal {verdict(ours.device_mib < eager.device_mib)})",
    ]


def judge(ours: Any, eager: Any, reference: Any, tolerance: float) -> tuple[bool, str]:
    """An error is the largest difference over the reference's largest magnitude.

    Ours may be the tolerance, or 1.5 times eager's own.
    """

    def error(output: Any) -> float:
        difference = torch.as_tensor(output).to(reference) - reference
        return float(difference.abs().max() / reference.abs().max())

    limit = max(tolerance, 1.5 * error(eager))
    text = f"error {error(ours):.1e}; eager {error(eager):.1e}; limit {limit:.1e}"
    return error(ours) <= limit, text
