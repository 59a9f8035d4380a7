"""Hugging Face configs and checkpoints: what is read, sized, refused and computed."""

import json
import math
import struct

import llama_files
import llama_reference
from harness import FIXTURES, CommandTest, read_npy, write_npy

TOKENS = [5, 36, 0, 17, 9, 9, 22, 3, 30]

# Wide enough that every scale shows beside the alignment.
WIDE = llama_files.config(
    vocab_size=4096,
    hidden_size=2048,
    intermediate_size=4096,
    num_attention_heads=16,
    num_key_value_heads=4,
    head_dim=128,
    dtype="bfloat16",
)


def without(config, *keys):
    return {key: value for key, value in config.items() if key not in keys}


class ConfigTest(CommandTest):
    def setUp(self):
        super().setUp()
        self.folder = self.tmp / "model"

    def save(self, config):
        return self.write("config.json", json.dumps(config))

    def sized(self, config, *flags):
        return self.report("plan", self.save(config), "--seq", 8, "--as-given", *flags)

    def refused(self, config, flags, *says):
        self.call("plan", self.save(config), *flags.split(), status=2, says=says)

    def export(self, *flags, **expected):
        files = ["-o", self.plan, "--weights-out", self.weights]
        self.call("plan", self.folder, "--seq", len(TOKENS), *files, *flags, **expected)

    def assert_computes(self, config, weights, *flags, tolerance=1e-4):
        self.export(*flags)
        write_npy(self.tmp / "ids.npy", "<i8", (1, len(TOKENS)), TOKENS)
        files = ["--weights", self.weights, "--output-dir", self.out]
        self.call("run", self.plan, "--input", "ids.npy", *files)
        _, shape, actual = read_npy(self.out / "output_0.npy")
        self.assertEqual(shape, (1, len(TOKENS), config["vocab_size"]))
        expected = llama_reference.logits(config, weights, TOKENS)
        for a, e in zip(actual, (x for row in expected for x in row), strict=True):
            self.assertAlmostEqual(a, e, delta=tolerance)


