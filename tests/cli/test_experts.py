"""Mixtures of experts, against plain Python and against worked figures."""

import json
import math
import random
from operator import add

import llama_files
import llama_reference
from decoder_harness import DecoderTest, token_rows
from harness import read_npy, write_npy

HIDDEN, EXPERTS, CHOSEN, WIDTH = 16, 6, 2, 5

# Each has the attention that llama_reference knows, or else no RoPE.
FAMILIES = {
    "mixtral": {"num_local_experts": EXPERTS, "intermediate_size": WIDTH},
    "qwen2_moe": {
        "num_experts": EXPERTS,
        "moe_intermediate_size": WIDTH,
        "shared_expert_intermediate_size": 7,
        "qkv_bias": False,
    },
    "glm4_moe": {
        "n_routed_experts": EXPERTS,
        "moe_intermediate_size": WIDTH,
        "n_group": 3,
        "topk_group": 2,
        "routed_scaling_factor": 2.5,
        "first_k_dense_replace": 0,
        "partial_rotary_factor": 1,
    },
    "gpt_oss": {
        "num_local_experts": EXPERTS,
        "intermediate_size": WIDTH,
        "swiglu_limit": 1,
        "attention_bias": False,
        "rope_parameters": {"rope_type": "default"},
    },
    "llama4_text": {
        "num_local_experts": EXPERTS,
        "intermediate_size": WIDTH,
        "no_rope_layer_interval": 1,
        "attn_temperature_tuning": False,
    },
}
SHARED_WIDTHS = {"qwen2_moe": 7, "glm4_moe": WIDTH, "llama4_text": WIDTH}


def config_of(family, **changes):
    own = {"model_type": family, "num_experts_per_tok": CHOSEN} | FAMILIES[family]
    config = llama_files.config(**own | changes)
    del config["architectures"]
    return config


def block_shapes(family):
    """Of the tensors under a layer's mlp, with each expert's apart."""
    found = {"gate.weight": (EXPERTS, HIDDEN)}
    widths = {f"experts.{expert}": WIDTH for expert in range(EXPERTS)}
    if family in SHARED_WIDTHS:
        widths["shared_experts"] = SHARED_WIDTHS[family]
    for module, width in widths.items():
        found[f"{module}.gate_proj.weight"] = (width, HIDDEN)
        found[f"{module}.up_proj.weight"] = (width, HIDDEN)
        found[f"{module}.down_proj.weight"] = (HIDDEN, width)
    if family == "qwen2_moe":
        found["shared_expert_gate.weight"] = (1, HIDDEN)
    if family == "glm4_moe":
        found["gate.e_score_correction_bias"] = (EXPERTS,)
    if family == "gpt_oss":
        found |= {name[:-6] + "bias": shape[:1] for name, shape in found.items()}
    return found


def weights_of(config):
    rng = random.Random(0)
    family = config["model_type"]
    weights = llama_files.random_weights(config)
    weights = {name: x for name, x in weights.items() if ".mlp." not in name}
    for layer in range(config["num_hidden_layers"]):
        for name, (rows, *columns) in block_shapes(family).items():
            weights[f"model.layers.{layer}.mlp.{name}"] = [
                [rng.gauss(0, 0.4) for _ in range(*columns)]
                if columns
                else rng.gauss(0, 0.4)
                for _ in range(rows)
            ]
        if family == "gpt_oss":
            # These take no share of the attention.
            weights[f"model.layers.{layer}.self_attn.sinks"] = [-100] * 4
    return weights


def sigmoid(x):
    return 1 / (1 + math.exp(-x))


def best(values, count):
    return sorted(range(len(values)), key=lambda i: -values[i])[:count]


