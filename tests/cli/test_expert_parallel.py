"""--ep: layouts against one rank, under any routing, and their sizes."""

import json
import math

import expert_files
from decoder_harness import token_rows
from harness import read_npy, write_npy
from test_experts import config_of
from train_harness import ADAMW, TrainingTest, flat

# Of 6 experts, the last rank's under --ep 2 and 3.
LAST = (4, 5)


class ExpertsTest(TrainingTest):
    def make_model(self, favoured=()):
        self.tensors = expert_files.write(self.tmp / "model", favoured)

    def launched(self, command, count):
        done, statuses = self.launch(*[[*command, "--json"]] * count)
        self.assertEqual(statuses, [0] * count, done.stdout + done.stderr)
        return json.loads(done.stdout)


class InferenceTest(ExpertsTest):
    def logits(self, layout):
        files = self.plan_model(f"--seq 5 {layout}")
        self.call("run", *files, "--input", "ids.npy", "--output-dir", self.out)
        return read_npy(self.out / "output_0.npy")[2]

    def test_layouts_give_the_logits_of_one_rank(self):
        write_npy(self.tmp / "ids.npy", "<i8", (4, 5), flat(token_rows([5] * 4)))
        for favoured in (), LAST:
            self.make_model(favoured)
            wanted = self.logits("--batch 4")
            for layout in (
                "--batch 4 --tp 4 --ep 2",
                "--batch 1 --dp 4 --ep 2 --arena-budget min",
                "--batch 2 --dp 2 --tp 2 --sequence-parallel --cp 2 --pp 2 --ep 4",
            ):
                with self.subTest(layout, favoured=favoured):
                    error = math.dist(self.logits(layout), wanted)
                    self.assertLess(error, 1e-5 * math.hypot(*wanted))

    def generating(self, layout):
        """Some ranks have no row at all, or none that is still at work."""
        self.write("prompts.json", json.dumps(token_rows([19, 1, 9, 3, 17])))
        files = self.plan_model(f"--mode decode --seq 21 --prefill-chunk 16 {layout}")
        return ["generate", *files, "--prompts", "prompts.json", "--max-new-tokens", 4]

    def test_ranks_with_other_prompts_keep_in_step(self):
        def tokens(report):
            return [output["tokens"] for output in report["outputs"]]

        self.make_model()
        wanted = tokens(self.report(*self.generating("")))
        command = self.generating("--batch 2 --dp 2 --tp 2 --pp 2 --lanes 2 --ep 2")
        self.assertEqual(tokens(self.report(*command)), wanted)
        command = self.generating("--batch 2 --dp 3 --ep 3")
        self.assertEqual(tokens(self.report(*command)), wanted)
        self.assertEqual(tokens(self.launched(command, 3)), wanted)


class TrainingLayoutsTest(ExpertsTest):
    def test_layouts_train_as_one_rank_does(self):
        self.make_model()
        self.save_ids(2, 12)
        # The norm must count each expert once.
        self.plan_step("--clip-grad-norm 0.5", 12)
        wanted = self.train()
        for layout in (
            "--fsdp 2 --tp 2 --microbatches 2",
            "--fsdp 4 --ep 2 --microbatches 3 --checkpoint selective",
            "--dp 4 --ep 2 --cp 2 --arena-budget min",
            "--fsdp 2 --dp 3 --ep 6 --microbatches 2 --grad-sync last",
            "--tp 4 --ep 2 --sequence-parallel",
            "--fsdp 2 --tp 2 --ep 4 --pp 2 --microbatches 3 --checkpoint full",
        ):
            with self.subTest(layout):
                self.plan_step(f"{layout} --clip-grad-norm 0.5", 12)
                self.assert_alike(self.train(), wanted)

    def test_one_rank_may_get_every_token(self):
        self.make_model(LAST)
        self.save_ids(1, 3)
        flags = [*ADAMW, "--weight-decay", "0"]
        results = []
        for layout in "", "--fsdp 3 --ep 3":
            self.plan_step(layout, 3)
            losses = self.report(*self.command(*flags))["losses"]
            moved = {k: v for k, v in self.changes().items() if math.hypot(*v) > 1e-6}
            results.append((losses, moved))
        self.assert_alike(*results)
        used = {name.split(".")[-3] for name in results[1][1] if ".experts." in name}
        self.assertEqual(used, set(map(str, LAST)))

    def test_training_resumes_under_another_layout(self):
        self.make_model()
        self.save_ids(2, 4)
        self.plan_step("", 4)
        wanted = self.train()
        self.plan_step("--fsdp 4 --ep 2", 4)
        first = self.report(*self.command(*ADAMW, "--steps", 1))["losses"]
        self.plan_step("--dp 2 --tp 2 --ep 4", 4)
        second = self.launched(self.command("--resume", self.out), 4)["losses"]
        self.assert_alike((first + second, self.changes()), wanted)


