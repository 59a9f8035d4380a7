"""Runs plans on NumPy arrays. NumPy is imported when a model is first called."""

from __future__ import annotations

import functools
import importlib
import math
import mmap
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from memplan import _core, _plan
from memplan._commands import BadInputError, Option, StrPath

if TYPE_CHECKING:
    import numpy  # type: ignore[import-not-found, unused-ignore]

    Array: TypeAlias = numpy.ndarray[Any, Any]

# Kernels are quickest on whole cache lines, and NumPy aligns to less.
_ALIGNMENT = 64
_MIN_BYTES_TO_ALIGN = 1 << 16


class Port(NamedTuple):
    """An input or an output of an entry point."""

    name: str
    dtype: str | None
    """As PyTorch and NumPy spell it; None for an output that is None."""
    shape: tuple[int, ...]


@functools.cache
def _numpy_type(name: str) -> numpy.dtype[Any]:
    import numpy

    if name in numpy.sctypeDict:
        return numpy.dtype(name)
    try:
        return numpy.dtype(getattr(importlib.import_module("ml_dtypes"), name))
    except ImportError:
        raise ImportError(f"NumPy lacks {name}; pip install ml_dtypes") from None
    except AttributeError:
        raise BadInputError(f"no NumPy array holds {name}") from None


def _check(kind: str, port: Port, array: object) -> None:
    import numpy

    if not isinstance(array, numpy.ndarray):
        raise TypeError(
            f"{kind} '{port.name}' must be a NumPy array, not {type(array).__name__}"
        )
    if port.dtype is None:
        raise BadInputError(f"{kind} '{port.name}' is None, and takes no array")
    if array.dtype != _numpy_type(port.dtype) or array.shape != port.shape:
        raise BadInputError(
            f"{kind} '{port.name}' must be {port.dtype} {list(port.shape)}, "
            f"not {array.dtype} {list(array.shape)}"
        )
    if not array.flags.c_contiguous:
        raise BadInputError(
            f"{kind} '{port.name}' must be contiguous and in C order, but its strides "
            f"are {array.strides}; see numpy.ascontiguousarray"
        )
    if kind == "output" and not array.flags.writeable:
        raise BadInputError(f"output '{port.name}' is read-only")


def _allocate(port: Port) -> Array | None:
    import numpy

    if port.dtype is None:
        return None
    dtype = _numpy_type(port.dtype)
    size = math.prod(port.shape) * dtype.itemsize
    if size < _MIN_BYTES_TO_ALIGN:
        return numpy.empty(port.shape, dtype)
    block = numpy.empty(size + _ALIGNMENT, numpy.uint8)
    return numpy.ndarray(port.shape, dtype, block, -block.ctypes.data % _ALIGNMENT)


def _in_order(
    ports: Sequence[Port], first: Sequence[object], named: Mapping[str, object]
) -> list[object]:
    rest = [port.name for port in ports[len(first) :]]
    if len(first) > len(ports) or sorted(rest) != sorted(named):
        wanted = ", ".join(port.name for port in ports) or "none"
        given = ", ".join([f"{len(first)} by position", *named])
        raise TypeError(f"the inputs are: {wanted}; the call has: {given}")
    return [*first, *(named[name] for name in rest)]


