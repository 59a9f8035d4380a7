"""Attention's mechanisms, in every mode: caps, sinks, chunks, sharing and latents."""

import json
import math
import random
from unittest import mock

import latent_reference
import llama_files
import llama_reference
from decoder_harness import token_rows
from harness import read_npy, write_npy
from llama_reference import dot
from train_harness import TrainingTest, flat

TOKENS = 17
IDS = token_rows([TOKENS])[0]
VOCABULARY, HIDDEN, INNER = 37, 16, 24
SANDWICH = {
    f"{side}_feedforward_layernorm.weight": (HIDDEN,) for side in ("pre", "post")
}
LATENT = {
    "num_key_value_heads": 4,
    "q_lora_rank": 5,
    "kv_lora_rank": 6,
    "qk_nope_head_dim": 3,
    "qk_rope_head_dim": 4,
    "v_head_dim": 5,
    "first_k_dense_replace": 9,
    "rms_norm_eps": 1e-6,
}
SPARSE = LATENT | {"index_topk": 5, "index_n_heads": 16, "index_head_dim": 6}


def config_of(family, **changes):
    return llama_files.config() | {"model_type": family, "architectures": []} | changes


class AttentionTest(TrainingTest):
    def make(self, config, added=None, dropped=(), edit=lambda name: name):
        """Each layer has the tensors `added`, and of a Llama's all but `dropped`."""
        shapes = llama_files.shapes(config | {"attention_bias": False})
        shapes = {k: v for k, v in shapes.items() if not any(d in k for d in dropped)}
        for layer in range(config["num_hidden_layers"]):
            shapes |= {f"model.layers.{layer}.{k}": v for k, v in (added or {}).items()}
        self.config = config
        self.shapes = {
            edit(name): shape for name, shape in shapes.items() if edit(name)
        }
        rng = random.Random(0)
        self.tensors = {
            name: [
                rng.gauss(name.endswith("norm.weight"), 1.2 / max(shape[-1], 9) ** 0.5)
                for _ in range(math.prod(shape))
            ]
            for name, shape in self.shapes.items()
        }
        self.save(self.tensors)

    def save(self, tensors):
        folder = self.tmp / "model"
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.config))
        data = llama_files.safetensors(tensors, "F64", self.shapes)
        (folder / "model.safetensors").write_bytes(data)

    def logits(self, flags="", ids=IDS):
        write_npy(self.tmp / "ids.npy", "<i8", (1, len(ids)), ids)
        files = self.plan_model(f"--seq {len(ids)} {flags}")
        self.call("run", *files, "--input", "ids.npy", "--output-dir", self.out)
        return latent_reference.split(
            read_npy(self.out / "output_0.npy")[-1], VOCABULARY
        )

    def slope(self, direction):
        """Of the loss, by finite differences."""
        losses = []
        for step in 1e-4, -1e-4:
            moved = {
                name: [
                    x + step * d for x, d in zip(self.tensors[name], way, strict=True)
                ]
                for name, way in direction.items()
            }
            self.save(self.tensors | moved)
            pairs = zip(self.logits("--dtype f64"), IDS[1:], strict=False)
            losses.append(sum(math.log(sum(map(math.exp, r))) - r[i] for r, i in pairs))
        self.save(self.tensors)
        return (losses[0] - losses[1]) / 2e-4 / (TOKENS - 1)

    def check_modes(self, *layouts):
        """Holds forward, decode and training against forward on one rank."""
        whole = self.logits()
        prompts = [IDS[:count] for count in (16, 3, 11, 7, 14)]
        following = [
            max(range(VOCABULARY), key=whole[len(p) - 1].__getitem__) for p in prompts
        ]
        rng = random.Random(1)
        direction = {
            name: [rng.gauss(0, 1) for _ in values]
            for name, values in self.tensors.items()
            if "self_attn" in name
        }
        slope = self.slope(direction)
        for layout in layouts:
            with self.subTest(layout):
                self.assertLess(math.dist(flat(self.logits(layout)), flat(whole)), 1e-3)
                flags = f"--mode decode --seq 24 --batch 2 --prefill-chunk 4 {layout}"
                asked = [*(f"--prompt={p}" for p in prompts), "--max-new-tokens", 6]
                outputs = self.report("generate", *self.plan_model(flags), *asked)[
                    "outputs"
                ]
                self.assertEqual([o["tokens"][0] for o in outputs], following)
                tokens = outputs[2]["tokens"]
                rows = self.logits(ids=prompts[2] + tokens[:-1])[-len(tokens) :]
                self.assertEqual(tokens, [row.index(max(row)) for row in rows])
                checkpoint = "--checkpoint full" if layout else ""
                gradients = self.gradients(f"{layout} {checkpoint}")
                found = sum(
                    dot(gradients[name], way) for name, way in direction.items()
                )
                self.assertAlmostEqual(found, slope, delta=3e-4)

    def gradients(self, layout):
        """With these settings, a step changes a weight by -g / (|g| + 1)."""
        write_npy(self.tmp / "ids.npy", "<i8", (1, 1, TOKENS), IDS)
        self.files = self.plan_model(
            f"--mode train --seq {TOKENS} --microbatches 1 {layout}"
        )
        self.call(*self.command("--lr", 1, "--eps", 1, "--weight-decay", 0, "--poison"))
        return {
            name: [change / (abs(change) - 1) for change in changes]
            for name, changes in self.changes().items()
        }

    def sizes(self, config, flags, **expected):
        path = self.write("sized.json", json.dumps(config))
        return self.report("plan", path, "--alignment", 4, *flags.split(), **expected)

    def refusal(self, config, flags, says):
        path = self.write("sized.json", json.dumps(config))
        self.call("plan", path, *flags.split(), status=2, says=says)


