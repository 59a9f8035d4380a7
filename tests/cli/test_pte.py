"""ExecuTorch programs: recovering, checking and rewriting their plans."""

import itertools
import random
import struct
import subprocess

from harness import MEMPLAN, CommandTest
from pte_files import CELL, Method, Table, Tensor, plan_of, program, simulate

CALLS = list(itertools.product((False, True), repeat=3))


def chain(name="forward", step=4):
    """Four tensors of four cells side by side, where two places would do."""
    m = Method(name)
    x = m.input(4, 0)
    for i in (1, 2, 3):
        x = m.call([x], m.tensor(4, i * step))
    m.outputs = [x]
    return m


class RandomMethod:
    """Every feature at random, laid out as the host does: with reuse, and gaps."""

    def __init__(self, seed):
        self.rng, self.m = random.Random(seed), Method()
        # The tensors whose bytes a value may have, and their lives so far.
        self.owners, self.lives = {}, {}
        self.views, self.handles = [], set()
        self.flags = [self.m.flag() for _ in range(3)]
        self.state = [self.new(), self.new()]
        self.m.inputs += [self.new(), self.new()]
        visible = self.steps(self.m.inputs[3:] + self.state, 12, depth=0)
        self.m.outputs = self.rng.sample(visible[4:], 3)
        self.use(self.m.outputs + self.state)
        self.lay_out()

    def new(self, cells=None):
        value = self.m.tensor(cells or self.rng.randint(1, 3), 0)
        self.owners[value] = {value}
        self.lives[value] = [len(self.m.instructions)] * 2
        return value

    def use(self, values):
        for value in values:
            for owner in self.owners[value]:
                self.lives[owner][1] = len(self.m.instructions)
        return values

    def alias(self, view, base):
        self.owners[view] = self.owners[base]
        self.views.append((view, base))
        return view

    def some(self, visible):
        picked = self.rng.choices(visible, range(1, len(visible) + 1), k=2)
        return [
            self.alias(self.m.view(v), v)
            if v not in self.handles and self.rng.random() < 0.4
            else v
            for v in picked
        ]

    def cond(self, visible, depth):
        m, result = self.m, self.new(2)
        self.owners[result] = set()

        def arm():
            inner = self.steps(visible, 2, depth + 1)
            out = m.call(self.use(inner[-2:]), self.new(2))
            self.owners[result] |= set(self.use([out]))
            return out

        self.handles.add(m.cond(self.rng.choice(self.flags), result, arm, arm))
        return [result]

    def map(self, visible, depth):
        head, result = len(self.m.instructions), self.new(3)
        self.m.map(result, lambda: self.use(self.steps(visible, 3, depth + 1)[-1:])[0])
        for life in self.lives.values():
            if life[0] < head <= life[1] or life is self.lives[result]:
                life[1] = len(self.m.instructions)
        for value in self.m.inputs[3:]:
            if self.lives[value][1] >= head:
                self.use([value])
        return [result]

    def step(self, visible, depth):
        m, kind = self.m, self.rng.randrange(9 if depth < 2 else 7)
        if kind >= 7:
            return (self.cond if kind == 7 else self.map)(visible, depth)
        reads = self.use(self.some(visible))
        outs = [self.new() for _ in range(self.rng.randint(1, 2))]
        if kind <= 1:
            m.delegate(reads, outs)
        elif kind == 2:
            m.call(reads, *outs, operator="vendor::fused.out")
        else:
            m.call(reads, *outs, listed=kind == 3)
        if kind == 4:
            self.rng.choice([m.copy_into, m.update])(
                self.rng.choice(self.state), *self.use(outs[:1])
            )
        if kind == 5:
            outs[0] = self.alias(m.dynamic_view(*self.use(outs[:1])), outs[0])
            self.handles.add(outs[0])
        return outs

    def steps(self, visible, count, depth):
        for _ in range(count):
            visible = visible + self.step(visible, depth)
        return visible

    def lay_out(self):
        values, placed = self.m.values, []
        for value in self.rng.sample(list(self.lives), len(self.lives)):
            first, last = self.lives[value]
            taken = {
                values[other].offset + cell * CELL
                for other in placed
                for cell in range(values[other].cells)
                if self.lives[other][0] <= last and first <= self.lives[other][1]
            }
            offset = self.rng.choice([0, 0, 0, 20, 90]) * CELL
            while any(offset + c * CELL in taken for c in range(values[value].cells)):
                offset += CELL
            values[value].offset = offset
            placed.append(value)
        for view, base in self.views:
            values[view].offset = values[base].offset


