"""`apply` on the whole tensor arena: scratch, targets, budgets and overlaps."""

import io
import itertools
import random
import re
import zipfile

import cmsis_nn_models
import tflite_models as models
from quantized_models import NONE, ON, SAME, VALID, Network
from test_tflite import TfliteTest, unary
from tflite_files import Model, offsets_in

TARGETS = ["x86-64", "mcu32", "cortex-m4", "cortex-m55"]
OVERLAPS = ["--in-place", "--target", "x86-64"]


def convolve(n, x, channels, window=3, stride=1):
    """Depthwise without `channels`."""
    _, height, width, depth = n.shape(x)
    shape = [1, -(-height // stride), -(-width // stride), channels or depth]
    if channels:
        filters = n.parameters(x, [channels, window, window, depth])
        return n.op("CONV_2D", [x, *filters], shape, [SAME, stride, stride, NONE])
    filters = n.parameters(x, [1, window, window, depth], 3)
    options = [SAME, stride, stride, 1, NONE]
    return n.op("DEPTHWISE_CONV_2D", [x, *filters], shape, options)


def layers(size, depth, *steps):
    n = Network()
    x = n.input(1, size, size, depth)
    for step in steps:
        x = convolve(n, x, *step)
    n.graph.outputs = [x]
    return n.model


def random_layers(seed):
    """Their scratch is about as large as their tensors."""
    rng = random.Random(seed)
    steps = [
        (rng.choice([None, *range(4, 20, 2)]), rng.choice([1, 3, 3]))
        for _ in range(rng.randint(4, 7))
    ]
    return layers(12, 4, *steps)


def bottleneck():
    """Its one large tensor can be made and used in stripes."""
    return layers(64, 2, (16, 1), (None, 3, 2), (2, 1))


def late_dense():
    """Its last operator would free the most if it came first."""
    n = Network()
    x, rows = n.input(1, 8, 8, 4), n.input(2, 4, 4096)
    for channels in (4, 4, 4, 4):
        x = convolve(n, x, channels)
    x = n.move("RESIZE_BILINEAR", x, [n.ints([64, 64])], [1, 64, 64, 4], [0])
    x = n.op("MEAN", [x, n.ints([1, 2])], [1, 1, 1, 4], [ON])
    matrix = n.parameters(rows, [2, 4096], per_channel=False)
    options = [NONE, NONE, ON]
    n.graph.outputs = [x, n.op("FULLY_CONNECTED", [rows, *matrix], [2, 4, 2], options)]
    return n.model


def by_target(report, key):
    return {row["target"]: row[key] for row in report["targets"]}


class ArenaTest(TfliteTest):
    def needs(self, model, *flags, key="bytes"):
        rows = self.planned(model, *flags)["host_needs"]
        return {row["target"]: row[key] for row in rows}

    def missed(self, model, *flags, says=()):
        path, out = self.save(model), self.tmp / "out.tflite"
        self.call("apply", path, "-o", out, *flags, status=1, says=says)
        report = self.report("apply", path, "-o", out, *flags, status=1)
        self.assertFalse(out.exists() or report["changed"])
        return report


class ScratchTest(ArenaTest):
    def test_no_target_loses_and_plan_foresees_what_each_gains(self):
        gains = 0
        for seed in range(7, 13):
            with self.subTest(seed):
                model = random_layers(seed)
                before = self.needs(model)
                foreseen = self.needs(model, key="applied_bytes")
                report, data = self.apply(model)
                after = self.needs(data)
                self.assertEqual(after, foreseen)
                self.assertEqual(by_target(report, "before_bytes"), before)
                self.assertEqual(by_target(report, "after_bytes"), after)
                self.assertTrue(all(after[t] <= before[t] for t in TARGETS))
                self.assertEqual(data == model.file(), after == before)
                gains += after != before
        self.assertGreater(gains, 1)

    def test_one_plan_serves_each_target_as_well_as_its_own(self):
        for seed in range(4):
            model = random_layers(seed)
            joint = self.needs(model, key="applied_bytes")
            for target in TARGETS:
                own = self.needs(model, "--target", target, key="applied_bytes")
                self.assertEqual(joint[target], own[target], (seed, target))

    def test_what_one_target_gains_is_not_taken_from_another(self):
        model = random_layers(39)
        before = self.needs(model)
        alone = self.needs(self.apply(model, "--target", "x86-64")[1])
        self.assertLess(alone["x86-64"], before["x86-64"])
        self.assertGreater(alone["cortex-m55"], before["cortex-m55"])
        self.assertEqual(self.apply(model)[1], model.file())

    def test_a_target_whose_scratch_would_land_on_a_variable_is_refused(self):
        model = layers(4, 4, (4, 3), (4, 3))
        g = model.main
        g.add("secret", [g.tensor([4], variable=True)], [])
        g.operators.insert(0, g.operators.pop())
        offsets = [-1] * len(g.tensors)
        offsets[0], offsets[3], offsets[6], offsets[-1] = 256, 320, 256, 0
        path = self.save(model.with_plan(offsets))
        self.call("verify", path, "--target", "mcu32")
        self.call("verify", path, "--target", "cortex-m4", status=1, says=["variable"])

    def test_a_file_that_is_left_alone_has_the_arena_of_plan(self):
        model = models.large_scratch()
        report, data = self.apply(model)
        self.assertEqual(data, model.file())
        self.assertEqual(report["arena_bytes"], self.planned(model)["arena_bytes"])

    def test_unknown_scratch_is_a_caveat(self):
        model = models.ballasted(models.chain())
        model.main.outputs.append(model.main.op("secret", model.main.outputs[:1]))
        self.assertIn("does not know", " ".join(self.apply(model)[0]["notes"]))

    def test_smaller_tensors_are_no_gain_where_loading_takes_more(self):
        model = unary("RELU", width=4)
        self.assertEqual(self.apply(model, "--in-place")[1], model.file())


class BudgetTest(ArenaTest):
    def test_offsets_alone_are_preferred(self):
        model = models.ballasted(models.chain())
        plain, data = self.apply(model)
        budget = plain["tensor_arena_bytes"]
        report, same = self.apply(model, "--arena-budget", budget)
        self.assertEqual((same, report["changes"]), (data, []))

    def test_a_rewrite_meets_the_budget_and_says_what_it_costs(self):
        model, flags = bottleneck(), ["--arena-budget", "48KiB"]
        report, data = self.apply(model, *flags)
        after = self.needs(data)
        self.assertEqual(report["tensor_arena_bytes"], max(after.values()))
        self.assertLessEqual(report["tensor_arena_bytes"], 48 << 10)
        self.assertEqual(after, self.needs(model, *flags, key="applied_bytes"))
        self.assertEqual(report["added_flash_bytes"], len(data) - len(model.file()))
        self.assertTrue(report["changes"])
        self.assertLess(report["extra_flops_ratio"], 0.2)
        added = {"name": "CONCATENATION", "resolver": "AddConcatenation()"}
        self.assertIn(added, report["new_operators"])
        path = self.save(model)
        self.call("apply", path, "-o", path, *flags, says=[added["resolver"]])

    def test_as_given_keeps_the_operators(self):
        flags = ["--as-given", "--arena-budget"]
        self.missed(bottleneck(), *flags, "48KiB", says=["--as-given forbids"])
        data = self.apply(bottleneck(), *flags, "min")[1]
        self.assertEqual(data, self.apply(bottleneck())[1])

    def test_a_header_says_that_it_is_for_the_file_as_it_is(self):
        report = self.planned(
            bottleneck(), "--arena-budget", "48KiB", "--header", "m.h"
        )
        said = f"as it is, with a tensor arena of {report['tensor_arena_bytes']:,}"
        self.assertIn(said, " ".join(report["notes"]))

    def test_models_in_one_arena_get_what_the_other_tails_leave(self):
        paths = ["big.tflite", "deep.tflite"]
        for path, model in zip(
            paths, (bottleneck(), layers(4, 4, *[(256, 1), (4, 1)] * 4)), strict=True
        ):
            (self.tmp / path).write_bytes(model.file())
        target = ["--target", "cortex-m4"]
        budget = self.needs(bottleneck(), *target)["cortex-m4"]
        report = self.report("plan", *paths, *target, "--arena-budget", budget)
        shares = re.findall(r"(\d+) for (\w+\.tflite)", " ".join(report["notes"]))
        for size, path in shares:
            self.call("apply", path, "-o", path, *target, "--arena-budget", size)
        after = self.report("plan", *paths, *target)["tensor_arena_bytes"]
        self.assertEqual(after, report["host_needs"][0]["applied_bytes"])
        self.assertLessEqual(after, budget)

    def test_no_model_is_cut_below_the_head_that_another_needs(self):
        (self.tmp / "wide.tflite").write_bytes(unary("NEG", width=1 << 14).file())
        both = ["plan", "wide.tflite", self.save(bottleneck()), "--target", "mcu32"]
        whole = self.report(*both)["host_needs"][0]["applied_bytes"]
        report = self.report(*both, "--arena-budget", "1KiB", status=1)
        self.assertLessEqual(report["host_needs"][0]["applied_bytes"], whole)

    def test_the_obstacle_has_no_size_that_overlaps_would_belie(self):
        report = self.missed(layers(16, 8, (8, 3)), *OVERLAPS, "--arena-budget", 64)
        self.assertNotRegex(report["held_by"], r"\d bytes")

    def test_a_zip_at_the_end_keeps_true_positions(self):
        for model, flags in (
            (models.ballasted(models.chain()), []),
            (bottleneck(), ["--arena-budget", "min"]),
        ):
            file = io.BytesIO(model.file())
            with zipfile.ZipFile(file, "a") as archive:
                archive.writestr("labels.txt", "cat")
            report, data = self.apply(file.getvalue(), *flags)
            self.assertTrue(report["changed"])
            entry = int.from_bytes(data[-6:-2], "little")
            member = int.from_bytes(data[entry + 42 : entry + 46], "little")
            self.assertEqual(entry, data.rfind(b"PK\1\2"))
            self.assertEqual(member, data.rfind(b"PK\3\4"))

    def test_min_spends_its_arithmetic_once(self):
        model = layers(32, 4, *[(16, 3)] * 3, (2, 3, 2))
        report, data = self.apply(model, "--arena-budget", "min")
        self.assertTrue(report["changes"])
        self.assertLessEqual(report["extra_flops_ratio"], 0.1)
        again = self.apply(data, "--arena-budget", "min")[0]
        self.assertIn("start from the original", again["held_by"])

    def test_a_missed_budget_names_the_least_which_can_then_be_met(self):
        flags = ["--target", "cortex-m4", "--arena-budget"]
        report = self.missed(bottleneck(), *flags, "4KiB", says=["The least"])
        least = report["tensor_arena_bytes"]
        self.assertEqual(report["shortfall_bytes"], least - 4096)
        self.assertTrue(report["held_by"])
        self.apply(bottleneck(), *flags, least)

    def test_a_capacity_tightens_a_budget_but_permits_no_rewrite(self):
        flags = ["--capacity", "64KiB", "--reserve", "16KiB", "--target", "mcu32"]
        self.missed(bottleneck(), *flags)
        for memory in ("rom", "ram"):
            more = ["--arena-budget", "1MiB", "--weights-in", memory]
            report, data = self.apply(bottleneck(), *flags, *more)
            needed = report["tensor_arena_bytes"] + len(data) * (memory == "ram")
            self.assertLessEqual(needed, 48 << 10)

    def test_a_target_that_cannot_run_the_model_is_named_and_left_out(self):
        model = bottleneck()
        n = cmsis_nn_models.Single("i8")
        n.model = model
        # Helium fails where no window reaches the last two columns of one row.
        row, weight = n.input([1, 1, 8, 4]), n.constant([4, 1, 3, 4], "i8", axis=0)
        outputs = model.main.outputs
        n.ending("CONV_2D", [row, weight, n.bias(4)], [1, 1, 2, 4], [VALID, 3, 1])
        model.main.outputs = sorted({*outputs, *model.main.outputs})
        for budget in ("48KiB", "min"):
            report, data = self.apply(model, "--arena-budget", budget)
            self.assertTrue(report["changes"])
            self.assertEqual(list(by_target(report, "after_bytes")), TARGETS[:3])
            self.assertRegex(" ".join(report["notes"]), "out cortex-m55.*--target")
        self.missed(model, "--arena-budget", "1MiB", "--target", "cortex-m55")
        says = ["(on cortex-m55)", "--target x86-64|mcu32|cortex-m4"]
        self.call("check", self.save(data), "--capacity", "1MiB", status=1, says=says)

    def test_a_verdict_names_its_target_after_the_bytes(self):
        path, says = self.save(unary("RELU")), ["bytes on x86-64, against a budget"]
        self.call("plan", path, "--arena-budget", "48", status=1, says=says)

    def test_no_wrong_row_reaches_a_kernel_that_checks_its_values(self):
        for name, cut in (("TANH", True), ("RSQRT", False)):
            n = Network()
            x = convolve(n, convolve(n, n.input(1, 64, 64, 2), 16, 1), None)
            x = n.op(name, [x], scheme=n.scheme(1 / 128, 0))
            n.graph.outputs = [convolve(n, x, 2, 1)]
            report = self.apply(n.model, "--arena-budget", "min")[0]
            self.assertEqual(report["tensor_arena_bytes"] < 64 * 64 * 16, cut)

    def test_no_new_order_meets_a_mistaken_assertion_of_cmsis_nn(self):
        for target, halts in (("mcu32", True), ("cortex-m4", False)):
            flags = ["--arena-budget", "min", "--target", target]
            notes = self.apply(late_dense(), *flags)[0]["notes"]
            self.assertEqual("NDEBUG" in " ".join(notes), halts)

    def test_what_is_refused_or_unknown_does_not_fit(self):
        refused = Model()
        g = refused.main
        g.outputs = [g.op("NEG", [g.input([16], "u8")], dtype="u8")]
        for budget in ("1MiB", "min"):
            self.missed(refused, "--arena-budget", budget, says=["NEG"])
        unknown, flags = unary("secret"), ["--arena-budget", "64KiB"]
        self.missed(unknown, *flags, says=["'secret'", "--reserve"])
        self.missed(unknown, *flags, "--reserve", "64KiB")
        self.apply(unknown, *flags, "--reserve", "1KiB")


def random_window(rng):
    """One operator, and what each element of its result reads, in order."""
    name = rng.choice(["CONV_2D", "DEPTHWISE_CONV_2D", "MAX_POOL_2D"])
    pool = name == "MAX_POOL_2D"
    groups, each = rng.randint(1, 3), 1 if pool else rng.randint(1, 4)
    depth = rng.randint(1, 4) if name == "CONV_2D" else 1
    batch, same = rng.randint(1, 2), rng.random() < 0.6
    extents, sizes, strides, dilations, taps = [], [], [], [], []
    for _ in "hw":
        extent, size, stride = rng.randint(5, 8), rng.randint(1, 3), rng.randint(1, 2)
        dilation = 1 if pool else rng.randint(1, 2)
        reach = (size - 1) * dilation + 1
        count = -(-extent // stride) if same else (extent - reach) // stride + 1
        pad = max((count - 1) * stride + reach - extent, 0) // 2
        starts = range(-pad, count * stride - pad, stride)
        spans = [range(start, start + reach, dilation) for start in starts]
        taps.append([[i for i in span if 0 <= i < extent] for span in spans])
        extents.append(extent)
        sizes.append(size)
        strides.insert(0, stride)
        dilations.insert(0, dilation)

    n, channels = Network(), groups * each
    x = n.input(batch, *extents, groups * depth)
    shape = [batch, len(taps[0]), len(taps[1]), channels]
    options = [SAME if same else VALID, *strides]
    if pool:
        n.move(name, x, [], shape, [*options, *sizes[::-1], NONE])
    elif name == "CONV_2D":
        filters = n.parameters(x, [channels, *sizes, depth])
        n.op(name, [x, *filters], shape, [*options, NONE, *dilations])
    else:
        filters = n.parameters(x, [1, *sizes, channels], 3)
        n.op(name, [x, *filters], shape, [*options, each, NONE, *dilations])
    reads = [
        [
            (((b * extents[0] + y) * extents[1] + x) * groups + c // each) * depth
            for y, x in itertools.product(rows, columns)
        ]
        for b, rows, columns, c in itertools.product(
            range(batch), *taps, range(channels)
        )
    ]
    return n.model, reads


class OverlapTest(ArenaTest):
    def test_verify_takes_the_least_safe_distance_and_none_less(self):
        for seed in range(24):
            for step, status in ((0, 0), (1, 1)):
                model, reads = random_window(random.Random(seed))
                lead = max(written - min(read) for written, read in enumerate(reads))
                # A result never begins above its input.
                lead = max(lead, 0)
                offsets = [-1] * len(model.main.tensors)
                offsets[0], offsets[-1] = 1024 + lead - step, 1024
                with self.subTest(seed=seed, lead=lead):
                    self.call(
                        "verify", self.save(model.with_plan(offsets)), status=status
                    )

    def test_an_overlapped_input_is_still_kept_from_other_tensors(self):
        n = Network()
        x, other = n.input(1, 8, 8, 16), n.input(16)
        n.move("MAX_POOL_2D", x, [], [1, 4, 4, 16], [VALID, 2, 2, 2, 2, NONE])
        n.graph.outputs.append(other)
        for offset, status in ((1088, 0), (1072, 1), (48, 1), (0, 1)):
            n.model.metadata.clear()
            path = self.save(n.model.with_plan([64, offset, 0]))
            self.call("verify", path, status=status)

    def test_an_input_that_is_needed_later_is_not_overlapped(self):
        model = layers(16, 8, (8, 3))
        model.main.outputs.append(0)
        self.assertEqual(self.apply(model, *OVERLAPS)[1], model.file())

    def test_only_overlaps_that_lower_the_arena_are_made(self):
        model = layers(32, 4, (16, 1), (None, 3, 2), (4, 1), (4, 1))
        report, data = self.apply(model, *OVERLAPS)
        self.assertLess(report["applied_bytes"], 32 * 32 * 16 + 512)
        self.assertIn("lets 2 of its convolutions", " ".join(report["notes"]))
        self.assertEqual(self.planned(data)["host_bytes"], report["applied_bytes"])

    def test_overlaps_need_the_flag_and_reference_kernels(self):
        model = layers(16, 8, (8, 3))
        for flags in (OVERLAPS[:1], OVERLAPS[1:], [*OVERLAPS[:2], "cortex-m4"]):
            self.assertEqual(self.apply(model, *flags)[1], model.file())

    def test_cmsis_nn_is_refused_an_overlap_until_apply_undoes_it(self):
        data = self.apply(layers(16, 8, (8, 3)), *OVERLAPS)[1]
        path = self.save(data)
        for target, status in (("mcu32", 0), ("cortex-m55", 1)):
            for command in (["verify"], ["check", "--capacity", "1MiB"]):
                says = ["overlap"] * status
                self.call(*command, path, "--target", target, status=status, says=says)
        report, data = self.apply(data)
        self.assertIn("replaced", " ".join(report["notes"]))
        offsets = offsets_in(data)
        self.assertGreaterEqual(abs(offsets[0] - offsets[-1]), 16 * 16 * 8)
