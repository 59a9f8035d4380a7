"""examples/cortex_m4 under QEMU, against PyTorch's outputs. scripts/edge runs it."""

import math
import re
import struct
import subprocess
import tempfile
import unittest
from pathlib import Path

from harness import FIXTURES, FORMATS, MEMPLAN, ROOT, numbered, read_npy

PREFIX = ROOT / "build-edge" / "prefix"
QEMU = "qemu-system-arm -machine mps2-an386 -nographic -semihosting -kernel firmware"
MODELS = (
    "attention binary convolutions gathers kv_cache norms pools products "
    "reductions scatters unary"
)


class FirmwareTest(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        scratch = tempfile.TemporaryDirectory()
        cls.addClassCleanup(scratch.cleanup)
        cls.tmp = Path(scratch.name)

    def call(self, *words, status=0):
        done = subprocess.run(
            words,
            cwd=self.tmp,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=120,
            check=False,
        )
        self.assertEqual(done.returncode, status, done.stdout + done.stderr)
        return done.stdout + done.stderr

    def build(self, name, flags=""):
        self.call(
            "cmake",
            ROOT / "examples" / "cortex_m4",
            "-GNinja",
            f"--toolchain={ROOT}/cmake/cortex-m4.cmake",
            "-DCMAKE_BUILD_TYPE=MinSizeRel",
            f"-DCMAKE_PREFIX_PATH={PREFIX}",
            f"-DMEMPLAN_EXECUTABLE={MEMPLAN}",
            f"-DMODEL={FIXTURES / name / 'model.pt2'}",
            f"-DPLAN_FLAGS={flags}",
        )
        self.call("ninja")
        with open(self.tmp / "input.raw", "wb") as file:
            for descr, _, values in map(read_npy, numbered(FIXTURES / name, "input")):
                file.write(struct.pack(f"<{len(values)}{FORMATS[descr[1:]]}", *values))

    def check(self, name, flags=""):
        self.build(name, flags)
        self.call(*QEMU.split())
        with open(self.tmp / "output.raw", "rb") as file:
            for descr, _, values in map(read_npy, numbered(FIXTURES / name, "output")):
                layout = struct.Struct(f"<{len(values)}{FORMATS[descr[1:]]}")
                results = layout.unpack(file.read(layout.size))
                wrong = [
                    (got, wanted)
                    for got, wanted in zip(results, values, strict=True)
                    if not math.isclose(got, wanted, rel_tol=1e-4, abs_tol=1e-5)
                    and not (math.isnan(got) and math.isnan(wanted))
                ]
                self.assertEqual(wrong, [])
            self.assertEqual(file.read(), b"")

    def test_a_small_cnn_gives_the_right_output(self):
        self.check("small_cnn")

    def test_so_it_does_when_tiled(self):
        self.check("small_cnn", "--arena-budget;min")

    def test_each_family_of_kernels_does(self):
        for name in MODELS.split():
            with self.subTest(name):
                self.check(name)

    def test_a_refusal_is_explained(self):
        self.build("opaque")
        self.assertIn("no kernel is registered", self.call(*QEMU.split(), status=1))

    def test_nothing_links_a_heap_exceptions_rtti_or_threads(self):
        self.build("small_cnn")
        symbols = self.call("arm-none-eabi-nm", "-j", "firmware").split()
        self.assertIn("memplan_run", symbols)
        unwanted = re.compile("malloc|sbrk|^_Zn[wa]|__cxa_|_Unwind|^_ZTI|thread")
        self.assertEqual(list(filter(unwanted.search, symbols)), [])

    def test_the_code_of_the_whole_core_fits_32_kib(self):
        core = PREFIX / "lib" / "libmemplan_core.a"
        symbols = self.call("arm-none-eabi-nm", "-j", "--defined-only", core).split()
        roots = [f"-u{name}" for name in symbols if name.startswith("memplan_")]
        link = "arm-none-eabi-ld --gc-sections -r -o core.o"
        self.call(*link.split(), *roots, core)
        sizes = {".text": 0, ".rodata": 0}
        listing = self.call("arm-none-eabi-size", "-A", "core.o")
        for kind, size in re.findall(r"^(\.text|\.rodata)\S*\s+(\d+)", listing, re.M):
            sizes[kind] += int(size)
        print(f"core: {sizes['.text']} bytes of code, {sizes['.rodata']} of constants")
        self.assertIn(sizes[".text"], range(1, 32 * 1024 + 1))


if __name__ == "__main__":
    unittest.main()
