"""The installed libraries, through the programs of examples/embed and a client."""

import functools
import os
import struct
import subprocess
import tempfile
import unittest
from pathlib import Path

from decoder_harness import token_rows
from harness import FIXTURES, MEMPLAN, ROOT, CommandTest, numbered, read_npy, write_npy
from train_harness import TrainingTest, flat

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


@functools.cache
def installation():
    """A folder with the libraries in prefix/, and programs that use them in out/."""
    if not IS_BUILT and not (HOME / "include").exists():
        raise unittest.SkipTest("needs the libraries")
    scratch = tempfile.TemporaryDirectory()
    unittest.addModuleCleanup(scratch.cleanup)
    # An installation may be moved.
    install = f'cmake --install "{HOME}" --prefix' if IS_BUILT else f'cp -a "{HOME}"'
    shell(
        f"{install} first; mv first prefix\n"
        f'cmake -S "{EXAMPLES}" -B out -G Ninja -DCMAKE_PREFIX_PATH="$PWD/prefix"\n'
        "cmake --build out\n"
        "${CC:-cc} $CFLAGS -std=c11 -Wall -Wpedantic -Werror -o out/serve_client "
        f'"{Path(__file__).with_name("serve_client.c")}" -Wl,-rpath,"$PWD/prefix/lib" '
        "$(PKG_CONFIG_PATH=prefix/lib/pkgconfig "
        "pkg-config --cflags --libs memplan-serve)",
        scratch.name,
    )
    return Path(scratch.name)


class EmbeddingTest(CommandTest):
    def setUp(self):
        super().setUp()
        self.home = installation()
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
        for name in ("core", "reference", "cpu", "ranks", "serve", "planner"):
            listing = shell(
                f"nm -D --defined-only -j prefix/lib/libmemplan_{name}.so", self.home
            ).split()
            self.assertTrue(listing)
            self.assertEqual([s for s in listing if not s.startswith("memplan_")], [])


# The codes of memplan/runtime.h.
NOT_A_PLAN, DAMAGED_PLAN, WRONG_WEIGHTS, BAD_ARGUMENT, BACKEND_FAILED = 1, 3, 4, 5, 8
STOP_REASONS = {"stop_token": 1, "max_new_tokens": 2, "cache_full": 3}
PROMPTS = token_rows([3, 9, 1, 14, 5])
SAVED = ("model.safetensors", "optimizer.safetensors")


def commas(ids):
    return ",".join(map(str, ids))


def generate(prompts, count=5, stop=(), ended=-1):
    """The client's words. It ends prompt `ended` after one token."""
    return ["generate", "/".join(map(commas, prompts)), count, commas(stop), ended]


def step(ids, targets=(), rate=0.1):
    return ["step", commas(ids), commas(targets), rate]


