"""Quantised ONNX and PyTorch models, against their own float simulation."""

import math
import random
import struct

from aten_writer import FLOAT, Name, aten, write_pt2
from onnx_writer import (
    F8,
    F32,
    I8,
    I32,
    INT4,
    OnnxTest,
    external,
    field,
    graph,
    header,
    info,
    ints,
    node,
    tensor,
)

U8, U16 = 2, 4
CODES = {F32: "f", I8: "b", U8: "B", U16: "H", I32: "i"}
RANGES = {I8: (-128, 127), U8: (0, 255), INT4: (-8, 7)}
IMAGE = [1, 4, 12, 12]
STEP = 0.05


class Net:
    """A graph in the QDQ format, with seeded weights."""

    def __init__(self, activations=U8, weights=I8, shape=IMAGE, step=STEP):
        self.random = random.Random(0)
        self.activations, self.weights, self.shape = activations, weights, shape
        self.nodes, self.constants, self.step = [], [], step

    def constant(self, dtype, shape, values):
        name = f"c{len(self.constants)}"
        if dtype == INT4:
            halves = zip(values[::2], [*values[1::2], 0], strict=False)
            raw = bytes(low & 15 | (high & 15) << 4 for low, high in halves)
        else:
            raw = struct.pack(f"<{len(values)}{CODES[dtype]}", *values)
        self.constants.append(header(name, dtype, shape) + field(9, raw))
        return name

    def op(self, name, *inputs, **attributes):
        result = f"t{len(self.nodes)}"
        self.nodes.append(node(name, " ".join(inputs), result, **attributes))
        return result

    def integers(self, *values):
        self.constants.append(ints(f"c{len(self.constants)}", *values))
        return f"c{len(self.constants) - 1}"

    def rounded(self, x, steps=1.0):
        zero = {U8: 120, I8: -5, U16: 30000, INT4: 1}[self.activations]
        pair = (
            self.constant(F32, [], [self.step * steps]),
            self.constant(self.activations, [], [zero]),
        )
        return self.op("DequantizeLinear", self.op("QuantizeLinear", x, *pair), *pair)

    def weight(self, *shape, axis=0):
        low, high = RANGES[self.weights]
        count, lists = math.prod(shape), [shape[axis]]
        unit = 2 / (high - low) / (count / shape[axis]) ** 0.5
        draws = range(shape[axis])
        middle = (low + high + 1) // 2
        return self.op(
            "DequantizeLinear",
            self.constant(
                self.weights, shape, self.random.choices(range(low, high + 1), k=count)
            ),
            self.constant(F32, lists, [unit * (1 + i % 3) for i in draws]),
            self.constant(self.weights, lists, [middle + i % 2 for i in draws]),
            axis=axis,
        )

    def bias(self, count, size=0.5):
        values = [self.random.uniform(-size, size) for _ in range(count)]
        return self.constant(F32, [count], values)

    def conv(self, x, outputs=8, inputs=4, **attributes):
        weight = self.weight(outputs, inputs, 3, 3)
        return self.op("Conv", x, weight, self.bias(outputs), **attributes)

    def graph(self, y):
        return graph([info("x", self.shape)], self.nodes, y, self.constants)

    def sample(self):
        values = [self.random.gauss(0, 1) for _ in range(math.prod(self.shape))]
        return F32, self.shape, values


def clipped(net, x):
    bounds = (net.constant(F32, [], [bound]) for bound in (-0.3, 1.1))
    return net.op("Clip", net.conv(x, pads=[1, 0, 2, 1], strides=[2, 1]), *bounds)


def padded(net, x):
    pads = net.integers(0, 0, 1, 2, 0, 0, 0, 1)
    return net.op("Pad", x, pads, net.constant(F32, [], [0.7]))


def upsampled(net, x):
    scales = net.constant(F32, [4], [1, 1, 1.5, 2])
    return net.op("Resize", net.op("Relu", net.conv(x)), "-", scales)


