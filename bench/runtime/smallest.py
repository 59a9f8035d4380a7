"""What `--arena-budget min` saves, and what it costs in time, on the CPU.

Takes folders with a model.onnx and an input.npy, as export_models.py writes them.
The two plans take turns, and the quickest median of each counts.
"""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
from pathlib import Path
from typing import Any

MIB = 1 << 20
GOAL = 1.1
PLANS = {"default": [], "min": ["--arena-budget", "min"]}
TURN_SECONDS = 0.1


def report(*command: object) -> Any:
    return json.loads(subprocess.check_output([*map(str, command), "--json"]))


def compare(folder: Path, scratch: Path, args: argparse.Namespace) -> list[float]:
    """Prints the model's row, and returns its ratios of times."""
    sizes = []
    for name, flags in PLANS.items():
        files = ["-o", scratch / name, "--weights-out", scratch / f"{name}.weights"]
        plan = report(args.memplan, "plan", folder / "model.onnx", *files, *flags)
        sizes.append(f"{plan['arena_bytes'] / MIB:.2f}")

    def seconds(name: str, threads: int, repeat: int) -> float:
        files = [scratch / name, "--weights", scratch / f"{name}.weights"]
        files += ["--input", folder / "input.npy", "--output-dir", scratch]
        os.environ["OMP_NUM_THREADS"] = str(threads)
        run = report(args.memplan, "run", *files, "--repeat", repeat)
        return float(run["run_seconds"])

    ratios = []
    for threads in args.threads:
        repeat = 1 + int(TURN_SECONDS / seconds("default", threads, 1))
        turns = [
            [seconds(name, threads, repeat) for name in PLANS]
            for _ in range(args.turns)
        ]
        default, smallest = map(min, zip(*turns, strict=True))
        ratios.append(smallest / default)
    cells = [folder.name, *sizes, *(f"{ratio:.2f}" for ratio in ratios)]
    print("|", " | ".join(cells), "|", flush=True)
    return ratios


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path, metavar="FOLDER")
    parser.add_argument("--memplan", type=Path, default=Path("build/bin/memplan"))
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--turns", type=int, default=5)
    args = parser.parse_args()
    times = [f"Time, threads={threads}" for threads in args.threads]
    print("|", " | ".join(["Case", "Default, MiB", "`min`, MiB", *times]), "|")
    print("|---|" + "--:|" * (2 + len(times)))
    with tempfile.TemporaryDirectory() as scratch:
        ratios = [r for x in args.folders for r in compare(x, Path(scratch), args)]
    mean = statistics.geometric_mean(ratios)
    print(f"\nGeometric mean {mean:.2f}, worst {max(ratios):.2f} (goal {GOAL})")


if __name__ == "__main__":
    main()
