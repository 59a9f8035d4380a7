"""Programs with branches and loops, shared by the fixtures and the opt-in tests."""

import itertools

import torch
from torch import cond, nn
from torch._higher_order_ops.map import map as map_rows
from torch._higher_order_ops.scan import scan
from torch._higher_order_ops.while_loop import while_loop

# Every way through the programs below.
SIGNS = [torch.tensor(p) for p in itertools.product([1.0, -1.0], repeat=3)]


class Branching(nn.Module):
    """Calls `function(self, x, p)`: x is f32[4, 4], and p's three signs steer it."""

    def __init__(self, function):
        super().__init__()
        self.function = function
        self.first = nn.Linear(4, 4).requires_grad_(False)
        self.second = nn.Linear(4, 4).requires_grad_(False)
        self.register_buffer("total", torch.randn(4, 4))

    def forward(self, x, p):
        return self.function(self, x, p)


def in_a_row(self, x, p):
    y = cond(p[0] > 0, lambda a: a.sin().exp(), lambda a: a.cos() * 2, (x,))
    return cond(p[1] > 0, lambda a: (a @ a).tanh(), lambda a: a + x, (y,)) - y


def nested(self, x, p):
    kept = x * 3

    def outer(a):
        b = a.tanh()
        return cond(p[1] > 0, lambda c: c + kept, lambda c: (c @ b).abs(), (b,))

    def other(a):
        return cond(p[2] > 0, torch.neg, torch.exp, (a,)).softmax(0) + kept

    return cond(p[0] > 0, outer, other, (x + 1,))


def several_results(self, x, p):
    def yes(a):
        return a + 1, a.sum(0), a.argmax(1), a[:0] * 2

    def no(a):
        return torch.cat([a[2:], a[:2]]), a[1] * 2, a.argmin(0), a[4:].clone()

    whole, row, places, empty = cond(p[0] > 0, yes, no, (x,))
    return whole * row, places, empty


def views(self, x, p):
    def yes(a):
        return (a * 2).view(2, 8), (a + 1)[:2], a.clone(), a.exp().t().contiguous()

    def no(a):
        b = a.t().sin().t().contiguous()
        return b.view(2, 8) + 1, a[2:].cos(), b, (a @ a).t().t()

    return cond(p[0] > 0, yes, no, (x,))


def transposed(self, x, p):
    y = cond(p[0] > 0, lambda a: (a @ a).t(), lambda a: a.t() * 2, (x,))
    return y.t().view(-1) + 1


def weights_and_state(self, x, p):
    self.total.add_(x)
    y = cond(
        p[0] > 0,
        lambda a: self.first(a) + self.total,
        lambda a: self.second(a).relu() * self.total[0],
        (x,),
    )
    self.total.copy_(y)
    return y + 1, self.total


def mutated_result(self, x, p):
    y = cond(p[0] > 0, torch.clone, torch.neg, (x,))
    y[1:].mul_(2)
    return y, x + 1


def no_operands(self, x, p):
    return x + cond(p[0] > 0, lambda: torch.ones(4), lambda: torch.arange(4.0), ())


def item(self, x, p):
    flag = (p[0] > 0).item()
    p.neg_()
    return cond(flag, torch.sin, torch.cos, (x,)), p


def item_arithmetic(self, x, p):
    count, level = (p > 0).sum().item(), p[2].item()
    y = cond((count * 2 + 1) % 3 == 0, torch.sin, torch.cos, (x,))
    return cond((level > 0.5) & (count != 2), torch.neg, torch.exp, (y,))


def number_as_predicate(self, x, p):
    y = cond(p[:1].relu(), torch.sin, torch.cos, (x,))
    return cond((p[1] > 0).view(1, 1), torch.neg, torch.exp, (y,))


def rounded_item(self, x, p):
    count = (p > 0).sum().item()
    with torch.no_grad():
        y = cond(torch.sym_not((count - 2) // 2 < 0), torch.sin, torch.cos, (x,))
    y = cond(torch.sym_max(count, 1) / 2 > 0.75, torch.neg, torch.exp, (y,))
    return y, count


def writes_state(self, x, p):
    """PyTorch cannot decompose this one."""

    def yes(a):
        self.total.add_(a)
        return a * 2

    with torch.no_grad():
        return cond(p[0] > 0, yes, torch.cos, (x,)) + self.total, self.total


BRANCHES = [
    in_a_row,
    nested,
    several_results,
    views,
    transposed,
    weights_and_state,
    mutated_result,
    no_operands,
    item,
    item_arithmetic,
    number_as_predicate,
    rounded_item,
]


def by_size(x):
    """The predicate is a shape expression, and the arms' sizes are too."""
    return cond(x.shape[0] > 4, lambda a: a * a.shape[0], lambda a: a.cos() + 1, (x,))


def mapped(self, x, p):
    return map_rows(lambda row, b: (self.first(row).sin() + b, row.sum()), x, x[0] * 2)


def scanned(self, x, p):
    def step(carry, row):
        a, b = carry
        return (b + row, self.first(a).tanh()), a * b

    return scan(step, (x[0] * 2, x[1] + 1), x)


def branch_in_loop(self, x, p):
    def step(carry, row):
        y = cond(row.sum() * p[0] > 0, torch.sin, lambda a: a * row, (carry,))
        return y + 1, y.exp()

    return scan(step, x[0].cos(), x)


def loop_in_branch(self, x, p):
    def rows(a):
        return map_rows(lambda row: map_rows(lambda b: b.exp(), row).cumsum(0), a)

    return cond(p[1] > 0, rows, torch.neg, (x,)) + x


LOOPS = [mapped, scanned, branch_in_loop, loop_in_branch]


def looped(self, x, p):
    def step(i, a):
        return i + 1, (a @ x).tanh().repeat(64, 1).view(64, 4, 4).mean(0)

    return while_loop(lambda i, a: i < 3, step, (torch.tensor(0), x + 1))


def uneven(x, y):
    """The arms' sizes differ unless --dim makes them equal."""
    return cond(x.sum() > 0, lambda: x * 2, lambda: y + 1, ()).sum(0)


def uneven_by_size(x):
    return cond(x.shape[0] > 4, lambda a: a[:2] * 2, lambda a: a + 1, (x,)) * 3


def masked(x):
    """Two sizes depend on data, and a third shrinks as one of them grows."""
    count = (x[0] > 0).sum().item()
    torch._check(count >= 0)
    torch._check(count <= 16)
    return x[x > 0] * 2, torch.zeros(100 - count)
