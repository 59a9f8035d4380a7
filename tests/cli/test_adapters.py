"""--lora-rank: what is trained, saved and counted, and what is refused."""

import json
import math
import shutil

import expert_files
import llama_files
import llama_reference
from harness import read_npy, write_npy
from test_experts import config_of
from train_harness import ADAMW, SEQ, TrainingTest, flat, read_safetensors

LORA = "--lora-rank 3 --lora-alpha 6"
PREFIX = "base_model.model."
LAYOUTS = [
    "--fsdp 3 --microbatches 2 --checkpoint selective",
    "--pp 2 --microbatches 3 --fsdp 2 --reshard off --grad-sync last",
    "--cp 2 --dp 2 --checkpoint full",
    "--tp 4 --sequence-parallel --arena-budget min",
]


def rows_of(shape, values):
    return [list(values[i : i + shape[1]]) for i in range(0, len(values), shape[1])]


class FactorsTest(TrainingTest):
    def changes(self):
        """The factors themselves."""
        saved = read_safetensors(self.out / "adapter_model.safetensors")
        return {name: values for name, (_, values) in saved.items()}

    def adopt(self):
        """Puts what was saved beside the model."""
        for name in ("adapter_model.safetensors", "adapter_config.json"):
            shutil.copy(self.out / name, self.tmp / "model")


