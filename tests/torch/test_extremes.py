"""Every lowered formula, at the ends of each floating-point type."""

import itertools
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from harness import Function, as_array, export, run
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten

UNARY = {
    name: getattr(torch, name)
    for name in """neg abs sign relu floor ceil trunc round reciprocal sqrt rsqrt exp
    exp2 expm1 log log1p log2 log10 sin cos tan asin acos atan sinh cosh tanh asinh
    acosh atanh erf sigmoid logit square frac deg2rad rad2deg isnan isinf isfinite
    isposinf isneginf nan_to_num""".split()  # noqa: SIM905
} | {
    name: getattr(F, name)
    for name in """silu mish gelu hardsigmoid hardswish hardtanh relu6 leaky_relu elu
    selu celu softplus logsigmoid hardshrink softshrink""".split()  # noqa: SIM905
}
UNARY |= {
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "celu_small": lambda x: F.celu(x, 0.01),
    "celu_large": lambda x: F.celu(x, 1000.0),
    "softplus_steep": lambda x: F.softplus(x, 100),
    "threshold": lambda x: F.threshold(x, 0.5, 7),
    "round_up": lambda x: x.round(decimals=3),
    "round_down": lambda x: x.round(decimals=-2),
    "logit_eps": lambda x: x.logit(2**-6),
    "nan_to_inf": lambda x: x.nan_to_num(math.inf, 3, -4),
    "pow": lambda x: x**3,
}
BINARY = {
    name: getattr(torch, name)
    for name in ["add", "sub", "mul", "div", "fmax", "fmin", "atan2", "maximum", "pow"]
} | {
    "add_alpha": lambda a, b: torch.add(a, b, alpha=2),
    "addcmul": lambda a, b: torch.addcmul(b, a, b, value=2**-12),
    "addcmul_one": lambda a, b: torch.addcmul(a, a, b),
    "addcdiv": lambda a, b: torch.addcdiv(b, a, b, value=2**-12),
    "lerp": lambda a, b: torch.lerp(a, b, 0.25),
    "glu": lambda a, b: F.glu(torch.stack([a, b], -1)),
    "logsumexp": lambda a, b: torch.stack([a, b], -1).logsumexp(-1),
    "softmax": lambda a, b: torch.stack([a, b], -1).softmax(-1),
    "log_softmax": lambda a, b: torch.stack([a, b], -1).log_softmax(-1),
    "mean": lambda a, b: torch.stack([a, b], -1).mean(-1),
    "norm": lambda a, b: torch.stack([a, b], -1).norm(dim=-1),
    "norm_3": lambda a, b: torch.stack([a, b], -1).norm(3, dim=-1),
    "std": lambda a, b: torch.stack([a, b], -1).std(-1),
    "mse": lambda a, b: F.mse_loss(a, b, reduction="none"),
    "huber": lambda a, b: F.huber_loss(a, b, reduction="none"),
    "smooth_l1": lambda a, b: F.smooth_l1_loss(a, b, reduction="none"),
    "bce": lambda a, b: F.binary_cross_entropy_with_logits(
        a, b.sign().abs() / 4, reduction="none"
    ),
    "gelu_backward": aten.gelu_backward,
    "silu_backward": aten.silu_backward,
    "mish_backward": aten.mish_backward,
    "tanh_backward": aten.tanh_backward,
    "sigmoid_backward": aten.sigmoid_backward,
    "hardswish_backward": aten.hardswish_backward,
    "softplus_backward": lambda g, x: aten.softplus_backward(g, x, 1, 20),
    "elu_backward": lambda g, x: aten.elu_backward(g, 1, 1, 1, False, x),
}
# PyTorch rounds these once only on processors that fuse a multiply and an add.
UNFUSED = {"add_alpha": lambda a, b: a + 2 * b, "addcmul_one": lambda a, b: a + a * b}


def extremes(dtype):
    info = torch.finfo(dtype)
    edge = math.log(info.max)
    sizes = [0, info.tiny, info.eps, 0.3, 1 - info.eps, 1, 1 + info.eps, 3, 17, 300]
    sizes += [edge - 0.5, edge + 0.5, edge + 1, 2 * info.max**0.5, info.max / 1.5]
    sizes += [info.max, math.inf]
    return torch.tensor([*sizes, *(-x for x in sizes), math.nan], dtype=dtype)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize("table", [UNARY, BINARY], ids=["unary", "binary"])
def test_results_are_pytorch_s_or_the_exact_ones(table, dtype, tmp_path):
    dtype = getattr(torch, dtype)
    x = extremes(dtype)
    inputs = [x] if table is UNARY else [*torch.cartesian_prod(x, x).T.contiguous()]
    inputs = [each.clone() for each in inputs]
    module = Function(lambda *xs: [formula(*xs) for formula in table.values()])
    ours = run(export(module, inputs, "raw"), inputs, tmp_path)
    theirs = tree_leaves(module(*inputs))
    exact = tree_leaves(module(*(each.double() for each in inputs)))
    info = torch.finfo(dtype)
    rtol = 2 * info.eps if info.bits == 16 else 200 * info.eps
    compute = torch.promote_types(dtype, torch.float32)
    faults = []
    for i, name in enumerate(table):
        y = ours[i].astype(np.float64)
        right = np.zeros(y.shape, bool)
        references = [theirs[i], exact[i]]
        if name in UNFUSED:
            references.append(UNFUSED[name](*(each.to(compute) for each in inputs)))
        if "backward" in name:
            # A subnormal derivative may become 0 before the gradient multiplies it.
            g, at = (each.double() for each in inputs)
            size = table[name](torch.ones_like(g), at).abs()
            subnormal = (size > 0) & (size < torch.finfo(compute).tiny)
            references.append(torch.where(subnormal, g * 0, exact[i]))
        for wanted in references:
            wanted = as_array(wanted.to(theirs[i].dtype)).astype(np.float64)
            right |= np.isclose(y, wanted, rtol, info.eps, equal_nan=True)
        if dtype == torch.float64:
            # Nothing wider tells whose overflow is right.
            finite = torch.stack(inputs).isfinite().all(0).numpy()
            overflows = ~np.isfinite(as_array(theirs[i]))
            if name == "std":
                overflows |= sum(inputs).isinf().numpy()
            right |= (finite * overflows.T * ~np.isnan(y).T).T
        for place in itertools.islice(np.argwhere(~right), 3):
            given = [each[place[0]].item() for each in inputs]
            wanted = theirs[i][tuple(place)].item()
            faults.append(f"{name}{given} is {y[tuple(place)]}, not {wanted}")
    assert not faults, "\n".join(faults)
