"""Each model's arena as given, by default and under `--arena-budget min`.

With --input, the last two plans are also profiled, for their measured peak and time.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path
from typing import Any

MIB = 1 << 20
SMALLEST = ["--arena-budget", "min"]


def report(*command: str | Path) -> Any:
    return json.loads(subprocess.check_output([*command, "--json"]))


def print_sizes(memplan: Path, models: list[Path]) -> None:
    print("| Model, MiB | As given | Default | `min` | Arithmetic added by `min` |")
    print("|---|--:|--:|--:|--:|")
    for model in models:
        plans = [
            report(memplan, "plan", model, *flags)
            for flags in (["--as-given"], [], SMALLEST)
        ]
        sizes = " | ".join(f"{plan['arena_bytes'] / MIB:,.1f}" for plan in plans)
        print(f"| {model.stem} | {sizes} | {plans[-1]['extra_flops_ratio']:.2%} |")


def print_runs(memplan: Path, model: Path, inputs: list[str]) -> None:
    print("| Plan | Arena, MiB | Measured, MiB | Seconds |")
    print("|---|--:|--:|--:|")
    for name, flags in (("Default", []), ("`min`", SMALLEST)):
        with tempfile.TemporaryDirectory() as folder:
            plan, weights = Path(folder, "plan"), Path(folder, "weights")
            report(memplan, "plan", model, "-o", plan, "--weights-out", weights, *flags)
            run = report(
                memplan, "profile", plan, "--weights", weights, "--input", *inputs
            )
        print(
            f"| {name} | {run['arena_bytes'] / MIB:,.1f} "
            f"| {run['measured_bytes'] / MIB:,.1f} | {run['run_seconds']:.2f} |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, metavar="MODEL")
    parser.add_argument("--memplan", type=Path, default=Path("build/bin/memplan"))
    parser.add_argument("--input", action="append", metavar="NPY")
    arguments = parser.parse_args()
    if not arguments.input:
        print_sizes(arguments.memplan, arguments.models)
        return
    for model in arguments.models:
        print_runs(arguments.memplan, model, arguments.input)


if __name__ == "__main__":
    main()
