"""Runs models on TFLite Micro before and after `memplan apply`, and prints a table.

The outputs must be the same bits over several invocations, the head as
reported, and the reported tensor arena enough. The MEMPLAN environment
variable names the program.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from flatbuffers import flexbuffers
from random_networks import random_network
from tflite_micro import runtime

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "cli"))

import tflite_models
from harness import MEMPLAN
from tflite_files import Table

INVOCATIONS = 6
ARENA_BYTES = 64 << 20
# The last lets windows overlap their inputs.
FLAGS = [[], ["--in-place"], ["--in-place", "--target", "x86-64"]]


def detection():
    """Its scratch depends on custom options, which only FlexBuffers can write."""
    options = {"max_detections": 3, "max_classes_per_detection": 1, "num_classes": 2}
    options |= {"nms_score_threshold": -9.0, "nms_iou_threshold": 0.5}
    options |= dict.fromkeys(["x_scale", "y_scale", "w_scale", "h_scale"], 10.0)
    model = tflite_models.chain()
    g = model.main
    inputs = [
        g.op("RESHAPE", [tflite_models.dense(g, g.outputs[0], 6 * n)], [1, 6, n])
        for n in (4, 3)
    ]
    inputs.append(g.constant([6, 4], [v for i in range(6) for v in (9 * i, 0, 1, 1)]))
    g.outputs = [g.tensor(shape) for shape in ([1, 3, 4], [1, 3], [1, 3], [1])]
    fields = {5: bytes(flexbuffers.Dumps(options))}
    g.add("TFLite_Detection_PostProcess", inputs, g.outputs, fields=fields)
    return model


def head_bytes(interpreter):
    """The host only prints it, from C++."""
    with tempfile.TemporaryFile() as log:
        saved = os.dup(2)
        os.dup2(log.fileno(), 2)
        try:
            interpreter.print_allocations()
        finally:
            os.dup2(saved, 2)
            os.close(saved)
        log.seek(0)
        return int(re.search(rb"head (\d+) bytes", log.read())[1])


def run(data, arena_bytes=ARENA_BYTES):
    interpreter = runtime.Interpreter.from_bytes(data, arena_size=arena_bytes)
    main = Table(data).tables(2)[0]
    inputs, outputs = (len(main.bytes(number)) for number in (1, 2))
    rng = np.random.default_rng(0)
    results = []
    for _ in range(INVOCATIONS):
        for i in range(inputs):
            details = interpreter.get_input_details(i)
            spread = 2 if np.issubdtype(details["dtype"], np.floating) else 127
            values = rng.uniform(-spread, spread, details["shape"])
            interpreter.set_input(values.astype(details["dtype"]), i)
        interpreter.invoke()
        results += [interpreter.get_output(i).tobytes() for i in range(outputs)]
    return results, head_bytes(interpreter)


def memplan(*arguments):
    command = [MEMPLAN, *map(str, arguments), "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout)


def apply(data, *flags):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.tflite"
        path.write_bytes(data)
        report = memplan("apply", path, "-o", path, *flags)
        applied = path.read_bytes()
        if applied == data:
            return applied, report
        memplan("verify", path)
        memplan("apply", path, "-o", path, *flags)
        assert path.read_bytes() == applied, "applying again changed the file"
    return applied, report


def arenas(data):
    """The tensor arena on x86-64: before, and after `apply` with each of FLAGS."""
    expected, head = run(data)
    found = []
    for flags in FLAGS:
        applied, report = apply(data, *flags)
        for row in report["targets"]:
            assert row["after_bytes"] <= row["before_bytes"], f"{row} with {flags}"
        (row,) = (row for row in report["targets"] if row["target"] == "x86-64")
        outputs, new_head = run(applied, row["after_bytes"])
        assert outputs == expected, f"the outputs differ with {flags}"
        reported = report["host_bytes"], report["applied_bytes"]
        assert reported == (head, new_head), f"{reported} for {head} and {new_head}"
        found.append(row["after_bytes"])
    return [row["before_bytes"], *found]


def random_model(seed):
    return tflite_models.ballasted(tflite_models.random_model(seed, seed % 2)).file()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", help="with .tflite files")
    parser.add_argument("--random", type=int, default=60, help="models of each kind")
    options = parser.parse_args()
    paths = sorted(options.folder.glob("*.tflite")) if options.folder else []
    cases = [(path.stem, path.read_bytes()) for path in paths]
    for build in [*tflite_models.BUILT, detection]:
        cases.append((build.__name__, tflite_models.ballasted(build()).file()))

    print("| Model | Before | After | `--in-place` | and `--target x86-64` |")
    print("|---|--:|--:|--:|--:|")
    for name, data in cases:
        print(f"| {name} | ", end="", flush=True)
        if b"ethos-u" in data:
            assert apply(data, "--in-place")[0] == data, "Vela's plan changed"
            print("needs an NPU | same file | same file | same file |")
        else:
            print(" | ".join(f"{size:,}" for size in arenas(data)), "|")
    for build in (random_model, random_network):
        totals = np.zeros(1 + len(FLAGS), int)
        for seed in range(options.random):
            try:
                totals += arenas(build(seed))
            except AssertionError as failure:
                raise AssertionError(f"{build.__name__} {seed}: {failure}") from failure
        label = f"| {options.random} of {build.__name__} |"
        print(label, *(f"{n:,} |" for n in totals))


if __name__ == "__main__":
    main()
