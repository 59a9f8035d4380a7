"""Seeded random programs of views and mutations, against eager PyTorch."""

import random

import pytest
import torch
from harness import FORMS, check


def axis(x, n):
    return n % x.dim()


# Each takes a tensor of at least one axis and a random number.
DERIVATIONS = [
    lambda x, n: x.transpose(0, axis(x, n)),
    lambda x, n: x.movedim(axis(x, n), -1),
    lambda x, n: x[n % len(x) :],
    lambda x, n: x[..., ::2],
    lambda x, n: x.select(axis(x, n), -1) if x.dim() > 1 else x[None],
    lambda x, n: x.chunk(2, axis(x, n))[-1],
    lambda x, n: x.diagonal(0, 0, -1) if x.dim() > 1 else x[:, None],
    lambda x, n: x.reshape(-1),
    lambda x, n: x.reshape(x.shape[::-1]),
    lambda x, n: x.flatten(axis(x, n)),
    lambda x, n: x.contiguous(),
    lambda x, n: x.to(torch.float32),
    lambda x, n: x.clone(),
    lambda x, n: x * 0.5 + 1,
    lambda x, n: x.flip(axis(x, n)),
    lambda x, n: torch.cat([x, -x], axis(x, n)),
    lambda x, n: x.softmax(axis(x, n)),
]

# Each takes the tensor to change, and any other.
MUTATIONS = [
    lambda x, other: x.add_(1),
    lambda x, other: x.sin_(),
    lambda x, other: x.mul_(other.mean().cos()),
    lambda x, other: x[-1].fill_(0.25),
    lambda x, other: x[0].copy_(x[-1]),
    lambda x, other: x.copy_(x.flip(0)),
    lambda x, other: x.sub_(x.roll(1, -1)),
    lambda x, other: x.index_put_((torch.tensor([-1]),), other.amax()),
    lambda x, other: x.cumsum_(0),
]


class RandomProgram(torch.nn.Module):
    def __init__(self, seed):
        super().__init__()
        self.seed = seed
        self.register_buffer("state", torch.randn(4, 6))

    def forward(self, a, b):
        draw = random.Random(self.seed)
        tensors = [a, b, self.state]
        for _ in range(30):
            x = draw.choice(tensors[-6:] if draw.random() < 0.6 else tensors)
            if draw.random() < 0.35:
                draw.choice(MUTATIONS)(x, draw.choice(tensors))
            else:
                tensors.append(draw.choice(DERIVATIONS)(x, draw.randrange(60)))
        return draw.sample(tensors, 8), a, b, self.state


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("seed", range(40))
def test_random_program(seed, form, tmp_path):
    torch.manual_seed(seed)
    inputs = [torch.randn(2, 3, 4), torch.randn(5, 5)]
    check(RandomProgram(seed), inputs, form, tmp_path, 1e-4)
