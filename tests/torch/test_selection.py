"""Resizing, sorting, adaptive maximums and non-maximum suppression."""

import random
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision
from harness import FORMS, Function, check, export, run

MODES = {"linear": [1], "bilinear": [2], "trilinear": [3], "bicubic": [2]}
MODES |= {"nearest": [1, 2, 3], "nearest-exact": [1, 2, 3]}


def random_resize(draw, mode):
    """A call, and the shape of its input."""
    extents = [draw.randint(2, 19) for _ in range(draw.choice(MODES[mode]))]
    options = {"mode": mode}
    if draw.random() < 0.5:
        options["size"] = [draw.randint(1, 40) for _ in extents]
    else:
        factors = [0.5, 0.6, 0.75, 1, 1.3, 1.5, 2, 2.7, 3]
        options["scale_factor"] = [float(draw.choice(factors)) for _ in extents]
    if "nearest" not in mode:
        options["align_corners"] = draw.random() < 0.5
        options["antialias"] = mode.startswith("bi") and draw.random() < 0.3
    return partial(F.interpolate, **options), (2, draw.choice([1, 5]), *extents)


def check_each(calls, inputs, *options):
    def call_all(*xs):
        return [call(x) for call, x in zip(calls, xs, strict=True)]

    check(call_all, inputs, *options)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("mode", MODES)
def test_random_resizes(mode, form, tmp_path):
    draw = random.Random(0)
    torch.manual_seed(0)
    calls, shapes = zip(*(random_resize(draw, mode) for _ in range(8)), strict=True)
    check_each(calls, [torch.randn(shape) for shape in shapes], form, tmp_path)


@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [(torch.bfloat16, 3e-2), (torch.float16, 4e-3), (torch.float64, 1e-12)],
)
def test_resizes_of_other_types(dtype, tolerance, tmp_path):
    def resize(x):
        return [F.interpolate(x, (31, 4), mode=m) for m in ("bilinear", "bicubic")]

    check(resize, [torch.randn(1, 2, 7, 9).to(dtype)], "raw", tmp_path, tolerance)


def test_nan_and_infinity_spread_as_in_pytorch(tmp_path):
    def resize(x):
        return [
            F.interpolate(x, (17, 25), mode=mode, align_corners=corners)
            for mode in ("bilinear", "bicubic")
            for corners in (False, True)
        ]

    x = torch.randn(1, 3, 9, 7)
    x[0, 0, 1, 1], x[0, 1, 4, 3], x[0, 2, 8, 6] = torch.nan, torch.inf, -torch.inf
    check(resize, [x], "raw", tmp_path)


def test_segmentation_model(tmp_path):
    model = torchvision.models.segmentation.lraspp_mobilenet_v3_large(
        weights_backbone=None
    )
    # With its initial statistics, the signal would fade before the resizes.
    x = torch.randn(2, 3, 72, 90)
    torch.optim.swa_utils.update_bn([x], model)
    check(model.eval(), [x[:1]], "raw", tmp_path, 1e-4)


@pytest.mark.parametrize("form", FORMS)
def test_sorts(form, tmp_path):
    def sorts(x, ties):
        return [
            [x.sort(), x.sort(0, True), x.argsort(1), x.msort(), x[0, 0, 0].sort()],
            [x.kthvalue(2), x.kthvalue(3, 0, True), x[:, :0].sort(1)],
            [ties.sort(stable=True, descending=down) for down in (False, True)],
            ties.int().argsort(stable=True, dim=0, descending=True),
        ]

    x = torch.randn(3, 4, 5)
    x[1, 2, 3] = torch.nan
    check(sorts, [x, torch.randn(6, 40).round()], form, tmp_path)


@pytest.mark.parametrize("form", FORMS)
def test_adaptive_maximums_that_do_not_divide(form, tmp_path):
    def pools(x):
        return [
            F.adaptive_max_pool1d(x[0], 4, return_indices=True),
            F.adaptive_max_pool2d(x, (3, 5), return_indices=True),
            F.adaptive_max_pool2d(x[0], (9, 4)),
            F.adaptive_max_pool3d(x, (2, 4, 3), return_indices=True),
        ]

    check(pools, [torch.randn(2, 3, 7, 10).round()], form, tmp_path)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("overlap", [0.0, 0.2, 0.5])
def test_nms_is_padded_to_its_bound(overlap, form, tmp_path):
    torch.manual_seed(0)
    low = torch.randint(12, (60, 2)).float()
    boxes = torch.cat([low, low + torch.randint(7, (60, 2))], 1)
    inputs = [boxes, torch.randn(60).round(decimals=1)]
    nms = Function(lambda *xs: torchvision.ops.nms(*xs, overlap))
    kept = nms(*inputs).tolist()
    program = export(nms, inputs, form)
    (symbol,) = program.range_constraints
    for bound in (len(kept), 70):
        y = run(program, inputs, tmp_path, f"--dim={symbol}={bound}")[0]
        np.testing.assert_array_equal(y, kept + [-1] * (bound - len(kept)))
    with pytest.raises(AssertionError, match="keeps more than"):
        run(program, inputs, tmp_path, f"--dim={symbol}={len(kept) - 1}")


@pytest.mark.parametrize("form", FORMS)
def test_what_is_computed_from_kept_boxes_is_padded_too(form, tmp_path):
    def detect(boxes, scores, labels):
        keep = torchvision.ops.nms(boxes, scores, 0.2)
        columns = [boxes[keep] * 2, scores[keep, None], labels[keep].float()[:, None]]
        return (
            torch.cat(columns, 1),
            boxes.index_select(0, keep)[:, 1],
            scores[keep[:5]],
        )

    torch.manual_seed(0)
    low = torch.rand(30, 2) * 8
    inputs = [torch.cat([low, low + 4], 1), torch.rand(30), torch.arange(30)]
    program = export(Function(detect), inputs, form)
    # Some versions of PyTorch give the slice a symbol of its own.
    bounds = zip(program.range_constraints, (30, 5), strict=False)
    found = run(program, inputs, tmp_path, *(f"--dim={s}={n}" for s, n in bounds))
    for i, wanted in enumerate(detect(*inputs)):
        np.testing.assert_array_equal(found[i][: len(wanted)], wanted)
        assert (found[i][len(wanted) :] == -1).all()
