"""`--device cuda`, on a GPU and on the emulator, where each is at hand."""

import math
import os
import subprocess
import sys

from decoder_harness import token_rows
from harness import FIXTURES, MEMPLAN, ROOT, CommandTest, numbered, read_npy
from train_harness import ADAMW, TrainingTest

NO_DEVICE = "there is no CUDA device"


class GpuTest(TrainingTest):
    environment = os.environ

    def setUp(self):
        super().setUp()
        arguments = [MEMPLAN, "profile", *self.prepare("no_nodes"), "--device=cuda"]
        done = subprocess.run(
            arguments, capture_output=True, text=True, env=self.environment, check=False
        )
        if NO_DEVICE in done.stderr:
            self.skipTest(done.stderr.strip())

    def plan_model(self, flags):
        return super().plan_model(f"{flags} --target cuda")

    def assert_close(self, got, wanted):
        (descr, shape, values), (*header, expected) = read_npy(got), read_npy(wanted)
        self.assertEqual([descr, shape], header)
        tolerance = {"<f4": 1e-4, "<f8": 1e-6, "<f2": 2e-2}.get(descr, 0)
        for pair in zip(values, expected, strict=True):
            close = math.isclose(*pair, rel_tol=tolerance, abs_tol=tolerance)
            self.assertTrue(close or all(map(math.isnan, pair)), f"{got.name}: {pair}")

    def test_small_models_match_the_cpu(self):
        for folder in sorted(path.parent for path in FIXTURES.glob("*/output_0.npy")):
            with self.subTest(folder.name):
                arguments = ["profile", *self.prepare(folder.name), "--output-dir"]
                cpu = self.report(*arguments, "cpu")
                gpu = self.report(
                    *arguments, "gpu", "--device=cuda", env=self.environment
                )
                outputs = (
                    numbered(self.tmp / name, "output") for name in ("gpu", "cpu")
                )
                for pair in zip(*outputs, strict=True):
                    self.assert_close(*pair)
                for key in ("measured_bytes", "measured_live_bytes", "steps_run"):
                    self.assertEqual(gpu[key], cpu[key], key)
                self.assertGreaterEqual(
                    gpu["device"]["allocated_bytes"], gpu["arena_bytes"]
                )

    def test_loose_alignment_is_no_fault(self):
        arguments = self.prepare("convolutions", "--alignment=4")
        self.call("profile", *arguments, "--device=cuda", env=self.environment)

    def on_gpu(self, *arguments):
        report = self.report(*arguments, "--device=cuda", env=self.environment)
        self.assertEqual(report["notes"], [])
        return report

    def test_a_plan_for_the_cpu_reaches_the_libraries_and_is_noted_once(self):
        for target, notes in ("cpu", 1), ("cuda", 0):
            arguments = ["profile", *self.prepare("small_cnn", "--target", target)]
            arguments += ["--output-dir", self.out, "--device=cuda"]
            report = self.report(*arguments, env=self.environment)
            self.assertEqual(report["fallback_launches"], 0)
            self.assertEqual(report["graphs"], 1)
            self.assertEqual(len(report["notes"]), notes)
            self.assertEqual("--target cuda" in "".join(report["notes"]), notes > 0)
            wanted = FIXTURES / "small_cnn" / "output_0.npy"
            self.assert_close(self.out / "output_0.npy", wanted)

    def test_generate_matches_the_cpu(self):
        prompts = [",".join(map(str, row)) for row in token_rows([7, 3, 5])]
        asked = [word for prompt in prompts for word in ("--prompt", prompt)]
        for family, layout in (("llama", "--lanes 2"), ("qwen3", "--batch 2")):
            with self.subTest(family):
                self.make_model(family)
                flags = f"--mode decode --seq 12 --prefill-chunk 3 {layout}"
                command = ["generate", *self.plan_model(flags), *asked]
                command += ["--max-new-tokens", 4]
                wanted = self.report(*command)["outputs"]
                self.assertEqual(self.on_gpu(*command)["outputs"], wanted)

    def test_train_matches_the_cpu(self):
        self.make_model()
        self.plan_step()
        self.save_ids(steps=3)
        wanted = self.train()
        losses = self.on_gpu(*self.command(*ADAMW))["losses"]
        self.assert_alike((losses, self.changes()), wanted)

    def test_a_decoded_token_is_one_graph_of_few_launches(self):
        launches = []
        for layers in 1, 2:
            self.make_model(num_hidden_layers=layers)
            flags = "--mode decode --seq 256 --prefill-chunk 2 --dtype bf16"
            report = self.on_gpu("profile", *self.plan_model(flags), "--entry=decode")
            self.assertEqual(report["graphs"], 1)
            launches.append(report["graph_launches"])
        self.assertIn(launches[1] - launches[0], range(1, 13))


