"""Recurrent mixers: their states' sizes, their layouts and what they refuse."""

import json
import math

import llama_files
import seeded_checkpoints
from decoder_harness import DecoderTest, token_rows
from harness import read_npy, write_npy

HIDDEN, HEADS, KEY, VALUE, TAPS = 16, 4, 8, 4, 4
COMMON = llama_files.config() | {"architectures": None}


def qwen(**changes):
    sizes = {
        "model_type": "qwen3_5_text",
        "layer_types": ["linear_attention"] * 2,
        "head_dim": 8,
        "linear_num_value_heads": HEADS,
        "linear_num_key_heads": 2,
        "linear_key_head_dim": KEY,
        "linear_value_head_dim": VALUE,
    }
    return COMMON | sizes | changes


def nemotron(**changes):
    sizes = {
        "model_type": "nemotron_h",
        "hybrid_override_pattern": "MM",
        "mamba_num_heads": HEADS,
        "n_groups": 2,
        "ssm_state_size": KEY,
        "mamba_head_dim": VALUE,
    }
    return COMMON | sizes | changes


def shapes(config):
    """Of the checkpoints of the two configs above."""
    inner = HEADS * VALUE
    channels = inner + 2 * 2 * KEY
    mixer = {
        "conv1d.weight": [channels, 1, TAPS],
        "out_proj.weight": [HIDDEN, inner],
        "A_log": [HEADS],
        "dt_bias": [HEADS],
    }
    table = [config["vocab_size"], HIDDEN]
    if config["model_type"] == "nemotron_h":
        mixer |= {"conv1d.bias": [channels], "D": [HEADS], "norm.weight": [inner]}
        mixer |= {"in_proj.weight": [inner + channels + HEADS, HIDDEN]}
        layer = {f"mixer.{name}": shape for name, shape in mixer.items()}
        layer["norm.weight"] = [HIDDEN]
        body, ends = "backbone", {"embeddings": table, "norm_f": [HIDDEN]}
    else:
        mixer["norm.weight"] = [VALUE]
        for part, rows in {"qkv": channels, "z": inner, "a": HEADS, "b": HEADS}.items():
            mixer[f"in_proj_{part}.weight"] = [rows, HIDDEN]
        layer = {f"linear_attn.{name}": shape for name, shape in mixer.items()}
        for name, shape in llama_files.shapes(COMMON).items():
            if name.startswith("model.layers.0.") and "self_attn" not in name:
                layer[name.removeprefix("model.layers.0.")] = list(shape)
        body, ends = "model", {"embed_tokens": table, "norm": [HIDDEN]}
    found = {f"{body}.{name}.weight": shape for name, shape in ends.items()}
    for i in range(2):
        found |= {f"{body}.layers.{i}.{name}": shape for name, shape in layer.items()}
    return found | {"lm_head.weight": table}