def pooled(kind, **attributes):
    return lambda net, x: net.op(kind, x, kernel_shape=[3, 2], **attributes)


def normalized(net, x, count=8):
    lists = net.bias(count, 2), net.bias(count), net.bias(count)
    variances = net.constant(F32, [count], [0.5 + i % 8 for i in range(count)])
    return net.op("BatchNormalization", x, *lists, variances)


def other(net, x):
    return net.rounded(net.op("Transpose", x, perm=[0, 1, 3, 2]), 1.7)


# Each takes a dequantised image, and its result is quantised.
OPERATORS = {
    "conv": clipped,
    "depthwise": lambda net, x: net.conv(x, 8, 1, group=4, pads=[1] * 4),
    "transposed": lambda net, x: net.op(
        "ConvTranspose", x, net.weight(4, 6, 2, 3, axis=1), net.bias(6), strides=[2, 2]
    ),
    "matmul": lambda net, x: net.op("MatMul", x, net.weight(12, 10, axis=1)),
    "weight_first": lambda net, x: net.op("MatMul", net.weight(10, 12), x),
    "gemm": lambda net, x: net.op(
        "Gemm",
        net.op("Flatten", x, axis=3),
        net.weight(10, 12),
        net.bias(10),
        transB=1,
        alpha=0.5,
        beta=2.0,
    ),
    "batch_norm": lambda net, x: normalized(net, x, 4),
    "conv_norm": lambda net, x: net.op(
        "Mul", net.constant(F32, [], [1.5]), normalized(net, net.conv(x))
    ),
    "linear": lambda net, x: net.op(
        "Add", net.op("MatMul", x, net.weight(12, 10, axis=1)), net.bias(10)
    ),
    "add": lambda net, x: net.op("Relu", net.op("Add", x, other(net, x))),
    "sub": lambda net, x: net.op("Sub", x, other(net, x)),
    "mul": lambda net, x: net.op("Mul", x, other(net, x)),
    "silu": lambda net, x: net.op("Mul", x, net.rounded(net.op("Sigmoid", x), 0.2)),
    "concat": lambda net, x: net.op(
        "Concat", x, other(net, x), net.conv(x, pads=[1] * 4), axis=1
    ),
    "pad": padded,
    "resize": upsampled,
    "max_pool": pooled("MaxPool", pads=[1] * 4),
    "average": pooled("AveragePool", pads=[1] * 4, count_include_pad=1),
}


