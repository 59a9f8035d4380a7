"""ONNX's operators that do arithmetic, against their definitions."""

import math
import random
from itertools import chain

from onnx_writer import F32, I8, I64, OnnxTest, graph, info, ints, model, node, tensor


def noise(*shape):
    count = math.prod(shape)
    generator = random.Random(count)
    return F32, shape, [generator.randint(-64, 64) / 32 for _ in range(count)]


def rows(values, length):
    return [values[i : i + length] for i in range(0, len(values), length)]


def softmax(row):
    total = sum(map(math.exp, row))
    return [math.exp(x) / total for x in row]


def dot(a, b):
    return sum(x * y for x, y in zip(a, b, strict=True))


def single(op, inputs, constants=(), outputs="y", opset=23, names=None, **attributes):
    """One node. Its inputs are x0, x1, ... and then the constant c."""
    ports = [info(f"x{i}", shape, dtype) for i, (dtype, shape, *_) in enumerate(inputs)]
    given = [f"x{i}" for i in range(len(inputs))] + ["c"] * len(constants)
    nodes = [node(op, names or " ".join(given), outputs, **attributes)]
    return model(graph(ports, nodes, outputs, constants), opset)


class ComputeTest(OnnxTest):
    def check(self, op, inputs, *expected, **options):
        actual = self.outputs(single(op, inputs, **options), *inputs)
        self.assertEqual(list(map(len, actual)), list(map(len, expected)))
        pairs = zip(chain(*actual), chain(*expected), strict=True)
        for pair in pairs:
            self.assertAlmostEqual(*pair, delta=1e-5 * max(1, abs(pair[1])), msg=op)

    def test_formulas_build_their_value_in_the_result(self):
        x = F32, [16], [i / 8 - 0.95 for i in range(16)]
        for op, formula in {
            "Asin": math.asin,
            "Acos": math.acos,
            "Softsign": lambda v: v / (1 + abs(v)),
            "HardSigmoid": lambda v: v / 5 + 0.5,
            "Selu": lambda v: 1.050701 * (v if v > 0 else 1.6732632 * math.expm1(v)),
        }.items():
            self.check(op, [x], list(map(formula, x[2])))
            self.assertEqual(self.planned(single(op, [x]))["as_given_bytes"], 2 * 64)

    def test_integers_divide_towards_zero_and_mod_takes_the_divisors_sign(self):
        inputs = [(I64, [4], [7, -7, 7, -7]), (I64, [4], [2, 2, -2, -2])]
        self.check("Div", inputs, [3, -3, -3, 3])
        self.check("Mod", inputs, [1, 1, -1, -1])
        self.check("Mod", inputs, [1, -1, 1, -1], fmod=1)

    def test_softmax_spans_the_later_axes_before_opset_13(self):
        x = noise(2, 3, 4)
        for opset, length in ((12, 12), (13, 4)):
            expected = [p for row in rows(x[2], length) for p in softmax(row)]
            self.check("Softmax", [x], expected, opset=opset)

    def test_axes_move_from_an_attribute_to_an_input(self):
        x = noise(3, 4)
        sums = list(map(sum, rows(x[2], 4)))
        self.check("ReduceSum", [x], sums, opset=11, axes=[-1])
        self.check("ReduceSum", [x], sums, constants=[ints("c", 1)])
        self.check("ReduceSum", [x], [sum(sums)])
        self.check("ReduceL1", [x], list(map(abs, x[2])), noop_with_empty_axes=1)

    def test_scans_and_searches_can_run_backwards(self):
        x = F32, [4], [1, 5, 5, 2]
        options = {"constants": [ints("c", 0)], "reverse": 1, "exclusive": 1}
        self.check("CumSum", [x], [12, 7, 2, 0], **options)
        self.check("ArgMax", [x], [2], select_last_index=1)

    def test_an_odd_pad_goes_where_auto_pad_says(self):
        inputs = [(F32, [1, 1, 3], [1, 2, 3]), (F32, [1, 1, 2], [10, 1])]
        self.check("Conv", inputs, [12, 23, 30], auto_pad="SAME_UPPER")
        self.check("Conv", inputs, [1, 12, 23], auto_pad="SAME_LOWER")
        self.check("ConvTranspose", inputs, [10, 21, 32], auto_pad="SAME_UPPER")
        self.check("ConvTranspose", inputs, [21, 32, 3], auto_pad="SAME_LOWER")

    def test_max_pool_indices_count_through_all_channels(self):
        x = F32, [1, 2, 3], [1, 4, 2, 9, 3, 5]
        window = {"kernel_shape": [2], "strides": [2], "ceil_mode": 1}
        self.check("MaxPool", [x], [4, 2, 9, 5], [1, 2, 3, 5], outputs="y i", **window)

    def test_causal_attention_follows_the_cache(self):
        q, k, v = noise(1, 1, 2, 4), noise(1, 1, 5, 4), noise(1, 1, 5, 3)
        expected = []
        for position, query in enumerate(rows(q[2], 4), 4):
            weights = softmax([dot(query, key) / 2 for key in rows(k[2], 4)[:position]])
            expected += [dot(weights, v[2][i::3][:position]) for i in range(3)]

        def tokens(x, start, end):
            width = x[1][3]
            return F32, [1, 1, end - start, width], x[2][start * width : end * width]

        inputs = [q, tokens(k, 3, 5), tokens(v, 3, 5), tokens(k, 0, 3), tokens(v, 0, 3)]
        options = {"names": "x0 x1 x2 - x3 x4", "outputs": "y k v", "is_causal": 1}
        self.check("Attention", inputs, expected, k[2], v[2], **options)

    def test_resize_interpolates_floats_and_not_wide_integers(self):
        x = F32, [1, 3], [1, 2, 3]
        options = {"constants": [tensor("c", F32, [2], [1, 2])], "names": "x0 - c"}
        self.check("Resize", [x], [1, 1, 2, 2, 3, 3], **options)
        self.check(
            "Resize", [x], [1, 1.25, 1.75, 2.25, 2.75, 3], mode="linear", **options
        )
        linear = single("Resize", [(I64, [1, 3])], mode="linear", **options)
        self.assertEqual(self.shapes(linear), [[1, 6]])
        self.assertEqual(self.planned(linear)["opaque_operators"][0]["name"], "Resize")

    def test_resize_of_bytes_truncates_if_linear_and_else_rounds_and_saturates(self):
        def check(values, expected, **options):
            sizes = [ints("c", 1, len(expected))]
            x = I8, [1, len(values)], values
            self.check(
                "Resize", [x], expected, constants=sizes, names="x0 - - c", **options
            )

        check([-7, 0, 7], [-7, -5, -1, 1, 5, 7], mode="linear")
        check([-7, 0, 7], [-7, -5, -2, 2, 5, 7], mode="linear", antialias=1)
        check([-128, 127], [-128, -70, 69, 127], mode="cubic")
        for value in (-128, 101, 127):
            check([value] * 7, [value] * 97, mode="linear")

    def test_planned_operators_need_no_value_info(self):
        self.assertEqual(self.shapes(single("Det", [(F32, [7, 3, 3])])), [[7]])
        source = single("TopK", [(F32, [4, 9]), (I64, [1])], outputs="y i")
        self.assertEqual(self.shapes(source), [[4, 9], [4, 9]])
        self.assertEqual(self.shapes(source, "--dim", "x1=3"), [[4, 3], [4, 3]])

    def test_wrong_shapes_and_attributes_are_named(self):
        image, weight = (F32, [1, 4, 8]), (F32, [2, 4, 3])
        for op, inputs, attributes, says in [
            ("MatMul", [image, weight], {}, "8 columns and its second 4 rows"),
            ("Add", [image, (I64, [8])], {}, "must have one type"),
            ("Conv", [image, weight], {"group": 0}, "into 0 parts"),
            ("Conv", [image, weight], {"strides": [0]}, "strides holds 0"),
            ("Conv", [image, weight], {"pads": [1]}, "pads has 1 values"),
            ("Conv", [image, weight], {"dilations": [2**62]}, "out of range"),
            ("Conv", [image, weight], {"dilations": [9]}, "window spans 19"),
            ("MaxPool", [(F32, [4])], {"kernel_shape": [2]}, "has rank 1"),
            ("ReduceMax", [image], {"axes": [1, -2]}, "given twice"),
            ("GroupNormalization", [image] * 3, {"num_groups": 3}, "into 3 parts"),
        ]:
            self.refused(single(op, inputs, **attributes), op, says)
