"""Three steps of every row that trains, against transformers, PEFT and AdamW."""

import functools
import json
import random
import re
import shutil

import numpy as np
import peft
import pytest
import torch
import transformers as hf
from program import call, memplan, relative_error

from . import dense, experts, gemma, latent, multimodal
from .family import VOCABULARY
from .reference import reference
from .test_families import LAYOUTS_A_SEED, SEEDS

ROWS = [
    row for group in (dense, gemma, experts, latent) for row in group.ROWS if row.runs
]
# Training refuses sparse attention.
ROWS = [row for row in ROWS if row.name not in ("deepseek_v32", "glm_moe_dsa")]
# Their towers are not saved, so only their adapters load.
WRAPPERS = [
    row for row in multimodal.ROWS if row.name in ("gemma3", "llama4", "qwen3_vl")
]
IDS = np.random.default_rng(0).integers(0, VOCABULARY, (3, 4, 9))
# An epsilon above the gradients keeps their scale in the update.
ADAMW = {"lr": 0.03, "betas": (0.8, 0.9), "eps": 0.03, "weight_decay": 0.02}
# Below the norm of every first gradient.
MAX_NORM = 0.3
LAYOUTS = [
    "--batch 4",
    "--batch 4 --tp 2",
    "--batch 2 --fsdp 2 --checkpoint selective",
    "--batch 2 --tp 4 --sequence-parallel --fsdp 2",
    "--batch 1 --pp 2 --microbatches 2 --dp 2 --checkpoint full",
    "--batch 4 --cp 2 --arena-budget min",
]
EXPERT_LAYOUTS = [
    "--batch 2 --fsdp 2 --ep 2",
    "--batch 1 --tp 2 --fsdp 2 --dp 2 --ep 4 --checkpoint full",
    "--batch 1 --tp 4 --sequence-parallel --fsdp 2 --ep 2 --pp 2 --microbatches 2",
]
REFUSED = ["per-layer embeddings down a pipeline", "which --mode train cannot do"]
# What is trained, and the flags that say so. PEFT makes the last two's adapters.
METHODS = {
    "full": "",
    "lora": "--lora-rank 3 --lora-alpha 12",
    "adopted": "--lora-rank 2",
    "all_linear": "--lora-rank 2 --lora-targets all-linear",
}
# PEFT leaves their routed experts frozen, whatever `target_modules` says.
FROZEN_EXPERTS = ("gpt_oss", "llama4", "granitemoe", "gemma4")


def adapts_experts(row):
    return row.experts and not row.name.startswith(FROZEN_EXPERTS)


def cases():
    """A row's seeds and methods take its layouts in turn."""
    for row in [*ROWS, *WRAPPERS]:
        layouts = [*LAYOUTS, *(EXPERT_LAYOUTS if row.experts else [])]
        random.Random(row.name).shuffle(layouts)
        for seed in SEEDS:
            for i, method in enumerate(METHODS):
                if method == "full" and row in WRAPPERS:
                    continue
                if method == "all_linear" and not adapts_experts(row):
                    continue
                first = (seed + i) * LAYOUTS_A_SEED
                turns = range(first, first + LAYOUTS_A_SEED)
                for layout in dict.fromkeys(layouts[t % len(layouts)] for t in turns):
                    name = layout.replace("--", "").replace(" ", "_")
                    name = f"{row.name}-{seed}-{method}-{name}"
                    yield pytest.param(row, seed, method, layout, id=name)


def copy_without_dropout(source, folder):
    shutil.copytree(source, folder)
    config = json.loads((folder / "config.json").read_text())
    config |= {key: 0.0 for key in config if key.endswith(("pdrop", "dropout"))}
    (folder / "config.json").write_text(json.dumps(config))


