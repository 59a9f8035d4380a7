"""What the benchmark measures: which solvers run on which lists."""

import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from lists import Buffer, generated, live_peak, mirrored, shuffled, write_list
from solvers import MEMPLAN, MINIMALLOC, Problem, Result, Solvers

HARD_PREFIX = "hard_"
HARD_CAPACITY_BYTES = 1_048_576
AS_GIVEN = "as given"
VARIANTS = (AS_GIVEN, "mirrored", "shuffled")
# MiniMalloc only answers whether a capacity is enough. On other lists than the
# hard ones it is asked about the live peak, for this long.
MINIMALLOC_PEAK_SECONDS = 5.0

Lists = Mapping[str, Sequence[Buffer]]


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


@dataclass
class Measurements:
    default: list[Row] = field(default_factory=list)
    hard: dict[str, list[Row]] = field(default_factory=dict)
    scale: list[Row] = field(default_factory=list)

    def faults(self) -> Iterator[str]:
        for rows in (self.default, *self.hard.values(), self.scale):
            for row in rows:
                for solver, result in [*row.results.items(), (MEMPLAN, row.catch_up)]:
                    if result is not None and result.is_fault:
                        yield f"{solver} on {row.name}: {result.detail}"


def total_seconds(rows: Sequence[Row], solver: str) -> float | None:
    """None unless it ran on every list. A timeout counts as its limit."""
    results = [row.results[solver] for row in rows if solver in row.results]
    if not rows or len(results) < len(rows) or any(r.is_fault for r in results):
        return None
    return sum(result.seconds for result in results)


@contextmanager
def posed(name: str, buffers: Sequence[Buffer]) -> Iterator[tuple[Row, Problem]]:
    print(f"measuring {name}", file=sys.stderr, flush=True)
    with tempfile.TemporaryDirectory() as folder:
        problem = Problem(buffers, Path(folder) / "list.csv")
        write_list(problem.path, buffers)
        yield Row(name, len(buffers), live_peak(buffers)), problem


def measure_default(solvers: Solvers, lists: Lists) -> list[Row]:
    rows = []
    for name, buffers in lists.items():
        if name.startswith(HARD_PREFIX):
            continue
        with posed(name, buffers) as (row, problem):
            row.results[MEMPLAN] = solvers.memplan(problem)
            for peer in solvers.peers:
                if peer == MINIMALLOC:
                    limit = min(MINIMALLOC_PEAK_SECONDS, solvers.fit_timeout_seconds)
                    result = solvers.minimalloc(problem, row.live_peak_bytes, limit)
                else:
                    result = solvers.python_peer(peer, problem)
                row.results[peer] = result
            best = row.best_peer()
            if best is not None and best[0] > row.live_peak_bytes:
                row.catch_up = solvers.memplan(problem, budget=best[0])
        rows.append(row)
    return rows


def measure_hard_list(
    solvers: Solvers, name: str, buffers: Sequence[Buffer], all_peers: bool
) -> Row:
    with posed(name, buffers) as (row, problem):
        row.results[MEMPLAN] = solvers.memplan(problem, HARD_CAPACITY_BYTES)
        for peer in solvers.peers:
            if peer == MINIMALLOC:
                row.results[peer] = solvers.minimalloc(
                    problem, HARD_CAPACITY_BYTES, solvers.fit_timeout_seconds
                )
            elif all_peers:
                row.results[peer] = solvers.python_peer(peer, problem)
    return row


def measure_hard(solvers: Solvers, lists: Lists, seed: int) -> dict[str, list[Row]]:
    """The rows of each variant. Peers that take no capacity run only as given."""
    rows: dict[str, list[Row]] = {}
    for name, given in lists.items():
        if not name.startswith(HARD_PREFIX):
            continue
        forms = (given, mirrored(given), shuffled(given, seed))
        for variant, buffers in zip(VARIANTS, forms, strict=True):
            is_given = variant == AS_GIVEN
            label = name if is_given else f"{name} {variant}"
            row = measure_hard_list(solvers, label, buffers, all_peers=is_given)
            rows.setdefault(variant, []).append(row)
    return rows


def measure_scale(solvers: Solvers, counts: Sequence[int], seed: int) -> list[Row]:
    rows = []
    for count in sorted(set(counts)):
        with posed(f"generated_{count}", generated(count, seed)) as (row, problem):
            row.results[MEMPLAN] = solvers.memplan(problem)
            if "omni" in solvers.peers:
                row.results["omni"] = solvers.python_peer("omni", problem)
        rows.append(row)
    return rows
