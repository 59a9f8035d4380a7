"""Gradient clipping, and AdamW's moments in fewer bits."""

import json
import math

import llama_files
from test_experts import config_of, weights_of
from train_harness import ADAMW, TrainingTest, flat, read_safetensors

# The first update is then the gradient, to a millionth.
AS_GRADIENT = ["--lr", "1e6", "--eps", "1e6", "--weight-decay", "0"]


class ClippingTest(TrainingTest):
    def gradient(self, flags):
        self.plan_step(f"--dtype f64 {flags}", rows=6)
        self.call(*self.command(*AS_GRADIENT, "--poison"))
        return flat([list(values) for values in self.changes().values()])

    def test_every_layout_counts_each_element_once(self):
        self.make_model(tie_word_embeddings=True, attention_bias=True)
        self.save_ids(1, rows=6)
        whole = self.gradient("")
        norm = math.hypot(*whole)
        self.assertEqual(self.gradient(f"--clip-grad-norm {2 * norm}"), whole)
        for layout in (
            "",
            "--tp 4 --fsdp 3",
            "--tp 2 --dp 2 --sequence-parallel",
            "--pp 2 --microbatches 3 --cp 2",
        ):
            with self.subTest(layout):
                clipped = self.gradient(f"--clip-grad-norm {norm / 4} {layout}")
                error = math.dist([4 * x for x in clipped], whole)
                self.assertLess(error, 1e-5 * norm)

    def test_each_expert_counts_once_and_a_correction_bias_stays(self):
        self.make_model()
        self.config = config_of("glm4_moe", num_hidden_layers=1)
        self.tensors = weights_of(self.config)
        self.write("model/config.json", json.dumps(self.config))
        saved = llama_files.safetensors(self.tensors)
        (self.tmp / "model" / "model.safetensors").write_bytes(saved)
        self.save_ids(1, rows=6)
        whole = self.gradient("")
        norm = math.hypot(*whole)
        for layout in ("--tp 2 --fsdp 3 --ep 3", "--tp 2 --dp 3 --ep 2"):
            with self.subTest(layout):
                clipped = self.gradient(f"--clip-grad-norm {norm / 4} {layout}")
                error = math.dist([4 * x for x in clipped], whole)
                self.assertLess(error, 1e-5 * norm)
        self.call(*self.command(*ADAMW))
        self.call(*self.command("--resume", self.out))
        bias = "model.layers.0.mlp.gate.e_score_correction_bias"
        self.assertLess(math.hypot(*self.changes()[bias]), 1e-7)
        moments = read_safetensors(self.out / "optimizer.safetensors")
        self.assertNotIn(f"{bias}.exp_avg", moments)

    def test_a_budget_cannot_free_gradients_early(self):
        self.make_model(num_hidden_layers=4, hidden_size=64, intermediate_size=256)
        step = ["plan", "model", "--mode", "train", "--seq", 4, "--algorithm", "greedy"]
        free = self.report(*step)
        gradients = free["sharded"]["gradients"]
        step += ["--arena-budget", gradients * 3 // 4]
        self.call(*step, says=["Early update"])
        clipped = self.report(*step, "--clip-grad-norm", 1, status=1)
        self.assertGreaterEqual(clipped["arena_bytes"], gradients)
        self.call(*step, "--clip-grad-norm", 0, status=2, says=["--clip-grad-norm '0'"])


class MomentsTest(TrainingTest):
    def test_sizes(self):
        self.make_model(hidden_size=256, num_hidden_layers=1)
        step = ["plan", "model", "--mode", "train", "--seq", 4, "--optimizer-dtype"]
        wide = self.report(*step, "f32")["sharded"]
        for dtype, share in (("bf16", 1 / 2), ("int8", (1 + 4 / 256) / 4)):
            narrow = self.report(*step, dtype)["sharded"]
            ratio = narrow["optimizer"] / wide["optimizer"]
            self.assertAlmostEqual(ratio, share, delta=0.001)
            self.assertEqual(narrow | {"optimizer": 0}, wide | {"optimizer": 0})
        outputs = ["-o", self.plan, "--weights-out", self.weights]
        self.call(*step, "int8", *outputs, status=2, says=["--optimizer-dtype int8"])

    def test_bf16_trains_nearly_as_f32_does_and_resumes_exactly(self):
        self.make_model()
        self.save_ids(2)
        self.plan_step()
        wanted = self.train()
        self.plan_step("--optimizer-dtype bf16 --fsdp 2")
        found = self.train()
        self.assert_alike(found, wanted, 0.02)
        self.assertNotEqual(found, wanted)
        moments = read_safetensors(self.out / "optimizer.safetensors")
        self.call(*self.command(*ADAMW, "--steps", 1))
        self.call(*self.command("--resume", self.out))
        self.assertEqual(self.changes(), found[1])
        self.assertTrue(read_safetensors(self.out / "optimizer.safetensors") == moments)
