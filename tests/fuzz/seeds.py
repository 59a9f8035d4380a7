"""usage: seeds.py FOLDER

Writes each fuzzer's first inputs: the fixtures, each of their operators alone,
plans of them, and the files that the command's tests give to the program.
"""

import hashlib
import io
import json
import math
import subprocess
import sys
import tempfile
import unittest
import zipfile
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "cli"))
import harness
import llama_files
import onnx_writer as onnx

MOST_BYTES = 1 << 16
TARGETS = {
    ".onnx": "onnx",
    ".tflite": "tflite",
    ".pte": "pte",
    ".csv": "list",
    ".mplan": "plan",
    ".npy": "text",
}
TESTS = (
    "onnx_compute onnx_files onnx_graphs tflite tflite_run pte pools exported_ranks "
    "control_flow pte_heap tensor_arena_apply"
)
LAYOUTS = (
    {"seq": 4},
    {"seq": 4, "tp": 2, "sequence-parallel": "true", "logits": "last"},
    {"seq": 4, "cp": 2, "dtype": "bf16", "weight-dtype": "f16"},
    {"seq": 4, "mode": "decode", "prefill-chunk": 2, "lanes": 2, "kv-dtype": "f16"},
    {"seq": 4, "mode": "train", "fsdp": 2, "checkpoint": "full", "prefetch": 1},
    {"seq": 4, "mode": "train", "pp": 1, "microbatches": 2, "batch": 1, "dp": 2},
)

# Each keeps its input's shape.
PADDED = {"pads": [1, 1, 1, 1]}
LAYERS = (
    ("MatMul", [13, 70], [70, 70], {}),
    ("Conv", [1, 16, 16, 16], [16, 16, 3, 3], PADDED),
    ("Conv", [1, 20, 5, 9], [20, 1, 3, 3], PADDED | {"group": 20}),
    ("Conv", [2, 70, 3, 3], [70, 70, 1, 1], {}),
    ("ConvTranspose", [1, 18, 4, 4], [18, 18, 3, 3], PADDED),
)


def save(target, data):
    data = data if isinstance(data, bytes) else json.dumps(data).encode()
    if len(data) <= MOST_BYTES:
        folder = Path(sys.argv[1]) / target
        folder.mkdir(parents=True, exist_ok=True)
        (folder / hashlib.sha1(data).hexdigest()).write_bytes(data)


def save_plan(model, *flags):
    with tempfile.TemporaryDirectory() as scratch:
        plan = Path(scratch) / "p.mplan"
        command = [harness.MEMPLAN, "plan", model, "-o", plan, *flags]
        if subprocess.run(command, capture_output=True, check=False).returncode == 0:
            save("plan", plan.read_bytes())


def entries_of(path):
    """As the pt2 target takes them."""
    with zipfile.ZipFile(path) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    return {
        name: json.loads(data)
        if name.endswith(".json")
        else len(data)
        if "/data/" in name
        else data.decode()
        for name, data in files.items()
    }


def named(argument, tensors):
    """The tensors that an argument mentions."""
    if isinstance(argument, dict):
        argument = list(argument.values())
    if isinstance(argument, list):
        return {name: None for each in argument for name in named(each, tensors)}
    return {argument: None} if argument in tensors else {}


def alone(model, node):
    """The model of one node, whose operands are the inputs."""
    module = model["graph_module"]
    tensors = module["graph"]["tensor_values"]
    inputs, outputs = (
        [{"as_tensor": {"name": name}} for name in named(arguments, tensors)]
        for arguments in ([each["arg"] for each in node["inputs"]], node["outputs"])
    )
    graph = module["graph"] | {
        "inputs": inputs,
        "outputs": outputs,
        "nodes": [node | {"metadata": {}}],
        "tensor_values": {
            name: tensors[name] for name in named(inputs + outputs, tensors)
        },
    }
    signature = {
        "input_specs": [{"user_input": {"arg": each}} for each in inputs],
        "output_specs": [{"user_output": {"arg": each}} for each in outputs],
    }
    return model | {"graph_module": {"graph": graph, "signature": signature}}


