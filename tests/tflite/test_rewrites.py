"""Runs what `apply --arena-budget` writes on TFLite Micro and on LiteRT.

MEMPLAN names the program, MEMPLAN_TFLITE_MODELS a folder of more models, and
MEMPLAN_TFLITE_RANDOM the number of random networks.
"""

import faulthandler
import io
import json
import multiprocessing
import subprocess
import zipfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from arena_host import need, results
from harness import MEMPLAN
from networks import schema
from test_bits import FOLDER, RANDOM, Builtin, Reference, with_logits
from tflite_micro import runtime
from wide_networks import wide_network

OURS = (b"OfflineMemoryAllocation", b"memplan_smallest")
WEIGHTED = (Builtin.CONV_2D, Builtin.DEPTHWISE_CONV_2D, Builtin.FULLY_CONNECTED)
TARGETS = ("x86-64", "cortex-m4", "cortex-m55", None)


def on_micro(data, arena_bytes, calls):
    host = runtime.Interpreter.from_bytes(data, arena_size=arena_bytes)
    count = schema.Model.GetRootAs(data).Subgraphs(0).OutputsLength()
    for inputs in calls:
        for i, x in enumerate(inputs):
            host.set_input(x, i)
        host.invoke()
        yield [np.array(host.get_output(i)) for i in range(count)]


def bits(calls):
    return [[(y.shape, y.tobytes()) for y in outputs] for outputs in calls]


def run_litert(data, kernels, calls):
    faulthandler.disable()
    host = Interpreter(model_content=data, experimental_op_resolver_type=kernels)
    host.allocate_tensors()
    found = []
    for inputs in calls:
        for port, x in zip(host.get_input_details(), inputs, strict=True):
            host.set_tensor(port["index"], x)
        host.invoke()
        found.append([host.get_tensor(y["index"]) for y in host.get_output_details()])
    return found


def on_litert(data, kernels, calls):
    """In a child, since it aborts on some models."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
        return child.submit(run_litert, data, kernels, calls).result()


def builtin(model, operator):
    code = model.operatorCodes[operator.opcodeIndex]
    return max(code.builtinCode, code.deprecatedBuiltinCode)


def filter_bytes(model):
    buffers = {
        graph.tensors[operator.inputs[1]].buffer
        for graph in model.subgraphs
        for operator in graph.operators
        if builtin(model, operator) in WEIGHTED
    }
    return sum(np.size(model.buffers[i].data) for i in buffers)


def outside(data):
    """All that a model's user sees of it."""
    model = schema.ModelT.InitFromPackedBuf(data, 0)

    def port(subgraph, index):
        x = model.subgraphs[subgraph].tensors[index]
        scheme = x.quantization or schema.QuantizationParametersT()
        lists = x.shape, x.shapeSignature, scheme.scale, scheme.zeroPoint
        return x.name, x.type, [np.asarray(n).tolist() for n in lists]

    main = model.subgraphs[0]
    found = {
        "description": model.description,
        "inputs": [port(0, i) for i in main.inputs],
        "outputs": [port(0, i) for i in main.outputs],
        "signatures": [
            (s.signatureKey, p.name, port(s.subgraphIndex, p.tensorIndex))
            for s in model.signatureDefs or []
            for p in [*(s.inputs or []), *(s.outputs or [])]
        ],
        "metadata": [
            (entry.name, np.asarray(model.buffers[entry.buffer].data).tolist())
            for entry in model.metadata or []
            if entry.name not in OURS
        ],
    }
    if zipfile.is_zipfile(io.BytesIO(data)):
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            found["files"] = {name: archive.read(name) for name in archive.namelist()}
    return found


class Original(Reference):
    def __init__(self, data, folder):
        super().__init__(data)
        self.path, self.written = folder / "given.tflite", folder / "written.tflite"
        self.path.write_bytes(data)
        # Only the kernels with which LiteRT runs the model as it is.
        self.on_litert = {}
        for kernels in (OpResolverType.BUILTIN_REF, OpResolverType.AUTO):
            try:
                self.on_litert[kernels] = bits(on_litert(data, kernels, self.calls))
            except (RuntimeError, ValueError):
                continue

    def apply(self, budget, target):
        command = [MEMPLAN, "apply", self.path, "-o", self.written, "--json"]
        command += ["--arena-budget", str(budget), *["--target", target] * bool(target)]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stdout + done.stderr
        return json.loads(done.stdout)

    def check_written(self):
        data = self.written.read_bytes()
        model = schema.ModelT.InitFromPackedBuf(data, 0)
        assert outside(data) == outside(self.data)
        assert filter_bytes(model) <= filter_bytes(self.model)
        arena_bytes, refusals = need(data)
        assert not refusals
        assert bits(on_micro(data, arena_bytes, self.calls)) == bits(self.results)
        assert results(data, int(0.99 * arena_bytes) - 256) is None
        for kernels, expected in self.on_litert.items():
            outputs = bits(on_litert(data, kernels, self.calls))
            # Faster kernels may choose their order of summing by the shapes.
            if kernels == OpResolverType.BUILTIN_REF:
                # LiteRT can err on the original, by adding in place to a RESHAPE
                # of a tensor that is still needed.
                assert outputs in (expected, bits(self.results))

    def check(self, target, shares):
        """For `min`, and for sizes at those shares of the way back from there."""
        report = self.apply("min", target)
        rows, least = report["targets"], report["tensor_arena_bytes"]
        before = max(row["before_bytes"] for row in rows)
        assert all(row["after_bytes"] <= row["before_bytes"] for row in rows)
        assert report["extra_flops_ratio"] <= 0.1
        self.check_written()
        for share in shares if least < before else []:
            budget = least + int(share * (before - least))
            assert self.apply(budget, target)["tensor_arena_bytes"] <= budget
            self.check_written()


@pytest.mark.parametrize("seed", range(RANDOM))
def test_random_network(seed, tmp_path):
    share = np.random.default_rng(seed).uniform() ** 2
    target = TARGETS[seed % len(TARGETS)]
    Original(wide_network(seed), tmp_path).check(target, [share * (seed % 3 > 0)])


@pytest.mark.parametrize(
    "path",
    sorted(Path(FOLDER).glob("*.tflite")) if FOLDER else [],
    ids=lambda path: path.stem,
)
def test_model(path, tmp_path):
    if results(path.read_bytes()) is None:
        pytest.skip("TFLite Micro does not run the model as it is")
    original = Original(path.read_bytes(), tmp_path)
    original.check("x86-64", [0, 0.5])
    if data := with_logits(original):
        Original(data, tmp_path).check(None, [])
