"""A decoder in plain Python, a token at a time, for what llama_files writes.

It knows SiLU, and each kind of RoPE but yarn.
tests/torch/test_decoders.py holds it against transformers.
"""

import math
from operator import add, mul


def dot(a, b):
    return sum(map(mul, a, b))


def frequencies(config, length):
    half = config["head_dim"] // 2
    rates = [config["rope_theta"] ** (-i / half) for i in range(half)]
    scaling = config.get("rope_scaling")
    if not scaling:
        return rates
    if scaling["rope_type"] == "linear":
        return [rate / scaling["factor"] for rate in rates]
    if scaling["rope_type"] == "dynamic":
        stretch = max(1, length / config["max_position_embeddings"])
        growth = (scaling["factor"] * (stretch - 1) + 1) ** (half / (half - 1))
        return [(config["rope_theta"] * growth) ** (-i / half) for i in range(half)]
    if scaling["rope_type"] == "longrope":
        assert scaling["attention_factor"] == 1
        is_long = length > scaling["original_max_position_embeddings"]
        factors = scaling["long_factor" if is_long else "short_factor"]
        return [rate / factor for rate, factor in zip(rates, factors, strict=True)]
    assert scaling["rope_type"] == "llama3"
    low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]

    def scaled(rate):
        turns = scaling["original_max_position_embeddings"] * rate / math.tau
        kept = min(1, max(0, (turns - low) / (high - low)))
        return rate * (kept + (1 - kept) / scaling["factor"])

    return [scaled(rate) for rate in rates]


def window(config, layer, decodes):
    """How many keys a query sees; None is all."""
    if config["model_type"] == "llama":
        return config.get("sliding_window") if decodes else None
    if "layer_types" in config:
        slides = config["layer_types"][layer] == "sliding_attention"
    elif config.get("use_sliding_window"):
        slides = layer >= config["max_window_layers"]
    else:
        slides = config["model_type"] == "mistral"
    return config.get("sliding_window", 4096) if slides else None


class Decoder:
    """One sequence, with its keys and values so far."""

    def __init__(self, config, weights, prompt_length):
        self.config, self.weights = config, weights
        self.prompt_length = prompt_length
        self.caches = [[] for _ in range(config["num_hidden_layers"])]

    def feed(self, token):
        """The logits that follow it."""
        length = max(self.prompt_length, len(self.caches[0]) + 1)
        self.rates = frequencies(self.config, length)
        table = self.weights["model.embed_tokens.weight"]
        x = table[token]
        for index in range(len(self.caches)):
            layer = f"model.layers.{index}."
            normed = self.norm(layer + "input_layernorm", x)
            x = list(map(add, x, self.attend(layer + "self_attn.", index, normed)))
            normed = self.norm(layer + "post_attention_layernorm", x)
            x = list(map(add, x, self.mlp(layer + "mlp.", normed)))
        x = self.norm("model.norm", x)
        return [dot(row, x) for row in self.weights.get("lm_head.weight", table)]

    def linear(self, module, x):
        y = [dot(row, x) for row in self.weights[module + ".weight"]]
        bias = self.weights.get(module + ".bias")
        return list(map(add, y, bias)) if bias else y

    def norm(self, module, x):
        size = math.sqrt(dot(x, x) / len(x) + self.config["rms_norm_eps"])
        return [y / size for y in map(mul, x, self.weights[module + ".weight"])]

    def mlp(self, module, x):
        gates = [g / (1 + math.exp(-g)) for g in self.linear(module + "gate_proj", x)]
        inner = list(map(mul, gates, self.linear(module + "up_proj", x)))
        return self.linear(module + "down_proj", inner)

    def heads(self, module, x):
        y, size = self.linear(module + "_proj", x), self.config["head_dim"]
        heads = [y[i : i + size] for i in range(0, len(y), size)]
        if module + "_norm.weight" in self.weights:
            return [self.norm(module + "_norm", head) for head in heads]
        return heads

    def rotate(self, head, position):
        half = len(self.rates)
        turned = [
            complex(head[i], head[half + i])
            * complex(math.cos(position * rate), math.sin(position * rate))
            for i, rate in enumerate(self.rates)
        ]
        return [z.real for z in turned] + [z.imag for z in turned]

    def attend(self, module, index, x):
        cache = self.caches[index]
        queries, keys = (
            [self.rotate(head, len(cache)) for head in self.heads(module + name, x)]
            for name in "qk"
        )
        cache.append((keys, self.heads(module + "v", x)))
        decodes = len(cache) > self.prompt_length
        seen = cache[-(window(self.config, index, decodes) or len(cache)) :]
        mixed = []
        for head, query in enumerate(queries):
            group = head * len(keys) // len(queries)
            scores = [dot(query, k[group]) / math.sqrt(len(query)) for k, _ in seen]
            top = max(scores)
            shares = [math.exp(score - top) for score in scores]
            columns = zip(*(v[group] for _, v in seen), strict=True)
            mixed += [dot(shares, column) / sum(shares) for column in columns]
        return self.linear(module + "o_proj", mixed)


def logits(config, weights, tokens):
    """A row of the vocabulary for each token."""
    decoder = Decoder(config, weights, len(tokens))
    return [decoder.feed(token) for token in tokens]


def generate(config, weights, prompt, count):
    """The `count` tokens that greedily follow the prompt."""
    decoder = Decoder(config, weights, len(prompt))
    for token in prompt[:-1]:
        decoder.feed(token)
    tokens = [prompt[-1]]
    for _ in range(count):
        row = decoder.feed(tokens[-1])
        tokens.append(row.index(max(row)))
    return tokens[1:]
