"""Compares `tensor_arena_bytes` and the refusals with TFLite Micro on x86-64.

MEMPLAN names the program, MEMPLAN_TFLITE_MODELS a folder of more models, and
MEMPLAN_TFLITE_RANDOM the number of random models of each kind. With
MEMPLAN_TFLITE_ALL=1, each operator has all its cases and variants, not a few.
"""

import os
import random
from pathlib import Path

import pytest
from arena_host import need, results
from networks import Network
from on_host import apply, detection, tflite_models
from operator_cases import CASES
from random_networks import random_network
from variants import parse, repeated, with_one_change, with_other_types

FOLDER = os.environ.get("MEMPLAN_TFLITE_MODELS")
RANDOM = int(os.environ.get("MEMPLAN_TFLITE_RANDOM", "20"))
ALL = os.environ.get("MEMPLAN_TFLITE_ALL") == "1"


def assert_least(data):
    size, refusals = need(data)
    assert not refusals
    wanted = results(data)
    assert wanted
    assert results(data, size) == wanted
    assert results(data, int(size * 0.99) - 256) != wanted


def kinds():
    """A case for each set of operators, and with ALL for each type."""
    found = {}
    for name in sorted(NAMES, key=lambda name: "-int8" not in name):
        codes = parse(CASES[name]()).operatorCodes
        operators = tuple(code.customCode or code.builtinCode for code in codes)
        found.setdefault((operators, ALL and name.split("-")[1]), name)
    return list(found.values())


# A longer circular buffer starts with what set-up left in the head.
NAMES = [name for name in CASES if name != "circular_buffer-int8-5"]
KINDS = kinds()


@pytest.mark.parametrize("name", NAMES if ALL else [])
def test_operator(name):
    assert_least(CASES[name]())


@pytest.mark.parametrize("name", KINDS)
def test_repeated_operator(name):
    assert_least(repeated(CASES[name](), 60))


# What Prepare borrows outweighs the head.
WIDE = {
    "conv": lambda n: n.conv(n.input(1, 1, 1, 2), 900, (1, 1)),
    "depthwise": lambda n: n.conv(n.input(1, 1, 1, 900), 900, (1, 1), depthwise=True),
    "transposed": lambda n: n.transposed(n.input(1, 1, 1, 2), 900, (1, 1), (1, 1)),
    "dense": lambda n: n.dense(n.input(1, 2), 900, per_channel=True),
    "add_n": lambda n: n.add("ADD_N", [x := n.input(2)] * 90, n.like(x)),
    "pack": lambda n: n.add(
        "PACK", [x := n.input(2)] * 90, n.like(x, [90, 2]), valuesCount=90
    ),
}


@pytest.mark.parametrize("name", WIDE)
def test_set_up(name):
    n = Network("int8")
    assert_least(n.file(WIDE[name](n)))


def test_decode():
    """Indices of one bit into a table of two values."""
    n = Network("int8")
    table = n.constant([0, 1, 0, 0, 1, 1, 2, *[0] * 9, 5, 9], "uint8")
    operands = [n.constant([0x5A], "uint8"), table]
    y = n.add("TFLM_DECODE", operands, n.tensor([8], "int8"))
    assert_least(repeated(n.file(y), 60))


@pytest.mark.parametrize("build", [*tflite_models.BUILT, detection])
def test_built_model(build):
    assert_least(build().file())


@pytest.mark.parametrize("seed", range(RANDOM))
def test_random_network(seed):
    assert_least(random_network(seed))


@pytest.mark.parametrize("seed", range(RANDOM))
def test_random_control_flow(seed):
    data = tflite_models.random_model(seed, seed % 2 == 1).file()
    assert_least(apply(data)[0] if seed % 3 == 0 else data)


@pytest.mark.parametrize(
    "path",
    sorted(Path(FOLDER).glob("*.tflite")) if FOLDER else [],
    ids=lambda path: path.stem,
)
def test_model(path):
    data = path.read_bytes()
    if need(data)[1]:
        assert not results(data)
    else:
        assert_least(data)


@pytest.mark.filterwarnings("ignore:overflow encountered in cast")
@pytest.mark.parametrize("name", KINDS)
def test_refusals(name):
    """The host does not check that all operands' types agree, and misreads them."""
    data = CASES[name]()
    variants = [*with_other_types(data), *with_one_change(data)]
    random.Random(name).shuffle(variants)
    has_bias = name.startswith(("conv", "depthwise", "transposed", "dense", "lstm"))
    for label, variant, given in variants if ALL else variants[:2]:
        refusals, runs = need(variant)[1], results(variant, given=given)
        assert runs or refusals, label
        keeps_types = label.startswith(("computed", "scale", "zero", "stateless"))
        if keeps_types or (label.startswith("all") and not has_bias):
            assert not (runs and refusals), label
