"""Writes models with random weights as model.pt2 and model.onnx, with an input.

usage: export_models.py FOLDER CASE...
A case is a model, a batch and a size, as in resnet50:1:224. The size is an
image's side, or a count of tokens or of audio frames. Any of torchvision's
classifiers can be named.
"""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np  # type: ignore[import-not-found]
import torch  # type: ignore[import-not-found]
import torchvision  # type: ignore[import-not-found]
import transformers as hf  # type: ignore[import-not-found]
from torch import nn


class FirstOutput(nn.Module):  # type: ignore[misc]
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Any) -> Any:
        return self.model(x)[0]


def two_convolutions(inputs: int, outputs: int) -> Any:
    layers = []
    for channels in (inputs, outputs):
        convolution = nn.Conv2d(channels, outputs, 3, padding=1, bias=False)
        layers += [convolution, nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers)


class UNetLevel(nn.Module):  # type: ignore[misc]
    def __init__(self, inputs: int, width: int, depth: int) -> None:
        super().__init__()
        self.down = two_convolutions(inputs, width)
        self.inner = None
        if depth > 0:
            self.inner = nn.Sequential(
                nn.MaxPool2d(2),
                UNetLevel(width, 2 * width, depth - 1),
                nn.ConvTranspose2d(2 * width, width, 2, stride=2),
            )
            self.up = two_convolutions(2 * width, width)

    def forward(self, x: Any) -> Any:
        x = self.down(x)
        return x if self.inner is None else self.up(torch.cat([x, self.inner(x)], 1))


def with_image(model: Any, batch: int, side: int) -> tuple[Any, Any]:
    # Gives the batch norms statistics, as training would have.
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        model(torch.randn(4, 3, side, side))
    return model, torch.randn(batch, 3, side, side)


def with_tokens(model: Any, batch: int, tokens: int) -> tuple[Any, Any]:
    return FirstOutput(model), torch.randint(model.config.vocab_size, (batch, tokens))


def unet(batch: int, side: int) -> tuple[Any, Any]:
    model = nn.Sequential(UNetLevel(3, 32, 4), nn.Conv2d(32, 2, 1))
    return with_image(model, batch, side)


def vit(width: int, batch: int, side: int) -> tuple[Any, Any]:
    config = hf.ViTConfig(
        hidden_size=width,
        num_attention_heads=width // 64,
        intermediate_size=4 * width,
        image_size=side,
    )
    model = FirstOutput(hf.ViTModel(config, add_pooling_layer=False))
    return model, torch.randn(batch, 3, side, side)


def bert(batch: int, tokens: int, **sizes: int) -> tuple[Any, Any]:
    model = hf.BertModel(hf.BertConfig(**sizes), add_pooling_layer=False)
    return with_tokens(model, batch, tokens)


def minilm(batch: int, tokens: int) -> tuple[Any, Any]:
    return bert(
        batch, tokens, hidden_size=384, num_hidden_layers=6, intermediate_size=1536
    )


def gpt2(batch: int, tokens: int) -> tuple[Any, Any]:
    model = hf.GPT2LMHeadModel(hf.GPT2Config(use_cache=False))
    return with_tokens(model, batch, tokens)


def whisper_encoder(batch: int, frames: int) -> tuple[Any, Any]:
    model = hf.WhisperModel(hf.WhisperConfig(max_source_positions=frames // 2))
    return FirstOutput(model.encoder), torch.randn(batch, 80, frames)


MAKERS: dict[str, Callable[[int, int], tuple[Any, Any]]] = {
    "unet": unet,
    "vit_tiny": lambda batch, side: vit(192, batch, side),
    "vit_small": lambda batch, side: vit(384, batch, side),
    "bert": bert,
    "minilm": minilm,
    "gpt2": gpt2,
    "whisper_encoder": whisper_encoder,
}


def export(case: str, folder: Path) -> None:
    torch.manual_seed(0)
    name, batch, size = case.split(":")
    if name in MAKERS:
        model, x = MAKERS[name](int(batch), int(size))
    else:
        classifier = torchvision.models.get_model(name)
        model, x = with_image(classifier, int(batch), int(size))
    folder.mkdir(parents=True, exist_ok=True)
    program = torch.export.export(model.eval(), (x,))
    torch.export.save(program, folder / "model.pt2")
    torch.onnx.export(program, f=folder / "model.onnx", external_data=False)
    np.save(folder / "input.npy", x.numpy())


if __name__ == "__main__":
    for given in sys.argv[2:]:
        export(given, Path(sys.argv[1]) / given)
