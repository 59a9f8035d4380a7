"""ONNX sizes that depend on data, impossible arms, sequences and ai.onnx.ml."""

from onnx_writer import (
    BOOL,
    F32,
    I32,
    I64,
    OnnxTest,
    counting,
    graph,
    info,
    ints,
    node,
    tensor,
)

X = info("x", [6])
CONDITION = info("c", [], BOOL)
N = info("n", [], I64)
YES, NO = (BOOL, [], [1]), (BOOL, [], [0])
NUMBERS = [tensor(f"k{i}", I64, [], [i]) for i in range(-1, 7)]
# `count` is a list of one number.
COUNT = [node("NonZero", "x", "found"), node("Shape", "found", "count", start=1)]


def branch(first, second, condition="c", outputs="y"):
    return node("If", condition, outputs, then_branch=first, else_branch=second)


def reshaping(*shape, source="x"):
    nodes = [node("Reshape", f"{source} s", "r"), node("Neg", "r", "a")]
    return graph([], nodes, "a", [ints("s", *shape)])


class ImpossibleArmTest(OnnxTest):
    def test_the_other_arm_runs_and_this_one_fails_the_run(self):
        good, bad = reshaping(2, 3), reshaping(2, 2, 2)
        for arms, runs, fails, name in (
            ((good, bad), YES, NO, "else_branch"),
            ((bad, good), NO, YES, "then_branch"),
        ):
            source = graph([X, CONDITION], [branch(*arms)], "y")
            self.assertEqual(self.shapes(source), [[2, 3]])
            self.assertEqual(
                self.outputs(source, counting(6), runs), [[0, -1, -2, -3, -4, -5]]
            )
            says = [name, "cannot take the shape"]
            self.outputs(source, counting(6), fails, status=2, says=says)

    def test_a_misfit_deep_in_an_arm_leaves_later_regions_whole(self):
        neither = graph([], [branch(reshaping(4), reshaping(5), outputs="b")], "b")
        nodes = [branch(neither, reshaping(6), outputs=f"y{i}") for i in range(70)]
        source = graph([X, CONDITION], nodes, "y69")
        self.assertEqual(self.outputs(source, counting(6), NO)[0][-1], -5)

    def test_two_impossible_arms_are_refused(self):
        source = graph([X, CONDITION], [branch(reshaping(4), reshaping(5))], "y")
        self.refused(source, "neither arm", "[4]", "[5]")

    def test_an_arm_that_only_memplan_cannot_size_is_not_left_out(self):
        unknown = graph([], [node("my.Op", "x", "a")], "a")
        source = graph([X, CONDITION], [branch(unknown, reshaping(6))], "y")
        self.refused(source, "my.Op", "value_info")

    def test_an_arm_that_misfits_only_at_a_bound_is_not_left_out(self):
        arms = reshaping(4, source="found"), reshaping(6, source="found")
        source = graph([X, CONDITION], [*COUNT, branch(*arms)], "y")
        self.refused(source, "cannot take", "upper bound", "--dim found.1=N")


