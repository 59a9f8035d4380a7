"""Mixtures of experts."""

from .family import Family, flags, layer_types, rope, sizes, some
from .gemma import gemma4, shared_keys

# By default, transformers needs the widths of experts to be multiples of 4.
ANY_WIDTH = {"experts_implementation": "eager"}


def routed(rng, count_keys=("num_local_experts", "num_experts")):
    options = sizes(rng) | some(rng, hidden_act=["gelu", "relu"])
    return options | {
        rng.choice(count_keys): rng.choice([4, 8]),
        "num_experts_per_tok": rng.choice([1, 2, 3]),
        **ANY_WIDTH,
    }


def with_rope(rng, options):
    return options | rope(rng, options["head_dim"])


def mixtral(rng):
    return with_rope(rng, routed(rng)) | some(rng, sliding_window=[None, 5, 9])


def qwen(rng, options):
    options |= {"moe_intermediate_size": rng.choice([10, 16])}
    options |= some(rng, decoder_sparse_step=[2], mlp_only_layers=[[0], []])
    return with_rope(rng, options) | flags(rng, "norm_topk_prob")


def qwen2_moe(rng):
    options = qwen(rng, routed(rng, ["num_experts"])) | flags(rng, "qkv_bias")
    options |= {"shared_expert_intermediate_size": 18, "sliding_window": 5}
    options |= some(rng, use_sliding_window=[True, True], max_window_layers=[0, 1])
    if options.get("use_sliding_window"):
        options |= some(rng, layer_types=[layer_types(rng, options)])
    return options


def qwen3_moe(rng):
    options = qwen(rng, routed(rng)) | {"sliding_window": 5}
    return options | flags(rng, "attention_bias", "use_sliding_window")


def gpt_oss(rng):
    options = routed(rng) | flags(rng, "attention_bias") | {"sliding_window": 5}
    options |= some(
        rng,
        swiglu_limit=[0.5, 1.5],
        swiglu_alpha=[1.0, 3.0],
        layer_types=[layer_types(rng, options)],
    )
    return with_rope(rng, options) if rng.random() < 0.7 else options


def glm4_moe(rng):
    options = routed(rng, ["n_routed_experts"]) | {"moe_intermediate_size": 10}
    groups, kept = rng.choice([(1, 1), (2, 1), (4, 2), (4, 3)])
    share = rng.choice([0.25, 0.5, 1.0])
    options |= {"n_routed_experts": 12, "n_group": groups, "topk_group": kept}
    options |= {} if share == 0.5 else {"partial_rotary_factor": share}
    options |= flags(rng, "norm_topk_prob", "use_qk_norm", "attention_bias")
    options |= some(
        rng,
        n_shared_experts=[0, 2],
        routed_scaling_factor=[2.5],
        first_k_dense_replace=[0],
    )
    return options | rope(rng, int(share * options["head_dim"]), ["default", "yarn"])


def minimax_m2(rng):
    options = routed(rng) | some(rng, rotary_dim=[4, 6], partial_rotary_factor=[0.5])
    return options | rope(rng, options["head_dim"], ["default", "linear", "yarn"])


def llama4(rng):
    options = with_rope(rng, routed(rng, ["num_local_experts"]))
    options |= {
        "intermediate_size_mlp": 26,
        "attention_chunk_size": rng.choice([None, 4, 7, 7]),
        "floor_scale": 3,
    }
    options |= flags(rng, "attention_bias", "use_qk_norm", "attn_temperature_tuning")
    kinds = ("full_attention", "chunked_attention")
    if options["attention_chunk_size"] and rng.random() < 0.3:
        options |= {"layer_types": layer_types(rng, options, kinds)}
    return options | some(
        rng,
        attn_scale=[0.7],
        interleave_moe_layer_step=[2],
        moe_layers=[[0]],
        no_rope_layer_interval=[2, 2],
        no_rope_layers=[layer_types(rng, options, (0, 1))],
    )


def granitemoe(rng):
    options = with_rope(rng, routed(rng, ["num_local_experts"]))
    options |= {"attention_multiplier": 0.2} | flags(rng, "attention_bias")
    return options | some(
        rng, embedding_multiplier=[3.0], residual_multiplier=[0.4], logits_scaling=[2.0]
    )


def granitemoeshared(rng):
    return granitemoe(rng) | some(rng, shared_intermediate_size=[14, 20, 24])


def olmoe(rng):
    options = routed(rng) | flags(rng, "norm_topk_prob", "attention_bias")
    options["hidden_size"] = options["num_attention_heads"] * options["head_dim"]
    return with_rope(rng, options)


def gemma4_moe(rng):
    return gemma4(rng) | {
        "enable_moe_block": True,
        "num_experts": rng.choice([4, 8]),
        "top_k_experts": rng.choice([1, 2, 3]),
        **ANY_WIDTH,
        "moe_intermediate_size": rng.choice([10, 16]),
    }


ROWS = [
    Family("mixtral", mixtral, experts=True),
    Family("qwen2_moe", qwen2_moe, experts=True),
    Family("qwen3_moe", qwen3_moe, experts=True),
    Family("gpt_oss", gpt_oss, experts=True),
    Family("glm4_moe", glm4_moe, experts=True, defaults={"head_dim": 128}),
    Family("minimax_m2", minimax_m2, experts=True),
    Family("llama4_text", llama4, experts=True),
    Family("granitemoe", granitemoe, experts=True),
    Family("granitemoeshared", granitemoeshared, experts=True),
    Family("olmoe", olmoe, experts=True),
    Family("gemma4_text", gemma4_moe, experts=True, refused=shared_keys, variant="moe"),
]
