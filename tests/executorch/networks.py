"""Architectures to export. Their weights are random."""

import itertools

import torch
import torch.nn.functional as F
from torch import nn
from torch._higher_order_ops.map import map as map_rows
from torch._higher_order_ops.scan import scan


def conv_norm(inputs, outputs, kernel, stride=1, groups=1):
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, 1, groups, False)
    # The default scale fades to nothing over fifty layers, hiding corruption.
    nn.init.kaiming_normal_(conv.weight)
    return [conv, nn.BatchNorm2d(outputs)]


class Residual(nn.Module):
    def __init__(self, body, shortcut=()):
        super().__init__()
        self.body = nn.Sequential(*body)
        self.shortcut = nn.Sequential(*shortcut)

    def forward(self, x):
        return self.body(x) + self.shortcut(x)


def classifier(layers, width):
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 1000)]
    return nn.Sequential(*layers, *head)


def mobilenet_v2():
    layers, width = [*conv_norm(3, 32, 3, 2), nn.ReLU6()], 32
    stages = [(1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2)]
    stages += [(6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1)]
    for expansion, outputs, count, stride in stages:
        for block in range(count):
            inner = width * expansion
            body = [*conv_norm(width, inner, 1), nn.ReLU6()] if expansion > 1 else []
            body += conv_norm(inner, inner, 3, 1 if block else stride, inner)
            body += [nn.ReLU6(), *conv_norm(inner, outputs, 1)]
            layers += [Residual(body)] if block else body
            width = outputs
    return classifier([*layers, *conv_norm(width, 1280, 1), nn.ReLU6()], 1280)


