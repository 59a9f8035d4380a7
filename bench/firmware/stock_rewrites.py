"""What `apply --arena-budget min` gains for a stock TFLite Micro, and what it costs.

Each target is planned by itself. The MEMPLAN environment variable names the program.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
MEMPLAN = os.environ.get("MEMPLAN", str(ROOT / "build" / "bin" / "memplan"))
TARGETS = ("x86-64", "mcu32", "cortex-m4", "cortex-m55")
COLUMNS = ("Arena before", "After", "Arithmetic", "Flash", "Seconds")


def measure(model: Path, target: str | None, budget: str) -> list[list[str]]:
    """A row for that target, or without one for each."""
    with tempfile.TemporaryDirectory() as folder:
        command = [MEMPLAN, "apply", str(model), "-o", f"{folder}/out.tflite", "--json"]
        command += ["--arena-budget", budget, *(["--target", target] if target else [])]
        start = time.perf_counter()
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        seconds = time.perf_counter() - start
    if done.returncode > 1:
        sys.exit(f"{model}: {done.stdout}{done.stderr}")
    report = json.loads(done.stdout)
    return [
        [
            model.stem,
            row["target"],
            f"{row['before_bytes']:,}",
            f"{row['after_bytes']:,}" + " (does not fit)" * done.returncode,
            f"{report['extra_flops_ratio']:+.1%}",
            f"{report['added_flash_bytes']:+,}",
            f"{seconds:.2f}",
        ]
        for row in report["targets"]
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, nargs="+", help="files or folders")
    parser.add_argument("--target", action="append", choices=TARGETS)
    parser.add_argument("--together", action="store_true", help="one file for all")
    parser.add_argument("--arena-budget", default="min")
    arguments = parser.parse_args()
    targets = [None] if arguments.together else arguments.target or TARGETS
    print("| Model | Target |", " | ".join(COLUMNS), "|")
    print("|---|---|" + "--:|" * len(COLUMNS))
    for path in arguments.models:
        for model in sorted(path.glob("*.tflite")) if path.is_dir() else [path]:
            for target in targets:
                for row in measure(model, target, arguments.arena_budget):
                    print("|", " | ".join(row), "|", flush=True)


if __name__ == "__main__":
    main()