class AdapterTest(FactorsTest):
    def setUp(self):
        super().setUp()
        self.make_model(attention_bias=True, pad_token_id=2, intermediate_size=22)
        self.ids = self.save_ids(2, rows=6)

    def loss(self, factors, ids):
        """Of the plain reference, with the factors merged into its matrices."""
        tensors = dict(self.tensors)
        for name, a in factors.items():
            module, _, factor = name.removeprefix(PREFIX).partition(".lora_")
            if factor == "A.weight":
                b = factors[name.replace("lora_A", "lora_B")]
                tensors[f"{module}.weight"] = [
                    [
                        w + 2 * sum(x * y[j] for x, y in zip(b[i], a, strict=True))
                        for j, w in enumerate(row)
                    ]
                    for i, row in enumerate(tensors[f"{module}.weight"])
                ]
        terms = [
            math.log(sum(map(math.exp, logits))) - logits[target]
            for row in ids
            for logits, target in zip(
                llama_reference.logits(self.config, tensors, row), row[1:], strict=False
            )
        ]
        return sum(terms) / len(terms)

    def factors(self):
        saved = read_safetensors(self.out / "adapter_model.safetensors")
        return {name: rows_of(*tensor) for name, tensor in saved.items()}

    def test_it_starts_as_the_model_with_a_drawn_a_and_no_b(self):
        self.plan_step(LORA, rows=6)
        (loss,) = self.report(*self.command("--lr", 0, "--steps", 1))["losses"]
        self.assertAlmostEqual(loss, self.loss({}, self.ids[:6]), delta=1e-5)
        factors = self.factors()
        self.assertEqual(len(factors), 2 * 7 * 2)
        for name, rows in factors.items():
            largest = max(map(abs, flat(rows))) * math.sqrt(len(rows[0]))
            self.assertTrue(0.8 < largest < 1 if "lora_A" in name else largest == 0)
        firsts = [rows[0][0] for name, rows in factors.items() if "lora_A" in name]
        self.assertEqual(len(set(firsts)), 14)

    def test_a_folder_s_adapter_follows_the_slope_of_the_reference_loss(self):
        targets = "k_proj,0.mlp.down_proj,lm_head"
        ids = self.save_ids(1)
        self.plan_step(f"{LORA} --lora-targets {targets} --dtype f64")
        self.call(*self.command(*ADAMW))
        self.adopt()
        before = self.factors()
        self.plan_step("--lora-rank 3 --dtype f64 --tp 2 --fsdp 2")
        # The first update is then the gradient, to a millionth.
        flags = ["--lr", "1e6", "--eps", "1e6", "--weight-decay", "0"]
        (loss,) = self.report(*self.command(*flags))["losses"]
        self.assertAlmostEqual(loss, self.loss(before, ids), delta=1e-5)
        self.assertEqual(len(before), 8)
        for name, rows in self.factors().items():
            change = before[name][1][2] - rows[1][2]
            losses = []
            for nudge in (2**-14, -(2**-13)):
                before[name][1][2] += nudge
                losses.append(self.loss(before, ids))
            before[name][1][2] += 2**-14
            slope = (losses[0] - losses[1]) * 2**13
            self.assertAlmostEqual(change / slope, 1, delta=1e-3, msg=name)

    def test_every_layout_trains_as_one_rank_does(self):
        self.plan_step(LORA, rows=6)
        wanted = self.train()
        for layout in LAYOUTS:
            with self.subTest(layout):
                self.plan_step(f"{LORA} {layout}", rows=6)
                self.assert_alike(self.train(), wanted)

    def test_a_stage_may_have_no_adapter(self):
        self.make_model(tie_word_embeddings=True, num_hidden_layers=3)
        flags = f"{LORA} --lora-targets layers.1.mlp.up_proj --clip-grad-norm 0.01"
        self.plan_step(flags, rows=6)
        wanted = self.train()
        self.plan_step(f"{flags} --pp 3 --microbatches 3 --fsdp 2", rows=6)
        self.assert_alike(self.train(), wanted)

    def test_frozen_weights_may_be_narrower(self):
        self.plan_step(LORA, rows=6)
        wanted = self.train()
        self.plan_step(f"{LORA} --weight-dtype bf16 --fsdp 2 --checkpoint full", 6)
        self.assert_alike(self.train(), wanted)

    def test_resuming_is_an_unbroken_run(self):
        self.plan_step(f"{LORA} --fsdp 2 --tp 2", rows=6)
        self.call(*self.command())
        wanted = {path.name: path.read_bytes() for path in self.out.iterdir()}
        self.call(*self.command("--steps", 1))
        self.call(*self.command("--resume", self.out))
        saved = {path.name: path.read_bytes() for path in self.out.iterdir()}
        self.assertTrue(saved == wanted)
        config = json.loads(saved["adapter_config.json"])
        self.assertEqual((config["r"], config["lora_alpha"]), (3, 6))
        self.assertEqual(len(config["target_modules"]), 14)
        (self.out / "adapter_config.json").write_text(json.dumps(config, indent=2))
        self.call(*self.command(), status=2, says=["adapter_config.json: it holds"])
        self.plan_step("--lora-rank 3", rows=6)
        self.call(*self.command("--resume", self.out), status=2, says=["--lora-alpha"])

    def test_refusals(self):
        def refuses(flags, *says):
            words = f"plan model --seq 5 --mode train {flags}".split()
            self.call(*words, status=2, says=says)

        for flags, says in {
            "--lora-rank 0": "--lora-rank '0'",
            "--lora-alpha 2": "give --lora-rank",
            "--lora-targets q_proj": "give --lora-rank",
            "--lora-rank 2 --lora-alpha nan": "--lora-alpha 'nan'",
            "--lora-rank 2 --lora-targets q_proj,,v_proj": "a list of modules' names",
            "--lora-rank 2 --lora-targets q_proj,proj": "'proj' names no linear layer",
            "--lora-rank 2 --lora-targets embed_tokens": "has down_proj, gate_proj",
            "--weight-dtype nf4": "--lora-rank freezes them",
            "--lora-rank 2 --weight-dtype nf4 -o p --weights-out w": "cannot be run",
        }.items():
            with self.subTest(flags):
                refuses(flags, says)
        self.plan_step(f"{LORA} --lora-targets v_proj", rows=6)
        self.call(*self.command())
        self.adopt()
        refuses("", "--lora-rank 3")
        refuses("--lora-rank 2", "give --lora-rank 3")
        refuses("--lora-rank 3 --lora-alpha 3", "give --lora-alpha 6")
        refuses("--lora-rank 3 --lora-targets all-linear", "--lora-targets v_proj")
        file = self.tmp / "model" / "adapter_config.json"
        file.write_text(file.read_text().replace('out": 0.0', 'out": 0.1'))
        refuses("--lora-rank 3", "'lora_dropout'")


