"""`generate`, against a decoder in plain Python."""

import json

import llama_files
import llama_reference
from decoder_harness import DecoderTest, token_rows

CACHE = 13


class GenerateTest(DecoderTest):
    def setUp(self):
        super().setUp()
        self.make_model()

    def plan_decode(self, layout="", cache=CACHE, chunk=3):
        self.cache = cache
        flags = f"--mode decode --seq {cache} --prefill-chunk {chunk} {layout}"
        self.command = ["generate", *self.plan_model(flags)]

    def arguments(self, prompts, count):
        self.write("prompts.json", json.dumps(prompts))
        return [*self.command, "--prompts", "prompts.json", "--max-new-tokens", count]

    def generate(self, prompts, count, *flags):
        return self.report(*self.arguments(prompts, count), *flags)

    def reference(self, prompt, count):
        count = min(count, self.cache + 1 - len(prompt))
        return llama_reference.generate(self.config, self.tensors, prompt, count)

    def assert_as_alone(self, report, prompts, count):
        self.assertEqual(
            [output["tokens"] for output in report["outputs"]],
            [self.reference(prompt, count) for prompt in prompts],
        )

    def check_layouts(self, *layouts):
        # Short prompts follow long ones, in caches that those have filled.
        prompts = token_rows([11, 7, 3, 8, 1, 2])
        for layout in layouts:
            with self.subTest(layout):
                self.plan_decode(layout)
                self.assert_as_alone(self.generate(prompts, 4), prompts, 4)

    def test_every_layout_gives_what_each_prompt_gives_alone(self):
        self.check_layouts(
            "",
            "--batch 2 --tp 4",
            "--batch 2 --tp 2 --sequence-parallel --logits all",
            "--batch 2 --cp 3",
            "--batch 2 --pp 2 --lanes 2",
            "--dp 2 --lanes 2 --tp 2 --sequence-parallel --cp 2 --pp 2",
        )

    def test_calls_are_counted_and_timed(self):
        self.plan_decode()
        report = self.generate(token_rows([4]), 1)
        self.assertEqual((report["prefill_calls"], report["decode_calls"]), (2, 0))
        self.assertGreater(report["prefill_seconds"], 0)
        self.assertEqual(report["decode_seconds"], 0)

    def test_prompts_go_in_pieces_under_every_layout(self):
        prompts = token_rows([37, 3, 16, 9, 21])
        for family, window, layout in (
            ("llama", None, ""),
            ("llama", None, "--batch 3 --tp 2 --sequence-parallel --logits all"),
            ("llama", None, "--batch 2 --dp 2 --pp 2 --lanes 2"),
            ("mistral", 5, "--batch 2 --cp 3"),
        ):
            with self.subTest(layout):
                self.make_model(family, sliding_window=window)
                self.plan_decode(layout, cache=40, chunk=16)
                self.assert_as_alone(self.generate(prompts, 2), prompts, 2)

    def test_a_prompt_takes_the_pieces_that_cost_least(self):
        self.plan_decode("--batch 8", cache=300, chunk=256)
        entries = self.report("inspect", self.plan)["entry_points"]
        self.assertEqual(
            [entry["name"] for entry in entries],
            ["prefill", "decode", "prefill_8", "prefill_64", "prefill_256", "clear"],
        )
        for length, calls in ((8, 1), (9, 2), (60, 1), (72, 2), (250, 1), (257, 2)):
            report = self.generate(token_rows([length]), 1)
            self.assertEqual(report["prefill_calls"], calls, length)

    def test_stacked_weights_count_in_the_module_that_holds_their_layers(self):
        self.plan_decode()
        modules = self.report("inspect", self.plan)["peak"]["by_module"]
        weights = {
            str(row["module"]).split(".")[-1]: row["weight_bytes"] for row in modules
        }
        self.assertEqual(weights.get("q_proj", 0) + weights.get("k_proj", 0), 0)
        self.assertGreater(weights["self_attn"], 2 * weights["o_proj"])

    def test_a_sliding_window(self):
        self.make_model("mistral", sliding_window=4)
        self.check_layouts("--batch 2", "--batch 2 --cp 2 --pp 2 --lanes 2")

    def test_a_llamas_window_binds_only_decoded_tokens(self):
        self.make_model(sliding_window=2)
        self.check_layouts("--batch 2", "--cp 2")

    def test_rope_follows_the_length_of_each_row(self):
        longrope = {
            "rope_type": "longrope",
            "original_max_position_embeddings": 7,
            "short_factor": [1, 1.5],
            "long_factor": [5, 9],
            "attention_factor": 1,
        }
        for scaling in longrope, {"rope_type": "dynamic", "factor": 16}:
            self.make_model(max_position_embeddings=4, rope_scaling=scaling)
            self.check_layouts("--batch 2", "--batch 2 --cp 2 --pp 2")

    def test_lanes_are_interleaved_and_reused(self):
        self.plan_decode("--pp 2 --lanes 3")
        prompts = token_rows([9, 5, 8, 2, 1, 3], seed=1)
        report = self.generate(prompts, 5)
        self.assert_as_alone(report, prompts, 5)
        lanes = [output["lane"] for output in report["outputs"]]
        self.assertEqual(lanes, [0, 1, 2, 1, 0, 2])

    def test_a_row_is_replaced_while_the_other_goes_on(self):
        self.plan_decode("--batch 2")
        prompts = token_rows([2, CACHE, 1])
        report = self.generate(prompts, 9)
        self.assert_as_alone(report, prompts, 9)
        self.assertEqual([output["row"] for output in report["outputs"]], [0, 1, 1])
        # The first and the last need 8 each, and share three.
        self.assertEqual(report["decode_calls"], 13)

    def test_why_a_request_stops(self):
        self.plan_decode("--batch 2")
        prompts = token_rows([2, 3, CACHE - 1])
        first, second, third = (self.reference(prompt, 5) for prompt in prompts)
        stop = next(token for token in first[1:] if token not in second + third)
        report = self.generate(prompts, 5, "--stop", stop)
        self.assertEqual(
            [(output["tokens"], output["stopped_by"]) for output in report["outputs"]],
            [
                (first[: first.index(stop) + 1], "stop_token"),
                (second, "max_new_tokens"),
                (third[:2], "cache_full"),
            ],
        )
        self.call(*self.arguments(prompts, 5), says=["prompt 2 stopped", "--seq"])

    def test_ids_as_they_are_typed_and_saved(self):
        self.plan_decode("--batch 2")
        wanted = "".join(
            ",".join(map(str, self.reference(prompt, 3))) + "\n"
            for prompt in ([1, 2, 3], [4])
        )
        command = [*self.command, "--max-new-tokens", 3]
        for first in ("1,2,3", " 1 2\n3", "[1, 2, 3]", "[[1, 2, 3]]", "(1, 2, 3,)"):
            text = self.call(*command, "--prompt", first, "--prompt", "4")
            self.assertEqual(text, wanted)
        for saved in (
            "\ufeff1, 2, 3\r\n\r\n4\r\n",
            "[1, 2, 3]\n[4]",
            "[[1 2\n  3]\n [4]]",
            json.dumps([[1, 2, 3], [4]], indent=2),
        ):
            (self.tmp / "p.txt").write_bytes(saved.encode())
            self.assertEqual(self.call(*command, "--prompts", "p.txt"), wanted)

    def test_mistakes_are_refused_before_weights_are_asked_for(self):
        self.plan_decode("--tp 2")
        self.write("p.txt", "1 2\n\n3 4.5\n")
        self.write("long.txt", "1\n" + "1 " * (CACHE + 1))
        command = ["generate", self.plan, "--max-new-tokens"]
        for flags, says in (
            ([1], "there is no prompt"),
            ([0, "--prompt", "1"], "from 1 up"),
            ([1, "--prompt", "Hello there"], "'Hello' is not a token id"),
            ([1, "--prompt", "[]"], "at least one token"),
            ([1, "--prompt", " "], "no token ids"),
            ([1, "--prompt", "[1, 2"], "']' is missing"),
            ([1, "--prompt", "1,37"], "token id 37 is outside"),
            ([1, "--prompt", "1", "--stop", "2,37"], "--stop: token id 37"),
            ([1, "--prompts", "p.txt"], "p.txt: line 3: '4.5'"),
            ([1, "--prompts", "long.txt"], "line 2): its 14 tokens do not fit"),
            ([1, "--prompt", "1"], "--weights"),
        ):
            with self.subTest(says):
                self.call(*command, *flags, status=2, says=[says])
        self.plan_model("--seq 4")
        self.call(*command, 1, "--prompt", "1", status=2, says=["--mode decode"])

    def test_a_request_that_overflows_leaves_nothing_in_its_row(self):
        for token, row in enumerate(self.tensors["model.embed_tokens.weight"]):
            row[0] = 1.5 if token == 7 else 0
        self.tensors["model.layers.0.self_attn.v_proj.weight"][0][0] = 60000
        stored = llama_files.safetensors(self.tensors)
        (self.tmp / "model" / "model.safetensors").write_bytes(stored)
        self.plan_decode("--kv-dtype f16 --cp 2")
        spoilt, healthy = self.generate([[3] * 9 + [7], [1, 2]], 3)["outputs"]
        self.assertEqual(spoilt["tokens"], [0, 0, 0])
        self.assertEqual(healthy["tokens"], self.reference([1, 2], 3))

    def test_processes_of_mpirun(self):
        self.plan_decode("--pp 2 --lanes 2")
        prompts = token_rows([7, 2, 4])
        command = [*self.arguments(prompts, 4), "--json"]
        done, statuses = self.launch(command, command)
        self.assertEqual(statuses, [0, 0], done.stderr)
        self.assert_as_alone(json.loads(done.stdout), prompts, 4)
        done, statuses = self.launch(command, [*command, "--stop", "1"])
        self.assertEqual(statuses, [2, 2], done.stderr)
        self.assertIn("rank 1: its prompts", json.loads(done.stdout)["error"])
