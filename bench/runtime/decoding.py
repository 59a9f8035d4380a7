"""Decoding in bf16 against the bandwidth, beside transformers and llama.cpp."""

import json
import statistics
import subprocess
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import memplan
import numpy as np  # type: ignore[import-not-found]
import torch  # type: ignore[import-not-found]
import transformers  # type: ignore[import-not-found]

NEW_TOKENS = 64
SHORT_PROMPT = 8
BANDWIDTH_GOAL = 0.7
# How llama.cpp spells the parts of a checkpoint's names.
GGUF_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "model.layers": "blk",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{x}_proj": f"attn_{x}" for x in "qkv"},
    **{f"mlp.{x}_proj": f"ffn_{x}" for x in ("gate", "up", "down")},
}


@dataclass
class Bench:
    program: Path
    folder: Path
    threads: int

    @property
    def files(self) -> list[Any]:
        return [self.folder / "plan", "--weights", self.folder / "weights"]

    def command(self, *arguments: object) -> dict[str, Any]:
        """Its JSON, with the whole process's time as `seconds`."""
        words = ["env", f"OMP_NUM_THREADS={self.threads}", self.program, *arguments]
        start = time.perf_counter()
        text = subprocess.check_output([*map(str, words), "--json"])
        return {**json.loads(text), "seconds": time.perf_counter() - start}

    def plan(self, model: Path, *flags: object) -> dict[str, Any]:
        plan, _, weights = self.files
        return self.command("plan", model, "-o", plan, "--weights-out", weights, *flags)

    def load(self) -> memplan.Model:
        return memplan.load(self.files[0], self.files[2], threads=self.threads)


def median_seconds(work: Callable[[], object], count: int = 5) -> float:
    """After a call to warm up."""
    times = []
    for _ in range(count + 1):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def show(what: str, seconds: float, remark: str = "") -> None:
    print(f"  {what:<46}{1000 * seconds:10.3f} ms  {remark}".rstrip(), flush=True)


def read_bandwidth(size_bytes: int, threads: int) -> float:
    """The better of one stream for each thread, and of a product that reads several."""
    matrix = np.ones((size_bytes // 16384, 4096), np.float32)
    parts = np.array_split(matrix.view(np.int32), threads)
    with ThreadPoolExecutor(threads) as pool:
        streamed = median_seconds(lambda: list(pool.map(np.max, parts)), 15)
    rows, vector = torch.from_numpy(matrix), torch.ones(4096)
    return int(matrix.nbytes) / min(streamed, median_seconds(lambda: rows @ vector, 15))


def generate(bench: Bench, length: int, new_tokens: int) -> dict[str, Any]:
    """The median of three runs of the command, each with one prompt."""
    prompt = ",".join(str(100 + i) for i in range(length))
    flags = ["--prompt", prompt, "--max-new-tokens", new_tokens]
    runs = [bench.command("generate", *bench.files, *flags) for _ in range(3)]
    keys = ("prefill_seconds", "decode_seconds")
    return {key: statistics.median(run[key] for run in runs) for key in keys}


def write_gguf(peer: Any, path: Path) -> None:
    """For timing only: it has no vocabulary, and its heads are not permuted."""
    import gguf  # type: ignore[import-not-found]

    config, writer = peer.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    for name, weight in peer.named_parameters():
        for ours, theirs in GGUF_NAMES.items():
            name = name.replace(ours, theirs)
        if weight.dim() == 1:
            writer.add_tensor(name, weight.detach().float().numpy())
        else:
            bits = weight.detach().view(torch.uint8).numpy()
            writer.add_tensor(name, bits, raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def time_llama_cpp(bench: Bench, peer: Any, llama_bench: Path) -> None:
    path = bench.folder / "model.gguf"
    write_gguf(peer, path)
    words = [llama_bench, "-m", path, "-t", bench.threads, "-ngl", 0, "-r", 3]
    words += ["-p", SHORT_PROMPT, "-n", NEW_TOKENS, "-o", "json"]
    text = subprocess.check_output(list(map(str, words)), stderr=subprocess.DEVNULL)
    prompt, tokens = (statistics.median(row["samples_ns"]) for row in json.loads(text))
    show("llama.cpp: first token", prompt / 1e9)
    show("llama.cpp: a decoded token", tokens / 1e9 / NEW_TOKENS)


def time_decoding(bench: Bench, model: Path, llama_bench: Path | None) -> None:
    report = bench.plan(model, "--mode=decode", "--dtype=bf16", "--seq=2048")
    bandwidth = read_bandwidth(report["weight_bytes"], bench.threads)
    print(f"Decoding; memory reads at {bandwidth / 1e9:.1f} GB/s")
    times = generate(bench, SHORT_PROMPT, NEW_TOKENS + 1)
    token = times["decode_seconds"] / NEW_TOKENS
    share = report["weight_bytes"] / token / bandwidth
    show("a decoded token", token, f"{share:.0%} of that; goal {BANDWIDTH_GOAL:.0%}")
    show(f"first token of {SHORT_PROMPT}, in a new process", times["prefill_seconds"])
    with bench.load() as loaded:
        ids = np.full(loaded.inputs()[0].shape, 100)

        def prefill(length: int) -> float:
            inputs = [ids, np.array([0]), np.array([length])]
            return median_seconds(lambda: loaded.run(inputs), 3)

        for length in (SHORT_PROMPT, 100, 512):
            show(f"first token of {length}, from Python", prefill(length))

    peer = transformers.AutoModelForCausalLM.from_pretrained(model, dtype="bfloat16")
    with torch.inference_mode():
        for length in (SHORT_PROMPT, 512):
            prompt = torch.full((1, length), 100)
            seconds = median_seconds(lambda x=prompt: peer(x, logits_to_keep=1), 3)  # type: ignore[misc]
            show(f"transformers: first token of {length}", seconds)
        cache = peer(prompt[:, :SHORT_PROMPT]).past_key_values
        step = median_seconds(lambda: peer(prompt[:, :1], past_key_values=cache), 15)
        show("transformers: a decoded token", step)
    if llama_bench:
        time_llama_cpp(bench, peer, llama_bench)

    for flags in (["--seq=2048", "--batch=8"], ["--seq=32768"]):
        bench.plan(model, "--mode=decode", "--dtype=bf16", *flags)
        times = generate(bench, SHORT_PROMPT, 17)
        show(f"{flags[-1]}: first token of {SHORT_PROMPT}", times["prefill_seconds"])
        show(f"{flags[-1]}: a decoded token", times["decode_seconds"] / 16)
