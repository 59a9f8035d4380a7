"""Writes a model with random weights as model.pt2 and model.onnx, and its input."""

import sys
from pathlib import Path
from typing import Any

import numpy as np  # type: ignore[import-not-found]
import torch  # type: ignore[import-not-found]
import torchvision  # type: ignore[import-not-found]
import transformers as hf  # type: ignore[import-not-found]


class FirstOutput(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: Any) -> Any:
        return self.model(ids)[0]


def resnet50() -> tuple[Any, Any]:
    model = torchvision.models.resnet50()
    image = torch.randn(1, 3, 224, 224)
    # Gives the batch norms statistics, as training would have.
    with torch.no_grad():
        model(image)
    return model, image


def bert() -> tuple[Any, Any]:
    config = hf.BertConfig()
    model = hf.BertModel(config, add_pooling_layer=False)
    return FirstOutput(model), torch.randint(config.vocab_size, (1, 128))


def gpt2() -> tuple[Any, Any]:
    config = hf.GPT2Config(use_cache=False)
    model = hf.GPT2LMHeadModel(config)
    return FirstOutput(model), torch.randint(config.vocab_size, (1, 512))


def main(name: str, folder: Path) -> None:
    torch.manual_seed(0)
    model, x = {"resnet50": resnet50, "bert": bert, "gpt2": gpt2}[name]()
    program = torch.export.export(model.eval(), (x,))
    torch.export.save(program, folder / "model.pt2")
    torch.onnx.export(program, f=folder / "model.onnx", external_data=False)
    np.save(folder / "input.npy", x.numpy())


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
