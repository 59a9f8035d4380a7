"""Compares memplan's runs of .tflite models with those of TFLite Micro.

MEMPLAN names the program, MEMPLAN_TFLITE_MODELS a folder of more models, and
MEMPLAN_TFLITE_RANDOM the number of random networks.
"""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from tflite_micro import runtime

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "cli"))

from harness import MEMPLAN
from networks import file_of, random_array, schema
from operator_cases import CASES
from plan_runner import run_plan
from random_networks import random_network

Builtin = schema.BuiltinOperator
FOLDER = os.environ.get("MEMPLAN_TFLITE_MODELS")
RANDOM = int(os.environ.get("MEMPLAN_TFLITE_RANDOM", "40"))
ARENA_BYTES = 64 << 20
BACKENDS = {"cpu": "cpu", "cortex-m4": "reference"}
LEAST = ["--arena-budget", "min"]
# Float sums may be taken in any order. This is relative to the largest result.
TOLERANCE = 1e-4


class Reference:
    """A model, random inputs for several calls, and what the host makes of them."""

    def __init__(self, data):
        self.data = data
        self.model = schema.ModelT.InitFromPackedBuf(data, 0)
        main = self.model.subgraphs[0]
        host = runtime.Interpreter.from_bytes(data, arena_size=ARENA_BYTES)
        ports = [host.get_input_details(i) for i in range(len(main.inputs))]
        rng = np.random.default_rng(0)
        self.calls, self.results = [], []
        for call in range(40 if self.may_have_state() else 2):
            inputs = [random_array(rng, p["shape"], p["dtype"]) for p in ports]
            for i, x in enumerate(inputs):
                # Every other call is quieter, so that less saturates.
                if call % 2 and x.dtype.kind == "i":
                    x >>= call % (8 * min(x.itemsize, 2) - 2)
                host.set_input(x, i)
            host.invoke()
            self.calls.append(inputs)
            outputs = map(host.get_output, range(len(main.outputs)))
            self.results.append([np.array(y) for y in outputs])

    def operators(self):
        for graph in self.model.subgraphs:
            for operator in graph.operators:
                code = self.model.operatorCodes[operator.opcodeIndex]
                yield graph, operator, max(code.builtinCode, code.deprecatedBuiltinCode)

    def may_have_state(self):
        return any(
            code in (Builtin.CUSTOM, Builtin.VAR_HANDLE)
            or any(graph.tensors[i].isVariable for i in operator.inputs if i >= 0)
            for graph, operator, code in self.operators()
        )

    def computes_in_floats(self):
        return any(
            code != Builtin.DEQUANTIZE
            and any(
                graph.tensors[i].type == schema.TensorType.FLOAT32
                for i in operator.outputs
            )
            for graph, operator, code in self.operators()
        )

    def compare(self, folder, target, flags):
        model, plan, weights = (folder / name for name in ("m.tflite", "p", "w"))
        model.write_bytes(self.data)
        command = [MEMPLAN, "plan", model, "--runtime", "memplan", "--target", target]
        command += ["-o", plan, "--weights-out", weights, *flags]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stdout + done.stderr
        results = run_plan(plan, weights, BACKENDS[target], self.calls, self.results)
        inexact = self.computes_in_floats()
        for call, outputs in enumerate(zip(results, self.results, strict=True)):
            for i, (ours, theirs) in enumerate(zip(*outputs, strict=True)):
                where = f"output {i} of call {call}, for {target} {' '.join(flags)}"
                if inexact and theirs.dtype.kind == "f":
                    bound = TOLERANCE * max(np.abs(r[i]).max() for r in self.results)
                    np.testing.assert_allclose(ours, theirs, 0, bound, err_msg=where)
                else:
                    np.testing.assert_array_equal(ours, theirs, where)

    def compare_all(self, folder):
        for target in BACKENDS:
            for flags in ([], LEAST):
                self.compare(folder, target, flags)


def with_logits(reference):
    """The file with the input of a final softmax or logistic as one more output.

    Those hide small errors when they saturate, as they do on random inputs.
    """
    main = reference.model.subgraphs[0]
    logits = [
        operator.inputs[0]
        for graph, operator, code in reference.operators()
        if graph is main
        and code in (Builtin.SOFTMAX, Builtin.LOGISTIC)
        and operator in main.operators[-3:]
    ]
    if not logits:
        return None
    model = schema.ModelT.InitFromPackedBuf(reference.data, 0)
    model.subgraphs[0].outputs = [*main.outputs, *logits]
    return file_of(model)


@pytest.mark.parametrize("name", CASES)
def test_operator(name, tmp_path):
    reference = Reference(CASES[name]())
    reference.compare(tmp_path, "cpu", [])
    reference.compare(tmp_path, "cortex-m4", LEAST)


@pytest.mark.parametrize("seed", range(RANDOM))
def test_random_network(seed, tmp_path):
    Reference(random_network(seed)).compare_all(tmp_path)


@pytest.mark.parametrize(
    "path",
    sorted(Path(FOLDER).glob("*.tflite")) if FOLDER else [],
    ids=lambda path: path.stem,
)
def test_model(path, tmp_path):
    reference = Reference(path.read_bytes())
    reference.compare_all(tmp_path)
    if data := with_logits(reference):
        Reference(data).compare_all(tmp_path)
