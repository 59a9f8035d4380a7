"""Calls of each family of operators. The sweep and the fixtures both use them."""

import torch
import torch.nn.functional as F

aten = torch.ops.aten
INF = float("inf")

# By name: a function, and one that makes its inputs.
FAMILIES = {}


def family(*inputs):
    """Each input is the shape of a random tensor, or a tensor."""

    def make():
        draw = torch.Generator().manual_seed(0)
        return [
            x.clone() if torch.is_tensor(x) else torch.randn(x, generator=draw)
            for x in inputs
        ]

    def register(function):
        FAMILIES[function.__name__] = function, make
        return function

    return register


def mutated(x, change):
    """A copy of x after `change`, and what `change` returned."""
    y = x.clone()
    return y, change(y)


@family((2, 3, 4))
def views(x):
    return [
        x.permute(2, 0, 1)[1:, :, ::2],
        x[-1, :, 1:100].t(),
        x.transpose(0, 2).reshape(6, 4),
        x.flatten(1).unflatten(1, (2, 6)).movedim((0, 1), (2, 0)),
        x[:, None].expand(2, 5, 3, 4).narrow(1, -3, 2).mT,
        x.diagonal(1, 1, 2),
        x.diagonal(-1, 2, 0),
        x.unfold(2, 2, 2),
        x[1].as_strided((2, 2), (1, 5)),
        x.as_strided((3, 2), (2, 1), 7),
        x.view(torch.int16)[..., 2:4],
        torch.view_as_real(torch.view_as_complex(x.view(2, 3, 2, 2))[1]),
        x.unbind(1)[2],
        x.chunk(3, -1)[1],
        x.split([1, 2], 1)[1].squeeze(),
        x.tensor_split(3, 2)[2],
        torch.meshgrid(x[0, 0], x[1, :, 0], indexing="xy"),
        torch.broadcast_tensors(x[0, 0], x[:, :, :1]),
        torch.permute_copy(x, (1, 2, 0)),
        torch.atleast_3d(x[0, 0]),
    ]


@family((2, 3, 4))
def view_or_copy(x):
    """Each base shows whether the operator returned a view of it."""
    forms = [
        lambda y: y.reshape(6, 4),
        lambda y: y.transpose(0, 1).reshape(6, 4),
        lambda y: y.transpose(1, 2).contiguous(),
        lambda y: y[:, :, ::2].flatten(),
        lambda y: y[:, :, ::2].ravel(),
        lambda y: y.to(torch.float32),
        lambda y: y.to(torch.float32, copy=True),
        lambda y: y.double(),
        lambda y: y[None].contiguous(memory_format=torch.channels_last),
        lambda y: y.type_as(x),
        lambda y: torch.einsum("abc->cab", y),
        lambda y: torch.einsum("abc->ca", y),
        lambda y: torch.view_copy(y, (24,)),
    ]
    return [mutated(x, lambda y, f=f: f(y).add_(1)) for f in forms]


@family((4, 4), (4,))
def in_place(x, v):
    changes = [
        lambda y: y.relu_().mul_(v).add_(x, alpha=2).clamp_(max=1),
        lambda y: y[1:, ::2].sigmoid_(),
        lambda y: y.t()[2].copy_(v),
        lambda y: y.diagonal().fill_(7),
        lambda y: y[:2].zero_(),
        lambda y: y.masked_fill_(x > 0, -INF),
        lambda y: y.addmm_(x, x),
        lambda y: y.addcmul_(x, v, value=3),
        lambda y: y.cumsum_(0),
        lambda y: y.tril_(),
        lambda y: F.hardswish(y, inplace=True),
        lambda y: F.threshold(y, 0.1, 5, inplace=True),
        lambda y: y[0].copy_(y[1]),
        lambda y: torch.mul(x, v, out=y),
    ]
    return [mutated(x, change)[0] for change in changes]


@family((3, 5))
def unary(x):
    names = (
        "neg abs sign floor ceil round trunc frac reciprocal exp exp2 expm1 sin cos tan"
        " tanh sinh cosh atan erf sigmoid square deg2rad logical_not"
    )
    unit = x.sigmoid()
    odd = torch.log(x.round())
    return [
        [getattr(torch, name)(3 * x) for name in names.split()],
        [f(unit) for f in (torch.sqrt, torch.rsqrt, torch.log, torch.log1p)],
        [f(unit) for f in (torch.log2, torch.log10, torch.asin, torch.acos)],
        [f(odd) for f in (torch.isnan, torch.isinf, torch.isfinite, torch.nan_to_num)],
        odd.nan_to_num(1, 2, -0.5),
        x.round(decimals=1),
        unit.logit(0.3),
    ]


