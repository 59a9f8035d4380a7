"""Training plans from a config alone, against figures worked out by hand."""

import json
import math
import re

import llama_files
from harness import CommandTest

HIDDEN, LAYERS, SEQ, ALIGNMENT = 16, 4, 32, 64
# The elements of each unit of parameters. The head's has the last norm.
LAYER = 2 * HIDDEN + 2 * HIDDEN * (HIDDEN + 8) + 3 * HIDDEN * 24
EMBEDDING = 37 * HIDDEN
HEAD = EMBEDDING + HIDDEN
UNITS = [EMBEDDING, *[LAYER] * LAYERS, HEAD]


def aligned(size):
    return math.ceil(size / ALIGNMENT) * ALIGNMENT


class TrainingLayoutTest(CommandTest):
    def setUp(self):
        super().setUp()
        config = llama_files.config(num_hidden_layers=LAYERS)
        self.write("config.json", json.dumps(config))

    def words(self, command, flags):
        fixed = f"{command} config.json --mode train --algorithm greedy"
        seq = "" if re.search(r"seq\b", flags) else f"--seq {SEQ}"
        return f"{fixed} {seq} {flags}".split()

    def ask(self, flags, command="plan", **expected):
        return self.report(*self.words(command, flags), **expected)


class StateTest(TrainingLayoutTest):
    def test_a_shard_takes_twelve_bytes_a_parameter_with_its_padding(self):
        layouts = {"": 1, "--fsdp 7": 7, "--fsdp 3 --cp 2": 6, "--fsdp 2 --dp 2": 2}
        for flags, shards in layouts.items():
            with self.subTest(flags):
                report = self.ask(f"{flags} --dtype bf16 --microbatches 2")
                sizes = [4 * math.ceil(unit / shards) for unit in UNITS]
                masters = sum(map(aligned, sizes))
                # The optimizer also counts its steps.
                self.assertEqual(report["state_bytes"], 3 * masters + ALIGNMENT)
                expected = {
                    "parameters": masters,
                    "gradients": sum(sizes),
                    "optimizer": 2 * masters + ALIGNMENT,
                }
                for rank in report["ranks"]:
                    self.assertEqual(rank["sharded"], expected)

    def test_rewrites_keep_the_gradient_shards(self):
        flags = "--fsdp 2 --dtype bf16 --batch 8 --arena-budget min"
        self.assertEqual(self.ask(flags)["sharded"]["gradients"], 2 * sum(UNITS))

    def test_each_stage_has_its_own_shards(self):
        ranks = self.ask("--pp 2")["ranks"]
        self.assertEqual(
            [rank["sharded"]["gradients"] for rank in ranks],
            [4 * (2 * LAYER + end) for end in (EMBEDDING, HEAD)],
        )

    def test_the_split_adds_up_and_reads_the_same_as_text(self):
        flags = "--pp 2 --fsdp 2 --tp 2 --cp 2 --dtype bf16 --microbatches 3"
        report = self.ask(flags)
        for rank in report["ranks"]:
            split = rank["peak_split"]
            self.assertEqual(sum(split.values()), rank["total_bytes"])
            self.assertGreater(split["parameters"], rank["sharded"]["parameters"])
        text = self.call(*self.words("plan", flags), says=["Sharded: parameters"])
        for kind, size in report["peak_split"].items():
            self.assertRegex(text, rf"(?m)^  {kind} .* {size:,}\b")

    def test_gathered_tokens_that_are_saved_count_as_activations(self):
        report = self.ask("--tp 2 --sequence-parallel --batch 8", "inspect")
        kinds = [
            buffer["kind"]
            for buffer in report["peak"]["buffers"]
            if buffer["name"].endswith("layernorm.all_gather")
        ]
        self.assertGreaterEqual(len(kinds), LAYERS)
        self.assertEqual(set(kinds), {"activations"})


