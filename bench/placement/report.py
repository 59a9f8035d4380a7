"""The measurements as Markdown."""

from collections.abc import Iterator, Mapping, Sequence

from python_peers import SUPERMALLOC_THREADS
from sections import (
    HARD_CAPACITY_BYTES,
    MINIMALLOC_PEAK_SECONDS,
    Row,
    total_seconds,
)
from solvers import MEMPLAN, MINIMALLOC, Outcome, Result, Solvers
from stopwatch import MAX_RUNS, REPEAT_BELOW_SECONDS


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
    return ", ".join(
        [seconds(value)]
        + [
            f"{outcomes.count(outcome)} {outcome.value}"
            for outcome in (Outcome.TIMEOUT, Outcome.NO_FIT)
            if outcome in outcomes
        ]
    )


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


def default_section(rows: Sequence[Row]) -> Iterator[str]:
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


def hard_section(variants: Mapping[str, Sequence[Row]]) -> Iterator[str]:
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


def scale_section(rows: Sequence[Row]) -> Iterator[str]:
    if not rows:
        return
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