def load(row, folder):
    model, found = getattr(hf, row.auto_class).from_pretrained(
        folder,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    # A shared expert may have no width.
    empty = {name for name, x in model.named_parameters() if x.numel() == 0}
    found["missing_keys"] -= empty
    assert not any(found.values()), found
    return model


def load_adapted(row, base, adapter):
    return peft.PeftModel.from_pretrained(load(row, base), adapter, is_trainable=True)


def save_random_adapter(row, base, folder):
    """On every linear layer of the decoder's layers."""
    model = load(row, base)
    kinds = torch.nn.Linear, hf.Conv1D
    names = [
        name
        for name, part in model.named_modules()
        if type(part) in kinds
        and part.weight.numel() > 0
        and re.match(r"(model|transformer|.*language_model.*)\.(layers|h)\.", name)
        and "router" not in name
    ]
    torch.manual_seed(0)
    config = peft.LoraConfig(
        r=2, lora_alpha=1, target_modules=names, init_lora_weights=False
    )
    peft.get_peft_model(model, config).save_pretrained(folder)
    # PEFT shortens the names, and would then load them as the experts' too.
    file = folder / "adapter_config.json"
    file.write_text(
        json.dumps(json.loads(file.read_text()) | {"target_modules": names})
    )


def save_all_linear_adapter(row, base, folder):
    """On routers and routed experts too."""
    model = load(row, base)
    if any(x.numel() == 0 for x in model.parameters()):
        pytest.skip("PEFT saves invalid factors for a shared expert of no width")
    torch.manual_seed(0)
    config = peft.LoraConfig(
        r=2, lora_alpha=1, target_modules="all-linear", init_lora_weights=False
    )
    peft.get_peft_model(model, config).save_pretrained(folder)


def values(model):
    return {name: x.numpy().copy() for name, x in model.state_dict().items()}


def train_with_torch(model, clips):
    trained = [x for x in model.parameters() if x.requires_grad]
    optimizer, losses = torch.optim.AdamW(trained, **ADAMW), []
    for ids in torch.from_numpy(IDS):
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        if clips:
            norm = torch.nn.utils.clip_grad_norm_(trained, MAX_NORM)
            assert losses or norm > MAX_NORM
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize(("row", "seed", "method", "layout"), list(cases()))
def test_three_steps(row, seed, method, layout, tmp_path):
    config = row.config(seed)
    base, given, start, out = (tmp_path / n for n in ("base", "given", "start", "out"))
    copy_without_dropout(
        reference("results", config, row.auto_class)[0] / "saved", base
    )
    shutil.copytree(base, given)
    makers = {"adopted": save_random_adapter, "all_linear": save_all_linear_adapter}
    if method in makers:
        makers[method](row, base, start)
        shutil.copytree(start, given, dirs_exist_ok=True)

    clips = (seed + len(layout)) % 2 == 0
    flags = f"--mode train --seq {IDS.shape[2]} {layout} {METHODS[method]}"
    flags += f" --clip-grad-norm {MAX_NORM}" if clips else ""
    plan, weights = tmp_path / "p.mplan", tmp_path / "w.safetensors"
    command = ["plan", given, *flags.split(), "--algorithm", "greedy"]
    done = call(*command, "-o", plan, "--weights-out", weights)
    if done.returncode == 2 and any(words in done.stderr for words in REFUSED):
        pytest.skip(done.stderr)
    assert done.returncode == 0, done.stdout + done.stderr
    np.save(tmp_path / "ids.npy", IDS)
    files = [plan, "--weights", weights, "--input", tmp_path / "ids.npy"]
    train = functools.partial(memplan, "train", *files, "--json", "--output-dir")
    if method == "lora":
        train(start, "--lr", 0, "--steps", 1)
    adamw = [f"--{k.replace('_', '-')}={str(v).strip('()')}" for k, v in ADAMW.items()]
    losses = json.loads(train(out, *adamw, "--poison"))["losses"]

    if method == "full":
        shutil.copy(base / "config.json", out)
        model, after = load(row, base), values(load(row, out))
    else:
        model = load_adapted(row, base, start)
        after = values(load_adapted(row, base, out))
    before = values(model)
    assert losses == pytest.approx(train_with_torch(model, clips), rel=1e-4)
    changes = {name: x - before[name] for name, x in values(model).items()}
    # The change of a key's bias is only rounding and decay.
    errors = {
        name: relative_error(after[name] - before[name], change)
        for name, change in changes.items()
        if not np.allclose(after[name] - before[name], change, rtol=0, atol=1e-6)
    }
    assert {name: error for name, error in errors.items() if error > 2e-3} == {}
