"""Wall time and peak memory of `plan`, `check` and `fit`, as whole processes.

With no model, on the Llama 3 8B example at 32 and at 320 layers, and on large
layouts of configs. A model that does not plan as it is should have a dynamic length.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
EXAMPLES = ROOT / "examples"
MEMPLAN = os.environ.get("MEMPLAN", ROOT / "build" / "bin" / "memplan")
# A command is repeated until it has taken this long, and the mean is given.
MIN_SECONDS = 0.5
TRAIN_70B = "llama3_70b --mode=train --seq=8192 --microbatches=32"
# A folder of examples/, and its flags.
LAYOUTS = [
    "llama3_405b --seq=131072 --tp=8 --cp=4 --pp=4",
    f"{TRAIN_70B} --tp=8 --sequence-parallel --pp=4 --fsdp=32 --checkpoint=selective",
    f"{TRAIN_70B} --fsdp=1024 --checkpoint=full",
]


def run(*words: str | Path) -> int | None:
    """The peak resident KiB, or None if it failed. "Does not fit" is an answer."""
    with subprocess.Popen([MEMPLAN, *words], stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    return usage.ru_maxrss if os.waitstatus_to_exitcode(status) in (0, 1) else None


def measure(name: str, *words: str | Path) -> None:
    peaks: list[int] = []
    start = time.perf_counter()
    while (seconds := time.perf_counter() - start) < MIN_SECONDS or not peaks:
        peaks.append(run(*words) or sys.exit(f"{name}: memplan failed"))
    print(f"{seconds / len(peaks):8.3f} s {max(peaks) / 1024:6,.0f} MiB  {name}")


def main(folder: Path) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", type=Path, metavar="MODEL")
    models = parser.parse_args().models
    plan, baseline = folder / "plan", folder / "baseline"
    if not models:
        for layout in LAYOUTS:
            config, *flags = layout.split()
            measure(f"layout/{layout}", "plan", EXAMPLES / config, "-o", plan, *flags)
        for layers in "32", "320":
            models.append(folder / f"llama_8b_{layers}_layers.pt2")
            flags = ["--size", "8b", "--layers", layers, "-o", str(models[-1])]
            subprocess.check_call([sys.executable, EXAMPLES / "make_llama.py", *flags])
    for model in models:
        if run("plan", model, "-o", baseline) is None:
            measure(f"fit/{model.stem}", "fit", model, "--vary=seq", "--capacity=40GiB")
            continue
        measure(f"plan/{model.stem}", "plan", model, "-o", plan)
        for budget in "min", "256MiB":
            flag = f"--arena-budget={budget}"
            measure(f"{budget}/{model.stem}", "plan", model, "-o", plan, flag)
        measure(f"check/{model.stem}", "check", model, "--baseline", baseline)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
