"""What ONNX's own cases leave out, against ONNX Runtime: older opsets, mixes of
attributes, and the com.microsoft and ai.onnx.ml domains."""

import itertools

import numpy as np
import onnx
import pytest
from harness import check, output_shapes, plan, run, session
from onnx import helper, numpy_helper

RANDOM = np.random.default_rng(0)
MS = "com.microsoft."
ML = "ai.onnx.ml."


def f(*shape):
    return RANDOM.standard_normal(shape).astype(np.float32)


def u8(*shape):
    return RANDOM.integers(256, size=shape).astype(np.uint8)


def i32(values):
    return np.array(values, np.int32)


def case(op, inputs, outputs=1, version=21, **attributes):
    """The first input is the model's, and the others are constants."""
    label = "-".join([op, str(version), *(f"{k}={v}" for k, v in attributes.items())])
    return pytest.param((op, inputs, outputs, version, attributes), id=label)


def save(path, op, inputs, outputs, opset, attributes):
    domain, _, op_type = op.rpartition(".")
    names = ["" if x is None else f"x{i}" for i, x in enumerate(inputs)]
    wanted = range(outputs) if isinstance(outputs, int) else outputs
    results = [f"y{i}" if i in wanted else "" for i in range(max(wanted) + 1)]
    code = helper.np_dtype_to_tensor_dtype(inputs[0].dtype)
    graph = helper.make_graph(
        [helper.make_node(op_type, names, results, domain=domain, **attributes)],
        "graph",
        [helper.make_tensor_value_info("x0", code, inputs[0].shape)],
        [helper.make_empty_tensor_value_info(name) for name in results if name],
        [
            numpy_helper.from_array(np.asarray(x), name)
            for name, x in zip(names[1:], inputs[1:], strict=True)
            if name
        ],
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid(MS[:-1], 1)]
    opsets.append(helper.make_opsetid(ML[:-1], 3))
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), path)
    return {"x0": inputs[0]}


def windows():
    x = f(2, 4, 9, 8)
    pads = [{"auto_pad": mode} for mode in ("SAME_UPPER", "SAME_LOWER", "VALID")]
    pads.append({"pads": [1, 0, 2, 1]})
    for pad, strides in itertools.product(pads, ([1, 1], [2, 3])):
        both = {**pad, "strides": strides}
        yield case("Conv", [x, f(6, 2, 3, 4), f(6)], group=2, **both)
        yield case("ConvTranspose", [x, f(4, 3, 3, 4), f(6)], group=2, **both)
        for ceil in (0, 1):
            pool = {**both, "kernel_shape": [3, 4], "ceil_mode": ceil}
            yield case("MaxPool", [x], 2, **pool)
            yield case("AveragePool", [x], count_include_pad=0, **pool)
            yield case("AveragePool", [x], count_include_pad=1, **pool)
    for shape in ([17, 16], [18, 17], [19, 18]):
        yield case(
            "ConvTranspose", [x, f(4, 3, 3, 4)], strides=[2, 2], output_shape=shape
        )


def resizes():
    x = f(1, 2, 7, 10)
    mappings = "half_pixel half_pixel_symmetric pytorch_half_pixel align_corners"
    for scales in np.float32([[1, 1, 2, 3], [1, 1, 0.6, 0.7], [1, 1, 1.5, 1]]):
        yield case("Upsample", [x, np.maximum(scales, 1)], version=9)
        yield case("Resize", [x, scales], version=10)
        yield case("Resize", [x, f(0), scales], version=11)
        for mapping, rounding in itertools.product(
            [*mappings.split(), "asymmetric"],
            ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"],
        ):
            yield case(
                "Resize",
                [x, None, scales],
                coordinate_transformation_mode=mapping,
                nearest_mode=rounding,
            )
        yield case("Upsample", [x, np.maximum(scales, 1)], version=9, mode="linear")
        yield case("Resize", [x, scales], version=10, mode="linear")
        for mapping, options in itertools.product(
            [*mappings.split(), "asymmetric"],
            [
                {"mode": "linear"},
                {"mode": "cubic"},
                {"mode": "cubic", "cubic_coeff_a": -0.5, "exclude_outside": 1},
            ],
        ):
            options = {"coordinate_transformation_mode": mapping, **options}
            yield case("Resize", [x, None, scales], **options)
    for mode, outside in itertools.product(["linear", "cubic"], [0, 1]):
        options = {"mode": mode, "exclude_outside": outside, "antialias": 1}
        yield case("Resize", [x, None, None, np.int64([3, 4])], axes=[2, 3], **options)
    for mode in ("nearest", "linear", "cubic"):
        yield case(
            "Resize",
            [x, np.float32([0, 0, -0.2, 0.3, 1, 1, 0.9, 1.4]), None, [1, 2, 9, 6]],
            coordinate_transformation_mode="tf_crop_and_resize",
            extrapolation_value=7.0,
            mode=mode,
        )


