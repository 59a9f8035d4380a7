"""Ranks as processes and on GPUs, and what the others say when one fails."""

import json
import math
import os
import shlex
import signal
import subprocess
import time
from pathlib import Path
from unittest import mock

import expert_files
from decoder_harness import token_rows
from harness import MEMPLAN, read_npy, write_npy
from train_harness import ADAMW, TrainingTest

LAYOUTS = {"--tp 2 --sequence-parallel": 2, "--cp 2": 2, "--pp 2": 2}
SILENT = "rank 2 has died or hangs"


class TransportTest(TrainingTest):
    def setUp(self):
        super().setUp()
        self.make_model()
        write_npy(self.tmp / "ids.npy", "<i8", (1, 7), token_rows([7])[0])

    def forward(self, layout):
        files = self.plan_model(f"--batch 1 --seq 7 {layout}")
        return ["run", *files, "--output-dir", self.out, "--input", "ids.npy"]

    def take_logits(self):
        _, _, values = read_npy(self.out / "output_0.npy")
        (self.out / "output_0.npy").unlink()
        return values

    def eventually(self, attempt):
        for _ in range(3000):
            try:
                return attempt()
            except OSError:
                time.sleep(0.01)
        return attempt()

    def run_processes(self, command, count, transport):
        done, statuses = self.launch(*[[*command, "--json"]] * count)
        self.assertEqual(statuses, [0] * count, done.stdout + done.stderr)
        report = json.loads(done.stdout)
        self.assertEqual((report["transport"], report["notes"]), (transport, []))
        return report


class MpiTest(TransportTest):
    def test_processes_give_the_same_bits_as_threads(self):
        command = self.forward("--tp 2 --cp 3")
        self.call(*command)
        wanted = self.take_logits()
        self.run_processes(command, 6, "mpi")
        self.assertEqual(self.take_logits(), wanted)

    def test_every_step_and_type(self):
        program = Path(MEMPLAN).with_name("comm_test")
        words = [*self.mpirun(), "-n", "3", program, "--gtest_color=no"]
        if not program.exists():
            self.skipTest("comm_test was not built")
        for name in "Reduces", "Large", "AllToAll", "SideStreams", "ARankAtWork":
            done = subprocess.run(
                [*words, f"--gtest_filter=TransportTest.{name}*"],
                capture_output=True,
                text=True,
                check=False,
            )
            self.assertEqual(done.stdout.count("PASSED  ] 1 test"), 3, done)

    def test_another_number_of_processes(self):
        done, statuses = self.launch(*[self.forward("--tp 2")] * 3)
        self.assertEqual(statuses, [2] * 3)
        self.assertIn("started 3 processes, but the plan has 2 ranks", done.stderr)

    def test_the_odd_plan_is_named_even_at_rank_0(self):
        odd = self.forward("--tp 2")
        odd[1] = self.plan.rename(self.tmp / "odd.mplan")
        done, statuses = self.launch(odd, *[self.forward("--cp 3")] * 2)
        self.assertNotIn(0, statuses)
        self.assertIn("rank 0 holds another plan than rank 1", done.stderr)

    def test_one_rank_runs_in_every_process(self):
        command = self.forward("")
        done, statuses = self.launch(command, [*command[:-3], "other", *command[-2:]])
        self.assertEqual(statuses, [0, 0], done.stderr)
        self.assertIn("other/output_0.npy", done.stdout)
        self.assertEqual(
            read_npy(self.tmp / "other/output_0.npy")[2], self.take_logits()
        )

    def test_a_launcher_without_the_module(self):
        launched = {"MEMPLAN_MODULE_DIR": "absent", "SLURM_PROCID": "0"}
        launched |= {"SLURM_LOCALID": "0", "SLURM_STEP_NUM_TASKS": "4"}
        launched |= {"SLURM_STEP_TASKS_PER_NODE": "2(x2)"}
        says = ["started 4 processes, which need MPI", "2 ranks"]
        command = self.forward("--tp 2")
        self.call(*command, env=os.environ | launched, status=2, says=says)


class LostRankTest(TransportTest):
    def lose_rank_2(self, fate):
        """It stalls reading its input, after it has joined the others."""
        command = [MEMPLAN, *self.forward("--tp 2 --pp 2"), "--timeout", "2"]
        words = self.mpirun()
        os.mkfifo(self.tmp / "never")
        for rank in range(4):
            line = shlex.join(map(str, command))
            script = f"{line} > log_{rank} 2>&1; echo $? > {rank}; mv {rank} end_{rank}"
            if rank == 2:
                script = f"echo $$ > pid; exec {line.replace('ids.npy', 'never')}"
            words += ["-n", "1", "sh", "-c", script, ":"]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        launcher = subprocess.Popen(words[:-1], cwd=self.tmp, **quiet)
        self.addCleanup(launcher.wait)
        self.addCleanup(launcher.terminate)
        pipe = self.eventually(
            lambda: os.open(self.tmp / "never", os.O_WRONLY | os.O_NONBLOCK)
        )
        self.addCleanup(os.close, pipe)
        victim = int((self.tmp / "pid").read_text())
        if fate:
            os.kill(victim, fate)
        try:
            for rank in 0, 1, 3:
                status = self.eventually((self.tmp / f"end_{rank}").read_text)
                self.assertNotEqual(int(status), 0)
                self.assertIn(SILENT, (self.tmp / f"log_{rank}").read_text())
        finally:
            if fate != signal.SIGKILL:
                os.kill(victim, signal.SIGKILL)

    def test_one_that_dies(self):
        self.lose_rank_2(signal.SIGKILL)

    def test_one_that_is_stopped(self):
        self.lose_rank_2(signal.SIGSTOP)

    def test_one_that_never_arrives(self):
        self.lose_rank_2(None)


