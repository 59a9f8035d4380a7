"""memplan's placement for ExecuTorch's export.

    MemoryPlanningPass(memory_planning_algo=memplan.executorch.algorithm)

ExecuTorch's types are given as Any, so that it stays optional.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any
from weakref import WeakKeyDictionary

from memplan._placement import Buffer, place

__all__ = ["algorithm"]

# The tensors of each graph and of those within it, until its parent takes them.
_placed: WeakKeyDictionary[Any, list[Any]] = WeakKeyDictionary()


def _storage_of(spec: Any) -> tuple[Any, int]:
    """The tensor that owns this one's bytes, and where in it they begin."""
    offset = 0
    while (base := getattr(spec, "storage_base", None)) is not None:
        spec, offset = base, offset + spec.storage_base_offset
    return spec, offset


def _separate_subgraphs(graph_module: Any, alignment: int) -> dict[int, int]:
    """Returns the bytes that they take at the start of each memory id.

    ExecuTorch puts them all at offset 0, where a later `cond` overwrites an
    earlier one's result. Here only the arms of one node share bytes.
    """
    ends: dict[int, int] = defaultdict(int)
    for node in graph_module.graph.nodes:
        starts = {key: end + -end % alignment for key, end in ends.items()}
        for argument in node.all_input_nodes:
            if argument.op != "get_attr":
                continue
            arm: Any = getattr(graph_module, argument.target, None)
            if not hasattr(arm, "graph") or arm not in _placed:
                continue
            for spec in _placed.pop(arm):
                spec.mem_offset += starts.get(spec.mem_id, 0)
                _placed[graph_module].append(spec)
            for key, size in enumerate(arm.meta["non_const_buffer_sizes"]):
                ends[key] = max(ends[key], starts.get(key, 0) + size)
    return ends


def algorithm(
    alignment: int,
    specs: Iterable[Any],
    graph_module: Any,
    graph_signature: object = None,
    extra_padding: int = 0,
) -> list[int]:
    """Sets each tensor's memory id and offset, and returns the arenas' sizes."""
    specs = list(specs)
    _placed[graph_module] = list(specs)
    sizes: dict[int, int] = defaultdict(int)
    # It is empty for another device's memory, where no subgraph's tensors lie.
    if getattr(graph_module, "input_mem_buffer_sizes", None):
        sizes.update(_separate_subgraphs(graph_module, alignment))

    owners: dict[int, list[Any]] = defaultdict(list)
    for spec in specs:
        spec.realign(alignment)
        if _storage_of(spec)[0] is spec:
            owners[1 if spec.mem_id is None else spec.mem_id].append(spec)
    for key, group in owners.items():
        # ExecuTorch's lifetimes include their last step.
        placement = place(
            (
                Buffer(s.lifetime[0], s.lifetime[1] + 1, s.allocated_memory)
                for s in group
            ),
            alignment=alignment,
        )
        start = sizes[key] + -sizes[key] % alignment
        for spec, offset in zip(group, placement.offsets, strict=True):
            spec.mem_id, spec.mem_offset = key, start + offset
        sizes[key] = start + placement.arena_bytes + extra_padding
    for spec in specs:
        owner, offset = _storage_of(spec)
        spec.mem_id, spec.mem_offset = owner.mem_id, owner.mem_offset + offset
        # Tensors that share bytes must agree on it.
        spec.mem_obj_id = 0
    return [sizes[key] for key in range(max([1, *sizes]) + 1)]
