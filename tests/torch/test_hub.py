"""Real weights from the Hugging Face Hub: about 900 MB of downloads."""

import pytest
import timm
import torch
import transformers as hf
from harness import FORMS, FirstOutput, check


def language_model(name):
    model = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model.config.use_cache = False
    prompt = "A memory planner decides where each tensor lives before the model runs."
    return model, hf.AutoTokenizer.from_pretrained(name)(
        prompt, return_tensors="pt"
    ).input_ids


def image_model(name):
    model = timm.create_model(f"hf_hub:{name}", pretrained=True)
    return model, torch.randn(1, 3, 224, 224)


MODELS = {
    "openai-community/gpt2": language_model,
    "timm/resnet18.a1_in1k": image_model,
    "HuggingFaceTB/SmolLM2-135M-Instruct": language_model,
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", MODELS)
def test_pretrained(name, form, tmp_path):
    torch.manual_seed(0)
    model, x = MODELS[name](name)
    error = check(FirstOutput(model).eval(), [x], form, tmp_path, 1e-4)
    print(f"{name} ({form}): relative error {error:.1e}")
    for large in ("m.pt2", "m.safetensors"):
        (tmp_path / large).unlink()
