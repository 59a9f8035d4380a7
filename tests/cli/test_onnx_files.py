"""What an ONNX file can hold, and what can be wrong with one."""

import random
import struct
import subprocess

from harness import MEMPLAN
from onnx_writer import (
    BOOL,
    F6,
    F8,
    F16,
    F32,
    F64,
    I8,
    I32,
    I64,
    INT2,
    INT4,
    STRING,
    U32,
    Graph,
    OnnxTest,
    counting,
    external,
    field,
    function,
    graph,
    header,
    info,
    ints,
    model,
    node,
    pairs,
    tensor,
)

X = [info("x", [2])]
RELU = [node("Relu", "x", "y")]


def adding(weight):
    return graph(X, [node("Add", "x w", "y")], "y", [weight])


class InitializerTest(OnnxTest):
    def test_typed_fields_hold_the_same_values_as_raw_data(self):
        constants = [
            header("a", F32, [2]) + field(4, 1.5, -2.0),
            header("b", I64, [2]) + field(7, -(1 << 40), 3),
            header("c", I8, [2]) + field(5, -3, 4),
            header("d", F16, [2]) + field(5, 0x3C00, 0xC000),
            header("e", F64, [1]) + field(10, struct.pack("<d", 0.1)),
            header("f", BOOL, [2]) + field(5, 1, 0),
            header("g", U32, [2]) + field(11, 7, 0xFFFFFFFF),
        ]
        nodes = [node("BitCast", "g", "h", to=I32)]
        self.assertEqual(
            self.outputs(graph([], nodes, "a b c d e f h", constants)),
            [[1.5, -2], [-(1 << 40), 3], [-3, 4], [1, -2], [0.1], [1, 0], [7, -1]],
        )

    def test_narrow_types_are_packed(self):
        for dtype, size in (INT4, 501), (INT2, 251), (F6, 751), (F8, 1001):
            source = graph(
                [info("x", [7, 143], dtype)], [node("Flatten", "x", "y", axis=0)], "y"
            )
            report = self.planned(source, "--alignment", 1)
            self.assertEqual(report["arena_bytes"], size)
        constants = [
            header("a", INT4, [3]) + field(5, 0x21, 0x03),
            header("b", F6, [3]) + field(5, 1, 2, 63),
        ]
        self.assertEqual(
            self.outputs(graph([], [], "a b", constants)), [[33, 3], [129, 240, 3]]
        )

    def test_an_initializer_listed_as_an_input_is_a_weight(self):
        source = Graph(
            adding(tensor("w", F32, [2], [5, 6])).data + field(11, info("w", [2]))
        )
        self.assertEqual(self.outputs(source, counting(2)), [[5, 7]])

    def test_bad_initializers_are_named(self):
        self.refused(adding(tensor("w", F32, [2], [1])), "'w'", "its data has 4")
        self.refused(adding(header("w", F32, [-2])), "'w'", "negative")
        self.refused(adding(header("w", F32, [1 << 40] * 2)), "'w'", "overflows")
        self.refused(adding(header("w", 99, [2])), "'w'", "type 99")
        self.refused(adding(header("w", STRING, [2])), "'w'", "strings")
        sparse = field(15, field(1, header("w", F32, [1])))
        self.refused(Graph(adding(header("v", 99, [])).data + sparse), "'w'", "sparse")

    def test_a_weight_without_data_plans_but_cannot_be_written(self):
        source = adding(header("w", F32, [2]))
        self.planned(source)
        self.refused(source, "'w' has no data", flags=["--weights-out", self.weights])


class ExternalDataTest(OnnxTest):
    DATA = struct.pack("<3f", 9, 5, 6)
    SOURCE = adding(external("w", [2], location="w.bin", offset="4", length="8"))

    def test_planning_does_not_need_the_file(self):
        flags = ["--weights-out", self.weights]
        self.planned(self.SOURCE)
        self.refused(self.SOURCE, "w.bin", "beside the model", flags=flags)
        (self.tmp / "w.bin").write_bytes(self.DATA[:-1])
        self.refused(self.SOURCE, "w.bin", "too few", flags=flags)
        (self.tmp / "w.bin").write_bytes(self.DATA)
        self.assertEqual(self.outputs(self.SOURCE, counting(2)), [[5, 7]])

    def test_no_output_replaces_the_data(self):
        data = self.tmp / "w.bin"
        data.write_bytes(self.DATA)
        for flag in "--weights-out", "-o":
            self.refused(self.SOURCE, "also an input", flags=[flag, data])
        self.assertEqual(data.read_bytes(), self.DATA)

    def test_locations_outside_the_folder_are_refused(self):
        for location in "../w.bin", "a/../../w.bin", str(self.tmp / "w.bin"):
            self.refused(adding(external("w", [2], location=location)), "outside")

    def test_a_link_out_of_the_folder_is_refused(self):
        folder = self.tmp / "inner"
        folder.mkdir()
        (self.tmp / "inner.bin").write_bytes(self.DATA)
        (folder / "w.bin").symlink_to("../inner.bin")
        path = self.save(self.SOURCE).rename(folder / "model.onnx")
        self.call("plan", path, "--weights-out", self.weights, status=2, says=["link"])

    def test_a_hub_snapshot_is_all_links(self):
        blobs = self.tmp / "models--a--b" / "blobs"
        snapshot = blobs.parent / "snapshots" / "1"
        shared = self.tmp / "blobs" / "ab"
        for folder in blobs, snapshot, shared:
            folder.mkdir(parents=True)
        (snapshot / "M.ONNX").symlink_to(self.save(self.SOURCE).rename(blobs / "1"))
        (snapshot / "w.bin").symlink_to(blobs / "2")
        (blobs / "2").write_bytes(self.DATA)
        self.assertEqual(self.outputs(snapshot / "M.ONNX", counting(2)), [[5, 7]])
        (blobs / "2").symlink_to((blobs / "2").rename(shared / "2"))
        self.assertEqual(self.outputs(snapshot / "M.ONNX", counting(2)), [[5, 7]])


