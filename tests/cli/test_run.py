"""`run` and `profile`."""

import math
import shutil
import struct

from harness import FIXTURES, CommandTest, field, follow, numbered, read_npy, write_npy


class FixtureTest(CommandTest):
    def assert_same(self, got, wanted):
        (descr, shape, values), (wanted_descr, wanted_shape, wanted_values) = (
            read_npy(got),
            read_npy(wanted),
        )
        self.assertEqual((descr, shape), (wanted_descr, wanted_shape))
        tolerance = {"<f4": 1e-4, "<f8": 1e-6, "<f2": 4e-3}.get(descr, 0)
        for index, (value, expected) in enumerate(
            zip(values, wanted_values, strict=True)
        ):
            close = math.isclose(
                value, expected, rel_tol=tolerance, abs_tol=tolerance / 10
            )
            self.assertTrue(
                close or (math.isnan(value) and math.isnan(expected)),
                f"{got.name}[{index}] is {value}, not {expected}",
            )

    def test_repeat_times_calls_and_keeps_the_first_one_s_outputs(self):
        arguments = ["run", *self.prepare("kv_cache"), "--output-dir"]
        self.assertNotIn("run_seconds", self.report(*arguments, "once"))
        timed = self.report(*arguments, "often", "--repeat=3")
        self.assertGreater(timed["run_seconds"], 0)
        once, often = (self.tmp / name / "output_0.npy" for name in ("once", "often"))
        self.assertEqual(once.read_bytes(), often.read_bytes())
        self.call(*arguments, "never", "--repeat=0", status=2, says=["--repeat '0'"])

    def test_outputs_are_pytorch_s_and_the_profile_is_clean(self):
        folders = sorted(path.parent for path in FIXTURES.glob("*/output_0.npy"))
        self.assertGreater(len(folders), 30)
        for folder in folders:
            with self.subTest(folder.name):
                arguments, out = self.prepare(folder.name), self.out / folder.name
                self.call("run", *arguments, "--output-dir", out)
                got, wanted = numbered(out, "output"), numbered(folder, "output")
                self.assertEqual(
                    [path.name for path in got], [path.name for path in wanted]
                )
                for pair in zip(got, wanted, strict=True):
                    self.assert_same(*pair)
                report = self.report("profile", *arguments)
                self.assertTrue(report["outputs_match"])
                self.assertIn(report["heap_allocations"], (0, None))
                self.assertLessEqual(report["measured_bytes"], report["arena_bytes"])
                self.assertLessEqual(
                    report["measured_live_bytes"], report["lower_bound_bytes"]
                )


class InputTest(CommandTest):
    def setUp(self):
        super().setUp()
        self.arguments = [*self.prepare("gathers")[:3], "--output-dir", self.out]
        self.values, self.indices = numbered(FIXTURES / "gathers", "input")
        self.call("run", *self.arguments, "--input", self.values, self.indices)
        self.first = (self.out / "output_0.npy").read_bytes()

    def run_with(self, *inputs, **expected):
        self.call(
            "run", *self.arguments, *(f"--input={text}" for text in inputs), **expected
        )
        self.assertEqual((self.out / "output_0.npy").read_bytes(), self.first)

    def test_names_and_paths_with_equals_signs(self):
        (self.tmp / "seed=1").mkdir()
        shutil.copy(self.values, self.tmp / "seed=1" / "x.npy")
        self.run_with(f"inputs_1={self.indices}", "seed=1/x.npy")
        self.run_with(self.indices, "inputs_0=seed=1/x.npy")

    def test_only_a_wildcard_s_order_is_undone(self):
        shutil.copy(self.values, self.tmp / "x9.npy")
        shutil.copy(self.indices, self.tmp / "x10.npy")
        self.call(
            "run",
            *self.arguments,
            "--input",
            "x10.npy",
            "x9.npy",
            says=["note", "x9.npy x10.npy"],
        )
        self.run_with("x10.npy", "x9.npy", status=2, says=["x10.npy", "dtype"])

    def test_fortran_order(self):
        descr, shape, (a, b, c, d) = read_npy(self.indices)
        write_npy(self.tmp / "f.npy", descr, shape, [a, c, b, d], fortran=True)
        self.run_with(self.values, "f.npy")

    def test_wrong_inputs_are_refused_and_the_outputs_stay(self):
        write_npy(self.tmp / "shape.npy", "<i8", (4,), [0] * 4)
        write_npy(self.tmp / "type.npy", "<i4", (2, 2), [0] * 4)
        write_npy(self.tmp / "range.npy", "<i8", (2, 2), [99] * 4)
        self.run_with(
            self.values, "shape.npy", status=2, says=["shape.npy", "[2, 2]", "[4]"]
        )
        self.run_with(
            self.values, "type.npy", status=2, says=["dtype", "int64", "int32"]
        )
        self.run_with(self.values, "range.npy", status=2, says=["step", "out of range"])
        self.run_with(self.values, self.plan, status=2, says=["p.mplan"])
        self.run_with(self.values, status=2, says=["--input inputs_1="])
        self.run_with(
            self.values, self.indices, self.indices, status=2, says=["one too many"]
        )
        self.run_with(
            f"x={self.values}", self.indices, status=2, says=["inputs_0, inputs_1"]
        )
        self.run_with(
            f"inputs_0={self.values}",
            f"inputs_0={self.values}",
            status=2,
            says=["twice"],
        )

    def test_a_run_deletes_nothing_and_replaces_no_input(self):
        other = self.write("out/output_7.npy", "mine")
        self.run_with(self.values, self.indices)
        self.assertEqual(other.read_text(), "mine")
        first = shutil.copy(self.values, self.out / "output_0.npy")
        self.first = self.values.read_bytes()
        self.run_with(first, self.indices, status=2, says=["also an input"])


