"""Latency and memory of memplan's CPU backend, beside ONNX Runtime's.

Each runtime has a process of its own, and they take turns. An error is the
largest difference from ONNX Runtime's output, over that output's largest
magnitude. A large error is a failure; a missed goal is only reported.

Needs PyTorch, torchvision, transformers, onnxscript and onnxruntime.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np  # type: ignore[import-not-found]

HERE = Path(__file__).resolve().parent
MODELS = ("resnet50", "bert", "gpt2")
CONTENDERS = {
    "ONNX Runtime": "model.onnx",
    "memplan, .pt2": "pt2.plan",
    "memplan, .onnx": "onnx.plan",
}
MIB = 1 << 20
TOLERANCE = 1e-4
LATENCY_GOAL = 1.25
WARM_UP_RUNS = 2
# Idle threads spin for a while, and would slow whoever runs next.
PAUSE_SECONDS = 0.05


@dataclass
class Result:
    seconds: float
    output: Path
    peak_bytes: int
    arena_bytes: int = 0
    workspace_bytes: int = 0


def prepare(model: str, folder: Path, program: Path) -> None:
    """Exports and plans, unless the folder has the files from an earlier run."""
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / "input.npy").exists():
        subprocess.check_output(
            [sys.executable, HERE / "export_models.py", model, folder]
        )
    for source in ("pt2", "onnx"):
        plan = folder / f"{source}.plan"
        files = ("-o", plan, "--weights-out", plan.with_suffix(".safetensors"))
        if not plan.exists():
            subprocess.check_output(
                [program, "plan", folder / f"model.{source}", *files]
            )


def race(folder: Path, threads: int, runs: int, libraries: Path) -> list[Result]:
    def start(file: str) -> subprocess.Popen[str]:
        files = (folder / file, folder / "input.npy", folder / f"{file}.npy")
        return subprocess.Popen(
            [sys.executable, HERE / "contender.py", *files, str(threads), libraries],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def time_run(process: subprocess.Popen[str]) -> float:
        assert process.stdin and process.stdout
        time.sleep(PAUSE_SECONDS)
        print(file=process.stdin, flush=True)
        return float(process.stdout.readline() or sys.exit("a runtime failed"))

    processes = [start(file) for file in CONTENDERS.values()]
    rounds = [list(map(time_run, processes)) for _ in range(WARM_UP_RUNS + runs)]
    return [
        Result(
            statistics.median(times[i] for times in rounds[WARM_UP_RUNS:]),
            folder / f"{file}.npy",
            **json.loads(processes[i].communicate()[0]),
        )
        for i, file in enumerate(CONTENDERS.values())
    ]


def error_of(ours: Result, theirs: Result) -> float:
    output, reference = np.load(ours.output), np.load(theirs.output)
    if output.shape != reference.shape:
        return float("inf")
    return float(np.abs(output - reference).max() / np.abs(reference).max())


def missed_goals(ours: Result, theirs: Result) -> list[str]:
    goals = {
        "latency": ours.seconds <= LATENCY_GOAL * theirs.seconds,
        "peak": ours.peak_bytes < theirs.peak_bytes,
        "workspace": ours.workspace_bytes < max(ours.arena_bytes / 10, 8 * MIB),
    }
    return [goal for goal, met in goals.items() if not met]


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def report(model: str, threads: int, results: list[Result]) -> bool:
    """Returns whether the outputs agree."""
    theirs, agree = results[0], True
    for name, result in zip(CONTENDERS, results, strict=True):
        cells = [f"{1e3 * result.seconds:.1f}", f"{result.peak_bytes / MIB:.0f}"]
        if result is not theirs:
            error = error_of(result, theirs)
            agree = agree and error <= TOLERANCE
            cells += [
                f"{result.seconds / theirs.seconds:.2f}",
                f"{result.arena_bytes / MIB:.1f}",
                f"{result.workspace_bytes / MIB:.2f}",
                f"{error:.0e}",
                ", ".join(missed_goals(result, theirs)),
            ]
        print_row(model, threads, name, *cells)
    return agree


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--runs", type=int, default=9, help="for each median")
    parser.add_argument("--build", type=Path, default=HERE.parents[1] / "build")
    parser.add_argument("--keep", type=Path, help="a folder for the models and plans")
    args = parser.parse_args()

    columns = ["Model", "Threads", "Runtime", "ms", "Peak, MiB", "Time ratio"]
    columns += ["Arena, MiB", "Workspace, MiB", "Error", "Missed"]
    print_row(*columns)
    print_row(*["---"] * len(columns))
    agree = True
    with tempfile.TemporaryDirectory() as temporary:
        for model in args.models:
            folder = (args.keep or Path(temporary)) / model
            prepare(model, folder, args.build / "bin" / "memplan")
            for threads in args.threads:
                results = race(folder, threads, args.runs, args.build / "lib")
                agree = report(model, threads, results) and agree
    if not agree:
        print(f"an error is above {TOLERANCE}", file=sys.stderr)
    return 0 if agree else 1


if __name__ == "__main__":
    sys.exit(main())
