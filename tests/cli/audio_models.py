"""Quantised .tflite models of the recurrent and signal operators."""

import quantized_models
from quantized_models import OFF, ON, Network
from tflite_files import Scalar, flexbuffer


def variable(n, shape, dtype, *scheme):
    return n.graph.tensor(shape, dtype, variable=True, fields=n.scheme(*scheme))


def recurrent(dtype):
    """Each operator is applied twice with the same state, to stand for two calls."""
    n = Network(dtype)
    for major, scale, clip in ((OFF, 2**-11, 0.7), (ON, 2**-13, 0)):
        x, batch = n.input(2, 3, 5), 3 if major is ON else 2
        hidden = variable(n, [batch, 4], dtype, 2**-15 if dtype == "i16" else 2**-7)
        fresh = [n.parameters(x, [4, 5], per_channel=False) for _ in range(4)]
        operands = [weight for weight, _ in fresh]
        operands += [n.constant([4, 4], "i8", [0.01]) for _ in range(4)] + [-1] * 3
        operands += [bias for _, bias in fresh] + [-1, -1, hidden]
        operands += [variable(n, [batch, 4], "i16", scale, 0)] + [-1] * 4
        options = [Scalar("b", 4), Scalar("f", clip), 0, major]
        for _ in range(2):
            name = "UNIDIRECTIONAL_SEQUENCE_LSTM"
            n.op(name, [x, *operands], [2, 3, 4], options, n.like(hidden))
    if dtype == "i16":
        x = n.graph.input([30, 7], dtype, fields=n.scheme(3e-4))
        for name in ("LOGISTIC", "TANH", "SOFTMAX"):
            beta = [Scalar("f", 0.4)] * (name == "SOFTMAX")
            n.op(name, [x], None, beta, n.scheme(2**-15))
        n.op("BATCH_MATMUL", [x, x], [7, 7], [ON, OFF], n.scheme(0.04))
        return n
    for kept, scale, zero, unit in (("i8", 0.02, -9, 4e-3), ("i16", 1e-3, 0, 2e-5)):
        operands = [n.constant([6, 5], "i8", [3e-3]), n.constant([6, 4], kept, [unit])]
        operands.append(n.constant([3], "i32", [scale * unit]))
        operands.append(variable(n, [2, 24], kept, scale, zero))
        for _ in range(2):
            n.op("SVDF", [n.input(2, 5), *operands], [2, 3], [2])
    return n


def signal(n, name, inputs, *results, **options):
    """Each result is a shape and a type. Those of 16 bits are outputs."""
    outputs = [n.graph.tensor(*result) for result in results]
    n.graph.add("Signal" + name, inputs, outputs, fields={5: flexbuffer(options)})
    n.graph.outputs += [y for y in outputs if n.graph.tensors[y].dtype == "i16"]
    return outputs if len(outputs) > 1 else outputs[0]


def features():
    """The steps of a keyword model's front end."""
    n = Network("i16")

    def shorts(values):
        return n.graph.constant([len(values)], values, "i16")

    ramp = shorts(range(0, 900, 15))
    x = signal(n, "Window", [n.input(60), ramp], ([60], "i16"), shift=12)
    x, bits = signal(n, "FftAutoScale", [x], ([60], "i16"), ([], "i32"))
    x = signal(n, "Rfft", [x], ([66], "i16"), T=7, fft_length=64)
    signal(n, "Irfft", [x], ([64], "i16"), T=7, fft_length=64)
    x = signal(n, "Energy", [x], ([33], "u32"), start_index=1, end_index=31)
    lists = [
        range(0, 3000, 100),
        range(3000, 0, -100),
        range(1, 31, 3),
        range(0, 30, 3),
    ]
    lists = [x, *map(shorts, [*lists, [3] * 10])]
    x = signal(n, "FilterBank", lists, ([9], "u64"), num_channels=9)
    x = signal(n, "FilterBankSquareRoot", [x, bits], ([9], "u32"))
    options = {"smoothing": 409, "one_minus_smoothing": 15975, "smoothing_bits": 10}
    options |= {"alternate_smoothing": 983, "alternate_one_minus_smoothing": 15401}
    options |= {"min_signal_remaining": 819, "spectral_subtraction_bits": 14}
    options |= {"num_channels": 9, "clamping": 0}
    pair = [([9], "u32")] * 2
    pair = signal(n, "FilterBankSpectralSubtraction", [x], *pair, **options)
    gains = shorts([900 + int(n.rng.random() * 3000) for _ in range(125)])
    x = signal(n, "PCAN", [*pair, gains], ([9], "u32"), snr_shift=6)
    options = {"input_correction_bits": 3, "output_scale": 1600}
    signal(n, "FilterBankLog", [x], ([9], "i16"), **options)
    return n


def frames():
    n = Network("i16")
    x = signal(n, "Delay", [n.input(2, 12)], ([2, 12], "i16"), delay_length=3)
    results = ([2, 3, 7], "i16"), ([], "bool")
    x, _ = signal(n, "Framer", [x], *results, frame_size=7, frame_step=4, prefill=1)
    signal(n, "OverlapAdd", [x], ([2, 12], "i16"), T=7, frame_step=4)
    options = {"stacker_left_context": 2, "stacker_right_context": 0}
    options |= {"num_channels": 5, "stacker_step": 1}
    signal(n, "Stacker", [n.input(5)], ([15], "i16"), ([], "bool"), **options)
    return n


# All the models whose results are recorded.
MODELS = quantized_models.MODELS | {
    "recurrent": (lambda: recurrent("i8"), 0xFA85B24A),
    "recurrent of 16 bits": (lambda: recurrent("i16"), 0x34D57C69),
    "features": (features, 0xADD0D4B2),
    "frames": (frames, 0x1BB6305A),
}
