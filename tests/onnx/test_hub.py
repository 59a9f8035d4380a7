"""Xenova/all-MiniLM-L6-v2 from the Hugging Face Hub: 110 MB of downloads."""

import numpy as np
import onnx
import pytest
from harness import check, dim_flags, output_shapes, plan, session
from huggingface_hub import hf_hub_download


def download(name):
    return hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{name}.onnx")


def tokens(batch, length):
    ids = np.random.default_rng(0).integers(1000, 30000, (batch, length))
    mask = np.ones_like(ids)
    mask[1:, length // 2 + 1 :] = 0
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": ids % 2}


@pytest.mark.parametrize("shape", [(1, 1), (1, 16), (3, 37), (1, 128), (1, 512)])
def test_matches_onnx_runtime(shape, tmp_path):
    report, error = check(download("model"), tokens(*shape), tmp_path)
    sizes = {key: report[key] for key in ("as_given_bytes", "arena_bytes", "optimal")}
    print(f"{shape}: relative error {error:.1e}, {sizes}")
    (tmp_path / "m.safetensors").unlink()


@pytest.mark.parametrize("shape", [(1, 16), (3, 128)])
def test_quantised_is_planned(shape, tmp_path):
    model = onnx.load(download("model_quantized"))
    del model.graph.value_info[:]
    model.graph.output[0].type.tensor_type.ClearField("shape")
    path = tmp_path / "m.onnx"
    onnx.save(model, path)
    report = plan(path, tmp_path, *dim_flags(session(path), tokens(*shape)))
    assert output_shapes(report) == [(*shape, 384)]
    assert "MatMulInteger" in str(report["opaque_operators"])
    print(f"{shape}: arena {report['arena_bytes']}, weights {report['weight_bytes']}")
