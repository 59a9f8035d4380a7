"""Runs models with random weights in memplan and in PyTorch eager, side by side.

An error is the largest difference from PyTorch's output in plain f32, over that
output's largest magnitude. A case fails if ours passes both its tolerance and
1.5 times eager's own. A missed goal is reported, and is not a failure.

Needs PyTorch, transformers and torchvision. The MEMPLAN environment variable
names the program.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np  # type: ignore[import-not-found]

HERE = Path(__file__).resolve().parent
MEMPLAN = os.environ.get("MEMPLAN", HERE.parents[1] / "build" / "bin" / "memplan")
LATENCY_GOAL = 1.25


@dataclass(frozen=True)
class Case:
    model: str
    tolerance: float
    tf32: bool = False


CASES = {
    "llama-bf16": Case("llama", 2e-2),
    "resnet-f32": Case("resnet", 1e-4),
    "resnet-tf32": Case("resnet", 2e-2, tf32=True),
}


class CommandError(Exception):
    pass


def call(*command: str | Path) -> str:
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        print(done.stdout[-2000:] + done.stderr[-4000:], file=sys.stderr)
        said = (done.stderr.strip() or done.stdout.strip()).rpartition("\n")[2]
        step = Path(command[1]).name
        raise CommandError(f"{step} exited with {done.returncode}: {said[:200]}")
    return done.stdout


def error(path: Path, reference: Any) -> float:
    output = np.load(path)
    if output.shape != reference.shape:
        return float("nan")
    return float(np.abs(output - reference).max() / np.abs(reference).max())


def ms(seconds: float) -> str:
    return f"{1e3 * seconds:.2f} ms"


def mib(size_bytes: int) -> str:
    return f"{size_bytes / 2**20:,.0f} MiB"


def goal(met: bool) -> str:
    return "goal met" if met else "goal missed"


def describe(ours: dict[str, Any], eager: dict[str, Any]) -> list[str]:
    seconds = ours["run_seconds"]
    latency = f"latency {ms(seconds)}"
    if ours.get("graph_seconds"):
        latency += f", as a graph {ms(ours['graph_seconds'])}"
        seconds = min(seconds, ours["graph_seconds"])
    ratio = seconds / eager["seconds"]
    latency += f"; eager {ms(eager['seconds'])}; best ratio {ratio:.2f}"
    if eager["reserved_bytes"] is None:
        return [latency, f"arena {mib(ours['arena_bytes'])}; no device was measured"]
    # max_memory_reserved leaves out the context and what libraries keep for
    # themselves, so ours are shown beside the comparison.
    device = ours["device"]
    peak = device["allocated_bytes"]
    return [
        f"{latency} ({goal(ratio <= LATENCY_GOAL)})",
        f"device peak {mib(peak)}; eager max_memory_reserved "
        f"{mib(eager['reserved_bytes'])} ({goal(peak < eager['reserved_bytes'])})",
        f"arena {mib(ours['arena_bytes'])} of that; apart from it, libraries "
        f"{mib(device['library_bytes'])} and context {mib(device['context_bytes'])}",
    ]


def compare(case: Case, folder: Path, device: str, toy: bool) -> tuple[bool, list[str]]:
    """Whether the outputs agree and the libraries ran, and the figures."""
    flags = ["--device", device] + ["--tf32"] * case.tf32
    # In a process of its own, so that it has left the device when ours starts.
    eager_command = [HERE / "eager.py", case.model, folder, *flags, *["--toy"] * toy]
    call(sys.executable, *map(str, eager_command))
    plan, weights = folder / "model.mplan", folder / "model.safetensors"
    call(MEMPLAN, "plan", folder / "model.pt2", "-o", plan, "--weights-out", weights)
    files = ["--weights", weights, "--input", folder / "input.npy"]
    files += ["--output-dir", folder]
    ours = json.loads(
        call(MEMPLAN, "profile", plan, *map(str, files), "--json", *flags)
    )
    reference = np.load(folder / "reference.npy")
    our_error = error(folder / "output_0.npy", reference)
    eager_error = error(folder / "eager.npy", reference)
    limit = max(case.tolerance, 1.5 * eager_error)
    fallbacks = ours["fallback_launches"]
    return our_error <= limit and fallbacks == 0, [
        *describe(ours, json.loads((folder / "eager.json").read_text())),
        f"error {our_error:.1e}; eager {eager_error:.1e}; limit {limit:.1e}",
        f"{fallbacks} products or convolutions that no library took",
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", action="append", choices=CASES, help="default: all")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--toy", action="store_true", help="tiny sizes, as a trial")
    parser.add_argument("--json", action="store_true", help="one object a line")
    options = parser.parse_args()

    status = 0
    for name in options.case or CASES:
        with tempfile.TemporaryDirectory() as folder:
            try:
                passed, lines = compare(
                    CASES[name], Path(folder), options.device, options.toy
                )
            except CommandError as failure:
                passed, lines = False, [str(failure)]
        if options.json:
            text = json.dumps({"name": name, "passed": passed, "lines": lines})
        else:
            text = "\n  ".join([f"{name}: {'passed' if passed else 'FAILED'}", *lines])
        print(text, flush=True)
        status |= not passed
    return status


if __name__ == "__main__":
    sys.exit(main())
