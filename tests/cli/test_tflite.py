"""Planning .tflite files, and the plans that `apply` writes into them."""

import csv
import random
import struct
import subprocess

import tflite_models as models
from harness import MEMPLAN, CommandTest
from tflite_files import PLAN, Model, Scalar, Table, metadata, offsets_in


class Replay:
    """Follows the values through the arena as the kernels would move them."""

    def __init__(self, model, offsets, in_place):
        self.model, self.in_place, self.holders = model, in_place, {}
        entries = iter(offsets)
        self.cells = {}
        for graph in model.subgraphs:
            for i, tensor in enumerate(graph.tensors):
                at = next(entries)
                cells = range(at, at + tensor.size, 16) if at >= 0 else ()
                self.cells[graph.number, i] = set(cells)

    def write(self, graph, tensors):
        for key in ((graph.number, i) for i in tensors):
            self.holders.update(dict.fromkeys(self.cells[key], key))

    def read(self, graph, tensors):
        for key in ((graph.number, i) for i in tensors if i >= 0):
            assert all(self.holders.get(c) == key for c in self.cells[key]), key

    def run(self, graph):
        self.write(graph, graph.inputs)
        for op in graph.operators:
            self.read(graph, op.inputs)
            self.write(graph, op.outputs)
            if op.name in ("IF", "WHILE", "CALL_ONCE"):
                for callee in op.options:
                    self.run(self.model.subgraphs[callee])
                self.read(graph, op.outputs)
            if not self.in_place or op.name in ("FULLY_CONNECTED", "CONCATENATION"):
                self.read(graph, op.inputs)
        self.read(graph, graph.outputs)


def unary(*names, width=16):
    """Tensors 0 to n of `width` floats, each made of the one before."""
    model = Model()
    x = model.main.input([1, width])
    for name in names:
        x = model.main.op(name, [x])
    model.main.outputs = [x]
    return model


class TfliteTest(CommandTest):
    def save(self, model):
        path = self.tmp / "model.tflite"
        path.write_bytes(model if isinstance(model, bytes) else model.file())
        return path

    def planned(self, model, *flags):
        return self.report("plan", self.save(model), *flags)

    def apply(self, model, *flags):
        """The report and the new file, which verifies and is a fixed point."""
        path = self.save(model)
        report = self.report("apply", path, "-o", path, *flags)
        data = path.read_bytes()
        self.call("verify", path)
        self.call("apply", path, "-o", path, *flags)
        self.assertEqual(path.read_bytes(), data)
        return report, data

    def lives(self, model):
        path = self.tmp / "buffers.csv"
        self.planned(model, "--buffers", path)
        with path.open() as rows:
            return {
                row["id"]: (int(row["lower"]), int(row["upper"]))
                for row in csv.DictReader(rows)
            }

    def refused(self, model, words, command="plan", status=2):
        self.call(command, self.save(model), status=status, says=[words])


