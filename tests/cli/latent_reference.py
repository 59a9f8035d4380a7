"""Latent and sparse attention in plain Python, for DeepSeek's dense layers."""

import math

import llama_reference
from llama_reference import dot


def shapes(config):
    """Of the tensors of one layer's attention."""
    heads, hidden = config["num_attention_heads"], config["hidden_size"]
    plain, turned = config["qk_nope_head_dim"], config["qk_rope_head_dim"]
    rank, query_rank = config["kv_lora_rank"], config["q_lora_rank"]
    found = {
        "kv_a_proj_with_mqa.weight": (rank + turned, hidden),
        "kv_a_layernorm.weight": (rank,),
        "kv_b_proj.weight": (heads * (plain + config["v_head_dim"]), rank),
        "o_proj.weight": (hidden, heads * config["v_head_dim"]),
    }
    if not query_rank:
        return found | {"q_proj.weight": (heads * (plain + turned), hidden)}
    found["q_a_proj.weight"] = (query_rank, hidden)
    found["q_a_layernorm.weight"] = (query_rank,)
    found["q_b_proj.weight"] = (heads * (plain + turned), query_rank)
    if config.get("attention_bias"):
        for name in "q_a_proj", "kv_a_proj_with_mqa", "o_proj":
            found[name + ".bias"] = found[name + ".weight"][:1]
    if "index_topk" in config:
        count, size = config["index_n_heads"], config["index_head_dim"]
        found["indexer.wq_b.weight"] = (count * size, query_rank)
        found["indexer.wk.weight"] = (size, hidden)
        found["indexer.k_norm.weight"] = found["indexer.k_norm.bias"] = (size,)
        found["indexer.weights_proj.weight"] = (count, hidden)
    return found


def split(values, size):
    return [values[i : i + size] for i in range(0, len(values), size)]


class Decoder(llama_reference.Decoder):
    def __init__(self, config, weights, prompt_length):
        keys = {"head_dim": config["qk_rope_head_dim"], "rms_norm_eps": 1e-6}
        super().__init__(config | keys, weights, prompt_length)

    def turn(self, head, position, interleaved=True):
        """Turns the first features."""
        size = self.config["qk_rope_head_dim"]
        pairs = head[0:size:2] + head[1:size:2] if interleaved else head
        return self.rotate(pairs, position) + head[size:]

    def index(self, module, x, latent, position):
        """Gives this token's key, and the function that scores a key for it."""
        key = self.linear(module + "wk", x)
        key = self.norm(module + "k_norm", [y - sum(key) / len(key) for y in key])
        key = list(
            map(sum, zip(key, self.weights[module + "k_norm.bias"], strict=True))
        )
        interleaved = self.config["model_type"] == "glm_moe_dsa"
        heads = split(self.linear(module + "wq_b", latent), len(key))
        queries = [self.turn(head, position, interleaved) for head in heads]
        shares = self.linear(module + "weights_proj", x)
        return (
            self.turn(key, position, interleaved),
            lambda other: dot(shares, [max(0, dot(q, other)) for q in queries]),
        )

    def attend(self, module, index, x):
        config, cache = self.config, self.caches[index]
        plain, rank = config["qk_nope_head_dim"], config["kv_lora_rank"]
        position = len(cache)
        if config["q_lora_rank"]:
            latent = self.linear(module + "q_a_proj", x)
            latent = self.norm(module + "q_a_layernorm", latent)
            queries = self.linear(module + "q_b_proj", latent)
        else:
            queries = self.linear(module + "q_proj", x)
        down = self.linear(module + "kv_a_proj_with_mqa", x)
        up = self.norm(module + "kv_a_layernorm", down[:rank])
        up = split(self.linear(module + "kv_b_proj", up), plain + config["v_head_dim"])
        keys = [head[:plain] + self.turn(down[rank:], position) for head in up]
        cache.append({"keys": keys, "values": [head[plain:] for head in up]})
        if module + "indexer.wk.weight" in self.weights:
            cache[-1]["index"], score = self.index(
                module + "indexer.", x, latent, position
            )
            order = sorted(range(len(cache)), key=lambda i: -score(cache[i]["index"]))
            self.selected = order[: config["index_topk"]]
        seen = [cache[i] for i in self.selected] if "index_topk" in config else cache
        mixed = []
        for head, query in enumerate(split(queries, len(keys[0]))):
            q = query[:plain] + self.turn(query[plain:], position)
            odds = [math.exp(dot(q, t["keys"][head]) / len(q) ** 0.5) for t in seen]
            columns = zip(*(token["values"][head] for token in seen), strict=True)
            mixed += [dot(odds, column) / sum(odds) for column in columns]
        return self.linear(module + "o_proj", mixed)
