"""A plan computes what the model means, also at the edges."""

import math

from aten_writer import FLOAT, LONG, Name, aten, write_pt2
from harness import FIXTURES, CommandTest, numbered, read_npy, write_npy
from onnx_writer import BOOL, F16, F32, I64, OnnxTest, graph, info, node, tensor

NAN, INF = math.nan, math.inf
SMALLEST = ["--arena-budget", "min"]
A, B = Name("a"), Name("b")


def scalar(name, value):
    return tensor(name, F32, [], [value])


class FormulaTest(OnnxTest):
    def assert_close(self, actual, expected, tolerance=1e-5):
        for value, wanted in zip(actual, expected, strict=True):
            self.assertTrue(
                math.isclose(value, wanted, rel_tol=tolerance)
                or (math.isnan(value) and math.isnan(wanted)),
                f"{actual} is not {expected}",
            )

    def test_results_that_fit_do_not_overflow_on_the_way(self):
        for op, formula, values in [
            ("Cosh", math.cosh, [-89, 89, 0, INF]),
            ("Sinh", math.sinh, [-89, 89, 1e-20, -INF]),
            ("Asinh", math.asinh, [-3e38, 3e38, 1e-20, 5, NAN]),
            ("Acosh", math.acosh, [3e38, 1, 1 + 2**-23, INF]),
            ("HardSwish", lambda x: x, [3e38]),
            ("Sign", lambda x: x / abs(x), [-2, 3, NAN]),
        ]:
            with self.subTest(op):
                shape = [len(values)]
                source = graph([info("x", shape)], [node(op, "x", "y")], "y")
                (actual,) = self.outputs(source, (F32, shape, values))
                self.assert_close(actual, list(map(formula, values)))

    def test_a_variance_may_pass_the_range_of_its_root(self):
        tensors = {"a": (FLOAT, [3]), "y": (FLOAT, [])}
        std = aten("std", "y", self=A)
        source = write_pt2(self.tmp / "m.pt2", ["a"], [std], "y", tensors)
        for size in 3e19, 3e-25:
            (actual,) = self.outputs(source, (F32, [3], [size, -size, 0]))
            self.assert_close(actual, [size])
        normalize = node("MeanVarianceNormalization", "x", "y", axes=[0])
        source = graph([info("x", [3])], [normalize], "y")
        (actual,) = self.outputs(source, (F32, [3], [3e19, -3e19, 0]))
        self.assert_close(actual, [1.5**0.5, -(1.5**0.5), 0])

    def test_sums_of_f16_are_kept_in_f32(self):
        nodes = [
            node("Cast", "x", "h", to=F16),
            node("Neg", "h", "n"),
            node("Sum", "h h n", "sum"),
            node("Mean", "h h", "mean"),
            node("com.microsoft.BiasGelu", "n n", "gelu"),
        ]
        source = graph([info("x", [1])], nodes, "sum mean gelu")
        actual = self.outputs(source, (F32, [1], [60000]))
        self.assertEqual(actual, [[60000], [60000], [0]])


