"""A plan computes what the model means, also at the edges."""

import math

from harness import FIXTURES, CommandTest, numbered, read_npy, write_npy
from onnx_writer import BOOL, F16, F32, OnnxTest, graph, info, node, tensor

NAN, INF = math.nan, math.inf
SMALLEST = ["--arena-budget", "min"]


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


class SubclassTest(CommandTest):
    def test_a_weight_counts_as_the_tensors_within_it(self):
        report = self.report("plan", FIXTURES / "subclass" / "model.pt2")
        self.assertEqual(report["weight_bytes"], 16 * 16 + 16 * 4)
        self.assertEqual(report["opaque_operators"], [])
