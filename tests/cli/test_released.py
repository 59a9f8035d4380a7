"""Files that a released memplan wrote, in format 1. Never write them again."""

import json
import re
import subprocess

from harness import FIXTURES, ROOT, CommandTest, numbered, read_npy, write_npy

RELEASED = FIXTURES.parent / "released"
KV_CACHE = FIXTURES / "kv_cache"
# What llama_reference gives for the decoder of config.json.
DECODER = RELEASED / "decoder_results.json"
SCHEMA = ROOT / "schema" / "plan.fbs"


class ReleasedTest(CommandTest):
    def assert_runs(self, stem, folder):
        arguments = [RELEASED / f"{stem}.mplan"]
        arguments += ["--weights", RELEASED / f"{stem}.safetensors"]
        arguments += ["--input", *numbered(folder, "input")]
        self.call("run", *arguments, "--output-dir", self.out)
        for got, wanted in zip(
            read_npy(self.out / "output_0.npy")[2],
            read_npy(folder / "output_0.npy")[2],
            strict=True,
        ):
            self.assertAlmostEqual(got, wanted, places=4)
        self.assertTrue(self.report("profile", *arguments)["outputs_match"])

    def test_a_model_s_plan_verifies_inspects_and_runs(self):
        plan = RELEASED / "kv_cache.mplan"
        self.call("verify", plan, "--model", KV_CACHE / "model.pt2")
        report = self.report("inspect", plan)
        figures = ("arena_bytes", "floor_bytes", "weight_bytes", "state_bytes")
        self.assertEqual([report[key] for key in figures], [192, 192, 256, 512])
        self.assertEqual((report["optimal"], report["search_ended"]), (True, None))
        self.assert_runs("kv_cache", KV_CACHE)

    def test_a_rewritten_plan_with_external_inputs_runs(self):
        plan, folder = RELEASED / "rewritten.mplan", FIXTURES / "attention"
        self.call("verify", plan, "--model", folder / "model.pt2")
        self.call("inspect", plan, says=["attention fused", "external"])
        self.assert_runs("rewritten", folder)

    def test_a_list_s_plan_keeps_its_verdict(self):
        plan = RELEASED / "list.mplan"
        self.call("verify", plan, "--model", RELEASED / "list.csv")
        self.call("inspect", plan, says=["arena 320 bytes, against a budget of 1,024"])

    def test_a_decode_plan_of_four_ranks_generates(self):
        plan, wanted = RELEASED / "decode.mplan", json.loads(DECODER.read_text())
        self.call("verify", plan, "--model", RELEASED / "config.json")
        self.write("prompts.json", json.dumps(wanted["prompts"]))
        report = self.report(
            *("generate", plan, "--weights", plan.with_suffix(".safetensors")),
            *("--prompts", "prompts.json", "--max-new-tokens", 4),
        )
        self.assertEqual([row["tokens"] for row in report["outputs"]], wanted["tokens"])

    def test_a_sharded_training_plan_steps(self):
        plan, wanted = RELEASED / "train.mplan", json.loads(DECODER.read_text())
        self.call("verify", plan, "--model", RELEASED / "config.json")
        ids = [token for row in wanted["prompts"] for token in row]
        write_npy(self.tmp / "ids.npy", "<i8", (2, 2, 5), ids * 2)
        train = (
            *("train", plan, "--weights", plan.with_suffix(".safetensors")),
            *("--input", "ids.npy", "--output-dir", self.out),
        )
        first, second = self.report(*train)["losses"]
        self.call(*train, "--steps", 1)
        self.assertEqual(self.report(*train, "--resume", self.out)["losses"], [second])
        self.assertAlmostEqual(first, wanted["loss"], places=4)
        self.assertLess(second, first)

    def test_a_layout_s_baseline_gates(self):
        config = json.loads((RELEASED / "config.json").read_text())
        baseline = ("--baseline", RELEASED / "decode.json")
        self.call("check", RELEASED / "config.json", *baseline)
        self.write("config.json", json.dumps(config | {"intermediate_size": 96}))
        self.call("check", "config.json", *baseline, status=1)


class SchemaTest(CommandTest):
    def conforms(self, schema):
        command = ["flatc", "--conform", RELEASED / "plan.fbs", schema]
        return subprocess.run(command, capture_output=True, check=False).returncode == 0

    def test_the_schema_conforms_to_the_released_one(self):
        self.assertTrue(self.conforms(SCHEMA))

    def test_a_moved_field_does_not_conform(self):
        moved = SCHEMA.read_text().replace("table Plan {", "table Plan { first: int;")
        self.assertFalse(self.conforms(self.write("moved.fbs", moved)))

    def test_structs_are_as_released(self):
        """flatc lets one grow, which changes the stride of every vector of them."""

        def structs(schema):
            text = re.sub(r"//.*", "", schema.read_text())
            found = re.findall(r"struct (\w+)\s*{(.*?)}", text, re.DOTALL)
            return {name: re.findall(r":([^;]*);", body) for name, body in found}

        released, now = structs(RELEASED / "plan.fbs"), structs(SCHEMA)
        self.assertIn("Step", released)
        self.assertEqual({name: now.get(name) for name in released}, released)
