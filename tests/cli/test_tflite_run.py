"""Running .tflite files on memplan's runtime."""

import shutil
import struct
import zlib

import tflite_models
from audio_models import MODELS
from harness import CommandTest, numbered, read_npy, write_npy
from quantized_models import NONE, SAME, VALID, Network, inputs_of
from tflite_files import Array, Model, Scalar, flexbuffer

OURS = ["--runtime", "memplan"]
DESCRIPTIONS = {"i8": "|i1", "u8": "|u1", "i16": "<i2", "f32": "<f4"}


def scheme(scale, zero):
    return {4: {2: Array("f", [scale]), 3: Array("q", [zero])}}


class TfliteRunTest(CommandTest):
    def save(self, model):
        path = self.tmp / "model.tflite"
        path.write_bytes(model.file())
        return path

    def planned(self, model, *flags, **expected):
        files = ["-o", self.plan, "--weights-out", self.weights]
        return self.call("plan", self.save(model), *OURS, *files, *flags, **expected)

    def figures(self, model, *flags):
        return self.report("plan", self.save(model), *OURS, *flags)

    def outputs(self, model, inputs, *flags):
        """The values of each, for a list of values for each input."""
        self.planned(model, *flags)
        arguments = []
        for i, values in zip(model.main.inputs, inputs, strict=True):
            tensor, path = model.main.tensors[i], self.tmp / f"x{i}.npy"
            write_npy(path, DESCRIPTIONS[tensor.dtype], tensor.shape, values)
            arguments += ["--input", path]
        shutil.rmtree(self.out, ignore_errors=True)
        files = ["--weights", self.weights, "--output-dir", self.out]
        self.call("run", self.plan, *files, *arguments)
        return [read_npy(path)[2] for path in numbered(self.out, "output")]

    def test_quantised_operators_give_the_bits_of_the_host(self):
        for name, (build, expected) in MODELS.items():
            n = build()
            inputs = [values for _, values in inputs_of(n)]
            code = "h" if n.dtype == "i16" else "b"
            for flags in ([], ["--target", "cortex-m4", "--arena-budget", "min"]):
                with self.subTest(name, flags=flags):
                    outputs = self.outputs(n.model, inputs, *flags)
                    values = [value for output in outputs for value in output]
                    data = struct.pack(f"<{len(values)}{code}", *values)
                    self.assertEqual(zlib.crc32(data), expected)

    def test_a_last_row_that_no_window_reaches_is_not_streamed(self):
        for height in range(9, 43, 4):
            n = Network()
            x = n.input(1, height + 16, 11, 3)
            shape, plain = [1, height + 16, 11, 5], [VALID, 1, 1, NONE]
            x = n.op("CONV_2D", [x, *n.parameters(x, [5, 1, 1, 3])], shape, plain)
            shape = [1, height, 7, 4]
            x = n.move("SLICE", x, [n.ints([0, 8, 2, 0]), n.ints(shape)], shape)
            shape = [1, (height + 2) // 3, 3, 4]
            x = n.move("MAX_POOL_2D", x, [], shape, [VALID, 3, 3, 1, 1, NONE])
            n.graph.outputs = [x]
            self.planned(n.model, "--arena-budget", "min")

    def test_uint8_weights_have_zero_points(self):
        model = Model()
        g = model.main
        x = g.input([1, 1, 2, 1], "u8", fields=scheme(0.5, 100))
        data = model.buffer({0: bytes([10, 200, 255])})
        weight = g.tensor([1, 1, 3, 1], "u8", data, fields=scheme(0.25, 190))
        result = {"dtype": "u8", "fields": scheme(2.0, 128)}
        g.outputs = [g.op("CONV_2D", [x, weight, -1], None, [SAME, 1, 1], **result)]
        # (4 * 10 - 8 * 65) / 16 and (4 * -180 - 8 * 10) / 16
        self.assertEqual(self.outputs(model, [[104, 92]]), [[128 - 30, 128 - 50]])

    def test_weights_of_float_operators_are_widened(self):
        model = Model()
        g = model.main
        halves = g.tensor([2], "f16", model.buffer({0: struct.pack("<2e", 0.5, -9)}))
        matrix = g.constant([2, 2], [1, 2, 3, -4], "i8", scale=0.5)
        operands = [g.input([1, 2]), matrix, g.op("DEQUANTIZE", [halves])]
        g.outputs = [g.op("FULLY_CONNECTED", operands, options=[Scalar("b", 1)])]
        self.assertEqual(self.outputs(model, [[4, 1]]), [[3.5, 0]])
        self.planned(model, says=["widened to float32"])

    def convolution(self, weights="i8", pad_value=None):
        n = Network()
        x = n.input(1, 16, 16, 16)
        arguments = [n.ints([0, 0, 1, 1, 1, 1, 0, 0], [4, 2])]
        if pad_value is not None:
            arguments.append(n.graph.constant([1], [pad_value], "i8"))
        x = n.move("PADV2", x, arguments, [1, 18, 18, 16])
        filters = n.parameters(x, [16, 3, 3, 16], dtype=weights)
        y = n.op("CONV_2D", [x, *filters], [1, 8, 8, 16], [VALID, 2, 2, NONE])
        n.graph.outputs = [n.op("MEAN", [y, n.ints([1, 2])], [1, 16])]
        return n

    def test_padding_with_the_zero_point_takes_no_memory(self):
        for value in (None, 99):
            n = self.convolution(pad_value=value)
            inputs = [values for _, values in inputs_of(n)]
            self.assertEqual(
                self.outputs(n.model, inputs),
                self.outputs(n.model, inputs, "--as-given"),
            )
            arena = self.figures(n.model)["arena_bytes"]
            self.assertEqual(arena, 4096 + (1024 if value is None else 18 * 18 * 16))

    def test_weights_of_4_bits_stay_so(self):
        wide, narrow = (
            self.figures(self.convolution(weights).model, "--target", "cortex-m4")
            for weights in ("i8", "i4")
        )
        self.assertEqual(wide["weight_bytes"] - narrow["weight_bytes"], 16 * 9 * 8)

    def test_an_input_can_be_external(self):
        model = self.convolution().model
        report = self.figures(model, "--input-policy", "external")
        self.assertEqual(report["arena_bytes"], 1024 + 16)
        for flags in (["--input-policy", "external"], ["--weights-out", self.weights]):
            says = [flags[0], "--runtime memplan"]
            self.call("plan", self.save(model), *flags, status=2, says=says)

    def test_other_kernels_get_the_operators_as_they_are(self):
        model = self.convolution().model
        for flags in (["--as-given"], ["--in-place"], ["--header", "model.h"]):
            report = self.figures(model, *flags)
            self.assertIn("CONV_2D", str(report["ranks"][0]["opaque_operators"]))

    def test_a_variable_has_its_first_value(self):
        for computed in (False, True):
            model = tflite_models.counter(computed)
            self.assertEqual(self.outputs(model, [[1, -1]]), [[5, 7]])

    def test_a_branch_follows_the_data(self):
        model = Model()
        g, arms = model.main, [model.subgraph(), model.subgraph()]
        arms[0].outputs = [arms[0].op("NEG", [arms[0].input([1])])]
        arms[1].outputs = [arms[1].input([1])]
        x = g.input([1])
        negative = g.op("LESS", [x, g.constant([1], [0])], dtype="bool")
        g.outputs = [g.op("IF", [negative, x], options=[arm.number for arm in arms])]
        for value in (-3, 4):
            self.assertEqual(self.outputs(model, [[value]]), [[abs(value)]])

    def test_a_loop_runs_if_constants_count_its_rounds(self):
        model = Model()
        g, test, body = model.main, model.subgraph(), model.subgraph()
        test.outputs = [
            test.op("LESS", [test.input([1]), test.constant([1], [3])], dtype="bool")
        ]
        test.input([1])
        count, value = body.input([1]), body.input([1])
        count = body.op("ADD", [count, body.constant([1], [1])])
        body.outputs = [count, body.op("MUL", [value, count])]
        g.outputs = [g.tensor([1]), g.tensor([1])]
        x = g.input([1])
        g.add("WHILE", [g.constant([1], [0]), x], g.outputs, [test.number, body.number])
        self.assertEqual(self.outputs(model, [[7]]), [[3], [42]])

        g.operators[0].inputs[0] = x
        says = ["WHILE", "depends on data"]
        self.planned(model, status=2, says=says)
        self.call("plan", self.save(model), *OURS, says=[*says, "stay opaque"])

    def test_detection(self):
        model = Model()
        g = model.main
        # The first two overlap, and the last scores too little.
        anchors = [1, 1, 2, 2, 1, 1.25, 2, 2, 9, 9, 2, 4, 20, 20, 2, 2]
        scores = [1, 0.5, 0, 1, 0.375, 0.75, 1, 0.25, 0, 1, 0.125, 0]
        codes = [0] * 8 + [5, 0, 0, 0] + [0] * 4
        operands = [g.input([1, 4, 4]), g.input([1, 4, 3]), g.constant([4, 4], anchors)]
        # The converter leaves these shapes out.
        g.outputs = [g.tensor([]) for _ in range(4)]
        g.add("TFLite_Detection_PostProcess", operands, g.outputs)
        options = {"max_detections": 4, "max_classes_per_detection": 1}
        options |= {"nms_score_threshold": 0.25, "nms_iou_threshold": 0.5}
        options |= {f"{axis}_scale": 10.0 for axis in "xywh"} | {"num_classes": 2}
        first, second, third = [0, 0, 2, 2], [0, 0.25, 2, 2.25], [9, 7, 11, 11]
        across = [second + third + [0] * 8, [1, 0, 0, 0], [0.75, 0.25, 0, 0], [2]]
        within = [
            second + first + third + [0] * 4,
            [1, 0, 0, 0],
            [0.75, 0.5, 0.25, 0],
            [3],
        ]
        for regular, expected in enumerate([across, within]):
            given = flexbuffer(options | {"use_regular_nms": regular})
            g.operators[0].fields[5] = given
            self.assertEqual(self.outputs(model, [codes, scores]), expected)
        g.operators[0].fields[5] = given[40:]
        self.planned(model, status=2, says=["custom options are damaged"])

    def test_what_does_not_run_is_named(self):
        def unknown(n, x):
            return n.op("MyOperator", [x])

        def by_blocks(n, x):
            weight, bias = n.parameters(x, [3, 4])
            n.like(weight)[4][4] = Scalar("B", 2)
            return n.op("FULLY_CONNECTED", [x, weight, bias], [1, 3])

        def short_data(n, x):
            return n.op("ADD", [x, n.graph.constant([4], [1], "i8", scale=1)])

        def no_scale(n, x):
            return n.op("ADD", [x, n.graph.constant([4], [1] * 4, "i8")])

        def wrong_shape(n, x):
            return n.op("FULLY_CONNECTED", [x, *n.parameters(x, [3, 4])], [1, 9])

        def varying_order(n, x):
            return n.move("TRANSPOSE", x, [n.graph.input([2], "i32")], [4, 1])

        for build, why in (
            (unknown, "no rule"),
            (by_blocks, "by blocks"),
            (short_data, "cut short"),
            (no_scale, "with a scale"),
            (wrong_shape, "these shapes"),
            (varying_order, "must be a constant"),
        ):
            n = Network()
            n.op("RELU", [build(n, n.input(1, 4))])
            name = n.graph.operators[0].name
            report = self.figures(n.model)
            self.assertEqual(len(report["ranks"][0]["opaque_operators"]), 1)
            (note,) = report["notes"]
            for words in (f"{name} does not run", why, "--runtime host"):
                self.assertIn(words, note)

    def test_models_of_the_host_tests_plan(self):
        for build in (
            tflite_models.with_if,
            tflite_models.with_while,
            tflite_models.resource_variables,
            tflite_models.elementwise,
            tflite_models.rewritten_shapes,
            tflite_models.awkward,
        ):
            with self.subTest(build.__name__):
                self.assertEqual(self.figures(build())["notes"], [])

    def test_other_signatures_and_dynamic_axes_are_noted(self):
        model = tflite_models.called_twice_and_never()
        (note,) = self.figures(model)["notes"]
        self.assertIn("Nothing calls subgraph", note)
        model.main.tensors[0].fields[7] = [-1]
        self.assertIn("stored shapes", self.figures(model)["notes"][0])

    def test_check_replays_the_runtime(self):
        path, baseline = self.save(self.convolution().model), self.tmp / "b.json"
        self.call("check", path, *OURS, "--baseline", baseline, "--update")
        self.call("check", path, "--baseline", baseline)
        self.save(self.convolution(pad_value=99).model)
        self.call("check", path, "--baseline", baseline, status=1)
