"""All that a host needs, in reports, verdicts, headers and the gate."""

import json
import re
import struct

import tflite_models as models
from harness import FIXTURES, CommandTest, field, follow
from int8_net import quantized
from pte_files import CELL, Method, program
from test_tflite import unary
from tflite_files import Model, Scalar

TARGETS = ["x86-64", "mcu32", "cortex-m4", "cortex-m55"]


def convolutions(side, *channels, dtype="i8"):
    """A chain of 3 x 3 convolutions on a square image."""
    model = Model()
    g = model.main
    scaled = {"dtype": dtype, "fields": quantized([0.5])}
    x = g.input([1, side, side, 4], **scaled)
    for count in channels:
        shape = [count, 3, 3, g.tensors[x].shape[3]]
        data = model.buffer({0: bytes(9 * count * shape[3])})
        weight = g.tensor(shape, buffer=data, **scaled)
        bias = g.constant([count], [0] * count, "i32", scale=0.25)
        options = [Scalar("b", 0), 1, 1]
        shape = [1, side, side, count]
        x = g.op("CONV_2D", [x, weight, bias], shape, options, **scaled)
    g.outputs = [x]
    return model


def delegated(blob):
    m = Method()
    m.outputs = [m.tensor(4, 4)]
    m.delegate([m.input(4, 0)], m.outputs)
    m.delegates[0][1] = {}
    return program(m, fields={3: [{0: ("B", list(blob))}]})


class HostTest(CommandTest):
    def save(self, model, name="model.tflite"):
        data = model if isinstance(model, bytes) else model.file()
        (self.tmp / name).write_bytes(data)
        return name

    def arena(self, *args):
        return self.report("plan", *args)["tensor_arena_bytes"]

    def said(self, *args, **expected):
        """The text, on one line."""
        return " ".join(self.call(*args, **expected).split())


class TargetTest(HostTest):
    def test_each_target_is_reported_and_the_largest_judges(self):
        path = self.save(convolutions(4, 64, 8))
        report = self.report("plan", path)
        needs = {need["target"]: need for need in report["host_needs"]}
        self.assertEqual(list(needs), TARGETS)
        for target, need in needs.items():
            self.assertEqual(self.arena(path, "--target", target), need["bytes"])
            self.assertEqual(sum(p["bytes"] for p in need["parts"]), need["bytes"])
        largest = max(need["bytes"] for need in needs.values())
        self.assertGreater(largest, report["host_bytes"])
        self.assertEqual(needs[report["target"]]["bytes"], largest)
        for key in ("tensor_arena_bytes", "required_bytes"):
            self.assertEqual(report[key], largest)
        for command in ("plan", "inspect"):
            self.assertIn(f"{largest:,}", self.call(command, path).splitlines()[0])

    def test_verify_reports_the_target_that_it_is_given(self):
        path = self.save(convolutions(4, 8))
        report = self.report("verify", path, "--target", "mcu32")
        size = self.arena(path, "--target", "mcu32")
        self.assertEqual(report["tensor_arena_bytes"], size)

    def test_cortex_m4_is_a_target_of_both_runtimes(self):
        plan = ("plan", self.save(convolutions(4, 8)), "--target", "cortex-m4")
        host, ours = self.report(*plan), self.report(*plan, "--runtime", "memplan")
        self.assertEqual(
            (host["flash_bytes"], ours["tensor_arena_bytes"]), (None, None)
        )
        self.assertTrue(host["tensor_arena_bytes"] and ours["flash_bytes"])

    def test_another_runtime_s_target_is_refused_with_the_remedy(self):
        path, pte = self.save(unary("NEG")), self.save(delegated(b"a"), "model.pte")
        for args, remedy in (
            ((path, "--target", "cpu"), "add --runtime memplan"),
            ((path, "--target-threads", 2), "needs --runtime memplan"),
            (
                (path, "--target", "mcu32", "--runtime", "memplan"),
                "leave out --runtime",
            ),
            ((pte, "--target", "x86-64"), "leave it out"),
        ):
            self.call("plan", *args, status=2, says=[remedy])

    def test_a_stored_plan_and_its_page_explain_the_parts(self):
        path = self.save(convolutions(4, 64))
        needs = self.report("plan", path, "-o", self.plan)["host_needs"]
        self.assertEqual(self.report("inspect", self.plan)["host_needs"], needs)
        text = self.said("inspect", self.plan, "--html", "page.html")
        for part in needs[0]["parts"]:
            self.assertIn(part["about"], (self.tmp / "page.html").read_text())
        self.assertIn("channels: a multiplier", text)

    def test_a_damaged_plan_cannot_multiply_one_long_refusal(self):
        self.call("plan", self.save(convolutions(4, 8, dtype="u8")), "-o", "a.mplan")
        data = bytearray((self.tmp / "a.mplan").read_bytes())
        at = follow(data, 0)
        for number in (4, 39):  # Plan.programs, Program.host_needs
            at = follow(data, follow(data, field(data, at, number)) + 4)
        at = field(data, at, 4)  # HostNeed.refusals
        struct.pack_into("<I", data, at, len(data) - at)
        count, length = 100, 2**16
        data += struct.pack(f"<{count + 2}I", count, *range(4 * count, 0, -4), length)
        path = self.save(bytes(data + b"x" * length + bytes(4)), "a.mplan")
        refusals = self.report("inspect", path)["host_needs"][0]["refusals"]
        self.assertEqual([len(text) for text in refusals], [1000] * count)


