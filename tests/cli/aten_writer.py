"""Writes .pt2 files of f32 and i64 tensors with the standard library."""

import json
import math
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

FLOAT, LONG = 7, 5


@dataclass(frozen=True)
class Name:
    """Of a tensor, as an argument."""

    name: str


def argument(value):
    if isinstance(value, Name):
        return {"as_tensor": {"name": value.name}}
    if isinstance(value, list) and isinstance(value[0], Name):
        return {"as_tensors": [{"name": each.name} for each in value]}
    kinds = {bool: "bool", int: "int", float: "float", str: "string", list: "ints"}
    return {f"as_{kinds[type(value)]}": value}


def aten(op: str, result: str, /, **arguments):
    """Arguments are in the order of the operator's schema."""
    return {
        "target": f"torch.ops.aten.{op}" + ("" if "." in op else ".default"),
        "inputs": [
            {"name": name, "arg": argument(value)} for name, value in arguments.items()
        ],
        "outputs": [argument(Name(result))],
        "metadata": {},
    }


def layout(dtype: int, shape: Sequence[int]):
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return {
        "dtype": dtype,
        "sizes": [{"as_int": each} for each in shape],
        "strides": [{"as_int": each} for each in strides],
        "storage_offset": {"as_int": 0},
        "device": {"type": "cpu"},
        "layout": 7,
    }


def write_pt2(path: Path, inputs: Sequence[str], nodes, output: str, tensors):
    """`tensors` has the type and the shape of every input and result."""
    given, result = [argument(Name(each)) for each in inputs], argument(Name(output))
    program = {
        "graph_module": {
            "graph": {
                "inputs": given,
                "outputs": [result],
                "nodes": nodes,
                "tensor_values": {k: layout(*v) for k, v in tensors.items()},
            },
            "signature": {
                "input_specs": [{"user_input": {"arg": each}} for each in given],
                "output_specs": [{"user_output": {"arg": result}}],
            },
        },
        "range_constraints": {},
        "schema_version": {"major": 8, "minor": 20},
    }
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("archive/archive_format", "pt2")
        archive.writestr("archive/archive_version", "0")
        archive.writestr("archive/byteorder", "little")
        archive.writestr("archive/models/model.json", json.dumps(program))
    return path
