"""Xenova/all-MiniLM-L6-v2 from the Hugging Face Hub: 110 MB of downloads."""

import numpy as np
import pytest
from harness import check, dim_flags, plan, run, session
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


def test_quantised_is_closer_than_quantising(tmp_path):
    model, inputs = download("model_quantized"), tokens(2, 24)
    peer = session(model)
    report = plan(model, tmp_path, *dim_flags(peer, inputs))
    assert report["opaque_operators"] == []
    (wanted,), (floats,) = (
        peer.run(None, inputs),
        session(download("model")).run(None, inputs),
    )
    error = np.linalg.norm(run(tmp_path, inputs)[0] - wanted)
    noise = np.linalg.norm(floats - wanted)
    print(f"{error / noise:.3f} of the noise, arena {report['arena_bytes']}")
    assert error <= noise
