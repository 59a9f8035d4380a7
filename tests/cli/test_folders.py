"""What the files beside a config.json add to its meaning."""

import json
import math
import struct

import llama_files
from test_configs import WIDE, ConfigTest, without

TABLE, HEAD = "model.embed_tokens.weight", "lm_head.weight"
LORA = {"peft_type": "LORA", "r": 2, "lora_alpha": 3, "use_dora": False}


class FolderTest(ConfigTest):
    def setUp(self):
        super().setUp()
        self.config = llama_files.config()
        self.tensors = llama_files.write(self.folder, self.config)

    def put(self, name, value):
        (self.folder / name).write_text(json.dumps(value))

    def put_tensors(self, name, tensors, stored="F32"):
        (self.folder / name).write_bytes(llama_files.safetensors(tensors, stored))

    def size(self, *flags):
        return self.report("plan", self.folder, "--seq", 8, *flags)

    def assert_refused(self, *says, flags=""):
        self.call("plan", self.folder, "--seq", 8, *flags.split(), status=2, says=says)


class SizesTest(ConfigTest):
    def test_a_null_or_misspelt_size_is_refused(self):
        config = llama_files.config()
        for key in ("vocab_size", "intermediate_size", "max_position_embeddings"):
            self.refused(config | {key: None}, "", f"'{key}' is null")
        self.refused(llama_files.config("qwen3", head_dim=None), "", "is null")
        windowed = llama_files.config("qwen2", use_sliding_window=True)
        self.refused(windowed | {"max_window_layer": 2}, "", "'max_window_layers'")
        for key, typed in {
            "intermediate_size": "intermediate_sise",
            "num_hidden_layers": "n_layers",
            "num_key_value_heads": "num_key_value_head",
            "head_dim": "Head-Dim",
        }.items():
            self.refused(without(config, key) | {typed: config[key]}, "", key, typed)

    def test_a_misspelt_setting_is_refused(self):
        for family, key, typed, value in [
            ("llama", "tie_word_embeddings", "tie_word_embedding", True),
            ("llama", "attention_bias", "attention-bias", True),
            ("llama", "mlp_bias", "mlp_biases", True),
            ("llama", "rope_theta", "rope_teta", 500),
            ("qwen2", "use_sliding_window", "use_sliding_windows", True),
        ]:
            config = without(llama_files.config(family), key) | {typed: value}
            self.refused(config, "", f"'{key}'", f"'{typed}'")
            self.sized(config | {key: value})

    def test_a_size_that_falls_to_a_default_is_reported(self):
        config = llama_files.config("mistral", num_attention_heads=8)
        self.assertEqual(self.sized(config | {"sliding_window": None})["notes"], [])
        (note,) = self.sized(without(config, "num_key_value_heads"))["notes"]
        self.assertIn("num_key_value_heads 8, sliding_window 4096", note)

    def test_the_gate_reports_a_default_too(self):
        config = without(llama_files.config(), "num_key_value_heads")
        path = self.write("alone.json", json.dumps(config))
        self.call("check", path, "--capacity", "1GiB", says=["lacks sizes"])

    def test_dropout_is_refused_only_in_training(self):
        config = llama_files.config(attention_dropout=0.1)
        self.sized(config)
        self.refused(config, "--mode train", "attention_dropout")