class GpuRanksTest(TransportTest):
    """The GPU bundle runs these, and sets $MEMPLAN_TEST_GPUS."""

    def plan_model(self, flags):
        return super().plan_model(f"{flags} --target cuda")

    def check_layouts(self, layouts, run):
        for layout, count in layouts.items():
            command = self.forward(layout)
            self.call(*command)
            wanted = self.take_logits()
            run([*command, "--device=cuda"], count)
            error = math.dist(self.take_logits(), wanted)
            self.assertLess(error, 1e-4 * math.hypot(*wanted), layout)

    def gpus(self):
        if "MEMPLAN_TEST_GPUS" not in os.environ:
            self.skipTest("no GPU was offered")
        return int(os.environ["MEMPLAN_TEST_GPUS"])

    def test_threads_share_a_gpu(self):
        self.gpus()
        layouts = LAYOUTS | {"--tp 2 --cp 3 --pp 2": 12}
        self.check_layouts(layouts, lambda command, _: self.call(*command))

    def nccl_gpus(self):
        if "nccl" not in self.call("--version"):
            self.skipTest("NCCL was not built")
        return self.gpus()

    def setting(self, rank):
        # NCCL lets ranks share a GPU only if it takes them for other hosts'.
        shared = f"NCCL_HOSTID=host{rank} NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1"
        return shared if self.gpus() == 1 else ""

    def test_nccl_replays_decoding(self):
        self.nccl_gpus()
        for layout in "--tp 2", "--pp 2 --lanes 2":
            files = self.plan_model(f"--mode decode --seq 9 --prefill-chunk 2 {layout}")
            command = ["generate", *files, "--max-new-tokens", 4]
            command += ["--prompt", "1,2,3,4,5", "--prompt", "6,7,8"]
            wanted = self.report(*command)["outputs"]
            report = self.run_processes([*command, "--device=cuda"], 2, "nccl")
            self.assertEqual(report["outputs"], wanted, layout)
        profile = ["profile", *files, "--entry=decode", "--device=cuda"]
        self.assertEqual(self.run_processes(profile, 2, "nccl")["graphs"], 1)

    def test_experts_get_their_tokens(self):
        self.gpus()
        expert_files.write(self.tmp / "model")
        write_npy(self.tmp / "ids.npy", "<i8", (2, 7), token_rows([14])[0])
        layouts = {"--dp 2 --ep 2": 2}
        self.check_layouts(layouts, lambda command, _: self.call(*command))
        self.nccl_gpus()
        self.check_layouts(layouts, lambda *job: self.run_processes(*job, "nccl"))

    def test_nccl_replays_training(self):
        self.nccl_gpus()
        self.plan_step("--fsdp 2")
        self.save_ids(steps=3)
        wanted = self.train()
        report = self.run_processes(self.command(*ADAMW, "--device=cuda"), 2, "nccl")
        self.assert_alike((report["losses"], self.changes()), wanted)

    def test_nccl_names_a_rank_that_stops_during_replays(self):
        self.nccl_gpus()
        self.plan_step("--tp 2")
        self.save_ids(steps=1)
        endless = self.command("--steps=9999999", "--timeout=5", "--device=cuda")
        line = shlex.join(map(str, [MEMPLAN, *endless]))
        logs = "NCCL_DEBUG=INFO NCCL_DEBUG_SUBSYS=COLL NCCL_DEBUG_FILE=calls"
        scripts = [
            f"{self.setting(0)} {line} > log 2>&1; echo $? > 0; mv 0 end",
            f"echo $$ > pid; exec env {self.setting(1)} {logs} {line}",
        ]
        words = [word for s in scripts for word in ("-n", "1", "sh", "-c", s, ":")]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        launcher = subprocess.Popen(self.mpirun() + words[:-1], cwd=self.tmp, **quiet)
        self.addCleanup(launcher.wait)
        self.addCleanup(launcher.terminate)
        # Replays make no calls, so the log stops growing.
        last = -1
        while (size := self.eventually((self.tmp / "calls").stat).st_size) != last or (
            "AllReduce" not in (self.tmp / "calls").read_text()
        ):
            self.assertIsNone(launcher.poll())
            last = size
            time.sleep(1)
        victim = int((self.tmp / "pid").read_text())
        os.kill(victim, signal.SIGSTOP)
        self.addCleanup(os.kill, victim, signal.SIGKILL)
        self.assertNotEqual(int(self.eventually((self.tmp / "end").read_text)), 0)
        self.assertIn("rank 1 has died or hangs", (self.tmp / "log").read_text())

    def test_nccl(self):
        gpus = self.nccl_gpus()
        layouts = LAYOUTS | ({f"--cp {gpus}": gpus} if gpus > 2 else {})
        layouts |= {"--tp 2 --cp 2": 4} if gpus >= 4 else {}
        self.check_layouts(
            layouts, lambda command, count: self.run_processes(command, count, "nccl")
        )


class EmulatedRanksTest(GpuRanksTest):
    def gpus(self):
        if "MEMPLAN_EMULATED_DIR" not in os.environ:
            self.skipTest("the emulator was not built")
        folder = os.environ["MEMPLAN_EMULATED_DIR"]
        patch = mock.patch.dict(os.environ, MEMPLAN_MODULE_DIR=folder)
        patch.start()
        self.addCleanup(patch.stop)
        return 3

    def test_nccl_names_a_rank_that_stops_during_replays(self):
        self.skipTest("the stand-in's transfers cannot be aborted")
