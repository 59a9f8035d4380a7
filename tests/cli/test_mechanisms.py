"""What each kind of parallelism holds and sends, against worked figures."""

import csv
import json
import re

import llama_files
from harness import CommandTest

HIDDEN, HEADS, KV_HEADS, HEAD, BYTES = 256, 8, 4, 32, 2


class MechanismTest(CommandTest):
    def config(self, family="llama", **changes):
        sizes = {
            "hidden_size": HIDDEN,
            "intermediate_size": 512,
            "num_attention_heads": HEADS,
            "num_key_value_heads": KV_HEADS,
            "head_dim": HEAD,
            "dtype": "bfloat16",
            "max_position_embeddings": 1 << 16,
        }
        config = llama_files.config(family, **(sizes | changes))
        return self.write("config.json", json.dumps(config))

    def placed(self, config, *flags):
        """The report, and the peak rank's buffers."""
        path = self.tmp / "buffers.csv"
        report = self.report("plan", config, "--buffers", path, *flags)
        with path.open() as file:
            return report, list(csv.DictReader(file))

    def most_live(self, buffers, pattern):
        chosen = [row for row in buffers if re.search(pattern, row["id"])]
        return max(
            sum(
                int(row["size"])
                for row in chosen
                if int(row["lower"]) <= int(born["lower"]) < int(row["upper"])
            )
            for born in chosen
        )

    def test_a_ring_of_any_size_holds_two_blocks(self):
        tokens, layers = 64, 2
        block = 2 * tokens * KV_HEADS * HEAD * BYTES
        for ring in range(2, 9):
            with self.subTest(ring=ring):
                flags = ["--seq", tokens * ring, "--cp", ring]
                report, buffers = self.placed(self.config(), *flags)
                held = self.most_live(buffers, r"k_proj|v_proj|ring_keys|ring_values")
                self.assertEqual(held, 2 * block)
                self.assertEqual(report["arena_bytes"], report["lower_bound_bytes"])
                for rank in report["ranks"]:
                    self.assertEqual(rank["sent_bytes"], layers * (ring - 1) * block)
                    self.assertEqual(rank["program"], 0)

    def test_a_block_that_is_sent_outlives_the_attention_beside_it(self):
        _, buffers = self.placed(self.config(), "--seq", 256, "--cp", 4)
        first, second = (
            row
            for row in buffers
            if "0.self_attn.ring_keys" in row["id"] and "#" in row["id"]
        )
        partials = [
            row
            for row in buffers
            if ".partial" in row["id"]
            and int(second["lower"]) < int(row["lower"]) < int(first["upper"])
        ]
        self.assertTrue(partials)
        self.assertNotEqual(first["offset"], second["offset"])

    def test_the_embedding_sends_half_of_an_all_reduce(self):
        tp, seq = 4, 64
        whole = seq * HIDDEN * BYTES
        one_way = whole * (tp - 1) // tp

        def of_embedding(boundary, *flags):
            layout = ["--seq", seq, "--tp", tp, "--pp", 2, *flags]
            first = self.report("plan", self.config(), *layout)["ranks"][0]
            return first["sent_bytes"] - 4 * one_way - boundary

        self.assertEqual(of_embedding(whole), 2 * one_way)
        self.assertEqual(of_embedding(whole // tp, "--sequence-parallel"), one_way)

    def test_collectives_add_no_full_size_buffer(self):
        tp, seq = 4, 64
        whole = seq * HIDDEN * BYTES
        for flags, most in (
            ([], whole),
            (["--sequence-parallel"], whole + whole // tp),
        ):
            with self.subTest(flags=flags):
                _, buffers = self.placed(
                    self.config(), "--seq", seq, "--tp", tp, *flags
                )
                large = [row for row in buffers if int(row["size"]) >= whole // tp]
                self.assertEqual(self.most_live(large, "embed_tokens"), most)
                names = " ".join(row["id"] for row in large)
                self.assertNotRegex(names, r"proj\.(all_reduce|reduce_scatter)")

    def test_a_header_finds_each_ranks_weights(self):
        llama_files.write(self.tmp / "model", llama_files.config())
        outputs = ["--header", "h.h", "--weights-out", self.weights]
        self.call("plan", "model", "--seq", 8, "--tp", 2, *outputs)
        stored = self.weights.read_bytes()
        table = json.loads(stored[8 : 8 + int.from_bytes(stored[:8], "little")])
        macro = r"H_RANK1_WEIGHT_LM_HEAD_WEIGHT_OFFSET \D*(?:64_C\()?(\d+)"
        offset = re.search(macro, (self.tmp / "h.h").read_text())[1]
        self.assertEqual(int(offset), table["rank1.lm_head.weight"]["data_offsets"][0])

    def test_caches_divide_among_ranks_and_stop_at_a_window(self):
        def state(config, *flags):
            decode = ["--mode", "decode", "--seq", 1024, "--prefill-chunk", 33]
            return self.report("plan", config, *decode, *flags)["state_bytes"]

        position = 2 * 2 * KV_HEADS * HEAD * BYTES
        self.assertEqual(state(self.config(), "--lanes", 3), 3 * 1024 * position)
        self.assertEqual(state(self.config(), "--cp", 4, "--tp", 2), 128 * position)
        # Past the number of key-value heads, ranks hold copies.
        self.assertEqual(state(self.config(), "--tp", 8), 256 * position)
        windowed = self.config("mistral", sliding_window=96)
        # And one aligned count of the positions written.
        self.assertEqual(state(windowed), (96 + 32) * position + 64)
