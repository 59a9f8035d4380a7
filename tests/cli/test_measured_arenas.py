"""Compares the tensor arena with what builds of TFLite Micro were seen to need."""

import csv
import json
import subprocess

import cmsis_nn_models
import tflite_models
from harness import MEMPLAN, ROOT, CommandTest

MEASURED = ROOT / "tests" / "fixtures" / "tensor_arenas.csv"
MODELS = cmsis_nn_models.CASES | {b.__name__: b() for b in tflite_models.BUILT}


def measured():
    lines = MEASURED.read_text().splitlines()
    rows = csv.DictReader(line for line in lines if not line.startswith("#"))
    return {row.pop("models"): row for row in rows}


class MeasuredArenasTest(CommandTest):
    def needs(self, names):
        paths = [self.tmp / f"{name}.tflite" for name in names]
        for path in paths:
            path.write_bytes(MODELS[path.stem].file())
        done = subprocess.run(
            [MEMPLAN, "plan", *paths, "--json"], capture_output=True, check=False
        )
        return {need["target"]: need for need in json.loads(done.stdout)["host_needs"]}

    def compare(self, needs, row):
        # GCC shortens enums on Arm, and the figures also hold for compilers that do
        # not. Once set-up is over, that costs the same with and without CMSIS-NN,
        # but for padding.
        spare_after_set_up = set()
        for target, cell in row.items():
            need = needs[target]
            if not cell:
                continue
            self.assertEqual(bool(need["refusals"]), cell == "fails", need)
            if cell == "fails":
                continue
            spare = need["bytes"] - int(cell)
            self.assertTrue(0 <= spare <= int(cell) // 100 + 256, (cell, need))
            if target != "x86-64" and all(p["name"] != "set_up" for p in need["parts"]):
                spare_after_set_up.add(spare)
        if spare_after_set_up:
            spread = max(spare_after_set_up) - min(spare_after_set_up)
            self.assertLessEqual(spread, 16, (row, needs))

    def test_each_figure_is_the_measured_one_or_just_above(self):
        for names, row in measured().items():
            with self.subTest(names):
                self.compare(self.needs(names.split()), row)

    def test_every_case_is_measured(self):
        self.assertLessEqual(cmsis_nn_models.CASES.keys(), measured().keys())

    def written(self, model):
        path = self.tmp / "model.tflite"
        path.write_bytes(model.file())
        return path

    def warns(self, path):
        return any("miscomputes" in note for note in self.report("plan", path)["notes"])

    def test_names_the_rows_that_helium_was_seen_to_miscompute(self):
        same, valid = cmsis_nn_models.SAME, cmsis_nn_models.VALID
        for width, window, stride, padding, wrong in [
            (12, 4, 1, same, False),
            (12, 3, 2, same, False),
            (13, 3, 2, same, False),
            (12, 5, 2, same, True),
            (12, 7, 2, same, True),
            (13, 3, 2, valid, False),
            (12, 3, 2, valid, True),
            (3, 7, 2, same, False),
        ]:
            with self.subTest(width=width, window=window, stride=stride, pad=padding):
                model = cmsis_nn_models.conv(
                    [1, 1, width, 8], (1, window), stride=stride, padding=padding
                )
                self.assertEqual(self.warns(self.written(model)), wrong)

    def test_names_the_transposed_convolutions_that_were_seen_to_go_wrong(self):
        for depth, window, stride, wrong, overruns in [
            (8, (3, 3), (2, 2), False, False),
            (8, (3, 3), (1, 1), False, False),
            (8, (4, 4), (2, 2), True, False),
            (17, (4, 4), (2, 2), False, False),
            (8, (2, 2), (1, 3), False, True),
        ]:
            with self.subTest(depth=depth, window=window, stride=stride):
                model = cmsis_nn_models.transposed([1, 9, 8, depth], window, stride)
                path = self.written(model)
                self.assertEqual(self.warns(path), wrong)
                needs = self.report("plan", path)["host_needs"]
                refused = [bool(need["refusals"]) for need in needs]
                self.assertEqual(refused, [False, False, overruns, overruns])

    def test_a_rewrite_makes_no_row_that_helium_miscomputes(self):
        # Folding this pad would save memory.
        model = cmsis_nn_models.conv(
            [1, 1, 403, 8], (1, 5), stride=2, padding=cmsis_nn_models.VALID
        )
        g = model.main
        padded = g.inputs.pop()
        pads = g.constant([4, 2], [0, 0, 0, 0, 1, 2, 0, 0], "i32")
        row = g.input([1, 1, 400, 8], "i8", scale=cmsis_nn_models.SCALE)
        g.add("PAD", [row, pads], [padded])
        g.operators.reverse()
        self.call("apply", self.written(model), "--arena-budget", "min", "-o", self.out)
        self.assertFalse(self.warns(self.out))
