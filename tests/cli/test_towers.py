"""Multimodal configs, and the refusal of unknown families and Hub names."""

import json
import math
import struct

import llama_files
from harness import CommandTest

VISION = {
    "hidden_size": 8,
    "intermediate_size": 12,
    "num_hidden_layers": 2,
    "patch_size": 2,
    "image_size": 6,
}
# A CLIP layer has four square matrices and an MLP, with biases, and two norms.
LAYER = 4 * (8 * 8 + 8) + (8 * 12 + 12) + (12 * 8 + 8) + 2 * 2 * 8
# The patches' matrix, a class token, ten positions, two norms and the projector.
TOWERS = 3 * 4 * 8 + 8 + 10 * 8 + 2 * LAYER + 2 * 2 * 8 + (8 + 1 + 16 + 1) * 16
TEXT = llama_files.config()
LLAVA = {"model_type": "llava", "text_config": TEXT, "vision_config": VISION}


class TowerTest(CommandTest):
    def config(self, config):
        return self.write("model.json", json.dumps(config))

    def weights_of(self, config, *flags):
        path = self.config(config) if isinstance(config, dict) else config
        ranks = self.report("plan", path, *flags)["ranks"]
        return [rank["weight_bytes"] for rank in ranks]

    def added(self, config, *flags):
        """To each rank of the decoder alone."""
        both = self.weights_of(config, *flags), self.weights_of(TEXT, *flags)
        return [whole - text for whole, text in zip(*both, strict=True)]

    def folder(self, config, towers):
        """With the names that the Hub's LLaVA checkpoints have."""
        text = llama_files.write(self.tmp / "text", TEXT)
        tensors = {f"language_model.{name}": x for name, x in text.items()} | towers
        folder = self.tmp / "whole"
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(config))
        (folder / "model.safetensors").write_bytes(llama_files.safetensors(tensors))
        return folder

    def test_towers_are_weights_in_every_mode(self):
        for mode in ("forward", "decode", "train"):
            flags = ["--mode", mode, "--dtype", "bf16"]
            self.assertEqual(self.added(LLAVA, *flags), [2 * TOWERS])
        self.assertEqual(self.added(LLAVA, "--weight-dtype", "int4"), [4 * TOWERS])
        self.assertEqual(self.added(LLAVA, "--arena-budget", "min"), [4 * TOWERS])
        self.assertEqual(self.added(LLAVA, "--text-only"), [0])
        self.call("plan", self.config(LLAVA), says=["activations", "--text-only"])

    def test_each_rank_of_the_first_stage_has_them_whole(self):
        added = self.added(LLAVA, "--tp", 2, "--pp", 2)
        self.assertEqual(added, [4 * TOWERS, 4 * TOWERS, 0, 0])

    def test_they_must_fit(self):
        path = self.config(LLAVA)
        flags = ["--arena-budget", "min"]
        need = self.report("plan", path, *flags, "--text-only")["required_bytes"]
        self.call("plan", path, *flags, "--capacity", need, "--text-only")
        self.call("plan", path, *flags, "--capacity", need, status=1)
        fit = ["fit", path, "--mode", "decode", "--vary", "lanes", "--capacity", "1MiB"]
        self.config(LLAVA | {"vision_config": VISION | {"num_hidden_layers": 99}})
        self.assertLess(
            self.report(*fit)["value"], self.report(*fit, "--text-only")["value"]
        )

    def test_the_gate_blames_a_tower_that_grew(self):
        check = ["check", self.config(LLAVA), "--baseline", "b.json"]
        self.call(*check, "--update")
        self.call(*check)
        self.config(LLAVA | {"vision_config": VISION | {"num_hidden_layers": 3}})
        self.call(*check, status=1, says=["towers"])

    def test_text_runs_without_them_in_the_weights_file(self):
        folder = self.folder(LLAVA, {"vision_tower.w": [[1.0] * 100] * 100})
        results = []
        for model in (self.tmp / "text", folder):
            files = ["-o", self.plan, "--weights-out", self.weights]
            self.call("plan", model, "--mode", "decode", *files)
            self.call("verify", self.plan, "--model", model)
            asked = ["--prompt", "1,2,3", "--max-new-tokens", 6]
            report = self.report(
                "generate", self.plan, "--weights", self.weights, *asked
            )
            results.append((report["outputs"], self.weights.stat().st_size))
        self.assertEqual(*results)

    def test_headers_count_even_an_unknown_tower(self):
        config = LLAVA | {"vision_config": {"model_type": "dinov2"}}
        says = ["vision_config.model_type", "dinov2", "--text-only"]
        self.call("plan", self.config(config), status=2, says=says)
        self.assertEqual(self.added(config, "--text-only"), [0])
        towers = {"vision_tower.w": [1.0] * 100, "multi_modal_projector.w": [1.0] * 7}
        self.assertEqual(self.added(self.folder(config, towers)), [4 * 107])
        folder = self.folder(config, towers | {"resampler.w": [1.0]})
        self.call("plan", folder, status=2, says=says)

    def test_quantised_towers_count_as_stored(self):
        shapes = {"vision_tower.w": ("I8", [500]), "vision_tower.scale": ("F32", [5])}
        for name, shape in llama_files.shapes(TEXT).items():
            shapes[name] = ("I8" if "_proj" in name else "F32", shape)
        header, at = {}, 0
        for name, (kind, shape) in shapes.items():
            end = at + math.prod(shape) * (4 if kind == "F32" else 1)
            header[name] = {"dtype": kind, "shape": shape, "data_offsets": [at, end]}
            at = end
        text = json.dumps(header).encode()
        folder = self.folder(LLAVA, {})
        zeros = struct.pack("<Q", len(text)) + text + bytes(at)
        (folder / "model.safetensors").write_bytes(zeros)
        for flags, size in (([], 520), (["--weight-dtype", "f32"], 4 * TOWERS)):
            (alone,) = self.weights_of(folder, *flags, "--text-only")
            self.assertEqual(self.weights_of(folder, *flags), [alone + size])

    def test_an_unknown_model_needs_text_only(self):
        config = LLAVA | {"model_type": "new_vl"}
        self.call("plan", self.config(config), status=2, says=["new_vl", "--text-only"])
        self.assertEqual(self.added(config, "--text-only"), [0])

    def test_the_whole_models_keys_win(self):
        head = 4 * 37 * 16
        tied = LLAVA | {"tie_word_embeddings": True}
        self.assertEqual(self.added(tied, "--text-only"), [-head])
        report = self.report("plan", self.config(LLAVA | {"torch_dtype": "bfloat16"}))
        self.assertEqual(report["options"]["dtype"], "bfloat16")

    def test_an_older_config_is_flat(self):
        text = llama_files.config("qwen2")
        flat = text | {
            "model_type": "qwen2_vl",
            "architectures": ["Qwen2VLForConditionalGeneration"],
            "rope_scaling": {"type": "mrope", "mrope_section": [1, 1, 0]},
        }
        self.assertEqual(self.weights_of(flat, "--text-only"), self.weights_of(text))

    def test_bad_keys_are_named(self):
        huge = dict.fromkeys(VISION, 2**20)
        for changes, words in (
            ({"text_config": 3}, "'text_config' is 3"),
            ({"vision_config": [1]}, "'vision_config'"),
            ({"vision_config": {"patch_size": 0}}, "'vision_config.patch_size' is 0"),
            ({"vision_config": huge}, "more than 2^44"),
            ({"architectures": ["LlavaForSequenceClassification"]}, "architectures"),
            ({"model_type": "new_vl", "is_encoder_decoder": True}, "an encoder"),
        ):
            self.call("plan", self.config(LLAVA | changes), status=2, says=[words])


