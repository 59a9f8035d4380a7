"""Files that a released memplan wrote, in format 1. Never write them again."""

from harness import FIXTURES, CommandTest, numbered, read_npy

RELEASED = FIXTURES.parent / "released"
KV_CACHE = FIXTURES / "kv_cache"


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
