"""A training step's backward operators, against finite differences."""

import itertools
import math
import random
import sys

from harness import ROOT, CommandTest, numbered, read_npy, write_npy

sys.path.append(str(ROOT / "examples"))
from pt2_writer import DType, Graph

F32 = DType.FLOAT32
VOCABULARY, WIDTH, LAYERS, ROWS = 5, 4, 6, 64
IGNORED = 3


def write_step(path, weights):
    """An embedding, SiLU layers, and the cross entropy of each next token."""
    graph = Graph("Step", __file__, meta=False)
    table, *layers = (
        graph.parameter(f"w{i}", (len(values) // WIDTH, WIDTH), values.__getitem__)
        for i, values in enumerate(weights)
    )

    def like(op, x, **arguments):
        return graph.call(op, F32, x.shape, **arguments)

    tokens = graph.input("tokens", DType.INT64, (ROWS + 1,))
    ids = graph.slice(tokens, 0, 0, ROWS)
    x = graph.call("embedding", F32, (ROWS, WIDTH), weight=table, indices=ids)
    saved = []
    for layer in layers:
        z = graph.matmul(x, layer)
        saved.append((layer, x, z))
        x = graph.map("silu", z)
    scores = graph.map("_log_softmax", x, dim=1, half_to_float=False)
    target = graph.slice(tokens, 0, 1, ROWS + 1)
    options = {
        "self": scores,
        "target": target,
        "reduction": 2,
        "ignore_index": IGNORED,
    }
    loss = graph.call("nll_loss", F32, (), **options)

    one = graph.map("ones_like", loss)
    g = like("nll_loss_backward", x, grad_output=one, **options, total_weight=one)
    g = like("_log_softmax_backward_data", x, grad_output=g, output=scores, dim=1)
    gradients = []
    for layer, x, z in reversed(saved):
        g = like("silu_backward", z, grad_output=g, self=z)
        gradients.insert(0, graph.matmul(graph.permute(x, 1, 0), g))
        g = graph.matmul(g, graph.permute(layer, 1, 0))
    options = {"num_weights": VOCABULARY, "padding_idx": -1}
    g = like("embedding_dense_backward", table, grad_output=g, indices=ids, **options)
    parts = [graph.view(y, math.prod(y.shape)) for y in (loss, g, *gradients)]
    graph.save(path, tokens, graph.cat(parts, 0))


def loss_of(weights, tokens):
    def scores(token):
        x = weights[0][token * WIDTH :][:WIDTH]
        for layer in weights[1:]:
            columns = (zip(x, layer[j::WIDTH], strict=True) for j in range(WIDTH))
            sums = (sum(a * b for a, b in column) for column in columns)
            x = [z / (1 + math.exp(-z)) for z in sums]
        return [z - math.log(sum(map(math.exp, x))) for z in x]

    rows = [scores(token) for token in range(VOCABULARY)]
    pairs = itertools.pairwise(tokens)
    return -sum(rows[token][target] for token, target in pairs if target != IGNORED)


def gradients_of(weights, tokens, step=1e-6):
    for values in weights:
        for i, value in enumerate(values):
            values[i] = value + step
            above = loss_of(weights, tokens)
            values[i] = value - step
            below = loss_of(weights, tokens)
            values[i] = value
            yield (above - below) / (2 * step)


class TrainingTest(CommandTest):
    def setUp(self):
        super().setUp()
        draw = random.Random(0)
        weights = [
            [draw.uniform(-1.3, 1.3) for _ in range(rows * WIDTH)]
            for rows in (VOCABULARY, *[WIDTH] * LAYERS)
        ]
        tokens = [VOCABULARY - 1, *(draw.randrange(WIDTH) for _ in range(ROWS))]
        write_step(self.tmp / "step.pt2", weights)
        write_npy(self.tmp / "tokens.npy", "<i8", [ROWS + 1], tokens)
        self.expected = [loss_of(weights, tokens), *gradients_of(weights, tokens)]

    def check(self, *flags):
        files = "-o", self.plan, "--weights-out", self.weights
        report = self.report("plan", "step.pt2", *files, *flags)
        files = "--weights", self.weights, "--input", "tokens.npy"
        self.call("run", self.plan, *files, "--output-dir", self.out)
        actual = read_npy(numbered(self.out, "output")[0])[2]
        for value, expected in zip(actual, self.expected, strict=True):
            self.assertAlmostEqual(value, expected, delta=1e-4 * (1 + abs(expected)))
        return report

    def test_gradients_match_finite_differences(self):
        self.check("--as-given")
        self.check()

    def test_recomputation_gives_the_same_gradients_in_less_memory(self):
        smallest = self.check("--arena-budget", "min")

        self.assertIn("recomputation", [r["kind"] for r in smallest["rewrites"]])
        self.assertLess(smallest["arena_bytes"], self.check()["arena_bytes"])
