"""memplan.executorch.algorithm, on ExecuTorch's own runtime. Needs the package."""

import pytest
import torch
from exports import CASES, exported
from test_host import FAULTY, arena_sizes, cache, memplan, run  # noqa: F401

algorithm = pytest.importorskip("memplan.executorch").algorithm


@pytest.mark.parametrize("name", [name for name in CASES if name != FAULTY])
def test_outputs_are_those_of_the_default_plan(name, cache, tmp_path):  # noqa: F811
    torch.manual_seed(1)
    calls = CASES[name].calls()
    theirs = exported(name, cache).read_bytes()
    path = exported(name, tmp_path, algorithm)
    memplan("verify", path)
    ours = path.read_bytes()
    assert run(ours, calls) == run(theirs, calls)
    print(f"\n| {name} | {sum(arena_sizes(theirs)):,} | {sum(arena_sizes(ours)):,} |")


def test_a_later_cond_keeps_an_earlier_ones_result(tmp_path):
    path = exported(FAULTY, tmp_path, algorithm)
    memplan("verify", path)
    call = CASES[FAULTY].calls()[0]
    ((result,),) = run(path.read_bytes(), [call])
    x = call[1][0]
    got = torch.frombuffer(bytearray(result), dtype=x.dtype).view_as(x)
    torch.testing.assert_close(got, x.sin() + x.exp())
