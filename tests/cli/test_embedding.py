"""The installed runtime, through the programs of examples/embed."""

import os
import struct
import subprocess
import tempfile
import unittest
from pathlib import Path

from harness import FIXTURES, MEMPLAN, ROOT, CommandTest, numbered, read_npy

EXAMPLES = ROOT / "examples" / "embed"
FOLDER = FIXTURES / "attention"
# A build folder, or an installation.
HOME = Path(MEMPLAN).parents[1]
IS_BUILT = (HOME / "cmake_install.cmake").exists()


def shell(script, cwd):
    done = subprocess.run(
        ["bash", "-ec", script], capture_output=True, text=True, cwd=cwd, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@unittest.skipUnless(IS_BUILT or (HOME / "include").exists(), "needs the libraries")
class EmbeddingTest(CommandTest):
    @classmethod
    def setUpClass(cls):
        scratch = tempfile.TemporaryDirectory()
        cls.addClassCleanup(scratch.cleanup)
        cls.home = Path(scratch.name)
        # An installation may be moved.
        install = (
            f'cmake --install "{HOME}" --prefix' if IS_BUILT else f'cp -a "{HOME}"'
        )
        shell(
            f"{install} first; mv first prefix\n"
            f'cmake -S "{EXAMPLES}" -B out -G Ninja -DCMAKE_PREFIX_PATH="$PWD/prefix"\n'
            "cmake --build out",
            cls.home,
        )

    def setUp(self):
        super().setUp()
        shell(
            f'"{self.home}/prefix/bin/memplan" plan "{FOLDER}/model.pt2" '
            f'-o "{self.plan}" --weights-out "{self.weights}"',
            self.tmp,
        )
        self.inputs = [read_npy(path)[2] for path in numbered(FOLDER, "input")]

    def assert_is_the_output(self, words):
        for got, wanted in zip(
            words, read_npy(FOLDER / "output_0.npy")[2], strict=True
        ):
            self.assertAlmostEqual(float(got), wanted, places=4)

    def run_static_arena(self, program):
        for i, values in enumerate(self.inputs):
            (self.tmp / f"{i}.raw").write_bytes(struct.pack(f"{len(values)}f", *values))
        self.assert_is_the_output(
            shell(f'{program} "{self.plan}" "{self.weights}" *.raw', self.tmp).split()
        )

    def test_the_c_program_runs_through_find_package(self):
        self.run_static_arena(self.home / "out" / "static_arena")

    def test_the_c_program_builds_with_pkg_config(self):
        lib = self.home / "prefix" / "lib"
        shell(
            f"${{CC:-cc}} $CFLAGS -std=c11 -Wall -Wpedantic -Werror "
            f'"{EXAMPLES}/static_arena.c" -o program '
            f'$(PKG_CONFIG_PATH="{lib}/pkgconfig" '
            "pkg-config --cflags --libs memplan-cpu)",
            self.tmp,
        )
        self.run_static_arena(f'LD_LIBRARY_PATH="{lib}" ./program')

    def test_the_server_answers_each_request_and_survives_a_bad_one(self):
        request = " ".join(repr(x) for values in self.inputs for x in values)
        self.write("requests", "\n".join(["1 2 x", *[request] * 20]))
        lines = shell(
            f'"{self.home}/out/server" "{self.plan}" "{self.weights}" 3 <requests',
            self.tmp,
        )
        answers = dict(line.split(" ", 1) for line in lines.splitlines())
        self.assertIn("error: too few numbers", answers.pop("1"))
        self.assertEqual(len(answers), 20)
        for answer in answers.values():
            self.assert_is_the_output(answer.split())

    def test_the_libraries_export_only_the_c_api(self):
        if "sanitize" in os.environ.get("CFLAGS", ""):
            self.skipTest("a sanitizer adds its own")
        for name in ("core", "reference", "cpu", "ranks", "planner"):
            listing = shell(
                f"nm -D --defined-only -j prefix/lib/libmemplan_{name}.so", self.home
            ).split()
            self.assertTrue(listing)
            self.assertEqual([s for s in listing if not s.startswith("memplan_")], [])
