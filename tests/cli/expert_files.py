"""A tiny Mixtral, whose routers can be made to choose the same experts always."""

import json

import llama_files
from test_experts import config_of, weights_of


def write(folder, favoured=()):
    """Makes the folder, and returns its weights."""
    config = config_of("mixtral")
    weights = weights_of(config)
    # The first feature then stays positive, and decides the routing.
    for name, tensor in weights.items() if favoured else ():
        if name.endswith("embed_tokens.weight"):
            for row in tensor:
                row[0] = 1.0
        elif name.endswith(("o_proj.weight", "down_proj.weight")):
            tensor[0] = [0.0] * len(tensor[0])
        elif name.endswith("mlp.gate.weight"):
            for expert in favoured:
                tensor[expert][0] = 64.0
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors").write_bytes(llama_files.safetensors(weights))
    return weights
