"""The benchmark's sections: which solvers run on which lists, and their Markdown."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from lists import Buffer, generated, mirrored, shuffled
from python_peers import SUPERMALLOC_THREADS
from solvers import (
    MEMPLAN,
    MINIMALLOC,
    MINIMALLOC_PEAK_SECONDS,
    Outcome,
    Result,
    Row,
    Solvers,
)
from stopwatch import MAX_RUNS, REPEAT_BELOW_SECONDS

HARD_PREFIX = "hard_"
HARD_CAPACITY_BYTES = 1_048_576
AS_GIVEN = "as given"
VARIANTS = (AS_GIVEN, "mirrored", "shuffled")

Lists = Mapping[str, Sequence[Buffer]]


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


def seconds(value: float) -> str:
    return f"{value:.4f} s" if value < 0.1 else f"{value:.2f} s"


def mib(size_bytes: int) -> str:
    return f"{size_bytes / 2**20:,.0f} MiB"


def excess(row: Row, arena_bytes: int) -> str:
    """Percent above the live peak. Only the peak itself reads as zero."""
    share = row.excess(arena_bytes)
    if share == 0:
        return "0%"
    return f"+{share:.2%}" if share >= 1e-4 else "<0.01%"


def timed(result: Result) -> str:
    if result.outcome is Outcome.PLACED:
        return seconds(result.seconds)
    return f"{result.outcome.value} after {seconds(result.seconds)}"


def sized(row: Row, result: Result) -> str:
    if result.arena_bytes is None:
        return result.outcome.value
    return f"{result.arena_bytes:,} ({excess(row, result.arena_bytes)})"


def table(header: Sequence[str], body: Sequence[Sequence[str]]) -> str:
    lines = ["| " + " | ".join(cells) + " |" for cells in [header, *body]]
    lines.insert(1, "|---|" + "--:|" * (len(header) - 1))
    return "\n".join(lines)


def size_table(rows: Sequence[Row]) -> str:
    return table(
        ["List", "Buffers", "Live peak", *rows[0].results],
        [
            [row.name, f"{row.buffers:,}", f"{row.live_peak_bytes:,}"]
            + [sized(row, result) for result in row.results.values()]
            for row in rows
        ],
    )


def total(rows: Sequence[Row], solver: str) -> str:
    value = total_seconds(rows, solver)
    if value is None:
        return "none"
    outcomes = [row.results[solver].outcome for row in rows]
    missed = (Outcome.TIMEOUT, Outcome.NO_FIT)
    counts = [f"{outcomes.count(o)} {o.value}" for o in missed if o in outcomes]
    return ", ".join([seconds(value), *counts])


def time_table(rows: Sequence[Row]) -> str:
    solvers = list(rows[0].results)
    body = [[row.name, *map(timed, row.results.values())] for row in rows]
    body.append(["Total", *(total(rows, solver) for solver in solvers)])
    return table(["List", *solvers], body)


def preamble(versions: Mapping[str, str], solvers: Solvers, seed: int) -> Iterator[str]:
    yield "# Placement, side by side"
    named = ", ".join(f"{name} {version}" for name, version in versions.items())
    yield f"{named}. Seed {seed}."
    yield (
        "Sizes are bytes, with the percentage above the live peak; each is of a\n"
        "placement that the benchmark checked. Times are wall seconds: for memplan\n"
        "the whole command, from file to verified placement; for MiniMalloc the\n"
        "whole command; for a Python peer its allocation call alone. A run under\n"
        f"{REPEAT_BELOW_SECONDS:g} s is made {MAX_RUNS} times and the median given. "
        "A timeout counts as its limit."
    )
    if "supermalloc" in solvers.peers:
        yield (
            f"supermalloc has {SUPERMALLOC_THREADS} threads and "
            f"{solvers.supermalloc_seconds:g} s."
        )


def default_section(solvers: Solvers, lists: Lists, rows: list[Row]) -> Iterator[str]:
    """Like the other sections, this fills `rows` and then describes them."""
    for name, buffers in lists.items():
        if not name.startswith(HARD_PREFIX):
            rows.append(row := solvers.measure(name, buffers))
            if (best := row.best_peer()) and best[0] > row.live_peak_bytes:
                row.catch_up = solvers.solve(MEMPLAN, buffers, best[0])
    if not rows:
        return
    yield "## Default effort"
    if MINIMALLOC in rows[0].results:
        yield (
            "MiniMalloc has the live peak as its capacity, and at most "
            f"{MINIMALLOC_PEAK_SECONDS:g} s."
        )
    yield size_table(rows)
    yield time_table(rows)
    body = []
    for row in rows:
        if row.catch_up is not None and (best := row.best_peer()) is not None:
            peer = best[2]
            theirs = row.results[peer]
            body.append(
                [row.name, peer, sized(row, theirs), timed(theirs), timed(row.catch_up)]
            )
    if body:
        yield "### Time to the best peer's size"
        yield "memplan has that size as its `--arena-budget`."
        yield table(["List", "Best peer", "Its size", "Its time", MEMPLAN], body)


def hard_section(
    solvers: Solvers, lists: Lists, seed: int, variants: dict[str, list[Row]]
) -> Iterator[str]:
    """Peers that take no capacity run only as given."""
    for name, given in lists.items():
        if not name.startswith(HARD_PREFIX):
            continue
        forms = (given, mirrored(given), shuffled(given, seed))
        for variant, buffers in zip(VARIANTS, forms, strict=True):
            label = name if variant == AS_GIVEN else f"{name} {variant}"
            peers = solvers.peers if variant == AS_GIVEN else [MINIMALLOC]
            row = solvers.measure(label, buffers, peers, HARD_CAPACITY_BYTES)
            variants.setdefault(variant, []).append(row)
    if not variants:
        return
    yield "## Hard lists"
    yield (
        f"memplan and MiniMalloc have a capacity of {HARD_CAPACITY_BYTES:,} and stop "
        "once they fit it.\nThe other peers take no capacity."
    )
    for variant, rows in variants.items():
        yield f"### {variant.capitalize()}"
        yield size_table(rows)
        yield time_table(rows)
        ours, theirs = total_seconds(rows, MEMPLAN), total_seconds(rows, MINIMALLOC)
        if ours is not None and theirs is not None:
            fitted = sum(row.results[MEMPLAN].arena_bytes is not None for row in rows)
            yield (
                f"memplan fits {fitted} of {len(rows)}, in {ours / theirs:.3f} of "
                "MiniMalloc's total time."
            )


def scale_section(
    solvers: Solvers, counts: Sequence[int], seed: int, rows: list[Row]
) -> Iterator[str]:
    for count in sorted(set(counts)):
        buffers = generated(count, seed)
        rows.append(solvers.measure(f"generated_{count}", buffers, ["omni"]))
    yield "## Generated lists"
    yield (
        "Peak RSS is of the whole process: for omni that includes Python and the "
        "list as objects."
    )
    body = [
        [
            solver,
            f"{row.buffers:,}",
            f"{row.live_peak_bytes:,}",
            sized(row, result),
            timed(result),
            mib(result.peak_rss_bytes),
        ]
        for row in rows
        for solver, result in row.results.items()
    ]
    yield table(["Solver", "Buffers", "Live peak", "Size", "Time", "Peak RSS"], body)