class SizesTest(ExpertsTest):
    HIDDEN, WIDTH, EXPERTS, CHOSEN, TOKENS = 64, 32, 16, 4, 256

    def sizes(self, flags, command="plan", **expected):
        config = config_of(
            "mixtral",
            hidden_size=self.HIDDEN,
            intermediate_size=self.WIDTH,
            num_local_experts=self.EXPERTS,
            num_experts_per_tok=self.CHOSEN,
            num_hidden_layers=1,
        )
        self.write("config.json", json.dumps(config))
        words = ["config.json", "--seq", self.TOKENS, "--target", "cuda"]
        return self.report(command, *words, *flags.split(), **expected)

    def test_a_rank_holds_its_own_experts(self):
        experts = 4 * 3 * self.EXPERTS * self.HIDDEN * self.WIDTH
        for layout, ep, saved in ("--dp 8", 4, 3 / 4), ("--tp 2 --dp 2", 4, 1 / 4):
            whole, divided = (self.sizes(f"{layout} --ep {n}") for n in (1, ep))
            self.assertEqual(
                whole["weight_bytes"] - divided["weight_bytes"], saved * experts
            )
        whole, divided = (self.sizes(f"--mode train --fsdp 8 --ep {n}") for n in (1, 4))
        self.assertEqual(whole["sharded"], divided["sharded"])

    def test_a_token_goes_once_to_each_rank_with_a_slot_for_each_expert_there(self):
        for ranks, slots in (2, self.CHOSEN), (8, 2):
            report = self.sizes(f"--dp {ranks} --ep {ranks}")
            row = 2 * 4 * self.HIDDEN + slots * (8 + 4)
            self.assertEqual(report["sent_bytes"], (ranks - 1) * self.TOKENS * row)
            results = ranks * self.TOKENS * 4 * self.HIDDEN * slots
            self.assertTrue(results < report["arena_bytes"] < 2 * results)

    def test_the_balanced_figure_does_not_grow_with_the_ranks(self):
        for mode in "--mode forward", "--mode train":
            alone = self.sizes(mode)
            self.assertEqual(alone["balanced_arena_bytes"], alone["arena_bytes"])
            for ranks in 2, 16:
                report = self.sizes(f"{mode} --dp {ranks} --ep {ranks}")
                balanced = report["balanced_arena_bytes"]
                self.assertTrue(0.5 < balanced / alone["arena_bytes"] < 2.5, balanced)
                self.assertLess(balanced, report["arena_bytes"])
                self.assertEqual(
                    report["total_bytes"] - report["balanced_total_bytes"],
                    report["arena_bytes"] - balanced,
                )

    def test_the_balanced_figure_has_all_micro_batches_in_flight(self):
        def arena(flags):
            flags += " --mode train --fsdp 4 --ep 4 --as-given"
            return self.sizes(flags)["balanced_arena_bytes"]

        one, few, many = (arena(f"--microbatches {n}") for n in (1, 3, 9))
        self.assertTrue(one < few <= many < 1.1 * few)
        self.assertGreater(arena("--microbatches 9 --schedule gpipe"), 3 * few)

    def test_casting_weights_is_not_taken_for_training(self):
        self.assertIsNone(self.sizes("--weight-dtype bf16")["peak_split"])

    def test_fitting_is_judged_by_the_worst_routing(self):
        flags = f"--dp 16 --ep 16 --as-given -o {self.plan}"
        report = self.sizes(flags)
        balanced = report["balanced_arena_bytes"]
        self.call("inspect", self.plan, says=["any routing", f"{balanced:,}"])
        self.sizes(f"{flags} --arena-budget {2 * balanced}", status=1)

    def test_refusals_name_what_works(self):
        self.sizes("--tp 2 --dp 3 --ep 4", status=2, says=["--ep 4", "1, 2, 3, 6"])
        self.sizes("--cp 2 --ep 2", status=2, says=["--ep 2 adds no ranks"])
        self.sizes("--dp 32 --ep 32", status=2, says=["16 experts", "4, 8, 16"])
        TrainingTest.make_model(self)
        self.call("plan", "model", "--tp=2", "--ep=2", status=2, says=["has none"])
        self.assertIsNone(self.report("plan", "model")["balanced_arena_bytes"])
