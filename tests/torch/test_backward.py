"""Each loss and backward operator, as autograd calls it."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from harness import Function, check, export
from operators import aten
from torch.fx.experimental.proxy_tensor import make_fx

IMAGES = (2, 4, 7, 6)
REDUCTIONS = ("none", "mean", "sum")


def at_kinks(function):
    """Also at the points where activations have no derivative."""
    return function, torch.cat([3 * torch.randn(20), torch.arange(-7.0, 7.0) / 2])


def activations():
    plain = F.relu, F.relu6, F.gelu, F.silu, F.mish, F.selu, F.glu, F.logsigmoid
    plain += torch.tanh, torch.sigmoid, F.hardtanh, F.hardswish, F.hardsigmoid
    plain += F.hardshrink, F.softshrink, F.leaky_relu
    yield from map(at_kinks, plain)
    yield at_kinks(partial(F.gelu, approximate="tanh"))
    yield at_kinks(partial(F.threshold, threshold=0.5, value=2))
    yield at_kinks(partial(F.softplus, beta=2, threshold=3))
    yield at_kinks(partial(F.celu, alpha=0.7))
    yield at_kinks(lambda x: F.elu_(x.clone(), 1.3))
    yield at_kinks(lambda x: torch.logit(x / 4, 0.1))
    yield F.prelu, IMAGES, (4,)
    yield lambda x: aten.native_dropout_backward(x, x > 0, 1.25), (9,)
    for dim in (0, 1, -1):
        yield partial(F.softmax, dim=dim), IMAGES
        yield partial(F.log_softmax, dim=dim), IMAGES


def places():
    ids = torch.tensor([[1, 3, 1], [0, 1, 2]])
    yield lambda x: x[:, 1:3] + x[:, :2] * x[:, -2:] * x[:, 1::2], IMAGES
    yield lambda x: x[1, :, -1], IMAGES
    yield lambda x: x.diagonal(1, 2, 3), IMAGES
    yield lambda x, i: x[i], (5, 4), ids
    yield lambda x, i: x.gather(1, i), (2, 4), ids
    yield lambda x, i: x.index_select(1, i[0]), (2, 4), ids
    for options in ({}, {"padding_idx": 3}, {"scale_grad_by_freq": True}):
        yield partial(F.embedding, **options), ids, (5, 4)
    for mode in ("nearest", "nearest-exact"):
        yield partial(F.interpolate, scale_factor=(2, 3), mode=mode), IMAGES


def norms():
    def batch_norm(x, mean, variance, *affine, training):
        statistics = mean.detach().clone(), variance.detach().exp()
        y = F.batch_norm(x, *statistics, *affine, training=training)
        return y + mean.sum() + variance.sum()

    yield lambda x, w, b: F.layer_norm(x, (7, 6), w, b), IMAGES, (7, 6), (7, 6)
    yield lambda x: F.layer_norm(x.mT, (7,)), IMAGES
    yield lambda w, x: F.layer_norm(x.to(w), (3,), w), (3,), torch.randint(9, (4, 3))
    yield lambda x, w: F.rms_norm(x, (6,), w), IMAGES, (6,)
    yield lambda x, w, b: F.group_norm(x, 2, w, b), IMAGES, (4,), (4,)
    yield lambda x: F.group_norm(x, 4), IMAGES
    yield lambda x, w: F.instance_norm(x, weight=w), IMAGES, (4,)
    for training in (True, False):
        yield partial(batch_norm, training=training), IMAGES, *[(4,)] * 4
        yield partial(batch_norm, training=training), (5, 4), (4,), (4,)


def convolutions():
    for options in (
        {},
        {"stride": 2, "padding": 1},
        {"stride": (3, 2), "dilation": (2, 1), "padding": (0, 2)},
    ):
        yield partial(F.conv2d, **options), IMAGES, (3, 4, 3, 2), (3,)
        yield partial(F.conv2d, groups=2, **options), IMAGES, (6, 2, 2, 3)
        yield partial(F.conv2d, groups=40, **options), (2, 40, 7, 6), (80, 1, 3, 3)
        yield partial(F.conv_transpose2d, groups=2, **options), IMAGES, (4, 3, 3, 2)
    yield partial(F.conv2d, stride=2), IMAGES, (3, 4, 1, 1)
    yield partial(F.conv2d, groups=33), (2, 66, 4, 4), (33, 2, 2, 2)
    yield partial(F.conv1d, stride=3), (2, 3, 11), (4, 3, 4), (4,)
    yield partial(F.conv3d, padding=1), (1, 2, 3, 4, 5), (3, 2, 2, 3, 2)
    for options in ({"stride": 3}, {"dilation": 3}, {"stride": 3, "padding": 1}):
        spread = partial(F.conv_transpose2d, output_padding=2, **options)
        yield spread, IMAGES, (4, 2, 3, 3), (2,)
    yield lambda w, x: F.conv2d(x.to(w), w), (3, 4, 3, 3), torch.randint(9, IMAGES)
    yield lambda x, w: F.conv2d(x, w.to(x)), IMAGES, torch.randint(9, (3, 4, 3, 3))


def pools():
    for pool in (F.max_pool2d, F.avg_pool2d):
        yield partial(pool, kernel_size=2), IMAGES[1:]
        yield partial(pool, kernel_size=3, stride=2, padding=1, ceil_mode=True), IMAGES
    yield lambda x: F.max_pool2d(x.permute(0, 3, 1, 2), 2, 1, dilation=2), IMAGES
    yield lambda x: F.avg_pool2d(x, 3, 2, 1, count_include_pad=False), IMAGES
    yield lambda x: F.adaptive_avg_pool2d(x, (3, 4)), IMAGES
    yield lambda x: F.adaptive_max_pool2d(x, (1, 3)), IMAGES
    yield lambda x: F.max_pool1d(x, 3, 2), IMAGES[1:]
    for pool in (F.max_pool3d, F.avg_pool3d, F.adaptive_avg_pool3d):
        yield lambda x, pool=pool: pool(x.float(), 2).to(x), (2, *IMAGES)


def attention():
    attend = F.scaled_dot_product_attention
    q, k, grouped = (2, 4, 5, 8), (2, 4, 7, 8), (2, 2, 7, 8)
    yield partial(attend, scale=0.2), q, k, k
    yield partial(attend, is_causal=True), q, k, k
    yield partial(attend, enable_gqa=True), q, grouped, grouped
    yield attend, q, k, k, torch.rand(5, 7) > 0.4


def class_losses(loss):
    rows, pixels = torch.tensor([1, 3, 0, 3, 2]), torch.randint(4, (2, 7, 6))
    for reduction in REDUCTIONS:
        plain = partial(loss, reduction=reduction)

        def weighted(x, target, weight, plain=plain):
            return plain(x, target, weight.to(x), ignore_index=3)

        for shape, target in (((5, 4), rows), (IMAGES, pixels), ((4,), rows[0])):
            yield plain, shape, target.where(target != 0, -100)
            yield weighted, shape, target, torch.tensor([2, 3, 5, 7])


def losses():
    def binary(x, target, **options):
        weight = x.detach().abs()
        return F.binary_cross_entropy(x.sigmoid(), target.to(x), weight, **options)

    def logits(x, target, **options):
        weights = {"weight": x.detach().abs(), "pos_weight": x[0].detach().exp()}
        loss = F.binary_cross_entropy_with_logits
        return loss(x, target.to(x), **weights, **options)

    # Terms of one sign: PyTorch's bf16 sums are too coarse for any that cancel.
    def likelihood(x, *arguments, **options):
        return F.nll_loss(-x.abs(), *arguments, **options)

    yield from class_losses(likelihood)
    smoothed = partial(F.cross_entropy, label_smoothing=0.1)
    yield smoothed, (3, 4), torch.tensor([1, -100, 3])
    for reduction in REDUCTIONS:
        for loss in (
            F.mse_loss,
            F.l1_loss,
            partial(F.smooth_l1_loss, beta=0.7),
            partial(F.huber_loss, delta=0.7),
        ):
            yield partial(loss, reduction=reduction), (5, 4), (5, 4)
        for loss in (binary, logits):
            yield partial(loss, reduction=reduction), (5, 4), torch.randint(2, (5, 4))


def gather(cases, dtype, apply):
    """One function that makes every call, and its inputs."""
    torch.manual_seed(0)
    calls, inputs = [], []
    for function, *arguments in cases():
        calls.append((function, slice(len(inputs), len(inputs) + len(arguments))))
        inputs += [x if torch.is_tensor(x) else torch.randn(x) for x in arguments]

    def call_all(*tensors):
        return [y for f, part in calls for y in apply(f, tensors[part])]

    return call_all, [
        x.to(dtype) if x.is_floating_point() else x.clone() for x in inputs
    ]


def with_gradients(function, inputs):
    inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    y = function(*inputs)
    uneven = torch.arange(1, y.numel() + 1).double().sin().to(y).view(y.shape)
    return y, *torch.autograd.grad(y, [x for x in inputs if x.requires_grad], uneven)


@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [(torch.float32, 2e-5), (torch.float64, 1e-6), (torch.bfloat16, 6e-2)],
    ids=["f32", "f64", "bf16"],
)
@pytest.mark.parametrize(
    "cases", [activations, places, norms, convolutions, pools, attention, losses]
)
def test_gradients(cases, dtype, tolerance, tmp_path):
    if cases is attention and dtype == torch.float64:
        pytest.skip("attention with an f64 log-sum-exp is opaque")
    call_all, inputs = gather(cases, dtype, with_gradients)
    traced = make_fx(call_all)(*inputs)
    check(traced, inputs, "raw", tmp_path, tolerance)


def test_losses_as_exported(tmp_path):
    def cases():
        yield from losses()
        yield from class_losses(F.cross_entropy)
        yield F.cross_entropy, 3 * torch.randn(70, 1000) - 100, torch.arange(70)

    call_all, inputs = gather(cases, torch.float32, lambda f, xs: [f(*xs)])
    check(call_all, inputs, "raw", tmp_path)


def test_fused_rms_norm_backward(tmp_path):
    def reference(g, x, w):
        x, w = (t.detach().requires_grad_() for t in (x, w))
        with torch.enable_grad():
            return torch.autograd.grad(F.rms_norm(x, (6,), w, 1e-5), (x, w), g)

    def fused(g, x, w):
        rstd = (x.square().mean(-1, keepdim=True) + 1e-5).rsqrt()
        return aten._fused_rms_norm_backward(g, x, [6], rstd, w, [True, True])

    inputs = [torch.randn(shape) for shape in (IMAGES, IMAGES, (6,))]
    program = export(Function(fused), [x.to("meta") for x in inputs], "raw")
    check(reference, inputs, "raw", tmp_path, program=program)


def flash(g, *qkv):
    y, *saved, _ = aten._scaled_dot_product_flash_attention(*qkv, 0.0, True)
    backward = aten._scaled_dot_product_flash_attention_backward
    return y, *backward(g, *qkv, y, *saved[:5], 0.0, True, *saved[5:])


def efficient(g, *qkv):
    saved = aten._scaled_dot_product_efficient_attention(*qkv, None, True, 0.0, True)
    backward = aten._scaled_dot_product_efficient_attention_backward
    wanted = [True, True, True, False]
    return saved[0], *backward(g, *qkv, None, *saved, 0.0, wanted, True)[:3]


def cudnn(g, *qkv):
    saved = aten._scaled_dot_product_cudnn_attention(*qkv, None, True, 0.0, True)
    backward = aten._scaled_dot_product_cudnn_attention_backward
    rest = *saved[:2], *saved[6:8], None, *saved[2:6]
    return saved[0], *backward(g, *qkv, *rest, 0.0, True)


@pytest.mark.parametrize("kernel", [flash, efficient, cudnn])
def test_attention_traced_for_a_gpu(kernel, tmp_path):
    def reference(g, *qkv):
        qkv = [x.detach().requires_grad_() for x in qkv]
        with torch.enable_grad():
            y = F.scaled_dot_product_attention(*qkv, is_causal=True)
            return y, *torch.autograd.grad(y, qkv, g)

    inputs = [torch.randn(2, 3, 5, 8) for _ in range(4)]
    program = export(Function(kernel), [x.to("meta") for x in inputs], "raw")
    check(reference, inputs, "raw", tmp_path, program=program)
