"""The default tests' reference, types and shards, against transformers.

families/ compares each family's options.
"""

import json
import sys

import numpy as np
import pytest
import torch
import transformers as hf
from program import ROOT, memplan, relative_error

sys.path.append(str(ROOT / "tests" / "cli"))
import llama_files
import llama_reference

SEQ = 23
ORIGINAL = {"original_max_position_embeddings": 16}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL}
SLIDING = {"use_sliding_window": True, "sliding_window": 5}
MIXED = {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}


def scaled(kind, **keys):
    return {"rope_scaling": {"rope_type": kind, **keys}}


MODELS = {
    "llama": ("llama", {}),
    "tied": ("llama", {"tie_word_embeddings": True}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "one_kv_head": ("llama", {"num_key_value_heads": 1}),
    "linear": ("llama", scaled("linear", factor=3.0)),
    "llama3": ("llama", scaled("llama3", **LLAMA3)),
    "mistral": ("mistral", {"sliding_window": 5}),
    "mistral_unwindowed": ("mistral", {"sliding_window": None}),
    "ministral": ("mistral", {"sliding_window": 5, **MIXED}),
    "qwen2": ("qwen2", {"sliding_window": 5, "max_window_layers": 0}),
    "qwen2_windows": ("qwen2", {"max_window_layers": 1, **SLIDING}),
    "qwen3": ("qwen3", {"attention_bias": True}),
    "qwen3_windows": ("qwen3", SLIDING | MIXED),
}
LAYOUTS = [
    "",
    "--tp 4",
    "--cp 3",
    "--pp 2 --stage-layers 1,2",
    "--tp 2 --sequence-parallel --cp 2 --pp 3",
]
IDS = np.random.default_rng(0).integers(0, 37, (2, SEQ))


def write(name, folder):
    family, changes = MODELS[name]
    config = llama_files.config(family, head_dim=8, num_hidden_layers=3, **changes)
    return config, llama_files.write(folder, config)


def theirs(folder, dtype=torch.float32):
    model = hf.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    with torch.no_grad():
        return model(torch.from_numpy(IDS)).logits.float().numpy()


def ours(folder, flags, batch=2):
    plan, weights, ids = (folder / n for n in ("p.mplan", "w.safetensors", "x.npy"))
    sizes = ["--batch", batch, "--seq", SEQ, *flags.split()]
    memplan("plan", folder, *sizes, "-o", plan, "--weights-out", weights)
    np.save(ids, IDS)
    memplan("run", plan, "--weights", weights, "--input", ids, "--output-dir", folder)
    return np.load(folder / "output_0.npy").astype(np.float32)


@pytest.mark.parametrize("name", MODELS)
def test_the_default_tests_reference(name, tmp_path):
    config, weights = write(name, tmp_path)
    logits = [llama_reference.logits(config, weights, row) for row in IDS.tolist()]
    assert relative_error(np.float32(logits), theirs(tmp_path)) < 2e-5


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_narrow_types_round_no_worse_than_transformers(dtype, layout, tmp_path):
    write("qwen3_windows", tmp_path)
    exact = theirs(tmp_path)
    error = np.abs(ours(tmp_path, f"--dtype {dtype} {layout}") - exact).mean()
    assert 0 < error < 1.5 * np.abs(theirs(tmp_path, dtype) - exact).mean()


@pytest.mark.parametrize(
    "flags", ["--dp 2", "--dp 2 --dtype f64", "--dp 2 --weight-dtype bf16"]
)
def test_other_flags(flags, tmp_path):
    write("qwen3", tmp_path)
    assert relative_error(ours(tmp_path, flags, batch=1), theirs(tmp_path)) < 2e-5


@pytest.mark.parametrize("name", ["tied", "ministral", "llama3", "qwen3_windows"])
def test_a_folder_that_transformers_saved_in_shards(name, tmp_path):
    write(name, tmp_path / "first")
    model = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "first")
    model.save_pretrained(tmp_path, max_shard_size="10KB")
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    assert len(set(index["weight_map"].values())) > 2
    assert relative_error(ours(tmp_path, "--tp 2"), theirs(tmp_path)) < 2e-5
