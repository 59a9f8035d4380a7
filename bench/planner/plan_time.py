"""Wall time and peak memory of `plan`, `check` and `fit`, as whole processes.

With no model, on the Llama 3 8B example at 32 and at 320 layers, and on large
layouts of configs. A model that does not plan as it is should have a dynamic length.
With --deepseek, on that config's layouts alone, and it fails if one misses its target.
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
SERVE = "--mode=decode --seq=32768 --batch=8"
TRAIN = "--mode=train --seq=4096 --checkpoint=full"
# DeepSeek-V3's layouts, with the most seconds that each may take.
DEEPSEEK = {
    f"{SERVE} --tp=8 --dp=2 --ep=16": 2,
    f"{SERVE} --dp=16 --ep=16": 2,
    f"{SERVE} --tp=8 --pp=2 --lanes=2 --ep=8": 2,
    f"{SERVE} --tp=8 --dp=2 --ep=16 --weight-dtype=bf16": 2,
    f"{TRAIN} --pp=16 --fsdp=64 --ep=64 --microbatches=120": 60,
    f"{TRAIN} --fsdp=1024 --ep=64 --microbatches=8": 60,
    f"{TRAIN} --tp=8 --pp=8 --fsdp=16 --ep=32 --microbatches=64": 60,
}
DEEPSEEK_MIB = 4096


def run(*words: str | Path) -> int | None:
    """The peak resident KiB, or None if it failed. "Does not fit" is an answer."""
    with subprocess.Popen([MEMPLAN, *words], stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    return usage.ru_maxrss if os.waitstatus_to_exitcode(status) in (0, 1) else None


def measure(name: str, *words: str | Path) -> tuple[float, float]:
    """Prints and gives the seconds and the peak MiB."""
    peaks: list[int] = []
    start = time.perf_counter()
    while (seconds := time.perf_counter() - start) < MIN_SECONDS or not peaks:
        peaks.append(run(*words) or sys.exit(f"{name}: memplan failed"))
    mean, mib = seconds / len(peaks), max(peaks) / 1024
    print(f"{mean:8.3f} s {mib:6,.0f} MiB  {name}", flush=True)
    return mean, mib


def measure_deepseek(config: Path, plan: Path) -> None:
    missed = []
    for flags, limit in DEEPSEEK.items():
        seconds, mib = measure(flags, "plan", config, "-o", plan, *flags.split())
        if seconds >= limit or mib >= DEEPSEEK_MIB:
            missed.append(f"{flags}: not under {limit} s and {DEEPSEEK_MIB} MiB")
    if missed:
        sys.exit("\n".join(missed))


def main(folder: Path) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", type=Path, metavar="MODEL")
    parser.add_argument("--deepseek", type=Path, metavar="CONFIG")
    arguments = parser.parse_args()
    models = arguments.models
    plan, baseline = folder / "plan", folder / "baseline"
    if arguments.deepseek:
        measure_deepseek(arguments.deepseek, plan)
    elif not models:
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