class FusionTest(OnnxTest):
    def attend(self, fill, biased, poison):
        """The last key is hidden from all queries, and all keys from the first."""
        size = 64
        nodes = [
            node("MatMul", "q k", "s"),
            node("Add", "s bias", "b") if biased else node("Identity", "s", "b"),
            node("Where", "keep b fill", "m"),
            node("Softmax", "m", "p"),
            node("MatMul", "p v", "y"),
        ]
        keep = [i > 0 and j < size - 1 for i in range(size) for j in range(size)]
        inputs = {
            "q": (F32, [4, size, 1], [2] * 4 * size),
            "k": (F32, [4, 1, size], ([1] * (size - 1) + [poison]) * 4),
            "v": (F32, [4, size, 1], list(range(size)) * 4),
            "keep": (BOOL, [size, size], keep),
        }
        ports = [info(name, shape, dtype) for name, (dtype, shape, _) in inputs.items()]
        source = graph(ports, nodes, "y", [scalar("fill", fill), scalar("bias", 1)])
        report = self.report("plan", self.save(source), *SMALLEST)
        self.assertIn("attention", str(report["rewrites"]))
        (y,) = self.outputs(source, *inputs.values(), flags=SMALLEST)
        return [round(value, 3) for value in y[:size]]

    def test_what_a_hidden_key_holds_never_reaches_the_output(self):
        for poison in NAN, INF, 1e38:
            for biased in False, True:
                with self.subTest(poison=poison, biased=biased):
                    self.assertEqual(self.attend(-INF, biased, poison)[1:], [31] * 63)
                    self.assertEqual(
                        self.attend(-3e38, biased, poison), [31.5] + [31] * 63
                    )
            self.assertEqual(self.attend(-1e4, False, poison), [31.5] + [31] * 63)

    def test_a_row_that_sees_nothing_is_nan_as_in_the_model(self):
        self.assertTrue(math.isnan(self.attend(-INF, False, 1)[0]))

    def norm(self, epsilon, gain):
        nodes = [
            node("Mul", "x x", "squares"),
            node("ReduceMean", "squares", "mean"),
            node("Add", "mean epsilon", "sum"),
            node("Sqrt", "sum", "root"),
            node("Div", "x root", "normal"),
            node("Mul", "normal gain", "y"),
        ]
        constants = [scalar("epsilon", epsilon), scalar("gain", gain)]
        return self.save(graph([info("x", [256])], nodes, "y", constants))

    def test_a_plan_takes_only_weights_with_the_numbers_that_it_fixed(self):
        report = self.report("plan", self.norm(3, 1), *SMALLEST, "-o", self.plan)
        self.assertIn("norm", str(report["rewrites"]))
        write_npy(self.tmp / "x.npy", "<f4", [256], [1] * 256)
        run = ["run", self.plan, "--weights", self.weights, "--input", "x.npy"]
        run += ["--output-dir", self.out]
        write = [*SMALLEST, "-o", "other.mplan", "--weights-out", self.weights]

        self.call("plan", self.norm(3, 8), *write)
        self.call(*run)
        self.assertEqual(read_npy(self.out / "output_0.npy")[2], [4] * 256)

        self.call("plan", self.norm(15, 8), *write)
        self.call(*run, status=2, says=["not written for this plan"])


class UnreadInputTest(OnnxTest):
    def test_it_is_reported(self):
        ports = [info(name, [4]) for name in ("x", "idle", "dead", "returned")]
        nodes = [node("Relu", "x", "y"), node("Relu", "dead", "z")]
        notes = self.report("plan", self.save(graph(ports, nodes, "y returned")))
        self.assertEqual(
            [note.split(",")[0] for note in notes["notes"]],
            ["Input 'dead' is never read", "Input 'idle' is never read"],
        )


class AssertionTest(CommandTest):
    def run_with(self, arguments, x, count, **expected):
        write_npy(self.tmp / "x.npy", "<f4", [2], x)
        write_npy(self.tmp / "count.npy", "<i8", [], [count])
        inputs = ["--input", "x.npy", "--input", "count.npy"]
        self.call("run", *arguments[:3], *inputs, "--output-dir", self.out, **expected)

    def test_a_failed_one_stops_the_run_and_is_named(self):
        for fixture in "assertions", "assertions_raw":
            for flags in [], ["--as-given"], SMALLEST:
                with self.subTest(fixture=fixture, flags=flags):
                    arguments = self.prepare(fixture, *flags)
                    for x, count, words in [
                        ([1, -2], 3, "assertion failed: x must be positive"),
                        ([1, 2], 5, "u0 <= 4"),
                        ([200, 2], 3, "assertion failed: x must be small"),
                    ]:
                        self.run_with(arguments, x, count, status=2, says=[words])

    def test_one_in_an_arm_runs_only_with_that_arm(self):
        self.run_with(self.prepare("assertions"), [200, 2], 0)
        (output,) = numbered(self.out, "output")
        self.assertEqual(read_npy(output)[2], [199, 1])


