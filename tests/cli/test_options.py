"""Walks the table of options, as `plan --help` shows it, through all its uses."""

import importlib
import json
import re
import subprocess
import sys
import types
import typing
from unittest import mock

import expert_files
import tflite_models
from harness import FIXTURES, MEMPLAN, ROOT
from onnx_writer import OnnxTest
from test_check import chain
from test_exported_ranks import RanksTest, mesh

CONFIG = FIXTURES.parent / "released" / "config.json"
FILES = {"output", "weights-out", "buffers", "header", "firmware"}
# Where the help's hint does not tell a value. Others are made up from the hint.
VALUES = {
    "dim": {"n": 8},
    "group": {"row": "0,1/2,3", "column": "0,2/1,3"},
    "input-policy": ["x=preserve"],
    "pool": {"fast": "1MiB", "slow": None},
    "runtime": "memplan",
    "stage-layers": "2",
    "schedule": "gpipe",
    "lora-rank": 2,
    "lora-alpha": 0.3,
    "lora-targets": ["v_proj", "q_proj"],
    "clip-grad-norm": 0.7,
}
BY_HINT = {"": True, "N": 2, "SIZE": "1MiB", "SECONDS": 0.5, "TYPE": "bf16"}
# The gate plans without these, and says so or refuses the flag.
NOT_REPLAYED = {"threads", "time-limit"}


def run_program(arguments):
    """Stands in for the extension, which only pip builds."""
    done = subprocess.run(
        [MEMPLAN, *arguments, "--json"], capture_output=True, check=False
    )
    return done.returncode, done.stdout, b""


class TableTest(RanksTest, OnnxTest):
    def setUp(self):
        super().setUp()
        package = types.ModuleType("memplan")
        package.__path__ = [str(ROOT / "python" / "memplan")]
        package._core = types.SimpleNamespace(execute=run_program)
        modules = mock.patch.dict(sys.modules, memplan=package)
        modules.start()
        self.addCleanup(modules.stop)
        self.commands = importlib.import_module("memplan._commands")
        self.plan_in_python = importlib.import_module("memplan._plan").plan

    def table(self):
        """Yields each flag, a value that is not its default, and if it is a setting."""
        parts = self.call("plan", "--help").split("For a Hugging Face folder")
        for is_setting, text in enumerate(parts):
            for flag, hint in re.findall(r"\n  (?:-\w,)?--(\S+) ?(\S*)", text):
                if flag not in FILES | {"help", "json"}:
                    value = BY_HINT.get(hint, hint.split("|")[-1])
                    yield flag, VALUES.get(flag, value), is_setting

    def inputs(self, flag, value, is_setting):
        """Files that take the flag, and the other options that they need for it."""
        if flag == "ep":
            expert_files.write(self.tmp / "experts")
            return [self.tmp / "experts" / "config.json"], {"dp": 2}
        if flag in ("lora-alpha", "lora-targets"):
            return [CONFIG], {"mode": "train", "lora_rank": 2}
        if is_setting and flag != "mode":
            for mode in ("forward", "decode", "train"):
                words = self.commands.flags({flag: value, "mode": mode})
                if run_program(["plan", CONFIG, *words])[0] == 0:
                    return [CONFIG], {"mode": mode}
        if is_setting:
            return [CONFIG], {}
        if flag == "group":
            return [self.tmp / name for name in self.export(mesh, 4)], {}
        if flag in ("runtime", "in-place", "target"):
            path = self.tmp / "model.tflite"
            path.write_bytes(tflite_models.chain().file())
            return [path], {}
        return [self.save(chain(rows="n" if flag == "dim" else 16))], {}

    def test_each_option_is_a_keyword_and_survives_plans_and_baselines(self):
        table = list(self.table())
        self.assertGreaterEqual(len(table), 40)
        for flag, value, is_setting in table:
            with self.subTest(flag):
                files, others = self.inputs(flag, value, is_setting)
                keywords = others | {flag.replace("-", "_"): value}
                plan = self.plan_in_python(files, output=self.plan, **keywords)
                options = plan.report["options"]
                self.assertEqual(self.report("inspect", self.plan)["options"], options)
                if flag not in ("threads", "dim", "group"):
                    without = self.plan_in_python(files, **others)
                    self.assertNotEqual(without.report["options"], options)
                if flag not in NOT_REPLAYED:
                    self.assert_replayed(files, options)

    def test_python_gives_the_tensor_arena_of_several_models(self):
        files, _ = self.inputs("target", None, False)
        plan = self.plan_in_python(files * 2, target="mcu32", reserve=5)
        wanted = self.report("plan", *files * 2, "--target", "mcu32")
        size = wanted["tensor_arena_bytes"]
        self.assertEqual(
            (plan.tensor_arena_bytes, plan.required_bytes), (size, size + 5)
        )

    def assert_replayed(self, files, options):
        """From a plan as the baseline, and then from a JSON one with its options."""
        check = ("check", *files, "--baseline")
        replayed = self.report(*check, self.plan)
        self.assertLessEqual(options.items(), replayed["options"].items())
        rank = {"arena_bytes": 0, "weight_bytes": 0, "state_bytes": 0}
        stored = {"memplan_baseline": 2, "options": options, "ranks": [rank]}
        baseline = self.write("memory.json", json.dumps(stored))
        self.call(*check, baseline, "--update")
        self.assertEqual(json.loads(baseline.read_text())["options"], options)

    def test_the_package_s_types_admit_each_option(self):
        hint = typing.get_type_hints(self.plan_in_python)["options"]
        kinds = tuple(typing.get_origin(t) or t for t in typing.get_args(hint))
        for flag, value, _ in self.table():
            self.assertIsInstance(value, kinds, flag)
        paths = {name.replace("_", "-") for name in self.commands._FILE_OPTIONS}
        self.assertEqual(paths, FILES)

    def test_a_setting_of_another_mode_is_not_called_unknown(self):
        check = ("check", CONFIG, "--baseline", "memory.json", "--update")
        self.call(*check)
        notes = " ".join(self.report(*check, "--mode", "train")["notes"])
        self.assertIn("'mode' is", notes)
        self.assertNotIn("unknown", notes)

    def test_wrong_options_in_a_baseline_are_named(self):
        check = ("check", self.save(chain()), "--baseline", "memory.json")
        self.call(*check, "--update")
        stored = json.loads((self.tmp / "memory.json").read_text())

        def edited(**options):
            text = json.dumps(stored | {"options": stored["options"] | options})
            self.write("memory.json", text)
            return check

        for key, value in {
            "reserve": "2KiB",
            "as_given": 1,
            "target": "",
            "target_threads": 0,
            "dims": {"n": -1},
            "pools": [{"size": 4}],
            "groups": [{"name": "0", "ranks": "1-0"}],
            "input_policy": [{"name": 3, "policy": "preserve"}],
            "given": ["absent"],
        }.items():
            says = [f"memory.json: options.{key} must be"]
            self.call(*edited(**{key: value}), status=2, says=says)
        self.call(*edited(given=["later"], later=2), status=2, says=["'later'"])
        self.call(*edited(later=2), says=["'later' is unknown"])
        self.call(*edited(time_limit=5), says=["'time_limit' is 5"])