class ExpertAdapterTest(FactorsTest):
    ALL = f"{LORA} --lora-targets all-linear"

    def setUp(self):
        super().setUp()
        self.tensors = expert_files.write(self.tmp / "model")
        self.ids = self.save_ids(2, rows=4)

    def test_layouts_and_resuming_train_as_one_rank_does(self):
        flags = f"{self.ALL} --clip-grad-norm 0.1"
        self.plan_step(flags, rows=4)
        wanted = self.train()
        self.plan_step(f"{flags} --fsdp 4 --ep 2 --checkpoint full", rows=4)
        first = self.report(*self.command(*ADAMW, "--steps", 1))["losses"]
        self.plan_step(f"{flags} --tp 4 --ep 2 --sequence-parallel", rows=4)
        second = self.report(*self.command("--resume", self.out))["losses"]
        self.assert_alike((first + second, self.changes()), wanted)

    def logits(self):
        files = self.plan_model(f"--seq {SEQ} --batch 4 --tp 4 --ep 2")
        self.call("run", *files, "--input", "rows.npy", "--output-dir", "logits")
        return read_npy(self.tmp / "logits" / "output_0.npy")[2]

    def merged_by_hand(self, saved):
        """A is [experts, rank, inputs], and B [outputs, rank, experts]."""
        experts = config_of("mixtral")["num_local_experts"]
        tensors = dict(self.tensors)
        for name, matrix in self.tensors.items():
            stack, _, rest = name.partition(".experts.")
            if not rest:
                continue
            expert, leaf, _ = rest.split(".")
            inner = "" if leaf == "down_proj" else ".base_layer"
            module = f"{PREFIX}{stack}.experts{inner}"
            a, b = (rows_of(*saved[f"{module}.lora_{x}.weight"]) for x in "AB")
            rank = 6 if inner else 3
            self.assertEqual(len(a), rank * experts)
            a = a[int(expert) * rank :][:rank]
            b = [row[int(expert) :: experts] for row in b]
            b = b[len(matrix) :] if leaf == "up_proj" else b
            tensors[name] = [
                [
                    w + 2 * sum(x * y[j] for x, y in zip(b[i], a, strict=True))
                    for j, w in enumerate(row)
                ]
                for i, row in enumerate(matrix)
            ]
        return tensors

    def test_what_is_saved_is_merged_and_trained_further(self):
        self.plan_step(f"{LORA} --lora-targets w1,w2,w3", rows=4)
        self.call(*self.command("--lr", 0.05))
        saved = read_safetensors(self.out / "adapter_model.safetensors")
        self.adopt()
        self.plan_step("--lora-rank 3 --tp 2 --fsdp 2 --ep 2", rows=4)
        (loss,) = self.report(*self.command("--lr", 0, "--steps", 1))["losses"]
        self.assertEqual(self.changes(), {k: v for k, (_, v) in saved.items()})
        write_npy(self.tmp / "rows.npy", "<i8", (4, SEQ), flat(self.ids[:4]))
        merged = self.logits()

        file = self.tmp / "model" / "adapter_config.json"
        config = json.loads(file.read_text())
        self.assertEqual(config["rank_pattern"], {r".*\.gate_up_proj": 6})
        file.write_text(json.dumps(config | {"alpha_pattern": {}}))
        words = ["plan", "model", "--mode", "train", "--seq", "5", "--lora-rank", "3"]
        self.call(*words, status=2, says=["'alpha_pattern'"])
        file.write_text(json.dumps(config | {"rank_pattern": {"w2": 1}}))
        self.call("plan", "model", status=2, says=["rank_pattern"])

        for path in self.tmp.glob("model/adapter_*"):
            path.unlink()
        weights = llama_files.safetensors(self.merged_by_hand(saved), "F32")
        (self.tmp / "model" / "model.safetensors").write_bytes(weights)
        self.assertLess(math.dist(merged, self.logits()), 1e-5 * math.hypot(*merged))
        self.plan_step("", rows=4)
        (wanted,) = self.report(*self.command("--steps", 1))["losses"]
        self.assertAlmostEqual(loss, wanted, delta=1e-5)

    def test_targets_reach_the_experts_that_peft_adapts(self):
        def plan(family, targets, **expected):
            sizes = {"hidden_size": 64, "num_hidden_layers": 1}
            sizes |= {"intermediate_size": 128, "moe_intermediate_size": 128}
            sizes |= {"num_local_experts": 8, "num_experts_per_tok": 2}
            sizes |= {"num_attention_heads": 1, "num_key_value_heads": 1}
            self.write("config.json", json.dumps({"model_type": family} | sizes))
            flags = "--mode train --seq 2 --lora-rank 4 --weight-dtype nf4"
            flags += f" --lora-targets {targets}" if targets else ""
            return self.report("plan", "config.json", *flags.split(), **expected)

        attention, router = 4 * 4 * (64 + 64), 4 * (64 + 8)
        down, gate_and_up = 8 * 4 * (128 + 64), 8 * 8 * (64 + 2 * 128)
        for family, targets, count in (
            ("qwen3_moe", "", attention + gate_and_up + down),
            ("qwen3_moe", "gate_proj,up_proj", gate_and_up),
            ("mixtral", "w2,gate", down + router),
            ("mixtral", "all-linear", attention + gate_and_up + down + router),
            ("granitemoe", "", attention),
        ):
            with self.subTest(family, targets=targets):
                self.assertEqual(plan(family, targets)["state_bytes"], 12 * count + 64)
        plan("qwen3_moe", "gate_proj", status=2, says=["without its up_proj"])
        plan("mixtral", "down_proj", status=2, says=["w1, w2, w3"])


