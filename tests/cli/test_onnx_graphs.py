"""Constants, views, functions and control flow in ONNX models."""

from onnx_writer import (
    BOOL,
    F32,
    I64,
    OnnxTest,
    Reference,
    counting,
    function,
    graph,
    info,
    ints,
    model,
    node,
    tensor,
)

X = [info("x", [2])]
MATRIX = [info("x", [2, 3])]
CONDITION = info("c", [], BOOL)


def scalar(name, value, dtype=F32):
    return tensor(name, dtype, [], [value])


class ConstantTest(OnnxTest):
    def test_shape_arithmetic_takes_no_steps(self):
        nodes = [
            node("Shape", "x", "s"),
            node("Gather", "s last", "n"),
            node("Cast", "n", "f", to=F32),
            node("Div", "f two", "h"),
            node("Floor", "h", "g"),
            node("Cast", "g", "k", to=I64),
            node("Concat", "last k", "t", axis=0),
            node("Reshape", "x t", "y"),
        ]
        constants = [ints("last", -1), scalar("two", 2)]
        source = graph([info("x", [2, "n"])], nodes, "y", constants)
        report = self.planned(source, "--dim", "n=6")
        self.assertEqual(report["entry_points"][0]["outputs"][0]["shape"], [4, 3])
        self.assertEqual(report["entry_points"][0]["steps"], 0)
        self.assertEqual(report["weight_bytes"], 0)

    def test_a_node_of_constants_is_a_weight_with_the_right_contents(self):
        nodes = [
            node("ConstantOfShape", "s", "ones", value=scalar("", 1)),
            node("Trilu", "ones", "lower", upper=0),
            node("MatMul", "lower lower", "w"),
            node("Add", "x w", "y"),
        ]
        source = graph([info("x", [1])], nodes, "y", [ints("s", 40, 40)])
        report = self.planned(source)
        self.assertEqual(report["weight_bytes"], 6400)
        self.assertEqual(report["entry_points"][0]["steps"], 1)
        self.assertEqual(
            self.outputs(source, counting(1)),
            [[max(i - j + 1, 0) for i in range(40) for j in range(40)]],
        )

    def test_a_huge_constant_is_not_computed_while_planning(self):
        nodes = [node("ConstantOfShape", "s", "w")]
        constants = [ints("s", 1 << 40)]
        report = self.planned(graph([], nodes, "w", constants))
        self.assertEqual(report["weight_bytes"], 4 << 40)
        nodes += [node("ArgMax", "w", "n"), node("Reshape", "x n", "y")]
        self.refused(graph(X, nodes, "y", constants), "Reshape", "too much")

    def test_random_numbers_are_not_constants(self):
        report = self.planned(
            graph([], [node("RandomNormal", "", "y", shape=[16])], "y")
        )
        self.assertEqual((report["arena_bytes"], report["weight_bytes"]), (64, 0))