class UnknownFamilyTest(CommandTest):
    def refused(self, config, *says):
        path = self.write("model.json", json.dumps(config))
        self.call("plan", path, status=2, says=[".pt2", *says])

    def test_the_mechanism_is_named(self):
        new = {"model_type": "new"}
        self.refused(new | {"mamba_dt_rank": 8}, "Mamba-1", "'mamba_dt_rank'")
        self.refused(new | {"layer_types": ["conv"]}, "short convolutions")
        self.refused(new | {"alibi": True, "parallel_attn": True}, "ALiBi", "parallel")
        self.refused({"model_type": "bloom"}, "ALiBi")
        wrapped = {"model_type": "new_vl", "text_config": new | {"altup_num_inputs": 4}}
        self.refused(wrapped, "AltUp")

    def test_otherwise_the_nearest_family_is(self):
        new = {"model_type": "new", "rms_norm_eps": 1e-5, "alibi": False}
        self.refused(new, "'llama'")
        self.refused(new | {"kv_lora_rank": 4}, "'deepseek_v3'")
        self.refused(new | {"architectures": ["Qwen2ForCausalLM"]}, "'qwen2'")

    def test_a_hub_name_gets_advice_and_a_mistyped_path_does_not(self):
        says = ["hf download acme/Tiny-0.5B config.json --revision v2"]
        self.call("plan", "acme/Tiny-0.5B@v2", status=2, says=says)
        (self.tmp / "models").mkdir()
        for path in ("models/tiny", "acme/tiny.pt2", "acme/tiny/1"):
            self.assertNotIn("Hub", self.report("plan", path, status=2)["error"])
