"""A full disk or a kill leaves each file as it was, or whole."""

import contextlib
import os
import resource
import signal
import subprocess
from pathlib import Path

from harness import FIXTURES, MEMPLAN, CommandTest
from onnx_writer import graph, info, ints, model, node

WEIGHT_BYTES = 16 << 20


def contents(folder):
    return {path: path.read_bytes() for path in folder.iterdir()}


def is_writing(process, folder):
    with contextlib.suppress(OSError):
        for link in Path(f"/proc/{process.pid}/fd").iterdir():
            if link.readlink().parent == folder and link.stat().st_size > 0:
                return True
    return False


class InterruptionTest(CommandTest):
    def test_a_full_disk_changes_no_file_of_any_command(self):
        def fill_the_disk():
            resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))

        source, run = FIXTURES / "attention" / "model.pt2", self.prepare("attention")
        self.out.mkdir()
        earlier = self.write("out/output_0.npy", "earlier")
        for command in (
            ("plan", source, "-o", earlier),
            ("plan", source, "--weights-out", earlier),
            ("plan", source, "--buffers", earlier),
            ("inspect", source, "--html", earlier),
            ("check", source, "--baseline", "out/new.json", "--update"),
            ("run", *run, "--output-dir", self.out),
            ("profile", *run, "--trace", earlier),
        ):
            with self.subTest(command):
                self.call(*command, status=3, preexec_fn=fill_the_disk)
                self.assertEqual(contents(self.out), {earlier: b"earlier"})

    def kill_while_writing(self, fate):
        """Whether it was caught in the act."""
        command = [MEMPLAN, "plan", "model.onnx", "--weights-out", self.out / "w"]
        with subprocess.Popen(command, cwd=self.tmp, stdout=subprocess.PIPE) as process:
            while process.poll() is None:
                if is_writing(process, self.out):
                    process.send_signal(signal.SIGSTOP)
                    os.waitid(
                        os.P_PID, process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT
                    )
                    caught = is_writing(process, self.out)
                    process.send_signal(fate)
                    process.send_signal(signal.SIGCONT)
                    return caught
        return False

    def test_a_kill_leaves_no_part_of_a_file(self):
        self.out.mkdir()
        try:
            os.close(os.open(self.out, os.O_TMPFILE | os.O_WRONLY))
        except OSError:
            self.skipTest("the file system has no unnamed files")
        nodes = [node("ConstantOfShape", "n", "w"), node("Add", "x w", "y")]
        count = WEIGHT_BYTES // 4
        source = graph([info("x", [count])], nodes, "y", [ints("n", count)])
        (self.tmp / "model.onnx").write_bytes(model(source))
        for fate in (signal.SIGKILL, signal.SIGTERM):
            for _ in range(50):
                for path in self.out.iterdir():
                    path.unlink()
                earlier = self.write("out/w", "earlier")
                if caught := self.kill_while_writing(fate):
                    break
            self.assertTrue(caught)
            self.assertEqual(contents(self.out), {earlier: b"earlier"})
