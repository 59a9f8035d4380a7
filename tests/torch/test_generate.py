"""A real model's greedy tokens, against transformers: a 270 MB download."""

import json
import os
import subprocess

import pytest
import torch
import transformers as hf
from huggingface_hub import snapshot_download
from program import MEMPLAN, memplan

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = ["The capital of France is", "Once upon a time", "def add(a, b):\n    return"]
NEW_TOKENS = 6
RANKS = {"": 1, "--tp 3": 3, "--cp 2": 2, "--pp 2 --lanes 2": 2}


@pytest.fixture(scope="module")
def folder():
    return snapshot_download(NAME, allow_patterns=["config.json", "*.safetensors"])


@pytest.fixture(scope="module")
def examples():
    """Each prompt, and the tokens that follow it alone."""
    model = hf.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    tokenizer = hf.AutoTokenizer.from_pretrained(NAME)
    pairs = []
    for text in TEXTS:
        inputs = tokenizer(text, return_tensors="pt")
        ids = model.generate(
            **inputs, do_sample=False, max_new_tokens=NEW_TOKENS, eos_token_id=None
        )[0].tolist()
        length = inputs.input_ids.shape[1]
        pairs.append((ids[:length], ids[length:]))
    return pairs


@pytest.mark.parametrize("layout", RANKS)
def test_tokens_are_transformers(layout, folder, examples, tmp_path):
    plan, weights = tmp_path / "p.mplan", tmp_path / "w.safetensors"
    flags = f"--mode decode --dtype f32 --seq 16 --prefill-chunk 4 --batch 2 {layout}"
    memplan("plan", folder, "-o", plan, "--weights-out", weights, *flags.split())
    command = [MEMPLAN, "generate", plan, "--weights", weights, "--json"]
    command += ["--max-new-tokens", NEW_TOKENS]
    command += [f"--prompt={prompt}" for prompt, _ in examples]
    launchers = {"threads": []}
    if RANKS[layout] > 1:
        as_root = ["--allow-run-as-root"] if os.getuid() == 0 else []
        launchers["mpi"] = ["mpirun", "--oversubscribe", *as_root, "-n", RANKS[layout]]
    for transport, launcher in launchers.items():
        words = [str(word) for word in launcher + command]
        report = json.loads(subprocess.check_output(words))
        assert report["transport"] == transport
        got = [output["tokens"] for output in report["outputs"]]
        assert got == [tokens for _, tokens in examples]
    weights.unlink()
