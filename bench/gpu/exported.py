"""Models that torch.export has written, beside the same modules in eager mode."""

from collections.abc import Iterator
from typing import Any

import numpy as np  # type: ignore[import-not-found]
import torch  # type: ignore[import-not-found]
from decoder import llama
from harness import TIMED_RUNS, Bench, Cost, Outcome, describe, judge
from torchvision.models import resnet  # type: ignore[import-not-found]

# Enough for the memory's samples to see the process.
REPEATS = 3 * TIMED_RUNS


class LastLogits(torch.nn.Module):  # type: ignore[misc]
    """Unwraps a transformers result, which torch.export.save cannot describe."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Any) -> Any:
        return self.model(tokens, use_cache=False, logits_to_keep=1).logits


def allow_tf32(allowed: bool) -> None:
    torch.backends.cuda.matmul.allow_tf32 = allowed
    torch.backends.cudnn.allow_tf32 = allowed


def export(bench: Bench, model: Any, x: Any) -> None:
    model, x = model.eval().requires_grad_(False).cpu(), x.cpu()
    torch.export.save(torch.export.export(model, (x,)), bench.folder / "model.pt2")
    np.save(bench.folder / "input.npy", x.numpy())
    bench.release()
    bench.plan("model.pt2")


def measure(bench: Bench, name: str, model: Any, x: Any, tf32: bool) -> Outcome:
    """Leaves the model in f32."""
    model, x = model.to(bench.device), x.to(bench.device)
    allow_tf32(tf32)
    eager = bench.eager(lambda: model(x))
    theirs = model(x)
    allow_tf32(False)
    flags = ["--input", "input.npy", "--output-dir", "out", "--repeat", REPEATS]
    report, mib = bench.run("run", *flags, *["--tf32"] * tf32)
    ours = np.load(bench.folder / "out" / "output_0.npy")
    tolerance = 2e-2 if tf32 or theirs.dtype != torch.float32 else 1e-4
    passed, accuracy = judge(ours, theirs, model.float()(x), tolerance)
    lines = describe(Cost(report["run_seconds"], mib), eager, 1.0)
    return Outcome(name, passed, [*lines, accuracy])


def compare(bench: Bench) -> Iterator[Outcome]:
    torch.manual_seed(0)
    model = resnet.ResNet(resnet.Bottleneck, [1] * 4 if bench.toy else [3, 4, 6, 3])
    x = torch.randn((1, 3, 32, 32) if bench.toy else (32, 3, 224, 224))
    export(bench, model, x)
    yield measure(bench, "resnet-f32", model, x, tf32=False)
    if bench.device == "cuda":
        yield measure(bench, "resnet-tf32", model, x, tf32=True)
        bench.target = "cpu"
        bench.plan("model.pt2")
        yield measure(bench, "resnet-cpu", model, x, tf32=False)
        bench.target = bench.device
    model, x = llama(bench)
    model = LastLogits(model)
    export(bench, model, x)
    yield measure(bench, "llama-pt2", model, x, tf32=False)
