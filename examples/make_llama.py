#!/usr/bin/env python3
"""Writes a Llama-architecture model as a .pt2 file, without PyTorch.

The graph maps [1, seq] token ids to [1, seq, vocabulary] float32 logits. Attention
is decomposed, as run_decompositions() leaves it, so its scores are tensors.
"""

import argparse
import dataclasses
import math
import random
import struct
from array import array
from pathlib import Path

from pt2_writer import DType, Graph, Tensor


@dataclasses.dataclass(frozen=True)
class Config:
    layers: int
    seq: int
    vocabulary: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    has_data: bool
    # Of how many of the last positions; None is all.
    logits: int | None = None
    rope_theta: float = 500_000.0
    norm_epsilon: float = 1e-5

    @property
    def head_dim(self) -> int:
        return self.hidden // self.heads


SIZES = {
    "8b": Config(
        layers=32,
        seq=2048,
        vocabulary=128_256,
        hidden=4096,
        intermediate=14_336,
        heads=32,
        kv_heads=8,
        has_data=False,
        logits=1,
    ),
    "tiny": Config(
        layers=4,
        seq=128,
        vocabulary=512,
        hidden=128,
        intermediate=384,
        heads=8,
        kv_heads=2,
        has_data=True,
    ),
}


@dataclasses.dataclass(frozen=True)
class Positions:
    """What every layer needs to know about the order of the tokens."""

    cos: Tensor  # [seq, 1, head_dim]
    sin: Tensor
    mask: Tensor  # [seq, seq]: minus infinity where a key follows its query.


