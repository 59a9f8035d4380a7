"""Hub names, through the installed package and a stand-in for huggingface_hub.

With MEMPLAN_TEST_HUB=1 and huggingface_hub installed, one test also asks the Hub.
"""

import json
import os
import shutil
import subprocess
import sys
import unittest
from pathlib import Path

import llama_files
from harness import CommandTest

MOCK = Path(__file__).with_name("mock_hub")
NAME = "acme/Tiny-0.1B"


class HubNameTest(CommandTest):
    def setUp(self):
        super().setUp()
        self.hub = self.tmp / ".hub"
        self.folder = self.publish(NAME)
        paths = [str(MOCK), os.environ.get("PYTHONPATH", "")]
        self.env = os.environ | {
            "PYTHONPATH": os.pathsep.join(paths),
            "PYTHONDONTWRITEBYTECODE": "1",
            "MOCK_HUB": str(self.hub),
        }

    def publish(self, name, revision="main", shards=1, **changes):
        folder = self.hub / "models" / name / revision
        llama_files.write(folder, llama_files.config(**changes), shards=shards)
        (folder / "consolidated.safetensors").write_text("another format's copy")
        return folder

    def call(self, *args, **expected):
        return super().call(*args, env=self.env, **expected)

    def python(self, code):
        command = [sys.executable, "-c", f"import memplan\n{code}"]
        done = subprocess.run(
            command, env=self.env, cwd=self.tmp, capture_output=True, text=True
        )
        return done.stdout + done.stderr

    def fetched(self):
        return {path.name for path in self.hub.glob("cache/*/*")}

    def test_sizing_fetches_no_weights(self):
        fit = ["--vary", "batch", "--capacity", "1MiB"]
        for command, *flags in (["plan"], ["inspect"], ["fit", *fit]):
            local = self.call(command, self.folder, *flags)
            self.assertEqual(self.call(command, NAME, *flags), local)
        self.call("plan", "--seq", 8, "--as-given", NAME, "-o", self.plan)
        self.call("verify", self.plan, "--model", NAME)
        self.call("verify", self.plan, f"--model={NAME}")
        self.assertEqual(self.fetched(), {"config.json"})

    def test_writing_weights_fetches_only_the_checkpoint(self):
        for name, shards in (("acme/whole", 1), ("acme/shards", 2)):
            folder = self.publish(name, shards=shards)
            self.call("plan", folder, "--weights-out", "local")
            self.call("plan", name, "--weights-out=hub")
            local, hub = (self.tmp / file for file in ("local", "hub"))
            self.assertEqual(hub.read_bytes(), local.read_bytes())
        self.assertNotIn("consolidated.safetensors", self.fetched())

    def test_weights_in_the_cache_do_not_change_sizes(self):
        config = llama_files.config(dtype=None)
        llama_files.write(self.folder, config, stored="BF16")
        before = self.report("plan", NAME)
        self.call("plan", NAME, "--weights-out", self.weights)
        self.assertEqual(self.report("plan", NAME), before)

    def test_a_baseline_holds_for_another_cache_and_catches_a_revision(self):
        reports = ["--markdown", "r.md", "--junit", "r.xml", "--baseline", "b.json"]
        self.call("check", NAME, *reports, "--update")
        shutil.rmtree(self.hub / "cache")
        shutil.rmtree(self.hub / "assets")
        self.call("check", NAME, *reports)
        self.publish(NAME, "refs/pr/1", num_hidden_layers=3)
        self.call("check", f"{NAME}@refs/pr/1", *reports, status=1)
        for file in ("b.json", "r.md", "r.xml"):
            self.assertNotIn(".hub", (self.tmp / file).read_text())

    def test_paths_never_reach_the_hub(self):
        for path in ("models/m.pt2", "a/b/c", "./a/b", "a"):
            self.call("plan", path, status=2, says=["cannot read it"])
        llama_files.write(self.tmp / NAME, llama_files.config())
        self.call("plan", NAME)
        self.call("plan", "acme/mistyped", status=2, says=["cannot read it"])
        self.call("check", NAME, "--baseline", "ci/memory", status=2)
        self.call("plan", NAME, "-o", "out/plan", status=2)
        self.call("run", "out/plan", "--output-dir", ".", status=2)
        self.assertFalse((self.hub / "asked").exists())
        self.call("plan", f"{NAME}@main")
        self.assertTrue((self.hub / "asked").exists())

    def test_an_index_cannot_name_files_outside_the_folder(self):
        folder = self.publish("acme/shards", shards=2)
        index = {"weight_map": {"lm_head.weight": "../../x", "model.norm.weight": 1}}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
        flags = ["--weights-out", self.weights]
        self.call("plan", "acme/shards", *flags, status=2, says=["weight_map"])
        self.assertNotIn("..", (self.hub / "asked").read_text())

    def test_failures_say_what_to_do(self):
        (self.publish("acme/gguf") / "config.json").unlink()
        for name, status, words in (
            ("acme/absent", 2, "nor such a model"),
            ("acme/gated", 2, "ask for access"),
            (f"{NAME}@v2", 2, "no such branch"),
            ("acme/gguf", 2, "has no config.json"),
            ("acme/unreachable", 3, "cannot fetch it"),
        ):
            self.assertIn(words, self.report("plan", name, status=status)["error"])

    def test_without_the_package_it_says_how_to_get_it(self):
        code = "import sys\nsys.modules['huggingface_hub'] = None\n"
        said = self.python(f"{code}memplan.plan('{NAME}')")
        self.assertRegex(said, "BadInputError: .*pip install huggingface_hub")

    def test_the_functions_take_names(self):
        self.assertEqual(
            self.python(f"print(memplan.plan('{NAME}').name)"), f"{NAME}\n"
        )
        said = self.python(f"memplan.plan('{NAME}', tp=3)")
        self.assertIn(f"BadInputError: {NAME}/config.json: --tp", said)
        said = self.python(f"import pathlib\nmemplan.plan(pathlib.Path('{NAME}'))")
        self.assertIn("cannot read it", said)
        self.assertEqual(self.fetched(), {"config.json"})
        said = self.python(f"print(*memplan.compile('{NAME}', seq=4).entry_points)")
        self.assertEqual(said, "forward\n")

    @unittest.skipUnless(os.environ.get("MEMPLAN_TEST_HUB"), "downloads 270 MB")
    def test_the_real_hub(self):
        name, cache = "HuggingFaceTB/SmolLM2-135M-Instruct", self.tmp / "cache"
        self.env = os.environ | {"HF_HUB_CACHE": str(cache)}
        self.env["HF_ASSETS_CACHE"] = str(self.tmp / "assets")
        report = self.report("plan", name, "--seq", 16)
        self.assertAlmostEqual(report["weight_bytes"], 2 * 134_515_008, delta=1024)
        self.assertEqual(list(cache.rglob("*.safetensors")), [])
        self.call("plan", f"{name}@main", "--seq", 16, "--weights-out", self.weights)
        self.assertGreater(self.weights.stat().st_size, 2 * 134_515_008)
