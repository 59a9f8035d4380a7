"""Every family against transformers' recorded results."""

import gzip
import json
from pathlib import Path

import seeded_checkpoints
from decoder_harness import DecoderTest
from harness import read_npy, write_npy

FIXTURE = Path(__file__).parent.parent / "fixtures" / "families.json.gz"
CASES = json.loads(gzip.decompress(FIXTURE.read_bytes()))


class FamilyTest(DecoderTest):
    def check_logits(self, case, layout):
        rows = 2 if "--dp" in layout else 1
        seq = len(case["ids"])
        files = self.plan_model(f"--seq {seq} --logits last {layout}")
        write_npy(self.tmp / "ids.npy", "<i8", [rows, seq], case["ids"] * rows)
        self.call("run", *files, "--input", "ids.npy", "--output-dir", ".")
        logits = read_npy(self.tmp / "output_0.npy")[-1]
        pairs = zip(logits, case["last_logits"] * rows, strict=True)
        self.assertLess(max(abs(ours - theirs) for ours, theirs in pairs), 5e-4)

    def check_tokens(self, case, layout):
        files = self.plan_model(f"--mode decode --seq 23 --prefill-chunk 4 {layout}")
        asked = [f"--prompt={case['prompt']}", "--max-new-tokens", len(case["tokens"])]
        (output,) = self.report("generate", *files, *asked)["outputs"]
        self.assertEqual(output["tokens"], case["tokens"])

    def config_of(self, name, **changes):
        return self.write("sized.json", json.dumps(CASES[name]["config"] | changes))

    def test_scaling_of_the_full_layers_alone_does_not_lengthen_the_context(self):
        stretched = {"full_attention": {"rope_type": "linear", "factor": 8}}
        config = self.config_of(
            "gemma3_text",
            num_hidden_layers=2,
            layer_types=["sliding_attention", "full_attention"],
            rope_parameters=stretched,
            rope_scaling=None,
        )
        found = self.report("fit", config, "--vary", "seq", "--capacity", "1GiB")
        self.assertEqual(found["value"], 64)
        self.call("plan", config, "--seq", 65, says=["more than the 64 tokens"])

    def test_advice_for_a_latent_cache_and_for_prefill(self):
        flags = [self.config_of("deepseek_v3"), "--mode", "decode", "--seq", 65536]
        report = self.report("inspect", *flags, "--prefill-chunk", 64)
        advice = {item["kind"]: item["text"] for item in report["advice"]}
        self.assertIn("--dp, --pp or --cp", advice["cache"])
        self.assertIn("--prefill-chunk", advice["prefill_chunk"])

    def test_logits_and_tokens(self):
        for turn, (name, case) in enumerate(CASES.items()):
            model = self.tmp / "model"
            seeded_checkpoints.write(model, case["config"], case["shapes"])
            # The families take the layouts in turn.
            layouts = ["", *case["layouts"]]
            for i, check in enumerate([self.check_logits, self.check_tokens]):
                layout = layouts[(turn + 2 * i) % len(layouts)]
                with self.subTest(name, check=check.__name__, layout=layout):
                    check(case, layout)
