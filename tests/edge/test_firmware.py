"""Firmware under QEMU, against PyTorch and the CPU backend. scripts/edge runs it."""

import math
import re
import struct
import tempfile
import unittest
from pathlib import Path

import routines
from harness import FIXTURES, FORMATS, numbered, read_npy
from int8_net import write_case
from probe import BOARD, MEMPLAN, PREFIX, QEMU, ROOT, call, measure

MODELS = (
    "attention binary convolutions gathers kv_cache norms pools products "
    "reductions scatters small_cnn unary"
)
SMALLEST = ("--arena-budget", "min")


def elements(folder, stem):
    return b"".join(
        struct.pack(f"<{len(values)}{FORMATS[descr[1:]]}", *values)
        for descr, _, values in map(read_npy, numbered(folder, stem))
    )


class FirmwareTest(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        scratch = tempfile.TemporaryDirectory()
        cls.addClassCleanup(scratch.cleanup)
        cls.tmp = Path(scratch.name)

    def call(self, *words, status=0):
        return call(self.tmp, *words, status=status)

    def build_example(self, name, flags=""):
        self.call(
            "cmake",
            BOARD,
            "-GNinja",
            f"--toolchain={ROOT}/cmake/cortex-m4.cmake",
            "-DCMAKE_BUILD_TYPE=MinSizeRel",
            f"-DCMAKE_PREFIX_PATH={PREFIX}",
            f"-DMEMPLAN_EXECUTABLE={MEMPLAN}",
            f"-DMODEL={FIXTURES / name / 'model.pt2'}",
            f"-DPLAN_FLAGS={flags}",
        )
        # The other tests write a file of that name.
        (self.tmp / "firmware").unlink(missing_ok=True)
        self.call("ninja")
        (self.tmp / "input.raw").write_bytes(elements(FIXTURES / name, "input"))

    def assert_is_pytorch_s(self, name, output):
        for descr, _, values in map(read_npy, numbered(FIXTURES / name, "output")):
            layout = struct.Struct(f"<{len(values)}{FORMATS[descr[1:]]}")
            wrong = [
                (got, wanted)
                for got, wanted in zip(layout.unpack_from(output), values, strict=True)
                if not math.isclose(got, wanted, rel_tol=1e-4, abs_tol=1e-5)
                and not (math.isnan(got) and math.isnan(wanted))
            ]
            self.assertEqual(wrong, [])
            output = output[layout.size :]
        self.assertEqual(output, b"")

    def run_within_the_report(self, model, inputs, *flags):
        ran = measure(self.tmp, model, inputs, *flags)
        for kind, taken in (("flash", ran.flash_bytes), ("ram", ran.ram_bytes)):
            reported = ran.report[f"{kind}_bytes"]
            self.assertLessEqual(taken, reported, kind)
            self.assertLessEqual(reported, 1.5 * taken + 1200, kind)
        return ran

    def test_the_example_gives_the_right_output(self):
        for flags in ("--capacity;16KiB", "--arena-budget;min"):
            self.build_example("small_cnn", flags)
            self.call(*QEMU.split())
            output = (self.tmp / "output.raw").read_bytes()
            self.assert_is_pytorch_s("small_cnn", output)

    def test_each_family_of_kernels_does_within_the_report(self):
        for name in MODELS.split():
            with self.subTest(name):
                inputs = elements(FIXTURES / name, "input")
                ran = self.run_within_the_report(FIXTURES / name / "model.pt2", inputs)
                self.assert_is_pytorch_s(name, ran.output)

    def test_an_int8_model_gives_the_cpu_s_bits_within_the_report(self):
        model, given, inputs = write_case(self.tmp, 1)
        files = ("-o", "net.mplan", "--weights-out", "net.mweights")
        self.call(MEMPLAN, "plan", model, "--runtime", "memplan", *files)
        files = ("--weights", "net.mweights", "--input", given, "--output-dir", "out")
        self.call(MEMPLAN, "run", "net.mplan", *files)
        for flags in ((), SMALLEST):
            ran = self.run_within_the_report(model, inputs, *flags)
            self.assertEqual(ran.output, elements(self.tmp / "out", "output"))
            code = self.call("arm-none-eabi-objdump", "-d", "firmware")
            self.assertIn("smlad", code)
            # Neither a kernel of floats nor the arithmetic of doubles.
            self.assertNotIn("__aeabi_dadd", code)

    def test_a_refusal_is_explained(self):
        self.build_example("opaque")
        self.assertIn("no kernel is registered", self.call(*QEMU.split(), status=1))

    def test_no_kernel_takes_more_than_its_row_says(self):
        measured = routines.measured(self.tmp)
        for name, stated in routines.stated().items():
            with self.subTest(name):
                said = f"flash, stack and statics are {measured[name]}"
                pairs = zip(measured[name], stated, strict=True)
                self.assertTrue(all(taken <= most for taken, most in pairs), said)

    def test_all_kernels_together_take_no_more_than_the_report_allows(self):
        source = (ROOT / "runtime" / "session" / "footprint.cc").read_text()
        (most,) = re.findall(r"kAllKernelsFlashBytes = ([\d']+);", source)
        core = "memplan_start_firmware"
        kernels = [f"memplan_routine_{name}" for name in routines.stated()]
        taken = routines.link(self.tmp, core, *kernels) - routines.link(self.tmp, core)
        self.assertLessEqual(taken, int(most.replace("'", "")))

    def test_the_whole_api_links_no_heap_exceptions_rtti_or_threads(self):
        core = PREFIX / "lib" / "libmemplan_core.a"
        symbols = self.call("arm-none-eabi-nm", "-j", "--defined-only", core).split()
        api = [name for name in symbols if name.startswith("memplan_")]
        core_bytes = routines.link(self.tmp, *api)
        all_bytes = routines.link(self.tmp, *api, "memplan_reference_backend")
        symbols = self.call("arm-none-eabi-nm", "-j", "part").split()
        self.assertIn("memplan_run", symbols)
        unwanted = re.compile("malloc|sbrk|^_Zn[wa]|__cxa_|_Unwind|^_ZTI|thread")
        self.assertEqual(list(filter(unwanted.search, symbols)), [])
        print(f"whole core: {core_bytes} bytes; with every kernel: {all_bytes}")
        self.assertLessEqual(core_bytes, 44 * 1024)


if __name__ == "__main__":
    unittest.main()
