"""Runs memplan or a peer in a process of its own, and checks what it wrote."""

import json
import statistics
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from pathlib import Path

import python_peers
import stopwatch
from lists import Buffer, checked_height, live_peak, read_offsets, write_csv

MEMPLAN = "memplan"
MINIMALLOC = "minimalloc"
PEERS = (*python_peers.PACKAGES, MINIMALLOC)
# MiniMalloc only answers whether a capacity is enough. On other lists than the
# hard ones it is asked about the live peak, for this long.
MINIMALLOC_PEAK_SECONDS = 5.0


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


@dataclass
class Row:
    name: str
    buffers: int
    live_peak_bytes: int
    results: dict[str, Result] = field(default_factory=dict)
    # memplan with the best peer's size as its budget, if that is above the peak.
    catch_up: Result | None = None

    def excess(self, arena_bytes: int) -> float:
        return arena_bytes / self.live_peak_bytes - 1

    def best_peer(self) -> tuple[int, float, str] | None:
        """Bytes, seconds and name of the smallest answer, the fastest on a tie."""
        answers = [
            (result.arena_bytes, result.seconds, solver)
            for solver, result in self.results.items()
            if solver != MEMPLAN and result.arena_bytes is not None
        ]
        return min(answers, default=None)


@dataclass(frozen=True)
class Solvers:
    memplan_path: Path
    minimalloc_path: Path | None
    peers: Sequence[str]
    timeout_seconds: float
    fit_timeout_seconds: float
    supermalloc_seconds: float

    def measure(
        self,
        name: str,
        buffers: Sequence[Buffer],
        peers: Sequence[str] = PEERS,
        capacity: int | None = None,
    ) -> Row:
        """With memplan, and those of `peers` that take part in the benchmark."""
        print(f"measuring {name}", file=sys.stderr, flush=True)
        row = Row(name, len(buffers), live_peak(buffers))
        row.results[MEMPLAN] = self.solve(MEMPLAN, buffers, capacity)
        for peer in filter(peers.__contains__, self.peers):
            if peer != MINIMALLOC:
                row.results[peer] = self.solve(peer, buffers)
            elif capacity is not None:
                row.results[peer] = self.solve(peer, buffers, capacity)
            else:
                limit = min(MINIMALLOC_PEAK_SECONDS, self.fit_timeout_seconds)
                hasty = replace(self, fit_timeout_seconds=limit)
                row.results[peer] = hasty.solve(peer, buffers, row.live_peak_bytes)
        return row

    def solve(
        self, solver: str, buffers: Sequence[Buffer], capacity: int | None = None
    ) -> Result:
        results: list[Result] = []
        with tempfile.TemporaryDirectory() as folder:
            given = Path(folder, "list.csv")
            write_csv(given, Buffer._fields, buffers)
            while stopwatch.wants_another_run([result.seconds for result in results]):
                results.append(result := self.run(solver, buffers, given, capacity))
                # A Python peer repeats its call itself.
                if result.arena_bytes is None or solver in python_peers.PACKAGES:
                    return result
        return replace(result, seconds=statistics.median(r.seconds for r in results))

    def run(
        self, solver: str, buffers: Sequence[Buffer], given: Path, capacity: int | None
    ) -> Result:
        placed = given.with_suffix(".placed.csv")
        placed.unlink(missing_ok=True)
        command: list[object]
        if solver == MEMPLAN:
            command = [self.memplan_path, "plan", given, "--buffers", placed, "--json"]
            command += ["--arena-budget", capacity] if capacity else []
        elif solver == MINIMALLOC:
            command = [self.minimalloc_path, f"--capacity={capacity}"]
            command += [f"--input={given}", f"--output={placed}"]
        else:
            command = [sys.executable, python_peers.__file__, solver, given, placed]
            command.append(self.supermalloc_seconds)
        timeout_seconds = self.fit_timeout_seconds if capacity else self.timeout_seconds
        done = stopwatch.run(list(map(str, command)), timeout_seconds)
        result = Result(Outcome.TIMEOUT, done.seconds, done.peak_rss_bytes)
        if done.status is None:
            return result
        if done.status != 0:
            said_no = (
                done.status == 1 if solver == MEMPLAN else "NOT_FOUND" in done.stderr
            )
            outcome = Outcome.NO_FIT if capacity and said_no else Outcome.FAILED
            said = done.stderr.strip().rpartition("\n")[2][:200]
            detail = f"exited with {done.status}: {said}"
            return replace(result, outcome=outcome, detail=detail)
        limits = [capacity] if capacity else []
        if solver == MEMPLAN:
            limits.append(json.loads(done.stdout)["arena_bytes"])
        elif solver != MINIMALLOC:
            result = replace(result, seconds=float(done.stdout.split()[-1]))
        try:
            height = checked_height(buffers, read_offsets(placed, buffers))
            if height > min(limits, default=height):
                raise ValueError(f"needs {height:,} bytes, not {min(limits):,}")
        except ValueError as error:
            return replace(result, outcome=Outcome.INVALID, detail=str(error))
        return replace(result, outcome=Outcome.PLACED, arena_bytes=height)
