"""Inputs for the tests of `--html`, with a browser and without."""

import itertools
import random

from onnx_writer import graph, info, model, node

HEADER = "id,lower,upper,size\n"
# Each would set window.ran, or fetch a file beside the page, were it markup.
HOSTILE_NAMES = [
    "</script><script>window.ran=1</script>",
    "<!--<script>",
    "<img src=absent.png onerror=window.ran=1>",
    "\"'`\\${window.ran=1}&amp;",
    "a\u2028b\u2029c",
    "{{script}}",
    "__proto__",
]


def hostile_model():
    """A chain of tensors with those names, and then one that is not UTF-8."""
    stand_ins = [
        f"{i}".ljust(len(n.encode()), "~") for i, n in enumerate(HOSTILE_NAMES)
    ]
    names = ["x", *stand_ins, "bad~~", "y"]
    nodes = [node("Neg", a, b) for a, b in itertools.pairwise(names)]
    data = model(graph([info("x", [64])], nodes, "y"))
    # The writer splits names at spaces, and takes only valid text.
    for stand_in, name in zip(stand_ins, HOSTILE_NAMES, strict=True):
        data = data.replace(stand_in.encode(), name.encode())
    return data.replace(b"bad~~", b"bad\xff\xc3")


def random_list(count):
    rng = random.Random(0)
    return HEADER + "".join(
        f"b{i},{i},{i + rng.randint(1, 400)},{64 * rng.randint(1, 4096)}\n"
        for i in range(count)
    )