class AdapterSizeTest(TrainingTest):
    HIDDEN, LAYERS = 512, 6
    # Of a layer's seven matrices, and of the rest of the model.
    MATRICES = 7 * HIDDEN * HIDDEN
    REST = (2 * 37 + 2 * LAYERS + 1) * HIDDEN
    ROPE_BYTES = 512

    def setUp(self):
        super().setUp()
        self.sizes = {
            "hidden_size": self.HIDDEN,
            "intermediate_size": self.HIDDEN,
            "num_hidden_layers": self.LAYERS,
            "num_key_value_heads": 4,
            "head_dim": 128,
            "dtype": "bfloat16",
        }
        self.write("config.json", json.dumps(llama_files.config(**self.sizes)))

    def size(self, flags, command="plan", **expected):
        fixed = f"{command} config.json --mode train --algorithm greedy --seq 2"
        return self.report(*f"{fixed} {flags}".split(), **expected)

    def test_only_adapters_have_masters_gradients_and_moments(self):
        adapters = self.LAYERS * 7 * 2 * 4 * self.HIDDEN
        frozen = 2 * (self.LAYERS * self.MATRICES + self.REST)
        for shards in (1, 4):
            report = self.size(f"--lora-rank 4 --fsdp {shards}")
            self.assertEqual(report["weight_bytes"], frozen // shards + self.ROPE_BYTES)
            self.assertEqual(report["state_bytes"], 12 * adapters // shards + 64)
            self.assertEqual(report["sharded"]["gradients"], 4 * adapters // shards)
        # The layer in use, and the next.
        self.assertAlmostEqual(report["arena_bytes"] / self.MATRICES, 4.2, delta=0.2)

    def test_one_dequantised_matrix_is_live_at_a_time(self):
        plain = self.size("--lora-rank 1")["arena_bytes"]
        matrix = 2 * self.HIDDEN**2
        for policy in ("none", "full"):
            report = self.size(
                f"--lora-rank 1 --weight-dtype nf4 --checkpoint {policy}"
            )
            stored = self.LAYERS * self.MATRICES * 9 // 16 + 2 * self.REST
            self.assertEqual(report["weight_bytes"], stored + self.ROPE_BYTES)
            self.assertTrue(matrix < report["arena_bytes"] <= matrix + plain)
        sharded = self.size("--lora-rank 1 --weight-dtype nf4 --fsdp 2")
        self.assertEqual(sharded["weight_bytes"], stored // 2 + self.ROPE_BYTES)

    def test_a_quantised_config_is_frozen_or_widened(self):
        full = self.size("")["total_bytes"]
        for method, flags in (("fp8", ""), ("gptq", "--weight-dtype bf16")):
            keys = {"quantization_config": {"quant_method": method, "bits": 8}}
            config = llama_files.config(**self.sizes | keys)
            self.write("config.json", json.dumps(config))
            report = self.size(flags)
            self.assertEqual(report["total_bytes"], full)
            self.assertIn("trained as full ones", " ".join(report["notes"]))
            stored = self.size("--lora-rank 1")["weight_bytes"]
            self.assertAlmostEqual(stored / self.LAYERS / self.MATRICES, 1, delta=0.1)
        self.assertIn("--weight-dtype bfloat16", self.size("", status=2)["error"])

    def test_a_baseline_replays_the_flags(self):
        flags = {
            "lora_rank": 2,
            "lora_alpha": 0.1,
            "lora_targets": "q_proj,v_proj",
            "clip_grad_norm": 1e-5,
            "optimizer_dtype": "int8",
            "weight_dtype": "nf4",
        }
        words = " ".join(f"--{k.replace('_', '-')} {v}" for k, v in flags.items())
        options = self.size(f"{words} -o p.mplan")["options"]
        self.assertEqual({key: options[key] for key in flags}, flags)
        self.call("verify", "p.mplan", "--model", "config.json")
        verify = ["verify", "p.mplan", "--model", "config.json"]
        self.call(*verify, "--lora-targets", "q_proj,k_proj", status=1)
        self.size(f"{words} --baseline b.json --update", "check")
        check = ["check", "config.json", "--baseline", "b.json"]
        self.call(*check)
        self.call(*check, "--lora-targets", "v_proj", "--lora-targets", "q_proj")
        self.call(*check, "--lora-rank", 4, status=2, says=["'lora_rank' is 2"])
