#!/usr/bin/env python3
"""Captures a tensor-parallel model as one .pt2 file for each rank.

It needs PyTorch, but no GPU and no launcher. The files hold each rank's shards of
the weights. They map `tokens` to the logits, or with --train, `tokens` and
`targets` to the loss and the gradient of each shard.
"""

import argparse
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch  # type: ignore[import-not-found]
from torch import distributed, nn
from torch.distributed import tensor  # type: ignore[import-not-found]
from torch.distributed.tensor import parallel  # type: ignore[import-not-found]
from torch.fx.experimental import proxy_tensor  # type: ignore[import-not-found]
from torch.testing._internal.distributed import (  # type: ignore[import-not-found]
    fake_pg,
)

VOCABULARY, HIDDEN, LAYERS = 96, 48, 2
BATCH, SEQ = 2, 24


class Block(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(HIDDEN)
        self.up = nn.Linear(HIDDEN, 4 * HIDDEN, bias=False)
        self.down = nn.Linear(4 * HIDDEN, HIDDEN, bias=False)

    def forward(self, x: Any) -> Any:
        return x + self.down(nn.functional.gelu(self.up(self.norm(x))))


class Model(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, HIDDEN)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.head = nn.Linear(HIDDEN, VOCABULARY, bias=False)

    def forward(self, tokens: Any, targets: Any = None) -> Any:
        logits = self.head(self.blocks(self.embed(tokens)))
        if targets is None:
            return logits
        return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def make_model() -> Model:
    """Unsharded, with the same weights every time."""
    torch.manual_seed(0)
    return Model()


def shard(model: Model, mesh: Any) -> None:
    styles = {
        "blocks.*.up": parallel.ColwiseParallel(),
        "blocks.*.down": parallel.RowwiseParallel(),
        "head": parallel.ColwiseParallel(output_layouts=tensor.Replicate()),
    }
    # Nothing is really sent here, so each rank cuts its shards from its own copy.
    parallel.parallelize_module(model, mesh, styles, src_data_rank=None)


def local(x: Any) -> Any:
    return x.to_local() if isinstance(x, tensor.DTensor) else x


def wrapped(x: Any, like: Any) -> Any:
    """The inverse of `local`."""
    if not isinstance(like, tensor.DTensor):
        return x
    return tensor.DTensor.from_local(
        x, like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
    )


class LocalProgram(nn.Module):  # type: ignore[misc]
    """What one rank computes, traced down to plain tensors and collectives.

    torch.export cannot save DTensors, so they exist only inside the traced function.
    """

    def __init__(self, model: Model, inputs: tuple[Any, ...], train: bool) -> None:
        super().__init__()
        parameters = dict(model.named_parameters())
        shards = [local(p).detach().clone() for p in parameters.values()]

        def step(weights: list[Any], *arguments: Any) -> tuple[Any, ...]:
            named = {
                name: wrapped(x, like)
                for (name, like), x in zip(parameters.items(), weights, strict=True)
            }
            y = torch.func.functional_call(model, named, arguments)
            return (y, *torch.autograd.grad(y, weights)) if train else (y,)

        leaves = [x.detach().requires_grad_(train) for x in shards]
        self.graph = proxy_tensor.make_fx(step, tracing_mode="fake")(leaves, *inputs)
        # DTensor's shape inference may leave nodes of the unsharded shapes.
        self.graph.graph.eliminate_dead_code()
        self.graph.recompile()
        for name, x in zip(parameters, shards, strict=True):
            self.register_buffer(name.replace(".", "_"), x)

    def forward(self, tokens: Any, targets: Any = None) -> Any:
        inputs = (tokens,) if targets is None else (tokens, targets)
        return self.graph(list(self.buffers(recurse=False)), *inputs)


def capture(rank: int, ranks: int, train: bool, path: Path) -> None:
    store = fake_pg.FakeStore()
    distributed.init_process_group("fake", store=store, rank=rank, world_size=ranks)
    try:
        model = make_model()
        shard(model, distributed.init_device_mesh("cpu", (ranks,)))
        inputs = tuple(
            torch.zeros(BATCH, SEQ, dtype=torch.int64) for _ in range(1 + train)
        )
        program = torch.export.export(LocalProgram(model, inputs, train), inputs)
        torch.export.save(program, path)
    finally:
        distributed.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, choices=(2, 3, 4, 6, 8), default=2)
    parser.add_argument("--train", action="store_true", help="add the backward pass")
    parser.add_argument("-o", "--output-dir", type=Path, required=True)
    arguments = parser.parse_args()
    arguments.output_dir.mkdir(parents=True, exist_ok=True)
    for rank in range(arguments.ranks):
        path = arguments.output_dir / f"rank{rank}.pt2"
        # DTensor caches meshes. In one process, later ranks would get the first's
        # coordinates, and compute wrong gradients without any error.
        with ProcessPoolExecutor(1) as process:
            process.submit(
                capture, rank, arguments.ranks, arguments.train, path
            ).result()
        print(path)


if __name__ == "__main__":
    main()
