"""A small int8 .tflite with the layers of MobileNet and ResNet."""

import math
import random
import struct

from harness import write_npy
from tflite_files import Array, Model, Scalar

SHAPE = [1, 24, 14, 3]
SAME, RELU = Scalar("b", 0), Scalar("b", 1)


def quantized(scales, zero_point=0, axis=0):
    zero_points = [zero_point] * len(scales)
    return {4: {2: Array("f", scales), 3: Array("q", zero_points), 6: axis}}


def int8_net(seed):
    """Its outputs are its last image, in which any wrong bit shows, and ten shares."""
    draw = random.Random(seed)
    model = Model()
    g = model.main

    def result():
        return {"dtype": "i8", "fields": quantized([0.05], draw.randint(-90, -10))}

    def parameters(shape, axis):
        count = shape[axis]
        size = 0.02 / math.sqrt(math.prod(shape) / count)
        scales = [size * draw.uniform(0.5, 1.5) for _ in range(count)]
        values = [draw.randint(-127, 127) for _ in range(math.prod(shape))]
        weight = g.constant(shape, values, "i8")
        g.tensors[weight].fields = quantized(scales, axis=axis)
        bias = g.constant([count], [draw.randint(-999, 999) for _ in scales], "i32")
        g.tensors[bias].fields = quantized([0.05 * scale for scale in scales])
        return [weight, bias]

    def conv(x, outputs, taps, stride=1, depthwise=False):
        _, height, width, inputs = g.tensors[x].shape
        shape = [1, -(-height // stride), -(-width // stride), outputs]
        if depthwise:
            name, options = "DEPTHWISE_CONV_2D", [SAME, stride, stride, 1, RELU]
            given = parameters([1, taps, taps, outputs], 3)
        else:
            name, options = "CONV_2D", [SAME, stride, stride, RELU]
            given = parameters([outputs, taps, taps, inputs], 0)
        return g.op(name, [x, *given], shape, options, **result())

    x = conv(g.input(SHAPE, **result()), 18, 3)
    branch = conv(conv(conv(x, 36, 1), 36, 3, depthwise=True), 18, 1)
    x = conv(g.op("ADD", [x, branch], **result()), 18, 5, 2, depthwise=True)
    image = conv(x, 9, 3, 2)
    same = {"dtype": "i8", "fields": g.tensors[image].fields}
    x = g.op("AVERAGE_POOL_2D", [image], [1, 1, 1, 9], [SAME, 4, 6, 4, 6], **same)
    x = g.op("FULLY_CONNECTED", [x, *parameters([10, 9], 0)], [1, 10], **result())
    shares = {"dtype": "i8", "fields": quantized([1 / 256], -128)}
    g.outputs = [image, g.op("SOFTMAX", [x], options=[Scalar("f", 1.0)], **shares)]
    return model.file()


def write_case(folder, seed):
    """Writes netSEED.tflite and its input, and gives the two paths and those bytes."""
    model, given = folder / f"net{seed}.tflite", folder / f"net{seed}.npy"
    model.write_bytes(int8_net(seed))
    draw = random.Random(seed)
    values = [draw.randint(-128, 127) for _ in range(math.prod(SHAPE))]
    write_npy(given, "|i1", SHAPE, values)
    return model, given, struct.pack(f"{len(values)}b", *values)
