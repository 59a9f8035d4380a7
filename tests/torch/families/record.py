"""Runs transformers on `given/config.json` in a folder, and returns what it finds."""

import copy
import math

import numpy as np
import torch
import transformers as hf

from .family import SEQ

PROMPT_LENGTHS = [13, 1, 6, 4, 9]
NEW_TOKENS = 8
# Rounding may choose another token than the reference where two are this close.
TIE = 1e-3


def build(folder, auto_class):
    config = hf.AutoConfig.from_pretrained(folder / "given")
    return getattr(hf, auto_class).from_config(
        config, attn_implementation="eager", dtype=torch.float32
    )


def counts(model):
    return {
        "parameters": sum(tensor.numel() for tensor in model.parameters()),
        "buffers": sum(tensor.numel() for tensor in model.buffers()),
    }


def randomize(model):
    """Every saved tensor matters to the result, even one that starts as 0 or 1."""
    for name, tensor in model.state_dict().items():
        if not tensor.is_floating_point():
            continue
        noise = torch.randn(tensor.shape)
        if name.endswith(("A_log", "dt_bias")):
            # A recurrent state then lasts for several tokens.
            tensor.copy_(0.7 * noise - 1)
        elif name.endswith("sinks"):
            tensor.copy_(noise + 1)
        elif tensor.dim() > 1:
            tensor.copy_(1.5 * noise / math.sqrt(tensor.shape[-1]))
        else:
            tensor.add_(0.2 * noise)


def greedy(model, prompt):
    """The tokens after `prompt`, up to the first near tie."""
    # Dynamic RoPE remembers the longest sequence that a model has seen.
    model = copy.deepcopy(model)
    model.generation_config = hf.GenerationConfig(
        max_new_tokens=NEW_TOKENS,
        use_cache=getattr(model.config.get_text_config(), "use_cache", True),
        output_logits=True,
        return_dict_in_generate=True,
    )
    ids = torch.tensor([prompt])
    result = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids))
    tokens = []
    for logits in result.logits:
        best = logits[0].topk(2)
        if best.values[0] - best.values[1] < TIE * logits.abs().max():
            break
        tokens.append(int(best.indices[0]))
    return tokens


def sizes(folder, auto_class):
    with torch.device("meta"):
        return counts(build(folder, auto_class))


@torch.no_grad()
def results(folder, auto_class):
    """Saves a random model twice, since transformers reads both forms.

    `saved` has the config that it writes, and the tensors as the Hub has them.
    `given` keeps our config, and has the tensors as the modules hold them.
    """
    config = (folder / "given" / "config.json").read_text()
    rng = np.random.default_rng(list(config.encode()))
    torch.manual_seed(int(rng.integers(2**31)))
    model = build(folder, auto_class).eval()
    randomize(model)
    model.save_pretrained(folder / "saved")
    model.save_pretrained(folder / "given", save_original_format=False)
    (folder / "given" / "config.json").write_text(config)

    vocabulary = model.config.get_text_config().vocab_size
    ids = rng.integers(0, vocabulary, (2, SEQ))
    logits = copy.deepcopy(model)(input_ids=torch.from_numpy(ids), use_cache=False)
    assert logits.logits.isfinite().all()
    np.save(folder / "ids.npy", ids)
    np.save(folder / "logits.npy", logits.logits.numpy())
    prompts = [rng.integers(0, vocabulary, n).tolist() for n in PROMPT_LENGTHS]
    tokens = [greedy(model, prompt) for prompt in prompts]
    return counts(model) | {"prompts": prompts, "tokens": tokens}