class DimensionTest(OnnxTest):
    SOURCE = graph(
        [info("a", ["n", None]), info("b", [None, "n"]), info("c", ["2*n + 1"])],
        [],
        "a b c",
    )
    FLAGS = ("--dim", "b.1=3", "--dim", "a.1=4", "--dim", "b.0=0")

    def test_all_unbound_dimensions_are_listed(self):
        self.refused(
            self.SOURCE, "a.0 (n)", "add --dim a.0=N --dim a.1=N --dim b.0=N\n"
        )

    def test_symbols_are_shared_and_unnamed_axes_are_not(self):
        self.assertEqual(self.shapes(self.SOURCE, *self.FLAGS), [[3, 4], [0, 3], [7]])
        dims = self.planned(self.SOURCE, *self.FLAGS)["options"]["dims"]
        self.assertEqual(dims, {"a.0": 3, "a.1": 4, "b.0": 0})

    def test_a_flag_overrides_a_formula(self):
        self.assertEqual(
            self.shapes(self.SOURCE, *self.FLAGS, "--dim", "c.0=9")[2], [9]
        )

    def test_wrong_flags_are_refused(self):
        self.refused(self.SOURCE, "contradicts", flags=[*self.FLAGS, "--dim", "n=4"])
        self.refused(self.SOURCE, "no such", flags=[*self.FLAGS, "--dim", "m=4"])
        self.refused(self.SOURCE, "no such", flags=["--dim", "m=4"])

    def test_a_data_dependent_extent_takes_a_bound(self):
        nodes = [node("NonZero", "x", "y")]
        self.assertEqual(self.shapes(graph(X, nodes, "y"), "--dim", "y.1=1"), [[1, 1]])
        named = graph(X, nodes, "y", infos=[info("y", [1, "found"], I64)])
        report = self.planned(named, "--dim", "found=2", "-o", self.plan)
        self.assertEqual(report["options"]["dims"], {"y.1": 2})
        self.call("verify", self.plan, "--model", "model.onnx")

    def test_an_example_count_is_no_bound(self):
        nodes, infos = [node("NonZero", "x", "y")], [info("y", [1, 1], I64)]
        source = graph([info("x", [5])], nodes, "y", infos=infos)
        self.assertEqual(self.shapes(source), [[1, 5]])

    def test_numbers_in_value_info_count_until_one_proves_wrong(self):
        nodes = [node("Relu", "x", "r"), node("my.Op", "r", "y")]
        infos = [info("r", [1]), info("y", [1])]
        source = graph([info("x", ["n"])], nodes, "y", infos=infos)
        self.assertEqual(self.shapes(source, "--dim", "n=1"), [[1]])
        flags = ["--dim", "n=8"]
        self.refused(source, "out of date", "'r'", "--dim y.0=N", flags=flags)
        flags += ["--dim", "y.0=8", "-o", self.plan]
        self.assertEqual(self.shapes(source, *flags), [[8]])
        self.call("verify", self.plan, "--model", "model.onnx")

    def test_a_plan_records_a_symbol_that_a_formula_read_first(self):
        nodes = [node("my.Op", "x", "y")]
        source = graph([info("x", ["2*k"])], nodes, "y", infos=[info("y", ["k"])])
        report = self.planned(source, "--dim", "k=3", "-o", self.plan)
        self.assertEqual(report["options"]["dims"], {"x.0": 6, "y.0": 3})
        self.call("verify", self.plan, "--model", "model.onnx")

    def test_a_plan_records_what_a_symbol_inside_formulas_decided(self):
        infos = [info("y", ["2*k"]), info("z", ["k + 1"])]
        source = graph(
            [info("x", ["3*k"])], [node("my.Op", "x", "y z")], "y z", infos=infos
        )
        report = self.planned(source, "--dim", "k=2", "-o", self.plan)
        self.assertEqual(report["options"]["dims"], {"x.0": 6, "y.0": 4, "z.0": 3})
        self.call("verify", self.plan, "--model", "model.onnx")

    def test_a_flag_can_fix_an_integer_input(self):
        source = graph([info("n", [1], I64)], [node("ConstantOfShape", "n", "y")], "y")
        self.assertEqual(self.outputs(source, flags=["--dim", "n=3"]), [[0, 0, 0]])


