"""TFLite Micro's whole tensor arena, and the models that it cannot run."""

import tflite_models as models
from harness import CommandTest
from int8_net import quantized
from tflite_files import Model, Scalar, flexbuffer


def single(name, *inputs, shape=(1, 8), options=(), fields=(), times=1, **result):
    """Each input is a function of the subgraph. The result is float by default."""
    model = Model()
    g = model.main
    operands = [make(g) for make in inputs]
    g.outputs = [g.tensor(list(shape), **result)]
    for _ in range(times):
        g.add(name, operands, g.outputs, options, fields)
    return model


def fed(dtype="f32", shape=(1, 8), **fields):
    return lambda g: g.input(list(shape), dtype, **fields)


def conv(channels, image="i8", weights="i8"):
    scales = quantized([0.5] * channels)

    def kernel(g):
        data = g.model.buffer({0: bytes(2 * channels)})
        return g.tensor([channels, 1, 1, 2], weights, data, fields=scales)

    return single(
        "CONV_2D",
        fed(image, (1, 1, 1, 2), scale=1),
        kernel,
        shape=(1, 1, 1, channels),
        options=[Scalar("b", 0), 1, 1],
        dtype=image,
        scale=1,
    )


def wide_conv():
    """Its zero points, which Prepare copies, outweigh the head."""
    return conv(500)


def batch_matmul():
    """The kernel keeps a transposed copy."""
    return single("BATCH_MATMUL", fed(), fed(shape=(8, 300)), shape=(1, 300))


def softmax_tables():
    result = {"dtype": "i16", "scale": 2**-15, "options": [Scalar("f", 1)]}
    return single("SOFTMAX", fed("i16", scale=0.01), times=3, **result)


def delay():
    options = {5: flexbuffer({"delay_length": 100})}
    x = fed("i16", (3, 8))
    return single("SignalDelay", x, shape=(3, 8), fields=options, dtype="i16")


def fourier():
    options = {5: flexbuffer({"fft_length": 256, "T": 0})}
    return single("SignalRfft", fed(), shape=(1, 258), fields=options)


def variable_in_head_and_tail():
    """The host takes another tensor's entry of the plan for the variable's."""
    model = models.whole(lambda g, x: x)
    model.subgraph().tensor([100], variable=True)
    return model.with_plan([-1, 32])


# The least arena, as a multiple of 16, of tflite-micro 0.dev20261023182759.
MEASURED = {
    models.chain: 2496,
    models.with_if: 4672,
    models.with_while: 4304,
    models.variables: 5248,
    models.resource_variables: 3536,
    models.large_scratch: 3216,
    models.int4_filter: 3776,
    models.rewritten_shapes: 5872,
    wide_conv: 9504,
    batch_matmul: 21392,
    softmax_tables: 7600,
    delay: 2496,
    fourier: 5760,
    variable_in_head_and_tail: 1552,
}


def with_tensor(change):
    model = models.chain()
    change(model.main)
    return model


def scratch_that_nothing_calls():
    model = models.chain()
    g = model.subgraph()
    operands = [g.input([1, 8]), g.constant([1], [1], "i32")]
    g.outputs = [g.op("MEAN", operands, [1, 1], models.KEEP_AXES)]
    return model