class ScoresTest(AttentionTest):
    def test_a_cap_bounds_the_scores(self):
        keys = {"query_pre_attn_scalar": 1, "tie_word_embeddings": False}
        self.make(config_of("gemma2", attn_logit_softcapping=None, **keys), SANDWICH)
        free = flat(self.logits())
        self.make(config_of("gemma2", attn_logit_softcapping=1.5, **keys), SANDWICH)
        self.assertGreater(math.dist(flat(self.logits()), free), 0.1)
        self.check_modes("", "--cp 2")

    def test_sinks_take_a_share_of_the_weights(self):
        keys = {"num_local_experts": 1, "num_experts_per_tok": 1, "sliding_window": 5}
        added = {
            "self_attn.sinks": (4,),
            "mlp.router.weight": (1, HIDDEN),
            "mlp.router.bias": (1,),
            "mlp.experts.gate_up_proj": (1, HIDDEN, 2 * INNER),
            "mlp.experts.gate_up_proj_bias": (1, 2 * INNER),
            "mlp.experts.down_proj": (1, INNER, HIDDEN),
            "mlp.experts.down_proj_bias": (1, HIDDEN),
        }
        self.make(config_of("gpt_oss", attention_bias=False, **keys), added, [".mlp."])
        self.check_modes("", "--cp 2 --tp 2")
        # Sinks that take all the weight leave each token to itself.
        self.save(self.tensors | {k: [50] * 4 for k in self.tensors if "sinks" in k})
        self.assertLess(
            math.dist(self.logits()[-1], self.logits(ids=IDS[-1:])[0]), 1e-4
        )


class ChunksTest(AttentionTest):
    @staticmethod
    def chunked(size):
        return config_of(
            "llama4_text",
            attention_chunk_size=size,
            moe_layers=[],
            intermediate_size_mlp=INNER,
        )

    def test_chunks_may_begin_anywhere_in_a_ring(self):
        # Two ranks cut the tokens into runs of 5, and three into runs of 3.
        for size, layouts in (3, ["", "--cp 2", "--cp 3"]), (10, ["--cp 2", "--cp 3"]):
            self.make(
                self.chunked(size), edit=lambda k: k.replace("mlp", "feed_forward")
            )
            alone = flat(self.logits(ids=IDS[size : 2 * size]))
            self.assertLess(
                math.dist(flat(self.logits()[size : 2 * size]), alone), 1e-3
            )
            self.check_modes(*layouts)

    def test_memory_does_not_grow_with_the_square_of_the_sequence(self):
        for layout in "", "--cp 3":
            flags = f"--seq 100000 --logits last {layout}"
            self.assertLess(self.sizes(self.chunked(8192), flags)["arena_bytes"], 2**26)

    def test_a_cache_holds_a_chunk_and_one_call(self):
        flags = "--mode decode --seq 1000 --prefill-chunk 4"
        # Layers, keys and values, heads, features and f32; and the furthest position.
        self.assertEqual(
            self.sizes(self.chunked(10), flags)["state_bytes"],
            13 * 2 * 2 * 2 * 4 * 4 + 8,
        )


