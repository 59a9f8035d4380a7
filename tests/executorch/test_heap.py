"""memplan's figure against the heap that ExecuTorch's own runtime takes."""

import subprocess
import sys
from pathlib import Path

import pytest
from executorch.extension.pybindings import _C
from exports import CASES, HEAP_CASES, exported
from test_host import ROOT, cache, memplan  # noqa: F401

sys.path.append(str(ROOT / "tests" / "cli"))

from random_xnnpack import random_program

WHEEL = Path(_C.__file__).parents[2]
LIBRARIES = ("backend_xnnpack", "kernels_optimized", "kernels_quantized", "threadpool")
# A small program is allowed this much more for its tables and loading.
SPARE_BYTES = 100_000


@pytest.fixture(scope="session")
def measured(tmp_path_factory):
    """Gives the largest heap of a file, with one thread or several."""
    program = tmp_path_factory.mktemp("heap") / "heap"
    command = ["c++", "-std=c++17", "-w", "-DC10_USING_CUSTOM_GENERATED_MACROS"]
    command += [Path(__file__).with_name("heap.cc"), "-o", program]
    command += [f"-I{WHEEL}/include", f"-L{WHEEL}/lib"]
    command += [f"-I{WHEEL}/include/executorch/runtime/core/portable_type/c10"]
    command += [f"-Wl,-rpath,{WHEEL}/lib,--no-as-needed", "-lexecutorch"]
    subprocess.run(command + [f"-lexecutorch_{name}" for name in LIBRARIES], check=True)
    return lambda path: max(
        int(subprocess.check_output([program, path, threads], stderr=subprocess.PIPE))
        for threads in ("1", "8")
    )


def predicted(path):
    (need,) = memplan("plan", path)["host_needs"]
    assert need["unknowns"] == []
    return need["bytes"]


@pytest.mark.parametrize("name", CASES | HEAP_CASES)
def test_an_export_is_within_15_percent(name, cache, measured):  # noqa: F811
    path = exported(name, cache)
    real, ours = measured(path), predicted(path)
    print(f"\n| {name} | {real:,} | {ours:,} | {ours / real - 1:.1%} |")
    assert real <= ours <= max(1.15 * real, real + SPARE_BYTES)


@pytest.mark.parametrize("seed", range(80))
def test_a_random_graph_is_never_above_the_figure(seed, tmp_path, measured):
    path = tmp_path / "random.pte"
    path.write_bytes(random_program(seed))
    assert measured(path) <= predicted(path)