class RunTest(DecoderTest):
    def logits(self, rows, layout=""):
        """[row][token][id]"""
        size = (len(rows), len(rows[0]))
        files = self.plan_model(f"--batch {size[0]} --seq {size[1]} {layout}")
        write_npy(self.tmp / "ids.npy", "<i8", size, [i for row in rows for i in row])
        self.call("run", *files, "--input", "ids.npy", "--output-dir", ".")
        _, shape, flat = read_npy(self.tmp / "output_0.npy")
        tokens = [flat[i : i + shape[2]] for i in range(0, len(flat), shape[2])]
        return [tokens[i : i + size[1]] for i in range(0, len(tokens), size[1])]

    def test_layouts_give_what_one_rank_gives(self):
        rows = token_rows([7, 7])
        for config in (qwen(), nemotron()):
            seeded_checkpoints.write(self.tmp / "model", config, shapes(config))
            alone = self.logits(rows)
            # Under the first, two ranks share each group.
            for layout in ("--tp 4 --sequence-parallel", "--tp 2 --arena-budget min"):
                with self.subTest(config["model_type"], layout=layout):
                    for ours, theirs in zip(
                        self.logits(rows, layout), alone, strict=True
                    ):
                        self.assertLess(max(map(math.dist, ours, theirs)), 1e-4)

    def test_a_budget_takes_tokens_through_the_state_in_slices(self):
        config = nemotron()
        seeded_checkpoints.write(self.tmp / "model", config, shapes(config))
        rows = token_rows([67])
        (whole,) = self.logits(rows, "--logits last")
        (sliced,) = self.logits(
            rows, "--logits last --arena-budget min --buffers b.csv"
        )
        self.assertIn("linear_attn.slice", (self.tmp / "b.csv").read_text())
        self.assertLess(math.dist(whole[0], sliced[0]), 1e-4)

    def test_rows_that_are_used_again_decode_as_a_whole_sequence_does(self):
        prompts = token_rows([9, 1, 5, 2, 7])
        asked = [f"--prompt={prompt}" for prompt in prompts]
        for config, layout in (
            (qwen(), "--pp 2 --lanes 2"),
            (nemotron(), "--batch 2 --tp 4"),
        ):
            seeded_checkpoints.write(self.tmp / "model", config, shapes(config))
            flags = f"--mode decode --seq 16 --prefill-chunk 4 {layout}"
            command = ["generate", *self.plan_model(flags), "--max-new-tokens", 4]
            made = [row["tokens"] for row in self.report(*command, *asked)["outputs"]]
            pairs = list(zip(prompts, made, strict=True))
            whole = self.logits([(p + new + [0] * 13)[:13] for p, new in pairs])
            for (prompt, new), row in zip(pairs, whole, strict=True):
                best = [token.index(max(token)) for token in row]
                self.assertEqual(new, best[len(prompt) - 1 :][:4])


class PlanTest(DecoderTest):
    def arguments(self, config, flags=""):
        return ["plan", self.write("c.json", json.dumps(config)), *flags.split()]

    def test_a_row_has_the_same_state_at_every_length(self):
        def state(config, flags=""):
            flags = f"--mode decode --alignment 4 {flags}"
            # Less the position where the row stopped.
            return self.report(*self.arguments(config, flags))["state_bytes"] - 8

        matrices = 2 * HEADS * KEY * VALUE
        inputs = 2 * (TAPS - 1) * (HEADS * VALUE + 2 * 2 * KEY)
        for make, key in (
            (qwen, "mamba_ssm_dtype"),
            (nemotron, "mamba_ssm_cache_dtype"),
        ):
            narrow = make(**{key: "float16"})
            self.assertEqual(state(narrow, "--seq 999"), 4 * matrices + 4 * inputs)
            self.assertEqual(state(narrow, "--dtype bf16"), 2 * matrices + 2 * inputs)
            self.assertEqual(
                state(make(), "--dtype bf16 --kv-dtype int8 --tp 2"),
                (4 * matrices + 2 * inputs) // 2,
            )

    def test_what_is_not_built_is_refused_by_name(self):
        for config, flags, named in (
            (qwen(), "--cp 2", "--cp"),
            (nemotron(), "--mode train", "--mode train"),
            (nemotron(), "--tp 8", "choose from 1, 2, 4"),
            (nemotron(hybrid_override_pattern="MX"), "", "hybrid_override_pattern"),
            (nemotron(layers_block_type=[]), "", "layers_block_type"),
            (nemotron(time_step_limit=[2, 1]), "", "time_step_limit"),
            (nemotron(n_groups=3), "", "n_groups"),
            (qwen(layer_types=["moe"] * 2), "", "layer_types[0]"),
            (qwen(linear_key_head_dim=513), "", "linear_key_head_dim"),
            (qwen(mamba_ssm_dtype="int8"), "", "mamba_ssm_dtype"),
        ):
            with self.subTest(named):
                self.call(*self.arguments(config, flags), status=2, says=[named])

    def test_keys_without_effect_get_a_note(self):
        config = nemotron(num_nextn_predict_layers=1, attention_bias=True)
        notes = ["num_nextn_predict_layers", "attention_bias"]
        self.call(*self.arguments(config), says=notes)