X = f(2, 5, 8)
IMAGE = f(1, 4, 6, 5)
PAST = [f(2, 2, 3, 4), f(2, 2, 3, 4)]
FLAGS = i32([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])
IDS = i32(RANDOM.integers(6, size=(2, 5)))
TABLES = [f(6, 8), f(7, 8), f(2, 8), f(8), f(8)]
PROJECTION = [X, f(8, 24), f(24)]

RUN = [
    *windows(),
    *resizes(),
    *(case(op, [X], version=11) for op in ("Softmax", "LogSoftmax", "Hardmax")),
    case("Softmax", [X], version=9, axis=0),
    case("Clip", [X], version=9, min=-0.5, max=0.25),
    case("Clip", [X], version=10, max=0.25),
    case("ReduceSum", [X], version=11, axes=[-1, 0], keepdims=0),
    case("ReduceMean", [X], version=13, axes=[1]),
    case("ReduceMean", [i32(X * 9)], version=13, axes=[1]),
    case("ReduceL2", [i32(X * 9)], version=13, axes=[1]),
    case("ReduceSumSquare", [i32(X * 9)], version=13, axes=[1]),
    case("Div", [i32(X * 9), i32([-3])]),
    case("Pow", [np.int64([3, 7]), np.float32([17, 9])]),
    case("BatchNormalization", [X, f(5), f(5), f(5), f(5) ** 2], version=9),
    case("GlobalLpPool", [IMAGE], p=1),
    case("GlobalLpPool", [IMAGE], p=2),
    case("LRN", [IMAGE], size=5, alpha=0.5),
    case("Gemm", [f(3, 4), f(5, 3), f(4, 1)], version=9, transA=1, transB=1, beta=2.0),
    case("Einsum", [f(2, 3, 4), f(4, 5), f(5)], equation="...j,jk,k"),
    *(case(op, [X * 20]) for op in ("Sinh", "Cosh", "Asinh", "Softplus")),
    case("SimplifiedLayerNormalization", [X, f(8)]),
    *(case(MS + op, [X]) for op in ("Gelu", "FastGelu", "QuickGelu")),
    *(case(MS + op, [X, f(8)]) for op in ("BiasGelu", "FastGelu")),
    case(MS + "SkipLayerNormalization", [X, f(5, 8), f(8), f(8), f(8)], [0, 3]),
    case(MS + "SkipLayerNormalization", [X, f(2, 5, 8), f(8)], epsilon=0.5),
    case(MS + "SkipSimplifiedLayerNormalization", [X, f(2, 5, 8), f(8), f(8)], [0, 3]),
    case(MS + "EmbedLayerNormalization", [IDS, IDS % 2, *TABLES, FLAGS], 2),
    case(MS + "EmbedLayerNormalization", [IDS, IDS % 2, *TABLES, None, 5 - IDS], 3),
    case(MS + "FusedMatMul", [X, f(2, 3, 8)], transB=1, alpha=0.5),
    case(MS + "FusedMatMul", [f(8, 2, 5), f(2, 8, 3)], transA=1, transBatchA=1),
    case(MS + "FusedMatMul", [f(2, 3, 4, 5), f(5, 2, 3, 6)], transBatchB=1),
    case(MS + "FusedGemm", [f(3, 4), f(4, 5), f(5)], activation="Relu"),
    case(
        MS + "FusedGemm",
        [f(3, 4), f(4, 5), f(5)],
        activation="LeakyRelu",
        activation_alpha=0.3,
    ),
    *(
        case(
            MS + "FusedConv",
            [IMAGE, f(3, 4, 1, 1), f(3), f(1, 3, 6, 5)],
            activation=name,
            activation_params=[0.25, 0.5],
        )
        for name in ("Clip", "HardSigmoid", "Tanh")
    ),
    case(MS + "Attention", PROJECTION, num_heads=2, unidirectional=1),
    case(MS + "Attention", [*PROJECTION, i32([5, 3])], num_heads=2),
    case(MS + "Attention", [*PROJECTION, FLAGS, None, f(1, 2, 5, 5)], num_heads=2),
    case(MS + "Attention", PROJECTION, num_heads=2, qkv_hidden_sizes=[6, 6, 12]),
    case(MS + "MultiHeadAttention", [X, f(2, 3, 8), f(2, 3, 6), f(22)], num_heads=2),
    case(MS + "MultiHeadAttention", [X, X, X, None, FLAGS], num_heads=2, scale=0.3),
    case(MS + "MultiHeadAttention", [X, *PAST], num_heads=2),
    case(
        MS + "MultiHeadAttention",
        [X, f(2, 5, 8), f(2, 5, 8), None, None, f(2, 1, 5, 8), *PAST],
        3,
        num_heads=2,
        unidirectional=1,
    ),
    case(MS + "RotaryEmbedding", [X, np.int64([2]), f(9, 2), f(9, 2)]),
    case(MS + "RotaryEmbedding", [X, np.int64(IDS), f(9, 2), f(9, 2)], interleaved=1),
    case(
        MS + "RotaryEmbedding",
        [f(2, 3, 5, 8), np.int64(IDS), f(9, 2), f(9, 2)],
        num_heads=3,
        rotary_embedding_dim=4,
    ),
]

