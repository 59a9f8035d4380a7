"""The .pt2 and ONNX readers, held against one another on the same inputs."""

import itertools
import math

from aten_writer import FLOAT, LONG, Name, aten, write_pt2
from onnx_writer import F32, I64, OnnxTest, graph, info, ints, model, node, tensor

A, B, C, D = map(Name, "abcd")
INF, NAN = math.inf, math.nan
# Around where exp overflows, squares overflow or vanish, and domains end.
SIZES = [0, 1e-40, 1e-20, 1e-7, 0.5, 1, 1 + 2**-23, 3, 20.5, 89, 90, 1e20, 3e38, INF]
EXTREMES = [sign * size for size in SIZES for sign in (1, -1)] + [NAN]


def wavy(*shape):
    """An input of distinct values between -2 and 2."""
    count = math.prod(shape)
    return F32, shape, [2 * math.sin(1.7 * i + count) for i in range(count)]


def floats(shape, *values):
    return F32, shape, list(values)


def indices(shape, *values):
    return I64, shape, list(values)


class ReadersTest(OnnxTest):
    def agree(
        self, pytorch, onnx, inputs, shape, constants=(), between=None, indices=None
    ):
        """Runs both, which make `y` from `a`, `b` and so on; returns its values."""
        named = dict(zip("abcd", inputs, strict=False))
        tensors = {k: (FLOAT if v[0] == F32 else LONG, v[1]) for k, v in named.items()}
        for name, extents in {**(between or {}), "y": shape}.items():
            tensors[name] = FLOAT, extents
        tensors |= {name: (LONG, extents) for name, extents in (indices or {}).items()}
        nodes = pytorch if isinstance(pytorch, list) else [pytorch]
        exported = write_pt2(self.tmp / "m.pt2", list(named), nodes, "y", tensors)
        infos = [info(name, x[1], x[0]) for name, x in named.items()]
        converted = model(graph(infos, [onnx], "y", constants), opset=23)
        (first,) = self.outputs(exported, *inputs)
        (second,) = self.outputs(converted, *inputs)
        self.assertEqual(len(first), math.prod(shape))
        self.assert_same(first, second)
        return first

    def assert_same(self, got, wanted):
        for place, (x, y) in enumerate(zip(got, wanted, strict=True)):
            same = math.isclose(x, y, rel_tol=1e-5, abs_tol=1e-6 * (abs(y) > 1e-5))
            both_nan = math.isnan(x) and math.isnan(y)
            self.assertTrue(same or both_nan, f"{x} and {y} at {place}")

    def test_functions_of_extreme_values(self):
        same = (
            "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Celu Cos Cosh Elu Erf Exp Floor "
            "Gelu HardSwish Log Mish Neg Reciprocal Relu Round Selu Sigmoid Sin Sinh "
            "Softplus Sqrt Tan Tanh"
        )
        names = {op: op.lower() for op in same.split()}
        names |= {"LeakyRelu": "leaky_relu", "Swish": "silu", "Shrink": "hardshrink"}
        shape = [len(EXTREMES)]
        for op, name in names.items():
            # PyTorch's hardshrink keeps a NaN, and the standard's Shrink does not.
            values = [*EXTREMES[:-1], 0] if op == "Shrink" else EXTREMES
            with self.subTest(op):
                y = self.agree(
                    aten(name, "y", self=A),
                    node(op, "a", "y"),
                    [floats(shape, *values)],
                    shape,
                )
                if op == "Cosh":
                    self.assert_same([y[EXTREMES.index(-89)]], [math.cosh(89)])

    def test_functions_of_two_extreme_values(self):
        count = len(EXTREMES)
        inputs = [floats([count, 1], *EXTREMES), floats([count], *EXTREMES)]
        for name, op, attributes in (
            ("add.Tensor", "Add", {}),
            ("div.Tensor", "Div", {}),
            ("pow.Tensor_Tensor", "Pow", {}),
            ("maximum", "Max", {}),
            ("minimum", "Min", {}),
            ("fmod.Tensor", "Mod", {"fmod": 1}),
        ):
            with self.subTest(op):
                self.agree(
                    aten(name, "y", self=A, other=B),
                    node(op, "a b", "y", **attributes),
                    inputs,
                    [count, count],
                )

    def test_a_weight_norm_of_length_one(self):
        for dim, axis, lengths in ((0, 1, [3, 1]), (1, 0, [1, 3]), (-2, 1, [3, 1])):
            with self.subTest(dim):
                self.agree(
                    aten("_weight_norm", "y", v=A, g=B, dim=dim),
                    node("LpNormalization", "a", "y", axis=axis),
                    [wavy(3, 3), floats(lengths, 1, 1, 1)],
                    [3, 3],
                )

    def test_rows_of_extreme_values(self):
        pairs = list(itertools.product([-INF, -1e30, -1, 0, 100, INF, NAN], repeat=2))
        x = [floats([len(pairs), 2], *itertools.chain(*pairs))]
        for name, op in (
            ("logsumexp", "ReduceLogSumExp"),
            ("amax", "ReduceMax"),
            ("mean.dim", "ReduceMean"),
            ("linalg_vector_norm", "ReduceL2"),
        ):
            with self.subTest(op):
                y = self.agree(
                    aten(name, "y", self=A, dim=[1]),
                    node(op, "a axes", "y", keepdims=0),
                    x,
                    [len(pairs)],
                    [ints("axes", 1)],
                )
                if name == "logsumexp":
                    rows = (-INF, -INF), (100, 100), (INF, 0)
                    self.assert_same(
                        [y[pairs.index(row)] for row in rows],
                        [-INF, 100 + math.log(2), INF],
                    )
        for name, op in (("softmax.int", "Softmax"), ("log_softmax.int", "LogSoftmax")):
            with self.subTest(op):
                pytorch = aten(name, "y", self=A, dim=1)
                self.agree(pytorch, node(op, "a", "y"), x, x[0][1])

    def test_the_log_sum_exp_of_nothing(self):
        y = self.agree(
            aten("logsumexp", "y", self=A, dim=[1]),
            node("ReduceLogSumExp", "a axes", "y", keepdims=0),
            [floats([2, 0])],
            [2],
            [ints("axes", 1)],
        )
        self.assertEqual(y, [-INF, -INF])

    def test_pads(self):
        x = floats([1, 1, 4], 1, 2, 3, 4)
        for name, mode, before, after, wanted in (
            ("constant", "constant", 2, -1, [0, 0, 1, 2, 3]),
            ("reflect", "reflect", 3, 2, [4, 3, 2, 1, 2, 3, 4, 3, 2]),
            ("reflect", "reflect", -1, 2, [2, 3, 4, 3, 2]),
            ("replicate", "edge", 2, 1, [1, 1, 1, 2, 3, 4, 4]),
            ("circular", "wrap", 1, 4, [4, 1, 2, 3, 4, 1, 2, 3, 4]),
            ("circular", "wrap", 2, -1, [2, 3, 1, 2, 3]),
        ):
            with self.subTest(mode=mode, before=before):
                y = self.agree(
                    aten("pad", "y", self=A, pad=[before, after], mode=name),
                    node("Pad", "a pads", "y", mode=mode),
                    [x],
                    [1, 1, len(wanted)],
                    [ints("pads", 0, 0, before, 0, 0, after)],
                )
                self.assertEqual(y, wanted)

    def test_a_wrap_that_pytorch_leaves_undefined_stays_opaque(self):
        pad = aten("pad", "y", self=A, pad=[3, -2], mode="circular")
        tensors = {"a": (FLOAT, [1, 1, 4]), "y": (FLOAT, [1, 1, 5])}
        exported = write_pt2(self.tmp / "m.pt2", ["a"], [pad], "y", tensors)
        self.assertEqual(len(self.report("plan", exported)["opaque_operators"]), 1)

    def test_a_mask_that_cannot_broadcast_is_refused(self):
        shapes = {"a": [1, 2, 3, 4], "b": [1, 2, 5, 4], "c": [1, 2, 5, 4], "d": [2, 5]}
        inputs = [info(name, shape) for name, shape in shapes.items()]
        attention = node("Attention", "a b c d", "y", left_window_size=1)
        self.refused(model(graph(inputs, [attention], "y"), opset=25), "broadcast")

    def test_triangles_with_the_diagonal_known_or_not(self):
        x = floats([3, 5], *[NAN] * 15)
        for upper, k in itertools.product([0, 1], [-4, -1, 0, 2, 6]):
            pytorch = aten("triu" if upper else "tril", "y", self=A, diagonal=k)
            kept = [
                NAN if (j - i >= k if upper else j - i <= k) else 0
                for i in range(3)
                for j in range(5)
            ]
            for operands in ("a k", "a b"):
                with self.subTest(upper=upper, k=k, operands=operands):
                    y = self.agree(
                        pytorch,
                        node("Trilu", operands, "y", upper=upper),
                        [x, indices([], k)],
                        [3, 5],
                        [tensor("k", I64, [], [k])],
                    )
                    self.assert_same(y, kept)

    def test_operators_that_move_elements(self):
        at = indices([2, 2], 2, 0, 1, 2)
        for pytorch, onnx, inputs, shape in (
            (
                aten("cat", "y", tensors=[A, B, C], dim=-1),
                node("Concat", "a b c", "y", axis=-1),
                [wavy(2, 3), wavy(2, 0), wavy(2, 1)],
                [2, 4],
            ),
            (
                aten("repeat", "y", self=A, repeats=[2, 3]),
                node("Tile", "a times", "y"),
                [wavy(2, 3)],
                [4, 9],
            ),
            (
                aten("pixel_shuffle", "y", self=A, upscale_factor=2),
                node("DepthToSpace", "a", "y", blocksize=2, mode="CRD"),
                [wavy(1, 8, 2, 3)],
                [1, 2, 4, 6],
            ),
            (
                aten("embedding", "y", weight=A, indices=B),
                node("Gather", "a b", "y"),
                [wavy(3, 4), at],
                [2, 2, 4],
            ),
            (
                aten("gather", "y", self=A, dim=1, index=B),
                node("GatherElements", "a b", "y", axis=1),
                [wavy(3, 3), at],
                [2, 2],
            ),
            (
                aten("scatter_add", "y", self=A, dim=0, index=B, src=C),
                node("ScatterElements", "a b c", "y", reduction="add"),
                [wavy(3, 2), at, wavy(2, 2)],
                [3, 2],
            ),
        ):
            with self.subTest(pytorch["target"]):
                self.agree(pytorch, onnx, inputs, shape, [ints("times", 2, 3)])

    def test_products_windows_and_norms(self):
        affine = {"weight": B, "bias": C}
        for pytorch, onnx, inputs, shape in (
            (
                aten("matmul", "y", self=A, other=B),
                node("MatMul", "a b", "y"),
                [wavy(3), wavy(2, 3, 4)],
                [2, 4],
            ),
            (
                aten("addmm", "y", self=C, mat1=A, mat2=B, beta=0.0, alpha=2.0),
                node("Gemm", "a b c", "y", alpha=2.0, beta=0.0),
                [wavy(2, 3), wavy(3, 2), floats([2], NAN, INF)],
                [2, 2],
            ),
            (
                aten("conv1d", "y", input=A, **affine, stride=2, padding=1, groups=2),
                node("Conv", "a b c", "y", strides=[2], pads=[1, 1], group=2),
                [wavy(1, 4, 7), wavy(2, 2, 3), wavy(2)],
                [1, 2, 4],
            ),
            (
                aten("conv_transpose1d", "y", input=A, **affine, stride=2),
                node("ConvTranspose", "a b c", "y", strides=[2]),
                [wavy(1, 2, 3), wavy(2, 3, 3), wavy(3)],
                [1, 3, 7],
            ),
            (
                aten("max_pool1d", "y", self=A, kernel_size=2, ceil_mode=True),
                node("MaxPool", "a", "y", kernel_shape=[2], strides=[2], ceil_mode=1),
                [floats([1, 1, 5], -INF, -INF, NAN, 1, 2)],
                [1, 1, 3],
            ),
            (
                aten("layer_norm", "y", input=A, normalized_shape=[3], **affine),
                node("LayerNormalization", "a b c", "y"),
                [floats([3, 3], 5, 5, 5, 1e18, 0, 1, 1, INF, 2), wavy(3), wavy(3)],
                [3, 3],
            ),
            (
                aten("rms_norm", "y", input=A, normalized_shape=3, weight=B, eps=0.5),
                node("RMSNormalization", "a b", "y", epsilon=0.5),
                [floats([2, 3], 0, 0, 0, 1, -2, 3), wavy(3)],
                [2, 3],
            ),
            (
                aten("group_norm", "y", input=A, num_groups=2, **affine),
                node("GroupNormalization", "a b c", "y", num_groups=2),
                [wavy(2, 4, 3), wavy(4), wavy(4)],
                [2, 4, 3],
            ),
        ):
            with self.subTest(pytorch["target"]):
                self.agree(pytorch, onnx, inputs, shape)

    def test_attention(self):
        heads = [wavy(1, 4, 2, 3), wavy(1, 2, 3, 3), wavy(1, 2, 3, 5)]
        hides_a_row = floats([2, 3], 0, -INF, 1, -INF, -INF, -INF)
        for extra, operands, attributes in (
            ({}, "a b c", {}),
            (
                {"is_causal": True, "scale": 50.0},
                "a b c",
                {"is_causal": 1, "scale": 50.0},
            ),
            ({"attn_mask": D}, "a b c d", {}),
        ):
            with self.subTest(extra):
                arguments = {"query": A, "key": B, "value": C, **extra}
                self.agree(
                    aten("scaled_dot_product_attention", "y", **arguments),
                    node("Attention", operands, "y", **attributes),
                    [*heads, hides_a_row],
                    [1, 4, 2, 5],
                )

    def test_top_k_counts_nan_as_the_largest(self):
        x = [floats([5, 2], 3, 0, NAN, -INF, 1, 0, 3, 7, INF, -1)]
        for largest, wanted in (
            (True, [NAN, 7, INF, 0, 3, 0]),
            (False, [1, -INF, 3, -1, 3, 0]),
        ):
            with self.subTest(largest):
                pytorch = aten("topk", "y", self=A, k=3, dim=0, largest=largest)
                pytorch["outputs"].append({"as_tensor": {"name": "i"}})
                onnx = node("TopK", "a k", "y i", axis=0, largest=int(largest))
                y = self.agree(
                    pytorch, onnx, x, [3, 2], [ints("k", 3)], indices={"i": [3, 2]}
                )
                self.assert_same(y, wanted)

    def test_rope_as_transformers_writes_it(self):
        half, whole = [1, 2, 3, 2], [1, 2, 3, 4]
        low, high, minus, turned, cos, sin, p, q = map(Name, "lhmtvwpq")
        self.agree(
            [
                aten("slice.Tensor", "l", self=A, dim=3, start=0, end=2),
                aten("slice.Tensor", "h", self=A, dim=3, start=2, end=4),
                aten("neg", "m", self=high),
                aten("cat", "t", tensors=[minus, low], dim=3),
                aten("cat", "v", tensors=[B, B], dim=2),
                aten("cat", "w", tensors=[C, C], dim=2),
                aten("mul.Tensor", "p", self=A, other=cos),
                aten("mul.Tensor", "q", self=turned, other=sin),
                aten("add.Tensor", "y", self=p, other=q),
            ],
            node("RotaryEmbedding", "a b c", "y"),
            [wavy(*whole), wavy(1, 3, 2), floats([1, 3, 2], 0, 1, -1, 0.5, 0.2, -0.7)],
            whole,
            between=dict.fromkeys("lhm", half)
            | dict.fromkeys("tpq", whole)
            | dict.fromkeys("vw", (1, 3, 4)),
        )
