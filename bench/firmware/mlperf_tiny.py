"""RAM, flash and instructions of the MLPerf Tiny models on a Cortex-M4, under QEMU.

Run scripts/edge first. The corpus is a folder with models/NAME.tflite, with
input_0.npy and TFLite Micro's expected.npy in quantised/NAME/, and with tflm.csv,
whose column cortex_m4 has TFLite Micro's whole arena for each file. It exits 1 if
an output has other bits.
"""

import argparse
import csv
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "tests" / "edge"))
from probe import measure

MODELS = ("ad01_int8", "kws_ref_model", "pretrainedResnet_quant", "vww_96_int8")
PLANS = {"default": (), "`min`": ("--arena-budget", "min")}
COLUMNS = ("Model", "TFLite Micro's arena", "Plan", "Arena", "RAM", "Flash")


def elements(npy: Path) -> bytes:
    data = npy.read_bytes()
    return data[data.index(b"\n", 10) + 1 :]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("models", nargs="*", default=MODELS)
    arguments = parser.parse_args()
    corpus = arguments.corpus.resolve()
    with open(corpus / "tflm.csv") as file:
        arenas = {
            row["file"]: int(row["cortex_m4"] or 0) for row in csv.DictReader(file)
        }
    print("|", " | ".join(COLUMNS), "| Instructions |\n|---|--:|---|--:|--:|--:|--:|")
    for name in arguments.models:
        model = corpus / "models" / f"{name}.tflite"
        case = corpus / "quantised" / name
        counts = []
        for plan, flags in PLANS.items():
            with tempfile.TemporaryDirectory() as folder:
                ran = measure(
                    Path(folder), model, elements(case / "input_0.npy"), *flags
                )
            if ran.output != elements(case / "expected.npy"):
                sys.exit(f"{name}, {plan}: the output is not TFLite Micro's")
            counts.append(ran.instructions)
            first = len(counts) == 1
            cells = (
                f"`{name}` | {arenas[model.name]:,}" if first else "|",
                plan,
                f"{ran.report['arena_bytes']:,}",
                f"{ran.ram_bytes:,}",
                f"{ran.flash_bytes:,}",
                f"{ran.instructions:,}"
                + ("" if first else f" ({counts[-1] / counts[0] - 1:+.1%})"),
            )
            print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
