"""Decoders inside models with towers, given only text."""

import dataclasses

from . import dense, experts, gemma, hybrids, latent
from .family import Family, flags, rope, sizes, some

DECODERS = {
    row.model_type: row
    for group in (dense, gemma, experts, latent, hybrids)
    for row in group.ROWS
    if not row.variant
}


def drawn(rng, **choices):
    return {key: rng.choice(values) for key, values in choices.items()}


def with_sections(rng, options, features):
    """Plain or YaRN multimodal RoPE, whose three axes share the pairs of features."""
    options = {
        key: value
        for key, value in options.items()
        if not key.startswith("rope_") and key != "partial_rotary_factor"
    }
    options |= rope(rng, features, ["default", "yarn"])
    key = "rope_parameters" if "rope_parameters" in options else "rope_scaling"
    sections = {"mrope_section": [features // 2 - 2, 1, 1]}
    return options | {key: (options[key] or {"rope_type": "default"}) | sections}


def whole_heads(rng):
    """For the families that have no head_dim."""
    options = sizes(rng) | {"hidden_size": 64}
    del options["head_dim"]
    return with_sections(rng, options, 64 // options["num_attention_heads"])


def qwen2_text(rng):
    window = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
    return whole_heads(rng) | rng.choice([{}, window])


def qwen3_text(rng):
    options = sizes(rng) | flags(rng, "attention_bias")
    return with_sections(rng, options, options["head_dim"])


def qwen3_moe_text(rng):
    return qwen3_text(rng) | drawn(
        rng, num_experts=[4, 8], num_experts_per_tok=[1, 3], moe_intermediate_size=[12]
    )


def glm4_moe_text(rng):
    options = sizes(rng) | {"head_dim": 16} | flags(rng, "attention_bias")
    return with_sections(rng, options, 8) | drawn(
        rng,
        n_routed_experts=[4, 8],
        num_experts_per_tok=[1, 3],
        moe_intermediate_size=[12],
    )


def vit(rng):
    return drawn(
        rng,
        hidden_size=[16, 24],
        intermediate_size=[10, 20],
        num_hidden_layers=[1, 2],
        num_attention_heads=[2],
        image_size=[32, 70],
    ) | some(rng, patch_size=[4], num_channels=[1])


def video(rng):
    return drawn(
        rng,
        depth=[1, 2],
        embed_dim=[16, 24],
        hidden_size=[16, 32],
        intermediate_size=[10, 20],
        out_hidden_size=[12, 20],
        num_heads=[2],
        image_size=[32, 70],
    ) | some(
        rng,
        mlp_ratio=[3],
        patch_size=[4],
        in_channels=[1],
        temporal_patch_size=[1],
        spatial_merge_size=[3],
        num_position_embeddings=[9],
        deepstack_visual_indexes=[[], [0]],
        attention_bias=[True],
    )


def video_tower(rng):
    return {"vision_config": video(rng)}


def siglip_tower(rng):
    vision = vit(rng) | flags(rng, "vision_use_head")
    return {"vision_config": vision, "mm_tokens_per_image": 4}


def llava_tower(rng):
    kinds = ["siglip_vision_model", "clip_vision_model", "pixtral"]
    return (
        {"vision_config": vit(rng) | some(rng, model_type=kinds)}
        | flags(rng, "multimodal_projector_bias")
        | some(rng, vision_feature_layer=[[0, -1]], spatial_merge_size=[3])
    )


def llama4_tower(rng):
    projector = drawn(
        rng,
        projector_input_dim=[8],
        projector_output_dim=[8, 12],
        vision_output_dim=[12, 20],
    )
    return {"vision_config": vit(rng) | projector}


def kimi_tower(rng):
    vision = vit(rng) | some(
        rng, pos_emb_height=[3], pos_emb_width=[5], merge_kernel_size=[[1, 3]]
    )
    return {"vision_config": vision} | some(rng, projection_hidden_size=[16])


def gemma4_towers(rng):
    vision = vit(rng) | flags(rng, "use_clipped_linears", "standardize")
    vision |= drawn(
        rng, num_key_value_heads=[1, 2], head_dim=[4, 8], position_embedding_size=[5]
    )
    audio = vit(rng) | flags(rng, "use_clipped_linears")
    audio |= some(
        rng,
        subsampling_conv_channels=[[10, 6]],
        conv_kernel_size=[3],
        output_proj_dims=[12],
    )
    return some(rng, vision_config=[vision, vision], audio_config=[audio, audio])


def kimi_text(rng):
    """transformers saves a q_proj as if it were the tower's, so it has none."""
    return DECODERS["deepseek_v3"].options(rng) | {"q_lora_rank": 12}


def flat_qwen2(rng):
    """As the first releases have it."""
    options = qwen2_text(rng)
    parameters = options.pop("rope_parameters", None) or options["rope_scaling"]
    scaling = {"type": "mrope", "mrope_section": parameters["mrope_section"]}
    return options | {"rope_scaling": scaling} | video_tower(rng)


def wrapper(model_type, text, towers, defaults=None, **more):
    """`text` draws the decoder's options, or is the model_type of its row."""
    row = DECODERS[text] if isinstance(text, str) else Family("", text)
    named = {"model_type": text} if isinstance(text, str) else {}

    def options(rng):
        # Gemma 4 needs a padding token, and the grouped kernels aligned sizes.
        inner = named | row.options(rng) | {"pad_token_id": 0}
        outer = {"text_config": inner, "experts_implementation": "eager"}
        return outer | towers(rng) | flags(rng, "tie_word_embeddings")

    def refused(config):
        own = row.refused
        return own(config["text_config"]) if callable(own) else own

    return dataclasses.replace(
        row,
        model_type=model_type,
        options=options,
        refused=refused,
        defaults={"text_config": defaults} if defaults else {},
        auto_class=AUTO_CLASS,
        **more,
    )


AUTO_CLASS = "AutoModelForImageTextToText"
ROWS = [
    Family("qwen2_vl", flat_qwen2, auto_class=AUTO_CLASS, variant="flat"),
    wrapper("qwen2_vl", qwen2_text, video_tower),
    wrapper("qwen2_5_vl", qwen2_text, video_tower),
    wrapper("qwen3_vl", qwen3_text, video_tower),
    wrapper("qwen3_vl_moe", qwen3_moe_text, video_tower, experts=True),
    wrapper("qwen3_5", "qwen3_5_text", video_tower),
    wrapper("qwen3_5_moe", "qwen3_5_moe_text", video_tower),
    wrapper("glm4v", whole_heads, video_tower),
    wrapper("glm4v_moe", glm4_moe_text, video_tower, {"head_dim": 128}, experts=True),
    wrapper("gemma3", "gemma3_text", siglip_tower),
    wrapper("gemma4", "gemma4_text", gemma4_towers),
    wrapper("llama4", "llama4_text", llama4_tower),
    wrapper("kimi_k25", kimi_text, kimi_tower, experts=True),
    wrapper("llava", "qwen2", llava_tower),
    wrapper("llava", "granite", llava_tower, variant="granite"),
    wrapper("mistral3", "mistral", llava_tower),
]
