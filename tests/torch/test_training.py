"""Whole training steps give PyTorch's loss and gradients under any budget."""

import json

import numpy as np
import pytest
import torch
from harness import memplan, run
from training import CAPTURES, STEPS, loss_and_gradients


@pytest.mark.parametrize("capture", CAPTURES)
@pytest.mark.parametrize("name", STEPS)
def test_step(name, capture, tmp_path):
    torch.manual_seed(0)
    module, inputs = STEPS[name]()
    expected = loss_and_gradients(module, inputs)
    program = CAPTURES[capture](module, inputs)

    def check(*flags):
        actual = run(program, inputs, tmp_path, *flags)
        assert actual.keys() == expected.keys()
        for i, wanted in expected.items():
            # A gradient that is zero in theory, as a key bias's, is all noise.
            allowed = 1e-4 * np.abs(wanted).max() + 1e-7
            message = f"output {i} with {flags}"
            np.testing.assert_allclose(actual[i], wanted, 0, allowed, err_msg=message)
        return json.loads(memplan("plan", tmp_path / "m.pt2", "--json", *flags))

    given = check("--as-given")["arena_bytes"]
    default = check()["arena_bytes"]
    smallest = check("--arena-budget", "min")
    assert smallest["arena_bytes"] < default <= given
    assert "recomputation" in [rewrite["kind"] for rewrite in smallest["rewrites"]]
    budget = (smallest["arena_bytes"] + default) // 2
    assert check("--arena-budget", budget)["arena_bytes"] <= budget