@family((2, 3, 4), (3,))
def activations(x, slopes):
    names = (
        "relu relu6 gelu silu mish hardsigmoid hardswish hardtanh leaky_relu elu selu"
        " celu softplus logsigmoid glu hardshrink softshrink softsign tanhshrink"
    )
    x = 4 * x
    return [
        [getattr(F, name)(x) for name in names.split()],
        F.gelu(x, approximate="tanh"),
        F.celu(x, 0.5),
        F.softplus(x, 2, 3),
        F.prelu(x, slopes),
        F.dropout(x, 0.5, training=False),
    ]


@family((3, 4), (4,))
def binary(a, b):
    names = (
        "add sub mul div floor_divide remainder fmod atan2 minimum maximum fmax"
        " eq ne lt le gt ge logical_and logical_or logical_xor"
    )
    return [
        [getattr(torch, name)(a, b) for name in names.split()],
        [2 - a, 2 / a, a % -0.7, 2**a, a**3, a.abs() ** b, a.sub(b, alpha=0.5)],
        [a.div(b, rounding_mode=mode) for mode in ("floor", "trunc")],
        [a.clamp(-0.5, 0.5), a.clamp(min=b), torch.max(a, b), torch.lerp(a, b, 0.3)],
        [torch.where(a > 0, a, b), torch.where(a > 0, 1.5, -INF)],
        [a.masked_fill(b > 0, float("nan")), a.addcdiv(a, b, value=2), b.outer(b)],
    ]


