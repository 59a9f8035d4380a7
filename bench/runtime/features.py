"""Times decoding, training, loading, calls and `profile` on the CPU.

Each is timed through the command and through the Python package, which shares its
code with memplan/serve.h. A missed goal is only reported.

Needs the package, PyTorch, transformers and ml_dtypes; and gguf for llama.cpp.
"""

import argparse
import statistics
import tempfile
from functools import partial
from pathlib import Path

import numpy as np  # type: ignore[import-not-found]
import torch  # type: ignore[import-not-found]
import transformers  # type: ignore[import-not-found]
from decoding import Bench, median_seconds, show, time_decoding
from experts import FAMILIES, time_experts

ROOT = Path(__file__).resolve().parents[2]
# Hidden size, layers, rows and tokens.
LLAMAS = ((64, 2, 2, 32), (384, 4, 4, 256))


def time_training(bench: Bench, hidden: int, layers: int, rows: int, seq: int) -> None:
    config = transformers.LlamaConfig(
        vocab_size=16 * hidden,
        hidden_size=hidden,
        intermediate_size=3 * hidden,
        num_hidden_layers=layers,
        num_attention_heads=max(hidden // 64, 2),
        num_key_value_heads=2,
        use_cache=False,
    )
    peer = transformers.LlamaForCausalLM(config)
    peer.save_pretrained(bench.folder / "llama")
    ids = torch.randint(config.vocab_size, (rows, seq))
    np.save(bench.folder / "ids.npy", ids.numpy())
    print(f"Training {peer.num_parameters():,} parameters on {rows} x {seq} tokens")
    optimizer = torch.optim.AdamW(peer.parameters(), fused=True)

    def eager_step(dtype: str) -> None:
        with torch.autocast("cpu", enabled=dtype == "bf16"):
            loss = peer(ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    for dtype in ("f32", "bf16"):
        sizes = [f"--batch={rows}", f"--seq={seq}", f"--dtype={dtype}"]
        bench.plan(bench.folder / "llama", "--mode=train", *sizes)
        inputs = ["--input", bench.folder / "ids.npy", "--steps=5"]
        report = bench.command("train", *bench.files, *inputs)
        ours = statistics.median(report["step_seconds"][1:])
        theirs = median_seconds(partial(eager_step, dtype), 4)
        show(f"a step in {dtype}", ours, f"{ours / theirs:.2f} of PyTorch eager's")


def time_export(bench: Bench, model: Path) -> None:
    print(model)
    given = model.with_name("input.npy")
    flags = [*bench.files, "--input", given, "--output-dir", bench.folder / "out"]
    for name, options in (("min", ["--arena-budget=min"]), ("default", [])):
        planned = bench.plan(model, *options)
        show(f"plan, {name}", planned["seconds"], f"arena {planned['arena_bytes']:,}")
        call = bench.command("run", *flags, "--repeat=9")["run_seconds"]
        show(f"a call, {name}", call)
    show("run, the whole process", bench.command("run", *flags)["seconds"])
    profiled = bench.command("profile", *flags)["seconds"]
    show("profile, the whole process", profiled, f"{profiled / call:.0f} calls")
    loading = median_seconds(bench.load)
    show("Python: load", loading, f"{planned['weight_bytes']:,} bytes of weights")
    x = np.load(given)
    show("Python: load and a first call", median_seconds(lambda: bench.load()(x)))
    with bench.load() as loaded:
        show("Python: a call", median_seconds(lambda: loaded(x), 9))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--memplan", type=Path, default=ROOT / "build" / "bin" / "memplan")
    add("--threads", type=int, default=2)
    add("--decoder", type=Path, help="a Hugging Face folder, such as SmolLM2-135M's")
    add("--llama-bench", type=Path, help="llama.cpp's program of that name")
    add("--experts", action="store_true", help="time small mixtures of experts")
    add("--train", action="store_true", help="time two small Llamas' steps")
    add("exports", type=Path, nargs="*", help="models, each with input.npy beside it")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(arguments.memplan, Path(folder), arguments.threads)
        if arguments.decoder:
            time_decoding(bench, arguments.decoder, arguments.llama_bench)
        for family in FAMILIES if arguments.experts else ():
            time_experts(bench, family)
        for sizes in LLAMAS if arguments.train else ():
            time_training(bench, *sizes)
        for model in arguments.exports:
            time_export(bench, model)


if __name__ == "__main__":
    main()