class ReadingTest(ConfigTest):
    def plan_of(self, text):
        (self.tmp / "config.json").write_bytes(text.encode())
        self.call("plan", "config.json", "--seq", 8, "-o", self.plan)
        return self.plan.read_bytes()

    def test_spellings_of_one_model_give_one_plan(self):
        scaling = {"rope_type": "linear", "factor": 2.0}
        base = llama_files.config(dtype="float16", rope_scaling=scaling)
        text = json.dumps(base)
        expected = self.plan_of(text)
        for config in (
            without(base, "dtype") | {"torch_dtype": "float16"},
            base | {"torch_dtype": "float32"},
            base | {"rope_scaling": {"type": "linear", "factor": 2}},
            without(base, "rope_theta")
            | {"rope_scaling": None, "rope_parameters": scaling | {"rope_theta": 100}},
            without(base, "model_type", "head_dim"),
            without(base, "architectures") | {"head_dim": None, "pad_token_id": None},
            base | {"hidden_act": "swish", "quantization_config": None},
            base | {"limits": [-math.inf, math.nan], "note": 'NaN \\" Infinity ['},
        ):
            with self.subTest(config):
                self.assertEqual(self.plan_of(json.dumps(config)), expected)
        self.assertEqual(self.plan_of("\ufeff" + text + "\r\n"), expected)
        self.assertNotEqual(self.plan_of(text.replace("2.0", "3.0")), expected)

    def test_missing_keys_take_each_familys_defaults(self):
        # Counted by transformers, for one layer.
        for family, parameters in {
            "llama": 464_531_456,
            "mistral": 480_260_096,
            "qwen2": 1_582_325_760,
            "qwen3": 1_582_313_728,
        }.items():
            with self.subTest(family):
                report = self.sized({"model_type": family, "num_hidden_layers": 1})
                # RoPE's frequencies are weights too.
                self.assertEqual(report["weight_bytes"], 4 * parameters + 512)

    def test_what_is_not_built_is_refused_by_name(self):
        for changes, says in (
            ({"model_type": "gemma"}, ["gemma", ".pt2"]),
            ({"model_type": None, "architectures": ["T5Model"]}, ["T5Model", ".pt2"]),
            ({"architectures": ["LlamaModel"]}, ["LlamaModel", "LlamaForCausalLM"]),
            ({"model_type": None, "architectures": []}, ["neither 'model_type'"]),
            ({"num_local_experts": 8}, ["num_local_experts", "experts"]),
            ({"is_causal": False}, ["is_causal"]),
            ({"hidden_act": "mish"}, ["hidden_act", "mish"]),
            ({"partial_rotary_factor": 0.5}, ["partial_rotary_factor", "a config"]),
            ({"rope_scaling": {"type": "mrope"}}, ["rope_scaling.type", "mrope"]),
            ({"rope_scaling": {"type": "linear"}}, ["rope_scaling.factor"]),
            (
                {"rope_scaling": {"type": "longrope", "short_factor": [1]}},
                ["short_factor' has 1 numbers", "2 pairs"],
            ),
            ({"dtype": "int8"}, ["'dtype'", "int8"]),
            ({"hidden_size": "16"}, ["hidden_size", "whole number"]),
            ({"hidden_size": 2**63}, ["hidden_size", "1048576"]),
            ({"num_hidden_layers": 0}, ["num_hidden_layers", "from 1 to 1024"]),
            ({"num_key_value_heads": 3}, ["not a multiple"]),
            ({"head_dim": 5}, ["head_dim", "even"]),
            ({"rope_theta": math.inf}, ["rope_theta", "finite"]),
            ({"rms_norm_eps": math.nan}, ["rms_norm_eps", "NaN"]),
            ({"model_type": "qwen2", "layer_types": []}, ["layer_types' has 0"]),
            (
                {"model_type": "qwen2", "layer_types": ["sliding_attention"] * 2},
                ["use_sliding_window"],
            ),
        ):
            with self.subTest(changes):
                self.refused(llama_files.config() | changes, "", "config.json", *says)

    def test_other_files_and_folders(self):
        for text, says in {
            "": "not valid JSON",
            '{"model_type": "llama",}': "not valid JSON",
            "[1]": "not an object",
            "[" * 100_000: "nests more than",
        }.items():
            self.call("plan", self.write("x.json", text), status=2, says=[says])
        self.call("plan", self.tmp, status=2, says=["has no config.json"])
        path = self.save(llama_files.config())
        self.call("plan", path, path, status=2, says=["planned together"])
        self.call("verify", path, status=2, says=["--model"])

    def test_the_largest_sizes_do_not_overflow(self):
        config = llama_files.config(
            vocab_size=2**24,
            hidden_size=2**20,
            intermediate_size=2**20,
            num_attention_heads=2**13,
            head_dim=128,
            dtype="float64",
        )
        report = self.report("plan", self.save(config), "--seq", 2**16 - 2)
        self.assertGreater(report["weight_bytes"], 2**48)
        self.assertGreater(report["arena_bytes"], 2**42)
        self.refused(config, f"--seq {2**17}", "--seq 131072", "too large")
        decode = ["--mode", "decode", "--seq", 2**29]
        report = self.report("plan", self.save(config), *decode)
        self.assertEqual(report["state_bytes"], 2**42)
        self.refused(config, f"--mode decode --seq {2**30} --lanes 2", "too large")


