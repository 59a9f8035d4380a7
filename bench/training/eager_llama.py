"""A Llama for PyTorch eager, parallelised and checkpointed as torchtitan does it."""

from collections import Counter
from functools import partial
from typing import Any

import torch  # type: ignore[import-not-found]
from torch import nn
from torch.distributed import fsdp, tensor  # type: ignore[import-not-found]
from torch.distributed.tensor import parallel  # type: ignore[import-not-found]
from torch.nn import functional  # type: ignore[import-not-found]
from torch.utils import checkpoint  # type: ignore[import-not-found]

Config = dict[str, Any]


def linear(inputs: int, outputs: int) -> Any:
    return nn.Linear(inputs, outputs, bias=False)


class Norm(nn.Module):  # type: ignore[misc]
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: Any) -> Any:
        wide = x.float()
        scale = (wide.square().mean(-1, keepdim=True) + 1e-5).rsqrt()
        return (wide * scale).to(x.dtype) * self.weight


class Attention(nn.Module):  # type: ignore[misc]
    def __init__(self, config: Config) -> None:
        super().__init__()
        hidden = config["hidden_size"]
        self.head_size = hidden // config["num_attention_heads"]
        shared = self.head_size * config["num_key_value_heads"]
        self.q_proj, self.o_proj = linear(hidden, hidden), linear(hidden, hidden)
        self.k_proj, self.v_proj = linear(hidden, shared), linear(hidden, shared)

    def forward(self, x: Any, turns: Any) -> Any:
        def rotated(y: Any) -> Any:
            pairs = torch.view_as_complex(y.float().unflatten(-1, (-1, 2)))
            return torch.view_as_real(pairs * turns).flatten(-2).to(y.dtype)

        q, k, v = (
            project(x).unflatten(-1, (-1, self.head_size))
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        q, k = rotated(q), rotated(k)
        k, v = (y.repeat_interleave(q.shape[2] // y.shape[2], 2) for y in (k, v))
        heads_first = (y.transpose(1, 2) for y in (q, k, v))
        y = functional.scaled_dot_product_attention(*heads_first, is_causal=True)
        return self.o_proj(y.transpose(1, 2).flatten(2))


class Mlp(nn.Module):  # type: ignore[misc]
    def __init__(self, hidden: int, inner: int) -> None:
        super().__init__()
        self.gate_proj, self.up_proj = linear(hidden, inner), linear(hidden, inner)
        self.down_proj = linear(inner, hidden)

    def forward(self, x: Any) -> Any:
        return self.down_proj(functional.silu(self.gate_proj(x)) * self.up_proj(x))


def selective_contexts() -> Any:
    """Keeps attention, reduce-scatters and every other matrix product."""
    kept = (
        torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default,
        torch.ops._c10d_functional.reduce_scatter_tensor.default,
    )
    products: Counter[bool] = Counter()

    def keeps(context: Any, op: Any, *_: Any, **__: Any) -> bool:
        if op is not torch.ops.aten.mm.default:
            return op in kept
        products[context.is_recompute] += 1
        return products[context.is_recompute] % 2 == 1

    return checkpoint.create_selective_checkpoint_contexts(keeps)


class Layer(nn.Module):  # type: ignore[misc]
    def __init__(self, config: Config, policy: str) -> None:
        super().__init__()
        hidden = config["hidden_size"]
        self.policy = policy
        self.attention_norm, self.mlp_norm = Norm(hidden), Norm(hidden)
        self.attention = Attention(config)
        self.mlp = Mlp(hidden, config["intermediate_size"])

    def compute(self, x: Any, turns: Any) -> Any:
        x = x + self.attention(self.attention_norm(x), turns)
        return x + self.mlp(self.mlp_norm(x))

    def forward(self, x: Any, turns: Any) -> Any:
        if self.policy == "none":
            return self.compute(x, turns)
        run = partial(checkpoint.checkpoint, use_reentrant=False)
        if self.policy == "selective":
            run = partial(run, context_fn=selective_contexts)
        return run(self.compute, x, turns, preserve_rng_state=False)


class Llama(nn.Module):  # type: ignore[misc]
    """Only for fake tensors: its rotations have a size but no values."""

    def __init__(self, config: Config, seq: int, policy: str) -> None:
        super().__init__()
        hidden, vocabulary = config["hidden_size"], config["vocab_size"]
        self.embedding = nn.Embedding(vocabulary, hidden)
        self.layers = nn.ModuleList(
            Layer(config, policy) for _ in range(config["num_hidden_layers"])
        )
        self.norm, self.lm_head = Norm(hidden), linear(hidden, vocabulary)
        if config.get("tie_word_embeddings"):
            self.lm_head.weight = self.embedding.weight
        pairs = hidden // config["num_attention_heads"] // 2
        self.register_buffer("turns", torch.empty(seq, 1, pairs, dtype=torch.cfloat))

    def forward(self, ids: Any) -> Any:
        x = self.embedding(ids)
        for layer in self.layers:
            x = layer(x, self.turns)
        return self.lm_head(self.norm(x))


def split_tensors(model: Llama, mesh: Any) -> None:
    """With sequence parallelism. The logits stay split, for loss_parallel."""
    tokens, whole = tensor.Shard(1), tensor.Replicate()
    column, row = parallel.ColwiseParallel, parallel.RowwiseParallel
    plan = {
        "embedding": row(input_layouts=whole, output_layouts=tokens),
        "*norm": parallel.SequenceParallel(),
        "lm_head": column(input_layouts=tokens, use_local_output=False),
        "layers.*.*_norm": parallel.SequenceParallel(),
        "layers.*.attention": parallel.PrepareModuleInput(
            input_layouts=(tokens, None), desired_input_layouts=(whole, None)
        ),
        "layers.*.attention.[qkv]_proj": column(),
        "layers.*.attention.o_proj": row(output_layouts=tokens),
        "layers.*.mlp": parallel.PrepareModuleInput(
            input_layouts=(tokens,), desired_input_layouts=(whole,)
        ),
        "layers.*.mlp.[gu]*_proj": column(),
        "layers.*.mlp.down_proj": row(output_layouts=tokens),
    }
    parallel.parallelize_module(model, mesh, plan)


def shard(model: Llama, mesh: Any, dtype: Any) -> None:
    """The embedding and the head are the root unit, which stays gathered."""
    precision = fsdp.MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32)
    apply = partial(fsdp.fully_shard, mesh=mesh, mp_policy=precision)
    for layer in model.layers:
        apply(layer, reshard_after_forward=layer is not model.layers[-1])
    apply(model)


def loss_of(model: Llama, ids: Any, targets: Any) -> Any:
    logits = model(ids).flatten(0, 1)
    return functional.cross_entropy(logits.float(), targets.flatten())
