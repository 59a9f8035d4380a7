"""Plans and trains a tiny decoder, and reads the parameters that result."""

import json
import math
import struct

from decoder_harness import DecoderTest, token_rows
from harness import write_npy

SEQ = 5
# An epsilon above the gradients keeps their scale in the update.
ADAMW = ["--lr", "0.1", "--eps", "0.1"]


def flat(nested):
    return (
        flat([x for row in nested for x in row]) if type(nested[0]) is list else nested
    )


def read_safetensors(path):
    """The shape and the values of each tensor."""
    data = path.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start])
    assert header.pop("__metadata__") == {"format": "pt", "producer": "memplan"}
    tensors = {}
    for name, entry in header.items():
        begin, end = entry["data_offsets"]
        letter = {"F32": "f", "F64": "d", "I64": "q"}[entry["dtype"]]
        code = f"<{math.prod(entry['shape'])}{letter}"
        values = struct.unpack(code, data[start + begin : start + end])
        tensors[name] = tuple(entry["shape"]), values
    return tensors


class TrainingTest(DecoderTest):
    def plan_step(self, layout="", rows=2):
        """`rows` are those of all micro-batches and ranks together."""
        words = layout.split()
        parts = math.prod(
            int(words[words.index(flag) + 1])
            for flag in ("--fsdp", "--dp", "--microbatches")
            if flag in words
        )
        sizes = f"--mode train --seq {SEQ} --batch {rows // parts}"
        self.files = self.plan_model(f"{sizes} {layout}")

    def save_ids(self, steps, rows=2):
        ids = token_rows([SEQ] * (steps * rows))
        write_npy(self.tmp / "ids.npy", "<i8", (steps, rows, SEQ), flat(ids))
        return ids

    def command(self, *flags):
        files = ["--input", "ids.npy", "--output-dir", self.out]
        return ["train", *self.files, *files, *flags]

    def changes(self):
        """Of each parameter's elements."""
        saved = read_safetensors(self.out / "model.safetensors")
        self.assertEqual(saved.keys(), self.tensors.keys())
        return {
            name: [a - b for a, b in zip(saved[name][1], flat(old), strict=True)]
            for name, old in self.tensors.items()
        }

    def train(self):
        """The losses and the changes."""
        return self.report(*self.command(*ADAMW, "--poison"))["losses"], self.changes()

    def assert_alike(self, got, wanted, tolerance=1e-3):
        for loss, wanted_loss in zip(got[0], wanted[0], strict=True):
            self.assertAlmostEqual(loss, wanted_loss, delta=tolerance / 10)
        for name, change in wanted[1].items():
            error = math.dist(got[1][name], change)
            self.assertLess(error, tolerance * math.hypot(*change), name)