class FlagsTest(ConfigTest):
    def test_flags_that_cannot_work_are_named(self):
        for flags, says in {
            "--mode serve": "--mode 'serve' is not forward or decode or train",
            "--batch 0": "--batch '0' is not a whole number",
            "--seq 4k": "--seq '4k' is not a whole number",
            "--dtype int8": "--weight-dtype",
            "--weight-dtype int3": "int8, int4, fp8",
            "--lanes 2": "--lanes is for --mode decode",
            "--kv-dtype f16": "--kv-dtype is for --mode decode",
            "--prefill-chunk 4": "--prefill-chunk is for --mode decode",
            "--tp 3": "choose from 1, 2, 4",
            "--pp 3": "--pp 3 is more stages than the model's 2 layers",
            "--cp 129": "from 1 to 128",
            "--dp 65536 --tp 2": "131072 ranks",
            "--stage-layers 1,1": "but --pp is 1",
            "--pp 2 --stage-layers 2,1": "adds up to 3",
            "--pp 2 --stage-layers 2,0": "list of numbers from 1",
            "--dim batch=2": "--batch and --seq",
        }.items():
            with self.subTest(flags):
                self.refused(llama_files.config(), flags, says)

    def test_other_inputs_take_no_layout(self):
        model = next(FIXTURES.glob("*/model.pt2"))
        self.call("plan", model, "--tp", 2, status=2, says=["--tp is for a Hugging"])
        self.call("plan", model, "--seq", 2, status=2, says=["--dim"])
        self.sized(llama_files.config(), "-o", self.plan)
        self.call("inspect", self.plan, "--tp", 2, status=2, says=["as it is"])
        self.call("verify", self.plan, "--tp", 2, status=2, says=["add --model"])

    def assert_same_figures(self, config, flags, others):
        first, second = (self.sized(config, *f.split()) for f in (flags, others))
        self.assertEqual(first["ranks"], second["ranks"])

    def test_defaults_and_spellings(self):
        config = llama_files.config(num_hidden_layers=6)
        self.assert_same_figures(config, "--pp 4", "--pp 4 --stage-layers 1,2,2,1")
        self.assert_same_figures(config, "", "--sequence-parallel")
        self.assert_same_figures(
            config,
            "--mode decode --dtype bf16",
            "--mode Decode --dtype torch.BFloat16 --logits LAST --prefill-chunk 8",
        )
        says = ["max_position_embeddings, 64 tokens"]
        self.call("plan", self.save(config), says=says)

    def test_verify_rebuilds_the_plans_layout(self):
        config = llama_files.config()
        self.sized(config, "--tp", 2, "--pp", 2, "-o", self.plan)
        verify = ["verify", self.plan, "--model", self.tmp]
        self.call(*verify, says=["belongs to the model"])
        self.call(*verify, "--seq", 9, status=1, says=["not made from"])
        for changes in ({"rms_norm_eps": 1e-6}, {"num_hidden_layers": 1}):
            self.save(config | changes)
            self.call(*verify, status=1, says=["not made from"])
        self.save(config | {"head_dim": 3})
        self.call(*verify, status=2, says=["head_dim"])


def compressed(weights, **others):
    group = {"targets": ["Linear"], "weights": weights}
    return {
        "quant_method": "compressed-tensors",
        "config_groups": {"group_0": group},
        "ignore": ["lm_head"],
    } | others


