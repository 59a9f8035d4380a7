"""Llama and the families that differ from it in their norms, windows or scales."""

from .family import (
    SEQ,
    VOCABULARY,
    Family,
    flags,
    layer_types,
    rope,
    rope_by_layer_type,
    sizes,
    some,
)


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


def phi3(rng):
    options = sizes(rng) | some(rng, sliding_window=[5], partial_rotary_factor=[0.75])
    # transformers checks the scaling's length against this size.
    size = rng.choice([8, 16])
    options |= {"head_dim": size, "hidden_size": size * options["num_attention_heads"]}
    turned = int(size * options.get("partial_rotary_factor", 1))
    options |= rope(rng, turned, ["default", "longrope", "longrope"])
    # Some prompts are longer than this, and some pass it while they decode.
    return options | {"original_max_position_embeddings": 10}


def granite(rng):
    return llama(rng) | some(
        rng,
        embedding_multiplier=[3.0],
        residual_multiplier=[0.4],
        attention_multiplier=[0.2],
        logits_scaling=[4.0],
    )


def olmo2(rng):
    return llama_like(rng) | flags(rng, "attention_bias")


def olmo3(rng):
    options = sizes(rng) | flags(rng, "attention_bias") | {"sliding_window": 5}
    options |= some(rng, layer_types=[layer_types(rng, options)])
    return options | rope_by_layer_type(rng, options["head_dim"])


def smollm3(rng):
    options = llama(rng) | flags(rng, "use_sliding_window")
    turns = [rng.randrange(2) for _ in range(options["num_hidden_layers"])]
    options |= some(rng, no_rope_layers=[turns], no_rope_layer_interval=[2, 3])
    return options | some(rng, sliding_window=[5, 9])


def glm(rng):
    options = sizes(rng) | flags(rng, "attention_bias")
    options |= some(rng, partial_rotary_factor=[0.75, 1.0])
    turned = int(options["head_dim"] * options.get("partial_rotary_factor", 0.5))
    return options | rope(rng, turned)


def gpt2(rng):
    options = {"vocab_size": VOCABULARY, "n_positions": rng.choice([SEQ, 64])}
    options |= {"n_embd": rng.choice([32, 48]), "n_layer": 3, "n_head": 4}
    options |= {"bos_token_id": 1, "eos_token_id": 2}
    options |= flags(rng, "scale_attn_weights", "scale_attn_by_inverse_layer_idx")
    options |= flags(rng, "tie_word_embeddings", "reorder_and_upcast_attn")
    return options | some(
        rng,
        n_inner=[None, 22],
        activation_function=["relu", "quick_gelu", "relu2"],
        layer_norm_epsilon=[1e-2],
    )


ROWS = [
    Family("llama", llama),
    Family("mistral", mistral),
    Family("ministral", ministral, defaults={"head_dim": 128}),
    Family("qwen2", qwen2),
    Family("qwen3", qwen3),
    Family("phi3", phi3),
    Family("granite", granite),
    Family("olmo2", olmo2),
    Family("olmo3", olmo3),
    Family("smollm3", smollm3),
    Family("glm", glm),
    Family("glm4", glm),
    Family("gpt2", gpt2),
]
