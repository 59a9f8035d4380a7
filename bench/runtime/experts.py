"""Prefill and decode of small mixtures of experts, beside transformers."""

import time
from typing import Any

import torch  # type: ignore[import-not-found]
import transformers  # type: ignore[import-not-found]
from decoding import NEW_TOKENS, SHORT_PROMPT, Bench, generate, median_seconds, show

LONG_PROMPT = 512
SHAPE = {
    "vocab_size": 16384,
    "hidden_size": 512,
    "num_hidden_layers": 8,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "eos_token_id": None,
}
# Many narrow experts, and few wide ones. Each model has about 200M parameters.
FAMILIES: dict[str, dict[str, int | str]] = {
    "qwen3_moe": {
        "num_experts": 64,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 256,
    },
    "mixtral": {
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "intermediate_size": 1792,
    },
    # These two also have recurrent mixers.
    "qwen3_next": {
        "num_experts": 64,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 256,
        "linear_num_key_heads": 4,
        "linear_num_value_heads": 8,
    },
    "nemotron_h": {
        "hybrid_override_pattern": "MEMEM*EMEMEM*EME",
        "n_routed_experts": 64,
        "num_experts_per_tok": 6,
        "moe_intermediate_size": 384,
        "moe_shared_expert_intermediate_size": 768,
        "mamba_num_heads": 16,
        "n_groups": 2,
    },
}
DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16}
# The faster of transformers' two ways for a CPU counts.
IMPLEMENTATIONS = ("grouped_mm", "eager")


def peer_seconds(peer: Any) -> tuple[float, float]:
    """Of the long prompt, and of a token that is decoded after the short one."""
    prompt = 100 + torch.arange(LONG_PROMPT)[None]
    with torch.inference_mode():
        prefill = median_seconds(lambda: peer(prompt, logits_to_keep=1), 3)
        result = peer(prompt[:, :SHORT_PROMPT])
        start = time.perf_counter()
        for _ in range(NEW_TOKENS):
            token = result.logits[:, -1:].argmax(-1)
            result = peer(token, past_key_values=result.past_key_values)
    return prefill, (time.perf_counter() - start) / NEW_TOKENS


def time_experts(bench: Bench, family: str) -> None:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SHAPE, **FAMILIES[family])
    peer = transformers.AutoModelForCausalLM.from_config(config).eval()
    folder = bench.folder / family
    peer.save_pretrained(folder)
    print(f"{family}, {peer.num_parameters():,} parameters")
    for name, dtype in DTYPES.items():
        bench.plan(folder, "--mode=decode", f"--dtype={name}", "--seq=2048")
        prefill = generate(bench, LONG_PROMPT, 1)["prefill_seconds"]
        decode = generate(bench, SHORT_PROMPT, NEW_TOKENS + 1)["decode_seconds"]
        peer.to(dtype)
        times = []
        for implementation in IMPLEMENTATIONS:
            peer.set_experts_implementation(implementation)
            times.append(peer_seconds(peer))
        rows = {f"first token of {LONG_PROMPT}": prefill}
        rows["a decoded token"] = decode / NEW_TOKENS
        for i, (what, ours) in enumerate(rows.items()):
            theirs = min(each[i] for each in times)
            remark = f"{ours / theirs:.2f} of transformers' {1000 * theirs:.1f} ms"
            show(f"{name}: {what}", ours, remark)
