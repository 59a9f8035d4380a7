"""Calls the built memplan and judges its outputs. It does not import PyTorch."""

import os
import subprocess
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parents[2]
MEMPLAN = os.environ.get("MEMPLAN", ROOT / "build" / "bin" / "memplan")


def call(*arguments):
    return subprocess.run(
        [MEMPLAN, *map(str, arguments)], capture_output=True, text=True, check=False
    )


def memplan(*arguments):
    done = call(*arguments)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def relative_error(actual, expected):
    """The largest difference, over the largest finite expected magnitude."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    exact = ~np.isfinite(expected) | (expected.dtype.kind != "f")
    np.testing.assert_array_equal(actual[exact], expected[exact])
    actual, expected = (x[~exact].astype(np.float64) for x in (actual, expected))
    return np.abs(actual - expected).max(initial=0) / np.abs(expected).max(
        initial=1e-30
    )
