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
    # Options of XNNPACK's partitioner, and of its quantiser if that is to run.
    partition: dict = field(default_factory=dict)
    quantise: dict | None = None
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


def delegated(make, *shapes, **options):
    return Case(only(make), forward(*shapes), delegate=True, **options)


INT8 = {"is_per_channel": True}
DYNAMIC_INT8 = {**INT8, "is_dynamic": True}
DYNAMIC_INT4 = {**DYNAMIC_INT8, "weight_qmin": -8, "weight_qmax": 7}
PHOTO, TILE, TOKENS = (1, 3, 224, 224), (1, 3, 128, 128), (1, 128, 256)

# For the comparison of heaps alone.
HEAP_CASES = {
    "mobilenet_v2_xnnpack": delegated(networks.mobilenet_v2, PHOTO),
    "mobilenet_v2_int8": delegated(networks.mobilenet_v2, PHOTO, quantise=INT8),
    "resnet18_xnnpack": delegated(networks.resnet18, PHOTO),
    "resnet18_int8": delegated(networks.resnet18, PHOTO, quantise=INT8),
    "mlp": delegated(networks.mlp, (16, 256)),
    "mlp_int8": delegated(networks.mlp, (16, 256), quantise={}),
    "mlp_dynamic_int8": delegated(networks.mlp, (16, 256), quantise=DYNAMIC_INT8),
    "mlp_dynamic_int4": delegated(networks.mlp, (16, 256), quantise=DYNAMIC_INT4),
    "encoder": delegated(networks.Encoder, TOKENS),
    "encoder_bounded": delegated(
        networks.Encoder,
        (1, 9, 256),
        dynamic=({1: torch.export.Dim("length", min=2, max=200)},),
    ),
    "unet": delegated(networks.UNet, TILE),
    "unet_int8": delegated(networks.UNet, TILE, quantise={}),
    "unet_by_operator": delegated(networks.UNet, TILE, partition={"per_op_mode": True}),
    "assorted": delegated(networks.Assorted, (2, 8, 60, 50)),
}


def quantised(program, inputs, case):
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
    from torchao.quantization.pt2e import quantize_pt2e

    config = xnnpack.get_symmetric_quantization_config(**case.quantise)
    quantiser = xnnpack.XNNPACKQuantizer().set_global(config)
    module = quantize_pt2e.prepare_pt2e(program.module(), quantiser)
    module(*inputs)
    module = quantize_pt2e.convert_pt2e(module)
    return torch.export.export(module, inputs, dynamic_shapes=case.dynamic)


def exported(name, folder, algorithm=None):
    """The file's path, after exporting it if the folder lacks it."""
    path, case = Path(folder) / f"{name}.pte", (CASES | HEAP_CASES)[name]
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
            if case.quantise is not None:
                programs[method] = quantised(programs[method], inputs, case)
    partitioners = []
    if case.delegate:
        from executorch.backends.xnnpack.partition import xnnpack_partitioner

        partitioners.append(xnnpack_partitioner.XnnpackPartitioner(**case.partition))
    config = ExecutorchBackendConfig(
        memory_planning_pass=MemoryPlanningPass(algorithm, **case.planning),
        **case.config,
    )
    edge = to_edge_transform_and_lower(programs, partitioner=partitioners)
    path.write_bytes(edge.to_executorch(config).buffer)
    return path


if __name__ == "__main__":
    for wanted in sys.argv[2:] or CASES | HEAP_CASES:
        print(exported(wanted, sys.argv[1]), flush=True)
