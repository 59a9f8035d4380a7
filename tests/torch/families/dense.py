"""Llama and the families that differ from it in their norms, windows or scales."""

from .family import Family, flags, layer_types, rope, sizes, some


def llama_like(rng):
    options = sizes(rng) | some(rng, hidden_act=["gelu", "gelu_pytorch_tanh", "relu"])
    return options | rope(rng, options["head_dim"])


def llama(rng):
    return llama_like(rng) | flags(rng, "attention_bias", "mlp_bias")


def mistral(rng):
    return llama_like(rng) | some(rng, sliding_window=[None, 5, 9])


def ministral(rng):
    options = llama_like(rng) | {"sliding_window": rng.choice([5, 9])}
    return options | some(rng, layer_types=[layer_types(rng, options)])


def qwen2(rng):
    options = llama_like(rng) | {"sliding_window": 5}
    options |= some(rng, use_sliding_window=[True, True], max_window_layers=[0, 1])
    if options.get("use_sliding_window"):
        options |= some(rng, layer_types=[layer_types(rng, options)])
    return options


def qwen3(rng):
    return qwen2(rng) | flags(rng, "attention_bias")


ROWS = [
    Family("llama", llama),
    Family("mistral", mistral),
    Family("ministral", ministral, defaults={"head_dim": 128}),
    Family("qwen2", qwen2),
    Family("qwen3", qwen3),
]
