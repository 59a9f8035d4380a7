"""Sizes of mixtures of experts in schemes that differ by module."""

import json
import math
import struct

from test_configs import ConfigTest

HIDDEN, INNER, EXPERTS, VOCABULARY = 1024, 512, 8, 2048
MIXTRAL = {
    "model_type": "mixtral",
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "intermediate_size": INNER,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "num_local_experts": EXPERTS,
    "max_position_embeddings": 64,
    "dtype": "bfloat16",
}
# Values in one projection of a layer's experts, in its attention, and in a table.
STACK, ATTENTION, TABLE = EXPERTS * INNER * HIDDEN, 4 * HIDDEN**2, VOCABULARY * HIDDEN
NVFP4, MXFP4 = 4 + 8 / 16, 4 + 8 / 32
MOE = "model.layers.1.block_sparse_moe"


class SchemesTest(ConfigTest):
    def assert_saves(self, report, *parts):
        """`parts` are the quantised values, and the bits that each takes."""
        saved = sum(values * (16 - bits) / 8 for values, bits in parts)
        whole = self.sized(MIXTRAL)["weight_bytes"]
        self.assertAlmostEqual(report["weight_bytes"], whole - saved, delta=4096)

    def assert_stores(self, method, *parts, key="quantization_config"):
        self.assert_saves(self.sized(MIXTRAL | {key: method}), *parts)

    def test_flags(self):
        for name, bits in ("mxfp4", MXFP4), ("nvfp4", NVFP4):
            report = self.sized(MIXTRAL, "--weight-dtype", name)
            self.assert_saves(report, (6 * STACK + 2 * ATTENTION, bits))
        self.refused(MIXTRAL, "--mode decode --kv-dtype mxfp4", "--kv-dtype")
        config = MIXTRAL | {"quantization_config": {"quant_method": "mxfp4"}}
        self.assert_saves(self.sized(config, "--weight-dtype", "bf16"))

    def test_what_a_method_leaves_out_by_itself(self):
        self.assert_stores({"quant_method": "mxfp4"}, (6 * STACK, MXFP4))
        self.assert_stores({"load_in_4bit": True}, (2 * ATTENTION, 4.5))
        self.assert_stores({"quant_algo": "NVFP4"}, (6 * STACK, NVFP4))
        self.assert_stores(
            {"quant_method": "fp8", "modules_to_not_convert": ["gate", "w2"]},
            (4 * STACK + 2 * ATTENTION, 8 + 32 / 128**2),
        )

    def test_modelopt(self):
        left_out = ["language_model.model.layers.0*", "*.self_attn.q_proj"]
        self.assert_stores(
            {"quant_algo": "NVFP4", "ignore": left_out},
            (3 * STACK + ATTENTION * 3 / 4, NVFP4),
        )
        # A stack takes the largest scheme of its experts, and w3 lacks one.
        layers = {
            f"{MOE}.experts.{expert}.{part}": {"quant_algo": "NVFP4"}
            for expert in range(EXPERTS)
            for part in ("w1", "w2", "w3")
        }
        layers[f"{MOE}.experts.5.w2"] = layers["lm_head"] = {"quant_algo": "FP8"}
        del layers[f"{MOE}.experts.7.w3"]
        self.assert_stores(
            {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers},
            (STACK, NVFP4),
            (STACK + TABLE, 8),
        )

    def test_gemma_s_experts_are_not_in_its_mlp(self):
        config = {"model_type": "gemma4_text", "num_hidden_layers": 1}
        config |= {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}
        config |= {"hidden_size": HIDDEN, "moe_intermediate_size": INNER}

        def weight_bytes(*more):
            method = {"quant_algo": "FP8", "ignore": ["model.layers.0.mlp*", *more]}
            config["quantization_config"] = method
            return self.sized(config, "--dtype", "bf16")["weight_bytes"]

        saved = weight_bytes("*.experts*") - weight_bytes()
        self.assertAlmostEqual(saved, 4 * 3 * INNER * HIDDEN, delta=4096)

    def test_modelopt_caches(self):
        def state(scheme):
            method = {"quant_algo": None, "kv_cache_scheme": scheme}
            config = MIXTRAL | {"quantization_config": method}
            return self.sized(config, "--mode", "decode", "--batch", 64)["state_bytes"]

        for scheme in "FP8", {"num_bits": 8, "type": "float"}:
            self.assertAlmostEqual(state(scheme) / state(None), 0.5, delta=0.01)

    def test_mlx(self):
        method = {"bits": 4, "group_size": 64}
        everything = 6 * STACK + 2 * ATTENTION + 2 * TABLE
        self.assert_stores(method, (everything, 4.5), key="quantization")
        self.assert_stores(method | {"mode": "nvfp4"}, (everything, NVFP4))
        # The down projections' rows are not whole groups.
        wide = {"bits": 4, "group_size": 1024}
        self.assert_stores(wide, (everything - 2 * STACK, 4 + 32 / 1024))
        overrides = {
            f"{MOE}.switch_mlp.down_proj": {"bits": 6, "group_size": 32},
            "lm_head": False,
        }
        self.assert_stores(
            method | overrides, (everything - STACK - TABLE, 4.5), (STACK, 7)
        )
        self.refused(MIXTRAL | {"quantization": method | {"sym": 1}}, "", "sym")

    def test_a_tied_mlx_embedding_is_stored_once(self):
        config = MIXTRAL | {"quantization": {"bits": 4, "group_size": 64}}
        untied, tied = (
            self.sized(config | {"tie_word_embeddings": tie}, "--tp", 2)["weight_bytes"]
            for tie in (False, True)
        )
        self.assertEqual(untied - tied, TABLE / 2 * 4.5 / 8)

    def test_groups_of_compressed_tensors(self):
        groups = {
            "all": {"targets": ["Linear"], "weights": {"strategy": "tensor"}},
            "experts": {
                "targets": [r"re:.*experts\.\d+\.w[13]$"],
                "weights": {"num_bits": 4, "group_size": 32},
            },
            "unpacked": {
                "targets": ["lm_head"],
                "format": "int-quantized",
                "weights": {"num_bits": 4, "group_size": 32},
            },
        }
        method = {"quant_method": "compressed-tensors", "config_groups": groups}
        self.assert_stores(
            method | {"ignore": ["re:.*self_attn.*"]},
            (4 * STACK, 4.5),
            (2 * STACK, 8),
            (TABLE, 8.5),
        )

    def test_classes_in_the_sets_of_a_pattern(self):
        group = {"targets": ["Linear"], "weights": {"strategy": "tensor"}}
        method = {"quant_method": "compressed-tensors", "config_groups": {"a": group}}
        for pattern in r"re:model\.layers\.[\d]+\.self", r"re:[\w\.]+attn":
            self.assert_stores(method | {"ignore": [pattern]}, (6 * STACK + TABLE, 8))

    def test_awq_finds_a_name_anywhere(self):
        method = {"quant_method": "awq", "modules_to_not_convert": ["attn.", "gate"]}
        self.assert_stores(method, (6 * STACK, 4 + 20 / 128))

    def test_overrides_of_gptq_and_auto_round(self):
        def bits(width):
            return width + (16 + width) / 128 + 32 / INNER

        dynamic = {r"+:.*\.1\..*": {"bits": 8}, "-:.*(attn|w2)": {}, "lm_head": {}}
        extra = {MOE: {"bits": 8}, "self_attn": {"bits": 16}, "w2": {"bits": 16}}
        for method in (
            {"quant_method": "gptq", "bits": 4, "dynamic": dynamic | {"-:lm_": {}}},
            {"quant_method": "auto-round", "bits": 4, "extra_config": extra},
        ):
            self.assert_stores(method, (2 * STACK, bits(4)), (2 * STACK, bits(8)))

    def assert_weighs_as_stored(self, config, layer, head=()):
        """`layer` has the types and shapes of each layer's experts."""
        tensors = {
            "model.embed_tokens.weight": ("BF16", [VOCABULARY, HIDDEN]),
            "lm_head.weight": ("BF16", [VOCABULARY, HIDDEN]),
            "model.norm.weight": ("BF16", [HIDDEN]),
        }
        tensors.update(head)
        layer = layer | {"mlp.gate.weight": ("BF16", [EXPERTS, HIDDEN])}
        layer |= {f"self_attn.{x}_proj.weight": ("BF16", [HIDDEN] * 2) for x in "qkvo"}
        for norm in "input_layernorm", "post_attention_layernorm":
            layer[f"{norm}.weight"] = "BF16", [HIDDEN]
        for number in range(2):
            tensors |= {f"model.layers.{number}.{k}": x for k, x in layer.items()}
        header, size = {}, 0
        for name, (stored, shape) in tensors.items():
            end = size + math.prod(shape) * {"U32": 4, "BF16": 2}.get(stored, 1)
            header[name] = {
                "dtype": stored,
                "shape": shape,
                "data_offsets": [size, end],
            }
            size = end
        text = json.dumps(header).encode()
        with (self.tmp / "model.safetensors").open("wb") as file:
            file.write(struct.pack("<Q", len(text)) + text)
            file.truncate(8 + len(text) + size)
        report = self.sized(config)
        self.assertAlmostEqual(report["weight_bytes"], size, delta=4096)
        self.assertNotIn("no use", str(report["notes"]))

    def test_headers_decide(self):
        sides = {
            "gate": (INNER, HIDDEN),
            "up": (INNER, HIDDEN),
            "down": (HIDDEN, INNER),
        }
        blocks, apart, mlx = {}, {}, {}
        for name, rows, columns in (
            ("gate_up", 2 * INNER, HIDDEN),
            ("down", *sides["down"]),
        ):
            module = f"mlp.experts.{name}_proj"
            blocks[f"{module}_blocks"] = "U8", [EXPERTS, rows, columns // 32, 16]
            blocks[f"{module}_scales"] = "U8", [EXPERTS, rows, columns // 32]
        for name, (rows, columns) in sides.items():
            module = f"mlp.switch_mlp.{name}_proj"
            mlx[f"{module}.weight"] = "U32", [EXPERTS, rows, columns * 6 // 32]
            mlx[f"{module}.scales"] = "BF16", [EXPERTS, rows, columns // 64]
            for expert in range(EXPERTS):
                module = f"mlp.experts.{expert}.{name}_proj"
                if expert == 3:
                    apart[f"{module}.weight"] = "BF16", [rows, columns]
                    continue
                apart[f"{module}.weight"] = "U8", [rows, columns // 2]
                apart[f"{module}.weight_scale"] = "F8_E4M3", [rows, columns // 16]
        for method, layer in (
            ({"quant_method": "mxfp4"}, blocks),
            ({"quant_algo": "NVFP4", "ignore": []}, apart),
            ({"bits": 4, "group_size": 64}, mlx),
            (None, blocks),
        ):
            with self.subTest(method):
                config = MIXTRAL | {"quantization_config": method}
                self.assert_weighs_as_stored(config, layer)
        head = {
            "lm_head.weight": ("U32", [VOCABULARY, HIDDEN // 8]),
            "lm_head.scales": ("BF16", [VOCABULARY, HIDDEN // 64]),
        }
        self.assert_weighs_as_stored(MIXTRAL | {"tie_word_embeddings": True}, mlx, head)
