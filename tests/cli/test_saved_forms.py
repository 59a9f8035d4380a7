"""Every form in which a checkpoint holds parameters gives the same weights."""

import json
import math
import random
import re

import llama_files
from decoder_harness import DecoderTest
from harness import write_npy
from train_harness import flat, read_safetensors

EXPERTS, INNER, HIDDEN = 4, 6, 16
STACK = "model.layers.0.mlp.experts."
LLAMA = llama_files.config(num_hidden_layers=1)
del LLAMA["architectures"]


def draw(rng, *shape):
    if not shape:
        return rng.randrange(-64, 64) / 256
    return [draw(rng, *shape[1:]) for _ in range(shape[0])]


def shape_of(x):
    return (len(x), *shape_of(x[0])) if isinstance(x, list) else ()


def transposed(matrix):
    return [list(column) for column in zip(*matrix, strict=True)]


def renamed(tensors, *pairs):
    for old, new in pairs:
        tensors = {re.sub(old, new, name): x for name, x in tensors.items()}
    return tensors


def fused(tensors, whole, *parts):
    """Each `whole` in place of its `parts`, whose rows follow one another."""
    tensors = dict(tensors)
    for name in [name for name in tensors if parts[0] in name]:
        rows = [tensors.pop(name.replace(parts[0], part)) for part in parts]
        tensors[name.replace(parts[0], whole)] = [x for part in rows for x in part]
    return tensors


def mixture(biased=False):
    """One layer with experts, in the planner's own form."""
    rng = random.Random(0)
    tensors = llama_files.random_weights(LLAMA | {"attention_bias": biased})
    tensors = {name: x for name, x in tensors.items() if ".mlp." not in name}
    tensors["model.layers.0.mlp.gate.weight"] = draw(rng, EXPERTS, HIDDEN)
    for part in "gate", "up", "down":
        sides = (HIDDEN, INNER) if part == "down" else (INNER, HIDDEN)
        tensors[f"{STACK}{part}_proj.weight"] = draw(rng, EXPERTS, *sides)
        if biased:
            tensors[f"{STACK}{part}_proj.bias"] = draw(rng, EXPERTS, sides[0])
    if biased:
        tensors["model.layers.0.mlp.gate.bias"] = draw(rng, EXPERTS)
        tensors["model.layers.0.self_attn.sinks"] = draw(rng, 4)
    return tensors


def one_by_one(tensors):
    apart = {name: x for name, x in tensors.items() if STACK not in name}
    for name in tensors.keys() - apart.keys():
        for number, x in enumerate(tensors[name]):
            apart[name.replace(STACK, f"{STACK}{number}.")] = x
    return apart


def stacked(tensors, interleaved=False, turn=lambda matrix: matrix):
    """As transformers' modules hold experts."""

    def join(gate, up):
        pairs = zip(gate, up, strict=True)
        return [x for pair in pairs for x in pair] if interleaved else gate + up

    tensors = dict(tensors)
    for leaf, suffix in (".weight", ""), (".bias", "_bias"):
        if f"{STACK}up_proj{leaf}" not in tensors:
            continue
        gate, up, down = (
            tensors.pop(f"{STACK}{part}_proj{leaf}") for part in ("gate", "up", "down")
        )
        for name, stack in ("gate_up", map(join, gate, up)), ("down", down):
            stack = stack if suffix else map(turn, stack)
            tensors[f"{STACK}{name}_proj{suffix}"] = list(stack)
    return tensors


def models():
    """Configs, with their tensors in the planner's form and in others."""
    experts = {
        "num_local_experts": EXPERTS,
        "num_experts_per_tok": 2,
        "intermediate_size": INNER,
    }
    own = mixture()
    hub = (".mlp.", ".block_sparse_moe."), ("gate_proj", "w1"), ("up_proj", "w3")
    yield (
        LLAMA | experts | {"model_type": "mixtral"},
        own,
        [
            renamed(one_by_one(own), *hub, ("down_proj", "w2")),
            renamed(one_by_one(own), ("^model", "model.language_model")),
            renamed(stacked(own), ("^", "language_model.")),
            stacked(own, turn=transposed),
        ],
    )
    own = mixture(biased=True)
    yield (
        LLAMA | experts | {"model_type": "gpt_oss", "pad_token_id": None},
        own,
        [renamed(stacked(own, True, transposed), (r"mlp\.gate\.", "mlp.router."))],
    )
    yield gpt2()