class Mixture(llama_reference.Decoder):
    def rotate(self, head, position):
        if self.config["model_type"] == "llama4_text":
            return head
        return super().rotate(head, position)

    def route(self, module, x):
        """The weight of each expert that is chosen."""
        family = self.config["model_type"]
        logits = self.linear(module, x)
        if family in ("glm4_moe", "llama4_text"):
            scores = merits = list(map(sigmoid, logits))
        else:
            scores = merits = [math.exp(y) / sum(map(math.exp, logits)) for y in logits]
        if family == "glm4_moe":
            merits = list(
                map(add, scores, self.weights[module + ".e_score_correction_bias"])
            )
            groups = best(list(map(add, merits[::2], merits[1::2])), 2)
            merits = [y if i // 2 in groups else -9 for i, y in enumerate(merits)]
        chosen = best(merits, CHOSEN)
        scale = self.config.get("routed_scaling_factor", 1)
        if family not in ("qwen2_moe", "llama4_text"):
            scale /= sum(scores[expert] for expert in chosen)
        return {expert: scale * scores[expert] for expert in chosen}

    def expert(self, module, x):
        if self.config["model_type"] != "gpt_oss":
            return super().mlp(module, x)
        gates = [min(y, 1) for y in self.linear(module + "gate_proj", x)]
        ups = [max(-1, min(y, 1)) for y in self.linear(module + "up_proj", x)]
        pairs = zip(gates, ups, strict=True)
        inner = [gate * sigmoid(1.702 * gate) * (up + 1) for gate, up in pairs]
        return self.linear(module + "down_proj", inner)

    def mlp(self, module, x):
        family = self.config["model_type"]
        terms = []
        for index, weight in self.route(module + "gate", x).items():
            before, after = (weight, 1) if family == "llama4_text" else (1, weight)
            result = self.expert(f"{module}experts.{index}.", [before * y for y in x])
            terms.append([after * y for y in result])
        if family in SHARED_WIDTHS:
            weight = 1
            if family == "qwen2_moe":
                weight = sigmoid(*self.linear(module + "shared_expert_gate", x))
            result = self.expert(module + "shared_experts.", x)
            terms.append([weight * y for y in result])
        return list(map(sum, zip(*terms, strict=True)))


class ArithmeticTest(DecoderTest):
    def make_mixture(self, family):
        self.config = config_of(family)
        self.tensors = weights_of(self.config)
        (self.tmp / "model").mkdir(exist_ok=True)
        self.write("model/config.json", json.dumps(self.config))
        saved = llama_files.safetensors(self.tensors)
        (self.tmp / "model" / "model.safetensors").write_bytes(saved)

    def reference(self, tokens):
        decoder = Mixture(self.config, self.tensors, len(tokens))
        return [decoder.feed(token) for token in tokens]

    def test_logits_on_one_rank_and_on_ranks_that_pad_the_width(self):
        (tokens,) = token_rows([7])
        write_npy(self.tmp / "ids.npy", "<i8", (1, 7), tokens)
        for family in FAMILIES:
            self.make_mixture(family)
            wanted = [y for row in self.reference(tokens) for y in row]
            for layout in "--arena-budget min", "--tp 2 --sequence-parallel":
                with self.subTest(family=family, layout=layout):
                    files = self.plan_model(f"--seq 7 {layout}")
                    inputs = ["--input", "ids.npy", "--output-dir", self.out]
                    self.call("run", *files, *inputs)
                    ours = read_npy(self.out / "output_0.npy")[-1]
                    self.assertLess(math.dist(ours, wanted), 1e-4 * math.hypot(*wanted))

    def test_decoded_tokens(self):
        (prompt,) = token_rows([4])
        for family in FAMILIES:
            with self.subTest(family):
                self.make_mixture(family)
                files = self.plan_model("--mode decode --seq 8 --prefill-chunk 3")
                asked = [f"--prompt={prompt}", "--max-new-tokens", 4]
                ours = self.report("generate", *files, *asked)["outputs"][0]["tokens"]
                rows = self.reference(prompt + ours[:-1])[-4:]
                self.assertEqual(ours, [row.index(max(row)) for row in rows])

    def test_a_few_tokens_cast_only_the_experts_that_they_chose(self):
        self.make_mixture("gpt_oss")
        (prompt,) = token_rows([4])
        stored = "--mode decode --seq 8 --prefill-chunk 1 --weight-dtype f32"
        for layout in "", "--tp 2 --ep 2", "--arena-budget min":
            with self.subTest(layout):
                files = self.plan_model(f"{stored} --dtype f64 {layout}")
                asked = [f"--prompt={prompt}", "--max-new-tokens", 4]
                ours = self.report("generate", *files, *asked)["outputs"][0]["tokens"]
                rows = self.reference(prompt + ours[:-1])[-4:]
                self.assertEqual(ours, [row.index(max(row)) for row in rows])
        config = config_of("mixtral", num_local_experts=64, intermediate_size=256)
        path = self.write("config.json", json.dumps(config))
        report = self.report("plan", path, *stored.split(), "--dtype", "f64")
        self.assertLess(report["arena_bytes"], 8 * 8 * 256 * HIDDEN)


class ConfigTest(DecoderTest):
    def plan_of(self, family, changes, *flags):
        config = self.write("config.json", json.dumps(config_of(family, **changes)))
        return ["plan", config, "--seq", 8, *flags]

    def test_each_expert_adds_its_weights_and_no_step(self):
        def growth(family, key, *flags):
            changes = {"hidden_size": 128, "num_hidden_layers": 1}
            changes |= {"intermediate_size": 256, "moe_intermediate_size": 256}
            few, many = (
                self.report(*self.plan_of(family, changes | {key: count}, *flags))
                for count in (48, 96)
            )
            steps = [report["entry_points"][0]["steps"] for report in (few, many)]
            self.assertEqual(*steps)
            return (many["weight_bytes"] - few["weight_bytes"]) / 48

        values = 3 * 256 * 128
        mixtral = ("mixtral", "num_local_experts", "--dtype", "bf16")
        self.assertEqual(growth(*mixtral), 2 * values + 2 * 128)
        self.assertEqual(growth(*mixtral, "--tp", 2), values + 2 * 128)
        # A scale for each row, and a router that is not quantised.
        int8 = growth(*mixtral, "--weight-dtype", "int8")
        self.assertEqual(int8, values + 2 * (256 + 256 + 128) + 2 * 128)
        # Its router and the correction stay in f32.
        wide = growth("glm4_moe", "n_routed_experts", "--dtype", "bf16")
        self.assertEqual(wide, 2 * values + 4 * 128 + 4)

    def test_counts_that_cannot_be_are_refused_by_name(self):
        for family, changes in [
            ("mixtral", {"num_experts_per_tok": EXPERTS + 1}),
            ("mixtral", {"num_local_experts": 0}),
            ("mixtral", {"num_experts": EXPERTS + 1}),
            ("mixtral", {"num_local_experts": 1 << 20, "intermediate_size": 1 << 20}),
            ("qwen2_moe", {"decoder_sparse_step": 0}),
            ("glm4_moe", {"n_group": 4}),
            ("glm4_moe", {"n_group": EXPERTS}),
            ("glm4_moe", {"topk_group": 4}),
            ("glm4_moe", {"topk_group": 1, "num_experts_per_tok": 3}),
            ("llama4_text", {"moe_layers": [-1]}),
        ]:
            with self.subTest(changes):
                command = self.plan_of(family, changes)
                self.call(*command, status=2, says=[next(iter(changes))])

    def test_nf4_leaves_the_experts_and_mxfp4_implies_bf16(self):
        config = config_of("qwen2_moe")
        path = self.write("sized.json", json.dumps(config))
        for method, packs_experts in [("nf4", False), ("int4", True)]:
            text = self.call("plan", path, "--seq", 4, "--weight-dtype", method)
            self.assertEqual(f"{method}_routed_matmul" in text, packs_experts)
        config = config_of("gpt_oss", quantization_config={"quant_method": "mxfp4"})
        config = {key: value for key, value in config.items() if "dtype" not in key}
        path = self.write("sized.json", json.dumps(config))
        self.call("plan", path, "--seq", 4, says=["so this is for bf16"])

    def test_layers_for_more_tokens_get_a_note(self):
        command = self.plan_of("glm4_moe", {"num_nextn_predict_layers": 1})
        self.call(*command, says=["num_nextn_predict_layers"])

    def test_training_refuses_noise_and_an_auxiliary_loss(self):
        for key, value in ("router_jitter_noise", 0.1), ("output_router_logits", True):
            command = self.plan_of("mixtral", {key: value})
            self.call(*command)
            self.call(*command, "--mode", "train", status=2, says=[key])
        glm = {"model_type": "glm4v_moe_text", "output_router_logits": True}
        command = self.plan_of("glm4_moe", glm, "--mode", "train")
        self.call(*command, status=2, says=["output_router_logits"])
        unused = {"output_router_logits": True, "router_aux_loss_coef": 0}
        self.call(*self.plan_of("mixtral", unused, "--mode", "train"))
