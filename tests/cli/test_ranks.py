"""`run` and `profile` on several ranks."""

import json
import math

import llama_reference
from decoder_harness import DecoderTest, token_rows
from harness import FIXTURES, CommandTest, numbered, read_npy, write_npy

COMBINED = "--tp 2 --sequence-parallel --cp 2 --pp 2"


class ForwardTest(DecoderTest):
    def setUp(self):
        super().setUp()
        self.make_model()
        # No layout here divides 7 tokens.
        self.rows = token_rows([7, 7])
        self.save_ids(self.rows)

    def save_ids(self, rows, name="ids.npy"):
        ids = [token for row in rows for token in row]
        write_npy(self.tmp / name, "<i8", (len(rows), len(rows[0])), ids)

    def command(self, layout, name="run", batch=2):
        files = self.plan_model(f"--batch {batch} --seq 7 {layout}")
        return [name, *files, "--output-dir", self.out, "--input", "ids.npy"]

    def assert_logits(self, rows, kept=slice(None)):
        wanted = [
            llama_reference.logits(self.config, self.tensors, row)[kept] for row in rows
        ]
        _, shape, got = read_npy(self.out / "output_0.npy")
        self.assertEqual(shape, (len(rows), len(wanted[0]), 37))
        flat = [value for row in wanted for token in row for value in token]
        self.assertLess(math.dist(got, flat), 1e-5 * math.hypot(*flat))
        (self.out / "output_0.npy").unlink()


class RunTest(ForwardTest):
    def test_every_layout_gives_the_reference_s_logits(self):
        for layout in (
            "",
            "--tp 2",
            "--tp 4 --sequence-parallel",
            "--cp 2",
            "--cp 3",
            "--cp 5",
            "--pp 2",
            COMBINED,
        ):
            with self.subTest(layout):
                self.call(*self.command(layout))
                self.assert_logits(self.rows)

    def test_data_parallel_ranks_split_the_rows(self):
        for layout in ("--dp 2", f"--dp 2 {COMBINED}"):
            with self.subTest(layout):
                self.call(*self.command(layout, batch=1))
                self.assert_logits(self.rows)

    def test_only_the_last_logits(self):
        for layout in ("--cp 3", COMBINED):
            with self.subTest(layout):
                self.call(*self.command(f"{layout} --logits last"))
                self.assert_logits(self.rows, slice(-1, None))

    def test_a_sliding_window_crosses_ranks(self):
        self.make_model("mistral", sliding_window=3, tie_word_embeddings=True)
        for layout in ("--cp 3", COMBINED):
            with self.subTest(layout):
                self.call(*self.command(layout))
                self.assert_logits(self.rows)

    def test_a_lone_row_of_int32(self):
        write_npy(self.tmp / "ids.npy", "<i4", (7,), self.rows[0])
        self.call(*self.command("--cp 2", batch=1))
        self.assert_logits(self.rows[:1])

    def test_inputs_are_checked_whole(self):
        self.save_ids([row[:4] for row in self.rows])
        says = ["ids.npy", "[2, 7]", "[2, 4]"]
        self.call(*self.command("--cp 2"), status=2, says=says)

    def test_an_id_outside_the_vocabulary_is_refused(self):
        # The second of two ranks has a row of padding for 37.
        for layout, token in (("", 37), ("--tp 2", 37), ("--cp 2", -1)):
            with self.subTest(layout):
                self.rows[1][5] = token
                self.save_ids(self.rows)
                says = [f"[1, 5]: token id {token}", "0 to 36"]
                self.call(*self.command(layout), status=2, says=says)
        self.assertFalse(self.out.exists())

    def test_mistaken_flags(self):
        command = self.command("--tp 2")
        for flag, value, says in (
            ("--entry", "decode", "only: forward"),
            ("--lane", "1", "only lane 0"),
            ("--timeout", "0", "seconds above 0"),
            ("--timeout", "nan", "seconds above 0"),
        ):
            self.call(*command, flag, value, status=2, says=[says])

    def test_quantised_plans_are_refused_before_weights_are_asked_for(self):
        flags = ["--mode", "decode", "--seq", 8, "--kv-dtype", "int8", "--pp", 2]
        self.call("plan", "model", "-o", self.plan, *flags)
        error = self.report("run", self.plan, "--output-dir", "o", status=2)["error"]
        self.assertRegex(error, r"memplan\.\w+.*quantised")


class EntryPointTest(ForwardTest):
    def setUp(self):
        super().setUp()
        layout = "--mode decode --batch 2 --seq 9 --prefill-chunk 7 --lanes 2"
        self.files = self.plan_model(f"{layout} --tp 2 --pp 2")

    def call_with(self, positions, lengths, *flags, **expected):
        inputs = ["--input", "input_ids=ids.npy"]
        for name, values in (("positions", positions), ("lengths", lengths)):
            write_npy(self.tmp / f"{name}.npy", "<i4", (2,), values)
            inputs += ["--input", f"{name}={name}.npy"]
        flags = (*inputs, *flags, "--output-dir", self.out)
        self.call("run", *self.files, *flags, **expected)

    def test_prefill_ignores_what_follows_a_row_s_tokens(self):
        self.save_ids([self.rows[0], self.rows[1][:3] + [-100] * 4])
        self.call_with([0, 0], [7, 3], "--lane", 1)
        self.assert_logits([self.rows[0], self.rows[1][:3]], slice(-1, None))

    def test_decode_is_chosen_by_name(self):
        rows = [row[:1] for row in self.rows]
        self.save_ids(rows)
        self.call_with([0, 0], [1, 1], status=2, says=["--entry", "decode"])
        self.call_with([0, 0], [1, 1], "--entry", "decode")
        self.assert_logits(rows)

    def test_rows_must_lie_within_the_cache(self):
        self.call_with([0, 3], [7, 7], status=2, says=["row 1", "holds 9"])
        self.call_with([0, 0], [8, 7], status=2, says=["'lengths': row 0"])

    def test_profile_measures_each_or_the_one_named(self):
        for flags, names in (
            ([], ["prefill", "decode", "prefill_7", "clear"]),
            (["--entry", "decode", "--lane", 1], ["decode"]),
        ):
            for rank in self.report("profile", *self.files, *flags)["ranks"]:
                entries = rank["measured_entry_points"]
                self.assertEqual([entry["name"] for entry in entries], names)
                self.assertEqual(rank["fullest_entry_point"], names[0])
                self.assertTrue(rank["outputs_match"])
                live = rank["measured_live_bytes"]
                self.assertEqual(live == rank["lower_bound_bytes"], not flags)


