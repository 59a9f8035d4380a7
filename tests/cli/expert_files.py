"""A tiny Mixtral, whose routers can be made to choose the same experts always."""

import json

import llama_files


def config(**changes):
    sizes = {"intermediate_size": 7, "num_local_experts": 6, "num_experts_per_tok": 2}
    names = {"architectures": ["MixtralForCausalLM"], "model_type": "mixtral"}
    return llama_files.config() | names | sizes | changes


def write(folder, config, favoured=()):
    """Makes the folder, and returns its weights."""
    dense = config | {"model_type": "mistral"}
    count = config["num_local_experts"]
    drawn = [llama_files.random_weights(dense, seed) for seed in range(count)]
    weights = {name: x for name, x in drawn[0].items() if ".mlp." not in name}
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}."
        router = [each[layer + "self_attn.q_proj.weight"][-1][:] for each in drawn]
        for expert in favoured:
            router[expert][0] = 64.0
        weights[layer + "block_sparse_moe.gate.weight"] = router
        for expert, each in enumerate(drawn):
            for saved, name in ("w1", "gate"), ("w2", "down"), ("w3", "up"):
                key = f"{layer}block_sparse_moe.experts.{expert}.{saved}.weight"
                weights[key] = each[f"{layer}mlp.{name}_proj.weight"]
    # The first feature then stays positive, and decides the routing.
    for name, tensor in weights.items() if favoured else ():
        if name.endswith(("o_proj.weight", "w2.weight")):
            tensor[0] = [0.0] * len(tensor[0])
        for row in tensor if name.endswith("embed_tokens.weight") else ():
            row[0] = 1.0
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors").write_bytes(llama_files.safetensors(weights))
    return weights