def gpt2():
    rng = random.Random(1)
    sizes = {"num_key_value_heads": 4, "attention_bias": True, "mlp_bias": True}
    own = llama_files.random_weights(LLAMA | sizes | {"tie_word_embeddings": True})
    own = {name: x for name, x in own.items() if "gate_proj" not in name}
    own["model.embed_positions.weight"] = draw(rng, 8, HIDDEN)
    for name in [name for name in own if "norm" in name]:
        own[name.replace("weight", "bias")] = draw(rng, HIDDEN)
    hub = renamed(
        fused(own, "c_attn", "q_proj", "k_proj", "v_proj"),
        ("model.layers", "h"),
        ("model.embed_tokens", "wte"),
        ("model.embed_positions", "wpe"),
        ("model.norm", "ln_f"),
        ("input_layernorm", "ln_1"),
        ("post_attention_layernorm", "ln_2"),
        ("self_attn", "attn"),
        ("up_proj", "c_fc"),
        ("(o|down)_proj", "c_proj"),
    )
    for name in filter(re.compile(r".*\.c_\w+\.weight").match, hub):
        hub[name] = transposed(hub[name])
    config = {"model_type": "gpt2", "vocab_size": 37, "n_positions": 8, "n_inner": 24}
    config |= {"n_embd": HIDDEN, "n_head": 4, "n_layer": 1, "dtype": "float32"}
    config |= dict.fromkeys(("attn_pdrop", "resid_pdrop", "embd_pdrop"), 0)
    return config, own, [hub, renamed(hub, ("^", "transformer."))]


class SavedFormTest(DecoderTest):
    def put(self, config, tensors, file="model.safetensors"):
        folder = self.tmp / "model"
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(config))
        shapes = {name: shape_of(x) for name, x in tensors.items()}
        values = {name: flat(x) for name, x in tensors.items()}
        (folder / file).write_bytes(llama_files.safetensors(values, shapes=shapes))

    def written(self, config, tensors, flags=""):
        self.put(config, tensors)
        self.plan_model(f"--seq 4 --as-given {flags}")
        return self.weights.read_bytes()

    def notes(self, config, tensors):
        self.put(config, tensors)
        return self.report("plan", "model", "--seq", 4, "--as-given")["notes"]

    def test_each_form_gives_each_rank_the_same(self):
        for config, own, forms in models():
            # The experts' six features are padded for four ranks.
            has_experts = "num_local_experts" in config
            for flags in ["--tp 4", "--tp 4 --ep 2"][: 1 + has_experts]:
                expected = self.written(config, own, flags)
                for number, form in enumerate(forms):
                    with self.subTest(config["model_type"], form=number, flags=flags):
                        self.assertEqual(self.written(config, form, flags), expected)

    def test_training_saves_and_resumes_the_form_that_it_read(self):
        write_npy(self.tmp / "ids.npy", "<i8", (1, 4), [1, 2, 3, 4])
        for config, _, (form, *_) in models():
            with self.subTest(config["model_type"]):
                self.put(config, form)
                files = self.plan_model("--mode train --seq 4 --as-given")
                train = ["train", *files, "--input", "ids.npy", "--lr", "1e-9"]
                self.call(*train, "--output-dir", self.out)
                self.call(*train, "--resume", self.out, "--output-dir", self.out)
                saved = read_safetensors(self.out / "model.safetensors")
                self.assertEqual(saved.keys(), form.keys())
                for name, (shape, values) in saved.items():
                    self.assertEqual(shape, shape_of(form[name]))
                    self.assertLess(math.dist(values, flat(form[name])), 1e-6, name)

    def test_an_adapter_of_a_fused_and_transposed_module_is_merged(self):
        config, _, (hub, _) = gpt2()
        rng = random.Random(2)
        a, b = draw(rng, 1, HIDDEN), draw(rng, 3 * HIDDEN, 1)
        name = "h.0.attn.c_attn.weight"
        merged = [
            [w + 2 * b[j][0] * a[0][i] for j, w in enumerate(row)]
            for i, row in enumerate(hub[name])
        ]
        expected = self.written(config, hub | {name: merged}, "--tp 2")
        module = "base_model.model.transformer.h.0.attn.c_attn.lora_"
        factors = {module + "A.weight": a, module + "B.weight": b}
        self.put(config, factors, "adapter_model.safetensors")
        lora = {"peft_type": "LORA", "r": 1, "lora_alpha": 2, "fan_in_fan_out": True}
        lora |= {"target_modules": ["c_attn"], "layers_to_transform": 0}
        self.write("model/adapter_config.json", json.dumps(lora))
        self.assertEqual(self.written(config, hub, "--tp 2"), expected)

    def test_only_unexpected_tensors_are_a_surprise(self):
        config, _, (hub, _) = gpt2()
        usual = self.notes(config, hub)
        self.assertEqual(self.notes(config, hub | {"h.0.attn.bias": [[1.0]]}), usual)
        more = {"mtp.fc.weight": [1.0], "model.layers.1.enorm.weight": [1.0]}
        (note,) = set(self.notes(config, hub | more)) - set(usual)
        self.assertIn("multi-token prediction", note)

    def test_a_missing_or_misshapen_expert_is_named(self):
        config, own, _ = next(models())
        apart, name = one_by_one(own), f"{STACK}3.up_proj.weight"
        for tensors, says in (
            (apart | {name: transposed(apart[name])}, f"'{name}' is [16, 6]"),
            ({k: x for k, x in apart.items() if k != name}, f"no tensor '{name}'"),
            (apart | {"norm.weight": [1.0]}, "which are one parameter"),
        ):
            self.put(config, tensors)
            flags = ["--seq", 4, "--weights-out", self.weights]
            self.call("plan", "model", *flags, status=2, says=[says])
