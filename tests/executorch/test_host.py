"""Runs exported and rewritten programs on ExecuTorch's own runtime.

MEMPLAN_PTE_CACHE names a folder that keeps the exports between runs.
"""

import ctypes
import json
import os
import subprocess
from pathlib import Path

import flatbuffers
import pytest
import torch
from executorch.exir._serialize._program import deserialize_pte_binary
from executorch.extension.pybindings import _C, portable_lib
from executorch.runtime import Runtime, Verification
from exports import CASES, exported

ROOT = Path(__file__).resolve().parents[2]
MEMPLAN = os.environ.get("MEMPLAN", ROOT / "build" / "bin" / "memplan")
FAULTY = "clashing_conds"


def memplan(*arguments, status=0):
    command = [MEMPLAN, *map(str, arguments), "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == status, done.stdout + done.stderr
    return json.loads(done.stdout)


class SizeResult(ctypes.Structure):
    """The host's Result<int64_t>, padded so that it too is returned in memory."""

    _fields_ = (
        ("value", ctypes.c_int64),
        ("ok", ctypes.c_bool),
        ("padding", ctypes.c_char * 32),
    )


def method_positions(data):
    root = flatbuffers.table.Table(data, int.from_bytes(data[:4], "little"))
    methods = root.Offset(6)
    start = root.Vector(methods)
    return [root.Indirect(start + 4 * i) for i in range(root.VectorLen(methods))]


def arena_sizes(data):
    """What the runtime's MethodMeta reports. Python has no binding for this."""
    host = ctypes.CDLL(_C.__file__)
    prefix = "_ZNK10executorch7runtime10MethodMeta26"
    count = host[prefix + "num_memory_planned_buffersEv"]
    size = host[prefix + "memory_planned_buffer_sizeEm"]
    count.restype, size.restype = ctypes.c_size_t, SizeResult
    memory = ctypes.create_string_buffer(data)
    results = []
    for position in method_positions(data):
        # A MethodMeta is a pointer to the method's table.
        meta = ctypes.pointer(ctypes.c_void_p(ctypes.addressof(memory) + position))
        results += [size(meta, ctypes.c_size_t(i)) for i in range(count(meta))]
    assert all(result.ok for result in results)
    return [result.value for result in results]


def run(data, calls):
    # A module gives its methods one buffer for the state that they share.
    Runtime.get().load_program(data, verification=Verification.InternalConsistency)
    module = portable_lib._load_for_executorch_from_buffer(data)
    return [
        [y.numpy().tobytes() for y in module.run_method(method, inputs)]
        for method, inputs in calls
    ]


def without_plan(data):
    file = deserialize_pte_binary(data)
    for method in file.program.execution_plan:
        method.non_const_buffer_sizes = len(method.non_const_buffer_sizes)
        for value in method.values:
            if allocation := getattr(value.val, "allocation_info", None):
                allocation.memory_offset_low = allocation.memory_offset_high = 0
    return file


def check(path, calls, folder):
    once, twice = folder / "once.pte", folder / "twice.pte"
    report = memplan("apply", path, "-o", once)
    memplan("verify", once)
    memplan("apply", once, "-o", twice)
    before, after = path.read_bytes(), once.read_bytes()
    assert twice.read_bytes() == after
    expected = run(before, calls)
    assert run(after, calls) == expected
    # So that a plan of ours runs even where the host's could not be improved.
    memplan("apply", path, "-o", twice, "--algorithm", "none")
    assert run(twice.read_bytes(), calls) == expected
    assert memplan("apply", twice, "-o", twice)["changed"]
    assert run(twice.read_bytes(), calls) == expected
    old, new = arena_sizes(before), arena_sizes(after)
    assert all(n <= o for n, o in zip(new, old, strict=True))
    assert (sum(old), sum(new)) == (report["host_bytes"], report["applied_bytes"])
    # The host's parser goes through JSON, which is slow for large files.
    if len(before) < 2**20:
        assert without_plan(after) == without_plan(before)
    print(
        f"\n| {path.stem} | {sum(old):,} | {sum(new):,} | {report['state_bytes']:,} |"
    )


@pytest.fixture(scope="session")
def cache(tmp_path_factory):
    return os.environ.get("MEMPLAN_PTE_CACHE") or tmp_path_factory.mktemp("exports")


@pytest.mark.parametrize("name", [name for name in CASES if name != FAULTY])
def test_export(name, cache, tmp_path):
    torch.manual_seed(1)
    check(exported(name, cache), CASES[name].calls(), tmp_path)


def test_verify_agrees_with_the_host_on_whether_its_plan_corrupts(cache):
    path = exported(FAULTY, cache)
    method, inputs = CASES[FAULTY].calls()[0]
    module = portable_lib._load_for_executorch(str(path))
    (got,) = module.run_method(method, inputs)
    right = torch.allclose(got, inputs[0].sin() + inputs[0].exp(), atol=1e-5)
    memplan("verify", path, status=0 if right else 1)