class ReadingTest(TfliteTest):
    def test_the_baseline_is_the_head_that_the_host_reported(self):
        for build, head in (
            (models.chain, 704),
            (models.with_if, 784),
            (models.with_while, 800),
            (models.called_twice_and_never, 1248),
            (models.resource_variables, 704),
            (models.large_scratch, 432),
            (models.rewritten_shapes, 1824),
            (models.awkward, 736),
        ):
            with self.subTest(build.__name__):
                self.assertEqual(self.planned(build())["host_bytes"], head)

    def test_a_callers_operands_span_both_arms(self):
        model = Model()
        g = model.main
        for arm in (model.subgraph(), model.subgraph()):
            arm.outputs = [arm.op("NEG", [arm.input([4])])]
        y = g.op("IF", [g.input([1], "bool"), g.input([4])], [4], [1, 2])
        g.outputs = [g.op("NEG", [y])]
        # enter, IF, enter, NEG, enter, NEG, NEG
        expected = {"s0t0": (0, 6), "s0t1": (0, 6), "s0t2": (1, 7), "s0t3": (6, 7)}
        expected |= {"s1t0": (2, 4), "s1t1": (3, 4), "s2t0": (4, 6), "s2t1": (5, 6)}
        self.assertEqual(self.lives(model), expected)

    def test_what_nothing_writes_lives_from_the_load(self):
        model = Model()
        g = model.main
        x, unwritten, _ = g.input([4]), g.tensor([4]), g.tensor([4])
        g.outputs = [g.op("ADD", [x, unwritten])]
        expected = {"s0t0": (1, 3), "s0t1": (0, 3), "s0t2": (0, 1), "s0t3": (2, 3)}
        self.assertEqual(self.lives(model), expected)

    def test_variables_are_state(self):
        self.assertEqual(self.planned(models.variables())["state_bytes"], 2 * 96)
        self.assertEqual(self.planned(models.resource_variables())["state_bytes"], 16)

    def test_a_shared_buffer_is_one_weight(self):
        model = Model()
        g = model.main
        shared = model.buffer({0: bytes(64)})
        g.outputs = [g.op("ADD", [g.tensor([16], buffer=shared) for _ in range(2)])]
        self.assertEqual(self.planned(model)["weight_bytes"], 64)

    def test_int4_takes_a_byte_in_the_arena_and_half_in_the_file(self):
        model = Model()
        g = model.main
        packed = g.tensor([256], "i4", model.buffer({0: bytes(128)}))
        g.outputs = [g.op("unpack", [packed], dtype="i4")]
        report = self.planned(model)
        self.assertEqual((report["arena_bytes"], report["weight_bytes"]), (256, 128))

    def test_a_dynamic_signature_is_noted(self):
        model = unary("NEG")
        model.main.tensors[0].fields[7] = [-1, 16]
        self.call("plan", self.save(model), says=["stored shapes"])

    def test_an_empty_model_plans(self):
        self.assertEqual(self.apply(Model())[0]["arena_bytes"], 0)