class HeadersTest(FolderTest):
    def test_a_saved_head_is_tied_only_if_it_is_equal(self):
        untied = self.size()["weight_bytes"]
        tied = self.config | {"tie_word_embeddings": True}
        self.put("config.json", tied)
        self.assertEqual(self.size()["weight_bytes"], untied)
        self.assert_computes(self.config, self.tensors)
        self.put_tensors(
            "model.safetensors", self.tensors | {HEAD: self.tensors[TABLE]}
        )
        self.assertEqual(self.size()["weight_bytes"], untied - 4 * 37 * 16)

    def test_a_listed_head_is_tied_only_if_the_config_says_so(self):
        (self.folder / "model.safetensors").unlink()
        files = dict.fromkeys(self.tensors, "absent.safetensors")
        self.put("model.safetensors.index.json", {"weight_map": files})
        untied = self.size("--dtype", "f32")["weight_bytes"]
        text = without(self.config, "tie_word_embeddings")
        # Its default is to tie them.
        whole = {"model_type": "mistral3", "text_config": text}
        for claim, saved in ({}, 0), ({"tie_word_embeddings": True}, 4 * 37 * 16):
            self.put("config.json", whole | claim)
            report = self.size("--dtype", "f32", "--text-only")
            self.assertEqual(report["weight_bytes"], untied - saved)

    def test_an_untied_head_does_not_stand_in_for_the_embedding(self):
        self.put_tensors("model.safetensors", without(self.tensors, TABLE))
        self.export(status=2, says=[f"no tensor '{TABLE}'"])

    def test_transformers_weights_names_the_checkpoint(self):
        for shards, name in (
            (1, "model.safetensors"),
            (2, "model.safetensors.index.json"),
        ):
            other = self.tmp / f"other{shards}"
            tensors = llama_files.write(other, self.config, seed=shards, shards=shards)
            named = "new." + name
            for path in other.glob("model*"):
                path.rename(self.folder / (named if path.name == name else path.name))
            self.put("config.json", self.config | {"transformers_weights": named})
            self.assert_computes(self.config, tensors)
            self.assert_refused("input", flags=f"-o model/{named}")
        for name in "../model.safetensors", "model.bin", "absent.safetensors":
            self.put("config.json", self.config | {"transformers_weights": name})
            self.export(status=2, says=["transformers_weights", name])

    def test_sizes_are_held_against_the_headers(self):
        self.put("config.json", self.config | {"intermediate_size": 32})
        self.assert_refused("down_proj.weight' is [16, 24]", "implies [16, 32]")
        self.put("config.json", self.config | {"num_hidden_layers": 3})
        self.assert_refused("no tensor 'model.layers.2.")
        self.put("config.json", self.config | {"num_hidden_layers": 1})
        self.assertIn("no use for 9 of", self.size()["notes"][0])

    def test_a_config_of_another_name_stands_alone(self):
        self.put("wider.json", self.config | {"intermediate_size": 32})
        wider = self.report("plan", "model/wider.json", "--seq", 8)
        self.assertGreater(wider["weight_bytes"], self.size()["weight_bytes"])

    def test_weights_that_are_not_downloaded_are_noted(self):
        pointer = "version https://git-lfs.github.com/spec/v1\n"
        (self.folder / "model.safetensors").write_text(pointer)
        self.assertIn("not held against its weights", self.size()["notes"][0])


class AdapterTest(FolderTest):
    def setUp(self):
        super().setUp()
        self.factors = {}
        self.modules = [
            "model.layers.0.self_attn.v_proj",
            "model.layers.1.mlp.down_proj",
        ]
        for module in self.modules:
            rows, columns = llama_files.shapes(self.config)[module + ".weight"]
            for part, shape in ("A", (2, columns)), ("B", (rows, 2)):
                self.factors[f"base_model.model.{module}.lora_{part}.weight"] = [
                    [(3 * i + 5 * j) % 7 / 16 - 0.25 for j in range(shape[1])]
                    for i in range(shape[0])
                ]
        self.put_tensors("adapter_model.safetensors", self.factors, "BF16")
        self.put("adapter_config.json", LORA)

    def merged(self, scale):
        tensors = dict(self.tensors)
        for module in self.modules:
            a, b = (
                self.factors[f"base_model.model.{module}.lora_{x}.weight"] for x in "AB"
            )
            tensors[module + ".weight"] = [
                [
                    w + scale * (b[i][0] * a[0][j] + b[i][1] * a[1][j])
                    for j, w in enumerate(row)
                ]
                for i, row in enumerate(tensors[module + ".weight"])
            ]
        return tensors

    def test_lora_is_merged(self):
        self.assert_computes(self.config, self.merged(3 / 2))
        chosen = {"target_modules": r".*\.\d\..*_proj", "layers_to_transform": [0, 1]}
        self.put("adapter_config.json", LORA | chosen | {"use_rslora": True})
        self.assert_computes(self.config, self.merged(3 / math.sqrt(2)), "--tp", 4)

    def test_other_adapters_are_refused_by_name(self):
        self.assert_refused("adapter_config.json", flags="--mode train")
        for key, value in {
            "peft_type": "IA3",
            "use_dora": True,
            "bias": "all",
            "alpha_pattern": {"v_proj": 1},
            "modules_to_save": ["lm_head"],
            "init_lora_weights": "pissa",
            "target_modules": ["v_proj"],
            "exclude_modules": r".*\.v_proj",
            "layers_to_transform": 0,
            "r": 4,
        }.items():
            self.put("adapter_config.json", LORA | {key: value})
            self.assert_refused(f"'{key}'")
        self.put("adapter_config.json", LORA)
        first = next(iter(self.factors))
        self.put_tensors("adapter_model.safetensors", without(self.factors, first))
        self.assert_refused("without its other factor")
        self.put_tensors("adapter_model.safetensors", {HEAD: self.tensors[HEAD]})
        self.assert_refused(HEAD, "merge_and_unload")
        (self.folder / "adapter_model.safetensors").unlink()
        self.assert_refused("no adapter_model.safetensors")


