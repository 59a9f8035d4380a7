"""Offsets for buffers whose sizes and lifetimes are known."""

import csv
import operator
import os
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from memplan._commands import BadInputError, Option
from memplan._plan import Plan, plan_files


class Buffer(NamedTuple):
    """Live over the steps from `lower` up to, but not including, `upper`."""

    lower: int
    upper: int
    size: int
    name: str | None = None
    """Unique; by default its index."""
    alignment: int = 1
    offset: int | None = None
    """Pins it there."""
    pool: str | None = None
    """Keeps it in one of those that the `pool` option names."""


@dataclass(frozen=True, eq=False)
class Placement(Plan):
    offsets: list[int] = field(repr=False)
    """In the buffers' order, each from the start of its arena."""
    pools: list[str] = field(repr=False)
    """The name of each buffer's arena."""


def _row(index: int, buffer: Buffer) -> list[object]:
    numbers = (buffer.lower, buffer.upper, buffer.size, buffer.alignment)
    return [
        index if buffer.name is None else buffer.name,
        *map(operator.index, numbers),
        None if buffer.offset is None else operator.index(buffer.offset),
        buffer.pool,
    ]


def place(
    buffers: Iterable[Buffer | tuple[int, int, int]], /, **options: Option
) -> Placement:
    """Places buffers so that no two that are live together share a byte.

    The options are the flags of `memplan plan`, such as `capacity="1MiB"`.
    """
    if "buffers" in options:
        raise TypeError("the offsets are in the result; `buffers` is not an option")
    listed = [Buffer(*each) for each in buffers]
    if not options.get("pool") and any(buffer.pool for buffer in listed):
        raise BadInputError("a buffer names a pool, but no `pool` option lists any")
    with tempfile.TemporaryDirectory() as folder:
        given, placed = (os.path.join(folder, name) for name in ("in.csv", "out.csv"))
        with open(given, "w", newline="", encoding="utf-8") as file:
            writer = csv.writer(file)
            writer.writerow(
                ["id", "lower", "upper", "size", "alignment", "offset", "pool"]
            )
            writer.writerows(_row(i, buffer) for i, buffer in enumerate(listed))
        options["buffers"] = placed
        plan = plan_files([given], "buffers", options, folder, {given: "buffers"})
        with open(placed, newline="", encoding="utf-8") as file:
            rows = list(csv.DictReader(file))
    return Placement(
        **vars(plan),
        offsets=[int(row["offset"]) for row in rows],
        pools=[row.get("pool") or plan.report["pools"][0]["name"] for row in rows],
    )