class BoundTest(OnnxTest):
    def test_a_bound_follows_from_the_inputs(self):
        inputs = [info("x", [3, 5]), info("m", [4], BOOL), info("n", [1], I64)]
        inputs += [info("boxes", [2, 7, 4]), info("scores", [2, 3, 7])]
        constants = [ints("one", 1), ints("two", 2)]
        for call, outputs, shapes in (
            (node("NonZero", "x", "y"), "y", [[2, 15]]),
            (node("Compress", "x m", "y", axis=1), "y", [[3, 4]]),
            (node("Compress", "x m", "y"), "y", [[4]]),
            (
                node("Unique", "x", "y i j k", axis=0),
                "y i j k",
                [[3, 5], [3], [3], [3]],
            ),
            (node("TopK", "x n", "y i"), "y i", [[3, 5], [3, 5]]),
            (node("Slice", "x two n one", "y"), "y", [[3, 3]]),
            (node("NonMaxSuppression", "boxes scores two", "y"), "y", [[12, 3]]),
            (node("NonMaxSuppression", "boxes scores n", "y"), "y", [[42, 3]]),
        ):
            source = graph(inputs, [call], outputs, constants)
            self.assertEqual(self.shapes(source), shapes)

    def test_what_grows_as_a_count_falls_needs_a_bound_of_its_own(self):
        for rest in (
            [node("Sub", "six count", "left"), node("ConstantOfShape", "left", "y")],
            [node("Slice", "x count six", "y")],
        ):
            source = graph([X], COUNT + rest, "y", [ints("six", 6)])
            self.refused(source, "--dim y.0=N")
            self.assertEqual(self.shapes(source, "--dim", "y.0=6"), [[6]])

    def test_so_does_what_only_may_grow(self):
        constants = [*NUMBERS, ints("minus", -1), ints("five", 5), ints("six", 6)]
        for rest in (
            [node("Mul", "count minus", "n"), node("Add", "n six", "left")],
            [node("Mod", "count five", "left")],
            [node("Equal", "count k0", "e"), node("Where", "e six five", "left")],
        ):
            nodes = [*COUNT, *rest, node("ConstantOfShape", "left", "y")]
            self.refused(graph([X], nodes, "y", constants), "--dim y.0=N")
        nodes = [
            node("Concat", "count minus", "s", axis=0),
            node("Reshape", "x s", "y"),
        ]
        self.refused(graph([X], COUNT + nodes, "y", constants), "--dim y.")

    def test_an_exported_expand_keeps_the_bound(self):
        nodes = [
            node("Equal", "count minus", "e"),
            node("Where", "e one count", "shape"),
            node("Expand", "k0 shape", "y"),
        ]
        constants = [*NUMBERS, ints("minus", -1), ints("one", 1)]
        self.assertEqual(self.shapes(graph([X], COUNT + nodes, "y", constants)), [[6]])

    def test_an_example_s_extent_is_no_bound(self):
        nodes = [node("Slice", "x zero n", "s"), node("Exp", "s", "y")]
        inputs = [X, info("n", [1], I64)]
        source = graph(inputs, nodes, "y", [ints("zero", 0)], [info("s", [3])])
        self.assertEqual(self.shapes(source), [[6]])

    def test_an_arm_without_steps_may_be_the_larger(self):
        whole = graph([], [node("Identity", "x", "a")], "a")
        part = graph([], [node("Neg", "one", "b")], "b", [tensor("one", F32, [1], [1])])
        nodes = [*COUNT, node("Equal", "count k0", "c"), branch(whole, part)]
        self.assertEqual(self.shapes(graph([X], nodes, "y", NUMBERS)), [[6]])

    def test_a_bound_does_not_decide_a_branch(self):
        large = graph([], [node("Tile", "x many", "a")], "a", [ints("many", 100)])
        nodes = [*COUNT, node("Equal", "count k0", "c"), branch(large, reshaping(6))]
        self.assertEqual(self.shapes(graph([X], nodes, "y", NUMBERS)), [[600]])

    def test_an_arm_for_another_extent_than_the_bound_is_no_obstacle(self):
        arms = reshaping(1, source="found"), graph([], [], "found")
        nodes = [*COUNT, node("Equal", "count k1", "c"), branch(*arms)]
        self.assertEqual(self.shapes(graph([X], nodes, "y", NUMBERS)), [[1, 6]])

    def test_all_missing_bounds_are_listed_at_once(self):
        nodes = [
            node("Range", "k0 n k1", "a"),
            # No guess at the first bound would pass this.
            node("Add", "a wide", "b"),
            node("ReduceMax", "b", "m", keepdims=0),
            node("Range", "k0 m k1", "d"),
            branch(graph([], [node("Range", "k1 m k1", "e")], "e"), graph([], [], "d")),
        ]
        source = graph([N, info("wide", [37], I64), CONDITION], nodes, "y", NUMBERS)
        self.refused(source, "bounds with --dim a.0=N --dim d.0=N --dim e.0=N")
        flags = ["--dim", "a.0=37", "--dim", "d.0=5", "--dim", "e.0=9"]
        self.assertEqual(self.shapes(source, *flags), [[9]])

    def test_one_symbol_takes_one_flag(self):
        nodes = [node("Range", "k0 n k1", name) for name in "abd"]
        infos = [info("a", ["t"], I64), info("b", ["t"], I64)]
        source = graph([N], nodes, "a b d", NUMBERS, infos)
        self.refused(source, "a.0 is 't'", "with --dim a.0=N --dim d.0=N")


class GroupQueryTest(OnnxTest):
    def length(self, past, present, *flags):
        inputs = [info("q", [1, 3, 32]), info("k", [1, 3, 16])]
        inputs += [info("past", [1, 2, past, 8]), info("lengths", [1], I32)]
        call = node(
            "com.microsoft.GroupQueryAttention",
            "q k k past past lengths total",
            "y keys values",
            num_heads=4,
            kv_num_heads=2,
        )
        infos = [info("keys", [1, 2, present, 8])]
        source = graph([*inputs, info("total", [], I32)], [call], "keys", infos=infos)
        return self.shapes(source, *flags)[0][2]

    def test_a_declared_capacity_is_kept(self):
        self.assertEqual(self.length(16, 16), 16)
        self.assertEqual(self.length("room", "room", "--dim", "room=16"), 16)
        self.assertEqual(self.length(16, None, "--dim", "keys.2=16"), 16)
        self.assertEqual(self.length(16, None, "--dim", "total=5"), 16)

    def test_any_other_cache_grows(self):
        self.assertEqual(self.length(16, None), 19)
        for example in "all", "past + 1", 4, 16:
            self.assertEqual(self.length("past", example, "--dim", "past=16"), 19)