class VerdictTest(HostTest):
    def test_a_capacity_judges_the_file_as_it_is(self):
        path = self.save(models.chain())
        before = self.report("plan", path)
        after = max(need["applied_bytes"] for need in before["host_needs"])
        self.assertLess(after, before["tensor_arena_bytes"])
        for command in ("plan", "inspect", "check"):
            self.call(command, path, "--capacity", before["tensor_arena_bytes"])
            says = ["`memplan apply` would make it fit"]
            self.call(command, path, "--capacity", after, status=1, says=says)
        says = [f"--arena-budget {after - 1}", "--runtime memplan"]
        self.call("check", path, "--capacity", after - 1, status=1, says=says)
        self.call("apply", path, "-o", path)
        self.assertEqual(self.arena(path), after)

    def test_apply_is_not_promised_to_fit_where_it_would_not(self):
        unknown = models.chain()
        unknown.main.outputs = [unknown.main.op("secret", unknown.main.outputs)]
        for model, place in ((models.chain(), "ram"), (unknown, "rom")):
            flags = (self.save(model), "--target", "mcu32", "--weights-in", place)
            required = self.report("plan", *flags)["required_bytes"]
            flags = (*flags, "--capacity", required - 1)
            self.call("apply", *flags, "-o", "out.tflite", status=1)
            self.assertIn("would bring the", self.said("check", *flags, status=1))

    def test_a_budget_is_met_in_plan_when_it_is_in_apply(self):
        path = self.save(models.chain())
        after = max(n["applied_bytes"] for n in self.report("plan", path)["host_needs"])
        for budget, status in ((after, 0), (after - 1, 1)):
            flags = ("--arena-budget", budget)
            self.call("apply", path, "-o", "out.tflite", *flags, status=status)
            says = ["after `memplan apply`: "]
            self.call("plan", path, *flags, status=status, says=says)
        check = ("--capacity", "1MiB", "--arena-budget", after)
        self.call("check", path, *check, status=1)
        self.call("check", "out.tflite", *check)

    def test_a_budget_for_a_pte_says_what_it_leaves_out(self):
        path = self.save(delegated(b"a"), "model.pte")
        said = self.said("plan", path, "--arena-budget", "1MiB")
        self.assertRegex(said, r"only the planned tensors: .* heap of \d.*--capacity")

    def test_apply_ends_by_saying_that_the_host_cannot_run_it(self):
        path = self.save(convolutions(4, 8, dtype="u8"))
        last = self.call("apply", path, "-o", path).splitlines()[-1]
        self.assertRegex(last, "cannot run it.*CONV_2D")

    def test_apply_replaces_no_text(self):
        path, source = self.save(models.chain()), self.save(b"int x;", "fw.cc")
        self.call("apply", path, "-o", source, status=2, says=["delete the file"])
        self.assertEqual((self.tmp / source).read_bytes(), b"int x;")

    def test_verify_gives_the_tensor_arena_first(self):
        path = self.save(models.chain())
        self.call("apply", path, "-o", path)
        self.assertRegex(self.said("verify", path), r"^\D*a tensor arena of")

    def test_a_file_in_ram_counts_once(self):
        for path, flags in (
            (self.save(models.chain()), ("--weights-in", "ram")),
            (self.save(delegated(bytes(4096)), "model.pte"), ()),
        ):
            report = self.report("plan", path, *flags, "--reserve", 7)
            need = max(need["bytes"] for need in report["host_needs"])
            required = need + (self.tmp / path).stat().st_size + 7
            self.assertEqual(report["required_bytes"], required)
            check = ("check", path, *flags, "--reserve", 7, "--capacity")
            self.call(*check, required)
            self.call(*check, required - 1, status=1)

    def test_weights_in_another_file_count_too(self):
        def required(cells):
            m = Method()
            weight = m.tensor(cells, fields={9: {1: "w", 2: ("b", 1)}})
            m.outputs = [m.call([m.input(1, 0), weight], m.tensor(1, 1))]
            path = self.save(program(m), "model.pte")
            return self.report("plan", path)["required_bytes"]

        self.assertEqual(required(3) - required(1), 2 * CELL)

    def test_what_the_host_cannot_run_fits_nowhere(self):
        path = self.save(convolutions(4, 8, dtype="u8"))
        self.assertIn("CONV_2D", "".join(self.call("plan", path).splitlines()[1:3]))
        for limit in ("--capacity", "--arena-budget"):
            report = self.report("plan", path, limit, "1GiB", status=1)
            self.assertIn("CONV_2D", report["error"])
            self.assertEqual(report["verdicts"][0]["obstacle"], "refused")
        self.call("check", path, "--capacity", "1GiB", "--runtime", "memplan")

    def test_a_file_with_an_invalid_plan_fits_once_it_is_repaired(self):
        path = self.save(unary("NEG", "NEG").with_plan([0, 16, 0]))
        check = ("check", path, "--capacity", "1MiB")
        self.call(*check, status=1, says=["the plan that it carries is invalid"])
        self.call("apply", path, "-o", path)
        self.call(*check)

    def test_unknown_memory_needs_a_reserve(self):
        for path, name in (
            (self.save(unary("secret")), "'secret'"),
            (self.save(delegated(b"a"), "model.pte"), "SomeBackend"),
        ):
            check = ("check", path, "--capacity", "1MiB")
            self.call(*check, status=1, says=["not known to fit", name, "Measure"])
            self.call(*check, "--reserve", "1KiB", says=["Fits"])
            self.call(*check, "--reserve", "1MiB", status=1, says=["short"])


