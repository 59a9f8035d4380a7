"""A row of the tests, and the options that many families share."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

# The tokens of a row in forward, and the positions of a cache in decode.
SEQ = 23
# No degree of parallelism divides it.
VOCABULARY = 37


@dataclass(frozen=True)
class Family:
    model_type: str
    # Draws the keys of a config.json, which both sides read as it is. For every
    # layout to apply, there are two layers or more, and the heads and experts are
    # multiples of 4. With use_cache false, transformers generates without a cache.
    options: Callable[[random.Random], dict]
    # Adds the layouts with --ep.
    experts: bool = False
    # Flags that must exit 2, or a function from the options to them. Of several in
    # one string, as in "--mode decode --cp", all are given and the last is named.
    refused: Sequence[str] | Callable[[dict], Sequence[str]] = ()
    # False for a family that is only sized.
    runs: bool = True
    # Keys without which transformers cannot build the family's default model.
    defaults: dict = field(default_factory=dict)
    # transformers' class that builds it.
    auto_class: str = "AutoModelForCausalLM"
    # Tells rows of one model_type apart.
    variant: str = ""

    @property
    def name(self):
        return f"{self.model_type}_{self.variant}" if self.variant else self.model_type

    def config(self, seed):
        rng = random.Random(f"{self.name} {seed}")
        return {"model_type": self.model_type} | self.options(rng)

    def refusals(self, config, flags):
        """The flags among `flags` that it refuses."""
        refused = self.refused(config) if callable(self.refused) else self.refused
        entries = [entry.split("--")[1:] for entry in refused]
        return [
            f"--{parts[-1].split()[0]}"
            for parts in entries
            if all(f"--{part.strip()} " in f"{flags} " for part in parts)
        ]


def some(rng, **choices):
    """Gives each key one of its values or, as often, leaves it to its default."""
    drawn = {key: rng.randrange(len(values) + 1) for key, values in choices.items()}
    return {key: choices[key][i] for key, i in drawn.items() if i < len(choices[key])}


def flags(rng, *keys):
    """Each key is true, false or left to its default."""
    return some(rng, **dict.fromkeys(keys, (True, False)))


def sizes(rng):
    """The keys that most families share, under Llama's names."""
    return {
        "vocab_size": VOCABULARY,
        "hidden_size": rng.choice([32, 48]),
        "intermediate_size": rng.choice([22, 40]),
        "num_hidden_layers": rng.choice([2, 3, 4]),
        "num_attention_heads": rng.choice([4, 8]),
        "num_key_value_heads": rng.choice([1, 2, 4]),
        "head_dim": rng.choice([8, 16]),
        "max_position_embeddings": 64,
        # Most defaults lie outside the vocabulary.
        "pad_token_id": rng.choice([None, 0]),
        "bos_token_id": 1,
        "eos_token_id": 2,
        **some(rng, rms_norm_eps=[1e-2, 1e-3]),
        **flags(rng, "tie_word_embeddings"),
    }


def layer_types(rng, options, kinds=("full_attention", "sliding_attention")):
    """A kind for each layer, with as many of `kinds` as there is room for."""
    layers = options["num_hidden_layers"]
    return rng.sample([*kinds, *rng.choices(kinds, k=layers)][:layers], layers)


def rope_parameters(rng, features, kinds=None):
    """Any of `kinds` of RoPE, which turns `features` of a head."""
    original = {"original_max_position_embeddings": rng.choice([10, 32])}
    factors = [sorted(rng.uniform(1, 6) for _ in range(features // 2)) for _ in "ab"]
    keys = {
        "default": {},
        "linear": {"factor": 3.0},
        "dynamic": {"factor": 4.0},
        "llama3": {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
        | original,
        "yarn": {"factor": 4.0}
        | original
        | some(rng, beta_fast=[4.0], beta_slow=[0.5], truncate=[False])
        | rng.choice(
            [{}, {"attention_factor": 1.3}, {"mscale": 2.0, "mscale_all_dim": 0.5}]
        ),
        "longrope": {"short_factor": factors[0], "long_factor": factors[1]}
        | original
        | some(rng, factor=[2.0]),
    }
    kind = rng.choice(kinds or list(keys))
    return {"rope_type": kind, "rope_theta": rng.choice([50.0, 1e3])} | keys[kind]


def rope(rng, features, kinds=None):
    """A config's keys for `rope_parameters`, in the present form or the older one."""
    parameters = rope_parameters(rng, features, kinds)
    options = {}
    if parameters["rope_type"] == "dynamic":
        options = some(rng, max_position_embeddings=[10])
    if rng.random() < 0.5:
        return options | {"rope_parameters": parameters}
    theta = parameters.pop("rope_theta")
    plain = parameters["rope_type"] == "default"
    scaling = None if plain else parameters
    return options | some(rng, rope_theta=[theta]) | {"rope_scaling": scaling}


def rope_by_layer_type(rng, features):
    """The same for a family whose windowed layers have a RoPE of their own."""
    kinds = ["default", "linear", "yarn"]
    if rng.random() < 0.5:
        types = ["full_attention", "sliding_attention"]
        both = {name: rope_parameters(rng, features, kinds) for name in types}
        return {"rope_parameters": both}
    scaling = rope_parameters(rng, features, kinds)
    theta = scaling.pop("rope_theta")
    return some(rng, rope_theta=[theta], rope_scaling=[None, scaling])
