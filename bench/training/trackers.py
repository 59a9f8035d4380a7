"""Prints memplan's training figures beside those of PyTorch's memory trackers.

PyTorch runs on fake tensors and a fake process group, so this needs neither a
GPU nor the memory. It fails if parameters, gradients or optimizer differ by
more than 1%. The MEMPLAN environment variable names the program.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import eager_llama
import torch  # type: ignore[import-not-found]
from torch import distributed
from torch._subclasses import FakeTensorMode  # type: ignore[import-not-found]
from torch.distributed._tools import (  # type: ignore[import-not-found]
    FSDPMemTracker,
    MemTracker,
)
from torch.distributed.tensor import parallel  # type: ignore[import-not-found]
from torch.utils import _pytree, weak  # type: ignore[import-not-found]

ROOT = Path(__file__).resolve().parents[2]
MEMPLAN = os.environ.get("MEMPLAN", ROOT / "build" / "bin" / "memplan")
TOLERANCE = 0.01
LLAMA_8B = json.loads((ROOT / "examples" / "llama3_8b" / "config.json").read_text())
LLAMA_1B = LLAMA_8B | {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "tie_word_embeddings": True,
}


@dataclass(frozen=True)
class Case:
    config: eager_llama.Config
    dtype: str
    batch: int
    seq: int
    checkpoint: str
    fsdp: int = 1
    tp: int = 1

    def flags(self) -> list[str]:
        words = ["--mode", "train"]
        for name in ("dtype", "batch", "seq", "checkpoint", "fsdp", "tp"):
            words += [f"--{name}", str(getattr(self, name))]
        return words + ["--sequence-parallel"] * (self.tp > 1)


CASES = {
    "1b": Case(LLAMA_1B, "float32", 1, 4096, "none"),
    "8b-fsdp8": Case(LLAMA_8B, "bfloat16", 2, 8192, "selective", fsdp=8),
    "8b-fsdp4-tp2": Case(LLAMA_8B, "bfloat16", 2, 8192, "full", fsdp=4, tp=2),
    "8b-fsdp128": Case(LLAMA_8B, "bfloat16", 2, 8192, "selective", fsdp=128),
}

SHARDED = ("parameters", "gradients", "optimizer")
STATE, GATHERED, GRADIENTS, LAYERS, LOSS = PARTS = (
    "parameters and optimizer",
    "gathered parameters",
    "gradients",
    "activations of layers",
    "activations of head and loss",
)
# The trackers' categories. The rest are activations.
KIND_OF = {
    "Parameter": "parameters",
    "Sharded Param": "parameters",
    "Gradient": "gradients",
    "Sharded Grad": "gradients",
    "Optstate": "optimizer",
    "OptState": "optimizer",
}
PART_OF = {
    "parameters": STATE,
    "optimizer": STATE,
    "gradients": GRADIENTS,
    "Unsharded Param": GATHERED,
    "All Gather": GATHERED,
    "Unsharded Grad": GRADIENTS,
    "Reduce Scatter": GRADIENTS,
}


@dataclass
class Figures:
    sharded: dict[str, int]
    # For each buffer at the peak: its part, what it is, and its bytes.
    live: list[tuple[str, str, int]]
    total: int

    def rows(self) -> dict[str, int]:
        rows = {kind.capitalize(): self.sharded[kind] for kind in SHARDED}
        for part in PARTS:
            sizes = (size for of, _, size in self.live if of == part)
            rows[f"At the peak: {part}"] = sum(sizes)
        return rows | {"Total": self.total}


def planned(case: Case) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder) / "config.json"
        config.write_text(json.dumps(case.config))
        # `inspect` gives the report of `plan`, and the buffers at the peak.
        command = [str(MEMPLAN), "inspect", str(config), *case.flags(), "--json"]
        report = json.loads(subprocess.check_output(command))
    live = [(STATE, "state", report["state_bytes"])]
    for buffer in report["peak"]["buffers"]:
        made = buffer["producer"] or {"module": "", "operator": "input"}
        module = made["module"]
        part = LOSS if module in ("model.norm", "lm_head", "loss") else LAYERS
        part = {"parameters": GATHERED, "gradients": GRADIENTS}.get(
            buffer["kind"], part
        )
        live.append((part, f"{made['operator']} {buffer['shape']}", buffer["bytes"]))
    return Figures(report["sharded"], live, report["total_bytes"])


def listing(tracker_class: Any) -> Any:
    """The trackers only keep sums. This one lists what its peak consists of."""

    class Listing(tracker_class):  # type: ignore[misc]
        def __init__(self, *arguments: Any) -> None:
            super().__init__(*arguments)
            self.origins = weak.WeakIdKeyDictionary()
            self.live: list[tuple[str, str, int]] = []
            self.peak_bytes = 0
            self.part = LAYERS

        def __torch_dispatch__(self, op: Any, *arguments: Any, **named: Any) -> Any:
            result = super().__torch_dispatch__(op, *arguments, **named)
            # A module's part lasts through its hooks, until the next begins.
            for name in self._mod_tracker.parents:
                if ".layers." in name:
                    self.part = LAYERS
                elif name.endswith(".norm"):
                    self.part = LOSS
            for x in _pytree.tree_leaves(result):
                if isinstance(x, torch.Tensor):
                    origin = f"{op.__name__} {x.dtype}{list(x.shape)}"
                    self.origins.setdefault(x.untyped_storage(), (self.part, origin))
            if sum(self._peak_mem.values()) > self.peak_bytes:
                self.peak_bytes = sum(self._peak_mem.values())
                self.live = [self.describe(*item) for item in self._WINFO.items()]
            return result

        def describe(self, storage: Any, entry: Any) -> tuple[str, str, int]:
            category = entry[0].reftype.value
            part, origin = self.origins.get(storage, (LAYERS, ""))
            part = PART_OF.get(KIND_OF.get(category, category), part)
            return part, f"{category} {origin}", entry[0].mem_consumed

    return Listing


def tracked(case: Case) -> Figures:
    with ExitStack() as stack:
        mesh = None
        if case.fsdp > 1:
            distributed.init_process_group(
                "fake",
                rank=0,
                world_size=case.fsdp * case.tp,
                store=distributed.HashStore(),
            )
            stack.callback(distributed.destroy_process_group)
            mesh = distributed.init_device_mesh(
                "cpu", (case.fsdp, case.tp), mesh_dim_names=("fsdp", "tp")
            )
        fake = FakeTensorMode(allow_non_fake_inputs=True)
        with fake:
            model = eager_llama.Llama(case.config, case.seq, case.checkpoint)
        # Meshes compute with their ranks, which fake tensors would not hold.
        if mesh and case.tp > 1:
            eager_llama.split_tensors(model, mesh["tp"])
            stack.enter_context(parallel.loss_parallel())
            # DTensor infers shapes on fake tensors of the unsplit size, which
            # the tracker counts as memory unless they have a mode of their own.
            inference = "torch.distributed.tensor._sharding_prop.detect_fake_mode"
            stack.enter_context(mock.patch(inference, lambda: None))
        if mesh:
            eager_llama.shard(model, mesh["fsdp"], getattr(torch, case.dtype))
        stack.enter_context(fake)
        optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
        ids, targets = torch.zeros(2, case.batch, case.seq, dtype=torch.int64)

        # The first step makes the optimizer's state.
        eager_llama.loss_of(model, ids, targets).backward()
        optimizer.step()
        optimizer.zero_grad()

        if mesh:
            tracker = listing(FSDPMemTracker)(model, optimizer)
            tracker.track_inputs((ids, targets))
        else:
            tracker = listing(MemTracker)()
            tracker.track_external(model, optimizer, ids, targets)
        with tracker:
            eager_llama.loss_of(model, ids, targets).backward()
            (before_update,) = tracker.get_tracker_snapshot().values()
            optimizer.step()
    sharded = {
        KIND_OF[category]: size
        for category, size in before_update.items()
        if category in KIND_OF
    }
    return Figures(sharded, tracker.live, tracker.peak_bytes)


def gib(size: int) -> str:
    return f"{size / 2**30:.2f}"


def print_table(columns: dict[str, Figures]) -> None:
    print("| GiB on a rank |", " | ".join(columns), "|")
    print("|---|" + "--:|" * len(columns))
    rows = [figures.rows() for figures in columns.values()]
    for name in rows[0]:
        print(f"| {name} |", " | ".join(gib(row[name]) for row in rows), "|")


def print_buffers(name: str, figures: Figures) -> None:
    print(f"\n{name}, at the peak:")
    counts = Counter(figures.live)
    for item in sorted(counts, key=lambda item: (item[0], -item[2] * counts[item])):
        part, what, size = item
        if size * counts[item] >= figures.total / 1000:
            print(f"{gib(size * counts[item]):>7}  {part}: {counts[item]} x {what}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", action="append", choices=CASES, help="default all")
    parser.add_argument("--buffers", action="store_true", help="list each peak")
    arguments = parser.parse_args()
    columns = {}
    differences = {}
    for name in arguments.case or CASES:
        ours = columns[f"{name} memplan"] = planned(CASES[name])
        theirs = columns[f"{name} PyTorch"] = tracked(CASES[name])
        for kind in SHARDED:
            ratio = ours.sharded[kind] / theirs.sharded[kind]
            differences[f"{kind} of {name}"] = abs(ratio - 1)
    print_table(columns)
    worst = max(differences, key=differences.__getitem__)
    print(f"\nPyTorch {torch.__version__}. Of the first three rows,", end=" ")
    print(f"the {worst} differ most: by {differences[worst]:.5%}.")
    if arguments.buffers:
        for name, figures in columns.items():
            print_buffers(name, figures)
    return int(differences[worst] > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
