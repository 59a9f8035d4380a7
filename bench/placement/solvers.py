"""Runs memplan or a peer in a process of its own, and checks what it wrote."""

import json
import statistics
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from pathlib import Path

import python_peers
import stopwatch
from checker import PlacementError, checked_height, read_offsets
from lists import Buffer

MEMPLAN = "memplan"
MINIMALLOC = "minimalloc"
PEERS = (*python_peers.PACKAGES, MINIMALLOC)


class Outcome(str, Enum):
    PLACED = "placed"
    NO_FIT = "no fit"
    TIMEOUT = "timeout"
    FAILED = "FAILED"
    INVALID = "INVALID"


@dataclass(frozen=True)
class Result:
    outcome: Outcome
    seconds: float
    peak_rss_bytes: int
    arena_bytes: int | None = None  # Only of a placement that passed the checker.
    detail: str = ""

    @property
    def is_fault(self) -> bool:
        return self.outcome in (Outcome.FAILED, Outcome.INVALID)


@dataclass(frozen=True)
class Problem:
    buffers: Sequence[Buffer]
    path: Path  # Holds the buffers, in a scratch folder.

    @property
    def placed_path(self) -> Path:
        return self.path.with_suffix(".placed.csv")


def unplaced(done: stopwatch.Finished, said_no: bool = False) -> Result:
    if done.status is None:
        return Result(Outcome.TIMEOUT, done.seconds, done.peak_rss_bytes)
    said = done.stderr.strip().rpartition("\n")[2][:200]
    return Result(
        Outcome.NO_FIT if said_no else Outcome.FAILED,
        done.seconds,
        done.peak_rss_bytes,
        detail=f"exited with {done.status}: {said}",
    )


def checked(problem: Problem, done: stopwatch.Finished, limit: int | None) -> Result:
    """Judges the offsets that a solver wrote, claiming to stay within `limit`."""
    try:
        offsets = read_offsets(problem.placed_path, problem.buffers)
        height = checked_height(problem.buffers, offsets)
        if limit is not None and height > limit:
            raise PlacementError(f"needs {height:,} bytes, not {limit:,}")
    except PlacementError as error:
        return Result(
            Outcome.INVALID, done.seconds, done.peak_rss_bytes, detail=str(error)
        )
    finally:
        problem.placed_path.unlink(missing_ok=True)
    return Result(Outcome.PLACED, done.seconds, done.peak_rss_bytes, height)


def repeated(once: Callable[[], Result]) -> Result:
    results: list[Result] = []
    while stopwatch.wants_another_run([result.seconds for result in results]):
        results.append(once())
        if results[-1].outcome is not Outcome.PLACED:
            return results[-1]
    seconds = statistics.median(result.seconds for result in results)
    return replace(results[-1], seconds=seconds)


@dataclass(frozen=True)
class Solvers:
    memplan_path: Path
    minimalloc_path: Path | None
    peers: Sequence[str]
    timeout_seconds: float
    fit_timeout_seconds: float
    supermalloc_seconds: float

    def memplan(self, problem: Problem, budget: int | None = None) -> Result:
        command: list[str | Path] = [self.memplan_path, "plan", problem.path]
        command += ["--buffers", problem.placed_path, "--json"]
        timeout_seconds = self.timeout_seconds
        if budget is not None:
            command += ["--arena-budget", str(budget)]
            timeout_seconds = self.fit_timeout_seconds

        def once() -> Result:
            done = stopwatch.run(command, timeout_seconds)
            if done.status != 0:
                return unplaced(done, said_no=done.status == 1 and budget is not None)
            claimed = json.loads(done.stdout)["arena_bytes"]
            limit = claimed if budget is None else min(claimed, budget)
            return checked(problem, done, limit)

        return repeated(once)

    def minimalloc(
        self, problem: Problem, capacity: int, timeout_seconds: float
    ) -> Result:
        assert self.minimalloc_path is not None
        command = [str(self.minimalloc_path), f"--capacity={capacity}"]
        command += [f"--input={problem.path}", f"--output={problem.placed_path}"]

        def once() -> Result:
            done = stopwatch.run(command, timeout_seconds)
            if done.status != 0:
                return unplaced(done, said_no="NOT_FOUND" in done.stderr)
            return checked(problem, done, capacity)

        return repeated(once)

    def python_peer(self, peer: str, problem: Problem) -> Result:
        command: list[str | Path] = [sys.executable, python_peers.__file__, peer]
        command += [problem.path, problem.placed_path, str(self.supermalloc_seconds)]
        done = stopwatch.run(command, self.timeout_seconds)
        if done.status != 0:
            return unplaced(done)
        call_seconds = float(done.stdout.split()[-1])
        return checked(problem, done._replace(seconds=call_seconds), None)
