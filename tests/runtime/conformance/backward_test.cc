// kSoftmaxBackward, kNormBackward and kAttentionBackward. Plain loops check
// every type and layout; differences of the forward steps check the formulas.

#include <algorithm>
#include <cmath>
#include <numeric>

#include "tests/runtime/conformance/harness.h"

namespace memplan::conformance {
namespace {

using enum fb::DType;

struct AttentionOperands {
  Tensor g, q, k, v, mask, y, log_sum_exp, dq, dk, dv;

  std::vector<Operand> OfForward() const {
    return {In(q), In(k), In(v), In(mask), Out(y), Out(log_sum_exp)};
  }
  std::vector<Operand> OfBackward() const {
    return {In(g), In(q),           In(k),   In(v),   In(mask),
            In(y), In(log_sum_exp), Out(dq), Out(dk), Out(dv)};
  }
};

struct Sums {
  explicit Sums(size_t count) : totals(count), sizes(count) {}

  void Add(int64_t index, double term) {
    totals[index] += term;
    sizes[index] += std::abs(term);
  }

  // The totals nearest to `actual` that terms with this relative error give.
  Values Nearest(const Tensor& actual, double rounding) const {
    Values nearest = actual.ToValues();
    for (size_t i = 0; i < totals.size(); ++i) {
      const double slack = rounding * sizes[i];
      nearest[i] = slack > 0
                       ? std::fmin(std::fmax(nearest[i], totals[i] - slack),
                                   totals[i] + slack)
                       : totals[i];
    }
    return nearest;
  }

  Values totals;
  Values sizes;
};

class Backward : public Conformance {
 protected:
  void SetUp() override {
    if (!GetParam()->trains()) GTEST_SKIP() << "it has no backward kernels";
    Conformance::SetUp();
  }

  // The derivatives of g . y along each element of x, which is f64. `operands`
  // include x and y.
  Values Differences(Op op, const Attributes& attributes,
                     const std::vector<Operand>& operands, const Tensor& x,
                     const Tensor& y, const Tensor& g) {
    constexpr double kStep = 1e-5;
    const Values weights = g.ToValues();
    Values derivatives(x.count());
    for (int64_t i = 0; i < x.count(); ++i) {
      const Exact value = x.Get(i);
      for (const double step : {kStep, -kStep}) {
        x.Set(i, value + step);
        Run(op, attributes, operands);
        derivatives[i] += std::inner_product(weights.begin(), weights.end(),
                                             y.ToValues().begin(), 0.0) /
                          (2 * step);
      }
      x.Set(i, value);
    }
    return derivatives;
  }

  // `sides` counts queries, keys, and the features of keys and of values.
  AttentionOperands AnyAttention(DType dtype, int64_t batch, int64_t heads,
                                 int64_t groups, const Dims& sides) {
    const Dims q = {batch, heads, sides[0], sides[2]};
    const Dims k = {batch, groups, sides[1], sides[2]};
    const Dims v = {batch, groups, sides[1], sides[3]};
    const Dims y = {batch, heads, sides[0], sides[3]};
    return {.g = Input(dtype, y),
            .q = Filled(dtype, q),
            .k = Filled(dtype, k),
            .v = Filled(dtype, v),
            .y = Output(dtype, y),
            .log_sum_exp = Output(kF32, {batch, heads, sides[0]}),
            .dq = Output(dtype, q),
            .dk = Output(dtype, k),
            .dv = Output(dtype, v)};
  }

