"""Sizes, logits and tokens of every row, on one rank and under other layouts."""

import json
import os
import random
import re

import numpy as np
import pytest
from program import call, memplan, relative_error
from safetensors.numpy import load_file

from . import dense, experts, gemma, hybrids, latent, multimodal
from .family import SEQ
from .reference import reference

GROUPS = [dense, gemma, experts, latent, hybrids, multimodal]
ROWS = [row for group in GROUPS for row in group.ROWS]
SEEDS = range(int(os.environ.get("MEMPLAN_FAMILY_SEEDS", "4")))
LAYOUTS_A_SEED = int(os.environ.get("MEMPLAN_FAMILY_LAYOUTS", "3"))

LAYOUTS = [
    "--tp 2",
    "--tp 4",
    "--pp 2",
    "--dp 2",
    "--cp 3",
    "--tp 2 --sequence-parallel",
    "--arena-budget min",
    "--tp 2 --sequence-parallel --cp 2 --pp 2",
]
EXPERT_LAYOUTS = [
    "--tp 2 --ep 2",
    "--dp 2 --ep 2",
    "--tp 2 --dp 2 --ep 4",
    "--tp 4 --sequence-parallel --ep 2 --pp 2",
]
DECODE_LAYOUTS = ["--lanes 2", "--pp 2 --lanes 2"]


def cases(more_layouts=()):
    """A row's seeds take its layouts in turn, and its two forms of folder."""
    for row in ROWS:
        if not row.runs:
            continue
        layouts = [*LAYOUTS, *(EXPERT_LAYOUTS if row.experts else []), *more_layouts]
        random.Random(row.name).shuffle(layouts)
        for seed in SEEDS:
            turns = range(seed * LAYOUTS_A_SEED, (seed + 1) * LAYOUTS_A_SEED)
            chosen = dict.fromkeys(layouts[turn % len(layouts)] for turn in turns)
            for i, layout in enumerate(["", *chosen]):
                form = ["saved", "given"][(seed + i) % 2]
                name = layout.replace("--", "").replace(" ", "_") or "alone"
                yield pytest.param(
                    row, seed, form, layout, id=f"{row.name}-{seed}-{form}-{name}"
                )


def plan(row, seed, form, flags, tmp_path):
    """The reference's folder and facts, and the arguments that run the plan.

    Nothing, after checking the message, if the row says that `flags` are refused.
    """
    config = row.config(seed)
    folder, facts = reference("results", config, row.auto_class)
    output, weights = tmp_path / "p.mplan", tmp_path / "w.safetensors"
    rows = 1 if "--dp" in flags else 2
    command = ["plan", folder / form, "--seq", SEQ, "--batch", rows, *flags.split()]
    command += ["-o", output, "--weights-out", weights]
    print("memplan", *command)
    if refused := row.refusals(config, flags):
        done = call(*command)
        assert done.returncode == 2, done.stdout + done.stderr
        assert any(flag in done.stderr for flag in refused), done.stderr
        return None
    memplan(*command)
    return folder, facts, [output, "--weights", weights]


def weight_values(folder, *flags):
    flags += ("--seq", 16, "--dtype", "f32", "--weight-dtype", "f32", "--alignment", 4)
    return json.loads(memplan("plan", folder, *flags, "--json"))["weight_bytes"] / 4


def check_weight_bytes(folder, facts):
    """A plan also holds tables such as RoPE's, which transformers has as buffers."""
    assert 0 <= weight_values(folder) - facts["parameters"] <= facts["buffers"] + 64


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.name)
def test_defaults(row):
    config = {"model_type": row.model_type} | row.defaults
    folder, facts = reference("sizes", config, row.auto_class)
    check_weight_bytes(folder / "given", facts)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.name)
def test_weight_bytes(row, seed):
    config = row.config(seed)
    for function in ["sizes", "results"] if row.runs else ["sizes"]:
        folder, facts = reference(function, config, row.auto_class)
        for path in folder.glob("*/config.json"):
            check_weight_bytes(path.parent, facts)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("row", multimodal.ROWS, ids=lambda row: row.name)
def test_towers_are_counted_exactly(row, seed):
    config = row.config(seed)
    alone = reference("sizes", config, row.auto_class)[0] / "given"
    saved = reference("results", config, row.auto_class)[0] / "saved"
    tensors = load_file(saved / "model.safetensors")
    words = re.compile("vision|visual|audio|projector")
    values = sum(x.size for name, x in tensors.items() if words.search(name))
    for folder in (alone, saved):
        assert weight_values(folder) - weight_values(folder, "--text-only") == values


@pytest.mark.parametrize(("row", "seed", "form", "layout"), list(cases()))
def test_logits(row, seed, form, layout, tmp_path):
    if planned := plan(row, seed, form, f"--mode forward {layout}", tmp_path):
        folder, _, files = planned
        memplan("run", *files, "--input", folder / "ids.npy", "--output-dir", tmp_path)
        ours = np.load(tmp_path / "output_0.npy")
        assert relative_error(ours, np.load(folder / "logits.npy")) < 1e-4


@pytest.mark.parametrize(("row", "seed", "form", "layout"), list(cases(DECODE_LAYOUTS)))
def test_tokens(row, seed, form, layout, tmp_path):
    """There are more prompts than rows, so rows are used again."""
    flags = f"--mode decode --prefill-chunk {3 + seed % 3} {layout}"
    if planned := plan(row, seed, form, flags, tmp_path):
        _, facts, files = planned
        asked = [f"--prompt={prompt}" for prompt in facts["prompts"]]
        asked += ["--max-new-tokens", max(map(len, facts["tokens"]))]
        outputs = json.loads(memplan("generate", *files, *asked, "--json"))["outputs"]
        pairs = zip(outputs, facts["tokens"], strict=True)
        ours = [output["tokens"][: len(tokens)] for output, tokens in pairs]
        assert ours == facts["tokens"]
