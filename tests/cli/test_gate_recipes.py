"""The CMake function and the GitHub Actions example that run `check`."""

import os
import re
import subprocess
import textwrap
from pathlib import Path

from harness import MEMPLAN, ROOT, CommandTest


def buffers(size):
    return f"id,lower,upper,size\nsteady,0,2,1000\ngrowing,1,3,{size}\n"


class RecipeTest(CommandTest):
    def shell(self, script, passes=True):
        done = subprocess.run(
            ["bash", "-ec", script],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            cwd=self.tmp,
            check=False,
            env={
                **os.environ,
                "PATH": f"{Path(MEMPLAN).parent}{os.pathsep}{os.environ['PATH']}",
                "GITHUB_STEP_SUMMARY": "summary.md",
            },
        )
        self.assertEqual(done.returncode == 0, passes, done.stdout)
        return done.stdout

    def configure(self, body, **expected):
        self.write(
            "CMakeLists.txt",
            "cmake_minimum_required(VERSION 3.22)\nproject(user NONE)\n"
            f'enable_testing()\ninclude("{ROOT}/cmake/MemplanCheck.cmake")\n{body}\n',
        )
        return self.shell("cmake -S . -B out -G Ninja", **expected)

    def test_the_cmake_test_fails_until_the_baseline_is_updated(self):
        test = "cmake --build out && ctest --test-dir out -L memplan -V"
        update = "cmake --build out --target memory_update"
        self.write("source.csv", buffers(1000))
        self.configure("""
            set(made "${PROJECT_BINARY_DIR}/my model.csv")
            add_custom_target(export
              COMMAND ${CMAKE_COMMAND} -E copy ${PROJECT_SOURCE_DIR}/source.csv ${made}
              VERBATIM)
            memplan_add_check(memory INPUTS ${made} BASELINE memory.json
              TOLERANCE 10% CAPACITY 4000 MARKDOWN reports/m.md JUNIT m.xml
              OPTIONS --alignment 8 DEPENDS export)
        """)
        self.shell(update)
        self.assertTrue((self.tmp / "memory.json").exists())
        self.write("source.csv", buffers(1100))
        self.shell(test)

        self.write("source.csv", buffers(2000))
        self.assertIn("growing", self.shell(test, passes=False))
        self.assertIn("growing", (self.out / "reports" / "m.md").read_text())
        self.assertIn("<failure", (self.out / "m.xml").read_text())
        self.shell(f"{update} && {test}")

        self.write("source.csv", buffers(3008))
        self.shell(update)
        self.assertIn("capacity", self.shell(test, passes=False))

    def test_the_cmake_function_refuses_wrong_arguments(self):
        for arguments, message in {
            "INPUTS m.pt2": "needs INPUTS and BASELINE",
            "INPUTS m.pt2 BASELINE b.json TOLERANS 1%": "TOLERANS",
        }.items():
            said = self.configure(f"memplan_add_check(m {arguments})", passes=False)
            self.assertIn(message, said)

    def test_the_workflow_writes_a_summary_whatever_the_answer(self):
        workflow = (ROOT / "examples" / "gate" / "github-actions.yml").read_text()
        check, summary = (
            textwrap.dedent(
                re.search(
                    rf"name: {name}\n(?:.*\n)*?.*run: \|\n((?: {{10}}.*\n)+)", workflow
                )[1]
            ).replace("model.pt2", "model.csv")
            for name in ("Check its memory", "Write the summary")
        )
        self.assertIn("summary\n        if: ${{ !cancelled() }}", workflow)
        self.write("model.csv", buffers(1000))
        self.shell(check, passes=False)
        self.shell(summary)
        self.assertIn("not checked", (self.tmp / "summary.md").read_text())

        self.call("check", "model.csv", "--baseline", "memory.json", "--update")
        self.shell(check)
        self.write("model.csv", buffers(2000))
        self.shell(check, passes=False)
        self.shell(summary)
        self.assertIn("growing", (self.tmp / "summary.md").read_text())
