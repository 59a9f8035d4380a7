"""Three poisoned steps on any layout, against transformers and torch's AdamW."""

import functools
import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf
from program import MEMPLAN, ROOT, memplan, relative_error

sys.path.append(str(ROOT / "tests" / "cli"))
import llama_files

ROWS = 12
# No degree divides the sequence, the vocabulary or the MLP's width.
IDS = np.random.default_rng(0).integers(0, 37, (3, ROWS, 11))
# An epsilon above the gradients keeps their scale in the update.
ADAMW = {"lr": 0.1, "betas": (0.8, 0.9), "eps": 0.1, "weight_decay": 0.02}
MODELS = {
    "llama": ("llama", {}),
    "tied": ("llama", {"tie_word_embeddings": True}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "qwen3": ("qwen3", {}),
    "window": ("mistral", {"sliding_window": 3}),
    "pad": ("llama", {"pad_token_id": 30}),
    "tied_pad": ("qwen2", {"pad_token_id": 0, "tie_word_embeddings": True}),
    "gelu": ("llama", {"hidden_act": "gelu"}),
    "gelu_tanh": ("llama", {"hidden_act": "gelu_pytorch_tanh"}),
    "relu": ("llama", {"hidden_act": "relu"}),
}
LAYOUTS = [
    "--fsdp 1 --microbatches 3",
    "--fsdp 2 --microbatches 3",
    "--fsdp 3 --microbatches 2",
    "--pp 2 --schedule gpipe --microbatches 3",
    "--pp 2 --schedule 1f1b --microbatches 4",
    "--cp 2 --microbatches 2",
    "--cp 3 --microbatches 2",
    "--tp 2 --microbatches 2",
    "--fsdp 2 --pp 2 --microbatches 3",
]
EVERYTHING = "--fsdp 2 --pp 2 --cp 2 --tp 2 --sequence-parallel --microbatches 2"
MORE_LAYOUTS = [
    "--tp 2 --sequence-parallel",
    "--tp 4",
    "--tp 4 --sequence-parallel --fsdp 3",
    "--dp 2 --microbatches 2",
    "--dp 3 --microbatches 2 --grad-sync last",
    "--dp 2 --fsdp 2 --microbatches 3",
    "--pp 3 --microbatches 4",
    "--pp 3 --microbatches 2",
    "--pp 3 --microbatches 1 --schedule gpipe",
    "--fsdp 2 --prefetch 0 --microbatches 2",
    "--fsdp 2 --prefetch 2 --microbatches 2",
    "--as-given --fsdp 2 --cp 2",
    *(
        f"{flags} {layout}"
        for flags in (
            "--checkpoint none",
            "--checkpoint selective",
            "--checkpoint full",
            "--arena-budget min",
        )
        for layout in ("", "--tp 2 --cp 3", EVERYTHING)
    ),
]


def write(name, folder):
    family, changes = MODELS[name]
    sizes = {"num_hidden_layers": 3, "intermediate_size": 23}
    llama_files.write(folder, llama_files.config(family, **sizes, **changes))


def load(folder):
    model, found = hf.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(found.values()), found
    return model


def parameters(model):
    return {name: p.detach().numpy().copy() for name, p in model.named_parameters()}


def sparse_targets():
    """Micro-batches and ranks count different numbers of them, and some none."""
    rng = np.random.default_rng(1)
    targets = rng.integers(0, 37, IDS.shape)
    targets[rng.random(IDS.shape) < 0.4] = -100
    targets[:, :3] = -100
    return targets


@functools.cache
def theirs(name, sparse=False, defaults=False, dtype=torch.float32):
    """The losses, and the f32 parameters before and after."""
    with tempfile.TemporaryDirectory() as folder:
        write(name, Path(folder))
        model = load(folder)
    before, losses = parameters(model), []
    optimizer = torch.optim.AdamW(model.parameters(), **({} if defaults else ADAMW))
    for ids, targets in zip(
        torch.from_numpy(IDS), torch.from_numpy(sparse_targets()), strict=True
    ):
        cast = {key: p.to(dtype) for key, p in model.named_parameters()}
        call = functools.partial(torch.func.functional_call, model, cast, ids)
        if sparse:
            logits = call().logits.flatten(0, 1)
            loss = torch.nn.functional.cross_entropy(logits, targets.flatten())
        else:
            loss = call({"labels": ids}).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses, before, parameters(model)


def ours(name, layout, folder, sparse, defaults, launcher):
    write(name, folder)
    words = layout.split()
    parts = math.prod(
        int(words[words.index(flag) + 1])
        for flag in ("--fsdp", "--dp", "--microbatches")
        if flag in words
    )
    plan, weights, out = (folder / n for n in ("p.mplan", "w.safetensors", "out"))
    words += ["--mode", "train", "--batch", ROWS // parts, "--seq", IDS.shape[2]]
    words += ["--algorithm", "greedy", "-o", plan, "--weights-out", weights]
    memplan("plan", folder, *words)
    np.save(folder / "ids.npy", IDS)
    command = [*launcher, MEMPLAN, "train", plan, "--weights", weights, "--json"]
    command += ["--input", folder / "ids.npy", "--poison", "--output-dir", out]
    if sparse:
        np.save(folder / "targets.npy", sparse_targets())
        command += ["--targets", folder / "targets.npy"]
    for key, value in ({} if defaults else ADAMW).items():
        command += ["--" + key.replace("_", "-"), str(value).strip("()")]
    report = json.loads(subprocess.check_output([str(word) for word in command]))
    assert report["transport"] == ("mpi" if launcher else "threads")
    shutil.copy(folder / "config.json", out)
    return report["losses"], parameters(load(out))


def check(
    name, layout, folder, tolerance=1e-3, sparse=False, defaults=False, launcher=()
):
    """`tolerance` is of each tensor's largest change, not of its values."""
    losses, after = ours(name, layout, folder, sparse, defaults, launcher)
    wanted_losses, before, wanted = theirs(name, sparse, defaults)
    errors = {
        key: relative_error(after[key] - before[key], wanted[key] - before[key])
        for key in wanted
    }
    loss_error = relative_error(np.array(losses), np.array(wanted_losses))
    print(f"errors: loss {loss_error:.1e}, update {max(errors.values()):.1e}")
    assert {key: error for key, error in errors.items() if error > tolerance} == {}
    assert loss_error < tolerance / 100


@pytest.mark.parametrize("sync", ["every", "last"])
@pytest.mark.parametrize("reshard", ["on", "off"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(layout, reshard, sync, tmp_path):
    check("llama", f"{layout} --reshard {reshard} --grad-sync {sync}", tmp_path)


@pytest.mark.parametrize("layout", MORE_LAYOUTS)
def test_more_layouts(layout, tmp_path):
    check("llama", layout, tmp_path)


@pytest.mark.parametrize(
    "layout",
    ["", "--tp 4", "--cp 3 --pp 3 --microbatches 2 --checkpoint full", EVERYTHING],
)
@pytest.mark.parametrize("name", list(MODELS)[1:])
def test_models(name, layout, tmp_path):
    check(name, layout, tmp_path)


@pytest.mark.parametrize("layout", ["--microbatches 4", "--dp 2 --fsdp 2", EVERYTHING])
def test_ignored_targets(layout, tmp_path):
    check("llama", layout, tmp_path, sparse=True)


def test_the_defaults_are_pytorchs(tmp_path):
    check("llama", "", tmp_path, tolerance=5e-3, defaults=True)


@pytest.mark.parametrize("layout", ["", "--fsdp 3 --cp 2", EVERYTHING])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_narrow_types_stray_about_as_far_as_pytorchs(dtype, layout, tmp_path):
    """Both keep f32 masters. Steps this large magnify the rounding."""
    losses, after = ours(
        "llama", f"--dtype {dtype} {layout}", tmp_path, False, False, ()
    )
    exact_losses, _, exact = theirs("llama")
    error, their_error = (
        sum(np.abs(found[key] - exact[key]).sum() for key in exact)
        for found in (after, theirs("llama", dtype=dtype)[2])
    )
    print(f"errors: {error / their_error:.2f} of PyTorch's")
    assert 0 < error < 2 * their_error
    assert losses == pytest.approx(exact_losses, rel=0.01)


@pytest.mark.parametrize(
    "layout", ["--fsdp 2 --pp 2 --microbatches 3", "--cp 2 --tp 2 --microbatches 2"]
)
def test_under_mpirun(layout, tmp_path):
    as_root = ["--allow-run-as-root"] if os.getuid() == 0 else []
    launcher = ["mpirun", "--oversubscribe", *as_root, "-n", 4]
    check("tied", layout, tmp_path, launcher=launcher)
