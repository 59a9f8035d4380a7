"""Branches, loops and dynamic sizes, against eager PyTorch."""

import contextlib
import json

import control_flow
import pytest
import torch
from control_flow import BRANCHES, LOOPS, SIGNS, Branching
from harness import FORMS, Function, check, export, memplan

AUTO = torch.export.Dim.AUTO
CASES = [(function, form) for function in BRANCHES + LOOPS for form in FORMS]


def assert_profile_is_clean(folder, count):
    inputs = [folder / f"input_{i}.npy" for i in range(count)]
    plan, weights = folder / "m.mplan", folder / "m.safetensors"
    report = memplan(
        "profile", plan, "--weights", weights, "--json", "--input", *inputs
    )
    assert json.loads(report)["outputs_match"]


@pytest.mark.parametrize("function, form", [*CASES, (control_flow.writes_state, "raw")])
def test_every_way_through(function, form, tmp_path):
    torch.manual_seed(0)
    module, x = Branching(function), torch.randn(4, 4)
    program = export(module, [x, SIGNS[0]], form)
    for p in SIGNS:
        check(module, [x, p], form, tmp_path, program=program)
        assert_profile_is_clean(tmp_path, 2)


def windows(x):
    y = torch.nn.functional.avg_pool1d(x.t()[None], 2, ceil_mode=True)
    return y.flatten()[1::3], x[x.shape[0] // 2 :].sum(0) / x.shape[0] ** 0.5


def pairs(x):
    n = x.shape[0]
    return (x @ x.t()).tril().view(n * n)[n - 1 :], torch.arange(n % 4 + 1) * n


def rows(x):
    return control_flow.map_rows(lambda row: row.softmax(0), x)


# Examples with gaps have symbols of their own for strides and offsets.
EXAMPLES = {
    "dense": lambda: torch.randn(6, 3),
    "gaps": lambda: torch.randn(9, 7)[3:, :3],
    "turned": lambda: torch.randn(5, 11)[1:4, 2:8].t(),
}


# PyTorch fails to decompose most dynamic programs whose example is a view.
@pytest.mark.parametrize(
    "example, form", [("dense", "core"), *((name, "raw") for name in EXAMPLES)]
)
@pytest.mark.parametrize(
    "function",
    [control_flow.by_size, control_flow.uneven_by_size, windows, pairs, rows],
)
def test_other_sizes_than_the_example_s(function, example, form, tmp_path):
    torch.manual_seed(0)
    shapes = {"inputs": ({0: AUTO},)}
    inputs = (EXAMPLES[example](),)
    program = torch.export.export(Function(function), inputs, dynamic_shapes=shapes)
    program = program.run_decompositions() if form == "core" else program
    # A guard on the tensor that the example was a view of cannot be evaluated.
    refused = any("._base" in guard for guard in program._guards_code)
    refusal = pytest.raises(AssertionError, match="cannot evaluate the export's guard")
    for n in (3, 7, 22):
        flags = ("--dim", f"inputs_0.0={n}")
        with refusal if refused else contextlib.nullcontext():
            check(function, [torch.randn(n, 3)], form, tmp_path, 1e-5, flags, program)
