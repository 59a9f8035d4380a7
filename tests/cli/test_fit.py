"""`fit`."""

from harness import FIXTURES
from onnx_writer import I64, OnnxTest, graph, info, ints, node

DYNAMIC = FIXTURES / "dynamic" / "model.pt2"
GUARDED = FIXTURES / "guards" / "model.pt2"


def scores(*shape):
    """x times its transpose: 4 * (n * 16 + n * n) bytes for x of [n, 16]."""
    order = [*range(len(shape) - 2), len(shape) - 1, len(shape) - 2]
    nodes = [node("Transpose", "x", "t", perm=order), node("MatMul", "x t", "y")]
    return graph([info("x", shape)], nodes, "y")


class FitTest(OnnxTest):
    def fit(self, path, vary, capacity, *flags, status=0):
        flags = "--vary", vary, "--capacity", capacity, "--alignment", 4, *flags
        # Without a workspace, the figures follow from the shapes alone.
        return self.report("fit", path, *flags, "--target", "custom", status=status)

    def test_the_answer_is_exact_and_takes_few_plans(self):
        path = self.save(scores("n", 16))
        for n in (1, 2, 3, 100, 4097, 1_000_003):
            needed = 4 * (16 * n + n * n)
            for capacity in (needed, needed + 4 * (16 + 2 * n)):
                report = self.fit(path, "n", capacity)
                self.assertEqual(report["value"], n)
                self.assertEqual(report["required_bytes"], needed)
                self.assertEqual(report["next"]["value"], n + 1)
                self.assertGreater(report["next"]["required_bytes"], capacity)
                self.assertEqual(report["limited_by"], "arena")
                self.assertLess(report["trials"], 20)

    def test_when_nothing_fits_it_says_by_how_much(self):
        path = self.save(scores("n", 16))
        report = self.fit(path, "n", 100, "--reserve", 40, status=1)
        self.assertIsNone(report["value"])
        self.assertEqual(report["shortfall_bytes"], 8)
        self.assertIn("reserve 40", report["error"])
        self.assertEqual(report["limited_by"], "arena")
        report = self.fit(path, "n", 100, "--reserve", 100, status=1)
        self.assertEqual(report["limited_by"], "reserve")

    def test_batch_and_seq_go_by_name_and_else_by_place(self):
        for batch, seq in (("b", "s"), ("batch_size", "sequence_length")):
            path = self.save(scores(batch, seq, 16))
            report = self.fit(path, "Batch", 3 * 144, "--dim", f"{seq}=2")
            self.assertEqual((report["dimension"], report["value"]), ("x.0", 3))
            report = self.fit(path, "seq", 3 * 144, "--dim", f"{batch}=3")
            self.assertEqual((report["dimension"], report["value"]), ("x.1", 2))
        path = self.save(scores("seq_len", "batch", 16))
        report = self.fit(path, "seq", "1MiB", "--dim", "batch=1")
        self.assertEqual(report["dimension"], "x.0")

    def test_it_stops_at_the_end_of_the_exported_range(self):
        flags = "--dim", "inputs_0.1=5", "--dim", "inputs_1.0=8"
        report = self.fit(DYNAMIC, "batch", "1GiB", *flags)
        self.assertEqual((report["value"], report["limited_by"]), (64, "range"))
        self.assertIsNone(report["next"])

    def test_it_steps_as_a_derived_dimension_does(self):
        flags = "--dim", "inputs_0.0=1", "--dim", "inputs_0.1=1"
        report = self.fit(DYNAMIC, "inputs_1.0", 1001, *flags)
        self.assertEqual((report["value"], report["next"]["value"]), (248, 252))

    def test_it_steps_over_values_that_a_guard_refuses(self):
        refusal = self.report("plan", GUARDED, status=2)["error"]
        flags = [f"--dim={word[:-1]}4" for word in refusal.split() if "=N" in word]
        vary = flags.pop(0).split("=")[1]
        report = self.fit(GUARDED, vary, 10_001, *flags)
        self.assertEqual(report["value"] % 2, 0)
        self.assertEqual(report["next"]["value"], report["value"] + 2)

    def test_it_stops_where_the_operators_do(self):
        nodes = [
            node("Shape", "x", "n"),
            node("Slice", "table zero n", "rows"),
            node("Add", "x rows", "y"),
        ]
        constants = [ints("table", *range(300)), ints("zero", 0)]
        source = graph([info("x", ["n"], I64)], nodes, "y", constants)
        report = self.fit(self.save(source), "x.0", "1GiB")
        self.assertEqual((report["value"], report["limited_by"]), (300, "model"))
        self.assertIn("Add", report["refusal"])

    def test_the_capacity_starts_no_rewrite_but_min_does(self):
        nodes = [
            node("Transpose", "x", "t"),
            node("MatMul", "x t", "s"),
            node("Softmax", "s", "p"),
            node("MatMul", "p x", "y"),
        ]
        path = self.save(graph([info("x", ["n", 16])], nodes, "y"))
        plain = self.fit(path, "n", "1MiB")
        self.assertLess(plain["value"], 512)
        smallest = self.fit(path, "n", "1MiB", "--arena-budget", "min")
        self.assertGreaterEqual(smallest["value"], 8192)

    def test_mistakes_are_explained(self):
        path = self.save(scores("b", "s", 16))
        for model, flags, words in (
            (path, ["--vary", "n"], "x.0 (b), x.1 (s)"),
            (path, ["--vary", "b"], "add --dim x.1=N"),
            (path, ["--vary", "b", "--dim=b=1", "--dim=s=1"], "leave out the one"),
            (path, ["--vary", "b", "--time-limit", 1], "--time-limit"),
            (path, [], "--vary is required"),
            (FIXTURES / "swap" / "model.pt2", ["--vary", "batch"], "dynamic_shapes"),
            (self.write("l.csv", "id,lower,upper,size\n"), ["--vary=n"], "are fixed"),
        ):
            self.call("fit", model, "--capacity=1MiB", *flags, status=2, says=[words])
