"""The low-precision shard outlives the first backward pass.

With one FSDP rank nothing is gathered, so the full parameter is that shard.
Without resharding or synchronising, no pass casts it again:

    pass    F0 F1 B0 B1
    shard   #  #  #  #
                    ^ a hook that frees it after a backward pass does so here
"""

import itertools
import struct
from typing import NamedTuple

from harness import follow
from pte_files import Table
from train_harness import TrainingTest

LAYOUT = "--fsdp 1 --grad-sync last --reshard off --schedule gpipe --microbatches 2"
SHARD = "model.layers.0.low_precision"
# Of schema/plan.fbs.
PROGRAMS, STRINGS = 4, 8
BUFFERS, VIEWS, OPERANDS, ORIGINS, STEPS = 1, 6, 7, 9, 10
MATMUL, READ, WRITE = 15, 1, 2


class Step(NamedTuple):
    number: int
    name: str
    is_matmul: bool
    reads: list
    writes: list

    def pass_name(self):
        (microbatch,) = {b.split("@")[1] for b in self.reads + self.writes if "@" in b}
        return ("B" if self.name.endswith(".backward") else "F") + microbatch


class PlanFile:
    """The steps of the first program, and where its buffers are described."""

    def __init__(self, path):
        self.data = bytearray(path.read_bytes())
        root = Table(self.data)
        self.program = root.tables(PROGRAMS)[0]
        strings = [
            self.data[s.at + 4 :][
                : struct.unpack_from("<I", self.data, s.at)[0]
            ].decode()
            for s in root.tables(STRINGS)
        ]
        buffers = self.structs(BUFFERS, "16xI4x")
        self.names = [strings[name] for (name,) in buffers.values()]
        self.places = dict(zip(self.names, buffers, strict=True))
        views = list(self.structs(VIEWS, "8xI20x").values())
        operands = list(self.structs(OPERANDS, "I4xB3x").values())
        origins = list(self.structs(ORIGINS, "I20x").values())
        self.steps = []
        for begin, count, origin, op in self.structs(STEPS, "II4xI5xB2x").values():
            own = operands[begin : begin + count]
            reads, writes = (
                [self.names[views[view][0]] for view, access in own if access == kind]
                for kind in (READ, WRITE)
            )
            name = strings[origins[origin][0]]
            self.steps.append(Step(len(self.steps), name, op == MATMUL, reads, writes))

    def structs(self, number, code):
        """By their place in the file."""
        at = follow(self.data, self.program.find(number))
        (count,) = struct.unpack_from("<I", self.data, at)
        size = struct.calcsize("<" + code)
        places = range(at + 4, at + 4 + count * size, size)
        return {p: struct.unpack_from("<" + code, self.data, p) for p in places}

    def move_onto(self, buffer, other):
        offset = struct.unpack_from("<q", self.data, self.places[other])
        struct.pack_into("<q", self.data, self.places[buffer], *offset)


class EarlyFreeTest(TrainingTest):
    def setUp(self):
        super().setUp()
        self.make_model(num_hidden_layers=1)
        self.save_ids(2)
        self.plan_step("--dtype bf16 " + LAYOUT)
        self.file = PlanFile(self.plan)
        self.matmuls = [step for step in self.file.steps if step.is_matmul]

    def test_every_pass_reads_the_one_shard_and_trains_right(self):
        order = [name for name, _ in itertools.groupby(self.matmuls, Step.pass_name)]
        self.assertEqual(order, ["F0", "F1", "B0", "B1"])
        self.assertEqual(self.file.names.count(SHARD), 1)
        (cast,) = (step for step in self.file.steps if SHARD in step.writes)
        self.assertEqual(cast.reads, ["model.layers.0.master"])
        # Each of the layer's seven matrices, once a pass.
        readers = [step.pass_name() for step in self.matmuls if SHARD in step.reads]
        self.assertEqual(readers, [name for name in order for _ in range(7)])

        self.call("verify", self.plan)
        got = self.train()
        self.plan_step("--dtype f32")
        self.assert_alike(got, self.train(), tolerance=0.1)

    def test_a_plan_that_releases_it_after_b0_is_rejected(self):
        in_b1 = [step for step in self.matmuls if step.pass_name() == "B1"]
        reader = next(step for step in in_b1 if SHARD in step.reads)
        # What B1 makes before it reaches the layer takes the released bytes.
        before = self.file.steps[in_b1[0].number : reader.number]
        heir = next(b for step in before for b in step.writes if b.endswith("@1"))
        self.file.move_onto(heir, SHARD)
        self.plan.write_bytes(self.file.data)

        error = self.report("verify", self.plan, status=1)["error"]
        (line,) = (line for line in error.splitlines() if f"'{SHARD}' and" in line)
        self.assertIn(f"'{SHARD}' and '{heir}' share bytes", line)
        self.assertRegex(
            line,
            rf"; step {reader.number} \(\w+ 'model.layers.0.mlp.down_proj.backward'\) "
            rf"still reads '{SHARD}', and also uses .*@1'",
        )
        self.assertNotIn("@0", line)
        self.call(*self.command(), status=1, says=[line])
        # A traced run, which trusts no lifetime, sees the damage done.
        says = [f"read '{SHARD}' after", f"had written '{heir}'"]
        self.call("profile", *self.files, status=1, says=says)
