"""Llama 3.2 1B's shape in bf16, from a Hugging Face folder, beside transformers."""

import json
import statistics
from collections.abc import Iterator
from typing import Any

import numpy as np  # type: ignore[import-not-found]
import torch  # type: ignore[import-not-found]
import transformers  # type: ignore[import-not-found]
from harness import TIMED_RUNS, WARM_UP_RUNS, Bench, Cost, Outcome, describe, judge

PROMPTS = 32
NEW_TOKENS = 64
LEARNING_RATE = 1e-4


def llama(bench: Bench) -> tuple[Any, Any]:
    """The model, and one row of 2,048 tokens."""
    toy = bench.toy
    config = transformers.LlamaConfig(
        vocab_size=256 if toy else 128256,
        hidden_size=64 if toy else 2048,
        intermediate_size=128 if toy else 8192,
        num_hidden_layers=2 if toy else 16,
        num_attention_heads=4 if toy else 32,
        num_key_value_heads=2 if toy else 8,
        max_position_embeddings=4096,
        tie_word_embeddings=True,
    )
    torch.manual_seed(0)
    with torch.device(bench.device):
        model = transformers.LlamaForCausalLM(config).to(torch.bfloat16).eval()
        return model, torch.randint(config.vocab_size, (1, 32 if toy else 2048))


def reload(bench: Bench, dtype: Any) -> Any:
    """Casting a model would also round its table of RoPE frequencies."""
    folder = bench.folder / "model"
    model = transformers.LlamaForCausalLM.from_pretrained(folder, dtype=dtype)
    return model.to(bench.device)


def eager_inference(bench: Bench, ids: Any) -> tuple[Cost, Cost, Any]:
    """Of prefill and of a decoded token, and the former's logits."""
    model = reload(bench, torch.bfloat16)

    def step(tokens: Any, cache: Any = None) -> tuple[Any, Any]:
        result = model(tokens, past_key_values=cache, logits_to_keep=1)
        token = result.logits.argmax(-1)
        # Both sides hand each token to the host.
        token.item()
        return token, result

    prefill = bench.eager(lambda: step(ids))
    token, result = step(ids)

    def decode() -> None:
        nonlocal token
        token, _ = step(token, result.past_key_values)

    # A request's peak is that of its prefill.
    seconds = bench.eager(decode, NEW_TOKENS - WARM_UP_RUNS).seconds
    return prefill, Cost(seconds, prefill.device_mib), result.logits


def inference(bench: Bench, ids: Any) -> Iterator[Outcome]:
    eager_prefill, eager_decode, eager_logits = eager_inference(bench, ids)
    length = ids.shape[1]
    sizes = ["--seq", length + NEW_TOKENS, "--prefill-chunk", length]
    bench.plan("model", "--mode", "decode", *sizes)
    (bench.folder / "prompts").write_text(json.dumps(ids.tolist() * PROMPTS))
    asked = ["--prompts", "prompts", "--max-new-tokens", NEW_TOKENS]
    report, mib = bench.run("generate", *asked)
    inputs = []
    for name, values in ("ids", ids.cpu()), ("positions", [0]), ("lengths", [length]):
        np.save(bench.folder / name, np.asarray(values))
        inputs += ["--input", f"{name}.npy"]
    bench.run("run", "--entry", "prefill", *inputs, "--output-dir", "out")

    # With random weights many logits are nearly tied, so a token is right if
    # the model in f32 finds it nearly the best after the same earlier ones.
    tokens = torch.tensor([report["outputs"][-1]["tokens"]], device=bench.device)
    whole = torch.cat([ids, tokens[:, :-1]], 1)
    logits = reload(bench, torch.float32)(whole, logits_to_keep=NEW_TOKENS).logits
    ours = np.load(bench.folder / "out" / "output_0.npy")
    passed, accuracy = judge(ours, eager_logits, logits[:, :1], 2e-2)
    cost = Cost(report["prefill_seconds"] / report["prefill_calls"], mib)
    yield Outcome("prefill", passed, [*describe(cost, eager_prefill, 1.0), accuracy])

    best = logits.max(-1).values
    gap = float(((best - logits.gather(-1, tokens[..., None])[..., 0]) / best).max())
    cost = Cost(report["decode_seconds"] / report["decode_calls"], mib)
    accuracy = (
        f"{len(tokens.unique())} different tokens, each within {gap:.1e} of the best"
    )
    yield Outcome("decode", gap < 5e-2, [*describe(cost, eager_decode, 0.5), accuracy])

    profile, _ = bench.run("profile")
    decode, _ = bench.run("profile", "--entry", "decode")
    measured, planned = profile["measured_bytes"], profile["arena_bytes"]
    lines = [
        f"measured peak {measured:,} of {planned:,} bytes",
        f"a token is {decode['graph_launches']} launches in {decode['graphs']} graph",
        f"workspace {profile['workspace_bytes']:,} bytes; device {profile['device']}",
    ]
    yield Outcome("profile", measured == planned, lines)


def eager_training(bench: Bench, ids: Any) -> tuple[Cost, list[float]]:
    """As memplan trains: f32 weights and AdamW, and products in bf16."""
    model = reload(bench, torch.float32).train()
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)
    losses = []

    def step() -> None:
        with torch.autocast(bench.device, torch.bfloat16):
            loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())

    return bench.eager(step), losses


def training(bench: Bench, ids: Any) -> Outcome:
    eager, wanted = eager_training(bench, ids)
    bench.release()
    np.save(bench.folder / "ids", ids.cpu().numpy())
    bench.plan("model", "--mode", "train", "--seq", ids.shape[1])
    steps = ["--steps", WARM_UP_RUNS + TIMED_RUNS, "--lr", LEARNING_RATE]
    report, mib = bench.run("train", "--input", "ids.npy", *steps)
    cost = Cost(statistics.median(report["step_seconds"][WARM_UP_RUNS:]), mib)
    # Later steps drift apart, as any two roundings do.
    pairs = list(zip(report["losses"], wanted, strict=True))[:4]
    losses = "losses " + ", ".join(f"{a:.3f} (eager {b:.3f})" for a, b in pairs)
    passed = all(abs(a - b) < 1e-2 * b for a, b in pairs)
    return Outcome("train", passed, [*describe(cost, eager, 1.0), losses])


def compare(bench: Bench) -> Iterator[Outcome]:
    model, ids = llama(bench)
    model.save_pretrained(bench.folder / "model")
    del model
    bench.release()
    with torch.no_grad():
        yield from inference(bench, ids)
    yield training(bench, ids)
