import pytest
import torch
import torch.nn.functional as F
from harness import FORMS, Function, check, export
from operators import FAMILIES, aten, mutated


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", FAMILIES)
def test_family(name, form, tmp_path):
    function, inputs = FAMILIES[name]
    check(function, inputs(), form, tmp_path)


@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [(torch.bfloat16, 3e-2), (torch.float16, 4e-3), (torch.float64, 1e-12)],
)
@pytest.mark.parametrize(
    "name", ["activations", "norms", "products", "attention", "convolutions", "copies"]
)
def test_other_float_types(name, dtype, tolerance, tmp_path):
    function, inputs = FAMILIES[name]
    check(function, [x.to(dtype) for x in inputs()], "raw", tmp_path, tolerance)


@pytest.mark.parametrize("name", ["unary", "reductions", "norms", "pools", "copies"])
def test_inputs_with_reversed_strides(name, tmp_path):
    function, inputs = FAMILIES[name]

    def relaid(x):
        order = list(reversed(range(x.dim())))
        return x.permute(order).contiguous().permute(order)

    check(lambda *xs: function(*map(relaid, xs)), inputs(), "raw", tmp_path)


@pytest.mark.parametrize("dim", [0, 1, 2, -1])
def test_weight_norm(dim, tmp_path):
    v = torch.randn(3, 4, 5)
    g = torch.norm_except_dim(torch.randn(3, 4, 5), 2, dim)
    check(lambda v, g: [torch._weight_norm(v, g, dim)], [v, g], "raw", tmp_path)


def test_flash_attention_for_cpu(tmp_path):
    def attend(q, mask):
        flash = aten._scaled_dot_product_flash_attention_for_cpu
        return flash(q, -q, q, is_causal=True), flash(q, q, q, attn_mask=mask)

    check(attend, [torch.randn(2, 3, 5, 8), torch.randn(5, 5)], "raw", tmp_path)


def test_every_triangle(tmp_path):
    def triangles(x):
        sizes = [(1, 1), (7, 7), (8, 8), (13, 5), (6, 13), (13, 13)]
        diagonals = (-20, -3, 0, 1, 6)
        return [x[:r, :c].tril(d) for r, c in sizes for d in diagonals], x.triu(2)

    check(triangles, [torch.randn(13, 13)], "raw", tmp_path)


def test_evaluated_dropout_is_a_view(tmp_path):
    def function(x):
        return mutated(x, lambda y: F.dropout(y, training=False).add_(1))

    check(function, [torch.randn(3)], "raw", tmp_path)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("length", [1, 6, 11])
def test_dynamic_length(form, length, tmp_path):
    def function(x):
        n = x.shape[0]
        return x.t().reshape(-1) * n**-0.5, x[-1], torch.ones(n, n).tril() @ x, 2 * n

    shapes = {"inputs": ({0: torch.export.Dim("n")},)}
    program = export(
        Function(function), [torch.randn(4, 3)], form, dynamic_shapes=shapes
    )
    flags = ["--dim", f"inputs_0.0={length}"]
    check(function, [torch.randn(length, 3)], form, tmp_path, 1e-5, flags, program)
