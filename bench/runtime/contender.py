"""Holds one model in one runtime, and times some runs for each line of its input.

usage: contender.py PLAN|MODEL INPUT.npy OUTPUT.npy THREADS LIBRARY_FOLDER
At the end of its input it saves the model's output and prints its memory.
"""

import ctypes as c
import json
import mmap
import re
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np  # type: ignore[import-not-found]

# Long enough for the caches to hold this runtime's weights, not another's.
TURN_SECONDS = 0.05
# By memplan_dtype.
ELEMENTS: dict[int, Any] = {1: c.c_uint8, 2: c.c_int8, 3: c.c_int16, 8: c.c_float}


def struct(**fields: Any) -> Any:
    """A struct of memplan/runtime.h, with its size set."""
    layout = [("size", c.c_size_t), *fields.items()]
    kind = type("Struct", (c.Structure,), {"_fields_": layout})
    return kind(c.sizeof(kind))


class Memplan:
    def __init__(self, plan: Path, libraries: Path, threads: int) -> None:
        u32, u64, size, pointer = c.c_uint32, c.c_uint64, c.c_size_t, c.c_void_p
        self.core = c.CDLL(str(libraries / "libmemplan_core.so"))
        cpu = c.CDLL(str(libraries / "libmemplan_cpu.so"))
        cpu.memplan_cpu_backend.restype = pointer
        self.core.memplan_instance_bytes.restype = size
        self.core.memplan_workspace_bytes.restype = u64
        self.error = struct(code=c.c_int32, message=c.c_char * 256)
        self.mappings: list[mmap.mmap] = []

        loaded, weights, self.instance = pointer(), pointer(), pointer()
        self.call("load_plan", *self.map_file(plan), c.byref(loaded))
        sizes = struct(counts=u32 * 4, arena=u64, state=u64, weights=u64, alignment=u64)
        self.call("get_sizes", loaded, 0, c.byref(sizes))
        file = self.map_file(plan.with_suffix(".safetensors"))
        self.call("find_weights", loaded, 0, *file, c.byref(weights))

        options = struct(
            backend=pointer,
            kernels=pointer,
            kernel_count=u32,
            threads=u32,
            world=pointer,
            rank=u32,
            allow_tf32=c.c_bool,
        )
        options.backend, options.threads = cpu.memplan_cpu_backend(), threads
        books = self.allocate(
            self.core.memplan_instance_bytes(loaded, c.byref(options))
        )
        self.call("create", loaded, c.byref(options), *books, c.byref(self.instance))
        workspace = self.core.memplan_workspace_bytes(self.instance)
        self.sizes = {"arena_bytes": sizes.arena, "workspace_bytes": workspace}

        def region(count: int) -> Any:
            return (size * 2)(*(part.value for part in self.allocate(count)))

        memory = struct(
            arenas=pointer,
            arena_count=u32,
            weights=pointer,
            weight_bytes=size,
            state=size * 2,
            workspace=size * 2,
            externals=pointer,
            external_count=u32,
            keep_state=c.c_bool,
        )
        arena = region(sizes.arena)
        memory.arenas, memory.arena_count = c.addressof(arena), 1
        memory.weights, memory.weight_bytes = weights, sizes.weights
        memory.state, memory.workspace = region(sizes.state), region(workspace)
        self.call("bind", self.instance, c.byref(memory))
        self.output = self.find_output()

    def call(self, name: str, *arguments: Any) -> None:
        if getattr(self.core, f"memplan_{name}")(*arguments, c.byref(self.error)):
            sys.exit(f"memplan_{name}: {self.error.message.decode()}")

    def keep(self, mapping: mmap.mmap) -> tuple[Any, Any]:
        self.mappings.append(mapping)
        address = np.frombuffer(mapping, np.uint8).ctypes.data
        return c.c_void_p(address), c.c_size_t(len(mapping))

    def map_file(self, path: Path) -> tuple[Any, Any]:
        with path.open("rb") as file:
            return self.keep(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))

    def allocate(self, count: int) -> tuple[Any, Any]:
        return self.keep(mmap.mmap(-1, max(count, 1), flags=mmap.MAP_PRIVATE))

    def run(self, x: Any) -> Any:
        data = c.c_void_p(x.ctypes.data)
        self.call("write_input", self.instance, 0, 0, data, c.c_size_t(x.nbytes))
        self.call("run", self.instance, 0)
        return self.output

    def find_output(self) -> Any:
        """The output, where it lies in the arena."""
        y = struct(
            name=c.c_char_p,
            flags=c.c_bool * 3,
            dtype=c.c_int32,
            axes=c.c_uint32,
            shape=c.POINTER(c.c_int64),
            strides=c.POINTER(c.c_int64),
            bytes=c.c_uint64,
            data=c.c_void_p,
        )
        self.call("get_output", self.instance, 0, 0, c.byref(y))
        element = ELEMENTS[y.dtype]
        return np.lib.stride_tricks.as_strided(
            np.ctypeslib.as_array(c.cast(y.data, c.POINTER(element)), (1,)),
            y.shape[: y.axes],
            [c.sizeof(element) * stride for stride in y.strides[: y.axes]],
        )


class OnnxRuntime:
    def __init__(self, model: Path, threads: int) -> None:
        import onnxruntime  # type: ignore[import-not-found]

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        self.session = onnxruntime.InferenceSession(
            model, options, ["CPUExecutionProvider"]
        )
        self.input = self.session.get_inputs()[0].name
        self.sizes: dict[str, int] = {}

    def run(self, x: Any) -> Any:
        return self.session.run(None, {self.input: x})[0]


class LiteRt:
    """Its default delegate is XNNPACK."""

    def __init__(self, model: Path, threads: int) -> None:
        from ai_edge_litert import interpreter  # type: ignore[import-not-found]

        self.interpreter = interpreter.Interpreter(str(model), num_threads=threads)
        self.interpreter.allocate_tensors()
        self.input = self.interpreter.get_input_details()[0]["index"]
        self.output = self.interpreter.get_output_details()[0]["index"]
        self.sizes: dict[str, int] = {}

    def run(self, x: Any) -> Any:
        self.interpreter.set_tensor(self.input, x)
        self.interpreter.invoke()
        return self.interpreter.get_tensor(self.output)


def peak_resident_bytes() -> int:
    """Unlike getrusage, this does not count the parent's memory before exec."""
    status = Path("/proc/self/status").read_text()
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+) kB", status)[0])


def main() -> None:
    model, given, output, threads, libraries = sys.argv[1:]
    x = np.load(given)
    peers: dict[str, Any] = {".onnx": OnnxRuntime, ".tflite": LiteRt}
    if peer := peers.get(Path(model).suffix):
        runtime = peer(Path(model), int(threads))
    else:
        runtime = Memplan(Path(model), Path(libraries), int(threads))
    for _ in sys.stdin:
        times: list[float] = []
        while sum(times) < TURN_SECONDS:
            y = None  # So that two outputs are never resident.
            start = time.perf_counter()
            y = runtime.run(x)
            times.append(time.perf_counter() - start)
        print(statistics.median(times), flush=True)
    print(json.dumps({"peak_bytes": peak_resident_bytes(), **runtime.sizes}))
    np.save(output, y)


if __name__ == "__main__":
    main()
