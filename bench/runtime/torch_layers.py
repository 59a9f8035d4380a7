"""Times the layers of cpu_bench in PyTorch eager, in milliseconds."""

import timeit
from collections.abc import Callable
from typing import Any

import torch  # type: ignore[import-not-found]

F = torch.nn.functional
Layer = Callable[[], Any]


def full(*shape: int, dtype: Any = torch.float32) -> Any:
    return torch.full(shape, 0.0115, dtype=dtype)


def linear(m: int, n: int, k: int, dtype: Any = torch.float32) -> Layer:
    operands = [full(*shape, dtype=dtype) for shape in ((m, k), (n, k), (n,))]
    return lambda: F.linear(*operands)


def conv(
    inputs: int, outputs: int, side: int, taps: int, stride: int, groups: int = 1
) -> Layer:
    x = full(1, inputs, side, side)
    weight = full(outputs, inputs // groups, taps, taps)
    return lambda: F.conv2d(x, weight, None, stride, taps // 2, 1, groups)


def main() -> None:
    heads, scores = full(1, 12, 1024, 64), full(12, 128, 128)
    hidden, wide, other = full(128, 768), full(128, 3072), full(128, 3072)
    image, channel, feature = full(1, 64, 112, 112), full(64), full(768)
    layers: dict[str, Layer] = {
        "linear": linear(128, 3072, 768),
        "linear_one_token": linear(1, 3072, 768),
        "linear_bf16": linear(128, 3072, 768, torch.bfloat16),
        "attention": lambda: F.scaled_dot_product_attention(
            heads, heads, heads, is_causal=True
        ),
        "conv7x7_stem": conv(3, 64, 224, 7, 2),
        "conv3x3_56": conv(64, 64, 56, 3, 1),
        "conv3x3_7": conv(512, 512, 7, 3, 1),
        "conv1x1_28": conv(512, 128, 28, 1, 1),
        "depthwise_56": conv(144, 144, 56, 3, 1, 144),
        "depthwise_112_stride2": conv(96, 96, 112, 3, 2, 96),
        "max_pool": lambda: F.max_pool2d(image, 3, 2, 1),
        "batch_norm": lambda: F.batch_norm(image, *[channel] * 4),
        "layer_norm": lambda: F.layer_norm(hidden, (768,), feature, feature),
        "softmax": lambda: scores.softmax(-1),
        "gelu": lambda: F.gelu(wide),
        "add": lambda: wide + other,
    }
    for name, layer in layers.items():
        print(f"{name:24}{1e3 * min(timeit.repeat(layer, number=1, repeat=20)):.3f}")


if __name__ == "__main__":
    main()
