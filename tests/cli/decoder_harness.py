"""Plans tiny decoders, and runs them as threads or under mpirun."""

import os
import random
import shutil
import subprocess

import llama_files
from harness import MEMPLAN, CommandTest


def token_rows(lengths, seed=0):
    rng = random.Random(seed)
    size = llama_files.config()["vocab_size"]
    return [[rng.randrange(size) for _ in range(length)] for length in lengths]


class DecoderTest(CommandTest):
    def make_model(self, family="llama", **changes):
        self.config = llama_files.config(family, **changes)
        self.tensors = llama_files.write(self.tmp / "model", self.config)

    def plan_model(self, flags):
        """Returns the arguments that name the plan and its weights."""
        outputs = ["-o", self.plan, "--weights-out", self.weights]
        self.call("plan", "model", *outputs, "--algorithm", "greedy", *flags.split())
        return [self.plan, "--weights", self.weights]

    def mpirun(self):
        if not shutil.which("mpirun") or "mpi" not in self.call("--version"):
            self.skipTest("there is no MPI")
        # Open MPI leaks from modules that it unloads, so no suppression can match.
        words = ["env", "LSAN_OPTIONS=detect_leaks=0", "mpirun", "--oversubscribe"]
        # The job goes on when a process ends without finalising MPI.
        words.append("--enable-recovery")
        if os.getuid() == 0:
            words.append("--allow-run-as-root")
        return words

    def setting(self, rank):
        """Variables for one process, as a shell takes them."""
        return ""

    def launch(self, *commands):
        """Starts a process for each list of arguments. Gives their statuses too."""
        words = self.mpirun()
        # mpirun would report one status, and kill the processes that remain.
        for rank, command in enumerate(commands):
            script = f'{self.setting(rank)} "$@"; echo $? > status_{rank}'
            words += ["-n", "1", "sh", "-c", script, "sh", MEMPLAN, *command, ":"]
        done = subprocess.run(
            [str(word) for word in words[:-1]],
            capture_output=True,
            text=True,
            cwd=self.tmp,
            check=True,
        )
        files = (self.tmp / f"status_{rank}" for rank in range(len(commands)))
        return done, [int(file.read_text()) for file in files]
