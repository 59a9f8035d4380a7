"""Tiny random Hugging Face folders of the decoder families.

config = llama_files.config("qwen3", num_hidden_layers=3)
weights = llama_files.write(folder, config)
llama_reference.logits(config, weights, [5, 1, 4])
"""

import json
import math
import random
import struct

ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}


def config(family="llama", **changes):
    """No degree of parallelism divides its vocabulary."""
    return {
        "architectures": [ARCHITECTURES[family]],
        "model_type": family,
        "vocab_size": 37,
        "hidden_size": 16,
        "intermediate_size": 24,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 4,
        "max_position_embeddings": 64,
        "rms_norm_eps": 1e-5,
        "rope_theta": 100.0,
        "dtype": "float32",
    } | changes


def shapes(config):
    """Of every tensor, by name."""
    family, hidden = config["model_type"], config["hidden_size"]
    head, inner = config["head_dim"], config["intermediate_size"]
    queries = config["num_attention_heads"] * head
    keys = config["num_key_value_heads"] * head
    output_bias = config.get("attention_bias", False)
    input_bias = output_bias or family == "qwen2"
    mlp_bias = config.get("mlp_bias", False)
    found = {"model.embed_tokens.weight": (config["vocab_size"], hidden)}
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}."
        for name, rows, columns, bias in (
            ("self_attn.q_proj", queries, hidden, input_bias),
            ("self_attn.k_proj", keys, hidden, input_bias),
            ("self_attn.v_proj", keys, hidden, input_bias),
            ("self_attn.o_proj", hidden, queries, output_bias),
            ("mlp.gate_proj", inner, hidden, mlp_bias),
            ("mlp.up_proj", inner, hidden, mlp_bias),
            ("mlp.down_proj", hidden, inner, mlp_bias),
        ):
            found[f"{layer}{name}.weight"] = (rows, columns)
            if bias:
                found[f"{layer}{name}.bias"] = (rows,)
        found[layer + "input_layernorm.weight"] = (hidden,)
        found[layer + "post_attention_layernorm.weight"] = (hidden,)
        if family == "qwen3":
            found[layer + "self_attn.q_norm.weight"] = (head,)
            found[layer + "self_attn.k_norm.weight"] = (head,)
    found["model.norm.weight"] = (hidden,)
    if not config.get("tie_word_embeddings"):
        found["lm_head.weight"] = (config["vocab_size"], hidden)
    return found


def random_weights(config, seed=0):
    """Lists, or lists of rows, of numbers that every float type holds exactly."""
    rng = random.Random(seed)

    def draw(count, mean, deviation):
        return [
            max(-255, min(255, round(rng.gauss(mean, deviation) * 128))) / 128
            for _ in range(count)
        ]

    weights = {}
    for name, shape in shapes(config).items():
        if len(shape) == 2:
            deviation = 1.5 / math.sqrt(shape[1])
            weights[name] = [draw(shape[1], 0, deviation) for _ in range(shape[0])]
        else:
            weights[name] = draw(shape[0], int(name.endswith("norm.weight")), 0.2)
    return weights


def pack(values, stored):
    if stored == "BF16":
        return b"".join(struct.pack("<f", value)[2:] for value in values)
    letter = {"F16": "e", "F32": "f", "F64": "d"}[stored]
    return struct.pack(f"<{len(values)}{letter}", *values)


def safetensors(weights, stored="F32", shapes=None):
    """The bytes of a file. Nothing pads its header, so its data is not aligned.

    Tensors are vectors or lists of rows, unless they are flat and have `shapes`.
    """
    header, data = {"__metadata__": {"format": "pt"}}, b""
    for name, tensor in weights.items():
        matrix = not shapes and isinstance(tensor[0], list)
        packed = pack([x for row in tensor for x in row] if matrix else tensor, stored)
        shape = [len(tensor), len(tensor[0])] if matrix else [len(tensor)]
        header[name] = {
            "dtype": stored,
            "shape": shapes[name] if shapes else shape,
            "data_offsets": [len(data), len(data) + len(packed)],
        }
        data += packed
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def write(folder, config, *, seed=0, stored="F32", shards=1):
    """Makes the folder, and returns its weights."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    weights = random_weights(config, seed)
    if shards == 1:
        (folder / "model.safetensors").write_bytes(safetensors(weights, stored))
        return weights
    files = {}
    for shard in range(shards):
        file = f"model-{shard + 1:05}-of-{shards:05}.safetensors"
        part = dict(list(weights.items())[shard::shards])
        (folder / file).write_bytes(safetensors(part, stored))
        files |= dict.fromkeys(part, file)
    index = json.dumps({"metadata": {}, "weight_map": files})
    (folder / "model.safetensors.index.json").write_text(index)
    return weights
