"""Places one list with a Python peer, and prints the seconds that its call took.

Importing the peer and building its input objects are not timed.
"""

import argparse
import statistics
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lists import Buffer, read_list, write_csv
from stopwatch import wants_another_run

# The PyPI package of each peer.
PACKAGES = {
    "executorch": "executorch",
    "omni": "omnimalloc",
    "supermalloc": "omnimalloc",
}
SUPERMALLOC_THREADS = 2


def executorch_greedy(buffers: Sequence[Buffer]) -> tuple[list[int], float]:
    import torch  # type: ignore[import-not-found]
    from executorch.exir import (  # type: ignore[import-not-found]
        memory_planning,
        tensor,
    )

    specs = []
    for buffer in buffers:
        spec = tensor.TensorSpec(torch.uint8, torch.Size([buffer.size]))
        spec.realign(1)
        spec.lifetime = [buffer.lower, buffer.upper - 1]  # Both ends are live.
        specs.append(spec)
    module = torch.fx.GraphModule(torch.nn.Module(), torch.fx.Graph())
    start = time.perf_counter()
    # Its own pass hands over a set; a list breaks ties the same way every run.
    result = memory_planning.greedy(
        alignment=1, specs=specs, graph_module=module, graph_signature=None
    )
    seconds = time.perf_counter() - start
    return [result.spec_dict[spec].mem_offset for spec in specs], seconds


def omnimalloc_allocate(
    buffers: Sequence[Buffer], peer: str, search_seconds: float
) -> tuple[list[int], float]:
    import omnimalloc  # type: ignore[import-not-found]

    allocator: Any = peer
    if peer == "supermalloc":
        allocator = omnimalloc.allocators.SupermallocAllocator(
            timeout=search_seconds, num_threads=SUPERMALLOC_THREADS
        )
    allocations = tuple(
        omnimalloc.Allocation(id=row, size=b.size, start=b.lower, end=b.upper)
        for row, b in enumerate(buffers)
    )
    start = time.perf_counter()
    placed = omnimalloc.allocate(allocations, allocator=allocator)
    seconds = time.perf_counter() - start
    return [each.offset for each in sorted(placed, key=lambda a: a.id)], seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=PACKAGES)
    parser.add_argument("list", type=Path)
    parser.add_argument("output", type=Path, help="gets the columns id and offset")
    parser.add_argument("search_seconds", type=float, help="for supermalloc")
    options = parser.parse_args()

    buffers = read_list(options.list)
    times: list[float] = []
    while wants_another_run(times):
        if options.peer == "executorch":
            offsets, seconds = executorch_greedy(buffers)
        else:
            offsets, seconds = omnimalloc_allocate(
                buffers, options.peer, options.search_seconds
            )
        times.append(seconds)
    ids = (buffer.id for buffer in buffers)
    write_csv(options.output, ["id", "offset"], zip(ids, offsets, strict=True))
    print(statistics.median(times))


if __name__ == "__main__":
    main()
