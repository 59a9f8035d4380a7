"""The default config of each of transformers' language models is sized or refused."""

import json

import pytest
import torch
import transformers as hf
from program import call
from transformers.models.auto import modeling_auto as auto

TEXT = auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
MULTIMODAL = auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
# Defaults that transformers cannot run either, and the key at fault.
FAULTY = {
    "deepseek_v2": "num_experts_per_tok",
    "glm4_moe": "head_dim",
    "glm4v_moe": "head_dim",
}


@pytest.mark.parametrize("model_type", TEXT | MULTIMODAL)
def test_it_is_sized_or_refused_with_advice(model_type, tmp_path):
    try:
        config = hf.AutoConfig.for_model(model_type)
    except Exception as error:
        pytest.skip(f"transformers has no default: {error}")
    name = (TEXT | MULTIMODAL)[model_type]
    keys = json.loads(config.to_json_string()) | {"architectures": [name]}
    (tmp_path / "config.json").write_text(json.dumps(keys))
    flags = ["--seq", 16, "--dtype", "bf16", "--weight-dtype", "bf16", "--json"]
    done = call("plan", tmp_path, *flags)
    report = json.loads(done.stdout)
    if done.returncode != 0:
        assert done.returncode == 2
        advice = [".pt2", "--text-only", FAULTY.get(model_type, ".pt2")]
        assert any(words in report["error"] for words in advice)
        return
    # transformers' Ministral fails without a head_dim.
    if model_type == "ministral":
        config.head_dim = config.hidden_size // config.num_attention_heads
    with torch.device("meta"):
        model = getattr(hf, name)(config)
    parameters = sum(tensor.numel() for tensor in model.parameters())
    assert report["weight_bytes"] == pytest.approx(2 * parameters, rel=0.005)
