// kAttention at the head sizes of real models, where a device may use tensor
// cores and skip blocks of hidden keys.

#include <algorithm>
#include <cmath>
#include <functional>

#include "tests/runtime/conformance/harness.h"

namespace memplan::conformance {
namespace {

using enum fb::DType;

struct Sizes {
  int64_t batch = 1;
  int64_t heads = 1;
  int64_t groups = 1;
  int64_t queries = 1;
  int64_t keys = 1;
  int64_t head_size = 64;
};

struct Step {
  Tensor q, k, v, mask, y;
  bool causal = false;
  double soft_cap = 0;
};

// One matrix for every batch and head. `keeps` takes a query and a key.
Tensor BoolMask(const Sizes& s,
                const std::function<bool(int64_t, int64_t)>& keeps) {
  const Tensor mask = Dense(kBool, {s.queries, s.keys});
  for (int64_t i = 0; i < mask.count(); ++i) {
    // Any byte but zero is true.
    *mask.Address(i) = keeps(i / s.keys, i % s.keys) ? 1 + i % 255 : 0;
  }
  return mask.Expanded(0, s.heads).Expanded(0, s.batch);
}

// The step's mask and `causal`, as one dense f64 mask to add.
Tensor AdditiveMask(const Step& step) {
  const int64_t queries = step.q.shape[2];
  const int64_t keys = step.k.shape[2];
  const Tensor sum =
      Dense(kF64, {step.q.shape[0], step.q.shape[1], queries, keys});
  const Values given = step.mask.ToValues(sum.count(), 0);
  const bool is_bool = step.mask.dtype == kBool;
  for (int64_t i = 0; i < std::ssize(given); ++i) {
    const bool hidden = (step.causal && i % keys > i / keys % queries) ||
                        (is_bool && given[i] == 0);
    sum.Set(i, hidden ? -kInf : is_bool ? 0 : given[i]);
  }
  return sum;
}

// Runs steps beside the same step in f64 with an additive mask, which takes no
// short cut and which AttentionMatchesItsDefinition checks.
class Attention : public Conformance {
 protected:
  // Laid out as projections leave them: [batch, token, head, feature].
  Step ModelStep(DType dtype, const Sizes& s) {
    const auto heads = [&](int64_t count, int64_t tokens) {
      return Dense(dtype, {s.batch, tokens, count, s.head_size})
          .Transposed(1, 2);
    };
    return {.q = Randomised(heads(s.heads, s.queries)),
            .k = Randomised(heads(s.groups, s.keys)),
            .v = Randomised(heads(s.groups, s.keys)),
            .y = heads(s.heads, s.queries)};
  }

