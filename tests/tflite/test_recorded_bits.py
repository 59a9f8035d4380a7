"""The checksums that the default tests hold are those of TFLite Micro's results."""

import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
from tflite_micro import runtime

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "cli"))

from audio_models import MODELS
from quantized_models import inputs_of


@pytest.mark.parametrize("name", MODELS)
def test_checksum(name):
    build, recorded = MODELS[name]
    n = build()
    host = runtime.Interpreter.from_bytes(n.model.file(), arena_size=1 << 20)
    for i, (shape, values) in enumerate(inputs_of(n)):
        dtype = host.get_input_details(i)["dtype"]
        host.set_input(np.array(values, dtype).reshape(shape), i)
    host.invoke()
    outputs = map(host.get_output, range(len(n.graph.outputs)))
    assert zlib.crc32(b"".join(y.tobytes() for y in outputs)) == recorded
