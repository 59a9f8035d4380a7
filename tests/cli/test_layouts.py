"""Reports, `check` and `fit` for the ranks of a configuration."""

import json
import re
import struct

import llama_files
from harness import CommandTest, field, follow

DECODE = ("--mode", "decode", "--seq", 32)
# One request's keys and values: layers, heads, tokens, head size and f32.
REQUEST = 2 * 2 * 2 * 32 * 4 * 4
# The numbers of Program.roles and Plan.programs, and of two roles, in plan.fbs.
ROLES_FIELD, PROGRAMS_FIELD, OPTIMIZER, CACHE = 32, 4, 4, 6


class LayoutTest(CommandTest):
    def config(self, **changes):
        return self.write("config.json", json.dumps(llama_files.config(**changes)))


class ReportTest(LayoutTest):
    def test_ranks_have_coordinates_and_share_their_stages_program(self):
        report = self.report("plan", self.config(), "--pp", 2, "--dp", 3, "--tp", 2)
        ranks = report["ranks"]
        self.assertEqual([rank["program"] for rank in ranks], [0] * 6 + [1] * 6)
        self.assertEqual(
            ranks[11]["coordinates"], {"pp": 1, "dp": 2, "fsdp": 0, "cp": 0, "tp": 1}
        )
        self.assertIsNone(report["peak_split"])
        self.assertIn("NCCL's and MPI's buffers", report["not_counted"])

    def test_options_are_typed(self):
        flags = ("--tp", 2, "--sequence-parallel", "--prefill-chunk", 8)
        options = self.report("plan", self.config(), *DECODE, *flags)["options"]
        self.assertIs(options["sequence_parallel"], True)
        self.assertEqual(
            [options[key] for key in ("prefill_chunk", "mode", "cp", "stage_layers")],
            [8, "decode", 1, "2"],
        )
        self.assertEqual(
            options["given"],
            ["mode", "prefill_chunk", "seq", "sequence_parallel", "tp"],
        )

    def test_sent_bytes_follow_the_formulas(self):
        def sent(*flags):
            report = self.report("plan", self.config(), "--seq", 32, *flags)
            return [rank["sent_bytes"] for rank in report["ranks"]]

        hidden = 32 * 16 * 4
        self.assertEqual(sent(), [0])
        self.assertEqual(sent("--dp", 2, "--weight-dtype", "int8"), [0, 0])
        self.assertEqual(sent("--pp", 2), [hidden, 0])
        # An all-reduce for the embedding, and two for each layer.
        self.assertEqual(sent("--tp", 4), [5 * 2 * hidden * 3 // 4] * 4)
        # In each layer, three blocks of a quarter of the keys and values.
        self.assertEqual(sent("--cp", 4), [2 * 3 * (2 * 8 * 2 * 4 * 4)] * 4)

    def test_a_rank_gives_the_entry_point_that_sends_most(self):
        flags = ("--pp", 2, "--prefill-chunk", 8)
        first = self.report("plan", self.config(), *DECODE, *flags)["ranks"][0]
        each = first["sent_bytes_by_entry_point"]
        self.assertEqual(each["prefill"] - each["decode"], 7 * 16 * 4)
        self.assertEqual(first["sent_bytes"], each["prefill"])

    def test_a_thousand_ranks_read_like_their_two_stages(self):
        flags = (self.config(), "--pp", 2, "--dp", 256, "--tp", 2)
        for command in ("plan", "inspect"):
            text = self.call(command, *flags, says=["pp 2 x dp 256 x tp 2 = 1,024"])
            rows = re.findall(r"^ *(\d+-\d+) ", text, re.MULTILINE)
            self.assertEqual(rows, ["0-511", "512-1023"])
        self.assertLessEqual(max(map(len, text.splitlines())), 80)

    def test_inspect_explains_the_caches(self):
        flags = (self.config(), *DECODE, "--batch", 8, "--lanes", 8, "--logits", "last")
        flags += ("--prefill-chunk", 1)
        report = self.report("inspect", *flags)
        kinds = report["peak"]["by_kind"]
        self.assertEqual((kinds["cache"], report["cache_bytes"]), (64 * REQUEST,) * 2)
        ports = kinds["inputs"] + kinds["outputs"]
        self.assertEqual(sum(kinds.values()) - ports, report["total_bytes"])
        caches = [row for row in report["peak"]["state"] if row["kind"] == "cache"]
        self.assertEqual(sum(row["bytes"] for row in caches), 64 * REQUEST)
        self.assertEqual({row["buffers"] for row in caches}, {2})
        self.call("inspect", *flags, says=["--kv-dtype", "64 requests of 4.00 KiB"])

    def test_an_optimizer_in_the_state_splits_the_peak(self):
        self.call("plan", self.config(), *DECODE, "--tp", 2, "-o", self.plan)
        data = bytearray(self.plan.read_bytes())
        programs = follow(data, field(data, follow(data, 0), PROGRAMS_FIELD))
        roles = follow(data, field(data, follow(data, programs + 4), ROLES_FIELD))
        for at in range(
            roles + 4, roles + 4 + struct.unpack_from("<I", data, roles)[0]
        ):
            if data[at] == CACHE:
                data[at] = OPTIMIZER
        self.plan.write_bytes(data)
        for rank in self.report("inspect", self.plan)["ranks"]:
            split = rank["peak_split"]
            self.assertEqual(split["optimizer"], REQUEST // 2)
            self.assertEqual(split["parameters"], rank["weight_bytes"])
            self.assertEqual(sum(split.values()), rank["total_bytes"])
        self.call("inspect", self.plan, says=["gradients  optimizer"])


class CheckTest(LayoutTest):
    def check(self, *flags, baseline="memory.json", **expected):
        return self.report(
            "check", "config.json", "--baseline", baseline, *flags, **expected
        )

    def test_a_baseline_keeps_the_given_settings(self):
        self.config()
        for baseline in ("memory.json", "memory.mplan"):
            flags = (*DECODE, "--tp", 2, "--sequence-parallel", "--update")
            self.check(*flags, baseline=baseline)
            report = self.check("--tp", 2, "--batch", 1, baseline=baseline)
            self.assertEqual((len(report["comparisons"]), report["notes"]), (8, []))
            self.assertIs(report["options"]["sequence_parallel"], True)
            for flag in ("--tp", "--batch"):
                self.check(flag, 4, baseline=baseline, status=2, says=["--update"])
            self.check("--batch", 4, "--update", baseline=baseline)
            options = self.check(baseline=baseline)["options"]
            self.assertEqual((options["batch"], options["tp"]), (4, 2))

    def test_defaults_follow_the_configuration(self):
        self.config()
        self.check("--mode", "decode", "--update")
        self.config(max_position_embeddings=128)
        report = self.check(status=1, says=["'seq' is 64 in the baseline and 128"])
        self.assertIn(
            ("state", "cache"), [(c["kind"], c["role"]) for c in report["causes"]]
        )

    def test_equal_ranks_are_stored_once(self):
        self.config()
        self.check("--pp", 2, "--dp", 256, "--tp", 2, "--update")
        stored = json.loads((self.tmp / "memory.json").read_text())
        self.assertEqual([run["rank_count"] for run in stored["ranks"]], [512, 512])
        self.config(num_hidden_layers=3)
        report = self.check(status=1, says=["ranks 0-511 weights grew"])
        outcomes = [
            row["outcome"] for row in report["comparisons"] if row["kind"] == "weights"
        ]
        self.assertEqual(outcomes, ["regressed"] * 512 + ["same"] * 512)

    def test_damaged_settings_are_named(self):
        self.config()
        self.check("--tp", 2, "--update")
        text = (self.tmp / "memory.json").read_text()
        for old, new, words in (
            ('["tp"]', "[2]", "options.given must be"),
            ('"rank_count": 2', '"rank_count": 0', "rank_count must be"),
            ('"tp": 2', '"tp": [2]', "--tp '[2]'"),
        ):
            self.write("memory.json", text.replace(old, new))
            self.check(status=2, says=[words])


class FitTest(LayoutTest):
    def fit(self, vary, capacity, *flags, **expected):
        asked = ("--vary", vary, "--capacity", capacity)
        return self.report("fit", self.config(), *asked, *flags, **expected)

    def test_it_finds_the_value_whose_plan_just_fits(self):
        layout = ("--mode", "decode", "--prefill-chunk", 1, "--tp", 2, "--dp", 3)
        values = {"batch": 5, "lanes": 7, "seq": 40}
        words = [word for key in values for word in (f"--{key}", values[key])]
        needed = self.report("plan", self.config(), *layout, *words)["required_bytes"]
        for i, (vary, value) in enumerate(values.items()):
            others = words[: 2 * i] + words[2 * i + 2 :]
            report = self.fit(vary, needed, *layout, *others)
            self.assertEqual(
                (report["value"], report["limited_by"], report["requests"]),
                (value, "state", 5 * 7 * 3),
            )

    def test_seq_ends_with_the_models_positions(self):
        report = self.fit("seq", "1GiB")
        self.assertEqual(
            (report["value"], report["limited_by"], report["requests"]),
            (64, "range", None),
        )
        flags = ("--vary", "context", "--capacity", "1GiB")
        self.call("fit", "config.json", *flags, says=["max_position_embeddings"])

    def test_scaled_rope_has_more_positions(self):
        original = {"original_max_position_embeddings": 32}
        llama3 = {"low_freq_factor": 1, "high_freq_factor": 4}
        for scaling, longest in (
            ({"rope_type": "linear"}, 256),
            ({"rope_type": "dynamic"}, 256),
            ({"rope_type": "yarn"} | original, 128),
            ({"rope_type": "llama3"} | original | llama3, 64),
        ):
            config = self.config(rope_scaling=scaling | {"factor": 4})
            report = self.report("fit", config, "--vary", "seq", "--capacity", "1GiB")
            self.assertEqual(
                (report["value"], report["limited_by"]), (longest, "range")
            )

    def test_no_request_may_fit(self):
        report = self.fit("batch", 1, *DECODE, "--prefill-chunk", 1, status=1)
        self.assertEqual((report["limited_by"], report["requests"]), ("weights", 0))

    def test_what_cannot_vary_is_refused(self):
        self.fit("tp", "1GiB", status=2, says=["batch, seq, lanes or"])
        self.fit("batch", "1GiB", "--batch", 2, status=2, says=["leave that flag out"])
        self.fit("lanes", "1GiB", status=2, says=["--mode decode"])