class RefusalTest(CommandTest):
    def test_wrong_weights(self):
        plan, _, weights, *inputs = self.prepare("kv_cache")
        self.call(
            "plan", FIXTURES / "tied_weights" / "model.pt2", "--weights-out", "other"
        )
        data = weights.read_bytes()
        (self.tmp / "cut").write_bytes(data[:-1])
        (self.tmp / "changed").write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
        for name, cause in (
            ("other", "not written for this plan"),
            ("cut", "cut off"),
            ("changed", "have changed"),
        ):
            self.call(
                "run",
                plan,
                "--weights",
                name,
                *inputs,
                "--output-dir",
                self.out,
                status=2,
                says=[name, cause],
            )
        self.call("plan", FIXTURES / "kv_cache" / "model.pt2", "-o", plan)
        self.call("profile", plan, "--weights", weights, *inputs)
        self.call(
            "profile",
            plan,
            "--weights",
            "changed",
            *inputs,
            status=2,
            says=["have changed"],
        )
        self.call(
            "run", plan, *inputs, "--output-dir", self.out, status=2, says=["--weights"]
        )
        self.assertFalse(self.out.exists())

    def test_an_opaque_operator_does_not_run(self):
        self.call(
            "run",
            *self.prepare("opaque"),
            "--output-dir",
            self.out,
            status=2,
            says=["example.blur", "opaque"],
        )

    def test_a_buffer_list_does_not_run(self):
        self.call(
            "plan",
            self.write("list.csv", "id,lower,upper,size\na,0,1,8\n"),
            "-o",
            self.plan,
        )
        self.call("profile", self.plan, status=2, says=["buffer list"])

    def test_each_command_catches_a_broken_offset(self):
        arguments = self.prepare("kv_cache", "--algorithm", "none")
        first, second = self.report("inspect", self.plan)["peak"]["buffers"][:2]
        data = bytearray(self.plan.read_bytes())
        programs = follow(data, field(data, follow(data, 0), 4))
        buffers = follow(data, field(data, follow(data, programs + 4), 1))
        for at in range(buffers + 4, buffers + 4 + 24 * data[buffers], 24):
            offset, _, _, _, space = struct.unpack_from("<qqIHB", data, at)
            if (offset, space) == (second["offset"], 0):
                struct.pack_into("<q", data, at, first["offset"])
        self.plan.write_bytes(data)
        both = [first["name"], second["name"]]
        self.call("verify", self.plan, status=1, says=both)
        self.call("run", *arguments, "--output-dir", self.out, status=1, says=both)
        self.call("profile", *arguments, status=1, says=[*both, "had written"])
        self.assertFalse(self.out.exists())