@family(torch.tensor([[-7, 3, 2**40 + 1], [5, -2, 9]]), (3,))
def promotion(n, x):
    small, flags, half = n.to(torch.int8), n > 0, x.half()
    return [
        [n + 1, n * 0.5, n / 2, n // -2, n % 4, small**2, small * 50, n + x],
        [n & 6, n | small, n ^ 1, ~n, n << 2, n >> 1, n == 2**40],
        [~flags, flags + flags, flags * 3, flags & (x > 0), flags.sum()],
        [n.masked_fill(flags, 2.0), small.sqrt(), x.double() / 3, x.to(torch.int32)],
        [torch.full_like(half, 0.1) == 0.1, half * 2, x.bfloat16() + half],
        [(3 * x).sum(dtype=torch.int64), n.cumsum(1), flags.cumsum(0), x.bool()],
    ]


@family((3, 4, 5))
def reductions(x):
    return [
        [
            x.sum(),
            x.sum((0, 2), keepdim=True),
            x.mean(-1),
            x.prod(1),
            x[0, 0, 0].sum(0),
        ],
        [x.amax((1, 2)), x.min(), x.max(1), x.argmax(), x.argmin(0, keepdim=True)],
        [(x > 1).any(1), (x > -1).all((0, 2)), (x > 9).any(), torch.aminmax(x, dim=0)],
        [x.var(1), x.std((0, 1), correction=0), torch.var_mean(x, 2), x.var(False)],
        [x.norm(), x.norm(1, 1), x.norm(INF, 0), x.norm(3, 2), F.normalize(x)],
        [x.cumsum(1), x.cumprod(0), x.softmax(1), x.log_softmax(-1), x.logsumexp(1)],
    ]


@family((2, 4, 3, 3), (4,), (3, 3))
def norms(x, w, plane):
    return [
        F.layer_norm(x, (3, 3), plane, -plane),
        F.layer_norm(x.transpose(1, 3), (4,)),
        torch.native_layer_norm(x, (3,), None, plane[0], 1e-3),
        F.rms_norm(x, (3,), plane[1]),
        F.group_norm(x, 2, w, -w),
        F.instance_norm(x, weight=w),
        F.batch_norm(x, w, w.exp(), -w, w),
        F.batch_norm(x, None, None, training=True),
    ]


@family((2, 3, 4), (4, 5), (4,))
def products(a, b, v):
    return [
        [a @ b, a @ v, v @ b, v @ v, a[:, None] @ a.mT, a.transpose(0, 1) @ b],
        [F.linear(a, b.t(), b[0]), F.linear(v, b.t()), torch.mv(a[0], v)],
        torch.addmm(b[0], a[0], b, beta=0.5, alpha=2),
        torch.baddbmm(a[..., :1], a, a.mT),
        torch.einsum("bik,bjk->bij", a, a),
        torch.einsum("...k,kj", a, b),
        torch.einsum("abc,abd,c->d", a, a, v),
        torch.einsum("ii->i", b[:, :4]),
        torch.einsum("ab,c->cb", b, v),
    ]


@family((2, 4, 5, 8), (2, 2, 6, 8), (5, 6))
def attention(q, kv, bias):
    attend = F.scaled_dot_product_attention
    k, v = kv.repeat_interleave(2, 1), kv.repeat(1, 2, 1, 1)
    return [
        attend(q, k, v),
        attend(q, k, v, bias, scale=0.2),
        attend(q, k, v, bias > 0.8),
        attend(q, kv, -kv, is_causal=True, enable_gqa=True),
        attend(q[0], k[0], v[0]),
    ]


@family((2, 4, 7, 6), (4, 2, 3, 2), (4,))
def convolutions(x, w, b):
    return [
        F.conv2d(x, w, b, stride=2, padding=(1, 0), groups=2),
        F.conv2d(x[0, :2], w, padding="same", dilation=(2, 1)),
        F.conv2d(x, w[:, :1], groups=4),
        F.conv1d(x[:, :2, 0], w[..., 0], b, padding=2),
        F.conv3d(x[:, None], w[:, None], b),
        F.conv_transpose2d(x, w, b, 2, 1, output_padding=1, groups=2),
    ]


@family((1, 2, 7, 6))
def pools(x):
    return [
        F.max_pool2d(x, 3, 2, 1),
        F.max_pool2d(x, 2, ceil_mode=True, return_indices=True),
        F.max_pool1d(x[0], 2, 1, dilation=2),
        F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
        F.avg_pool2d(x[0], (3, 2), 1, 1, count_include_pad=False),
        F.avg_pool3d(x, 2),
        F.adaptive_avg_pool2d(x, (3, 4)),
        F.adaptive_avg_pool1d(x[0], 1),
        F.adaptive_max_pool2d(x, (1, 3)),
    ]


@family((3, 4, 5), torch.tensor([[2, 0], [1, 1]]))
def gathers(x, i):
    return [
        [x[i], x[:, i], x[i, :, i[0]], x[:, i[0], -1 - i], x[..., i.int()]],
        [F.embedding(i, x[0]), x.index_select(2, i[0]), x[0].gather(1, i), x.take(i)],
        x.take_along_dim(i[:1, :, None], 1),
        F.one_hot(i, 4),
    ]


@family((3, 4), torch.tensor([2, 0]), torch.tensor([True, False, True]))
def scatters(x, i, mask):
    twice, rows = i.repeat(2), x[:2] * 10
    changes = [
        lambda y: y.index_put_((i,), rows),
        lambda y: y.index_put_((twice, twice), x[0], accumulate=True),
        lambda y: y.__setitem__((slice(None), i), x[:, :1]),
        lambda y: y.__setitem__(x > 0, 0.5),
        lambda y: y.__setitem__(mask, x[1]),
        lambda y: y.index_copy_(0, i, rows),
        lambda y: y.index_add_(1, twice, x, alpha=2),
        lambda y: y.index_fill_(1, i, -1),
        lambda y: y.scatter_(1, i[:, None], x),
        lambda y: y.scatter_(0, i[None], 3.0),
        lambda y: y.scatter_add_(1, twice[None], x),
    ]
    return [
        [mutated(x, change)[0] for change in changes],
        x.index_put((mask,), rows),
        x.masked_scatter(x > 0, x.t()),
        x.slice_scatter(rows, 0, 0, 3, 2),
        x.select_scatter(x[:, 0], 1, -1),
        x.diagonal_scatter(x[:, 0], 1),
    ]


@family((1, 4, 3, 5))
def copies(x):
    plane, wide = x[0, 0], x.reshape(6, 10)
    return [
        [torch.cat([x, -x[:, :1]], 1), torch.stack([plane, -plane], -1)],
        [torch.hstack([plane, plane]), torch.vstack([plane, plane[0]])],
        F.pad(x, (1, -2, 0, 1), value=3),
        [F.pad(x, (2, 1, 1, 2), mode) for mode in ("reflect", "replicate", "circular")],
        [plane.repeat(2, 1, 3), plane.tile(2), plane.repeat_interleave(2)],
        [x.flip(1, 3), x.roll((1, -2), (2, 3)), plane.t().roll(4)],
        [x.diff(), plane.diff(dim=0, prepend=plane[:1], append=plane)],
        [wide.tril(), wide.t().tril(2), wide.triu(1), x.triu(-1), wide.tril(-7)],
        [
            F.pixel_unshuffle(-F.pixel_shuffle(x, 2), 2),
            F.interpolate(x, scale_factor=2),
        ],
    ]


@family((2, 3))
def factories(x):
    return [
        [torch.zeros(2), torch.ones(2, dtype=torch.bool), torch.full((2,), -INF)],
        [torch.arange(5), torch.arange(7, -3, -3), torch.arange(0.5, 2, 0.25)],
        [torch.linspace(-1, 2, 7), torch.eye(2, 3), torch.tensor([1.0, 2.0]).add_(1)],
        [torch.full_like(x.t(), 3), x.new_ones(2), torch.empty(3).copy_(x[0])],
    ]
