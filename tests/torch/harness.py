"""Exports a module, runs it with the built memplan and compares with PyTorch."""

import copy

import numpy as np
import torch
from program import memplan, relative_error
from torch.utils._pytree import tree_leaves

# As exported, and decomposed to Core ATen.
FORMS = ["raw", "core"]


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def export(module, inputs, form, **options):
    program = torch.export.export(module, copy.deepcopy(tuple(inputs)), **options)
    return program.run_decompositions() if form == "core" else program


def save_input(path, tensor):
    if tensor.dtype == torch.bfloat16:
        np.save(path, tensor.contiguous().view(torch.int16).numpy().view("V2"))
    else:
        np.save(path, tensor.numpy())


def as_array(output):
    tensor = torch.as_tensor(
        output, dtype=torch.float64 if type(output) is float else None
    )
    tensor = tensor.detach().contiguous()
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()


def eager(module, inputs):
    """The flattened outputs by position, leaving module and inputs unchanged."""
    with torch.no_grad():
        outputs = tree_leaves(copy.deepcopy(module)(*copy.deepcopy(inputs)))
    return {i: as_array(y) for i, y in enumerate(outputs) if y is not None}


def run(program, inputs, folder, *flags):
    model, plan, weights = (folder / n for n in ("m.pt2", "m.mplan", "m.safetensors"))
    torch.export.save(program, model)
    memplan("plan", model, "-o", plan, "--weights-out", weights, *flags)
    arguments = [plan, "--weights", weights, "--output-dir", folder]
    for i, tensor in enumerate(inputs):
        save_input(folder / f"input_{i}.npy", tensor)
        arguments += ["--input", folder / f"input_{i}.npy"]
    memplan("run", *arguments)
    return {int(p.stem.split("_")[1]): np.load(p) for p in folder.glob("output_*.npy")}


def check(module, inputs, form, folder, tolerance=1e-5, flags=(), program=None):
    """Returns the largest relative error of any output."""
    if not isinstance(module, torch.nn.Module):
        module = Function(module)
    expected = eager(module, inputs)
    actual = run(program or export(module, inputs, form), inputs, folder, *flags)
    assert actual.keys() == expected.keys()
    errors = []
    for i in expected:
        try:
            errors.append(relative_error(actual[i], expected[i]))
            assert errors[-1] <= tolerance, f"relative error {errors[-1]}"
        except AssertionError as failure:
            raise AssertionError(f"output {i}: {failure}") from None
    return max(errors, default=0)


class FirstOutput(torch.nn.Module):
    """Unwraps a transformers result, which torch.export.save cannot describe."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        y = self.model(x)
        return y if torch.is_tensor(y) else y[0]