class QuantizationTest(ConfigTest):
    def assert_stores(self, method, flags, matrix_bits, kept=("lm_head",)):
        """`matrix_bits` is of a matrix's rows and columns."""
        saved = sum(
            (16 * math.prod(shape) - matrix_bits(*shape)) / 8
            for name, shape in llama_files.shapes(WIDE).items()
            if len(shape) == 2 and not any(k in name for k in ("embed", *kept))
        )
        report = self.sized(WIDE | {"quantization_config": method}, *flags)
        expected = self.sized(WIDE)["weight_bytes"] - saved
        # Each of 15 matrices rounds its scales up to the alignment.
        self.assertAlmostEqual(report["weight_bytes"], expected, delta=15 * 64)

    def test_each_method_is_sized_with_its_scales(self):
        nf4 = {"quant_method": "bitsandbytes", "load_in_4bit": True}
        for method, bits in (
            (
                {"quant_method": "gptq", "bits": 4, "group_size": 32},
                lambda r, c: r * c * (4 + 20 / 32) + 32 * c,
            ),
            (
                {"quant_method": "gptq", "bits": 3, "group_size": -1},
                lambda r, c: r * c * 3 + 19 * r + 32 * c,
            ),
            ({"quant_method": "awq"}, lambda r, c: r * c * (4 + 20 / 128)),
            (nf4, lambda r, c: r * c * 4.5),
            (
                nf4 | {"bnb_4bit_use_double_quant": True},
                lambda r, c: r * c * (4 + 8 / 64 + 32 / 64 / 256),
            ),
            ({"load_in_8bit": True}, lambda r, c: r * c * 8 + 32 * r),
            ({"quant_method": "fbgemm_fp8"}, lambda r, c: r * c * 8 + 32 * r),
            (
                {"quant_method": "fp8", "weight_block_size": [32, 64]},
                lambda r, c: r * c * (8 + 32 / 32 / 64),
            ),
            (
                compressed({"num_bits": 4, "group_size": 64, "symmetric": False}),
                lambda r, c: r * c * (4 + 20 / 64),
            ),
        ):
            with self.subTest(method):
                self.assert_stores(method, [], bits)

    def test_the_flag_sets_the_storage(self):
        for name, bits in {
            "int4": lambda r, c: r * c * (4 + 16 / 128),
            "FP8": lambda r, c: r * c * 8 + 16 * r,
            "bf16": lambda r, c: r * c * 16,
        }.items():
            self.assert_stores({"quant_method": "awq"}, ["--weight-dtype", name], bits)

    def test_skipped_modules_stay_as_they_were(self):
        ignore = ["re:.*layers\\.\\d+\\.mlp\\.(?:up|down)_proj$", "layers.1", "_proj"]
        self.assert_stores(
            compressed({"strategy": "channel"}, ignore=ignore),
            [],
            lambda r, c: r * c * 8 + 16 * r,
            kept=["up_proj", "down_proj", "layers.1."],
        )

    def test_caches(self):
        def state(config, *flags):
            flags = ("--mode", "decode", "--batch", 64, *flags)
            return self.sized(config, *flags)["state_bytes"]

        heads = 2 * 2 * 64 * 8 * 4
        self.assertEqual(state(WIDE), heads * 256)
        self.assertEqual(state(WIDE, "--kv-dtype", "f32"), heads * 512)
        self.assertEqual(state(WIDE, "--kv-dtype", "int8"), heads * (128 + 2))
        self.assertEqual(state(WIDE, "--kv-dtype", "int4"), heads * (64 + 2))
        method = compressed(None, kv_cache_scheme={"num_bits": 8, "type": "float"})
        scaled = state(WIDE | {"quantization_config": method})
        self.assertTrue(heads * 128 <= scaled < heads * 129, scaled)

    def test_what_cannot_be_sized_or_run_is_refused(self):
        for method, says in (
            ({"quant_method": "aqlm"}, "aqlm"),
            ({"bits": 4}, "quantization_config"),
            ({"quant_method": "gptq", "bits": 4, "dynamic": {"(?=": {}}}, "dynamic"),
            ({"quant_method": "bitsandbytes"}, "load_in_4bit"),
            (compressed({}, sparsity_config={"format": "sparse-24"}), "sparsity"),
            (compressed({}, ignore=["re:(?!x)"]), "ignore[0]"),
        ):
            self.refused(WIDE | {"quantization_config": method}, "", says)
        awq = WIDE | {"quantization_config": {"quant_method": "awq"}}
        self.refused(awq, "--weights-out w", "awq weights", "cannot be run")
        self.refused(WIDE, "--weights-out w --weight-dtype int4", "int4 weights")
        self.refused(WIDE, "--weights-out w --mode decode --kv-dtype fp8", "fp8 cache")


