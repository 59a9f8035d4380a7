"""Drives the built program, which the MEMPLAN environment variable names."""

import ast
import json
import os
import struct
import subprocess
import tempfile
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
FIXTURES = ROOT / "tests" / "fixtures" / "pt2"
MEMPLAN = os.environ.get("MEMPLAN", str(ROOT / "build" / "bin" / "memplan"))
FORMATS = {
    "f4": "f",
    "f8": "d",
    "i8": "q",
    "i4": "i",
    "i2": "h",
    "i1": "b",
    "u1": "B",
    "b1": "B",
    "f2": "e",
}


def read_npy(path):
    """The type, the shape and the values of a C-ordered file."""
    data = Path(path).read_bytes()
    start = 10 + int.from_bytes(data[8:10], "little")
    header = ast.literal_eval(data[10:start].decode())
    assert not header["fortran_order"]
    values = [
        value
        for (value,) in struct.iter_unpack(
            "<" + FORMATS[header["descr"][1:]], data[start:]
        )
    ]
    return header["descr"], header["shape"], values


def write_npy(path, descr, shape, values, fortran=False):
    header = (
        repr({"descr": descr, "fortran_order": fortran, "shape": tuple(shape)}).encode()
        + b"\n"
    )
    data = struct.pack(f"<{len(values)}{FORMATS[descr[1:]]}", *values)
    Path(path).write_bytes(
        b"\x93NUMPY\1\0" + len(header).to_bytes(2, "little") + header + data
    )


def numbered(folder, stem):
    return sorted(
        folder.glob(f"{stem}_*.npy"), key=lambda path: int(path.stem.split("_")[1])
    )


def follow(data, at):
    """Where a FlatBuffers reference points. The root's is at 0."""
    return at + struct.unpack_from("<I", data, at)[0]


def field(data, table, number):
    """Where a FlatBuffers table keeps a field."""
    vtable = table - struct.unpack_from("<i", data, table)[0]
    return table + struct.unpack_from("<H", data, vtable + 4 + 2 * number)[0]


class CommandTest(unittest.TestCase):
    def setUp(self):
        scratch = tempfile.TemporaryDirectory()
        self.addCleanup(scratch.cleanup)
        self.tmp = Path(scratch.name)
        self.plan, self.weights, self.out = (
            self.tmp / name for name in ("p.mplan", "w.safetensors", "out")
        )

    def call(self, *args, status=0, says=(), **options):
        done = subprocess.run(
            [MEMPLAN, *map(str, args)],
            capture_output=True,
            text=True,
            cwd=self.tmp,
            check=False,
            **options,
        )
        self.assertEqual(done.returncode, status, done.stdout + done.stderr)
        for words in says:
            self.assertIn(words, done.stdout + done.stderr)
        return done.stdout

    def report(self, *args, **expected):
        return json.loads(self.call(*args, "--json", **expected))

    def write(self, name, text):
        path = self.tmp / name
        path.write_text(text)
        return path

    def prepare(self, fixture, *flags):
        """Plans a fixture, and returns the arguments for `run` and `profile`."""
        folder = FIXTURES / fixture
        self.call(
            "plan",
            folder / "model.pt2",
            "-o",
            self.plan,
            "--weights-out",
            self.weights,
            *flags,
        )
        inputs = [
            word for path in numbered(folder, "input") for word in ("--input", path)
        ]
        return [self.plan, "--weights", self.weights, *inputs]
