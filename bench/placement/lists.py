"""Buffer lists: reading, writing, deriving and generating them."""

import csv
import random
from collections import Counter
from collections.abc import Sequence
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


class ListError(Exception):
    pass


def read_list(path: Path) -> list[Buffer]:
    """Refuses further columns, since not every peer could honour them."""
    with path.open(newline="") as file:
        rows = csv.reader(file)
        if tuple(next(rows, ())) != Buffer._fields:
            raise ListError(f"{path}: the header must be {','.join(Buffer._fields)}")
        try:
            buffers = [
                Buffer(name, int(lower), int(upper), int(size))
                for name, lower, upper, size in filter(None, rows)
            ]
        except ValueError as error:
            raise ListError(f"{path}:{rows.line_num}: {error}") from error
    if not buffers:
        raise ListError(f"{path}: no buffers")
    for buffer in buffers:
        if buffer.size <= 0 or not 0 <= buffer.lower < buffer.upper:
            raise ListError(
                f"{path}: {buffer.id} needs size > 0 and 0 <= lower < upper"
            )
    if len({buffer.id for buffer in buffers}) < len(buffers):
        raise ListError(f"{path}: an id is repeated")
    return buffers


def write_list(path: Path, buffers: Sequence[Buffer]) -> None:
    with path.open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(Buffer._fields)
        writer.writerows(buffers)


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
