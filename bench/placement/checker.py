"""Checks a placement, using nothing of any solver's but its offsets."""

import csv
from bisect import bisect_left
from collections.abc import Sequence
from heapq import heappop, heappush
from pathlib import Path

from lists import Buffer


class PlacementError(Exception):
    pass


def read_offsets(path: Path, buffers: Sequence[Buffer]) -> list[int]:
    """The `offset` of each buffer, from a CSV file with one row for each `id`."""
    try:
        with path.open(newline="") as file:
            rows = [(row["id"], int(row["offset"])) for row in csv.DictReader(file)]
    except (OSError, KeyError, TypeError, ValueError) as error:
        raise PlacementError(f"unreadable offsets: {error!r}") from error
    if len(rows) != len(buffers):
        raise PlacementError(f"{len(rows)} offsets for {len(buffers)} buffers")
    offsets = dict(rows)
    try:
        return [offsets[buffer.id] for buffer in buffers]
    except KeyError as error:
        raise PlacementError(f"{error} has no offset") from error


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
            raise PlacementError(f"{buffer.id} is at {begin}")
        while deaths and deaths[0][0] <= buffer.lower:
            del live[bisect_left(live, (heappop(deaths)[1],))]
        end = begin + buffer.size
        at = bisect_left(live, (begin,))
        for other_begin, other_end, other in live[max(at - 1, 0) : at + 1]:
            if other_begin < end and begin < other_end:
                raise PlacementError(
                    f"{buffer.id} overlaps {other} at step {buffer.lower}"
                )
        live.insert(at, (begin, end, buffer.id))
        heappush(deaths, (buffer.upper, begin))
        height = max(height, end)
    return height