REFUSED = {
    "no CONV_2D from uint8, uint8 to uint8": conv(1, "u8", "u8"),
    "no CONV_2D from float32, int8 to float32": conv(1, "f32"),
    "no ADD from float32, int32 to float32": single("ADD", fed(), fed("i32")),
    "no ADD from float32 to float32 (operator 0 and 2 more)": single(
        "ADD", fed(), times=3
    ),
    "no CALL (": single("CALL", fed(), options=[1]),
    "no CONCATENATION of more than 10": single(
        "CONCATENATION", *[fed()] * 11, shape=(11, 8)
    ),
    "no CONCATENATION that changes the scale": single(
        "CONCATENATION", fed("i8", scale=1), dtype="i8", scale=2
    ),
    "no TRANSPOSE whose input 1 is not a constant": single(
        "TRANSPOSE", fed(), fed("i32", (2,))
    ),
    "no TANH for more than 6 axes": single("TANH", fed(shape=[1] * 7), shape=[1] * 7),
    "no SOFTMAX without a result in 256ths": single(
        "SOFTMAX", fed("i8", scale=1), dtype="i8", scale=1
    ),
    "no RELU with custom options": single("RELU", fed(), fields={5: b"x"}),
    "no RELU with intermediate tensors": single("RELU", fed(), fields={8: [0]}),
    "no RELU with an empty result": single("RELU", fed(shape=(2, 0)), shape=(2, 0)),
    "no ethos-u without an NPU": single("ethos-u", fed()),
    "scratch of MEAN in a subgraph that nothing calls": scratch_that_nothing_calls(),
    "weights that lie outside": with_tensor(
        lambda g: g.tensor([1], fields={10: Scalar("I", 1)})
    ),
    "sparse weights": with_tensor(lambda g: g.tensor([1], buffer=1, fields={6: {}})),
}
REFUSED["no CALL ("].subgraph()


class TensorArenaTest(CommandTest):
    def need(self, *files, target="x86-64"):
        paths = [self.tmp / f"{i}.tflite" for i in range(len(files))]
        for path, model in zip(paths, files, strict=True):
            path.write_bytes(model.file())
        (need,) = self.report("plan", *paths, "--target", target)["host_needs"]
        return need

    def parts(self, *files):
        return {part["name"]: part["bytes"] for part in self.need(*files)["parts"]}

    def test_is_what_the_host_takes(self):
        for build, least in MEASURED.items():
            with self.subTest(build.__name__):
                need = self.need(build())
                self.assertIn(need["bytes"] - least, (0, 16, 32))
                self.assertEqual(need["refusals"] + need["unknowns"], [])

    def test_channels_cost_the_same_with_narrow_pointers(self):
        wide, narrow = (self.need(conv(64), target=t) for t in ("x86-64", "mcu32"))
        self.assertLess(narrow["bytes"], wide["bytes"])
        for need in (wide, narrow):
            self.assertIn(
                ("channels", 512), [(p["name"], p["bytes"]) for p in need["parts"]]
            )

    def test_any_of_several_models_may_be_loaded_last(self):
        first, second = wide_conv(), softmax_tables()
        alone, both = self.parts(first), self.parts(first, second)
        self.assertEqual(self.parts(second, first), both)
        self.assertEqual(both["head"], alone["head"])
        self.assertAlmostEqual(both["set_up"], alone["set_up"], delta=16)
        tail = self.parts(second)["kernel_data"] + alone["kernel_data"]
        self.assertAlmostEqual(both["kernel_data"], tail, delta=32)

    def test_refusals_name_the_operator_and_the_cause(self):
        for says, model in REFUSED.items():
            with self.subTest(says):
                self.assertIn(says, " ".join(self.need(model)["refusals"]))

    def test_firmware_may_have_an_npu(self):
        need = self.need(single("ethos-u", fed()), target="cortex-m55")
        self.assertEqual(need["refusals"] + need["unknowns"], [])

    def test_custom_operators_that_we_cannot_read_are_unknown(self):
        for name in ("Mine", "SignalRfft"):
            need = self.need(single(name, fed(), fields={5: b"damaged"}))
            self.assertEqual(need["refusals"], [])
            self.assertIn(name, " ".join(need["unknowns"]))

    def test_the_gate_notices_an_unknown_operators_options(self):
        path = self.tmp / "model.tflite"
        check = ("check", path, "--baseline", self.tmp / "baseline.json")
        path.write_bytes(single("Mine", fed(), fields={5: b"a"}).file())
        self.call(*check, "--update")
        path.write_bytes(single("Mine", fed(), fields={5: b"b"}).file())
        self.call(*check, status=1, says=["'Mine'"])
