"""Every lowered formula, at the ends of each floating-point type."""

import math

import numpy as np
import pytest
from harness import plan, run
from onnx import helper

erf = np.vectorize(math.erf, otypes=[np.longdouble])


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def gelu(x):
    return x / 2 * (1 + erf(x / math.sqrt(2)))


def softplus(x):
    return np.logaddexp(0, x)


def elu(x, alpha):
    return np.where(x > 0, x, alpha * np.expm1(x))


# An operator, its inputs, its definition and its attributes.
CASES = [
    ("Sign", "a", np.sign, {}),
    ("Sinh", "a", np.sinh, {}),
    ("Cosh", "a", np.cosh, {}),
    ("Tanh", "a", np.tanh, {}),
    ("Exp", "a", np.exp, {}),
    ("Log", "a", np.log, {}),
    ("Sqrt", "a", np.sqrt, {}),
    ("Reciprocal", "a", np.reciprocal, {}),
    ("Asin", "a", np.arcsin, {}),
    ("Acos", "a", np.arccos, {}),
    ("Atan", "a", np.arctan, {}),
    ("Asinh", "a", np.arcsinh, {}),
    ("Acosh", "a", np.arccosh, {}),
    ("Atanh", "a", np.arctanh, {}),
    ("Erf", "a", erf, {}),
    ("Sigmoid", "a", sigmoid, {}),
    ("Softplus", "a", softplus, {}),
    ("Softsign", "a", lambda x: x / (1 + abs(x)), {}),
    ("Mish", "a", lambda x: x * np.tanh(softplus(x)), {}),
    ("Gelu", "a", gelu, {}),
    ("Elu", "a", lambda x: elu(x, 1), {}),
    ("Selu", "a", lambda x: 0.5 * elu(x, 2), {"alpha": 2.0, "gamma": 0.5}),
    ("Celu", "a", lambda x: elu(x * 64, 1) / 64, {"alpha": 1 / 64}),
    ("HardSigmoid", "a", lambda x: np.clip(4 * x + 0.5, 0, 1), {"alpha": 4.0}),
    ("HardSwish", "a", lambda x: x * np.clip(x / 6 + 0.5, 0, 1), {}),
    ("Swish", "a", lambda x: x * sigmoid(x / 16), {"alpha": 1 / 16}),
    ("ThresholdedRelu", "a", lambda x: np.where(x > 1, x, 0), {}),
    ("Shrink", "a", lambda x: np.where(abs(x) > 0.5, x - np.sign(x), 0), {"bias": 1.0}),
    ("Sum", "abb", lambda a, b, c: a + b + c, {}),
    ("Mean", "ab", lambda a, b: (a + b) / 2, {}),
    ("Max", "ab", np.maximum, {}),
    ("BiasGelu", "ab", lambda a, b: gelu(a + b), {"domain": "com.microsoft"}),
]


def extremes(dtype):
    info = np.finfo(dtype)
    most, eps = float(info.max), float(info.eps)
    edge = math.log(most)
    sizes = [0, info.tiny, eps, 0.3, 1 - eps, 1, 1 + eps, 3, 17, 300, edge - 0.5]
    sizes += [edge + 0.5, edge + 1, 2 * most**0.5, most / 1.5, most, math.inf]
    return np.array([*sizes, *(-x for x in sizes), math.nan], dtype)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_results_are_the_exact_ones(dtype, tmp_path):
    x = extremes(dtype)
    inputs = {"a": np.repeat(x, len(x)), "b": np.tile(x, len(x))}
    code = helper.np_dtype_to_tensor_dtype(x.dtype)

    def ports(names):
        return [helper.make_tensor_value_info(n, code, [len(x) ** 2]) for n in names]

    nodes = [helper.make_node(op, names, [op], **rest) for op, names, _, rest in CASES]
    graph = helper.make_graph(nodes, "g", ports(inputs), ports(c[0] for c in CASES))
    opsets = [helper.make_opsetid("", 24), helper.make_opsetid("com.microsoft", 1)]
    path = tmp_path / "m.onnx"
    path.write_bytes(helper.make_model(graph, opset_imports=opsets).SerializeToString())
    plan(path, tmp_path)
    eps = float(np.finfo(dtype).eps)
    faults = []
    for (op, names, formula, _), y in zip(CASES, run(tmp_path, inputs), strict=True):
        # A sum of several inputs may overflow in f32 or f64, as in ONNX Runtime.
        plain = np.promote_types(dtype, np.float32)
        right = np.zeros(y.shape, bool)
        for wide in [np.longdouble] + [plain] * (len(names) > 1):
            wanted = formula(*(inputs[n].astype(wide) for n in names)).astype(dtype)
            rtol = eps * (2 if dtype is np.float16 else 200)
            # Near x = -3, GELU multiplies the last place of 1 + erf by 1.5 or so.
            atol = eps * (2 if "Gelu" in op else 1)
            right |= np.isclose(y, wanted, rtol, atol, equal_nan=True)
        for i in np.flatnonzero(~right)[:: len(x)][:3]:
            given = [inputs[n][i] for n in names]
            faults.append(f"{op}{given} is {y[i]}, not {wanted[i]}")
    assert not faults, "\n".join(faults)