  // `rounding` is the relative error that each term of a sum may have.
  void CheckAttention(const Attributes& attributes, const AttentionOperands& o,
                      double rounding = 0);
};

TEST_P(Backward, SoftmaxTakesAnyTypeAndLayoutAndRunsInPlace) {
  for (int trial = 0; trial < 90; ++trial) {
    const Dims shape = trial < 12 ? Dims{2, Between(1, 2500)} : AnyShape(1, 4);
    const bool log = trial % 2 == 0;
    const int place = trial % 3;
    const Tensor g =
        place == 0 ? Filled(AnyFloat(), shape) : Input(AnyFloat(), shape);
    const Tensor y = Filled(AnyFloat(), shape, log ? -3 : 0, log ? 0 : 1);
    const Tensor dx = std::array{g, y, Output(AnyFloat(), shape)}[place];
    const Values gs = g.ToValues();
    const Values ys = y.ToValues();
    const int64_t length = shape.back();
    Values expected(gs.size());
    for (int64_t first = 0; first < g.count(); first += length) {
      double sum = 0;
      for (int64_t i = first; i < first + length; ++i) {
        sum += log ? gs[i] : gs[i] * ys[i];
      }
      for (int64_t i = first; i < first + length; ++i) {
        expected[i] =
            log ? gs[i] - std::exp(ys[i]) * sum : ys[i] * (gs[i] - sum);
      }
    }
    Run(Op::kSoftmaxBackward, {.log = log}, {In(g), In(y), Out(dx)});
    ASSERT_TRUE(IsClose(dx, expected, dx.dtype, 4 + std::sqrt(length)))
        << trial;
  }
}

TEST_P(Backward, SoftmaxMatchesDifferences) {
  for (const bool log : {false, true}) {
    const Tensor x = Filled(kF64, {2, 4});
    const Tensor g = Filled(kF64, x.shape);
    const Tensor y = Dense(kF64, x.shape);
    const Tensor dx = Dense(kF64, x.shape);
    const std::vector forward = {In(x), Out(y)};
    Run(Op::kSoftmax, {.log = log}, forward);
    Run(Op::kSoftmaxBackward, {.log = log}, {In(g), In(y), Out(dx)});
    EXPECT_TRUE(IsClose(
        dx, Differences(Op::kSoftmax, {.log = log}, forward, x, y, g), kF32));
  }
}

TEST_P(Backward, NormTakesAnyTypeAndLayoutAndRunsInPlace) {
  for (int trial = 0; trial < 120; ++trial) {
    const Dims outer = trial < 12 ? Dims{2} : AnyShape(0, 2);
    const Dims inner = trial < 12 ? Dims{Between(1, 2500)} : AnyShape(0, 2);
    const Dims shape = Concat(outer, inner);
    const bool centered = trial % 2 == 0;
    const int place = trial % 3;
    const Tensor g =
        place == 0 ? Filled(AnyFloat(), shape) : Input(AnyFloat(), shape);
    const Tensor x = Filled(AnyFloat(), shape);
    const Tensor weight = Maybe(Input(AnyFloat(), shape));
    const Tensor mean = centered ? Input(AnyFloat(), outer, -1, 1) : Tensor{};
    const Tensor rstd = Input(AnyFloat(), outer, 0.25, 1);
    const Tensor dx = std::array{g, x, Output(AnyFloat(), shape)}[place];

    const int64_t length = Count(inner);
    const Values weights = weight.ToValues(x.count(), 1);
    const Values means = mean.ToValues(Count(outer), 0);
    const Values rstds = rstd.ToValues();
    Values h = g.ToValues();
    Values n = x.ToValues();
    Values sums(Count(outer));
    Values alongs(Count(outer));
    for (int64_t i = 0; i < x.count(); ++i) {
      const int64_t line = i / length;
      h[i] *= weights[i];
      n[i] = (n[i] - means[line]) * rstds[line];
      if (centered) sums[line] += h[i];
      alongs[line] += h[i] * n[i];
    }
    Values expected(x.count());
    for (int64_t i = 0; i < x.count(); ++i) {
      const int64_t line = i / length;
      expected[i] = rstds[line] * (h[i] - (sums[line] + n[i] * alongs[line]) /
                                              static_cast<double>(length));
    }
    Run(Op::kNormBackward,
        {.axes = static_cast<uint8_t>(inner.size()), .centered = centered},
        {In(g), In(x), In(weight), In(mean), In(rstd), Out(dx)});
    ASSERT_TRUE(IsClose(dx, expected, dx.dtype, 8)) << trial;
  }
}

TEST_P(Backward, NormMatchesDifferences) {
  for (const bool centered : {false, true}) {
    Attributes attributes{.axes = 2, .centered = centered};
    attributes.epsilon = 0.25;
    const Tensor x = Filled(kF64, {2, 2, 3});
    const Tensor weight = Filled(kF64, {2, 3}).Expanded(0, 2);
    const Tensor g = Filled(kF64, x.shape);
    const Tensor y = Dense(kF64, x.shape);
    const Tensor mean = centered ? Dense(kF64, {2}) : Tensor{};
    const Tensor rstd = Dense(kF64, {2});
    const Tensor dx = Dense(kF64, x.shape);
    const std::vector forward = {In(x),  In(weight), In({}),
                                 Out(y), Out(mean),  Out(rstd)};
    Run(Op::kNorm, attributes, forward);
    Run(Op::kNormBackward, attributes,
        {In(g), In(x), In(weight), In(mean), In(rstd), Out(dx)});
    EXPECT_TRUE(IsClose(
        dx, Differences(Op::kNorm, attributes, forward, x, y, g), kF32));
  }
}

void Backward::CheckAttention(const Attributes& attributes,
                              const AttentionOperands& o, double rounding) {
  Run(Op::kAttention, attributes, o.OfForward());
  Run(Op::kAttentionBackward, attributes, o.OfBackward());

  const auto [heads, queries, depth] =
      std::tuple(o.q.shape[1], o.q.shape[2], o.q.shape[3]);
  const auto [groups, keys, features] =
      std::tuple(o.v.shape[1], o.v.shape[2], o.v.shape[3]);
  const Values g = o.g.ToValues();
  const Values q = o.q.ToValues();
  const Values k = o.k.ToValues();
  const Values v = o.v.ToValues();
  const Values y = o.y.ToValues();
  const Values shifts = o.log_sum_exp.ToValues();
  const Values masks = o.mask.ToValues(std::ssize(shifts) * keys, 0);
  const auto dot = [](const Values& a, int64_t i, const Values& b, int64_t j,
                      int64_t length) {
    const double* left = a.data() + i * length;
    return std::inner_product(left, left + length, b.data() + j * length, 0.0);
  };
  Sums dq(q.size());
  Sums dk(k.size());
  Sums dv(v.size());
  for (int64_t row = 0; row < std::ssize(shifts); ++row) {
    if (shifts[row] == -kInf) continue;
    const int64_t group = row / queries / (heads / groups);
    const double mean = dot(g, row, y, row, features);
    for (int64_t j = 0; j < keys; ++j) {
      if (attributes.causal && j > row % queries) break;
      const int64_t key = group * keys + j;
      const double m = masks[row * keys + j];
      const double cap = attributes.soft_cap;
      const double score = attributes.alpha * dot(q, row, k, key, depth);
      const double share = cap == 0 ? 0 : std::tanh(score / cap);
      const double weight =
          std::exp((cap == 0 ? score : cap * share) - shifts[row]) *
          (o.mask.dtype == kBool ? m : std::exp(m));
      const double slope = attributes.alpha * (1 - share * share) * weight *
                           (dot(g, row, v, key, features) - mean);
      for (int64_t d = 0; d < depth; ++d) {
        dq.Add(row * depth + d, slope * k[key * depth + d]);
        dk.Add(key * depth + d, slope * q[row * depth + d]);
      }
      for (int64_t e = 0; e < features; ++e) {
        dv.Add(key * features + e, weight * g[row * features + e]);
      }
    }
  }
  const double scale = 8 + std::sqrt(queries * features);
  EXPECT_TRUE(IsClose(o.dq, dq.Nearest(o.dq, rounding), o.q.dtype, scale));
  EXPECT_TRUE(IsClose(o.dk, dk.Nearest(o.dk, rounding), o.q.dtype, scale));
  EXPECT_TRUE(IsClose(o.dv, dv.Nearest(o.dv, rounding), o.q.dtype, scale));
}

TEST_P(Backward, AttentionTakesAnyTypeLayoutAndMask) {
  const Dims long_sides[] = {
      {140, 135, 3, 2}, {5, 300, 8, 8}, {3, 4, 300, 2}, {3, 4, 2, 300}};
  for (int trial = 0; trial < 90; ++trial) {
    SCOPED_TRACE(trial);
    const bool small = trial >= 12;
    const Dims sides = small ? AnyShape(4, 4) : long_sides[trial / 3];
    const int64_t batch = small ? Between(1, 2) : 1;
    const int64_t groups = small ? Between(1, 2) : 1;
    const int64_t heads = groups * (small ? Between(0, 3) : 1);
    AttentionOperands o = AnyAttention(AnyFloat(), batch, heads, groups, sides);
    if (OneIn(2)) {
      o.mask = Input(OneIn(2) ? kBool : AnyFloat(),
                     {batch, heads, sides[0], sides[1]});
    }
    CheckAttention({.alpha = sides[2] > 8 ? 0.0625 : 0.5,
                    .causal = trial % 3 == 0,
                    .soft_cap = trial % 4 == 1 ? 0.75 : 0},
                   o);
  }
}

// Whole tiles are hidden, as are some queries and keys from all the others.
TEST_P(Backward, AttentionFollowsASlidingWindow) {
  constexpr int64_t kQueries = 150;
  constexpr int64_t kKeys = 290;
  for (const DType dtype : {kF32, kBF16}) {
    AttentionOperands o = AnyAttention(dtype, 1, 2, 1, {kQueries, kKeys, 4, 3});
    const Tensor mask = Dense(kBool, {kQueries, kKeys});
    for (int64_t i = 0; i < mask.count(); ++i) {
      const int64_t ahead = i % kKeys - i / kKeys;
      *mask.Address(i) = i / kKeys != 7 && ahead >= 40 && ahead < 75;
    }
    o.mask = mask.Expanded(0, 2).Expanded(0, 1);
    CheckAttention({.alpha = 0.5}, o);
  }
}

// These may run on tensor cores, which take weights rounded to the operands'
// type. A library also rounds each head's share of a group's sum.
TEST_P(Backward, AttentionTakesTheHeadsOfRealModels) {
  const auto projected = [&](Tensor& x) {
    const Dims s = x.shape;
    x = Randomised(Dense(x.dtype, {s[0], s[2], s[1], s[3]})).Transposed(1, 2);
  };
  const Dims sides[] = {
      {70, 70, 64, 64}, {65, 97, 128, 128}, {130, 66, 64, 64}};
  for (int trial = 0; trial < 9; ++trial) {
    SCOPED_TRACE(trial);
    const Dims& side = sides[trial % 3];
    const int64_t batch = trial == 0 ? 2 : 1;
    const int64_t heads = trial % 4 == 0 ? 2 : 1;
    AttentionOperands o =
        AnyAttention(trial % 2 == 0 ? kBF16 : kF16, batch, heads, 1, side);
    if (trial < 6) {
      for (Tensor* x : {&o.g, &o.q, &o.k, &o.v, &o.y, &o.dq, &o.dk, &o.dv}) {
        projected(*x);
      }
    } else if (trial < 8) {
      o.mask =
          Input(trial == 6 ? kBool : kF32, {batch, heads, side[0], side[1]});
    } else {
      // It hides whole bands, and all that one query could see.
      const Tensor mask = Dense(kBool, {side[0], side[1]});
      for (int64_t i = 0; i < mask.count(); ++i) {
        const int64_t behind = i / side[1] - i % side[1];
        *mask.Address(i) = i / side[1] != 7 && behind >= 0 && behind < 40;
      }
      o.mask = mask.Expanded(0, heads).Expanded(0, batch);
    }
    CheckAttention({.alpha = 0.125,
                    .causal = trial < 3 || trial == 7,
                    .soft_cap = trial == 4 ? 0.5 : 0},
                   o, o.q.dtype == kBF16 ? 0x1p-7 : 0x1p-10);
  }
}

TEST_P(Backward, AttentionMatchesDifferences) {
  for (const bool causal : {false, true}) {
    const Attributes attributes{
        .alpha = 0.75, .causal = causal, .soft_cap = causal ? 0.5 : 0};
    AttentionOperands o = AnyAttention(kF64, 1, 2, 1, {2, 3, 2, 2});
    o.mask = Input(causal ? kF64 : kBool, {1, 2, 2, 3});
    CheckAttention(attributes, o);
    for (const auto& [x, dx] :
         {std::pair(o.q, o.dq), std::pair(o.k, o.dk), std::pair(o.v, o.dv)}) {
      EXPECT_TRUE(IsClose(
          dx,
          Differences(Op::kAttention, attributes, o.OfForward(), x, o.y, o.g),
          kF32, 4));
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, Backward, testing::ValuesIn(Devices()),
                         [](const auto& test) { return test.param->name(); });

}  // namespace
}  // namespace memplan::conformance