class StructureTest(OnnxTest):
    def test_unsorted_nodes_are_sorted(self):
        nodes = [node("Neg", "a", "y"), node("Add", "x x", "a")]
        self.assertEqual(self.outputs(graph(X, nodes, "y"), counting(2)), [[0, -2]])

    def test_bad_graphs_are_named(self):
        cycle = [node("Neg", "a", "y"), node("Neg", "y", "a")]
        self.refused(graph(X, cycle, "y"), "cycle")
        self.refused(graph(X, RELU * 2, "y"), "'y' is defined twice")
        self.refused(graph([], RELU, "y"), "Relu", "'x' is undefined")
        self.refused(graph([info("x")], RELU, "y"), "'x'", "no shape")

    def test_values_without_a_fixed_size_are_refused(self):
        sequence = field(1, "x") + field(2, field(4, b""))
        self.refused(graph([sequence], [], "x"), "'x' is a sequence")
        self.refused(graph(X, [node("Optional", "x", "y")], "y"), "optionals")
        self.refused(graph([info("x", [1], STRING)], [], "x"), "'x'", "strings")

    def test_deep_nesting_is_refused(self):
        for depth, words in (17, "more than 16"), (200, "damaged"):
            nodes = [node("Identity", "x", "y")]
            for _ in range(depth):
                arms = graph([], nodes, "y"), graph([], [], "x")
                nodes = [node("If", "c", "y", then_branch=arms[0], else_branch=arms[1])]
            self.refused(graph([*X, info("c", [], BOOL)], nodes, "y"), words)

    def test_origins_come_from_either_exporter(self):
        script = field(3, "/layer1/layer1.0/relu/Relu") + field(
            6, "lib/site-packages/torch/nn/f.py(3): relu\nnet.py(12): forward\n"
        )
        dynamo = pairs(
            9,
            {
                "pkg.torch.onnx.name_scopes": "['', 'layer1', 'layer1.0.relu', 'relu']",
                "pkg.torch.onnx.stack_trace": 'File "net.py", line 12, in f\n g()',
            },
        )
        for extra in script, dynamo:
            report = self.report("inspect", self.save(graph(X, [RELU[0] + extra], "y")))
            self.assertEqual(report["peak"]["at"]["module"], "layer1.0.relu")
            self.assertEqual(report["peak"]["at"]["source"], "net.py:12")

    def test_the_fingerprint_covers_edges_but_not_names(self):
        def subtracting(inputs, result):
            nodes = [node("Sub", inputs, result)]
            return self.save(graph([*X, info("z", [2])], nodes, result))

        self.call("plan", subtracting("x z", "y"), "-o", self.plan)
        self.call("verify", self.plan, "--model", subtracting("x z", "other"))
        self.call("verify", self.plan, "--model", subtracting("z x", "y"), status=1)

    def test_the_fingerprint_covers_shapes_from_value_info(self):
        def giving(extent):
            infos = [info("y", [extent])]
            return self.save(graph(X, [node("my.Op", "x", "y")], "y", infos=infos))

        self.call("plan", giving(2), "-o", self.plan)
        self.call("verify", self.plan, "--model", giving(3), status=1)


class DamageTest(OnnxTest):
    BODY = graph([info("i"), info("on"), info("v")], [node("Neg", "v", "u")], "on u u")
    WHOLE = model(
        graph(
            [info("x", [2, 3])],
            [
                node("Shape", "x", "s"),
                node("Gather", "s order", "t"),
                node("Reshape", "x t", "r"),
                node("Pad", "r pads", "p", mode="reflect"),
                node("local.Twice", "p", "d"),
                node("Loop", "count - d", "y z", body=BODY),
            ],
            "y z",
            [ints("order", 1, 0), ints("pads", 1, 0, 0, 1), ints("count", 2)],
        ),
        functions=[function("Twice", "a", [node("Concat", "a a", "b", axis=1)], "b")],
    )

    def test_cut_files_are_refused(self):
        self.assertEqual(self.shapes(self.WHOLE), [[4, 6], [2, 4, 6]])
        for length in range(0, len(self.WHOLE), 13):
            self.refused(self.WHOLE[:length], "model.onnx")
        self.refused(b"version https://git-lfs.github.com/spec/v1\n", "LFS")

    def test_flipped_bits_never_crash(self):
        chance = random.Random(5)
        for _ in range(150):
            data = bytearray(self.WHOLE)
            place = chance.randrange(len(data))
            data[place] ^= 1 << chance.randrange(8)
            command = [MEMPLAN, "plan", self.save(bytes(data)), "--json"]
            done = subprocess.run(command, capture_output=True, check=False)
            self.assertIn(done.returncode, (0, 2), (place, done.stderr))