class ServingTest(TrainingTest):
    """What memplan/serve.h gives is compared with what the program does."""

    def setUp(self):
        super().setUp()
        self.programs = installation() / "out"
        self.make_model()

    def client(self, *words, files=None, launcher=()):
        """The lines that it prints, as their first word and the rest."""
        files = files or (self.plan, self.weights)
        command = [*launcher, self.programs / "serve_client", *files, *words]
        done = subprocess.run(
            list(map(str, command)),
            capture_output=True,
            text=True,
            cwd=self.tmp,
            check=False,
        )
        self.assertEqual(done.returncode, 0, done.stderr)
        self.assertTrue(launcher or not done.stderr, done.stderr)
        return [tuple(line.split(" ", 1)) for line in done.stdout.splitlines()]

    def assert_refused(self, line, says, code=BAD_ARGUMENT):
        self.assertEqual(line[0], "error")
        self.assertRegex(line[1], f"^{code} .*{says}")

    def completions(self, lines):
        """For each prompt, its tokens with their reasons."""
        found = {}
        for kind, rest in lines:
            self.assertEqual(kind, "token", rest)
            prompt, token, reason = map(int, rest.split())
            found.setdefault(prompt, []).append((token, reason))
        return [found[prompt] for prompt in sorted(found)]

    def program_completions(self, files, *flags):
        prompts = [word for ids in PROMPTS for word in ("--prompt", commas(ids))]
        report = self.report(
            "generate", *files, *prompts, "--max-new-tokens", 5, *flags
        )
        return [
            [(token, 0) for token in output["tokens"][:-1]]
            + [(output["tokens"][-1], STOP_REASONS[output["stopped_by"]])]
            for output in report["outputs"]
        ]

    def test_tokens_come_one_by_one_and_the_callback_can_end_a_prompt(self):
        for layout in ("--batch 2", "--batch 1 --tp 2 --pp 2 --lanes 2 --dp 2"):
            with self.subTest(layout):
                files = self.plan_model(f"--mode decode --seq 16 {layout}")
                stop = self.program_completions(files)[0][1][0]
                wanted = self.program_completions(files, "--stop", stop)
                lines = self.client(*generate(PROMPTS, stop=[stop]))
                self.assertEqual(self.completions(lines), wanted)

                wanted = self.program_completions(files)
                self.assertEqual({each[-1][1] for each in wanted}, {2, 3})
                wanted[1] = wanted[1][:1]
                # The second call finds the caches that the first has left.
                lines = self.client(*generate(PROMPTS, ended=1) * 2)
                self.assertEqual(self.completions(lines), [2 * x for x in wanted])

    def test_under_mpirun_rank_0_gets_the_tokens_and_ends_prompts_for_all(self):
        files = self.plan_model("--mode decode --seq 16 --batch 1 --pp 2 --lanes 2")
        wanted = self.program_completions(files)
        wanted[1] = wanted[1][:1]
        launcher = [*self.mpirun(), "-n", 2]
        lines = self.client(*generate(PROMPTS, ended=1), launcher=launcher)
        self.assertEqual(self.completions(lines), wanted)

    def test_the_example_prints_what_the_program_does(self):
        files = self.plan_model("--mode decode --seq 16 --batch 1 --tp 2")
        printed = shell(
            f'"{self.programs}/generate" "{self.plan}" "{self.weights}" 4 1 2 3',
            self.tmp,
        )
        report = self.report(
            "generate", *files, "--prompt", "1,2,3", "--max-new-tokens", 4
        )
        self.assertEqual(printed, commas(report["outputs"][0]["tokens"]) + "\n")

    def test_a_call_takes_and_gives_whole_tensors(self):
        files = self.plan_model("--seq 4 --batch 1 --dp 2 --tp 2 --pp 2")
        ids = flat(token_rows([4, 4]))
        write_npy(self.tmp / "ids.npy", "<i8", (2, 4), ids)
        self.call("run", *files, "--input", "ids.npy", "--output-dir", self.out)
        *refusals, ports, values = self.client(
            *("call", "backward", commas(ids)),
            *("call", "forward", commas(ids[:4])),
            *("call", "forward", commas([*ids[:7], 10**6])),
            *generate(PROMPTS),
            *step(ids),
            *("call", "forward", commas(ids)),
        )
        causes = ("only: forward", "64 bytes and not 32", "vocabulary", "KV", "train")
        for line, says in zip(refusals, causes, strict=True):
            self.assert_refused(line, says)
        self.assertEqual(ports, ("ports", "input_ids 2 logits 3"))
        wanted = read_npy(self.out / "output_0.npy")[2]
        self.assertEqual([float(word) for word in values[1].split()], list(wanted))

    def test_bad_requests_leave_the_ranks_usable(self):
        files = self.plan_model("--mode decode --seq 16 --batch 1 --tp 2")
        bad = {
            "prompt 1: .*at least one": generate([[1], []]),
            "prompt 0: .*vocabulary": generate([[-1]]),
            "do not fit the cache": generate([[1] * 17]),
            "max_new_tokens": generate([[1]], count=0),
            "stop_tokens": generate([[1]], stop=[10**6]),
        }
        nulls, *lines = self.client("nulls", *flat([*bad.values(), generate(PROMPTS)]))
        self.assertEqual(nulls[1].split(), [str(BAD_ARGUMENT)] * 9)
        for says in bad:
            self.assert_refused(lines.pop(0), says)
        self.assertEqual(self.completions(lines), self.program_completions(files))

    def test_damaged_plans_and_wrong_weights_are_refused_by_kind(self):
        self.plan_model("--seq 4 --batch 1 --tp 2")
        other = self.weights.read_bytes()
        self.plan_model("--seq 4 --batch 1")
        plan, weights = self.plan.read_bytes(), self.weights.read_bytes()
        changed = weights[:-1] + bytes([weights[-1] ^ 1])
        for contents, code, says in (
            ((b"", weights), NOT_A_PLAN, "not a memplan plan"),
            ((plan[:-99], weights), DAMAGED_PLAN, "cut off"),
            ((plan, b""), WRONG_WEIGHTS, "not written for this plan"),
            ((plan, other), WRONG_WEIGHTS, "not written for this plan"),
            ((plan, weights[:-1]), WRONG_WEIGHTS, "cut off"),
            ((plan, changed), WRONG_WEIGHTS, "have changed"),
        ):
            for name, data in zip("ab", contents, strict=True):
                (self.tmp / name).write_bytes(data)
            (line,) = self.client(files="ab")
            self.assert_refused(line, says, code)

    def test_training_saves_and_resumes_as_the_program_does(self):
        self.plan_step("--fsdp 2 --pp 2 --microbatches 1")
        ids = self.save_ids(3)
        steps = [step(flat(ids[i : i + 2])) for i in (0, 2, 4)]
        losses = self.report(*self.command("--lr", 0.1))["losses"]
        wanted = [("loss", f"{loss:.17g}") for loss in losses]
        for name in ("early", "late"):
            (self.tmp / name).mkdir()

        lines = self.client(*steps[0], "save", "early", *steps[1], "reset", *steps[0])
        self.assertEqual(lines, [wanted[0], wanted[1], wanted[0]])
        resume = ["resume", *(f"early/{name}" for name in SAVED)]
        lines = self.client(*resume, *steps[1], *steps[2], "save", "late")
        self.assertEqual(lines, [("steps", "1"), *wanted[1:]])
        self.assertEqual(
            (self.tmp / "late" / SAVED[0]).read_bytes(),
            (self.out / SAVED[0]).read_bytes(),
        )
        report = self.report(*self.command("--resume", "late", "--steps", 1))
        self.assertEqual((report["first_step"], report["options"]["lr"]), (4, 0.1))

    def test_training_refuses_bad_batches_and_files_and_goes_on(self):
        self.plan_step("--fsdp 2")
        ids = flat(self.save_ids(1))
        (loss,) = self.report(*self.command())["losses"]
        model, optimizer = (self.out / name for name in SAVED)
        headers = {"deep": b"[" * 10**6, "list": b"[]", "bare": b"{}"}
        for name, header in headers.items():
            (self.tmp / name).write_bytes(struct.pack("<Q", len(header)) + header)
        bad = {
            "must have": step(ids[1:]),
            "targets: .*vocabulary": step(ids, [-1] * len(ids)),
            "AdamW": step(ids, rate="nan"),
            "not a safetensors file": ["resume", "deep", optimizer],
            "not a JSON object": ["resume", "list", optimizer],
            "optimizer.safetensors: .*no tensor 'adamw'": ["resume", model, "bare"],
        }
        good = [step(ids, [-100] * len(ids), rate=0), ["reset"], step(ids)]
        unsaved, *lines = self.client("save", "missing", *flat([*bad.values(), *good]))
        self.assert_refused(unsaved, "cannot write", BACKEND_FAILED)
        for says in bad:
            self.assert_refused(lines.pop(0), says)
        self.assertEqual(lines, [("loss", "0"), ("loss", f"{loss:.17g}")])

    def test_parameters_that_are_not_finite_are_not_saved(self):
        self.plan_step()
        self.out.mkdir()
        ids = flat(self.save_ids(1))
        _, line = self.client(*step(ids, rate=1e300), "save", self.out)
        self.assert_refused(line, "not finite")
        self.assertEqual(list(self.out.iterdir()), [])
