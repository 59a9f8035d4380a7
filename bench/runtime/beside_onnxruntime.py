"""Latency and memory of memplan's CPU backend, beside ONNX Runtime's.

Each runtime has a process of its own, and they take turns. An error is the
largest difference from ONNX Runtime's output, over that output's largest
magnitude. A large error is a failure; a missed goal is only reported.

Needs PyTorch, torchvision, transformers, onnxscript and onnxruntime.
"""

import argparse
import json
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np  # type: ignore[import-not-found]

HERE = Path(__file__).resolve().parent
# As export_models.py takes them: a model, a batch and a size.
CASES = """
    mobilenet_v2:1:224 mobilenet_v2:8:96 mobilenet_v3_small:1:224
    mobilenet_v3_large:1:224 mnasnet1_0:1:224 shufflenet_v2_x1_0:1:224
    efficientnet_b0:1:224 squeezenet1_1:1:224 regnet_y_400mf:1:224 googlenet:1:224
    resnet18:1:224 resnet18:8:64 resnet50:1:224 densenet121:1:224
    convnext_tiny:1:224 unet:1:256 vit_tiny:1:224 minilm:1:16 minilm:8:128
    bert:1:128 gpt2:1:256 whisper_encoder:1:3000
"""
SOURCES = ("pt2", "onnx")
MIB = 1 << 20
TOLERANCE = 1e-4
MEAN_GOAL = 0.85
WORST_GOAL = 1.1
# Idle threads spin for a while, and would slow whoever runs next.
PAUSE_SECONDS = 0.03


@dataclass
class Result:
    seconds: float
    output: Path
    peak_bytes: int
    arena_bytes: int = 0
    workspace_bytes: int = 0


def export(cases: list[str], folder: Path) -> None:
    """Skips those that the folder has from an earlier run."""
    missing = [case for case in cases if not (folder / case / "input.npy").exists()]
    if missing:
        command = [sys.executable, str(HERE / "export_models.py"), str(folder)]
        subprocess.check_output(command + missing)


def plan(model: Path, to: Path, args: argparse.Namespace, *flags: str) -> None:
    command = [args.build / "bin" / "memplan", "plan", model, "-o", to, *flags]
    command += ["--weights-out", to.with_suffix(".safetensors")]
    subprocess.check_output(command + shlex.split(args.flags))


def race(
    entries: list[tuple[Path, Path]], threads: int, args: argparse.Namespace
) -> list[Result]:
    """An entry is a model and its input. The outputs go beside the last model."""
    outputs = [entries[-1][0].with_name(f"output_{i}.npy") for i in range(len(entries))]

    def start(entry: tuple[Path, Path], output: Path) -> subprocess.Popen[str]:
        arguments = (*entry, output, str(threads), args.build / "lib")
        return subprocess.Popen(
            [sys.executable, HERE / "contender.py", *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def take_turn(process: subprocess.Popen[str]) -> float:
        assert process.stdin and process.stdout
        time.sleep(PAUSE_SECONDS)
        print(file=process.stdin, flush=True)
        return float(process.stdout.readline() or sys.exit("a runtime failed"))

    processes = list(map(start, entries, outputs))
    # The first round warms up, and waits for all to load.
    rounds = [list(map(take_turn, processes)) for _ in range(1 + args.turns)][1:]
    return [
        Result(
            statistics.median(times[i] for times in rounds),
            outputs[i],
            **json.loads(process.communicate()[0]),
        )
        for i, process in enumerate(processes)
    ]


def error_of(ours: Result, theirs: Result) -> float:
    output, reference = (np.load(x.output).astype(float) for x in (ours, theirs))
    if output.shape != reference.shape or not np.isfinite(output).all():
        return float("inf")
    return float(np.abs(output - reference).max() / np.abs(reference).max())


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def compare(folder: Path, args: argparse.Namespace) -> tuple[list[float], float]:
    """Prints one case's row. Returns its time ratios and its largest error."""
    cells: list[str] = []
    ratios: list[float] = []
    error = 0.0
    with tempfile.TemporaryDirectory() as temporary:
        plans = [Path(temporary) / f"{source}.plan" for source in args.sources]
        for path in plans:
            plan(folder / f"model.{path.stem}", path, args)
        entries = [(x, folder / "input.npy") for x in (folder / "model.onnx", *plans)]
        for threads in args.threads:
            theirs, *ours = race(entries, threads, args)
            own = [result.seconds / theirs.seconds for result in ours]
            cells += [f"{1e3 * theirs.seconds:.2f}", ", ".join(f"{r:.2f}" for r in own)]
            ratios += own
            error = max(error, *(error_of(result, theirs) for result in ours))
    peak_bytes = max(result.peak_bytes for result in ours)
    arena_bytes = max(result.arena_bytes for result in ours)
    memory = f"{peak_bytes / MIB:.0f} / {theirs.peak_bytes / MIB:.0f}"
    print_row(folder.name, *cells, memory, f"{arena_bytes / MIB:.1f}", f"{error:.0e}")
    return ratios, error


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--turns", type=int, default=5, help="for each median")
    parser.add_argument("--flags", default="", help="for `memplan plan`")
    parser.add_argument("--build", type=Path, default=HERE.parents[1] / "build")
    parser.add_argument("--keep", type=Path, help="a folder for the exported models")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "cases", nargs="*", default=CASES.split(), help="MODEL:BATCH:SIZE"
    )
    parser.add_argument("--sources", nargs="+", choices=SOURCES, default=SOURCES)
    add_options(parser)
    args = parser.parse_args()

    columns = ["Case"]
    for threads in args.threads:
        columns += [f"Its ms, threads={threads}", f"Ratio: {', '.join(args.sources)}"]
    columns += ["Process, MiB: ours / its", "Arena, MiB", "Error"]
    print_row(*columns)
    print_row("---", *["--:"] * (len(columns) - 1))
    with tempfile.TemporaryDirectory() as temporary:
        folder = args.keep or Path(temporary)
        export(args.cases, folder)
        found = [compare(folder / case, args) for case in args.cases]
    ratios = [ratio for own, _ in found for ratio in own]
    mean = statistics.geometric_mean(ratios)
    print(f"\nGeometric mean {mean:.2f} (goal {MEAN_GOAL})")
    print(f"Worst {max(ratios):.2f} (goal {WORST_GOAL})")
    if max(error for _, error in found) <= TOLERANCE:
        return 0
    print(f"an error is above {TOLERANCE}", file=sys.stderr)
    return 1


if __name__ == "__main__":
    sys.exit(main())
