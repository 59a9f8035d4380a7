"""ONNX's own test cases for single operators and for their function bodies.

Every case must end in one of three ways, never in a wrong answer or a crash:
it runs and matches, it is planned with the right shapes, or it is refused.
"""

import collections
import pickle
import re
import warnings

import numpy as np
import onnx
import pytest
from harness import CACHE, ROOT, Refused, output_shapes, plan, run, session
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases

RUNS, PLANNED, REFUSED = "runs", "planned", "refused"
# What the program writes for types that .npy files lack.
NPY_TYPES = {"bfloat16": np.float32}
COMPUTE_TYPES = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64"
# Planned at an upper bound where their inputs are data.
BOUNDED = {"Compress", "NonMaxSuppression", "NonZero", "Slice", "TopK", "Unique"}
# ONNX Runtime and PyTorch differ from these, and ONNX Runtime's result is expected.
DISPUTED = {
    # It counts the part of a window that ceil_mode puts beyond the pads.
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",
    # They align the corners of an extent that is not yet rounded.
    "test_resize_downsample_scales_cubic_align_corners",
    "test_resize_downsample_scales_linear_align_corners",
}


def load_cases():
    """Generating them takes a minute."""
    path = CACHE / f"cases-{onnx.__version__}.pickle"
    if not path.exists():
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            cases = collect_testcases()
        CACHE.mkdir(parents=True, exist_ok=True)
        path.write_bytes(pickle.dumps(cases))
    return {case.name: case for case in pickle.loads(path.read_bytes())}


def documented():
    """The page's lists of operators, which a default test ties to the code."""
    page = (ROOT / "docs" / "onnx.md").read_text()
    rows = re.findall(r"^\| (View|Runs|Planned) \| default \| (.*) \|$", page, re.M)
    return {name: kind for kind, names in rows for name in names.split(", ")}


CASES = load_cases()
OUTCOMES = {}


def as_array(value):
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.ndarray | np.generic) else None


def is_plain(array):
    return array is not None and array.dtype.name in COMPUTE_TYPES.split()


def operator(case):
    nodes = case.model.graph.node
    return nodes[0].op_type if len(nodes) == 1 and not nodes[0].domain else None


def prepare(case, is_constant):
    """The model without the shapes that it should derive, and its inputs."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    graph = model.graph
    del graph.value_info[:]
    for port in graph.output:
        if port.type.HasField("tensor_type"):
            port.type.tensor_type.ClearField("shape")
    inputs = {}
    ports = zip(list(graph.input), case.data_sets[0][0], strict=False)
    for position, (port, value) in enumerate(ports):
        array = as_array(value)
        if array is None or not port.type.HasField("tensor_type"):
            continue
        if is_constant(position, array):
            graph.initializer.append(numpy_helper.from_array(array, port.name))
            graph.input.remove(port)
        else:
            code = port.type.tensor_type.elem_type
            port.type.CopyFrom(onnx.helper.make_tensor_type_proto(code, array.shape))
            inputs[port.name] = array
    return model, inputs


def compare(actual, expected, case):
    name = expected.dtype.name
    if not is_plain(expected):
        assert actual.tobytes() == expected.tobytes()
        return
    assert actual.dtype == NPY_TYPES.get(name, expected.dtype)
    if "float" not in name:
        np.testing.assert_array_equal(actual, expected)
        return
    # The expected values of 16-bit cases were themselves rounded at each step.
    unit = {"float16": 2**-10, "bfloat16": 2**-7}.get(name, 2**-23)
    expected = expected.astype(np.float64)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(
        actual.astype(np.float64),
        expected,
        rtol=max(case.rtol, 2 * unit),
        atol=max(case.atol, 2 * unit * min(scale, 1)),
    )


def attempt(case, is_constant, folder):
    model, inputs = prepare(case, is_constant)
    onnx.save(model, folder / "m.onnx")
    try:
        report = plan(folder / "m.onnx", folder)
    except Refused as refusal:
        return REFUSED, str(refusal)
    expected = [
        as_array(item)
        for value in case.data_sets[0][1]
        for item in (value if isinstance(value, list) else [value])
    ]
    if case.name in DISPUTED:
        expected = session(folder / "m.onnx").run(None, inputs)
    ports = report["entry_points"][0]["outputs"]
    if operator(case) == "NonMaxSuppression" and not report["opaque_operators"]:
        padding = output_shapes(report)[0][0] - len(expected[0])
        expected = [np.pad(expected[0], [(0, padding), (0, 0)], constant_values=-1)]
    for port, shape, y in zip(ports, output_shapes(report), expected, strict=True):
        if y is None:
            return PLANNED, "not a tensor"
        if re.search(r"int[24]$|float[46]", y.dtype.name.replace("float64", "")):
            # These are packed, and a plan has them as bytes.
            bits = int(re.search(r"\d", y.dtype.name)[0])
            assert np.prod(shape) == -(-y.size * bits // 8)
            continue
        if operator(case) in BOUNDED and report["opaque_operators"]:
            assert all(a >= b for a, b in zip(shape, y.shape, strict=True))
        else:
            assert shape == y.shape
        assert port["dtype"] == y.dtype.name or not is_plain(y)
    if report["opaque_operators"]:
        return PLANNED, str(report["opaque_operators"])
    if not all(map(is_plain, [*inputs.values(), *expected])):
        return PLANNED, "a type that no .npy file holds"
    for actual, y in zip(run(folder, inputs), expected, strict=True):
        compare(actual, y, case)
    return RUNS, ""


# Inputs that decide shapes or modes have to be constants. The last form also
# tests the folding of every operator.
FORMS = [
    lambda position, array: False,
    lambda position, array: position > 0 and array.ndim < 2 and array.size <= 16,
    lambda position, array: True,
]


@pytest.mark.parametrize("name", CASES)
def test_case(name, tmp_path):
    outcomes = []
    for form in FORMS:
        if form is FORMS[1] and outcomes[0][0] == RUNS:
            continue
        outcomes.append(attempt(CASES[name], form, tmp_path))
        for file in tmp_path.iterdir():
            file.unlink()
    order = [RUNS, PLANNED, REFUSED]
    OUTCOMES[name] = min(outcomes, key=lambda outcome: order.index(outcome[0]))


def test_claims():
    """Prints the counts in the docs, and why cases of listed operators decline."""
    if len(OUTCOMES) < len(CASES):
        pytest.skip("needs every case to have passed")
    claims = documented()
    counts = collections.Counter()
    by_operator = collections.defaultdict(set)
    for name, (outcome, reason) in OUTCOMES.items():
        op = operator(CASES[name])
        kind = claims.get(op, "Unlisted" if op else "Several nodes")
        kind = "Runs" if kind == "View" else kind
        counts[kind, outcome] += 1
        graph = CASES[name].model.graph
        # An input sequence has no known length, whichever operator reads it.
        has_sequence = any(x.type.HasField("sequence_type") for x in graph.input)
        for node in graph.node:
            if (op and not has_sequence) or outcome == RUNS:
                by_operator[node.op_type].add(outcome)
        if op in claims and outcome == REFUSED:
            assert re.search("no fixed size|it depends on|opset 9 or later", reason)
        if kind == "Runs" and outcome != RUNS:
            print(f"{name}: {outcome}: {' '.join(reason.split())[-150:]}")
    print(*sorted(counts.items()), sep="\n")
    print("Without cases:", *(op for op in claims if op not in by_operator))
    unmet = [
        op
        for op, kind in claims.items()
        if op in by_operator and kind != "Planned" and RUNS not in by_operator[op]
    ]
    assert unmet == []
