"""Gemma's families."""

from .family import (
    VOCABULARY,
    Family,
    flags,
    layer_types,
    rope,
    rope_by_layer_type,
    rope_parameters,
    sizes,
    some,
)


def gemma_like(rng):
    options = sizes(rng) | flags(rng, "attention_bias") | {"sliding_window": 5}
    return options | some(
        rng,
        hidden_activation=["silu"],
        final_logit_softcapping=[None, 2.0],
        layer_types=[layer_types(rng, options)],
    )


def gemma2(rng):
    options = gemma_like(rng) | some(rng, attn_logit_softcapping=[None, 1.0, 3.0])
    options |= {"query_pre_attn_scalar": rng.choice([4, 20])}
    return options | rope(rng, options["head_dim"])


def gemma3(rng):
    options = gemma_like(rng) | {"query_pre_attn_scalar": rng.choice([4, 20])}
    options |= some(rng, sliding_window_pattern=[2, 3], rope_local_base_freq=[30.0])
    return options | rope_by_layer_type(rng, options["head_dim"])


def gemma4(rng):
    options = gemma_like(rng) | flags(rng, "attention_k_eq_v", "use_double_wide_mlp")
    options |= {
        "global_head_dim": rng.choice([16, 24]),
        "hidden_size_per_layer_input": rng.choice([0, 6]),
        "vocab_size_per_layer_input": VOCABULARY,
    }
    options |= some(rng, num_global_key_value_heads=[1, 2])
    if rng.random() < 0.5:
        options |= {
            "num_hidden_layers": 4,
            "layer_types": ["sliding_attention", "full_attention"] * 2,
            "num_kv_shared_layers": rng.choice([1, 2]),
        }
    full = {"rope_type": "proportional", "rope_theta": 100.0}
    full |= some(rng, partial_rotary_factor=[0.3, 0.5], factor=[2.0])
    sliding = rope_parameters(rng, options["head_dim"], ["default", "linear"])
    both = {"full_attention": full, "sliding_attention": sliding}
    return options | some(rng, rope_parameters=[both])


def shared_keys(options):
    """With two such layers, the keys of the first are read after every cut."""
    return ["--pp"] if options.get("num_kv_shared_layers") == 2 else []


ROWS = [
    Family("gemma2", gemma2),
    Family("gemma3_text", gemma3),
    Family("gemma4_text", gemma4, refused=shared_keys),
]