Q = [np.float32(0.1), np.uint8(3)]
BYTES = u8(1, 4, 6, 5)
GROUPED = {"num_heads": 4, "kv_num_heads": 2}

MIDDLE = [np.float32(0.03), np.uint8(130)]
WIDE = [np.float32(0.37), np.uint8(100)]
UNIT = [np.float32(1 / 256), np.uint8(0)]
BIAS = i32([-4000, 7, 9000])


def low_bits():
    for bits in 2, 4, 8:
        shape = {"K": 40, "N": 70, "bits": bits, "block_size": 16}
        operands = [f(2, 5, 40), u8(70, 3, 2 * bits), f(70, 3)]
        for zeros in None, u8(70, -(-3 * bits // 8)), f(70, 3):
            if bits == 4 or zeros is None or zeros.dtype == np.uint8:
                yield case(MS + "MatMulNBits", [*operands, zeros, None, f(70)], **shape)
    gather = MS + "GatherBlockQuantized"
    for zeros in None, u8(6, 2):
        yield case(gather, [u8(6, 24), IDS, f(6, 3), zeros], block_size=16)
    yield case(gather, [u8(6, 32), IDS - 3, f(6, 2)], block_size=16, bits=8)


QUANTIZED = [
    case(MS + "QuantizeLinear", [X, *Q]),
    case(MS + "DequantizeLinear", [BYTES, *Q]),
    case(MS + "QLinearAdd", [u8(5), *Q, BYTES, *WIDE, *WIDE]),
    case(MS + "QLinearMul", [BYTES, *Q, u8(5), *Q, *WIDE]),
    case(MS + "QLinearSigmoid", [BYTES, *MIDDLE, *UNIT]),
    case(MS + "QLinearLeakyRelu", [BYTES, *MIDDLE, *Q]),
    *(
        case(MS + "QLinearSoftmax", [BYTES, *MIDDLE, *UNIT], opset=opset, axis=2)
        for opset in (11, 13)
    ),
    case(MS + "QLinearConcat", [np.array(Q[0]), Q[1], BYTES, *WIDE, BYTES, *Q], axis=1),
    case(MS + "QLinearWhere", [f(5) > 0, BYTES, *Q, BYTES, *Q, *Q]),
    case(MS + "NhwcMaxPool", [BYTES], kernel_shape=[2, 3]),
    *(
        case(MS + "QLinearGlobalAveragePool", [BYTES, *Q, *Q], channels_last=last)
        for last in (0, 1)
    ),
    case(
        MS + "QLinearAveragePool",
        [BYTES, *Q, *Q],
        kernel_shape=[2, 3],
        channels_last=1,
    ),
    case(
        MS + "QLinearConv",
        [BYTES, *MIDDLE, u8(3, 5, 2, 2), *MIDDLE, *WIDE, BIAS],
        channels_last=1,
    ),
    case(MS + "QGemm", [u8(3, 4), *Q, u8(3, 4), f(3) ** 2, u8(3), BIAS], transB=1),
    case(
        MS + "QGemm",
        [u8(4, 5), *MIDDLE, u8(4, 3), *MIDDLE, BIAS, *WIDE],
        transA=1,
        alpha=0.5,
    ),
    case(MS + "DynamicQuantizeMatMul", [X, u8(8, 3), f(3) ** 2, u8(3), f(3)]),
    case(
        MS + "MatMulIntegerToFloat",
        [BYTES, u8(5, 3), Q[0], f(3) ** 2, Q[1], u8(3), f(3)],
    ),
    case(
        MS + "QAttention",
        [
            u8(2, 5, 8),
            u8(8, 24),
            f(24),
            MIDDLE[0],
            f(24) / 99,
            FLAGS,
            MIDDLE[1],
            u8(24),
        ],
        num_heads=2,
    ),
    *low_bits(),
]

PLAN = [
    case("TopK", [X], 2, version=9, k=3),
    case("Resize", [BYTES, None, np.float32([1, 1, 2, 1.5])], mode="linear"),
    case("MaxRoiPool", [IMAGE, np.float32([[0, 0, 0, 3, 3]])], pooled_shape=[2, 3]),
    case(
        MS + "MatMulBnb4",
        [f(2, 32), u8(48), f(6)],
        K=32,
        N=3,
        block_size=16,
        quant_type=1,
    ),
    case(MS + "Attention", [*PROJECTION, None, f(2, 2, 2, 3, 4)], 2, num_heads=2),
    *(
        case(
            MS + "GroupQueryAttention",
            [*fresh, f(1, 2, room, 8), f(1, 2, room, 8), i32([3]), i32(4)],
            3,
            **GROUPED,
        )
        for room in (3, 9)
        for fresh in (
            [f(1, 1, 32), f(1, 1, 16), f(1, 1, 16)],
            [f(1, 1, 64), None, None],
        )
    ),
]


def classical():
    for x in f(5, 4), f(4):
        yield case(ML + "Scaler", [x.astype(np.int64)], offset=[0.0], scale=[2.0])
        yield case(ML + "Normalizer", [x], norm="L1")
        yield case(ML + "Binarizer", [x])
        yield case(ML + "Imputer", [x], imputed_value_floats=[1.0])
        yield case(ML + "ArrayFeatureExtractor", [x, np.array([[0, 2, 1]])])
        yield case(ML + "FeatureVectorizer", [x, x], inputdimensions=[4, 4])
        yield case(ML + "OneHotEncoder", [x], cats_int64s=[0, 1, 2])
        yield case(ML + "LabelEncoder", [x], keys_floats=[1.0], values_int64s=[2])
        yield case(ML + "LabelEncoder", [x], keys_floats=[1.0], values_floats=[2.0])
    x, row = f(5, 4), [1.0] * 4
    yield case(ML + "LinearRegressor", [x], coefficients=row * 3, targets=3)
    yield case(
        ML + "SVMRegressor", [x], coefficients=row, rho=[0.0], kernel_params=row[:3]
    )
    for classes, rows in (2, 1), (2, 2), (4, 4):
        labels = {"classlabels_ints": list(range(classes))}
        linear = {"coefficients": row * rows, "intercepts": [0.0] * rows}
        yield case(ML + "LinearClassifier", [x], 2, **labels, **linear)
        pairs = [0.5] * (classes * (classes - 1) // 2)
        for odds in {}, {"prob_a": pairs, "prob_b": pairs}:
            yield case(
                ML + "SVMClassifier",
                [x],
                2,
                coefficients=[1.0] * classes * (classes - 1),
                kernel_params=row[:3],
                rho=pairs,
                support_vectors=row * classes,
                vectors_per_class=[1] * classes,
                **labels,
                **odds,
            )


@pytest.mark.parametrize("node", RUN)
def test_runs(node, tmp_path):
    model = tmp_path / "m.onnx"
    check(model, save(model, *node), tmp_path)


@pytest.mark.parametrize("node", QUANTIZED)
def test_quantised_runs(node, tmp_path):
    model = tmp_path / "m.onnx"
    inputs = save(model, *node)
    (expected,) = session(model).run(None, inputs)
    if expected.dtype == np.float32:
        check(model, inputs, tmp_path)
        return
    plan(model, tmp_path)
    (y,) = run(tmp_path, inputs)
    assert (y.dtype, y.shape) == (expected.dtype, expected.shape)
    errors = np.abs(y.astype(int) - expected)
    assert errors.max() <= 1
    assert errors.mean() <= 0.1


@pytest.mark.parametrize("scales", [(2,), (2, 12)])
def test_quantised_lstm_differs_by_the_rounding_of_activations(scales, tmp_path):
    lists = [[np.abs(f(*scales)) / 300, np.full(scales, 128, np.uint8)] for _ in "wr"]
    operands = [
        X,
        u8(2, 8, 12),
        u8(2, 3, 12),
        f(2, 24),
        *[None] * 4,
        *lists[0],
        *lists[1],
    ]
    model, op = tmp_path / "m.onnx", MS + "DynamicQuantizeLSTM"
    attributes = {"hidden_size": 3, "direction": "bidirectional"}
    inputs = save(model, op, operands, 3, 21, attributes)
    plan(model, tmp_path)
    for y, wanted in zip(
        run(tmp_path, inputs), session(model).run(None, inputs), strict=True
    ):
        np.testing.assert_allclose(y, wanted, atol=0.03)


@pytest.mark.parametrize("node", [*PLAN, *classical()])
def test_is_planned(node, tmp_path):
    model = tmp_path / "m.onnx"
    inputs = save(model, *node)
    expected = session(model).run(None, inputs)
    report = plan(model, tmp_path)
    assert output_shapes(report) == [y.shape for y in expected]
    types = [port["dtype"] for port in report["entry_points"][0]["outputs"]]
    assert types == [y.dtype.name for y in expected]