def save_operators(entries, seen, scratch):
    name = next(name for name in entries if name.endswith("models/model.json"))
    markers = {key: text for key, text in entries.items() if "/archive_" in key}
    for node in entries[name]["graph_module"]["graph"]["nodes"]:
        form = (node["target"], *(each["name"] for each in node["inputs"]))
        if form in seen:
            continue
        seen.add(form)
        model = alone(entries[name], node)
        save("pt2", markers | {name: model})
        with zipfile.ZipFile(scratch / "one.pt2", "w") as archive:
            for key, text in (markers | {name: json.dumps(model)}).items():
                archive.writestr(key, text)
        save_plan(scratch / "one.pt2")


def save_fixtures(scratch):
    seen = set()
    for path in sorted(harness.FIXTURES.glob("*/model.pt2")):
        save("pt2", entries := entries_of(path))
        save_operators(entries, seen, scratch)
        save_plan(path)
        save_plan(path, "--arena-budget", "min", "--input-policy", "external")
    save("pt2", (harness.FIXTURES / "swap" / "model.pt2").read_bytes())
    for path in harness.FIXTURES.glob("promotion/*.npy"):
        save("text", path.read_bytes())
    for path in (harness.FIXTURES.parent / "released").iterdir():
        target = "text" if path.suffix == ".json" else TARGETS.get(path.suffix)
        if target:
            save(target, path.read_bytes())
    save("text", b"[[1, 2, 3], [4]]\n5 6,7\n")


def save_configs(scratch):
    for family in llama_files.ARCHITECTURES:
        config = llama_files.config(family, num_hidden_layers=1)
        llama_files.write(scratch / family, config)
        data = (scratch / family / "model.safetensors").read_bytes()
        header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
        parts = {"config": config, "header": header}
        index = {"weight_map": dict.fromkeys(header, "part")}
        save("config", parts | {"index": index, "settings": LAYOUTS[0]})
        for layout in LAYOUTS:
            save("config", parts | {"settings": layout})
            flags = (
                f"--{key}" if value == "true" else f"--{key}={value}"
                for key, value in layout.items()
            )
            save_plan(scratch / family, *flags)


def save_experts(scratch):
    """Routed products with biases, and their gradients."""
    config = llama_files.config(num_hidden_layers=1, num_local_experts=4)
    del config["architectures"]
    config |= {"model_type": "gpt_oss", "num_experts_per_tok": 2}
    path = scratch / "config.json"
    path.write_text(json.dumps(config))
    for mode in ("decode", "train"):
        for dtype in ("f32", "bf16"):
            save_plan(path, "--seq=4", f"--mode={mode}", f"--dtype={dtype}")


def save_layers(scratch):
    """Products with an addend and an activation, wide enough for each kernel."""
    for op, shape, weight, attributes in LAYERS:
        count = math.prod(weight)
        nodes = [
            onnx.node(op, "x w", "inner", **attributes),
            onnx.node("HardSwish", "inner", "bent"),
            onnx.node(op, "bent v", "outer", **attributes),
            onnx.node("Add", "outer bent", "sum"),
            onnx.node("Relu", "sum", "y"),
        ]
        weights = [onnx.tensor(name, onnx.F32, weight, range(count)) for name in "wv"]
        graph = onnx.graph([onnx.info("x", shape)], nodes, "y", weights)
        (scratch / "layer.onnx").write_bytes(onnx.model(graph))
        save_plan(scratch / "layer.onnx")


def save_from_tests():
    call = harness.CommandTest.call

    def watched(test, *arguments, **expected):
        for path in (test.tmp / str(argument) for argument in arguments):
            if len(path.name) > 100 or not path.is_file():
                continue
            if path.suffix in TARGETS:
                save(TARGETS[path.suffix], path.read_bytes())
            elif zipfile.is_zipfile(path):
                save("pt2", entries_of(path))
        return call(test, *arguments, **expected)

    harness.CommandTest.call = watched
    names = [f"test_{name}" for name in TESTS.split()]
    tests = unittest.defaultTestLoader.loadTestsFromNames(names)
    unittest.TextTestRunner(io.StringIO()).run(tests)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        save_fixtures(Path(folder))
        save_configs(Path(folder))
        save_experts(Path(folder))
        save_layers(Path(folder))
    save_from_tests()
