"""Tiny models from both of PyTorch's exporters, against ONNX Runtime."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from harness import CACHE, check, session

FAMILIES = (
    "llama qwen3 gpt2 bert whisper vit timm_vit resnet mobilenet_v2 mobilenet_v3 "
    "densenet"
)
NAMES = [
    f"{family}-{exporter}-dynamic"
    for family in FAMILIES.split()
    for exporter in ("script", "dynamo")
] + [
    f"{family}-{exporter}-static"
    for family in ("llama", "bert", "resnet")
    for exporter in ("script14", "dynamo23")
]
# None is a size that the models were exported with.
SIZES = [
    {"batch": 1, "seq": 5, "height": 32, "width": 48},
    {"batch": 3, "seq": 14, "height": 70, "width": 65},
]


@pytest.fixture(scope="module", autouse=True)
def exports():
    missing = [name for name in NAMES if not (CACHE / f"{name}.onnx").exists()]
    if missing:
        script = Path(__file__).with_name("export.py")
        subprocess.run([sys.executable, script, CACHE, *missing], check=True)


def random_inputs(model, sizes):
    random = np.random.default_rng(0)
    inputs = {}
    for port in session(model).get_inputs():
        shape = [sizes.get(extent, extent) for extent in port.shape]
        if port.type == "tensor(float)":
            inputs[port.name] = random.standard_normal(shape, np.float32)
        elif inputs:  # The mask, after the tokens.
            inputs[port.name] = np.ones(shape, np.int64)
            inputs[port.name][1:, -2:] = 0
        else:
            inputs[port.name] = random.integers(97, size=shape)
    return inputs


@pytest.mark.parametrize("size", range(len(SIZES)))
@pytest.mark.parametrize("name", NAMES)
def test_model(name, size, tmp_path):
    model = CACHE / f"{name}.onnx"
    # The second size also tries the plan without its optimisations.
    flags = ["--as-given"] if size and name.endswith("static") else []
    _, error = check(model, random_inputs(model, SIZES[size]), tmp_path, *flags)
    print(f"{name}: relative error {error:.1e}")


@pytest.mark.parametrize("family", ["bert", "llama", "whisper", "mobilenet_v3"])
def test_optimised_by_onnx_runtime(family, tmp_path):
    """Its fusions are in the com.microsoft domain."""
    source, model = CACHE / f"{family}-script-dynamic.onnx", tmp_path / "fused.onnx"
    options = onnxruntime.SessionOptions()
    levels = onnxruntime.GraphOptimizationLevel
    options.graph_optimization_level = levels.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(model)
    onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])
    assert any(node.domain for node in onnx.load(model).graph.node)
    check(model, random_inputs(source, SIZES[1]), tmp_path)
