"""Families with latent attention."""

from .family import SEQ, Family, flags, layer_types, rope, sizes, some


def latent(rng, query_ranks=(None, 12)):
    """The attention, and what all these families' experts have."""
    options = sizes(rng)
    del options["head_dim"]
    turned = rng.choice([4, 8])
    options |= {
        "num_key_value_heads": options["num_attention_heads"],
        "q_lora_rank": rng.choice(query_ranks),
        "kv_lora_rank": rng.choice([10, 16]),
        "qk_nope_head_dim": rng.choice([6, 8]),
        "qk_rope_head_dim": turned,
        "v_head_dim": rng.choice([6, 16]),
        "moe_intermediate_size": rng.choice([12, 16]),
        "n_routed_experts": 8,
        "num_experts_per_tok": rng.choice([1, 2, 3]),
        "n_group": 2,
        "topk_group": rng.choice([1, 2]),
        "first_k_dense_replace": rng.choice([0, 1]),
        **some(rng, n_shared_experts=[1, 3], routed_scaling_factor=[0.7]),
        **some(rng, hidden_act=["gelu"]),
        **flags(rng, "attention_bias", "norm_topk_prob", "rope_interleave"),
    }
    return options | rope(rng, turned, rng.choice([["yarn"], None]))


def deepseek_v2(rng):
    methods = some(rng, topk_method=["group_limited_greedy"])
    return latent(rng) | methods | flags(rng, "mlp_bias")


def with_layer_kinds(rng, options):
    kinds = layer_types(rng, options, ("dense", "sparse"))
    return options | some(rng, mlp_layer_types=[kinds])


def deepseek_v32(rng):
    # With few heads, many scores are zero, and PyTorch breaks ties as it likes.
    return with_layer_kinds(rng, latent(rng, [12])) | {
        "index_n_heads": 24,
        "index_head_dim": rng.choice([8, 12]),
        "index_topk": rng.choice([3, 7, SEQ + 1]),
    }


def glm_moe_dsa(rng):
    options = deepseek_v32(rng) | {"num_hidden_layers": 4}
    options.pop("mlp_layer_types", None)
    sharing = [
        {"index_topk_pattern": "FSSF"},
        {"indexer_types": ["full", "shared", "full", "shared"]},
        {"index_topk_freq": 2},
        {"index_topk_freq": 3, "index_skip_topk_offset": 1},
    ]
    return options | rng.choice(sharing)


ROWS = [
    Family(
        "deepseek_v2", deepseek_v2, experts=True, defaults={"num_experts_per_tok": 6}
    ),
    Family("deepseek_v3", latent, experts=True),
    Family(
        "glm4_moe_lite", lambda rng: with_layer_kinds(rng, latent(rng)), experts=True
    ),
    Family("deepseek_v32", deepseek_v32, experts=True, refused=["--cp"]),
    Family("glm_moe_dsa", glm_moe_dsa, experts=True, refused=["--cp"]),
]