class DomainTest(OnnxTest):
    """What PyTorch raises an error for ends the run."""

    def exported(self, call, dtype=LONG, shape=(2, 2)):
        tensors = {"a": (dtype, shape), "b": (dtype, shape[1:]), "y": (dtype, shape)}
        return write_pt2(self.tmp / "m.pt2", ["a", "b"], [call], "y", tensors)

    def converted(self, op, divisor=None, **attributes):
        ports = [info("a", [2, 2], I64)] + ([] if divisor else [info("b", [2], I64)])
        constants = [tensor("b", I64, [2], divisor)] if divisor else []
        return graph(ports, [node(op, "a b", "y", **attributes)], "y", constants)

    def assert_divides(self, source, expected):
        a = I64, [2, 2], [7, -7, 0, 9]
        for flags in [], ["--as-given"], SMALLEST:
            actual = self.outputs(source, a, (I64, [2], [2, 4]), flags=flags)
            self.assertEqual(actual, [expected])
            zero = I64, [2], [2, 0]
            self.outputs(source, a, zero, flags=flags, status=2, says=["by zero"])

    def test_pytorch_s_integer_divisions(self):
        for op, options, expected in [
            ("floor_divide", {}, [3, -2, 0, 2]),
            ("div.Tensor_mode", {"rounding_mode": "floor"}, [3, -2, 0, 2]),
            ("div.Tensor_mode", {"rounding_mode": "trunc"}, [3, -1, 0, 2]),
            ("remainder.Tensor", {}, [1, 1, 0, 1]),
            ("fmod.Tensor", {}, [1, -3, 0, 1]),
        ]:
            with self.subTest(op, **options):
                call = aten(op, "y", self=A, other=B, **options)
                self.assert_divides(self.exported(call), expected)

    def test_onnx_s_integer_divisions(self):
        self.assert_divides(self.converted("Div"), [3, -1, 0, 2])
        self.assert_divides(self.converted("Mod"), [1, 1, 0, 1])
        self.assert_divides(self.converted("Mod", fmod=1), [1, -3, 0, 1])

    def test_a_known_divisor_is_checked_only_if_it_is_zero(self):
        a, b = (I64, [2, 2], [1] * 4), (I64, [2], [1, 1])
        for divisor in 3, 0:
            call = aten("remainder.Scalar", "y", self=A, other=divisor)
            for source, inputs in [
                (self.exported(call), [a, b]),
                (self.save(self.converted("Mod", [2, divisor])), [a]),
            ]:
                if divisor == 0:
                    self.outputs(source, *inputs, status=2, says=["by zero"])
                else:
                    self.assertEqual(self.outputs(source, *inputs), [[1] * 4])
                    self.assertNotIn(b"by zero", self.plan.read_bytes())

    def test_a_constant_that_cannot_be_folded_says_why(self):
        constants = [tensor("a", I64, [1], [1]), tensor("b", I64, [1], [0])]
        source = self.save(graph([], [node("Div", "a b", "y")], "y", constants))
        files = ["-o", self.plan, "--weights-out", self.weights]
        self.call("plan", source, *files, status=2, says=["by zero"])

    def test_floats_and_empty_tensors_may_be_divided_by_zero(self):
        call = aten("floor_divide", "y", self=A, other=B)
        source = self.exported(call, FLOAT, (1, 1))
        actual = self.outputs(source, (F32, [1, 1], [1]), (F32, [1], [0]))
        self.assertEqual(actual, [[INF]])
        source = self.exported(call, LONG, (0, 1))
        self.assertEqual(self.outputs(source, (I64, [0, 1], []), (I64, [1], [0])), [[]])

    def test_binary_cross_entropy_takes_only_probabilities(self):
        call = aten("binary_cross_entropy", "y", self=A, target=B, reduction=0)
        tensors = dict.fromkeys("aby", (FLOAT, [2]))
        source = write_pt2(self.tmp / "m.pt2", ["a", "b"], [call], "y", tensors)
        edges = F32, [2], [0, 1]
        self.assertEqual(self.outputs(source, edges, edges), [[0, 0]])
        for value in -0.5, 1.5, NAN:
            wrong = F32, [2], [0.5, value]
            self.outputs(source, wrong, edges, status=2, says=["input must be"])
            self.outputs(source, edges, wrong, status=2, says=["target must be"])


class SubclassTest(CommandTest):
    def test_a_weight_counts_as_the_tensors_within_it(self):
        report = self.report("plan", FIXTURES / "subclass" / "model.pt2")
        self.assertEqual(report["weight_bytes"], 16 * 16 + 16 * 4)
        self.assertEqual(report["opaque_operators"], [])
