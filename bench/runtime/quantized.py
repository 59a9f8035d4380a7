"""Latency of int8 models on memplan's CPU backend, beside LiteRT and ONNX Runtime.

They take turns, as in beside_onnxruntime.py. A ratio is memplan's time from one
format over that of the faster peer. An error is the largest difference from
the peer that read the same file, over its largest magnitude: each rounds in its
own way, and random weights magnify that.

Needs ai-edge-litert, and what beside_onnxruntime.py needs.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np  # type: ignore[import-not-found]
from ai_edge_litert.interpreter import Interpreter  # type: ignore[import-not-found]
from beside_onnxruntime import (
    HERE,
    add_options,
    error_of,
    export,
    plan,
    print_row,
    race,
)

CASES = "mobilenet_v2:1:224 mnasnet1_0:1:224 resnet18:1:224 resnet50:1:224"
FORMATS = (".tflite", ".onnx")
TOLERANCE = 0.25


def models_of(case: str, folder: Path) -> list[Path]:
    if case.endswith(".tflite"):
        return [Path(case)]
    export([case], folder)
    paths = [folder / case / f"int8{suffix}" for suffix in FORMATS]
    if not paths[-1].exists():
        script = HERE / "quantize_models.py"
        subprocess.check_output([sys.executable, script, folder / case])
    return [path for path in paths if path.exists()]


def input_of(model: Path, scratch: Path) -> Path:
    if model.suffix == ".onnx":
        return model.with_name("input.npy")
    port = Interpreter(str(model)).get_input_details()[0]
    noise = np.random.default_rng(0).normal(0, 25, port["shape"])
    np.save(
        scratch / "input.npy", (noise + port["quantization"][1]).astype(port["dtype"])
    )
    return scratch / "input.npy"


def compare(case: str, scratch: Path, args: argparse.Namespace) -> float:
    """Prints one case's rows. Returns its largest error."""
    models = models_of(case, args.keep or scratch)
    entries = []
    for model in models:
        planned = scratch / f"{model.suffix[1:]}.plan"
        plan(model, planned, args, "--runtime", "memplan")
        given = input_of(model, scratch)
        entries += [(model, given), (planned, given)]
    worst = 0.0
    for threads in args.threads:
        results = race(entries, threads, args)
        peers, ours = results[::2], results[1::2]
        best = min(peer.seconds for peer in peers)
        absent = ["-"] * (len(FORMATS) - len(models))
        times = [f"{1e3 * peer.seconds:.3f}" for peer in peers]
        ratios = [f"{own.seconds / best:.2f}" for own in ours]
        if models[0].suffix == FORMATS[0]:
            cells = [*times, *absent, *ratios, *absent]
        else:
            cells = [*absent, *times, *absent, *ratios]
        error = max(map(error_of, ours, peers))
        print_row(Path(case).name, threads, *cells, f"{error:.2f}")
        worst = max(worst, error)
    return worst


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "cases", nargs="*", default=CASES.split(), help="MODEL:BATCH:SIZE or a .tflite"
    )
    add_options(parser)
    args = parser.parse_args()
    peers = ("LiteRT, ms", "ONNX Runtime, ms")
    print_row("Case", "Threads", *peers, *(f"Ratio, {f}" for f in FORMATS), "Error")
    print_row("---", *["--:"] * 6)
    with tempfile.TemporaryDirectory() as scratch:
        error = max(compare(case, Path(scratch), args) for case in args.cases)
    if error <= TOLERANCE:
        return 0
    print(f"an error is above {TOLERANCE}", file=sys.stderr)
    return 1


if __name__ == "__main__":
    sys.exit(main())
