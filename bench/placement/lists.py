"""Reads, writes and makes buffer lists, and checks placements of them.

A bad list or placement raises ValueError.
"""

import csv
import random
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Sequence
from heapq import heappop, heappush
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

MEAN_EXTRA_STEPS = 40
SIZE_UNIT_BYTES = 64
MAX_SIZE_UNITS = 2048


class Buffer(NamedTuple):
    """Live over the steps [lower, upper)."""

    id: str
    lower: int
    upper: int
    size: int


def read_list(path: Path) -> list[Buffer]:
    """Refuses further columns, since not every peer could honour them."""
    with path.open(newline="") as file:
        rows = csv.reader(file)
        if tuple(next(rows, ())) != Buffer._fields:
            raise ValueError(f"{path}: the header must be {','.join(Buffer._fields)}")
        try:
            buffers = [
                Buffer(name, int(lower), int(upper), int(size))
                for name, lower, upper, size in filter(None, rows)
            ]
        except ValueError as error:
            raise ValueError(f"{path}:{rows.line_num}: {error}") from error
    if not buffers:
        raise ValueError(f"{path}: no buffers")
    for name, lower, upper, size in buffers:
        if size <= 0 or not 0 <= lower < upper:
            raise ValueError(f"{path}: {name} needs size > 0 and 0 <= lower < upper")
    if len({buffer.id for buffer in buffers}) < len(buffers):
        raise ValueError(f"{path}: an id is repeated")
    return buffers


def write_csv(
    path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]
) -> None:
    with path.open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([header, *rows])


def live_peak(buffers: Sequence[Buffer]) -> int:
    """The most bytes live at one step, which no placement can beat."""
    change: Counter[int] = Counter()
    for buffer in buffers:
        change[buffer.lower] += buffer.size
        change[buffer.upper] -= buffer.size
    return max(accumulate(change[step] for step in sorted(change)))


def mirrored(buffers: Sequence[Buffer]) -> list[Buffer]:
    """The same problem with time running backwards."""
    end = max(buffer.upper for buffer in buffers)
    return [b._replace(lower=end - b.upper, upper=end - b.lower) for b in buffers]


def shuffled(buffers: Sequence[Buffer], seed: int) -> list[Buffer]:
    """The same problem, with no trace of the rows' order or ids."""
    rows = random.Random(seed).sample(buffers, len(buffers))
    return [buffer._replace(id=str(row)) for row, buffer in enumerate(rows)]


def generated(count: int, seed: int) -> list[Buffer]:
    """One birth a step, with exponential lifetimes and uniform sizes."""
    rng = random.Random(seed)
    return [
        Buffer(
            id=str(step),
            lower=step,
            upper=step + 1 + int(rng.expovariate(1 / MEAN_EXTRA_STEPS)),
            size=SIZE_UNIT_BYTES * rng.randint(1, MAX_SIZE_UNITS),
        )
        for step in range(count)
    ]


def read_offsets(path: Path, buffers: Sequence[Buffer]) -> list[int]:
    """The `offset` of each buffer, from a CSV file with one row for each `id`."""
    try:
        with path.open(newline="") as file:
            rows = [(row["id"], int(row["offset"])) for row in csv.DictReader(file)]
    except (OSError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"unreadable offsets: {error!r}") from error
    if len(rows) != len(buffers):
        raise ValueError(f"{len(rows)} offsets for {len(buffers)} buffers")
    offsets = dict(rows)
    if missing := [buffer.id for buffer in buffers if buffer.id not in offsets]:
        raise ValueError(f"{missing[0]!r} has no offset")
    return [offsets[buffer.id] for buffer in buffers]


def checked_height(buffers: Sequence[Buffer], offsets: Sequence[int]) -> int:
    """The arena that the placement needs. Raises if live buffers share a byte."""
    # Live ranges are disjoint and sorted, so a newcomer that overlaps any of
    # them overlaps a neighbour.
    live: list[tuple[int, int, str]] = []
    deaths: list[tuple[int, int]] = []
    height = 0
    placed = zip(buffers, offsets, strict=True)
    for buffer, begin in sorted(placed, key=lambda pair: pair[0].lower):
        if begin < 0:
            raise ValueError(f"{buffer.id} is at {begin}")
        while deaths and deaths[0][0] <= buffer.lower:
            del live[bisect_left(live, (heappop(deaths)[1],))]
        end = begin + buffer.size
        at = bisect_left(live, (begin,))
        for other_begin, other_end, other in live[max(at - 1, 0) : at + 1]:
            if other_begin < end and begin < other_end:
                raise ValueError(f"{buffer.id} overlaps {other} at step {buffer.lower}")
        live.insert(at, (begin, end, buffer.id))
        heappush(deaths, (buffer.upper, begin))
        height = max(height, end)
    return height
