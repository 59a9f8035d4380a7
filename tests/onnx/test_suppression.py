"""NonMaxSuppression on random boxes, against ONNX Runtime."""

import numpy as np
import pytest
from harness import plan, run, session
from test_peer import save


@pytest.mark.parametrize("seed", range(12))
def test_kept_boxes_and_then_padding(seed, tmp_path):
    draw = np.random.default_rng(seed)
    images, classes, count = draw.integers(1, [3, 4, 50])
    boxes = np.float32(draw.integers(9, size=(images, count, 4)))
    scores = np.float32(draw.random((images, classes, count)).round(1))
    limits = [np.int64([draw.integers(1, 30)]), np.float32([seed % 3 / 4])]
    limits += [np.float32([0.5])] * (seed % 2)
    attributes = {"center_point_box": int(seed % 4 == 0)}
    model = tmp_path / "m.onnx"
    save(model, "NonMaxSuppression", [boxes, scores, *limits], 1, 21, attributes)
    plan(model, tmp_path)
    (y,) = run(tmp_path, {"x0": boxes})
    (kept,) = session(model).run(None, {"x0": boxes})
    np.testing.assert_array_equal(y[: len(kept)], kept)
    assert (y[len(kept) :] == -1).all()