def gptq(rows, columns):
    return {
        "qweight": ("I32", [columns // 8, rows]),
        "qzeros": ("I32", [columns // 128, rows // 8]),
        "scales": ("F16", [columns // 128, rows]),
        "g_idx": ("I32", [columns]),
    }


def fp8(rows, columns):
    return {"weight": ("F8_E4M3", [rows, columns]), "weight_scale": ("F16", [rows])}


def packed_into_floats(rows, columns):
    count = rows * columns
    return {"weight": ("F16", [count // 4, 1]), "weight.absmax": ("F16", [count // 64])}


class StoredQuantizationTest(FolderTest):
    def setUp(self):
        super().setUp()
        self.put("config.json", WIDE)

    def put_packed(self, pack):
        """A sparse file of zeros. Returns the size of its data."""
        header, size = {}, 0
        for name, shape in llama_files.shapes(WIDE).items():
            parts = pack(*shape) if "_proj" in name else {"weight": ("F16", shape)}
            for part, (stored, sides) in parts.items():
                end = size + math.prod(sides) * {"I32": 4, "F16": 2}.get(stored, 1)
                entry = {"dtype": stored, "shape": sides, "data_offsets": [size, end]}
                header[name.removesuffix("weight") + part], size = entry, end
        text = json.dumps(header).encode()
        with (self.folder / "model.safetensors").open("wb") as file:
            file.write(struct.pack("<Q", len(text)) + text)
            file.truncate(8 + len(text) + size)
        return size

    def assert_weighs(self, size):
        self.assertAlmostEqual(self.size()["weight_bytes"], size, delta=2048)

    def test_the_stored_types_alone_give_the_size(self):
        for pack in gptq, fp8, packed_into_floats:
            self.assert_weighs(self.put_packed(pack))
            self.export(status=2, says=["cannot be run"])
        self.assert_weighs(
            self.put_packed(lambda *shape: (fp8 if shape[0] == 512 else gptq)(*shape))
        )
        self.put_packed(lambda rows, columns: gptq(rows, columns + 128))
        self.assert_refused("down_proj", "4.12 bits")

    def test_a_side_file_alone_gives_the_size(self):
        size = self.put_packed(gptq)
        (self.folder / "model.safetensors").unlink()
        self.put("quantize_config.json", {"bits": 4, "group_size": 128})
        self.assert_weighs(size)
        (self.folder / "quantize_config.json").unlink()
        self.put("hf_quant_config.json", {"quantization": {"quant_algo": "FP8"}})
        self.assertLess(self.size()["weight_bytes"], 2 * size)
        self.put("hf_quant_config.json", {"quantization": {"quant_algo": "IQ1_S"}})
        self.assert_refused("hf_quant_config.json", "quantization.quant_algo")

    def test_a_method_is_held_against_the_headers(self):
        def configure(bits):
            method = {"quant_method": "gptq", "bits": bits}
            self.put("config.json", WIDE | {"quantization_config": method})

        size = self.put_packed(gptq)
        configure(4)
        self.assert_weighs(size)
        configure(3)
        self.assert_weighs(size)
        self.assertIn("differ from the config's gptq", self.size()["notes"][0])
        self.put_packed(lambda *shape: {"weight": ("F16", shape)})
        self.assert_refused("gptq", "all floating-point")
