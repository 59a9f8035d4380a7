"""The targets for placement, each judged from the measurements."""

import math
from collections.abc import Callable, Mapping, Sequence

import sections
from sections import AS_GIVEN, excess, mib, seconds, timed, total, total_seconds
from solvers import MEMPLAN, MINIMALLOC, Result, Row

# Every other list is a model's.
NON_MODEL_PREFIXES = (sections.HARD_PREFIX, "iopddl_", "somas_")
HARD_LISTS = 11
HARD_TIME_SHARE = 1 / 3
MAX_EXCESS = {"somas_pangu_2.6b": 0.003, "iopddl_S": 0.007}
SCALE_FIRST_BUFFERS = 100_000
SCALE_LAST_BUFFERS = 1_000_000
SCALE_MAX_EXCESS = 0.06
SCALE_MAX_SECONDS = 10
SCALE_MAX_RSS_BYTES = 2**30
# How far growth may exceed that of n log n and still be called near it.
GROWTH_SLACK = 1.5

# Whether a target is met, None if this run cannot say, and the measured figure.
Finding = tuple[bool | None, str]
NOT_RUN: Finding = (None, "not run")
VERDICTS = {True: "met", False: "MISSED", None: "not judged"}


def on_every_list(
    rows: Sequence[Row], goal_bytes: Sequence[int | None], whole: bool
) -> Finding:
    """Whether memplan is within each row's goal. One miss settles a partial run."""
    goals = [(row, goal) for row, goal in zip(rows, goal_bytes, strict=True) if goal]
    if not goals:
        return NOT_RUN
    misses = []
    for row, goal in goals:
        ours = row.results[MEMPLAN]
        if ours.arena_bytes is None:
            misses.append(f"{row.name} {ours.outcome.value}")
        elif ours.arena_bytes > goal:
            misses.append(f"{row.name} by {ours.arena_bytes - goal:,} bytes")
    figure = f"{len(goals) - len(misses)} of {len(goals)}"
    if misses:
        return False, f"{figure}; misses {', '.join(misses)}"
    if whole and len(goals) == len(rows):
        return True, figure
    return None, f"{figure}, but some lists or peers did not run"


def hard_lists(variants: Mapping[str, Sequence[Row]], variant: str) -> Finding:
    """A variant that slows MiniMalloc earns no more time than the given lists."""
    rows = variants.get(variant)
    if not rows:
        return NOT_RUN
    fitted = sum(row.results[MEMPLAN].arena_bytes is not None for row in rows)
    figure = f"{fitted} of {len(rows)} fit"
    ours = total_seconds(rows, MEMPLAN)
    if ours is None or fitted < len(rows):
        return False, figure
    figure += f" in {seconds(ours)}"
    shares = []
    for form in dict.fromkeys([variant, AS_GIVEN]):
        theirs = total_seconds(variants[form], MINIMALLOC)
        if theirs is None:
            return None, f"{figure}; no total for MiniMalloc"
        shares.append(ours / theirs)
        figure += f"; {shares[-1]:.3f} of {total(variants[form], MINIMALLOC)} {form}"
    return (max(shares) <= HARD_TIME_SHARE if len(rows) == HARD_LISTS else None), figure


def near_peak(row: Row | None, max_excess: float) -> Finding:
    if row is None:
        return NOT_RUN
    ours = row.results[MEMPLAN]
    if ours.arena_bytes is None:
        return False, timed(ours)
    return row.excess(ours.arena_bytes) <= max_excess, excess(row, ours.arena_bytes)


def catches_up(row: Row | None) -> Finding:
    if row is None or (best := row.best_peer()) is None:
        return NOT_RUN
    peer_bytes, peer_seconds, peer = best
    ours = row.catch_up or row.results[MEMPLAN]
    figure = f"{timed(ours)}; {peer} {seconds(peer_seconds)}"
    if ours.arena_bytes is None or ours.arena_bytes > peer_bytes:
        return False, f"not reached: {figure}"
    return ours.seconds < peer_seconds, figure


def affordable(row: Row | None) -> Finding:
    if row is None:
        return NOT_RUN
    ours = row.results[MEMPLAN]
    met = (
        ours.arena_bytes is not None
        and ours.seconds < SCALE_MAX_SECONDS
        and ours.peak_rss_bytes < SCALE_MAX_RSS_BYTES
    )
    return met, f"{timed(ours)}, {mib(ours.peak_rss_bytes)}"


def growth(
    first: Row | None, last: Row | None, cost: Callable[[Result], float]
) -> Finding:
    if first is None or last is None:
        return NOT_RUN
    small, large = first.results[MEMPLAN], last.results[MEMPLAN]
    for result in (small, large):
        if result.arena_bytes is None:
            return False, timed(result)
    ideal = last.buffers / first.buffers * math.log(last.buffers, first.buffers)
    grown = cost(large) / cost(small)
    return grown <= GROWTH_SLACK * ideal, f"{grown:.1f}-fold; n log n {ideal:.1f}-fold"


def judge(measured: sections.Measurements, all_lists: bool) -> dict[str, Finding]:
    """By target."""
    rows = measured.default
    models = [row for row in rows if not row.name.startswith(NON_MODEL_PREFIXES)]
    peaks = [row.live_peak_bytes for row in models]
    peers = [best[0] if (best := row.best_peer()) else None for row in rows]
    found = {
        "Every model list at its live peak": on_every_list(models, peaks, all_lists)
    }
    target = "No list larger than the best peer's at default effort"
    found[target] = on_every_list(rows, peers, all_lists)
    for variant in sections.VARIANTS:
        target = (
            f"All {HARD_LISTS} hard lists, {variant}, "
            f"fit {sections.HARD_CAPACITY_BYTES:,} in "
            f"{HARD_TIME_SHARE:.3f} of MiniMalloc's total time"
        )
        found[target] = hard_lists(measured.hard, variant)
    by_name = {row.name: row for row in rows}
    for name, limit in MAX_EXCESS.items():
        row = by_name.get(name)
        found[f"{name} within {limit:.1%} of its live peak"] = near_peak(row, limit)
        found[f"{name} at the best peer's size in less than its time"] = catches_up(row)

    by_count = {row.buffers: row for row in measured.scale}
    first, last = by_count.get(SCALE_FIRST_BUFFERS), by_count.get(SCALE_LAST_BUFFERS)
    largest = f"{SCALE_LAST_BUFFERS:,} buffers"
    target = f"{largest} within {SCALE_MAX_EXCESS:.0%} of their live peak"
    found[target] = near_peak(last, SCALE_MAX_EXCESS)
    target = f"{largest} in under {SCALE_MAX_SECONDS} s and {mib(SCALE_MAX_RSS_BYTES)}"
    found[target] = affordable(last)
    span = (
        f"from {SCALE_FIRST_BUFFERS:,} to {largest} grows at most "
        f"{GROWTH_SLACK:g} times as much as n log n"
    )
    found[f"Time {span}"] = growth(first, last, lambda r: r.seconds)
    found[f"Memory {span}"] = growth(first, last, lambda r: r.peak_rss_bytes)
    return found
