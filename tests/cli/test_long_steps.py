"""Training steps of so many micro-batches that a stretch of them repeats."""

import json

import llama_files
from harness import CommandTest
from train_harness import ADAMW, TrainingTest

ROWS = 660


class RepeatedStepTest(TrainingTest):
    def test_every_micro_batch_counts_once(self):
        self.make_model(num_hidden_layers=3, hidden_size=8, intermediate_size=8)
        self.save_ids(steps=1, rows=2 * ROWS)

        def train(layout):
            self.plan_step(layout, rows=2 * ROWS)
            return self.report(*self.command(*ADAMW))["losses"], self.changes()

        wanted = train("")
        for layout in "", "--pp 3 --fsdp 2 --checkpoint full":
            with self.subTest(layout):
                self.assert_alike(train(f"--microbatches {ROWS} {layout}"), wanted)


class LongPlanTest(CommandTest):
    def setUp(self):
        super().setUp()
        self.write("config.json", json.dumps(llama_files.config(num_hidden_layers=32)))
        self.command = ["plan", "config.json", "--mode", "train", "--seq", 8]
        self.command += ["--algorithm", "greedy"]

    def test_repeating_gives_the_figures_of_placing_each(self):
        self.command += ["--microbatches", 64, "--fsdp", 2]
        repeated = self.report(*self.command)
        placed = self.report(*self.command, "--buffers", "all.csv")
        for key in "as_given_bytes", "lower_bound_bytes", "sent_bytes", "entry_points":
            self.assertEqual(repeated[key], placed[key], key)
        self.assertIn("@32,", (self.tmp / "all.csv").read_text())

    def test_too_many_steps_are_counted_and_refused(self):
        says = ["steps, which is more than 2,000,000"]
        self.call(*self.command, "--microbatches", 4096, status=2, says=says)

    def test_each_of_many_ranks_is_listed_with_its_coordinates(self):
        ranks = self.report(*self.command, "--dp", 5, "--pp", 2)["ranks"]
        self.assertEqual(
            [(r["rank"], r["program"], r["coordinates"]["dp"]) for r in ranks],
            [(i, i // 5, i % 5) for i in range(10)],
        )
