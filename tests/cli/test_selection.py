"""Resizing, sorting and non-maximum suppression, from both readers."""

import math

from aten_writer import FLOAT, LONG, Name, aten, write_pt2
from onnx_writer import F32, OnnxTest, graph, info, ints, model, node, tensor

A = Name("a")
INF = math.inf
# The second overlaps the first by 2/3, and the fourth has no area.
BOXES = [0, 0, 2, 2, 0, 0, 2, 3, 5, 5, 6, 6, 1, 1, 1, 1]


class SelectionTest(OnnxTest):
    def exported(self, call, **tensors):
        return write_pt2(self.tmp / "m.pt2", ["a"], [call], "y", tensors)

    def assert_close(self, got, wanted):
        for x, y in zip(got, wanted, strict=True):
            self.assertTrue(math.isclose(x, y, abs_tol=1e-4), f"{x} and {y}")

    def resized(self, op, mode, x, size, corners):
        """The results of both readers."""
        shape = [*x[1][:2], *size]
        call = aten(op, "y", self=A, output_size=size, align_corners=corners)
        exported = self.exported(call, a=(FLOAT, x[1]), y=(FLOAT, shape))
        mapping = "align_corners" if corners else "half_pixel"
        resize = node(
            "Resize", "a - - s", "y", mode=mode, coordinate_transformation_mode=mapping
        )
        converted = graph([info("a", x[1])], [resize], "y", [ints("s", *shape)])
        return self.outputs(exported, x) + self.outputs(model(converted, 19), x)

    def test_a_plane_stays_a_plane_in_every_band(self):
        x = F32, [1, 1, 5, 99], [r - c / 8 for r in range(5) for c in range(99)]
        wanted = [r / 20 - c * 98 / 8 / 63 for r in range(81) for c in range(64)]
        for y in self.resized("upsample_bilinear2d", "linear", x, [81, 64], True):
            self.assert_close(y, wanted)

    def test_cubic_repeats_the_edge(self):
        x = F32, [1, 1, 1, 2], [0, 256]
        for y in self.resized("upsample_bicubic2d", "cubic", x, [1, 4], False):
            self.assert_close(y, [-27, 58, 198, 283])

    def test_infinity_reaches_only_its_neighbours(self):
        x = F32, [1, 1, 4], [0, 4, 8, INF]
        for y in self.resized("upsample_linear1d", "linear", x, [8], False):
            self.assertEqual(y, [0, 1, 3, 5, 7, INF, INF, INF])

    def test_a_resize_holds_less_than_another_result(self):
        shape = [1, 8, 128, 128]
        resize = node("Resize", "a - - s", "y", mode="cubic")
        source = graph([info("a", [1, 8, 32, 32])], [resize], "y", [ints("s", *shape)])
        self.assertLess(self.planned(source)["arena_bytes"], 2 * 4 * math.prod(shape))

    def test_a_resize_between_convolutions_is_channels_last(self):
        nodes = [
            node("Conv", "a w", "b"),
            node("Resize", "b - - s", "c", mode="linear"),
            node("Conv", "c w", "y"),
        ]
        weights = [ints("s", 1, 8, 9, 9), tensor("w", F32, [8, 8, 1, 1], [1] * 64)]
        source = graph([info("a", [1, 8, 4, 4])], nodes, "y", weights)
        rewrites = self.report("plan", self.save(source))["rewrites"]
        counts = {each["kind"]: each["count"] for each in rewrites}
        # The image before the resize, and one after each axis.
        self.assertEqual(counts["channels_last"], 3)

    def test_tables_of_other_sizes_are_refused(self):
        call = aten("upsample_linear1d", "y", self=A, output_size=[8])
        before, after = (
            {"a": (FLOAT, [1, 1, n]), "y": (FLOAT, [1, 1, 8])} for n in (3, 4)
        )
        self.call(
            "plan", self.exported(call, **before), "--weights-out", "other.mweights"
        )
        self.outputs(self.exported(call, **after), (F32, [1, 1, 4], [0] * 4))
        arguments = ["--weights", "other.mweights", "--input", "0.npy"]
        self.call(
            "run",
            self.plan,
            *arguments,
            "--output-dir",
            self.out,
            status=2,
            says=["other.mweights"],
        )

    def test_uneven_windows_and_factors(self):
        x = F32, [1, 1, 5], [4, 1, 2, 0, 3]
        for op, wanted in {
            "upsample_nearest1d": [4, 1, 0],
            "_upsample_nearest_exact1d": [4, 2, 3],
            "adaptive_max_pool1d": [4, 2, 3],
        }.items():
            call = aten(op, "y", self=A, output_size=[3])
            if "pool" in op:
                call["outputs"].append({"as_tensor": {"name": "i"}})
            shapes = {
                "a": (FLOAT, x[1]),
                "y": (FLOAT, [1, 1, 3]),
                "i": (LONG, [1, 1, 3]),
            }
            self.assertEqual(self.outputs(self.exported(call, **shapes), x), [wanted])

    def test_sorts_are_stable_both_ways(self):
        x = F32, [5], [1, math.nan, 0, 1, -INF]
        for down, wanted in ((False, [4, 2, 0, 3, 1]), (True, [1, 0, 3, 2, 4])):
            call = aten("argsort.stable", "y", self=A, stable=True, descending=down)
            exported = self.exported(call, a=(FLOAT, [5]), y=(LONG, [5]))
            self.assertEqual(self.outputs(exported, x), [wanted])

    def suppression(self, *after, operands="a b most iou least"):
        inputs = [info("a", [1, 4, 4]), info("b", [1, 2, 4])]
        nodes = [node("NonMaxSuppression", operands, "k"), *after]
        constants = [ints("most", 3), ints("two", 2)]
        constants += [tensor(name, F32, [], [0.5]) for name in ("iou", "least")]
        return graph(inputs, nodes, "y" if after else "k", constants)

    def test_kept_boxes_are_padded_to_their_bound(self):
        x = (F32, [1, 4, 4], BOXES), (F32, [1, 2, 4], [1, 2, 0, 3, 1, 1, 1, 0])
        kept = [0, 0, 3, 0, 0, 1, 0, 1, 0, 0, 1, 2]
        source = self.suppression()
        self.assertEqual(self.outputs(source, *x), [kept + [-1] * 6])
        self.assertEqual(self.outputs(source, *x, flags=["--dim=k.0=4"]), [kept])
        self.outputs(source, *x, flags=["--dim=k.0=3"], status=2, says=["more than 3"])
        self.assertEqual(self.outputs(self.suppression(operands="a b"), *x), [[]])
        column = self.suppression(node("Gather", "k two", "y", axis=1))
        self.assertEqual(self.outputs(column, *x), [[3, 1, 0, 2, -1, -1]])

    def test_what_is_computed_from_kept_boxes_is_padded_too(self):
        x = (F32, [1, 4, 4], BOXES), (F32, [1, 2, 4], [1, 2, 0, 3, 1, 1, 1, 0])
        source = self.suppression(
            node("GatherND", "b k", "scores"),
            node("Gather", "k two", "boxes", axis=1),
            node("Gather", "b boxes", "both", axis=2),
            node("Transpose", "both", "turned", perm=[0, 1, 3, 2]),
            node("Add", "turned scores", "y"),
        )
        sums = [6, 4, 2, 1, -1, -1], [3, 3, 2, 2, -1, -1]
        self.assertEqual(self.outputs(source, *x), [sums[0] + sums[1]])

    def test_suppression_is_opaque_where_padding_would_count(self):
        for reader in (
            node("Gather", "k two", "y"),
            node("Concat", "k k", "y", axis=0),
            node("ReduceMin", "k", "y"),
            node("Shape", "k", "y"),
        ):
            report = self.planned(self.suppression(reader))
            self.assertIn("would take the padding", str(report["notes"]))
            (opaque,) = report["opaque_operators"]
            self.assertEqual(opaque["name"], "NonMaxSuppression")