class MovementTest(OnnxTest):
    def moved(self, op, *constants, opset=21, **attributes):
        """The operator on [[0, 1, 2], [3, 4, 5]]; constants are a, b, c, d."""
        inputs = " ".join("xabcd"[: len(constants) + 1])
        source = graph(MATRIX, [node(op, inputs, "y", **attributes)], "y", constants)
        return self.outputs(model(source, opset), counting(2, 3))[0]

    def test_slices_clamp_and_run_backwards(self):
        backwards = ints("a", 9), ints("b", -(1 << 63)), ints("c", -1), ints("d", -2)
        self.assertEqual(self.moved("Slice", *backwards), [2, 0, 5, 3])
        self.assertEqual(self.moved("Slice", opset=9, starts=[1], ends=[9]), [3, 4, 5])
        self.assertEqual(self.moved("Slice", ints("a", 2), ints("b", 1)), [])

    def test_pads(self):
        for mode, row in (
            ("constant", [0, 0, 0, 0, 3, 4, 5, 0]),
            ("edge", [3, 3, 3, 3, 3, 4, 5, 5]),
            ("reflect", [3, 4, 5, 4, 3, 4, 5, 4]),
            ("wrap", [5, 3, 4, 5, 3, 4, 5, 3]),
        ):
            self.assertEqual(self.moved("Pad", ints("a", -1, 4, 0, 1), mode=mode), row)

    def test_gathers_and_scatters(self):
        column = tensor("a", I64, [2, 1], [-1, 0])
        updates = tensor("b", F32, [2, 1], [8, 9])
        self.assertEqual(self.moved("Gather", column, axis=1), [2, 0, 5, 3])
        self.assertEqual(self.moved("GatherElements", column, axis=1), [2, 3])
        self.assertEqual(self.moved("GatherND", column), [3, 4, 5, 0, 1, 2])
        self.assertEqual(self.moved("GatherND", column, batch_dims=1), [2, 3])
        self.assertEqual(
            self.moved("ScatterElements", column, updates, axis=1, reduction="add"),
            [0, 1, 10, 12, 4, 5],
        )
        self.assertEqual(self.moved("Tile", ints("a", 1, 2))[:7], [0, 1, 2] * 2 + [3])

    def test_concat_ignores_the_shape_of_an_empty_input(self):
        empty = tensor("a", F32, [0], [])
        self.assertEqual(self.moved("Concat", empty, axis=1), list(range(6)))

    def test_reshaping_a_transpose_copies(self):
        nodes = [node("Transpose", "x", "t"), node("Flatten", "t", "y", axis=0)]
        self.assertEqual(
            self.outputs(graph(MATRIX, nodes, "y"), counting(2, 3)),
            [[0, 3, 1, 4, 2, 5]],
        )

    def test_split_makes_views_with_a_short_last_part(self):
        source = graph(MATRIX, [node("Split", "x", "a b", axis=1)], "a b")
        self.assertEqual(self.outputs(source, counting(2, 3)), [[0, 1, 3, 4], [2, 5]])
        self.assertEqual(self.planned(source)["arena_bytes"], 64)

    def test_arguments_that_do_not_fit_name_the_node(self):
        for op, constant, words in (
            ("Reshape", ints("a", 4, -1), "cannot take"),
            ("Squeeze", ints("a", 0), "is not 1"),
            ("Unsqueeze", ints("a", 0, 0), "twice"),
            ("Expand", ints("a", 2), "do not broadcast"),
            ("Tile", ints("a", 1 << 62, 1), "overflows"),
        ):
            source = graph(MATRIX, [node(op, "x a", "y")], "y", [constant])
            self.refused(source, f"node 'y' ({op})", words)


class UnknownOperatorTest(OnnxTest):
    NODES = (node("my.Op", "x", "a"), node("Neg", "a", "y"))

    def test_its_result_may_be_a_view(self):
        report = self.planned(graph(X, self.NODES, "y", infos=[info("a", [2])]))
        self.assertEqual(report["opaque_operators"], [{"name": "my.Op", "count": 1}])
        self.assertEqual(report["arena_bytes"], 3 * 64)

    def test_it_needs_a_shape(self):
        self.refused(graph(X, self.NODES, "y"), "my.Op", "'a'", "value_info")

    def test_its_symbols_may_be_those_of_earlier_values(self):
        nodes = [node("Concat", "x x", "a", axis=0), node("my.Op", "a", "y")]
        infos = [info("a", ["k"]), info("y", ["k", "k//2"])]
        self.assertEqual(self.shapes(graph(X, nodes, "y", infos=infos)), [[4, 2]])


class FunctionTest(OnnxTest):
    def test_calls_pass_attributes_and_leave_inputs_out(self):
        body = [
            node("Constant", "", "k", value_float=Reference("by")),
            node("Mul", "a k", "m"),
            node("Clip", "m - top", "b"),
        ]
        nodes = [node("local.F", "x", "y"), node("local.F", "y top", "z", by=5.0)]
        source = model(
            graph(X, nodes, "y z", [scalar("top", 7)]),
            functions=[function("F", "a top", body, "b", by=2.0)],
        )
        self.assertEqual(self.outputs(source, (F32, [2], [0.5, 4])), [[1, 8], [5, 7]])

    def test_recursion_is_refused(self):
        call = [node("local.F", "x", "y")]
        functions = [function("F", "x", call, "y")]
        self.refused(model(graph(X, call, "y"), functions=functions), "themselves")

    def test_functions_that_double_at_each_level_are_refused(self):
        def calls(level):
            name = f"local.F{level}"
            return [node(name, "x", "a" * 2000), node(name, "x", "y")]

        functions = [function(f"F{i}", "x", calls(i + 1), "y") for i in range(40)]
        functions.append(function("F40", "x", [node("Identity", "x", "y")], "y"))
        self.refused(model(graph(X, calls(0), "y"), functions=functions), "too many")


class BufferListTest(OnnxTest):
    def test_a_schedule_that_only_the_search_prefers_belongs_to_its_model(self):
        nodes = [
            node("Relu", "x", "a"),
            node("Concat", "a a", "b", axis=0),
            node("Concat", "b x x", "c", axis=0),
            node("ReduceMax", "c", "d"),
            node("Concat", "d b b", "y", axis=0),
        ]
        path = self.save(graph([info("x", [32])], nodes, "y"))
        self.call("plan", path, "--buffers", "b.csv")
        self.call("verify", "b.csv", "--model", path, says=["belongs to the model"])


