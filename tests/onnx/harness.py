"""Plans and runs an ONNX file with the built memplan."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import onnxruntime

ROOT = Path(__file__).resolve().parents[2]
MEMPLAN = os.environ.get("MEMPLAN", ROOT / "build" / "bin" / "memplan")
# For what is slow to make.
CACHE = Path(os.environ.get("MEMPLAN_ONNX_CACHE", Path.home() / ".cache/memplan/onnx"))


class Refused(Exception):
    """memplan exited with status 2."""


def memplan(*arguments):
    done = subprocess.run(
        [MEMPLAN, *map(str, arguments)], capture_output=True, text=True, check=False
    )
    if done.returncode == 2:
        raise Refused(done.stdout + done.stderr)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def plan(model, folder, *flags):
    """Returns the report, and leaves the plan in the folder for `run`."""
    files = ["-o", folder / "m.mplan", "--weights-out", folder / "m.safetensors"]
    return json.loads(memplan("plan", model, "--json", *files, *flags))


def run(folder, inputs):
    arguments = [folder / "m.mplan", "--weights", folder / "m.safetensors"]
    for i, (name, x) in enumerate(inputs.items()):
        path = folder / f"input_{i}.npy"
        np.save(path, x.view("V2") if x.dtype.name == "bfloat16" else x)
        arguments += ["--input", f"{name}={path}"]
    memplan("run", *arguments, "--output-dir", folder)
    count = len(list(folder.glob("output_*.npy")))
    return [np.load(folder / f"output_{i}.npy") for i in range(count)]


def session(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def dim_flags(peer, inputs):
    """Binds each dynamic axis to its extent in `inputs`."""
    return [
        f"--dim={port.name}.{axis}={inputs[port.name].shape[axis]}"
        for port in peer.get_inputs()
        for axis, extent in enumerate(port.shape)
        if not isinstance(extent, int)
    ]


def output_shapes(report):
    return [tuple(port["shape"]) for port in report["entry_points"][0]["outputs"]]


def check(model, inputs, folder, *flags):
    """Compares with ONNX Runtime. Returns the report and the largest difference,
    over the largest magnitude in the output."""
    peer = session(model)
    report = plan(model, folder, *dim_flags(peer, inputs), *flags)
    assert report["opaque_operators"] == []
    errors = []
    for y, expected in zip(run(folder, inputs), peer.run(None, inputs), strict=True):
        assert (y.dtype, y.shape) == (expected.dtype, expected.shape)
        wide = expected.astype(np.float64)
        errors.append(np.abs(y - wide).max(initial=0) / np.abs(wide).max(initial=1e-30))
        assert errors[-1] <= 1e-4
    return report, max(errors)