class SharedArenaTest(HostTest):
    def setUp(self):
        super().setUp()
        self.both = [
            self.save(convolutions(16, 8), "wide.tflite"),
            self.save(convolutions(8, 16, 16), "deep.tflite"),
        ]

    def test_heads_overlap_and_tails_add_up(self):
        alone = [self.report("plan", path) for path in self.both]
        report = self.report("plan", *self.both, "-o", self.plan)
        sizes = [each["tensor_arena_bytes"] for each in alone]
        size = report["tensor_arena_bytes"]
        self.assertTrue(max(sizes) < size < sum(sizes) - alone[1]["host_bytes"])
        self.assertEqual(report["arena_bytes"], alone[0]["arena_bytes"])
        self.assertEqual(len(report["ranks"]), 1)
        self.assertEqual([e["name"] for e in report["entry_points"]], ["wide", "deep"])
        self.assertEqual(self.arena(*reversed(self.both)), size)
        self.call("inspect", *self.both, "--capacity", size)
        self.call("check", *self.both, "--capacity", size - 1, status=1)
        self.call("verify", self.plan, "--model", *self.both)
        self.call("verify", self.plan, "--model", *reversed(self.both), status=1)

    def test_only_tflite_files_on_their_host_share(self):
        pte = self.save(delegated(b"a"), "model.pte")
        for args in (
            (*self.both, "--runtime", "memplan"),
            (self.both[0], pte),
            (FIXTURES / "small_cnn" / "model.pt2", self.both[0]),
            (pte, pte),
        ):
            self.call("plan", *args, status=2, says=[".tflite"])

    def test_a_damaged_file_is_named(self):
        cut = self.save(unary("NEG").file()[:40], "cut.tflite")
        self.call("plan", self.both[0], cut, status=2, says=["memplan: cut.tflite"])


