// kMatmul and kAttention.

#include <cmath>

#include "tests/runtime/conformance/harness.h"
#include "tests/runtime/conformance/products.h"

namespace memplan::conformance {
namespace {

using enum fb::DType;

TEST_P(Conformance, MatmulTakesAnyTypeAndLayout) {
  for (int trial = 0; trial < 200; ++trial) {
    // The first few are long on one side each, and so span tiles.
    Dims sides = {AnyExtent(), AnyExtent(), AnyExtent()};
    if (trial < 30) sides[trial % 3] = Between(257, 600);
    const auto [m, n, k] = std::tuple(sides[0], sides[1], sides[2]);
    const Dims batch = AnyShape(0, trial < 30 ? 1 : 2);
    const DType dtype = AnyNumber();
    const DType result = IsFloat(dtype) || OneIn(4) ? AnyFloat() : kI32;
    const Tensor a = Input(dtype, Concat(batch, {m, k}));
    const Tensor b = Input(dtype, Concat(batch, {k, n}));
    const Tensor y = Output(result, Concat(batch, {m, n}));
    const Tensor bias = Maybe(Input(dtype, y.shape));
    const Attributes attributes{.alpha = OneIn(2) ? 1.0 : -2.0,
                                .beta = OneIn(2) ? 1.0 : 3.0};
    Run(Op::kMatmul, attributes, {In(a), In(b), In(bias), Out(y)});
    ASSERT_TRUE(IsClose(y, MatmulReference(attributes, a, b, bias, y), dtype,
                        4 + static_cast<double>(k)))
        << trial;
  }
}

// Large enough, and plain enough, for a library's fast paths.
TEST_P(Conformance, MatmulRunsLinearLayers) {
  const Dims sizes[] = {{1, 301, 270},  {67, 70, 131}, {500, 1, 511},
                        {130, 260, 17}, {3, 257, 100}, {64, 64, 64}};
  for (int trial = 0; trial < 24; ++trial) {
    const Dims& size = sizes[trial % 6];
    const auto [m, n, k] = std::tuple(size[0], size[1], size[2]);
    const DType dtype = trial < 20 ? kF32 : kBF16;
    const auto matrix = [&](int64_t rows, int64_t columns, bool transposed) {
      const int64_t gap = OneIn(2) ? 0 : 3;
      return Strided(dtype, {rows, columns},
                     transposed ? Dims{1, rows + gap} : Dims{columns + gap, 1});
    };
    const Tensor a = Randomised(matrix(m, k, OneIn(4)));
    const Tensor b = Randomised(matrix(k, n, OneIn(2)));
    const Tensor bias = Maybe(Input(dtype, {n}).Expanded(0, m));
    const Tensor y = matrix(m, n, false);
    const Attributes attributes{.alpha = OneIn(2) ? 1 : 0.5};
    Run(Op::kMatmul, attributes, {In(a), In(b), In(bias), Out(y)});
    ASSERT_TRUE(IsClose(y, MatmulReference(attributes, a, b, bias, y), dtype,
                        static_cast<double>(k)))
        << trial;
  }
}

TEST_P(Conformance, MatmulAddsOntoItsBias) {
  // With one row or column, a bias of y's layout is also a vector.
  const Dims sizes[] = {{1, 72, 40}, {64, 48, 32}, {40, 1, 24}, {133, 270, 9}};
  for (int trial = 0; trial < 100; ++trial) {
    const bool plain = trial < 48;
    const Dims size = plain ? sizes[trial % 4] : AnyShape(3, 3);
    const auto [m, n, k] = std::tuple(size[0], size[1], size[2]);
    const Dims batch = plain ? Dims(trial / 40, 2) : AnyShape(0, 2);
    const DType dtype = !plain ? AnyNumber() : trial % 5 == 4 ? kBF16 : kF32;
    const auto matrix = [&](int64_t rows, int64_t columns, bool transposed) {
      const Dims shape = Concat(batch, {rows, columns});
      if (!plain) return Filled(IsFloat(dtype) ? dtype : kI32, shape);
      return Randomised(transposed
                            ? Dense(dtype, Concat(batch, {columns, rows}))
                                  .Transposed(batch.size(), batch.size() + 1)
                            : Dense(dtype, shape));
    };
    const Tensor a = matrix(m, k, false);
    const Tensor b = matrix(k, n, !OneIn(4));
    const Tensor y = matrix(m, n, OneIn(6));
    const Attributes attributes{.alpha = OneIn(4) ? -2.0 : 1.0,
                                .beta = OneIn(3) ? 3.0 : 1.0};
    const Values expected = MatmulReference(attributes, a, b, y, y);
    Tensor apart = y;
    apart.storage = std::make_shared<std::vector<uint8_t>>(*y.storage);
    Run(Op::kMatmul, attributes, {In(a), In(b), In(y), Out(apart)});
    Run(Op::kMatmul, attributes, {In(a), In(b), In(y), Out(y)});
    ASSERT_TRUE(IsClose(y, expected, dtype, 4 + static_cast<double>(k)))
        << trial;
    ASSERT_TRUE(*y.storage == *apart.storage) << trial;
  }
}

TEST_P(Conformance, MatmulSharesAWeightAcrossABatch) {
  const Tensor a = Randomised(Dense(kF32, {3, 20, 64}));
  const Tensor b =
      Randomised(Dense(kF32, {90, 64})).Transposed(0, 1).Expanded(0, 3);
  const Tensor bias = Input(kF32, {90}).Expanded(0, 20).Expanded(0, 3);
  const Tensor y = Dense(kF32, {3, 20, 90});
  Run(Op::kMatmul, {}, {In(a), In(b), In(bias), Out(y)});
  EXPECT_TRUE(IsClose(y, MatmulReference({}, a, b, bias, y), kF32, 64));
}

TEST_P(Conformance, MatmulGivesKnownValues) {
  const Tensor a = Dense(kF32, {2, 2}, {1, 2, 3, 4});
  const Tensor nans = Dense(kF32, {2, 2}, {kNan, kNan, kNan, kNan});
  const Tensor y = Dense(kF32, {2, 2});
  Run(Op::kMatmul, {.beta = 0}, {In(a), In(a), In(nans), Out(y)});
  EXPECT_TRUE(Holds(y, {7, 10, 15, 22}));

  const Tensor big = Dense(kI64, {1, 1}, {(1LL << 31) + 1});
  const Tensor square = Dense(kI64, {1, 1});
  Run(Op::kMatmul, {}, {In(big), In(big), In({}), Out(square)});
  EXPECT_TRUE(Holds(square, {(1LL << 62) + (1LL << 32) + 1}));
}

struct AttentionResults {
  Values y;
  Values log_sum_exp;
};

AttentionResults AttentionReference(const Attributes& attributes,
                                    const Tensor& q, const Tensor& k,
                                    const Tensor& v, const Tensor& mask) {
  const auto [heads, queries, depth] =
      std::tuple(q.shape[1], q.shape[2], q.shape[3]);
  const auto [groups, keys, features] =
      std::tuple(v.shape[1], v.shape[2], v.shape[3]);
  const int64_t rows = q.shape[0] * heads * queries;
  const Values qs = q.ToValues();
  const Values ks = k.ToValues();
  const Values vs = v.ToValues();
  const Values masks = mask.ToValues(rows * keys, 0);
  AttentionResults results{Values(rows * features), Values(rows)};
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t head = row / queries % heads;
    const int64_t group =
        row / queries / heads * groups + head / (heads / groups);
    double* y = results.y.data() + row * features;
    double sum = 0;
    for (int64_t j = 0; j < keys; ++j) {
      if (attributes.causal && j > row % queries) break;
      const int64_t key = group * keys + j;
      double dot = 0;
      for (int64_t d = 0; d < depth; ++d) {
        dot += qs[row * depth + d] * ks[key * depth + d];
      }
      const double m = masks[row * keys + j];
      const double cap = attributes.soft_cap;
      const double score = attributes.alpha * dot;
      const double weight =
          std::exp(cap == 0 ? score : cap * std::tanh(score / cap)) *
          (mask.dtype == kBool ? m : std::exp(m));
      sum += weight;
      for (int64_t e = 0; e < features; ++e) {
        y[e] += weight * vs[key * features + e];
      }
    }
    for (int64_t e = 0; sum > 0 && e < features; ++e) y[e] /= sum;
    results.log_sum_exp[row] = std::log(sum);
  }
  return results;
}

TEST_P(Conformance, AttentionMatchesItsDefinition) {
  // Queries, keys, and the features of keys and of values.
  const Dims long_sides[] = {
      {290, 270, 3, 2}, {5, 600, 8, 8}, {3, 4, 300, 2}, {3, 4, 2, 300}};
  for (int trial = 0; trial < 120; ++trial) {
    const bool small = trial >= 12;
    const Dims sides = small ? AnyShape(4, 4) : long_sides[trial / 3];
    const auto [l, s, d, e] =
        std::tuple(sides[0], sides[1], sides[2], sides[3]);
    const int64_t batch = small ? Between(1, 2) : 1;
    const int64_t groups = small ? Between(1, 2) : 1;
    const int64_t heads = small ? groups * Between(1, 3) : 1;
    const DType dtype = AnyFloat();
    const Tensor q = Input(dtype, {batch, heads, l, d});
    const Tensor k = Input(dtype, {batch, groups, s, d});
    const Tensor v = Input(dtype, {batch, groups, s, e});
    const Tensor mask =
        OneIn(2) ? Input(OneIn(2) ? kBool : AnyFloat(), {batch, heads, l, s})
                 : Tensor{};
    const Tensor y = Output(AnyFloat(), {batch, heads, l, e});
    const Tensor log_sum_exp = Maybe(Output(kF32, {batch, heads, l}));
    const Attributes attributes{.alpha = d > 8 ? 0.0625 : 0.5,
                                .causal = trial % 3 == 0,
                                .soft_cap = trial % 4 == 1 ? 0.75 : 0};
    Run(Op::kAttention, attributes,
        {In(q), In(k), In(v), In(mask), Out(y), Out(log_sum_exp)});

    const auto expected = AttentionReference(attributes, q, k, v, mask);
    ASSERT_TRUE(IsClose(y, expected.y, dtype, 2)) << trial;
    ASSERT_TRUE(IsClose(log_sum_exp, expected.log_sum_exp, dtype, 2)) << trial;
  }
}

TEST_P(Conformance, AttentionSurvivesHugeScoresAndHiddenKeys) {
  constexpr int64_t kKeys = 600;
  const Tensor q = Dense(kF32, {1, 1, 2, 1}, {1000, 1000});
  const Tensor k = Dense(kF32, {1, 1, kKeys, 1});
  const Tensor mask = Dense(kF32, {1, 1, 2, kKeys});
  // The first query sees only late keys, and the second none.
  for (int64_t j = 0; j < kKeys; ++j) {
    k.Set(j, j);
    mask.Set(j, j >= 300 && j <= 550 ? 0 : -kInf);
    mask.Set(kKeys + j, -kInf);
  }
  const Tensor y = Dense(kF32, {1, 1, 2, 1});
  const Tensor log_sum_exp = Dense(kF32, {1, 1, 2});
  Run(Op::kAttention, {},
      {In(q), In(k), In(k), In(mask), Out(y), Out(log_sum_exp)});
  EXPECT_TRUE(Holds(y, {550, 0}));
  EXPECT_TRUE(Holds(log_sum_exp, {550000, -kInf}));
}

}  // namespace
}  // namespace memplan::conformance