class Llama:
    """Records the forward pass in `graph`. Activations are [seq, features]."""

    def __init__(self, config: Config, graph: Graph, rng: random.Random) -> None:
        self.config = config
        self.graph = graph
        self.rng = rng

    def forward(self, input_ids: Tensor) -> Tensor:
        g, c = self.graph, self.config
        with g.module("model", "LlamaModel"):
            x = self.embed(g.view(input_ids, c.seq))
            positions = self.positions()
            for index in range(c.layers):
                with g.module(f"layers.{index}", "LlamaDecoderLayer"):
                    x = self.layer(x, positions)
            x = self.rms_norm("norm", x)
        if c.logits:
            x = g.slice(x, 0, c.seq - c.logits, c.seq)
        logits = self.linear("lm_head", x, c.vocabulary)
        return g.view(logits, 1, *logits.shape)

    def weight(self, *shape: int, mean: float = 0, deviation: float) -> Tensor:
        return self.graph.parameter(
            "weight", shape, lambda _: self.rng.gauss(mean, deviation)
        )

    def embed(self, ids: Tensor) -> Tensor:
        g, c = self.graph, self.config
        with g.module("embed_tokens", "Embedding"):
            table = self.weight(c.vocabulary, c.hidden, deviation=1)
            shape = (c.seq, c.hidden)
            return g.call("embedding", table.dtype, shape, weight=table, indices=ids)

    def positions(self) -> Positions:
        g, c = self.graph, self.config
        steps = g.call(
            "arange.start_step",
            DType.INT64,
            (c.seq,),
            start=0,
            end=c.seq,
            device=g.device,
        )
        column = g.view(steps, c.seq, 1)
        with g.module("rotary_emb", "LlamaRotaryEmbedding"):
            half = c.head_dim // 2
            rates = g.parameter(
                "inv_freq", (half,), lambda i: c.rope_theta ** (-i / half)
            )
            times = g.call(
                "_to_copy",
                DType.FLOAT32,
                column.shape,
                self=column,
                dtype=DType.FLOAT32,
            )
            angles = g.map("mul.Tensor", times, other=rates)
            angles = g.view(g.cat([angles, angles], 1), c.seq, 1, c.head_dim)
            cos, sin = g.map("cos", angles), g.map("sin", angles)
        square = (c.seq, c.seq)
        seen = g.call("le.Tensor", DType.BOOL, square, self=steps, other=column)
        zero, never = self.scalar(0.0), self.scalar(-math.inf)
        mask = g.call(
            "where.self", zero.dtype, square, condition=seen, self=zero, other=never
        )
        return Positions(cos, sin, mask)

    def scalar(self, value: float) -> Tensor:
        g, dtype = self.graph, DType.FLOAT32
        return g.call("scalar_tensor", dtype, (), s=value, dtype=dtype, device=g.device)

    def layer(self, x: Tensor, positions: Positions) -> Tensor:
        g = self.graph
        attended = self.attention(self.rms_norm("input_layernorm", x), positions)
        x = g.map("add.Tensor", x, other=attended)
        mixed = self.mlp(self.rms_norm("post_attention_layernorm", x))
        return g.map("add.Tensor", x, other=mixed)

    def rms_norm(self, name: str, x: Tensor) -> Tensor:
        g, c = self.graph, self.config
        with g.module(name, "LlamaRMSNorm"):
            squares = g.map("pow.Tensor_Scalar", x, exponent=2)
            mean = g.call(
                "mean.dim", x.dtype, (c.seq, 1), self=squares, dim=(-1,), keepdim=True
            )
            scale = g.map("rsqrt", g.map("add.Tensor", mean, other=c.norm_epsilon))
            gain = self.weight(c.hidden, mean=1, deviation=0.1)
            return g.map("mul.Tensor", gain, other=g.map("mul.Tensor", x, other=scale))

    def linear(self, name: str, x: Tensor, features: int) -> Tensor:
        g = self.graph
        with g.module(name, "Linear"):
            weight = self.weight(features, x.shape[1], deviation=x.shape[1] ** -0.5)
            return g.matmul(x, g.permute(weight, 1, 0))

    def mlp(self, x: Tensor) -> Tensor:
        g, c = self.graph, self.config
        with g.module("mlp", "LlamaMLP"):
            gate = self.linear("gate_proj", x, c.intermediate)
            gate = g.map("mul.Tensor", gate, other=g.map("sigmoid", gate))
            up = self.linear("up_proj", x, c.intermediate)
            return self.linear(
                "down_proj", g.map("mul.Tensor", gate, other=up), c.hidden
            )

    def attention(self, x: Tensor, positions: Positions) -> Tensor:
        g, c = self.graph, self.config
        with g.module("self_attn", "LlamaAttention"):
            q = self.rotate(self.project("q_proj", x, c.heads), positions)
            k = self.rotate(self.project("k_proj", x, c.kv_heads), positions)
            v = self.project("v_proj", x, c.kv_heads)
            q = g.map("mul.Scalar", q, other=c.head_dim**-0.5)
            keys = g.permute(self.repeat_heads(k), 1, 2, 0)
            scores = g.matmul(g.permute(q, 1, 0, 2), keys)
            scores = g.map("add.Tensor", scores, other=positions.mask)
            scores = g.map("_softmax", scores, dim=-1, half_to_float=False)
            mixed = g.matmul(scores, g.permute(self.repeat_heads(v), 1, 0, 2))
            mixed = g.view(g.clone(g.permute(mixed, 1, 0, 2)), c.seq, c.hidden)
            return self.linear("o_proj", mixed, c.hidden)

    def project(self, name: str, x: Tensor, heads: int) -> Tensor:
        """Returns [seq, heads, head_dim]."""
        c = self.config
        flat = self.linear(name, x, heads * c.head_dim)
        return self.graph.view(flat, c.seq, heads, c.head_dim)

    def rotate(self, x: Tensor, positions: Positions) -> Tensor:
        g, width = self.graph, self.config.head_dim
        low, high = g.slice(x, 2, 0, width // 2), g.slice(x, 2, width // 2, width)
        turned = g.cat([g.map("neg", high), low], 2)
        along = g.map("mul.Tensor", x, other=positions.cos)
        across = g.map("mul.Tensor", turned, other=positions.sin)
        return g.map("add.Tensor", along, other=across)

    def repeat_heads(self, x: Tensor) -> Tensor:
        """Gives each query head its own copy of its group's keys or values."""
        g, c = self.graph, self.config
        groups = g.view(x, c.seq, c.kv_heads, 1, c.head_dim)
        copies = g.clone(g.expand(groups, 2, c.heads // c.kv_heads))
        return g.view(copies, c.seq, c.heads, c.head_dim)


def write_tokens(path: Path, tokens: list[int]) -> None:
    """As a .npy file of shape [1, len(tokens)]."""
    fields = {"descr": "<i8", "fortran_order": False, "shape": (1, len(tokens))}
    header = f"{fields!r:117}\n".encode()  # The data starts at byte 128.
    prefix = b"\x93NUMPY\1\0" + struct.pack("<H", len(header))
    path.write_bytes(prefix + header + array("q", tokens).tobytes())


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is less than 1")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--size",
        choices=SIZES,
        default="tiny",
        help="8b: Llama 3 8B's shapes, the last token's logits and no weight data; "
        "tiny (default): runnable, with seeded random weights",
    )
    parser.add_argument("--layers", type=positive, help="default: 32 for 8b, else 4")
    parser.add_argument("--seq", type=positive, help="default: 2048 for 8b, else 128")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="PT2")
    parser.add_argument(
        "--input-out", type=Path, metavar="NPY", help="also write random token ids"
    )
    options = parser.parse_args()

    config = SIZES[options.size]
    config = dataclasses.replace(
        config, layers=options.layers or config.layers, seq=options.seq or config.seq
    )
    rng = random.Random(0)
    graph = Graph("LlamaForCausalLM", __file__, meta=not config.has_data)
    input_ids = graph.input("input_ids", DType.INT64, (1, config.seq))
    logits = Llama(config, graph, rng).forward(input_ids)
    try:
        graph.save(options.output, input_ids, logits)
        if options.input_out:
            tokens = rng.choices(range(config.vocabulary), k=config.seq)
            write_tokens(options.input_out, tokens)
    except OSError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