class CheckpointTest(ConfigTest):
    def test_each_family_computes_what_the_reference_does(self):
        llama3 = {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 16,
        }
        windows = {"use_sliding_window": True, "sliding_window": 3}
        for family, changes in (
            ("llama", {"attention_bias": True, "mlp_bias": True}),
            ("llama", {"rope_scaling": llama3, "tie_word_embeddings": True}),
            ("mistral", {"sliding_window": 3, "num_key_value_heads": 1}),
            ("qwen2", windows | {"max_window_layers": 1}),
            ("qwen2", {"sliding_window": 3, "max_window_layers": 0}),
            (
                "qwen3",
                windows
                | {
                    "head_dim": 6,
                    "layer_types": ["sliding_attention", "full_attention"],
                },
            ),
        ):
            with self.subTest(family=family, **changes):
                config = llama_files.config(family, **changes)
                self.assert_computes(config, llama_files.write(self.folder, config))

    def test_shards_of_another_type_are_converted_split_and_padded(self):
        config = llama_files.config(intermediate_size=21)
        for stored in ("BF16", "F16", "F64"):
            weights = llama_files.write(self.folder, config, stored=stored, shards=3)
            self.assert_computes(config, weights, "--tp", 4)

    def test_a_matrix_longer_than_a_piece(self):
        config = llama_files.config(vocab_size=4200, tie_word_embeddings=True)
        weights = llama_files.write(self.folder, config, stored="BF16")
        self.assert_computes(config, weights)

    def test_the_hubs_links_are_followed_and_never_overwritten(self):
        config = llama_files.config()
        weights = llama_files.write(self.folder, config, shards=2)
        for number, path in enumerate(sorted(self.folder.iterdir())):
            path.rename(self.tmp / f"blob{number}")
            path.symlink_to(f"../blob{number}")
        self.assert_computes(config, weights)
        for number in range(4):
            output = ["-o", f"blob{number}"]
            self.call("plan", self.folder, *output, status=2, says=["input"])

    def test_other_names_for_a_tensor(self):
        config = llama_files.config(tie_word_embeddings=True)
        weights = llama_files.write(self.folder, config)
        for old, new in (("model.embed_tokens", "lm_head"), ("model.", "")):
            renamed = {name.replace(old, new): x for name, x in weights.items()}
            data = llama_files.safetensors(renamed)
            (self.folder / "model.safetensors").write_bytes(data)
            self.assert_computes(config, weights)

    def test_a_config_without_a_dtype_takes_the_weights(self):
        config = without(llama_files.config(), "dtype")
        llama_files.write(self.folder, config, stored="BF16", shards=2)

        def weight_bytes():
            return self.report("plan", self.folder, "--seq", 8)["weight_bytes"]

        halves = self.sized(config, "--dtype", "bf16")["weight_bytes"]
        self.assertEqual(weight_bytes(), halves)
        for shard in self.folder.glob("*.safetensors"):
            shard.unlink()
        self.assertGreater(weight_bytes(), 1.9 * halves)
        self.export(status=2, says=["-of-00002.safetensors: cannot read"])

    def test_damaged_weights_are_named(self):
        config = llama_files.config()
        weights = llama_files.write(self.folder, config)
        path, norm = self.folder / "model.safetensors", "model.norm.weight"
        good = path.read_bytes()
        for data, says in (
            (b"", "not a safetensors file"),
            (struct.pack("<Q", 2**64 - 1) + good[8:], "not a safetensors file"),
            (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
            (good[:-1], "ends before tensor 'lm_head.weight'"),
            (good.replace(b"[37, 16]", b"[38, 16]"), "which is not [38, 16] of F32"),
            (good.replace(b'"F32"', b'"I32"'), "is I32"),
            (llama_files.safetensors(without(weights, norm)), f"no tensor '{norm}'"),
            (llama_files.safetensors(weights | {norm: [1.0]}), "config implies [16]"),
        ):
            with self.subTest(says):
                path.write_bytes(data)
                self.export(status=2, says=["model.safetensors", says])
        path.unlink()
        self.export(status=2, says=["has no model.safetensors"])
        (self.folder / "pytorch_model.bin").touch()
        self.export(status=2, says=[".bin", "save_pretrained"])
        index = json.dumps({"weight_map": {norm: "../w"}})
        (self.folder / "model.safetensors.index.json").write_text(index)
        self.export(status=2, says=["not a file in the model's folder"])
        self.assertFalse(self.plan.exists() or self.weights.exists())