class ApplyingTest(TfliteTest):
    def test_the_arena_shrinks_and_every_activation_gets_an_offset(self):
        model = models.chain()
        report, data = self.apply(model)
        self.assertEqual((report["host_bytes"], report["applied_bytes"]), (704, 576))
        self.assertEqual(
            [offset == -1 for offset in offsets_in(data)],
            [tensor.buffer != 0 for tensor in model.main.tensors],
        )

    def test_no_value_is_overwritten_while_it_is_needed(self):
        cases = [b() for b in models.BUILT if b is not models.rewritten_shapes]
        cases += [models.random_model(seed, seed % 2) for seed in range(16)]
        planned = 0
        for number, model in enumerate(map(models.ballasted, cases)):
            for flags in ([], ["--in-place"]):
                with self.subTest(number=number, flags=flags):
                    report, data = self.apply(model, *flags)
                    self.assertLessEqual(report["applied_bytes"], report["host_bytes"])
                    if report["changed"]:
                        planned += 1
                        Replay(model, offsets_in(data), bool(flags)).run(model.main)
        self.assertGreater(planned, len(cases) // 2)

    def test_an_alignment_is_reached_in_one_go_despite_scratch_and_variables(self):
        for seed in (1003, 1021, 1066, 1085):
            for flags in ([], ["--in-place"]):
                with self.subTest(seed=seed, flags=flags):
                    model = models.random_model(seed, scratch=True)
                    data = self.apply(model, "--alignment", 64, *flags)[1]
                    self.assertFalse([n for n in offsets_in(data) if n > 0 and n % 64])

    def test_an_alignment_that_would_misalign_the_hosts_buffers_is_refused(self):
        path = self.save(models.chain())
        self.call("apply", path, "-o", path, "--alignment", 4, status=2, says=["16"])
        self.call("plan", path, "--alignment", 4, "--runtime", "memplan")

    def test_a_budget_counts_the_tensors_that_the_host_places(self):
        model = Model()
        g = model.main
        g.outputs = [models.wasteful(g, g.input([1, 8]))]
        models.ballasted(model)
        later = model.subgraph()
        for _ in g.tensors:
            later.tensor([4], variable=True)
        path, out = self.save(model), self.tmp / "out.tflite"
        budget = self.planned(model)["tensor_arena_bytes"] - 16
        flags = ["-o", out, "--arena-budget", budget]
        report = self.report("apply", path, *flags, status=1)
        self.assertEqual(report["shortfall_bytes"], 16)
        self.assertFalse(out.exists())

    def test_a_header_gives_an_output_its_own_shape_and_place(self):
        reshaped = unary("NEG")
        reshaped.main.outputs = [reshaped.main.op("RESHAPE", [1], [4, 4])]
        for model, macro in (
            (reshaped, "M_OUTPUT_0_SHAPE {4, 4}"),
            (vela([0, 0, 0, 512]), "M_OUTPUT_0_OFFSET INT64_C(512)"),
        ):
            self.planned(model, "--in-place", "--header", "m.h")
            self.assertIn(macro, (self.tmp / "m.h").read_text())

    def test_variables_and_the_entries_they_are_sought_at_stay_online(self):
        model = models.ballasted(models.variables())
        offsets = offsets_in(self.apply(model, "--in-place")[1])
        own, later = (
            next(i for i, tensor in enumerate(graph.tensors) if tensor.variable)
            for graph in model.subgraphs
        )
        for entry in (own, later, len(model.main.tensors) + later):
            self.assertEqual(offsets[entry], -1)
        self.assertGreaterEqual(offsets[model.main.outputs[0]], 0)

    def test_in_place_is_opt_in_and_follows_the_kernels(self):
        for names, flags, arena in (
            (["RELU", "RESHAPE"], [], 8192),
            (["RELU", "RESHAPE"], ["--in-place"], 4096),
            (["SQUEEZE"], ["--in-place"], 8192),
        ):
            report, _ = self.apply(unary(*names, width=1024), *flags)
            self.assertEqual(report["applied_bytes"], arena)

    def test_an_input_that_is_needed_later_is_not_overwritten(self):
        model = unary("RELU")
        model.main.outputs.append(0)
        self.assertEqual(self.planned(model, "--in-place")["arena_bytes"], 128)

    def test_room_is_left_for_scratch_that_could_undo_the_gain(self):
        report, _ = self.apply(models.ballasted(models.small_scratch()))
        heads = report["host_bytes"], report["applied_bytes"]
        self.assertEqual([head - models.BALLAST_BYTES for head in heads], [704, 576])

    def test_a_file_that_gains_nothing_stays_as_it_is(self):
        # The transposed convolution has 192 bytes in, 48 out and 192 of scratch.
        for model in (models.large_scratch(), unary("NEG", "secret")):
            before = models.ballasted(model).file()
            report, data = self.apply(before)
            self.assertEqual((data, report["changed"]), (before, False))

    def test_a_second_plan_takes_the_place_of_the_first(self):
        first = self.apply(unary("RELU", width=1024).with_plan([0, 8192]))[1]
        second = self.apply(first, "--in-place")[1]
        self.assertEqual(len(second), len(first))
        self.assertEqual(offsets_in(second), [0, 0])

    def test_a_plan_that_is_also_a_weight_is_not_overwritten(self):
        model = unary("RELU").with_plan([0, 8192, -1])
        buffer = len(model.buffers) - 1
        model.main.outputs.append(model.main.tensor([6], "i32", buffer))
        data = self.apply(model)[1]
        self.assertEqual(sorted(offsets_in(data)), [-1, 0, 64])
        self.assertEqual(Table(data).tables(4)[buffer].bytes(0), model.buffers[-1][0])

    def test_everything_else_is_preserved(self):
        model = models.chain()
        model.metadata.append({0: "author", 1: model.buffer({0: b"me"})})
        model.fields = {n: f"field {n}" for n in (3, 5, 7, 8, 9)}
        before = model.file() + b"trailer"
        data = self.apply(before)[1]
        self.assertTrue(data.endswith(before))
        self.assertEqual((len(data) - len(before)) % 64, 0)
        root = Table(data)
        self.assertEqual(root.scalar(0), 3)
        for number, text in model.fields.items():
            self.assertEqual(root.bytes(number), text.encode())
        self.assertEqual([name for name, _ in metadata(data)], ["author", PLAN])
        self.assertEqual(metadata(data)[0][1], b"me")

    def test_an_unknown_field_of_the_root_is_refused(self):
        # As a reference, the 16 would point within the file.
        for number, value in (10, 16), (14, b"new"), (15, Scalar("q", -5)):
            model = models.chain()
            model.fields = {number: value}
            path = self.save(model)
            self.call("plan", path)
            says = [f"field {number} of its root table"]
            self.call("apply", path, "-o", path, status=2, says=says)
            self.assertEqual(path.read_bytes(), model.file())

    def test_a_plan_is_overwritten_beside_an_unknown_field_of_the_root(self):
        model = unary("SQUEEZE").with_plan([0, 8192])
        model.fields = {10: 16}
        data = self.apply(model)[1]
        self.assertEqual(sorted(offsets_in(data)), [0, 64])
        self.assertEqual(Table(data).scalar(10), 16)

    def test_offsets_from_the_start_of_the_file_follow_their_data(self):
        model = Model()
        g = model.main
        outside = model.buffer({1: Scalar("Q", 4096), 2: Scalar("Q", 16)})
        g.outputs = [g.op("secret", [g.tensor([4], buffer=outside)])]
        g.operators[0].fields = {9: Scalar("Q", 4112), 10: Scalar("Q", 7)}
        before = model.file().ljust(4096, b"\0") + b"sixteen of these" + b"options"
        report, data = self.apply(before, "--algorithm", "none")
        self.assertEqual(report["weight_bytes"], 16)
        root = Table(data)
        weights = root.tables(4)[outside].scalar(1, "Q")
        options = root.tables(2)[0].tables(3)[0].scalar(9, "Q")
        self.assertEqual((data[weights:][:7], data[options:]), (b"sixteen", b"options"))
        self.refused(before[:4100], "ends after the file")

    def test_an_invalid_plan_is_replaced(self):
        for offsets, count in (([0, 0], None), ([0, 64], 3), ([0, -64], None)):
            data = self.apply(unary("SQUEEZE").with_plan(offsets, count))[1]
            self.assertEqual(sorted(offsets_in(data)), [0, 64])

    def test_some_files_are_left_alone(self):
        call = unary("NEG")
        call.main.add("CALL", [], [], [call.subgraph().number])
        variable = unary("NEG")
        variable.main.add("secret", [variable.main.tensor([4], variable=True)], [])
        for model in (vela([0, 0, 0, 512]), call, variable.with_plan([0, 256, 512])):
            path = self.save(model)
            self.call("apply", path, "-o", path, "--in-place", says=["left alone"])
            self.assertEqual(path.read_bytes(), model.file())


def vela(offsets):
    """Offsets of the input, scratch, the NPU's result and that of a CPU operator."""
    model = Model()
    g = model.main
    x, scratch = g.input([16]), g.tensor([1024], "i8")
    y = g.op("ethos-u", [-1, -1, scratch, scratch, x], [16])
    g.outputs = [g.op("SQUEEZE", [y])]
    return model.with_plan(offsets)


class VerifyingTest(TfliteTest):
    def invalid(self, model, words):
        self.refused(model, words, "verify", 1)

    def test_an_overlap_that_the_kernel_allows_passes_with_a_note(self):
        self.call("verify", self.save(unary("RELU").with_plan([0, 0])), says=["place"])

    def test_a_file_may_lack_a_plan_only_if_it_would_gain_nothing(self):
        self.call("verify", self.save(unary("NEG")), says=["none better"])
        self.refused(models.ballasted(models.chain()), "carries no plan", "verify")

    def test_other_overlaps_are_faults(self):
        self.invalid(unary("SQUEEZE").with_plan([0, 0]), "s0t1")
        self.invalid(unary("RELU").with_plan([0, 16]), "s0t1")
        needed = unary("RELU", "NEG")
        needed.main.outputs.append(0)
        self.invalid(needed.with_plan([0, 0, 64]), "s0t0")

    def test_an_arm_may_not_use_its_callers_bytes(self):
        model = models.ballasted(models.with_if())
        offsets = offsets_in(self.apply(model)[1])
        offsets[len(model.main.tensors)] = offsets[0]
        self.invalid(model.with_plan(offsets), "s1t0")

    def test_online_tensors_fit_around_offline_ones(self):
        path = self.save(unary("SQUEEZE", "SQUEEZE").with_plan([-1, 32, -1]))
        self.assertEqual(self.report("verify", path)["host_bytes"], 160)

    def test_malformed_plans_are_faults(self):
        self.invalid(unary("NEG").with_plan([0, 64, 128]), "for 3 tensors")
        self.invalid(unary("NEG").with_plan([0], 2), "cut off")
        self.invalid(unary("NEG").with_plan([0, -64]), "before the arena")

    def test_a_variable_needs_memory_of_its_own(self):
        later = unary("NEG")
        later.subgraph().tensor([4], variable=True)
        self.invalid(later.with_plan([0, 64, -1]), "gets no memory")
        shared = unary("NEG", "NEG")
        shared.main.operators[0].inputs.append(shared.main.tensor([4], variable=True))
        self.invalid(shared.with_plan([0, 64, 128, 128]), "between calls")

    def test_scratch_that_would_land_on_a_variable_is_a_fault(self):
        model = unary("NEG")
        g = model.main
        g.operators[0].inputs.append(g.tensor([4], variable=True))
        g.outputs = [g.op("ADD_N", [1, 1])]
        self.invalid(model.with_plan([16, 80, 0, 16]), "scratch on the variable")

    def test_only_velas_own_overlaps_are_excused(self):
        path = self.save(vela([0, 0, 0, 512]))
        self.assertEqual(self.report("verify", path)["arena_bytes"], 1024)
        self.invalid(vela([0, 0, 0, 16]), "overlap")


class DamageTest(TfliteTest):
    def test_recursion_is_refused(self):
        model = unary("NEG")
        model.main.add("CALL_ONCE", [], [], [1])
        model.subgraph().add("CALL_ONCE", [], [], [0])
        self.refused(model, "recursion")

    def test_calls_that_multiply_or_nest_without_end_are_refused(self):
        for depth, calls, words in ((40, 2, "at each call"), (300, 1, "deep")):
            model = Model()
            for graph in range(depth):
                callee = model.subgraph().number
                for _ in range(calls):
                    model.subgraphs[graph].add("CALL_ONCE", [], [], [callee])
            self.refused(model, words)

    def test_the_cause_is_named(self):
        for change, words in (
            (lambda g: g.add("NEG", [7], []), "tensor 7 of 2"),
            (lambda g: g.add("IF", [], [], [0, 5]), "subgraph 5 of 1"),
            (lambda g: g.add("WHILE", [], []), "does not name"),
            (lambda g: g.tensor([1], buffer=9), "buffer 9 of 1"),
            (lambda g: g.tensor([-1, 4]), "[-1, 4]"),
            (lambda g: g.tensor([2**31 - 1] * 3), "too large"),
            (lambda g: g.tensor([1], "string"), "cannot be sized"),
            (lambda g: g.operators.append(g.operators.pop(0)), "before it is written"),
        ):
            model = unary("NEG")
            if "written" in words:
                model.main.op("NEG", [1])
            change(model.main)
            self.refused(model, words)

    def test_truncated_and_flipped_files_get_an_answer(self):
        rng = random.Random(5)
        model = models.random_model(7, scratch=True)
        # Small weights leave more of the file to its structure.
        model.buffers = [{0: b[0][:16]} if b else b for b in model.buffers]
        whole = self.apply(model)[1]
        for size in rng.sample(range(8, len(whole) - 16), 15):
            self.refused(whole[:size], "model.tflite")
        for _ in range(150):
            data = bytearray(whole)
            at = rng.choice([rng.randrange(8, 200), rng.randrange(8, len(data) - 4)])
            if rng.random() < 0.7:
                data[at] ^= 1 << rng.randrange(8)
            else:
                struct.pack_into("<i", data, at & ~3, rng.choice([-1, 0, 1, 2**31 - 1]))
            path = self.save(bytes(data))
            done = subprocess.run(
                [MEMPLAN, "apply", path, "-o", path, "--json", "--in-place"],
                capture_output=True,
                check=False,
            )
            self.assertIn(done.returncode, (0, 2), (at, done.stdout, done.stderr))
