"""The check of which folder may include which, on small trees."""

import subprocess

from harness import ROOT, CommandTest


class LayeringTest(CommandTest):
    def findings(self, source, header):
        path = self.tmp / source
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f'#include "{header}"\n')
        command = ["cmake", "-P", ROOT / "cmake" / "layering.cmake"]
        done = subprocess.run(
            command, cwd=self.tmp, capture_output=True, text=True, check=False
        )
        path.unlink()
        self.assertEqual(done.returncode != 0, source in done.stderr, done.stderr)
        return done.stderr

    def test_a_layer_uses_those_below_it(self):
        self.assertEqual(self.findings("planner/ops/a.cc", "schema/layout.h"), "")
        self.assertEqual(self.findings("planner/models/train/a.h", "llvm/ADT/a.h"), "")

    def test_other_includes_fail_the_build(self):
        for source, header in (
            ("profiler/verify/a.cc", "planner/analysis/lifetimes.h"),
            ("runtime/core/a.h", "schema/support/error.h"),
            ("runtime/cuda/kernels/a.cu", "llvm/ADT/STLExtras.h"),
            ("planner/transform/tile/a.cc", "planner/transform/fuse/fuse.h"),
            ("planner/ir/a.cc", "../driver/planner.h"),
            ("planner/new/a.cc", "schema/layout.h"),
        ):
            with self.subTest(source):
                self.assertIn(source, self.findings(source, header))