  testing::AssertionResult MatchesF64(const Step& step) {
    // Large enough that a few keys dominate each row, so a wrong one shows.
    constexpr double kAlpha = 0.25;
    const Dims rows(step.y.shape.begin(), step.y.shape.end() - 1);
    const Tensor log_sum_exp = Output(kF32, rows);
    Run(Op::kAttention,
        {.alpha = kAlpha, .causal = step.causal, .soft_cap = step.soft_cap},
        {In(step.q), In(step.k), In(step.v), In(step.mask), Out(step.y),
         Out(log_sum_exp)});

    const Tensor exact_y = Dense(kF64, step.y.shape);
    const Tensor exact_log_sum_exp = Dense(kF32, rows);
    Run(Op::kAttention, {.alpha = kAlpha, .soft_cap = step.soft_cap},
        {In(step.q), In(step.k), In(step.v), In(AdditiveMask(step)),
         Out(exact_y), Out(exact_log_sum_exp)});

    // Values lie within 2, and both the weights and the result may be rounded.
    const DType dtype = step.y.dtype;
    const double tolerance = dtype == kBF16  ? 0x1p-6
                             : dtype == kF16 ? 0x1p-9
                                             : 5e-5;
    const Values actual = step.y.ToValues();
    const Values expected = exact_y.ToValues();
    for (size_t i = 0; i < actual.size(); ++i) {
      if (std::abs(actual[i] - expected[i]) <= tolerance) continue;
      return testing::AssertionFailure()
             << "element " << i << " is " << actual[i] << ", not "
             << expected[i];
    }
    return IsClose(log_sum_exp, exact_log_sum_exp.ToValues(), kF32, 16);
  }
};

TEST_P(Attention, IsCausalOverGroupedHeads) {
  Step step = ModelStep(
      kBF16, {.batch = 2, .heads = 4, .groups = 2, .queries = 19, .keys = 19});
  step.causal = true;
  EXPECT_TRUE(MatchesF64(step));
}

// The second step differs only by its cap from one that a library may take.
TEST_P(Attention, CapsScoresWhereAFastKernelWouldServe) {
  Step step = ModelStep(kBF16, {.queries = 64, .keys = 64});
  for (const double cap : {0.0, 1.5}) {
    step.soft_cap = cap;
    EXPECT_TRUE(MatchesF64(step)) << cap;
  }
}

TEST_P(Attention, ReadsLatentValuesFromTheKeys) {
  const Sizes sizes{.heads = 3, .keys = 40, .head_size = 576};
  Step step = ModelStep(kBF16, sizes);
  step.v = step.k;
  step.v.shape[3] = 512;
  step.y = Dense(kBF16, {1, sizes.heads, 1, 512});
  step.mask = BoolMask(sizes, [](int64_t, int64_t key) { return key < 35; });
  EXPECT_TRUE(MatchesF64(step));
}

TEST_P(Attention, TakesRaggedLengths) {
  const std::pair<DType, Sizes> cases[] = {
      {kBF16, {.queries = 131, .keys = 131}},
      {kF16, {.queries = 70, .keys = 45}},
      {kBF16, {.queries = 1, .keys = 130, .head_size = 128}},
      {kF16, {.queries = 65, .keys = 67, .head_size = 128}},
      {kBF16, {.queries = 3, .keys = 0}},
      {kF32, {.queries = 67, .keys = 70, .head_size = 80}}};
  for (const auto& [dtype, sizes] : cases) {
    Step step = ModelStep(dtype, sizes);
    for (const bool causal : {false, true}) {
      step.causal = causal;
      EXPECT_TRUE(MatchesF64(step)) << sizes.queries << " queries, " << causal;
    }
  }
}

TEST_P(Attention, FollowsASlidingWindow) {
  // Rows of 272 bytes can be read in vectors, and rows of 269 cannot.
  for (const int64_t keys : {272, 269}) {
    for (const DType dtype : {kBF16, kF32}) {
      const Sizes sizes = {.queries = 70, .keys = keys};
      Step step = ModelStep(dtype, sizes);
      step.mask = BoolMask(sizes, [](int64_t query, int64_t key) {
        return key >= query + 64 && key < query + 200;
      });
      EXPECT_TRUE(MatchesF64(step)) << keys;
    }
  }
}

TEST_P(Attention, NoticesOneExceptionInABlock) {
  const Sizes sizes = {.queries = 64, .keys = 64};
  Step step = ModelStep(kF16, sizes);
  for (int trial = 0; trial < 8; ++trial) {
    const int64_t row = trial * 9;
    const int64_t column = 63 - trial * 7;
    // Either most rows see nothing, or one must miss its best key.
    const bool others = trial % 2 == 0;
    for (int64_t d = 0; d < 64; ++d) {
      step.k.Set(column * 64 + d, step.q.Get(row * 64 + d));
    }
    step.mask = BoolMask(sizes, [&](int64_t query, int64_t key) {
      return (query == row && key == column) != others;
    });
    EXPECT_TRUE(MatchesF64(step)) << trial;
  }
}

TEST_P(Attention, FindsTheFewKeysOfALongCache) {
  const Sizes sizes = {.queries = 3, .keys = 2208};
  for (const DType dtype : {kBF16, kF32}) {
    Step step = ModelStep(dtype, sizes);
    step.mask = BoolMask(sizes, [](int64_t query, int64_t key) {
      return query > 0 && ((query == 2 && key == 70) || key >= 2040);
    });
    EXPECT_TRUE(MatchesF64(step));
  }
}

// A device may then take a group's heads together, and split the keys.
TEST_P(Attention, TakesFewQueriesOfGroupedHeads) {
  const std::pair<DType, Sizes> cases[] = {
      {kBF16, {.batch = 2, .heads = 8, .groups = 2, .keys = 400}},
      {kF16, {.heads = 7, .queries = 3, .keys = 261, .head_size = 128}},
      {kBF16, {.heads = 6, .queries = 20, .keys = 256}},
      {kF32,
       {.heads = 4, .groups = 2, .queries = 2, .keys = 270, .head_size = 80}}};
  for (const auto& [dtype, s] : cases) {
    SCOPED_TRACE(s.keys);
    Step step = ModelStep(dtype, s);
    EXPECT_TRUE(MatchesF64(step));
    // The first query sees nothing, or with one query the first 70 keys.
    step.mask = BoolMask(s, [&](int64_t query, int64_t key) {
      return key < (s.queries == 1 ? 70 : query * 90);
    });
    EXPECT_TRUE(MatchesF64(step));
    step.mask = Filled(kBool, {s.batch, s.heads, s.queries, s.keys});
    EXPECT_TRUE(MatchesF64(step));
  }
}

// The shapes that a library may take.
TEST_P(Attention, TakesWholeSequences) {
  const std::pair<DType, Sizes> cases[] = {
      {kBF16, {.batch = 2, .heads = 2, .queries = 64, .keys = 64}},
      {kF16,
       {.heads = 2, .groups = 2, .queries = 66, .keys = 81, .head_size = 32}}};
  for (const auto& [dtype, sizes] : cases) {
    Step step = ModelStep(dtype, sizes);
    for (const bool causal : {false, true}) {
      step.causal = causal;
      EXPECT_TRUE(MatchesF64(step)) << sizes.queries << " queries, " << causal;
    }
  }
}

TEST_P(Attention, TakesAnyLayoutAndMask) {
  constexpr DType kMasks[] = {kBool, kBF16, kBool, kF16, kF32};
  for (int trial = 0; trial < 10; ++trial) {
    const DType dtype = OneIn(2) ? kF16 : kBF16;
    const int64_t size = OneIn(3) ? 128 : 64;
    const int64_t queries = Between(1, 20);
    const int64_t keys = Between(1, 90);
    const Step step = {.q = Input(dtype, {1, 2, queries, size}),
                       .k = Input(dtype, {1, 1, keys, size}),
                       .v = Input(dtype, {1, 1, keys, size}),
                       .mask = Input(kMasks[trial % 5], {1, 2, queries, keys}),
                       .y = Output(dtype, {1, 2, queries, size}),
                       .causal = trial % 3 == 0};
    EXPECT_TRUE(MatchesF64(step)) << trial;
  }
}

TEST_P(Attention, GivesTheSameBitsAtOddAddresses) {
  const Sizes sizes = {.queries = 20, .keys = 128};
  Step step = ModelStep(kBF16, sizes);
  step.mask = BoolMask(
      sizes, [](int64_t query, int64_t key) { return key < query + 64; });
  EXPECT_TRUE(MatchesF64(step));
  const Values aligned = step.y.ToValues();

  Randomised(step.y);
  for (Tensor* x : {&step.q, &step.k, &step.v, &step.mask, &step.y}) {
    x->storage->insert(x->storage->begin(), ElementBytes(x->dtype), 0x7b);
    ++x->offset;
  }
  EXPECT_TRUE(MatchesF64(step));
  EXPECT_EQ(step.y.ToValues(), aligned);
}

// Models hide keys with their type's lowest number. It swamps the scores but is
// finite, so a row of it averages the values.
TEST_P(Attention, AveragesARowOfLowestNumbers) {
  for (const int64_t keys : {2, 320}) {
    const Step step = ModelStep(kBF16, {.keys = keys});
    for (int64_t i = 0; i < step.v.count(); ++i) {
      step.v.Set(i, i < step.v.count() / 2 ? 1 : 2);
    }
    constexpr Exact kLowest = -0x1.fep127;
    const Tensor mask =
        Dense(kBF16, {1, 1, 1, keys}, std::vector<Exact>(keys, kLowest));
    Run(Op::kAttention, {},
        {In(step.q), In(step.k), In(step.v), In(mask), Out(step.y), Out({})});
    EXPECT_TRUE(Holds(step.y, std::vector<Exact>(64, 1.5))) << keys;
  }
}

TEST_P(Attention, AHiddenKeyNeverReachesTheOutput) {
  for (const DType dtype : {kF32, kBF16}) {
    for (const int64_t keys : {2, 320}) {
      const Step step = ModelStep(dtype, {.keys = keys});
      for (int64_t i = 0; i < step.v.count(); ++i) step.v.Set(i, 3);
      step.k.Set(0, NAN);
      std::vector<Exact> biases(keys, 0);
      biases[0] = -0x1p127;
      for (const Tensor& mask :
           {BoolMask({.keys = keys},
                     [](int64_t, int64_t key) { return key > 0; }),
            Dense(kF32, {1, 1, 1, keys}, biases)}) {
        Run(Op::kAttention, {.safe = true},
            {In(step.q), In(step.k), In(step.v), In(mask), Out(step.y),
             Out({})});
        EXPECT_NEAR(step.y.ToValues()[0], 3, 0.02) << keys;
      }
    }
  }
}

TEST_P(Attention, GuardsTheRowsThatItIsAskedTo) {
  using enum fb::RowGuard;
  for (const DType dtype : {kF32, kBF16}) {
    for (const int64_t keys : {2, 320}) {
      // The first query sees nothing, and the second is NaN.
      const Sizes sizes = {.queries = 2, .keys = keys};
      const Step step = ModelStep(dtype, sizes);
      step.q.Set(64, NAN);
      const Tensor mask =
          BoolMask(sizes, [](int64_t query, int64_t) { return query > 0; });
      for (const fb::RowGuard guard : {kHidden, kNone, kNans}) {
        Run(Op::kAttention, {.guard = guard},
            {In(step.q), In(step.k), In(step.v), In(mask), Out(step.y),
             Out({})});
        const Values y = step.y.ToValues();
        EXPECT_TRUE(guard == kNone ? std::isnan(y[0]) : y[0] == 0) << keys;
        EXPECT_TRUE(guard == kNans ? y[64] == 0 : std::isnan(y[64])) << keys;
      }
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, Attention, testing::ValuesIn(Devices()),
                         [](const auto& test) { return test.param->name(); });

}  // namespace
}  // namespace memplan::conformance