class Model:
    """A plan with its weights and its memory, which `load` and `compile` make.

    Any thread may call it. Calls take turns, without the GIL.
    """

    def __init__(self, core: _core.Model) -> None:
        self._core: _core.Model | None = core
        self._process = os.getpid()
        self.entry_points = tuple(core.entry_points())
        """Their names. The first is the default."""
        self._ports = {
            entry: [
                tuple(Port(name, dtype, tuple(shape)) for name, dtype, shape in side)
                for side in core.ports(entry)
            ]
            for entry in self.entry_points
        }

    def inputs(self, entry: str | None = None) -> tuple[Port, ...]:
        return self._ports[self._entry(entry)][0]

    def outputs(self, entry: str | None = None) -> tuple[Port, ...]:
        return self._ports[self._entry(entry)][1]

    def __call__(self, /, *inputs: Array, **named: Array) -> Any:
        """Calls the first entry point. Gives its output, or a tuple of several."""
        outputs = self._call(self.entry_points[0], inputs, named, None, 0)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def run(
        self,
        inputs: Sequence[Array] | Mapping[str, Array],
        /,
        *,
        out: Sequence[Array | None] | None = None,
        entry: str | None = None,
        lane: int = 0,
    ) -> list[Any]:
        """Gives a list of the outputs, which are new arrays unless `out` has them."""
        if isinstance(inputs, Mapping):
            return self._call(self._entry(entry), (), inputs, out, lane)
        if not isinstance(inputs, Sequence):
            raise TypeError("give the inputs as a list, a tuple or a dict")
        return self._call(self._entry(entry), inputs, {}, out, lane)

    def reset(self) -> None:
        """Puts the state back to what the model was saved with."""
        self._open().reset()

    def close(self) -> None:
        """Frees the memory, once any running call has ended. Outputs stay valid."""
        self._core = None

    def __enter__(self) -> Model:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _open(self) -> _core.Model:
        core = self._core
        if core is None:
            raise BadInputError("the model is closed")
        if os.getpid() != self._process:
            raise RuntimeError("a model's threads do not survive a fork; load it anew")
        return core

    def _entry(self, name: str | None) -> str:
        if name is None:
            return self.entry_points[0]
        if name not in self._ports:
            known = ", ".join(self.entry_points)
            raise BadInputError(f"the plan has no entry point '{name}', only: {known}")
        return name

    def _call(
        self,
        entry: str,
        first: Sequence[object],
        named: Mapping[str, object],
        out: Sequence[Array | None] | None,
        lane: int,
    ) -> list[Any]:
        core = self._open()
        input_ports, output_ports = self._ports[entry]
        inputs = _in_order(input_ports, first, named)
        for port, array in zip(input_ports, inputs, strict=True):
            _check("input", port, array)
        if out is None:
            out = [None] * len(output_ports)
        if not isinstance(out, Sequence) or len(out) != len(output_ports):
            raise TypeError(f"`out` must be a list of {len(output_ports)} items")
        outputs = []
        for port, array in zip(output_ports, out, strict=True):
            if array is not None:
                _check("output", port, array)
            outputs.append(_allocate(port) if array is None else array)
        core.call(entry, inputs, outputs, lane)
        return outputs


def _map(path: StrPath) -> mmap.mmap:
    with open(path, "rb") as file:
        if os.fstat(file.fileno()).st_size == 0:
            raise BadInputError(f"{os.fspath(path)}: it is empty, or not a file")
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def load(
    plan: _plan.Plan | StrPath, /, weights: StrPath | None = None, *, threads: int = 0
) -> Model:
    """Loads a plan, or its file, to run on the CPU.

    `weights` is by default a Plan's `weights_out`. The file is mapped, and must not
    change while the model is open. `threads` are each rank's; 0 divides the cores.
    """
    if threads < 0:
        raise BadInputError("`threads` cannot be negative")
    if isinstance(plan, _plan.Plan):
        data, weights = plan.data, weights or plan.weights_out
    else:
        data = Path(plan).read_bytes()
    return Model(_core.Model(data, None if weights is None else _map(weights), threads))


def compile(
    model: _plan.Model | Sequence[_plan.Model],
    /,
    *,
    threads: int = 0,
    **options: Option,
) -> Model:
    """Plans a model with the options of `plan`, and loads it."""
    options.setdefault("runtime", "memplan")
    with tempfile.TemporaryDirectory() as folder:
        # The mapping outlasts the file's name.
        weights = options.pop("weights_out", None) or Path(folder, "weights")
        return load(_plan.plan(model, weights_out=weights, **options), threads=threads)
