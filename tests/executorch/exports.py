"""The exported files, and the calls to make on each.

`python exports.py FOLDER [NAME...]` exports those that the folder lacks.
"""

import itertools
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import networks
import torch
from executorch.exir import ExecutorchBackendConfig, to_edge_transform_and_lower
from executorch.exir.passes import MemoryPlanningPass
from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass


@dataclass
class Case:
    # Each method's module, from its name.
    module: Callable
    # (method, inputs) in order. The first of each method is its example.
    calls: Callable
    dynamic: tuple | None = None
    delegate: bool = False
    planning: dict = field(default_factory=dict)
    config: dict = field(default_factory=dict)


def forward(*shapes):
    return lambda: [("forward", (torch.randn(shape),)) for shape in shapes]


def paths():
    return [
        ("forward", (torch.randn(8, 32), torch.tensor(p), torch.tensor(q)))
        for p, q in itertools.product((True, False), repeat=2)
    ]


def decode():
    return [
        ("forward", (torch.randint(256, (1, 4)), torch.arange(start, start + 4)))
        for start in range(0, 24, 4)
    ]


def counting():
    methods = ("add", "peek", "add", "reset", "peek", "add", "peek")
    return [(method, (torch.randn(8, 32),)) for method in methods]


def only(make):
    return lambda _: make()


def initialised(*names):
    return {"passes": [InitializedMutableBufferPass(list(names))]}


IMAGE = forward((1, 3, 224, 224))
ROWS = forward((8, 32), (8, 32))
LENGTHS = forward((9, 32), (48, 32), (2, 32))
LENGTH = ({0: torch.export.Dim("length", min=2, max=48)},)
UNPLANNED = {"alloc_graph_input": False, "alloc_graph_output": False}

CASES = {
    "two_conds": Case(only(networks.TwoConds), paths),
    "chained_conds": Case(only(networks.ChainedConds), paths),
    "clashing_conds": Case(only(networks.ClashingConds), paths),
    "nested_conds": Case(only(networks.NestedConds), paths),
    "map": Case(only(networks.Mapped), ROWS),
    "scan": Case(only(networks.Scanned), ROWS),
    "methods": Case(networks.Counter, counting, config=initialised("total")),
    "shared_state": Case(
        networks.Counter,
        counting,
        planning={"share_mutable_buffers": True},
        config={"emit_mutable_buffer_names": True},
    ),
    "dynamic": Case(only(networks.Attention), LENGTHS, dynamic=LENGTH),
    "xnnpack": Case(only(networks.Mixed), ROWS, delegate=True),
    "unplanned_io": Case(only(networks.Attention), ROWS, planning=UNPLANNED),
    "aligned_128": Case(
        only(networks.Attention),
        forward((7, 32)),
        planning={"alignment": 128},
        config={"emit_stacktrace": True},
    ),
    "llama": Case(only(networks.Llama), decode),
    "llama_in_place": Case(
        only(networks.Llama), decode, config={"run_reinplace_pass": True}
    ),
    "resnet18": Case(only(networks.resnet18), IMAGE),
    "mobilenet_v2": Case(only(networks.mobilenet_v2), IMAGE),
    "llama_xnnpack": Case(only(networks.Llama), decode, delegate=True),
}


def exported(name, folder, algorithm=None):
    """The file's path, after exporting it if the folder lacks it."""
    path, case = Path(folder) / f"{name}.pte", CASES[name]
    if path.exists():
        return path
    torch.manual_seed(0)
    programs = {}
    for method, inputs in case.calls():
        if method not in programs:
            module = case.module(method).eval().requires_grad_(False)
            programs[method] = torch.export.export(
                module, inputs, dynamic_shapes=case.dynamic
            )
    partitioners = []
    if case.delegate:
        from executorch.backends.xnnpack.partition import xnnpack_partitioner

        partitioners.append(xnnpack_partitioner.XnnpackPartitioner())
    config = ExecutorchBackendConfig(
        memory_planning_pass=MemoryPlanningPass(algorithm, **case.planning),
        **case.config,
    )
    edge = to_edge_transform_and_lower(programs, partitioner=partitioners)
    path.write_bytes(edge.to_executorch(config).buffer)
    return path


if __name__ == "__main__":
    for wanted in sys.argv[2:] or CASES:
        print(exported(wanted, sys.argv[1]), flush=True)