class WireTest(TrainingLayoutTest):
    def test_resharding_and_syncing_send_what_they_should(self):
        shards, m = 4, 3
        # In bytes for each element that leaves the rank: a gather sends 2 and a
        # reduction 4. Backward does not read the embedding, and the head ends
        # the forward pass and begins the backward one.
        layers_and_ends = {
            "--reshard on --grad-sync every": (8 * m, 6 * m),
            "--reshard on --grad-sync last": (4 * m + 4, 2 * m + 4),
            "--reshard off --grad-sync every": (6 * m, 6 * m),
            "--reshard off --grad-sync last": (6, 6),
        }
        # Two all-reduces: the number of targets in i64, and the loss in f32.
        scalars = 2 * (8 + 4) * (shards - 1) // shards
        for flags, (layer, end) in layers_and_ends.items():
            with self.subTest(flags):
                layout = f"--fsdp {shards} --microbatches {m} --dtype bf16"
                whole = layer * LAYERS * LAYER + end * (EMBEDDING + HEAD)
                self.assertEqual(
                    self.ask(f"{layout} {flags}")["sent_bytes"],
                    whole * (shards - 1) // shards + scalars,
                )

    def test_the_ring_sends_twice_as_many_blocks_backward(self):
        for ring in (2, 3):
            with self.subTest(ring):
                # FSDP over as many ranks sends the same for the parameters.
                with_ring, without = (
                    self.ask(f"--{axis} {ring} --seq 24")["sent_bytes"]
                    for axis in ("cp", "fsdp")
                )
                block = 2 * (24 // ring) * 8 * 4
                self.assertEqual(
                    with_ring - without, LAYERS * (1 + 2) * (ring - 1) * block
                )

    def test_a_boundary_carries_each_microbatch_both_ways(self):
        ranks = self.ask("--pp 4 --microbatches 5")["ranks"]
        one_way = 5 * SEQ * HIDDEN * 4
        self.assertEqual(
            [rank["sent_bytes"] for rank in ranks],
            [one_way, 2 * one_way, 2 * one_way, one_way],
        )


class ActivationTest(TrainingLayoutTest):
    def in_flight(self, flags, stage):
        """The micro-batches with buffers at the peak, and with received ones."""
        report = self.ask(f"--pp 4 --batch 8 {flags} --rank {stage}", "inspect")
        names = "\n".join(buffer["name"] for buffer in report["peak"]["buffers"])
        return [
            len(set(re.findall(rf"{stem}@(\d+)", names)))
            for stem in ("self_attn.log_sum_exp", "pipeline.received")
        ]

    def test_a_stage_holds_the_microbatches_that_its_schedule_has_in_flight(self):
        for schedule, m in (("1f1b", 2), ("1f1b", 6), ("gpipe", 6)):
            for stage in range(4):
                with self.subTest(schedule=schedule, m=m, stage=stage):
                    held = m if schedule == "gpipe" else min(m, 4 - stage)
                    flags = f"--schedule {schedule} --microbatches {m}"
                    self.assertEqual(
                        self.in_flight(flags, stage), [held, held if stage else 0]
                    )

    def test_checkpointing_policies_order_the_arena(self):
        none, selective, full = (
            self.ask(f"--batch 8 --checkpoint {policy}")["arena_bytes"]
            for policy in ("none", "selective", "full")
        )
        self.assertGreater(none, selective)
        self.assertGreater(selective, full)


class AdviceTest(TrainingLayoutTest):
    def advice(self, flags):
        return {
            row["kind"]: row["text"] for row in self.ask(flags, "inspect")["advice"]
        }

    def test_it_names_the_flags_that_would_help(self):
        heavy = self.advice("--batch 16 --pp 2 --microbatches 4 --schedule gpipe")
        self.assertIn("--schedule 1f1b holds at most 2 of the 4", heavy["schedule"])
        self.assertIn("--checkpoint selective or full", heavy["checkpoint"])
        self.assertFalse({"fsdp", "idle", "largest"} & heavy.keys())
        light = self.advice("--seq 2 --dp 2")
        self.assertIn("give its ranks to --fsdp", light["fsdp"])
        self.assertFalse({"schedule", "checkpoint", "reshard"} & light.keys())
        kept = "--seq 2 --fsdp 8 --microbatches 2 --reshard off --grad-sync last"
        self.assertLessEqual({"reshard", "grad_sync"}, self.advice(kept).keys())

    def test_it_does_not_name_the_flags_in_force(self):
        advice = self.advice("--batch 16 --pp 2 --microbatches 4 --checkpoint full")
        self.assertNotRegex(" ".join(advice.values()), "--checkpoint|--schedule")


class FitTest(TrainingLayoutTest):
    def test_it_finds_the_value_whose_plan_just_fits(self):
        layout = "--pp 2 --fsdp 2 --schedule gpipe"
        for vary, value in {"batch": 3, "seq": 40, "microbatches": 5}.items():
            with self.subTest(vary):
                needed = self.ask(f"{layout} --{vary} {value}")["required_bytes"]
                report = self.ask(f"{layout} --vary {vary} --capacity {needed}", "fit")
                self.assertEqual(
                    (report["value"], report["limited_by"]), (value, "arena")
                )

    def test_under_1f1b_it_stops_where_memory_levels_off(self):
        for layout in ("--pp 3", "--fsdp 2 --dtype bf16 --grad-sync last"):
            with self.subTest(layout):
                asked = f"{layout} --vary microbatches --capacity 1GiB"
                report = self.ask(asked, "fit")
                self.assertEqual(report["limited_by"], "plateau")
                longer = self.ask(f"{layout} --microbatches {report['value'] + 4}")
                for short, long in zip(report["ranks"], longer["ranks"], strict=True):
                    # What reordering saves depends on the step's length.
                    growth = long["as_given_bytes"] - short["as_given_bytes"]
                    # An id and a target for each token, in i64.
                    self.assertLessEqual(growth, 4 * SEQ * 2 * 8)

    def test_it_says_what_to_shard_when_nothing_fits(self):
        words = self.words("fit", "--seq 2 --vary batch --capacity 1KiB")
        self.call(*words, status=1, says=["limited by the state", "--fsdp"])


class RefusalTest(TrainingLayoutTest):
    def test_a_layout_that_cannot_work_names_its_flags(self):
        for flags, named in {
            "--tp 3": ["--tp 3", "choose from 1, 2, 4"],
            "--pp 5": ["--pp 5", "4 layers"],
            "--pp 2 --stage-layers 1,1,2": ["--stage-layers", "--pp is 2"],
            "--fsdp 60000 --dp 60000": ["--fsdp 60000", "--dp 60000"],
            "--microbatches 0": ["--microbatches"],
            "--schedule interleaved": ["--schedule", "1f1b or gpipe"],
            "--lanes 2": ["--lanes", "--mode decode"],
        }.items():
            with self.subTest(flags):
                self.ask(flags, status=2, says=named)

    def test_microbatches_vary_only_in_training(self):
        asked = ("--vary", "microbatches", "--capacity", "1GiB")
        self.call("fit", "config.json", *asked, status=2, says=["--mode train"])