class HeaderTest(HostTest):
    def macros(self, *args):
        self.call("plan", *args, "--header", "m.h")
        pattern = r"#define M_TENSOR_ARENA_(\w*)BYTES INT64_C\((\d+)\)"
        found = re.findall(pattern, (self.tmp / "m.h").read_text())
        return {name: int(size) for name, size in found}

    def test_it_gives_the_size_to_declare(self):
        path = self.save(models.chain())
        sizes = self.macros(path)
        self.assertEqual(sizes[""], self.arena(path))
        self.assertEqual(sizes["MCU32_"], self.arena(path, "--target", "mcu32"))
        self.assertEqual(self.macros(path, "--target", "mcu32")[""], sizes["MCU32_"])

    def test_it_gives_no_size_that_is_no_promise(self):
        self.assertEqual(self.macros(self.save(convolutions(4, 8, dtype="u8"))), {})
        path = self.save(unary("secret"))
        self.assertEqual(self.macros(path), {})
        sizes = self.macros(path, "--reserve", 64)
        self.assertEqual({sizes[""], sizes["MCU32_"]}, {self.arena(path) + 64})


class GateTest(HostTest):
    def gate(self, before, after, *flags, name="model.tflite", **expected):
        """The report against a JSON baseline, which a plan as one agrees with."""
        reports = []
        for baseline in ("b.json", "b.mplan"):
            (self.tmp / baseline).unlink(missing_ok=True)
            check = ("check", self.save(before, name), "--baseline", baseline)
            self.call(*check, "--update")
            self.call(*check, says=["no figure changed"])
            self.save(after, name)
            reports.append(self.report(*check, *flags, **expected))
        self.assertEqual(reports[0], reports[1])
        return reports[0]

    def outcomes(self, report):
        return {
            each["kind"]: each["outcome"]
            for each in report["comparisons"]
            if each["target"] == "x86-64"
        }

    def test_only_the_first_of_joined_names_is_shown(self):
        check = ("check", self.save(convolutions(8, 8)), "--baseline", "b.json")
        self.call(*check, "--update")
        model = convolutions(8, 64)
        tensor = model.main.tensors[-1]
        tensor.fields = {**tensor.fields, 3: "relu;bias"}
        self.save(model)
        self.assertIn("'relu'", self.call(*check, status=1))

    def test_growth_is_traced_to_its_part_and_operator(self):
        pair = convolutions(2, 8), convolutions(2, 8, 200)
        report = self.gate(*pair, "--target", "x86-64", status=1)
        self.assertEqual(self.outcomes(report)["tensor_arena"], "regressed")
        part = report["parts"][0]
        added = part["bytes"] - part["baseline_bytes"]
        self.assertEqual((part["name"], added), ("channels", 8 * 200))
        self.assertEqual(
            report["added_operators"], ["CONV_2D making int8[1, 2, 2, 200]"]
        )
        check = ("check", "model.tflite", "--baseline", "b.json")
        for flag in ("--markdown", "--junit"):
            says = ["x86-64 tensor arena", "channels on", "CONV_2D making"]
            self.call(*check, flag, "/dev/stdout", status=1, says=says)
        self.call(*check, "--tolerance", "1MiB")

    def test_a_shrinking_head_hides_no_growing_tail(self):
        report = self.gate(convolutions(64, 4), convolutions(8, 4, 4), status=1)
        wanted = {"tensor_arena": "improved", "tail": "regressed"}
        self.assertEqual(self.outcomes(report), wanted)

    def test_a_lost_plan_is_a_regression(self):
        self.call("apply", self.save(models.chain()), "-o", "out.tflite")
        applied = (self.tmp / "out.tflite").read_bytes()
        report = self.gate(applied, models.chain(), status=1)
        self.assertEqual([part["name"] for part in report["parts"]], ["head"])
        self.assertIn("`memplan apply` would undo", " ".join(report["notes"]))

    def test_a_model_that_no_longer_runs_fails(self):
        pair = convolutions(4, 8), convolutions(4, 8, dtype="u8")
        self.gate(*pair, "--tolerance", "1MiB", status=1, says=["no CONV_2D"])
        self.gate(*reversed(pair), "--tolerance", "1MiB")

    def test_a_changed_blob_that_cannot_be_read_fails(self):
        pair = delegated(b"one"), delegated(b"two")
        says = ["SomeBackend", "may have grown"]
        self.gate(*pair, "--tolerance", "1MiB", name="model.pte", status=1, says=says)
        self.gate(*pair, "--update", name="model.pte")

    def test_another_unknown_kernel_or_other_operands_fail(self):
        def calling(operator):
            m = Method()
            m.outputs = [m.call([m.input(1, 0)], m.tensor(1, 1), operator=operator)]
            return program(m)

        for name, *pair in (
            ("model.pte", calling("my::a.out"), calling("my::b.out")),
            ("model.tflite", unary("secret", width=1), unary("secret", width=4)),
        ):
            self.gate(*pair, name=name, status=1, says=["may have grown"])

    def test_a_target_that_the_baseline_lacks_is_refused(self):
        check = ("check", self.save(unary("NEG")), "--baseline", "b.json")
        self.call(*check, "--target", "mcu32", "--update")
        self.call(*check, "--target", "x86-64", status=2, says=["--update"])
        self.call(*check, "--runtime", "memplan", "--update")
        self.call(*check, "--runtime", "host", "--update")

    def test_a_baseline_without_needs_is_judged_as_before(self):
        check = ("check", self.save(models.chain()), "--baseline", "b.json")
        self.call(*check, "--update")
        baseline = json.loads((self.tmp / "b.json").read_text())
        self.assertEqual(baseline["memplan_baseline"], 1)
        del baseline["ranks"][0]["host_needs"]
        for limit in ("capacity", "arena_budget"):
            options = baseline["options"] | {limit: baseline["ranks"][0]["arena_bytes"]}
            self.write("b.json", json.dumps(baseline | {"options": options}))
            text = self.said(*check)
            self.assertIn("older: the whole tensor arena. Run with --update", text)
            self.assertIn("This holds for the tensors that TFLite Micro plans", text)
            self.call(*check, "--update", status=1)

    def test_the_compared_arena_gets_a_whole_search(self):
        plan = ("plan", self.save(models.chain()))
        ours = self.report(*plan, "--runtime", "memplan", "--as-given")
        self.assertEqual(self.report(*plan)["work_limit"], ours["work_limit"])

    def test_a_damaged_need_is_named(self):
        check = ("check", self.save(unary("NEG")), "--baseline", "b.json")
        self.call(*check, "--update")
        baseline = json.loads((self.tmp / "b.json").read_text())
        baseline["ranks"][0]["host_needs"][1]["parts"][0]["bytes"] = -1
        self.write("b.json", json.dumps(baseline))
        self.call(*check, status=2, says=["host_needs[1].parts[0].bytes"])
