"""`memplan train`: its numbers, on every layout, and what it refuses."""

import json
import math
import struct

import llama_files
import llama_reference
from harness import read_npy, write_npy
from train_harness import ADAMW, SEQ, TrainingTest, flat, read_safetensors

# tests/torch/test_train.py has each with every policy.
LAYOUTS = [
    "--fsdp 2 --microbatches 3 --grad-sync last --prefetch 2",
    "--fsdp 3 --microbatches 2 --reshard off --prefetch 0",
    "--pp 2 --microbatches 2 --schedule gpipe --checkpoint full",
    "--pp 2 --microbatches 3 --fsdp 2 --reshard off --grad-sync last",
    "--cp 2 --dp 2 --checkpoint selective",
    "--cp 3",
    "--tp 2 --dp 3 --arena-budget min",
    "--tp 4 --sequence-parallel",
]


class NumbersTest(TrainingTest):
    def reference_loss(self, ids, targets):
        terms = [
            math.log(sum(map(math.exp, logits))) - logits[target]
            for row, wanted in zip(ids, targets, strict=True)
            for logits, target in zip(
                llama_reference.logits(self.config, self.tensors, row),
                wanted,
                strict=True,
            )
            if target != -100
        ]
        return sum(terms) / len(terms)

    def test_a_frequent_token_keeps_its_gradient_in_bf16(self):
        rows = 512
        changes = []
        for tied in (False, True):
            self.make_model(num_hidden_layers=1, tie_word_embeddings=tied)
            write_npy(self.tmp / "ids.npy", "<i8", (rows, SEQ), [5] * (rows * SEQ))
            for dtype in ("f32", "bf16"):
                self.plan_step(f"--dtype {dtype}", rows)
                self.call(
                    *self.command(
                        "--lr", "1000", "--eps", "1000", "--weight-decay", "0"
                    )
                )
                changes.append(self.changes()["model.embed_tokens.weight"])
            wide, narrow = changes[-2:]
            self.assertLess(math.dist(wide, narrow), 0.1 * math.hypot(*wide))

    def test_a_budget_reaches_what_full_checkpointing_does_under_fsdp(self):
        self.make_model(num_hidden_layers=6)
        self.save_ids(2, 16)
        self.plan_step("--fsdp 2", 16)
        wanted = self.train()
        sizes = self.report("inspect", self.files[0])
        self.plan_step("--fsdp 2 --checkpoint full", 16)
        budget = self.report("inspect", self.files[0])["arena_bytes"]
        for asked in (budget, "min"):
            self.plan_step(f"--fsdp 2 --arena-budget {asked}", 16)
            report = self.report("inspect", self.files[0])
            self.assertLessEqual(report["arena_bytes"], budget)
            self.assertEqual(report["as_given_bytes"], sizes["as_given_bytes"])
            self.assertGreater(report["extra_flops_ratio"], 0)
            self.call("verify", self.files[0], "--model", "model")
            self.assert_alike(self.train(), wanted)

    def test_the_update_follows_the_slope_of_the_reference_loss(self):
        self.make_model("qwen3", attention_bias=True)
        self.plan_step("--dtype f64")
        ids = self.save_ids(1)
        targets = [[*row[1:], -100] for row in ids]
        # The first update is then the gradient, to a millionth.
        flags = ["--lr", "1e6", "--eps", "1e6", "--weight-decay", "0"]
        (loss,) = self.report(*self.command(*flags))["losses"]
        self.assertAlmostEqual(loss, self.reference_loss(ids, targets), delta=1e-5)
        for name, change in self.changes().items():
            at = change.index(max(change, key=abs))
            row, column = self.tensors[name], at
            if type(row[0]) is list:
                row, column = row[at // len(row[0])], at % len(row[0])
            losses = []
            for nudge in (2**-14, -(2**-13)):
                row[column] += nudge
                losses.append(self.reference_loss(ids, targets))
            row[column] += 2**-14
            slope = (losses[0] - losses[1]) * 2**13
            self.assertAlmostEqual(-change[at] / slope, 1, delta=1e-4, msg=name)

    def test_targets_steps_and_the_saved_file(self):
        self.make_model()
        self.plan_step("--microbatches 2")
        ids = self.save_ids(1)
        targets = [[3, -100, -100, -100, 36], [0, 1, 2, -100, 4]]
        write_npy(self.tmp / "t.npy", "<i4", (2, SEQ), flat(targets))
        report = self.report(*self.command("--targets", "t.npy", "--steps", 3))
        first, second, third = report["losses"]
        self.assertAlmostEqual(first, self.reference_loss(ids, targets), delta=1e-5)
        self.assertTrue(first > second > third)
        saved = read_safetensors(self.tmp / report["weights"])
        shapes = {name: shape for name, (shape, _) in saved.items()}
        self.assertEqual(shapes, llama_files.shapes(self.config))
        # Each step has its own batch, and a rate of 0 changes nothing.
        ids = self.save_ids(3)[2:4]
        text = self.call(*self.command("--lr", 0, "--steps", 2))
        wanted = self.reference_loss(ids, [[*row[1:], -100] for row in ids])
        self.assertIn(f"step 2: loss {wanted:.6f}"[:-3], text)
        self.assertNotIn("step 3", text)
        self.assertFalse(any(flat(list(self.changes().values()))))

    def train_on_one_rank(self):
        self.make_model(tie_word_embeddings=True, attention_bias=True, pad_token_id=2)
        self.save_ids(2, rows=6)
        self.plan_step(rows=6)
        return self.train()

    def test_every_layout_trains_as_one_rank_does(self):
        wanted = self.train_on_one_rank()
        for layout in LAYOUTS:
            with self.subTest(layout):
                self.plan_step(layout, rows=6)
                self.assert_alike(self.train(), wanted)

    def test_under_mpirun(self):
        self.mpirun()
        wanted = self.train_on_one_rank()
        self.plan_step("--pp 2 --microbatches 2", rows=6)
        (self.out / "model.safetensors").unlink()
        command = self.command(*ADAMW, "--poison", "--json")
        done, statuses = self.launch(command, command)
        self.assertEqual(statuses, [0, 0], done.stderr)
        self.assert_alike((json.loads(done.stdout)["losses"], self.changes()), wanted)
        done, statuses = self.launch(command, [*command, "--steps", "1"])
        self.assertEqual(statuses, [2, 2], done.stderr)
        self.assertIn("rank 1: its tokens or settings", done.stderr)


class ResumingTest(TrainingTest):
    def setUp(self):
        super().setUp()
        self.make_model(tie_word_embeddings=True, attention_bias=True)
        self.ids = flat(self.save_ids(3, rows=6))

    def saved(self):
        return {path.name: path.read_bytes() for path in self.out.iterdir()}

    def test_on_every_layout_it_is_an_unbroken_run_to_the_bit(self):
        for layout in ["--dtype bf16", "--dtype f64", *LAYOUTS]:
            with self.subTest(layout):
                self.plan_step(layout, rows=6)
                losses = self.report(*self.command("--lr", 0.1))["losses"]
                wanted = self.saved()
                self.call(*self.command("--lr", 0.1, "--steps", 1))
                report = self.report(*self.command("--resume", self.out, "--poison"))
                self.assertEqual(report["losses"], losses[1:])
                self.assertEqual((report["first_step"], report["first_batch"]), (2, 2))
                self.assertTrue(self.saved() == wanted)

    def test_each_step_may_have_another_layout(self):
        self.plan_step(rows=6)
        wanted = self.train()
        self.call(*self.command(*ADAMW, "--steps", 1))
        losses = wanted[0][:1]
        for layout in ("--tp 4 --fsdp 3", "--pp 2 --microbatches 2 --cp 2"):
            self.plan_step(layout, rows=6)
            command = self.command("--resume", self.out, "--steps", 1)
            losses += self.report(*command)["losses"]
        self.assert_alike((losses, self.changes()), wanted)

    def test_other_tokens_start_at_their_first_batch(self):
        self.plan_step("--fsdp 2", rows=6)
        wanted = self.train()
        write_npy(self.tmp / "ids.npy", "<i8", (6, SEQ), self.ids[:30])
        self.call(*self.command(*ADAMW))
        write_npy(self.tmp / "ids.npy", "<i8", (2, 6, SEQ), self.ids[30:])
        self.call(*self.command("--resume", self.out), says=["step 3: loss"])
        self.assertEqual(self.changes(), wanted[1])

    def test_under_mpirun(self):
        self.plan_step("--fsdp 2", rows=6)
        self.call(*self.command())
        wanted = self.saved()
        self.call(*self.command("--steps", 2))
        command = self.command("--resume", self.out)
        done, statuses = self.launch(command, command)
        self.assertEqual(statuses, [0, 0], done.stderr)
        self.assertTrue(self.saved() == wanted)

    def test_the_moments_are_adamw_s(self):
        self.plan_step("--tp 2 --fsdp 2 --dtype f64", rows=6)
        # The update is then the gradient, to a millionth.
        flags = ["--lr", "1e6", "--eps", "1e6", "--weight-decay", 0, "--steps", 1]
        self.call(*self.command(*flags))
        saved = read_safetensors(self.out / "optimizer.safetensors")
        for name, change in self.changes().items():
            for suffix, wanted in (
                ("exp_avg", [-0.1 * x for x in change]),
                ("exp_avg_sq", [0.001 * x * x for x in change]),
            ):
                error = math.dist(saved[f"{name}.{suffix}"][1], wanted)
                self.assertLess(error, 1e-4 * math.hypot(*wanted), name)

    def test_refusals(self):
        self.plan_step(rows=6)
        self.call(*self.command("--steps", 2))
        optimizer = self.out / "optimizer.safetensors"
        earlier = optimizer.read_bytes()
        resume = self.command("--resume", self.out)
        self.call(*resume, "--steps", 2, status=2, says=["more than the 1"])
        self.call(*resume)
        for contents, says in (
            (earlier, "other weights"),
            (earlier[:-1], "it ends before"),
            (earlier[:20], "cut short"),
        ):
            optimizer.write_bytes(contents)
            self.call(*resume, status=2, says=[optimizer.name, says])
        optimizer.unlink()
        self.call(*resume, status=2, says=[optimizer.name])
        self.plan_step("--dtype f64", rows=6)
        self.call(*resume, status=2, says=["is F32", "the plan's is F64"])
        self.make_model(
            tie_word_embeddings=True, attention_bias=True, num_hidden_layers=1
        )
        self.plan_step(rows=6)
        self.call(*resume, status=2, says=["the plan's model lacks"])


class CommandsTest(TrainingTest):
    def setUp(self):
        super().setUp()
        self.make_model(num_hidden_layers=1)
        self.plan_step("--tp 2")
        self.ids = flat(self.save_ids(2))

    def test_refusals(self):
        for name, (kind, shape, values) in {
            "real": ("<f4", (2, SEQ), self.ids[:10]),
            "wide": ("<i8", (2, 10), self.ids),
            "none": ("<i8", (0, 2, SEQ), []),
            "one": ("<i8", (2, SEQ), self.ids[:10]),
            "high": ("<i8", (2, 2, SEQ), [*self.ids[:13], 37, *self.ids[14:]]),
            "low": ("<i8", (2, SEQ), [-100, -1, *self.ids[2:10]]),
        }.items():
            write_npy(self.tmp / f"{name}.npy", kind, shape, values)
        for flags, says in {
            "--input real.npy": "real.npy: it holds float32",
            "--input wide.npy": "[2, 10], and the plan takes [2, 5] or [steps, 2, 5]",
            "--input none.npy": "its shape is [0, 2, 5]",
            "--input high.npy": "at [1, 0, 3]: token id 37 is outside",
            "--input low.npy": "at [0, 0]: token id -100 is outside",
            "--input one.npy --targets low.npy": "at [0, 1]: token id -1 is outside",
            "--input ids.npy --targets one.npy": "give both one shape",
            "--input ids.npy --steps 3": "--steps 3 is more than the 2",
            "--input ids.npy --steps 0": "--steps '0'",
            "--input ids.npy --lr -1": "--lr '-1'",
            "--input ids.npy --eps nan": "--eps 'nan'",
            "--input ids.npy --weight-decay x": "--weight-decay 'x'",
            "--input ids.npy --betas 0.9": "--betas '0.9'",
            "--input ids.npy --betas 0.9,1": "--betas '0.9,1'",
        }.items():
            with self.subTest(flags):
                self.call("train", *self.files, *flags.split(), status=2, says=[says])
        self.out.mkdir()
        self.files[2] = self.weights.rename(self.out / "model.safetensors")
        self.call(*self.command(), status=2, says=["model.safetensors", "input"])
        self.files = self.plan_model("--seq 5 --batch 2")
        self.call(*self.command(), status=2, says=["--mode train"])

    def test_what_is_not_finite_is_not_saved(self):
        report = self.report(*self.command("--lr", "1e300"), status=1)
        self.assertIsNone(report["losses"][1])
        self.assertIn("the loss of step 2 is not finite", report["error"])
        command = self.command("--lr", "1e300", "--steps", 1)
        self.call(*command, status=1, says=["after step 1, 'model."])
        self.assertEqual(list(self.out.iterdir()), [])

    def test_run_makes_one_step(self):
        write_npy(self.tmp / "ids.npy", "<i8", (2, SEQ), self.ids[:10])
        write_npy(self.tmp / "t.npy", "<i8", (2, SEQ), self.ids[10:])
        write_npy(self.tmp / "a.npy", "<f8", (5,), [1e-3, 0.9, 0.999, 1e-8, 0])
        run = ["run", *self.files, "--output-dir", self.out, "--input", "ids.npy"]
        self.call(*run, status=2, says=["`memplan train`"])
        self.call(*run, "a.npy", "t.npy")
        (loss,) = self.report(*self.command("--targets", "t.npy"))["losses"]
        (got,) = read_npy(self.out / "output_0.npy")[2]
        self.assertEqual(struct.pack("f", got), struct.pack("f", loss))
        write_npy(self.tmp / "t.npy", "<i8", (2, SEQ), [37] * 10)
        self.call(*run, "a.npy", "t.npy", status=2, says=["'targets'", "id 37"])

    def test_profile_makes_up_a_step(self):
        report = self.report("profile", *self.files)
        self.assertEqual(report["options"]["entry"], "train")
        self.assertEqual(report["measured_bytes"], report["arena_bytes"])
        self.call("profile", *self.files, "--entry", "parameters")
