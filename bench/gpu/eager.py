"""PyTorch's half of compare.py: exports one model, and measures it in eager mode.

Writes model.pt2, input.npy, reference.npy (the output in plain f32), eager.npy
and eager.json to the folder.
"""

import argparse
import json
import statistics
import time
from pathlib import Path
from typing import Any

import numpy as np  # type: ignore[import-not-found]
import torch  # type: ignore[import-not-found]

WARM_UP_RUNS = 3
TIMED_RUNS = 20


class Logits(torch.nn.Module):  # type: ignore[misc]
    """Unwraps a transformers result, which torch.export.save cannot describe."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Any) -> Any:
        return self.model(tokens, use_cache=False).logits


def llama(toy: bool) -> tuple[Any, Any]:
    """The shape of Llama 3.2 1B in bf16, giving logits for all of 2,048 tokens."""
    import transformers  # type: ignore[import-not-found]

    config = transformers.LlamaConfig(
        vocab_size=256 if toy else 128256,
        hidden_size=64 if toy else 2048,
        intermediate_size=128 if toy else 8192,
        num_hidden_layers=2 if toy else 16,
        num_attention_heads=4 if toy else 32,
        num_key_value_heads=2 if toy else 8,
        max_position_embeddings=2048,
        tie_word_embeddings=True,
    )
    model = Logits(transformers.LlamaForCausalLM(config)).to(torch.bfloat16)
    return model, torch.randint(config.vocab_size, (1, 32 if toy else 2048))


def resnet(toy: bool) -> tuple[Any, Any]:
    """ResNet-50 in f32, on a batch of 32."""
    from torchvision.models import resnet as family  # type: ignore[import-not-found]

    if toy:
        return family.ResNet(family.Bottleneck, [1] * 4), torch.randn(1, 3, 32, 32)
    return family.resnet50(), torch.randn(32, 3, 224, 224)


MODELS = {"llama": llama, "resnet": resnet}


def allow_tf32(allowed: bool) -> None:
    torch.backends.cuda.matmul.allow_tf32 = allowed
    torch.backends.cudnn.allow_tf32 = allowed


def measure(model: Any, x: Any) -> dict[str, float | None]:
    if x.is_cuda:
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
    seconds = []
    for _ in range(WARM_UP_RUNS + TIMED_RUNS):
        start = time.perf_counter()
        model(x)
        if x.is_cuda:
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return {
        "seconds": statistics.median(seconds[WARM_UP_RUNS:]),
        "reserved_bytes": torch.cuda.max_memory_reserved() if x.is_cuda else None,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--toy", action="store_true")
    parser.add_argument("--tf32", action="store_true")
    options = parser.parse_args()
    folder: Path = options.folder

    torch.manual_seed(0)
    # A billion random weights are slow to draw on a CPU.
    with torch.device(options.device):
        model, x = MODELS[options.model](options.toy)
    model, x = model.eval().requires_grad_(False).cpu(), x.cpu()
    torch.export.save(torch.export.export(model, (x,)), folder / "model.pt2")
    np.save(folder / "input.npy", x.numpy())

    # What building the model reserved is no part of running it.
    torch.cuda.empty_cache()
    model, x = model.to(options.device), x.to(options.device)
    with torch.no_grad():
        allow_tf32(options.tf32)
        (folder / "eager.json").write_text(json.dumps(measure(model, x)))
        np.save(folder / "eager.npy", model(x).float().cpu().numpy())
        allow_tf32(False)
        np.save(folder / "reference.npy", model.float()(x).cpu().numpy())


if __name__ == "__main__":
    main()
