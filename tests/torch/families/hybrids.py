"""Families whose layers keep a recurrent state."""

import math

from .family import Family, flags, layer_types, rope, sizes, some

REFUSED = ["--cp"]
ACTIVATIONS = ["silu", "gelu", "relu2"]
STEP_LIMITS = [[0.0, math.inf], [0.2, 0.6], [0.3, 1e30]]


def qwen3_5(rng):
    options = sizes(rng) | {
        "linear_num_value_heads": rng.choice([4, 8]),
        "linear_num_key_heads": rng.choice([1, 2, 4]),
        "linear_key_head_dim": rng.choice([5, 8]),
        "linear_value_head_dim": rng.choice([3, 8]),
        **some(rng, linear_conv_kernel_dim=[2, 3, 7], hidden_act=["gelu"]),
        **some(rng, partial_rotary_factor=[0.5, 1.0], mamba_ssm_dtype=["bfloat16"]),
        **flags(rng, "attention_bias"),
    }
    turned = int(options["head_dim"] * options.get("partial_rotary_factor", 0.25))
    options |= rope(rng, turned, ["default", "linear", "yarn", "longrope"])
    if rng.random() < 0.5:
        return options | {"full_attention_interval": 2}
    kinds = ("linear_attention", "full_attention")
    return options | {"layer_types": layer_types(rng, options, kinds)}


def qwen3_5_moe(rng):
    return qwen3_5(rng) | {
        "num_experts": rng.choice([4, 8]),
        "num_experts_per_tok": rng.choice([1, 2, 3]),
        "moe_intermediate_size": rng.choice([12, 16]),
        "shared_expert_intermediate_size": rng.choice([10, 16]),
        **flags(rng, "norm_topk_prob"),
        **some(rng, mlp_only_layers=[[0]], decoder_sparse_step=[2]),
    }


def nemotron_h(rng):
    options = sizes(rng) | {
        "mamba_num_heads": rng.choice([4, 8]),
        "mamba_head_dim": rng.choice([3, 8]),
        "ssm_state_size": rng.choice([5, 8]),
        rng.choice(["n_groups", "mamba_n_groups"]): rng.choice([1, 2, 4]),
        "chunk_size": 8,
        "n_routed_experts": 8,
        "num_experts_per_tok": rng.choice([1, 2, 3]),
        "moe_intermediate_size": rng.choice([12, 16]),
        "moe_shared_expert_intermediate_size": rng.choice([10, 16]),
        **rng.choice([{}, {"n_group": 2}, {"n_group": 4, "topk_group": 2}]),
        **some(rng, moe_latent_size=[12, 20], routed_scaling_factor=[2.5]),
        **some(rng, conv_kernel=[2, 5], mamba_d_conv=[3], time_step_limit=STEP_LIMITS),
        **some(rng, mamba_hidden_act=ACTIVATIONS, mlp_hidden_act=ACTIVATIONS),
        **some(rng, layer_norm_epsilon=[0.1], mamba_ssm_cache_dtype=["float16"]),
        **some(rng, n_shared_experts=[0, 2], sliding_window=[5]),
        **flags(rng, "use_bias", "use_conv_bias", "mlp_bias", "norm_topk_prob"),
        **flags(rng, "attention_bias", "mamba_proj_bias", "residual_in_fp32"),
    }
    # transformers cannot generate unless the first layer has a cache.
    pattern = rng.choice("M*") + "".join(rng.sample("M*-E", 4))
    names = {"M": "mamba", "*": "attention", "-": "mlp", "E": "moe"}
    if rng.random() < 0.5:
        return options | {"hybrid_override_pattern": pattern}
    return options | {"layers_block_type": [names[letter] for letter in pattern]}


def granite_hybrid(rng):
    options = sizes(rng) | {
        "mamba_n_heads": rng.choice([4, 8]),
        "mamba_d_state": rng.choice([5, 8]),
        "mamba_chunk_size": 8,
        "intermediate_size": rng.choice([12, 16]),
        "shared_intermediate_size": rng.choice([10, 16]),
        **some(rng, mamba_n_groups=[2, 4], mamba_expand=[1], mamba_d_conv=[2, 3]),
        **some(rng, position_embedding_type=["rope", "nope"], hidden_act=["gelu"]),
        **some(rng, embedding_multiplier=[3.0], residual_multiplier=[0.4]),
        **some(rng, attention_multiplier=[0.2], logits_scaling=[6.0]),
        **some(rng, time_step_limit=STEP_LIMITS, num_local_experts=[4]),
        **flags(rng, "attention_bias", "mamba_conv_bias", "mamba_proj_bias"),
    }
    options["layer_types"] = layer_types(rng, options, ("mamba", "attention"))
    return options | rope(rng, options["head_dim"], ["default", "linear"])


def dense_granite_hybrid(rng):
    return granite_hybrid(rng) | {"num_local_experts": 0, "num_experts_per_tok": 0}


def mamba2(rng):
    heads, expand, hidden = rng.choice([4, 8]), rng.choice([1, 2]), 24
    return {
        "vocab_size": sizes(rng)["vocab_size"],
        "hidden_size": hidden,
        "num_hidden_layers": 2,
        "expand": expand,
        "num_heads": heads,
        "head_dim": hidden * expand // heads,
        "n_groups": rng.choice([1, 2, 4]),
        "state_size": rng.choice([5, 8]),
        "chunk_size": 8,
        **some(rng, conv_kernel=[1, 2], time_step_limit=STEP_LIMITS),
        **some(rng, hidden_act=ACTIVATIONS, layer_norm_epsilon=[0.1]),
        **flags(rng, "use_bias", "use_conv_bias", "residual_in_fp32"),
        **flags(rng, "tie_word_embeddings"),
    }


ROWS = [
    Family("qwen3_next", qwen3_5_moe, experts=True, refused=REFUSED),
    Family("qwen3_5_text", qwen3_5, refused=REFUSED),
    Family("qwen3_5_moe_text", qwen3_5_moe, experts=True, refused=REFUSED),
    Family("nemotron_h", nemotron_h, experts=True, refused=REFUSED),
    Family("granitemoehybrid", granite_hybrid, experts=True, refused=REFUSED),
    Family("granitemoehybrid", dense_granite_hybrid, refused=REFUSED, variant="dense"),
    Family("mamba2", mamba2, refused=REFUSED),
]