class PteTest(CommandTest):
    def save(self, data, name="model.pte"):
        path = self.tmp / name
        path.write_bytes(data)
        return path

    def apply(self, data, *flags):
        self.call("apply", self.save(data), "-o", "out.pte", *flags)
        return (self.tmp / "out.pte").read_bytes()

    def rewritten(self, *methods, **options):
        """Applies, and checks all that must hold of the result."""
        before = program(*methods, **options)
        after = self.apply(before)
        for i, method in enumerate(methods):
            self.assertEqual(
                simulate(method, after, CALLS, i), simulate(method, before, CALLS, i)
            )
            sizes = zip(plan_of(after, i)[0], plan_of(before, i)[0], strict=True)
            self.assertTrue(all(new <= old for new, old in sizes))
        self.assertEqual(self.apply(after), after)
        return after

    def cells(self, method):
        return [size // CELL for size in plan_of(self.rewritten(method))[0]]

    def invalid(self, method, *words):
        path = self.save(program(method))
        self.call("verify", path, status=1, says=words)
        self.call("apply", path, "-o", "out.pte", status=1, says=["invalid"])
        self.assertFalse((self.tmp / "out.pte").exists())

    def test_a_chain_takes_two_places(self):
        report = self.report("plan", self.save(program(chain())))
        self.assertEqual((report["host_bytes"], report["arena_bytes"]), (256, 128))
        self.assertEqual(self.cells(chain()), [8])

    def test_a_tight_plan_is_left_as_it_is(self):
        m = Method()
        m.outputs = [m.call([m.input(4, 4)], m.tensor(4, 0))]
        self.assertEqual(self.rewritten(m), program(m))

    def test_views_keep_their_base_alive(self):
        for view in (Method.view, Method.dynamic_view):
            m = Method()
            base = m.call([m.input(1, 0)], m.tensor(5, 1))
            seen = view(m, base)
            other = m.call([m.call([base], m.tensor(3, 6))], m.tensor(3, 9))
            m.outputs = [m.call([seen, other], m.tensor(1, 12))]
            self.assertEqual(self.cells(m), [11])

    def test_a_view_that_only_a_delegate_reads_keeps_its_base_alive(self):
        m = Method()
        base = m.call([m.input(1, 0)], m.tensor(5, 1))
        other = m.call([m.call([base], m.tensor(3, 6))], m.tensor(3, 9))
        m.outputs = [m.tensor(1, 12)]
        m.delegate([m.view(base), other], m.outputs)
        self.assertEqual(self.cells(m), [11])

    def test_state_keeps_bytes_of_its_own(self):
        uses = [
            lambda m, state, x, out: m.call([state, x], out),
            lambda m, state, x, out: m.call([m.view(state), x], out),
            lambda m, state, x, out: m.delegate([m.view(state), x], [out]),
            lambda m, state, x, out: m.call([state, x], out, operator="my::op.out"),
        ]
        for use in uses:
            m = Method()
            state, x, y = m.tensor(3, 20), m.input(3, 0), m.tensor(3, 3)
            use(m, state, x, y)
            m.copy_into(state, y)
            m.outputs = [m.call([m.call([y], m.tensor(3, 6))], m.tensor(3, 9))]
            self.assertEqual(self.cells(m), [9])
            self.assertEqual(self.report("plan", "out.pte")["state_bytes"], 48)

    def test_initialised_and_named_tensors_are_state_even_if_unused(self):
        for fields in ({5: ("I", 1)}, {9: {1: "cache"}}):
            m = chain()
            m.tensor(3, 16, fields=fields)
            self.assertEqual(self.cells(m), [11])

    def test_a_name_need_not_be_utf_8(self):
        m = chain()
        m.tensor(3, 16, fields={9: {1: "cache"}})
        source = self.save(program(m).replace(b"cache", b"ca\xffhe"))
        self.assertEqual(self.report("plan", source)["state_bytes"], 48)

    def test_state_that_methods_share_stays_where_it_is(self):
        methods = [chain("prefill"), chain("decode")]
        for m, at in zip(methods, (5, 2), strict=True):
            m.update(m.tensor(2, at, memory=2), m.outputs[0])
            m.arenas = [256, 160]
        after = self.rewritten(*methods)
        for i, offset in enumerate((80, 32)):
            sizes, places = plan_of(after, i)
            self.assertEqual((sizes, places[4]), ([128, 160], (2, offset)))

    def test_the_arms_of_a_cond_share(self):
        m = Method()
        x = m.input(1, 0)

        def arm(at):
            return lambda: m.call([m.call([x], m.tensor(9, at))], m.tensor(1, at + 9))

        m.outputs = [m.cond(m.flag(), m.tensor(1, 1), arm(2), arm(12))]
        self.assertEqual(self.cells(m), [11])

    def test_a_header_numbers_outputs_as_the_method_does(self):
        m = Method()
        x = m.input(1, 0)
        arms = [lambda at=at: m.call([x], m.tensor(2, at)) for at in (4, 8)]
        picked = m.cond(m.flag(), m.tensor(2, 12), *arms)
        m.outputs = [picked, m.call([x], m.tensor(5)), m.call([x], m.tensor(3, 16))]
        self.rewritten(m)
        self.call("plan", self.save(program(m)), "--header", "m.h")
        header = (self.tmp / "m.h").read_text()
        self.assertIn("M_OUTPUT_COUNT 3", header)
        self.assertIn("M_OUTPUT_2_SHAPE {3, 4}", header)
        self.assertNotRegex(header, "M_OUTPUT_[01]_OFFSET")

    def test_one_arm_may_reuse_the_other_arms_result(self):
        m = Method()
        x = m.input(1, 20)
        y = m.cond(
            m.flag(),
            m.tensor(1, 21),
            lambda: m.call([x], m.tensor(1, 0)),
            lambda: m.call([m.call([x], m.tensor(4, 0))], m.tensor(1, 4)),
        )
        m.outputs = [m.call([y], m.tensor(1, 22))]
        self.assertEqual(self.cells(m), [6])

    def test_a_tensor_that_nothing_touches_still_fits(self):
        m = chain()
        m.tensor(11, 16)
        self.assertLess(self.cells(m)[0], 27)

    def test_a_result_stays_on_the_operand_that_the_file_gives_it(self):
        m = Method()
        parts = [m.call([m.input(1, 10 + i)], m.tensor(2, 2 * i)) for i in (0, 1)]
        whole = m.call(parts, m.tensor(4, 0), operator="aten::_cat_nop.out")
        m.outputs = [whole, parts[1]]
        sizes, places = plan_of(self.apply(program(m)))
        offsets = [places[value][1] - places[whole][1] for value in parts]
        self.assertEqual((sizes, offsets), ([96], [0, 32]))

    def test_delegates_keep_their_scratch_and_xnnpack_its_slack(self):
        for backend, cells in (("SomeBackend", 7), ("XnnpackBackend", 11)):
            m = Method()
            m.outputs = [m.tensor(1, 21)]
            m.delegate([m.input(1, 20)], m.outputs, backend, Tensor(5, 0))
            self.assertEqual(self.cells(m), [cells])

    def test_a_larger_alignment_is_kept(self):
        m = chain(step=8)
        m.arenas = [512]
        sizes, places = plan_of(self.rewritten(m))
        self.assertEqual((sizes, {at for _, at in places.values()}), ([256], {0, 128}))
        self.assertEqual(plan_of(self.apply(program(m), "--alignment", 16))[0], [128])

    def test_offsets_past_four_gibibytes(self):
        m = Method()
        x = m.input(2**28, 0)
        m.outputs = [m.call([m.call([x], m.tensor(2**28, 2**28))], m.tensor(1, 2**29))]
        sizes, places = plan_of(self.apply(program(m)))
        self.assertEqual(sizes, [2**33])
        self.assertEqual({places[0][1], places[1][1]}, {0, 2**32})

    def test_constants_count_once_and_unplanned_tensors_not_at_all(self):
        m = Method()
        first, tied = (m.tensor(4, fields={5: ("I", 1)}) for _ in range(2))
        external = m.tensor(8, fields={9: {1: "w", 2: ("b", 1)}})
        m.tensor(100, fields={5: ("I", 2)})
        y = m.call([m.dynamic_view(m.input(50)), first, tied, external], m.tensor(2, 0))
        m.outputs = [m.call([y], m.tensor(50))]
        report = self.report("plan", self.save(program(m)))
        self.assertEqual((report["weight_bytes"], report["arena_bytes"]), (192, 32))

    def test_segments_and_unknown_fields_survive(self):
        m = chain()
        for tensor in m.tensors().values():
            tensor.fields[14] = ("Q", 77)
        segment = bytes(range(200))
        for header, page in ((24, 16), (32, 128), (32, 4096)):
            after = self.rewritten(
                m, segment=segment, header=header, page=page, fields={12: ("Q", 99)}
            )
            size, base = struct.unpack_from("<QQ", after, 16)
            self.assertEqual((after[base:], base % page), (segment, 0))
            self.assertEqual(plan_of(after[:size])[0], [128])
            self.assertEqual(Table(after).number(12, "Q"), 99)
            for value in Table(after).tables(1)[0].tables(2):
                self.assertEqual(value.table(1).number(14, "Q"), 77)

    def test_a_call_with_an_unknown_field_may_hold_offsets(self):
        m = chain()
        m.instructions[0][1][2] = ("I", 64)
        self.assertEqual(self.rewritten(m), program(m))
        self.call("plan", "out.pte", says=["left alone"])

    def test_random_programs_behave_as_before(self):
        smaller = 0
        for seed in range(40):
            with self.subTest(seed=seed):
                m = RandomMethod(seed).m
                smaller += self.rewritten(m) != program(m)
        self.assertGreater(smaller, 30)

    def test_a_tensor_moved_onto_a_live_one_is_reported(self):
        for cells, at in ((4, 0), (2, 0), (2, 1), (4, 3)):
            for see in (lambda _, x: x, Method.view, Method.dynamic_view):
                m = Method()
                x = m.input(4, 0)
                y = m.call([x], m.tensor(4, 8))
                seen = see(m, x)
                z = m.call([y], m.tensor(cells, at))
                m.outputs = [m.call([seen, z], m.tensor(4, 12))]
                self.invalid(m, "overwritten", f"forward%{z}")

    def test_a_result_on_its_own_operand_is_reported_unless_it_could_be_meant(self):
        for operator, at in (("aten::add.out", 1), ("aten::mm.out", 0)):
            m = Method()
            m.outputs = [m.call([m.input(4, 0)], m.tensor(4, at), operator=operator)]
            self.invalid(m, "while using it")
        self.assertEqual(self.cells(chain(step=0)), [4])

    def test_a_tensor_moved_onto_state_is_reported(self):
        m = chain()
        m.update(m.tensor(5, 1), m.outputs[0])
        self.invalid(m, "between calls")

    def test_a_second_cond_that_overwrites_the_firsts_result_is_reported(self):
        m = Method()
        x = m.input(1, 1)

        def arm():
            return m.call([x], m.tensor(1, 0))

        both = [m.cond(m.flag(), m.tensor(1, at), arm, arm) for at in (2, 3)]
        m.outputs = [m.call(both, m.tensor(1, 4))]
        self.invalid(m, "overwritten")

    def test_a_loop_that_overwrites_what_it_needs_again_is_reported(self):
        m = Method()
        x = m.input(1, 0)
        m.outputs = [
            m.map(
                m.tensor(3, 2),
                lambda: m.call([m.call([x], m.tensor(1, 1))], m.tensor(1, 0)),
            )
        ]
        self.invalid(m, "overwritten")

    def test_a_loop_that_overwrites_its_earlier_rows_is_reported(self):
        m = Method()
        x = m.input(1, 0)
        m.outputs = [
            m.map(
                m.tensor(3, 2),
                lambda: m.call([m.call([x], m.tensor(1, 2))], m.tensor(1, 1)),
            )
        ]
        self.invalid(m, "overwritten")

    def test_a_tensor_outside_its_arena_is_reported(self):
        m = chain()
        m.arenas = [240]
        self.invalid(m, "outside")

    def test_errors_name_their_cause(self):
        faults = {
            "no value 99": lambda m: m.outputs.append(99),
            "jumps to instruction 9": lambda m: m.jump(m.flag(), 9),
            "memory id 0": lambda m: m.tensor(1, 0, memory=0),
            "no upper bound": lambda m: m.tensor(1, fields={8: ("b", 2)}),
            "overflows": lambda m: m.tensor(1, fields={2: ("i", [2**30] * 3)}),
            "scalar type 99": lambda m: m.tensor(1, fields={0: ("b", 99)}),
        }
        for words, spoil in faults.items():
            m = chain()
            spoil(m)
            self.call("plan", self.save(program(m)), status=2, says=["forward", words])
        path = self.save(program(chain()))
        self.call("plan", path, "--in-place", status=2, says=["run_reinplace_pass"])

    def test_truncated_files_are_refused(self):
        data = program(chain(), segment=bytes(64))
        for length in range(8, len(data), 37):
            self.call("plan", self.save(data[:length]), status=2)

    def test_flipped_bits_never_crash(self):
        rng = random.Random(5)
        data = program(RandomMethod(3).m, segment=bytes(64))
        for _ in range(150):
            damaged = bytearray(data)
            damaged[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
            command = [MEMPLAN, "apply", self.save(damaged), "-o", self.tmp / "out.pte"]
            done = subprocess.run(command, capture_output=True, check=False)
            self.assertIn(done.returncode, (0, 1, 2), done.stdout + done.stderr)