class EmulatorTest(GpuTest):
    def setUp(self):
        if "MEMPLAN_EMULATED_DIR" not in os.environ:
            self.skipTest("the emulator was not built")
        self.environment = {
            **os.environ,
            "MEMPLAN_MODULE_DIR": os.environ["MEMPLAN_EMULATED_DIR"],
        }
        super().setUp()

    def test_a_fused_and_tiled_plan_matches_the_cpu_s_plain_one(self):
        model, tokens = self.tmp / "llama.pt2", self.tmp / "tokens.npy"
        command = [sys.executable, "-B", ROOT / "examples" / "make_llama.py"]
        command += ["--layers=1", "--seq=32", "-o", model, "--input-out", tokens]
        subprocess.run(command, check=True, capture_output=True)
        plan = ["plan", model, "-o", self.plan, "--weights-out", self.weights]
        run = [self.plan, "--weights", self.weights, "--input", tokens, "--output-dir"]
        self.call(*plan, "--as-given")
        self.call("run", *run, "cpu")
        rewrites = self.report(*plan, "--arena-budget=min")["rewrites"]
        kinds = {rewrite["kind"] for rewrite in rewrites}
        self.assertLessEqual({"chain_fusion", "tiling"}, kinds)
        gpu = self.report("profile", *run, "gpu", "--device=cuda", env=self.environment)
        self.assert_close(*(self.tmp / on / "output_0.npy" for on in ("gpu", "cpu")))
        self.assertIsNotNone(gpu["graph_seconds"])
        self.assertEqual(gpu["fallback_launches"], 0)

    def test_too_little_memory_gives_needed_and_free_bytes(self):
        arguments = ["run", *self.prepare("products"), "--output-dir", self.out]
        small = {**self.environment, "MEMPLAN_EMULATED_BYTES": "256"}
        self.call(
            *arguments,
            "--device=cuda",
            env=small,
            status=3,
            says=["needs", "256 are free"],
        )

    def test_the_reserve_must_be_free_too(self):
        arguments = ["profile", *self.prepare("products", "--reserve=2GiB")]
        self.call(
            *arguments,
            "--device=cuda",
            env=self.environment,
            status=3,
            says=["reserve 2,147,483,648"],
        )

    def test_measurements_survive_an_unshared_run_that_does_not_fit(self):
        arguments = ["profile", *self.prepare("unary"), "--device=cuda"]
        roomy = self.report(*arguments, env=self.environment)
        room = str(roomy["device"]["used_after_bytes"] + 256)
        tight = self.report(
            *arguments, env={**self.environment, "MEMPLAN_EMULATED_BYTES": room}
        )
        self.assertEqual((roomy["outputs_match"], tight["outputs_match"]), (True, None))
        self.assertEqual(tight["measured_bytes"], roomy["measured_bytes"])


class AbsenceTest(CommandTest):
    def test_no_device_is_the_environment_s_fault(self):
        arguments = ["run", *self.prepare("no_nodes"), "--output-dir", self.out]
        for hidden in (
            {"CUDA_VISIBLE_DEVICES": "-1"},
            {"MEMPLAN_MODULE_DIR": "absent"},
        ):
            self.call(
                *arguments,
                "--device=cuda",
                env={**os.environ, **hidden},
                status=3,
                says=[NO_DEVICE],
            )
        self.assertFalse(self.out.exists())

    def test_the_version_lists_the_backends(self):
        built = "cpu, cuda" if "MEMPLAN_EMULATED_DIR" in os.environ else "cpu"
        self.call("--version", says=[f"backends: {built}"])

    def test_the_cpu_loads_none_of_nvidia_s_libraries(self):
        arguments = [MEMPLAN, "profile", *self.prepare("products")]
        traced = {**os.environ, "LD_DEBUG": "files"}
        done = subprocess.run(
            arguments, capture_output=True, text=True, env=traced, check=True
        )
        self.assertIn("file=libzip", done.stderr)
        self.assertNotRegex(done.stderr, "file=.*(libcu|memplan_cuda)")