def resnet18():
    layers, width = [*conv_norm(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
    for outputs in (64, 64, 128, 128, 256, 256, 512, 512):
        stride = outputs // width
        body = [*conv_norm(width, outputs, 3, stride), nn.ReLU()]
        body += conv_norm(outputs, outputs, 3)
        shortcut = conv_norm(width, outputs, 1, stride) if stride > 1 else []
        layers += [Residual(body, shortcut), nn.ReLU()]
        width = outputs
    return classifier(layers, width)


class LlamaLayer(nn.Module):
    def __init__(self, width, heads, length):
        super().__init__()
        self.heads = heads
        self.norms = nn.ModuleList(nn.RMSNorm(width, 1e-5) for _ in range(2))
        self.qkv = nn.ModuleList(nn.Linear(width, width, False) for _ in range(3))
        self.out = nn.Linear(width, width, False)
        self.gate = nn.Linear(width, 3 * width, False)
        self.up = nn.Linear(width, 3 * width, False)
        self.down = nn.Linear(3 * width, width, False)
        for name in ("keys", "values"):
            self.register_buffer(name, torch.zeros(1, heads, length, width // heads))

    def forward(self, x, positions, angles, mask):
        def rotate(t):
            a, b = t.chunk(2, -1)
            cos, sin = angles.cos(), angles.sin()
            return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)

        h = self.norms[0](x)
        q, k, v = (
            project(h).unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for project in self.qkv
        )
        self.keys[:, :, positions] = rotate(k)
        self.values[:, :, positions] = v
        scores = rotate(q) @ self.keys.transpose(2, 3) * q.shape[-1] ** -0.5
        h = torch.where(mask, scores, -1e30).softmax(-1) @ self.values
        x = x + self.out(h.transpose(1, 2).flatten(2))
        h = self.norms[1](x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


class Llama(nn.Module):
    def __init__(self, width=64, heads=4, length=64, words=256):
        super().__init__()
        self.length, self.pairs = length, width // heads // 2
        self.embed = nn.Embedding(words, width)
        self.layers = nn.ModuleList(LlamaLayer(width, heads, length) for _ in range(2))
        self.norm = nn.RMSNorm(width, 1e-5)
        self.head = nn.Linear(width, words, False)

    def forward(self, tokens, positions):
        angles = positions[:, None] * 1e4 ** (torch.arange(self.pairs) / -self.pairs)
        mask = torch.arange(self.length) <= positions[:, None]
        x = self.embed(tokens)
        for layer in self.layers:
            x = layer(x, positions, angles, mask)
        return self.head(self.norm(x))


class Mixed(nn.Module):
    """XNNPACK takes the linear layers and leaves cumsum between them."""

    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(32, 200), nn.Linear(200, 48)
        self.c, self.d = nn.Linear(48, 120), nn.Linear(120, 32)

    def forward(self, x):
        h = self.a(x).relu().cumsum(1)
        g = self.b(h)
        u, v = self.c(g).cumsum(1), g.sigmoid().cumsum(0)
        return self.d(u).cumsum(1) + x, v.view(-1).cumsum(0)


def widen(x, times):
    return x.repeat(1, times).sin().view(x.shape[0], times, -1).sum(1)


class TwoConds(nn.Module):
    def forward(self, x, p, q):
        early = x.cos()
        y = torch.cond(p, lambda t: widen(t, 4), lambda t: widen(t.exp(), 3), (x,))
        y = widen(y + early, 2)
        z = torch.cond(
            q,
            lambda a, b: widen(a, 2) * b,
            lambda a, b: a - widen(b, 5),
            (y, early),
        )
        return z, widen(z + y, 3)


class ChainedConds(nn.Module):
    """The host lays the second's first result on the result of the first."""

    def forward(self, x, p, q):
        y = torch.cond(p, lambda t: t.sin(), lambda t: t.cos(), (widen(x, 3),))
        z = torch.cond(q, lambda t: t.exp(), lambda t: t.tanh(), (y,))
        return widen(z + x, 2)


class NestedConds(nn.Module):
    def forward(self, x, p, q):
        def outer(t, q):
            h = t.exp()
            return torch.cond(q, lambda u: widen(u, 3), lambda u: u.cos(), (h,)) + h

        y = torch.cond(p, outer, lambda t, q: widen(t, 2), (x.view(16, 16), q))
        return widen(y * 2, 2)


class ClashingConds(nn.Module):
    """The host lets the second overwrite the first's result, which is needed."""

    def forward(self, x, p, q):
        y = torch.cond(p, lambda t: t.sin(), lambda t: t.cos(), (x,))
        return y + torch.cond(q, lambda t: t.exp(), lambda t: t.tanh(), (x,))


class Mapped(nn.Module):
    def forward(self, x):
        def row(r, shared):
            return widen((r + shared)[None], 6)[0].tanh()

        y = map_rows(row, widen(x, 2), x.sum(0))
        return widen(y, 3) + x


class Scanned(nn.Module):
    def forward(self, x):
        def step(carry, r):
            carry = widen((carry + r)[None], 5)[0]
            return carry, carry.cos() * r

        last, rows = scan(step, x.sum(0), widen(x, 2))
        return widen(rows, 3) + last


class Counter(nn.Module):
    """Each method touches `total`; `peek` only reads it, and through a view."""

    def __init__(self, method):
        super().__init__()
        self.method = method
        self.register_buffer("total", torch.ones(8, 32))

    def forward(self, x):
        if self.method == "peek":
            return widen(self.total.view(16, 16), 3).view(8, 32) + x
        if self.method == "reset":
            self.total.copy_(widen(x, 2))
            return widen(x.cos(), 5)
        self.total.add_(widen(x, 4))
        return widen(self.total, 2)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(32, 96), nn.Linear(32, 32)

    def forward(self, x):
        q, k, v = self.qkv(x).view(-1, 3, 4, 8).permute(1, 2, 0, 3).unbind()
        h = (q @ k.transpose(1, 2)).softmax(-1) @ v
        return self.out(h.transpose(0, 1).reshape(-1, 32)) + x


def mlp(widths=(256, 1000, 500, 10)):
    layers = []
    for inputs, outputs in itertools.pairwise(widths):
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


class Encoder(nn.Module):
    def __init__(self, width=256, heads=4):
        super().__init__()
        self.heads = heads
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        self.qkv = nn.ModuleList(nn.Linear(width, width) for _ in range(3))
        self.out = nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        h = self.norms[0](x)
        q, k, v = (
            project(h).unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for project in self.qkv
        )
        h = F.scaled_dot_product_attention(q, k, v)
        x = x + self.out(h.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norms[1](x))))


class UNet(nn.Module):
    """It grows by both kinds of transposed convolution, and by resizing."""

    def __init__(self):
        super().__init__()

        def stage(inputs, outputs):
            return nn.Sequential(*conv_norm(inputs, outputs, 3), nn.ReLU())

        self.down = nn.ModuleList([stage(3, 12), stage(12, 24), stage(24, 40)])
        self.bottom = stage(40, 80)
        self.grow = nn.ModuleList(
            [
                nn.ConvTranspose2d(80, 40, 2, 2),
                nn.Upsample(scale_factor=2, mode="bilinear"),
                nn.ConvTranspose2d(24, 12, 3, 2, 1, 1),
            ]
        )
        self.up = nn.ModuleList([stage(80, 24), stage(48, 24), stage(24, 12)])
        self.head = nn.ConvTranspose2d(12, 2, 3, 1, 1)

    def forward(self, x):
        skips = []
        for stage in self.down:
            skips.append(stage(x))
            x = F.max_pool2d(skips[-1], 2)
        x = self.bottom(x)
        for grow, stage in zip(self.grow, self.up, strict=True):
            x = stage(torch.cat([grow(x), skips.pop()], 1))
        return self.head(x).sigmoid()


class Assorted(nn.Module):
    """The operators of XNNPACK that the other networks leave out."""

    def __init__(self):
        super().__init__()
        self.grouped = nn.Conv2d(8, 20, 3, padding=2, dilation=2, groups=4)
        self.wide = nn.Conv2d(20, 20, 7, padding=3, groups=20)
        self.five = nn.Conv2d(20, 20, 5, 2, groups=20)
        self.slope = nn.PReLU(20)
        self.excite = nn.Conv2d(20, 20, 1)
        self.line = nn.Conv1d(20, 6, 5)

    def forward(self, x):
        x = F.hardswish(self.grouped(x))
        x = self.slope(self.five(F.pad(self.wide(x), (1, 2, 1, 2))))
        x = x * self.excite(x.mean((2, 3), keepdim=True)).sigmoid()
        x = F.avg_pool2d(F.leaky_relu(x), 3, 1, count_include_pad=False)
        x = self.line(x[:, :, 1:, 2:].flatten(2))
        return (x.abs().sqrt() / (x * x + 1)).softmax(-1)
