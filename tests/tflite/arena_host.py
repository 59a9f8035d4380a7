"""Runs TFLite Micro in an arena of a given size, and asks memplan for that size."""

import contextlib
import ctypes
import faulthandler
import hashlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from tflite_micro import runtime

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "cli"))

from harness import MEMPLAN
from networks import random_array
from tflite_files import Table

AMPLE_BYTES = 64 << 20
LIMIT_SECONDS = 120
M_PERTURB = -6


def compute(data, arena_bytes, given):
    # SPACE_TO_BATCH_ND pads with what it finds in the arena, so make that zeros.
    if arena_bytes < AMPLE_BYTES:
        ctypes.CDLL(None).mallopt(M_PERTURB, 255)
    host = runtime.Interpreter.from_bytes(data, arena_size=arena_bytes)
    main = Table(data).tables(2)[0]
    inputs, outputs = (len(main.bytes(n)) if main.place(n) else 0 for n in (1, 2))
    rng, digest = np.random.default_rng(0), hashlib.sha256()
    # The Python interface lacks some types that the kernels have.
    for i in range(inputs):
        with contextlib.suppress(ValueError, SystemError, TypeError):
            port = host.get_input_details(i)
            x = random_array(rng, port["shape"], port["dtype"])
            host.set_input(given.get(i, x), i)
    host.invoke()
    for i in range(outputs):
        with contextlib.suppress(ValueError, SystemError, TypeError):
            digest.update(host.get_output(i).tobytes())
    return digest.digest()


def results(data, arena_bytes=AMPLE_BYTES, given=None):
    """A digest of the outputs, or None if the host fails.

    It runs in a child, since it may abort. `given` has inputs by position.
    """
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        try:
            faulthandler.disable()
            signal.alarm(LIMIT_SECONDS)
            os.write(writer, compute(data, arena_bytes, given or {}))
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader, "rb") as pipe:
        digest = pipe.read()
    os.waitpid(child, 0)
    return digest or None


def need(data):
    """memplan's figure for x86-64, and why it says that the host cannot run."""
    with tempfile.NamedTemporaryFile(suffix=".tflite") as model:
        Path(model.name).write_bytes(data)
        command = [MEMPLAN, "plan", model.name, "--target", "x86-64", "--json"]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode == 2:
        return 0, [done.stderr]
    (found,) = json.loads(done.stdout)["host_needs"]
    return found["bytes"], found["refusals"]