class ProfileTest(ForwardTest):
    def assert_confirms(self, report, ranks):
        self.assertEqual(len(report["ranks"]), ranks)
        for rank in report["ranks"]:
            self.assertEqual(rank["measured_live_bytes"], rank["lower_bound_bytes"])
            self.assertEqual(rank["measured_bytes"], rank["arena_bytes"])
            self.assertTrue(rank["outputs_match"])
            self.assertFalse(rank["heap_allocations"])
        peak = report["ranks"][report["peak_rank"]]
        for key in ("measured_bytes", "measured_live_bytes", "run_seconds"):
            self.assertEqual(report[key], peak[key])
        self.assertEqual(len(report["step_times"]), peak["steps_run"])
        self.assert_logits(self.rows)

    def test_it_confirms_each_rank(self):
        for layout, ranks in (("--cp 3", 3), (COMBINED, 8)):
            with self.subTest(layout):
                report = self.report(*self.command(layout, "profile"))
                self.assert_confirms(report, ranks)

    def test_the_table_and_the_trace_of_a_chosen_rank(self):
        command = self.command("--pp 2", "profile")
        for rank in (0, 1):
            flags = ["--rank", rank, "--trace", "t.json", "--html", "p.html"]
            text = self.call(*command, *flags, says=[f"Rank {rank}"])
            self.assertRegex(text, r"\n +0 +forward .*\n +1 +forward ")
            events = json.loads((self.tmp / "t.json").read_text())["traceEvents"]
            self.assertEqual(events[0]["args"]["name"], f"rank {rank}")
            modules = " ".join(event["args"].get("module", "") for event in events)
            self.assertIn(f"layers.{rank}", modules)
            self.assertNotIn(f"layers.{1 - rank}", modules)
        self.call(*command, "--rank", 2, status=2, says=["ranks 0 to 1"])

    def test_processes_of_mpirun_give_one_report(self):
        command = [*self.command("--cp 2 --pp 2", "profile"), "--json"]
        done, statuses = self.launch(*[command] * 4)
        self.assertEqual(statuses, [0] * 4, done.stderr)
        report = json.loads(done.stdout)
        self.assertEqual(report["transport"], "mpi")
        self.assert_confirms(report, 4)

    def test_a_file_that_one_process_lacks_ends_all(self):
        command = [*self.command("--tp 2"), "--json"]
        done, statuses = self.launch(command, [*command[:-2], "lost.npy", "--json"])
        self.assertEqual(statuses, [2, 2], done.stderr)
        self.assertRegex(json.loads(done.stdout)["error"], "rank 1: .*lost.npy")
        self.assertFalse(self.out.exists())


class SeparateRanksTest(CommandTest):
    """Of a model that takes values, and indices into them."""

    def setUp(self):
        super().setUp()
        model = FIXTURES / "gathers" / "model.pt2"
        self.values, self.indices = numbered(model.parent, "input")
        self.alone = ["run", "one.mplan", "--weights", "one.safetensors"]
        self.call("plan", model, "-o", "one.mplan", "--weights-out", self.alone[-1])
        self.call("plan", model, model, "-o", self.plan, "--weights-out", self.weights)
        self.files = [self.plan, "--weights", self.weights, "--output-dir", self.out]

    def first_output(self, indices):
        self.call(*self.alone, "--input", self.values, indices, "--output-dir", "one")
        return (self.tmp / "one" / "output_0.npy").read_bytes()

    def test_a_file_is_for_all_ranks_or_for_one(self):
        write_npy(self.tmp / "other.npy", "<i8", (2, 2), [0] * 4)
        wanted = [self.first_output(self.indices), self.first_output("other.npy")]
        self.assertNotEqual(*wanted)
        stale = self.out / "rank_2" / "output_0.npy"
        stale.parent.mkdir(parents=True)
        stale.touch()
        inputs = ["--input", self.values, self.indices, "1:inputs_1=other.npy"]
        self.call("run", *self.files, *inputs)
        paths = [self.out / f"rank_{rank}" / "output_0.npy" for rank in (0, 1)]
        self.assertEqual([path.read_bytes() for path in paths], wanted)
        self.assertTrue(stale.exists())

    def test_a_rank_without_an_input_is_named(self):
        inputs = ["--input", self.values, f"0:inputs_1={self.indices}"]
        self.call("run", *self.files, *inputs, status=2, says=["1:inputs_1=FILE"])

    def test_the_rank_that_fails_is_the_one_reported(self):
        write_npy(self.tmp / "bad.npy", "<i8", (2, 2), [99] * 4)
        inputs = ["--input", self.values, self.indices, "1:inputs_1=bad.npy"]
        for command in ("run", "profile"):
            error = self.report(command, *self.files, *inputs, status=2)["error"]
            self.assertRegex(error, r"mplan: rank 1: step \d+ .*out of range")
