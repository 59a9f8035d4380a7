"""Checkpoints whose values follow from their tensors' names and shapes."""

import array
import json
import math
import random

import llama_files


def values(name, shape):
    """At scales that let every tensor matter to the result."""
    rng = random.Random(name)
    if name.endswith(("A_log", "dt_bias")):
        middle, reach = -1, 1
    elif len(shape) > 1:
        middle, reach = 0, 2.5 / math.sqrt(max(shape[-1], 1))
    else:
        middle, reach = (0.1 if name.endswith("bias") else 0.9), 0.4
    count = math.prod(shape)
    return array.array("f", (middle + reach * rng.uniform(-1, 1) for _ in range(count)))


def write(folder, config, shapes):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {name: values(name, shape) for name, shape in shapes.items()}
    data = llama_files.safetensors(tensors, shapes=shapes)
    (folder / "model.safetensors").write_bytes(data)
