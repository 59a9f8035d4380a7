"""Real weights from the Hugging Face Hub: about 900 MB of downloads."""

import json

import pytest
import timm
import torch
import transformers as hf
from harness import FORMS, FirstOutput, check, export, memplan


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


class NextToken(FirstOutput):
    def forward(self, x):
        return self.model(x, logits_to_keep=1).logits


LONG_PROMPTS = {
    "openai-community/gpt2": 1024,
    "HuggingFaceTB/SmolLM2-135M-Instruct": 2048,
}


def long_prompt(name):
    model, prompt = language_model(name)
    tokens = LONG_PROMPTS[name]
    return NextToken(model).eval(), prompt.repeat(1, tokens)[:, :tokens].clone()


@pytest.mark.parametrize("name", LONG_PROMPTS)
def test_smallest_arena(name, tmp_path):
    model, x = long_prompt(name)
    program = export(model, [x], "core")
    plan, weights = tmp_path / "m.mplan", tmp_path / "m.safetensors"
    measured = []
    for flags in ([], ["--arena-budget", "min"]):
        error = check(model, [x], "core", tmp_path, 1e-4, flags, program)
        arguments = plan, "--weights", weights, "--input", tmp_path / "input_0.npy"
        report = json.loads(memplan("profile", *arguments, "--json"))
        measured.append(report["measured_bytes"])
        print(f"{name} {flags}: relative error {error:.1e}, {measured[-1]} bytes")
    assert measured[1] < measured[0]
    for large in (tmp_path / "m.pt2", weights):
        large.unlink()
