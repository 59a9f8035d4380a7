"""Runs a plan through the runtime's C API, which keeps state between calls."""

import ctypes
import functools
from ctypes import byref, c_char, c_int32, c_size_t, c_uint32, c_uint64, c_void_p
from pathlib import Path

import numpy as np
from harness import MEMPLAN

ALIGNMENT = 4096


def struct(**fields):
    """Makes instances of a struct that begins with its size."""
    layout = {"_fields_": [("size", c_size_t), *fields.items()]}
    kind = type("Struct", (ctypes.Structure,), layout)
    return functools.partial(kind, ctypes.sizeof(kind))


Region = c_size_t * 2
Error = struct(code=c_int32, message=c_char * 256)
Sizes = struct(
    counts=c_uint32 * 4,
    arena=c_uint64,
    state=c_uint64,
    weights=c_uint64,
    alignment=c_uint64,
)
Options = struct(
    backend=c_void_p,
    kernels=c_void_p,
    kernel_count=c_uint32,
    threads=c_uint32,
    world=c_void_p,
    rank=c_uint32,
    allow_tf32=ctypes.c_bool,
    stream=c_void_p,
    no_graphs=ctypes.c_bool,
)
Memory = struct(
    arenas=c_void_p,
    arena_count=c_uint32,
    weights=c_void_p,
    weight_bytes=c_size_t,
    state=Region,
    workspace=Region,
    externals=c_void_p,
    external_count=c_uint32,
    keep_state=ctypes.c_bool,
)


@functools.cache
def function(library, name, result=c_int32):
    path = Path(MEMPLAN).parents[1] / "lib" / f"libmemplan_{library}.so"
    found = ctypes.CDLL(path)["memplan_" + name]
    found.restype = result
    return found


def call(name, *arguments):
    error = Error()
    code = function("core", name)(*arguments, byref(error))
    assert code == 0, error.message.decode()


def span(array):
    return c_void_p(array.ctypes.data), c_size_t(array.nbytes)


def block(size):
    """Full of a pattern, so that a read of what nothing wrote shows."""
    memory = np.full(size + ALIGNMENT, 0xA5, np.uint8)
    return memory[-memory.ctypes.data % ALIGNMENT :][:size]


def loaded(path):
    data = np.fromfile(path, np.uint8)
    memory = block(data.size)
    memory[:] = data
    return memory


def run_plan(plan_path, weights_path, backend, calls, expected):
    """The outputs of each call, with the types and shapes of `expected`."""
    data, file = loaded(plan_path), loaded(weights_path)
    plan, weights, instance, sizes = c_void_p(), c_void_p(), c_void_p(), Sizes()
    call("load_plan", *span(data), byref(plan))
    call("get_sizes", plan, 0, byref(sizes))
    call("find_weights", plan, 0, *span(file), byref(weights))
    options = Options(function(backend, backend + "_backend", c_void_p)(), threads=2)
    books = block(function("core", "instance_bytes", c_size_t)(plan, byref(options)))
    call("create", plan, byref(options), *span(books), byref(instance))
    try:
        scratch = function("core", "workspace_bytes", c_uint64)(instance)
        blocks = [block(size) for size in (sizes.arena, sizes.state, scratch)]
        arena, state, workspace = (Region(b.ctypes.data, b.size) for b in blocks)
        memory = Memory(
            ctypes.addressof(arena), 1, weights, sizes.weights, state, workspace
        )
        call("bind", instance, byref(memory))
        results = [[np.empty_like(y) for y in outputs] for outputs in expected]
        for inputs, outputs in zip(calls, results, strict=True):
            blocks[0][:] = 0xA5
            for i, x in enumerate(inputs):
                call("write_input", instance, 0, i, *span(x))
            call("run", instance, 0)
            for i, y in enumerate(outputs):
                call("read_output", instance, 0, i, *span(y))
        return results
    finally:
        function("core", "destroy", None)(instance)