class SharedKeysTest(AttentionTest):
    CONFIG = config_of(
        "gemma4_text",
        num_hidden_layers=3,
        layer_types=["sliding_attention", "full_attention", "full_attention"],
        sliding_window=5,
        global_head_dim=4,
        num_kv_shared_layers=1,
        hidden_size_per_layer_input=0,
        tie_word_embeddings=False,
    )

    def test_a_layer_reads_an_earlier_ones_keys(self):
        added = {f"self_attn.{side}_norm.weight": (4,) for side in "qk"}
        self.make(
            self.CONFIG,
            SANDWICH | added | {"layer_scalar": (1,)},
            edit=lambda k: None if "2.self_attn.k" in k or "2.self_attn.v" in k else k,
        )
        self.check_modes("", "--cp 2 --pp 2")

    def test_stages_keep_the_two_together(self):
        report = self.sizes(self.CONFIG, "--pp 2")
        self.assertEqual(report["options"]["stage_layers"], "1,2")
        self.refusal(self.CONFIG, "--pp 3", ["--pp 3", "at most 2 stages"])
        self.refusal(
            self.CONFIG, "--pp 2 --stage-layers 2,1", ["--stage-layers", "layer 1,"]
        )


class LatentTest(AttentionTest):
    def make_latent(self, family, keys, edit=lambda name: name):
        config = config_of(family, **keys)
        shapes = latent_reference.shapes(config)
        added = {f"self_attn.{name}": shape for name, shape in shapes.items()}
        self.make(config, added, ["self_attn"], edit)
        weights = {
            name: latent_reference.split(values, shape[1]) if shape[1:] else values
            for name, values in self.tensors.items()
            for shape in [self.shapes[name]]
        }
        with mock.patch.object(llama_reference, "Decoder", latent_reference.Decoder):
            wanted = llama_reference.logits(config, weights, IDS)
        self.assertLess(math.dist(flat(self.logits()), flat(wanted)), 1e-3)

    def test_absorbed_and_expanded_heads_agree(self):
        self.make_latent("deepseek_v3", LATENT | {"attention_bias": True})
        self.check_modes(
            "", "--tp 2 --sequence-parallel --cp 2 --pp 2", "--arena-budget min"
        )

    def test_queries_may_come_from_the_input(self):
        keys = {"q_lora_rank": None, "num_experts_per_tok": 1}
        self.make_latent("deepseek_v2", LATENT | keys)
        self.check_modes("--tp 4")

    def test_an_indexer_selects_the_keys(self):
        self.make_latent("deepseek_v32", SPARSE)
        self.check_modes("", "--tp 2 --pp 2 --arena-budget min")
        self.call(*self.command("--weight-decay", 0.5))
        for name, change in self.changes().items():
            self.assertEqual(max(map(abs, change)) < 1e-6, "indexer" in name, name)
        self.refusal(self.config, "--cp 2", ["--cp", "index_topk"])

    def test_layers_may_share_an_indexer(self):
        keys = SPARSE | {"index_topk_pattern": "FS"}
        self.make_latent(
            "glm_moe_dsa", keys, lambda k: None if "1.self_attn.indexer" in k else k
        )
        self.check_modes("--tp 2")

    def test_every_rank_caches_each_latent_once(self):
        for family, keys, flags, token_bytes in [
            ("deepseek_v3", LATENT, "", 2 * 10 * 4),
            ("kimi_k2", LATENT, "--tp 4", 2 * 10 * 4),
            ("deepseek_v3", LATENT, "--cp 2", 10 * 4),
            ("deepseek_v32", SPARSE, "--tp 2", 2 * 16 * 4),
            ("glm_moe_dsa", SPARSE | {"index_topk_pattern": "FS"}, "", 26 * 4),
            # Each vector has a scale of two bytes.
            ("deepseek_v32", SPARSE, "--kv-dtype int8 --weight-dtype int8", 2 * 20),
        ]:
            with self.subTest(family=family, flags=flags):
                report = self.sizes(
                    config_of(family, **keys), f"--mode decode --seq 64 {flags}"
                )
                self.assertEqual(report["state_bytes"], 64 * token_bytes)

    def test_bad_keys_are_refused_by_name(self):
        for key, value in [
            ("qk_rope_head_dim", 3),
            ("kv_lora_rank", 2**20),
            ("q_lora_rank", None),
            ("index_head_dim", 2),
            ("index_topk", 0),
            ("index_topk_pattern", "SF"),
            ("index_topk_pattern", "F"),
            ("indexer_types", ["full", "half"]),
            ("mlp_layer_types", ["dense"]),
        ]:
            with self.subTest(key):
                self.refusal(
                    config_of("glm_moe_dsa", **SPARSE | {key: value}), "", [key]
                )