class QuantizedTest(OnnxTest):
    def compare(self, net, y, tolerance, flags=()):
        """Returns the share of the outputs that differ from the simulation's."""
        source, x = net.graph(y), net.sample()
        (wanted,) = self.outputs(source, x, flags=["--as-given"])
        (found,) = self.outputs(source, x, flags=flags)
        self.assertGreater(len(set(wanted)), 3)
        errors = [abs(a - b) for a, b in zip(found, wanted, strict=True)]
        self.assertLessEqual(max(errors), tolerance)
        return sum(error > 0 for error in errors) / len(errors)

    def test_each_operator_is_an_integer_one(self):
        types = [(U8, I8), (I8, U8), (I8, INT4), (U16, I8)]
        for i, (name, operator) in enumerate(OPERATORS.items()):
            with self.subTest(name):
                net = Net(*types[i % 4 if i > 3 else i % 3])
                y = net.rounded(operator(net, net.rounded("x")), 1.3)
                self.assertLess(self.compare(net, y, 1.31 * STEP), 0.05)
                rewrites = self.report("plan", self.tmp / "model.onnx")["rewrites"]
                self.assertIn("integer_fusion", str(rewrites))

    def test_no_float_image_is_left(self):
        for target in "cpu", "cortex-m4":
            net = Net()
            x = net.conv(net.rounded("x"), 64, pads=[1] * 4)
            for _ in range(2):
                x = net.rounded(net.op("Relu", normalized(net, x, 64)))
            for name in "silu", "add", "max_pool":
                x = net.rounded(OPERATORS[name](net, x), 1.1)
            y = net.op("GlobalAveragePool", x)
            self.compare(net, y, STEP / 10, ["--target", target])
            report = self.report("plan", self.tmp / "model.onnx", "--target", target)
            self.assertLess(report["arena_bytes"], 4 * 64 * 12 * 12)

    def test_scales_along_a_transposed_weight_s_inputs_are_not_its_output_s(self):
        net = Net()
        values = net.constant(I8, [4, 1, 2, 2], range(-80, 80, 10))
        scales = net.constant(F32, [4], [0.001, 0.01, 0.02, 0.005])
        weight = net.op("DequantizeLinear", values, scales, axis=0)
        y = net.op("ConvTranspose", net.rounded("x"), weight)
        self.compare(net, net.rounded(net.op("Add", y, net.bias(1))), 1.01 * STEP)

    def test_a_header_has_one_step_for_a_quantised_operator(self):
        net = Net()
        pair = net.constant(F32, [], [STEP]), net.constant(U8, [], [120])
        weight = net.constant(U8, [4, 4, 1, 1], range(16))
        x = net.op("QuantizeLinear", "x", *pair)
        y = net.op("QLinearConv", x, *pair, weight, *pair, *pair)
        model = self.save(net.graph(y))
        for flags in (["--target", "cortex-m4"], []):
            report = self.report("plan", model, "--header", "m.h", *flags)
            self.assertEqual((self.tmp / "m.h").read_text().count('"QLinearConv"'), 1)
        self.assertEqual(report["arena_bytes"], (4 + 1) * math.prod(IMAGE))

    def test_a_product_may_give_floats(self):
        net = Net()
        self.compare(net, net.conv(net.rounded("x")), 1e-5)

    def test_a_bias_that_no_sum_holds_stays_a_float(self):
        net = Net(step=1e-9)
        self.compare(net, net.rounded(net.conv(net.rounded("x")), 1e7), 0.011)

    def test_dynamic_products_are_exact(self):
        for name, shape, attributes in [
            ("MatMulInteger", [12, 5], {}),
            ("ConvInteger", [6, 2, 3, 3], {"pads": [1, 2, 0, 1], "group": 2}),
        ]:
            net = Net()
            net.nodes.append(node("DynamicQuantizeLinear", "x", "q scale zero"))
            values = net.random.choices(range(256), k=math.prod(shape))
            weight = net.constant(U8, shape, values)
            zero = net.constant(U8, [], [99])
            y = net.op(name, "q", weight, "zero", zero, **attributes)
            self.compare(net, y, 0)
            rewrites = self.report("plan", self.tmp / "model.onnx")["rewrites"]
            self.assertIn("integer_fusion", str(rewrites))

    def test_quantising_rounds_halves_to_even_and_saturates(self):
        net = Net(shape=[6], step=0.5)
        x = F32, [6], [0.25, 0.75, -1.25, 1.3, 99, -99]
        self.assertEqual(
            self.outputs(net.graph(net.rounded("x")), x), [[0, 1, -1, 1.5, 67.5, -60]]
        )

    def test_four_bits_are_packed_and_unpacked(self):
        net = Net(INT4, shape=[5], step=0.5)
        x = F32, [5], [0.5, -1, 99, -99, 2]
        found = self.outputs(net.graph(net.rounded("x")), x)
        self.assertEqual(found, [[0.5, -1, 3, -4.5, 2]])

    def test_four_bits_are_made_without_a_wider_copy(self):
        net = Net(INT4, shape=[1001])
        pair = net.constant(F32, [], [0.5]), net.constant(INT4, [], [-3])
        model = self.save(net.graph(net.op("QuantizeLinear", "x", *pair)))
        report = self.report("plan", model, "--as-given", "--alignment", "1")
        self.assertEqual(report["lower_bound_bytes"], 4 * 1001 + 501)

    def test_blocks_have_their_own_scales(self):
        net = Net(shape=[5])
        values = net.constant(INT4, [5], [-8, 7, 1, -2, 3])
        scales = net.constant(F32, [3], [1, 10, 100])
        weight = net.op("DequantizeLinear", values, scales, axis=0, block_size=2)
        found = self.outputs(net.graph(net.op("Mul", "x", weight)), (F32, [5], [1] * 5))
        self.assertEqual(found, [[-8, 7, 10, -20, 300]])

    def test_few_bits_stay_few(self):
        depth, outputs = 512, 512
        net = Net(shape=[depth])
        blob = net.constant(U8, [outputs, 16, 16], [0x9A] * (depth * outputs // 2))
        scales = net.constant(
            F32, [outputs, 16], [i // 16 for i in range(outputs * 16)]
        )
        y = net.op(
            "com.microsoft.MatMulNBits",
            "x",
            blob,
            scales,
            K=depth,
            N=outputs,
            block_size=32,
        )
        (found,) = self.outputs(net.graph(y), (F32, [depth], [1, 10] * (depth // 2)))
        self.assertEqual(found, [(2 + 10) * depth // 2 * i for i in range(outputs)])
        report = self.report("plan", self.tmp / "model.onnx")
        self.assertLess(report["weight_bytes"], depth * outputs * 0.7)
        self.assertLess(report["arena_bytes"], depth * outputs * 2)

    def test_a_plan_takes_no_weights_with_other_scales(self):
        def added(step):
            net = Net(step=step)
            x = net.rounded(net.op("Add", "x", net.bias(12)))
            return net.graph(net.rounded(OPERATORS["sub"](net, x)))

        self.outputs(added(STEP), Net().sample())
        self.call("plan", self.save(added(2 * STEP)), "--weights-out", "other.mweights")
        arguments = self.plan, "--weights", "other.mweights", "--input", "0.npy"
        self.call("run", *arguments, "--output-dir", self.out, status=2)

    def test_a_model_without_data_has_its_size(self):
        net = Net()
        source = net.graph(net.rounded(clipped(net, net.rounded("x"))))
        whole = self.report("plan", self.save(source))
        net.constants[0] = external("c0", [], location="absent.bin")
        path = self.save(net.graph(f"t{len(net.nodes) - 1}"))
        self.assertEqual(self.report("plan", path)["arena_bytes"], whole["arena_bytes"])
        self.call(
            "plan", path, "--weights-out", self.weights, status=2, says=["absent"]
        )

    def test_a_scheme_that_does_not_run_is_named(self):
        source = graph(
            [info("x", [4], F8)],
            [node("DequantizeLinear", "x s", "y")],
            "y",
            [tensor("s", F32, [], [2])],
        )
        says = ["DequantizeLinear on float8_e4m3fn does not run", "QDQ"]
        self.call("plan", self.save(source), says=says)

    def test_pt2e(self):
        def step(op, result, x, scale):
            arguments = {
                "scale": scale,
                "zero_point": 1,
                "quant_min": -9,
                "quant_max": 9,
            }
            target = f"torch.ops.quantized_decomposed.{op}_per_tensor.default"
            return {**aten(op, result, input=Name(x), **arguments), "target": target}

        nodes = [
            step("quantize", "q", "x", 0.5),
            step("dequantize", "a", "q", 0.5),
            aten("mul.Tensor", "b", self=Name("a"), other=Name("a")),
            step("quantize", "r", "b", 2.0),
            step("dequantize", "y", "r", 2.0),
        ]
        tensors = {name: (2 if name in "qr" else FLOAT, [4]) for name in "xqabry"}
        path = write_pt2(self.tmp / "m.pt2", ["x"], nodes, "y", tensors)
        found = self.outputs(path, (F32, [4], [1.6, -2.4, 30, -30]))
        self.assertEqual(found, [[2, 6, 16, 16]])
        self.assertIn("integer_fusion", str(self.report("plan", path)["rewrites"]))


class ExactNet(Net):
    """Its scales are powers of two, so the simulation's floats are exact."""

    def weight(self, *shape, axis=0):
        count = shape[axis]
        values = self.random.choices(range(-8, 8), k=math.prod(shape))
        scales = self.random.choices([1 / 16, 1 / 32], k=count)
        dtype = self.random.choice([I8, INT4])
        return self.op(
            "DequantizeLinear",
            self.constant(dtype, shape, values),
            self.constant(F32, [count], scales),
            self.constant(dtype, [count], self.random.choices([0, 1], k=count)),
            axis=axis,
        )

    def bias(self, count, size=0.5):
        return self.constant(F32, [count], self.random.choices([-1, 0.5, 0], k=count))

    def branch(self, x, y):
        arms = []
        for source in x, y:
            start = len(self.nodes)
            result = self.rounded(self.op("Relu", self.conv(source, 4, pads=[1] * 4)))
            arms.append(graph([], self.nodes[start:], result))
            self.nodes[start:] = [b""] * (len(self.nodes) - start)
        most = self.op("ReduceMax", x, keepdims=0)
        condition = self.op("Greater", most, self.constant(F32, [], [2]))
        return self.op("If", condition, then_branch=arms[0], else_branch=arms[1])

    def grow(self, x, y):
        """An image of the same shape, from one or both."""
        op, numbers = self.op, self.integers

        def cut(wide, axis):
            start = self.random.randrange(3)
            bounds = numbers(start), numbers(start + self.shape[axis])
            return op("Slice", wide, *bounds, numbers(axis))

        def turned():
            return op("Transpose", x, perm=[0, 2, 3, 1])

        def doubled():
            return op("Resize", x, "-", self.constant(F32, [4], [1, 1, 2, 2]))

        halving = {"kernel_shape": [2, 2], "strides": [2, 2]}
        return self.random.choice(
            [
                lambda: self.conv(x, 4, pads=[1] * 4),
                lambda: self.conv(x, 4, 1, group=4, pads=[0, 2, 2, 0]),
                lambda: self.conv(op("Pad", x, numbers(0, 0, 1, 2, 0, 0, 1, 0)), 4),
                lambda: self.conv(op("Concat", x, y, axis=1), 4, 8, pads=[1] * 4),
                lambda: op("MatMul", x, self.weight(6, 6, axis=1)),
                lambda: op(self.random.choice(["Add", "Sub", "Max"]), x, y),
                lambda: op("Add", x, self.bias(6)),
                lambda: op("Mul", x, self.constant(F32, [], [-0.5])),
                lambda: op(self.random.choice(["Relu", "Abs", "Neg"]), x),
                lambda: op("MaxPool", x, kernel_shape=[3, 3], pads=[1] * 4),
                lambda: op("AveragePool", doubled(), **halving),
                lambda: op("Reshape", turned(), numbers(*self.shape)),
                lambda: op("Transpose", x, perm=[0, 1, 3, 2]),
                lambda: cut(op("Concat", x, y, axis=2), 2),
                lambda: cut(cut(doubled(), 2), 3),
                lambda: op("Add", x, op("GlobalMaxPool", y)),
                lambda: self.branch(x, y),
            ]
        )()


class RandomQuantizedTest(OnnxTest):
    def test_random_graphs_give_the_simulations_bits(self):
        for seed in range(24):
            net = ExactNet([U8, I8][seed % 2], shape=[1, 4, 6, 6], step=1 / 16)
            draw = net.random = random.Random(seed)
            images = [net.rounded("x")]
            for _ in range(draw.randrange(3, 9)):
                y = net.grow(draw.choice(images[-2:]), draw.choice(images))
                if draw.random() < 0.7:
                    y = net.rounded(y, draw.choice([1, 1, 2]))
                images.append(y)
            net.nodes = [each for each in net.nodes if each]
            source = net.graph(
                " ".join(dict.fromkeys([images[-1], draw.choice(images)]))
            )
            x = net.sample()
            flags = draw.choice([[], ["--arena-budget=min"], ["--target=cortex-m4"]])
            with self.subTest(seed=seed):
                wanted = self.outputs(source, x, flags=["--as-given"])
                self.assertEqual(self.outputs(source, x, flags=flags), wanted)