class SequenceTest(OnnxTest):
    def source(self, nodes, outputs="y", inputs=(X,)):
        return graph(inputs, nodes, outputs, [*NUMBERS, ints("sizes", 1, 0, 5)])

    def test_a_sequence_is_its_tensors(self):
        source = self.source([node("SplitToSequence", "x k4", "y")])
        self.assertEqual(self.outputs(source, counting(6)), [[0, 1, 2, 3], [4, 5]])
        entry = self.planned(source)["entry_points"][0]
        self.assertEqual([port["name"] for port in entry["outputs"]], ["y.0", "y.1"])
        self.assertEqual(entry["steps"], 0)
        uneven = self.source([node("SplitToSequence", "x sizes", "y")])
        self.assertEqual(self.shapes(uneven), [[1], [0], [5]])

    def test_positions(self):
        nodes = [
            node("SplitToSequence", "x", "s", keepdims=0),
            node("SequenceAt", "s k-1", "last"),
            node("SequenceErase", "s k1", "t"),
            node("SequenceErase", "t", "u"),
            node("SequenceInsert", "u last k-1", "v"),
            node("Identity", "v", "w"),
            node("ConcatFromSequence", "w", "y", axis=0, new_axis=1),
            node("SequenceLength", "w", "length"),
        ]
        self.assertEqual(
            self.outputs(self.source(nodes, "y length"), counting(6)),
            [[0, 2, 3, 5, 4], [5]],
        )

    def test_data_chooses_among_tensors_of_one_shape(self):
        def choosing(split):
            nodes = [node("SplitToSequence", f"x {split}", "s")]
            return self.source([*nodes, node("SequenceAt", "s n", "y")], "y", [X, N])

        self.assertEqual(
            self.outputs(choosing("k2"), counting(6), (I64, [], [-2])), [[2, 3]]
        )
        self.refused(choosing("k4"), "SequenceAt", "values of 'n'")

    def appending(self, count):
        steps = [
            node("SequenceAt", "parts i", "part"),
            node("Neg", "part", "minus"),
            node("SequenceInsert", "list minus k0", "longer"),
        ]
        body = graph([info("i"), info("on"), info("list")], steps, "on longer i")
        nodes = [
            node("SplitToSequence", "x k4", "parts"),
            node("SequenceLength", "parts", "length"),
            node("SequenceEmpty", "", "none"),
            node("Loop", f"{count} - none", "all turns", body=body),
            node("ConcatFromSequence", "all", "y", axis=0),
        ]
        return self.source(nodes, "y turns", [X, N] if count == "n" else [X])

    def test_a_loop_builds_one(self):
        self.assertEqual(
            self.outputs(self.appending("length"), counting(6)),
            [[-4, -5, 0, -1, -2, -3], [0, 1]],
        )
        self.refused(self.appending("n"), "Loop", "no fixed size")

    def test_maps_and_branches(self):
        body = graph([info("a"), info("b")], [node("Add", "a b", "d")], "d")
        arms = (
            graph([], [node("SequenceMap", "s one", "t", body=body)], "t"),
            graph([], [], "s"),
        )
        nodes = [
            node("Cast", "k1", "one", to=F32),
            node("SplitToSequence", "x k4", "s"),
        ]
        source = self.source([*nodes, branch(*arms)], "y", [X, CONDITION])
        self.assertEqual(self.outputs(source, counting(6), YES), [[1, 2, 3, 4], [5, 6]])
        self.assertEqual(self.outputs(source, counting(6), NO), [[0, 1, 2, 3], [4, 5]])

    def test_misuse_is_refused(self):
        pair = node("SequenceConstruct", "x x", "s")
        for call, words in (
            (node("Relu", "s", "y"), "is a sequence"),
            (node("SequenceAt", "x k0", "y"), "not a sequence"),
            (node("SequenceAt", "s k2", "y"), "outside a sequence of 2"),
            (node("SplitToSequence", "x n", "y"), "no fixed size"),
        ):
            self.refused(self.source([pair, call], "y", [X, N]), words)


class ClassicalTest(OnnxTest):
    def source(self, op, outputs="y", **attributes):
        call = node(f"ai.onnx.ml.{op}", "x", outputs, **attributes)
        return graph([info("x", [5, 4])], [call], outputs)

    def test_shapes(self):
        classes = [1, 2, 3, 4]
        pairs = {"classlabels_ints": classes, "vectors_per_class": [1] * 4}
        for op, attributes, shapes in (
            ("Scaler", {}, [[5, 4]]),
            ("OneHotEncoder", {"cats_int64s": [1, 2]}, [[5, 4, 2]]),
            ("FeatureVectorizer", {"inputdimensions": [7]}, [[5, 7]]),
            ("LinearRegressor", {"targets": 3}, [[5, 3]]),
            ("TreeEnsembleRegressor", {"n_targets": 2}, [[5, 2]]),
            ("TreeEnsembleClassifier", {"classlabels_int64s": classes}, [[5], [5, 4]]),
            ("SVMClassifier", pairs, [[5], [5, 6]]),
        ):
            outputs = " ".join("yz"[: len(shapes)])
            self.assertEqual(
                self.shapes(self.source(op, outputs, **attributes)), shapes
            )

    def test_attributes_count_as_weights(self):
        source = self.source("TreeEnsembleRegressor", nodes_nodeids=list(range(800)))
        self.assertEqual(self.planned(source)["weight_bytes"], 6400)