class BranchTest(OnnxTest):
    def branching(self, first, second, outputs="y", constants=()):
        nodes = [node("If", "c", outputs, then_branch=first, else_branch=second)]
        return graph(X if constants else [*X, CONDITION], nodes, outputs, constants)

    def test_either_arm_runs(self):
        source = self.branching(
            graph([], [node("Neg", "x", "a")], "a a"),
            graph([], [node("Add", "x x", "a")], "x a"),
            "y z",
        )
        for taken, expected in (1, [[0, -1], [0, -1]]), (0, [[0, 1], [0, 2]]):
            self.assertEqual(
                self.outputs(source, counting(2), (BOOL, [], [taken])), expected
            )

    def test_a_constant_condition_leaves_one_arm(self):
        source = self.branching(
            graph([], [node("my.Unsized", "x", "a")], "a"),
            graph([], [node("Neg", "x", "a")], "a"),
            constants=[scalar("c", 0, BOOL)],
        )
        self.assertEqual(self.outputs(source, counting(2)), [[0, -1]])

    def test_arms_of_different_shapes_are_only_planned(self):
        source = self.branching(
            graph([], [], "x"), graph([], [node("Concat", "x x", "a", axis=0)], "a")
        )
        self.assertEqual(self.shapes(source), [[4]])
        self.assertEqual(self.planned(source)["opaque_operators"][0]["name"], "If")


class LoopTest(OnnxTest):
    ARGUMENTS = (info("i"), info("on"), info("a"))
    DOUBLING = (node("Add", "a a", "b"), node("Less", "b limit", "more"))

    def test_carried_values_change_at_once(self):
        body = graph(
            [*self.ARGUMENTS, info("b")],
            [node("Add", "a b", "s"), node("Add", "s x", "t")],
            "on t a i",
        )
        nodes = [node("Loop", "n - x x", "p q turns", body=body)]
        for count, expected in (
            (3, [[0, 9], [0, 5], [0, 1, 2]]),
            (0, [[0, 1], [0, 1], []]),
        ):
            source = graph(X, nodes, "p q turns", [scalar("n", count, I64)])
            self.assertEqual(self.outputs(source, counting(2)), expected)

    def doubling(self, controls, body_outputs="more b", outputs="y"):
        body = graph(self.ARGUMENTS, self.DOUBLING, body_outputs)
        nodes = [node("Loop", f"{controls} x", outputs, body=body)]
        constants = [scalar("n", 5, I64), scalar("limit", 10), scalar("c", 1, BOOL)]
        return graph([info("x", [])], nodes, outputs, constants)

    def test_a_loop_ends_at_its_condition_or_its_count(self):
        source = self.doubling("n c")
        self.assertEqual(self.outputs(source, (F32, [], [3])), [[12]])
        self.assertEqual(self.outputs(source, (F32, [], [0.125])), [[4]])

    def test_a_loop_without_a_count_is_only_planned(self):
        report = self.planned(self.doubling("- c"))
        self.assertEqual(report["opaque_operators"][0]["name"], "Loop")
        stacking = self.doubling("- c", "more b a", "y all")
        self.refused(stacking, "Loop", "--dim all.0=N")
        self.assertEqual(self.shapes(stacking, "--dim", "all.0=9"), [[], [9]])

    def test_a_carried_value_cannot_grow(self):
        body = graph(self.ARGUMENTS, [node("Concat", "a a", "b", axis=0)], "on b")
        nodes = [node("Loop", "- - x", "y", body=body)]
        self.refused(graph(X, nodes, "y"), "float32[2] into float32[4]")

    def test_scan_follows_axes_and_directions(self):
        body = graph(
            [info("a"), info("item"), info("weight")],
            [node("Neg", "weight", "n"), node("Sum", "a item n", "s")],
            "s s",
        )
        scan = node(
            "Scan",
            "zero x w",
            "total sums",
            body=body,
            num_scan_inputs=2,
            scan_input_axes=[1, 0],
            scan_input_directions=[1, 0],
            scan_output_axes=[-1],
        )
        constants = [tensor("zero", F32, [2], [0, 0]), tensor("w", F32, [3], [0, 1, 5])]
        self.assertEqual(
            self.outputs(
                graph(MATRIX, [scan], "total sums", constants), counting(2, 3)
            ),
            [[-3, 6], [2, 2, -3, 5, 8, 6]],
        )
