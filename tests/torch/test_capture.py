"""Ranks captured under the fake process group, against unsharded results."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.distributed._functional_collectives as collectives
from harness import FORMS, Function, as_array, export, save_input
from program import ROOT, memplan, relative_error
from torch import distributed
from torch.testing._internal.distributed.fake_pg import FakeStore

sys.path.append(str(ROOT / "examples"))
import capture_ranks as example

# Along which axis each kind of layer's weight is split. The others are whole.
AXES = {"up": 0, "down": 1, "head": 0}


def expected_outputs(inputs, rank, ranks):
    model = example.make_model()
    y = model(*inputs.values())
    outputs = [y]
    if "targets" in inputs:
        y.backward()
        for name, weight in model.named_parameters():
            axis = AXES.get(name.split(".")[-2])
            whole = weight.grad
            outputs.append(whole if axis is None else whole.chunk(ranks, axis)[rank])
    return list(map(as_array, outputs))


@pytest.mark.parametrize(("ranks", "train"), [(2, False), (2, True), (3, True)])
def test_captured_ranks_match_the_unsharded_model(ranks, train, tmp_path):
    capture = [sys.executable, example.__file__, "--ranks", str(ranks), "-o", tmp_path]
    subprocess.run(capture + ["--train"] * train, check=True)
    files = [tmp_path / f"rank{rank}.pt2" for rank in range(ranks)]
    plan, weights = tmp_path / "job.mplan", tmp_path / "job.safetensors"

    torch.manual_seed(1)
    inputs = {
        name: torch.randint(example.VOCABULARY, (example.BATCH, example.SEQ))
        for name in ["tokens", "targets"][: 1 + train]
    }
    run = ["run", plan, "--weights", weights, "--output-dir", tmp_path]
    for name, x in inputs.items():
        save_input(tmp_path / f"{name}.npy", x)
        run += ["--input", f"{name}={tmp_path / name}.npy"]

    for flags in (["--as-given"], [], ["--arena-budget", "min"]):
        saved = ["-o", plan, "--weights-out", weights]
        report = json.loads(memplan("plan", *files, *saved, *flags, "--json"))
        assert all(rank["sent_bytes"] > 0 for rank in report["ranks"])
        memplan(*run)
        for rank in range(ranks):
            for i, expected in enumerate(expected_outputs(inputs, rank, ranks)):
                actual = np.load(tmp_path / f"rank_{rank}" / f"output_{i}.npy")
                assert relative_error(actual, expected) < 1e-5, (flags, rank, i)


def every_collective(x):
    world = distributed.group.WORLD
    in_place = x.clone()
    distributed.all_reduce(in_place)
    return (
        in_place,
        collectives.all_reduce(x, "avg", world),
        collectives.all_gather_tensor(x, 1, world),
        collectives.reduce_scatter_tensor(x, "sum", 1, world),
        collectives.permute_tensor(x.flatten(), [1, 2, 0], world),
        collectives.broadcast(x, 1, world),
        *collectives.all_reduce_coalesced([x, -x], "max", world),
    )


@pytest.mark.parametrize("form", FORMS)
def test_collectives_as_pytorch_exports_them(form, tmp_path):
    xs = torch.arange(36.0).reshape(3, 2, 6)
    plan, weights = tmp_path / "job.mplan", tmp_path / "job.safetensors"
    files = [tmp_path / f"rank{rank}.pt2" for rank in range(3)]
    run = ["run", plan, "--weights", weights, "--output-dir", tmp_path]
    for rank, x in enumerate(xs):
        distributed.init_process_group(
            "fake", store=FakeStore(), rank=rank, world_size=3
        )
        try:
            program = export(Function(every_collective), [x.clone()], form)
        finally:
            distributed.destroy_process_group()
        torch.export.save(program, files[rank])
        save_input(tmp_path / f"x{rank}.npy", x)
        run += ["--input", f"{rank}:inputs_0={tmp_path}/x{rank}.npy"]
    memplan("plan", *files, "-o", plan, "--weights-out", weights)
    memplan(*run)
    for rank in range(3):
        wanted = (
            xs.sum(0),
            xs.mean(0),
            torch.cat(list(xs), 1),
            xs.sum(0).chunk(3, 1)[rank],
            xs[rank - 1].flatten(),
            xs[1],
            xs[2],
            -xs[0],
        )
        for i, expected in enumerate(wanted):
            actual = np.load(tmp_path / f"rank_{rank}" / f"output_{i}.npy")
            np.testing.assert_allclose(actual, expected.numpy(), rtol=1e-6)
