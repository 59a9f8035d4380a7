#include <cmath>
#include <utility>

#include "tests/runtime/conformance/harness.h"

namespace memplan::conformance {
namespace {

using enum DType;

struct Recurrent {
  Tensor q, k, v, decays, strengths, y, state;

  std::vector<Operand> operands() const {
    return {In(q),         In(k),  In(v),       In(decays),
            In(strengths), Out(y), InOut(state)};
  }

  // y and the last state.
  std::pair<Values, Values> Expected(double alpha) const {
    const int64_t tokens = v.shape[2];
    const int64_t depth = k.shape[3];
    const int64_t width = v.shape[3];
    const Values queries = q.ToValues();
    const Values keys = k.ToValues();
    const Values factors = decays.ToValues();
    const Values shares = strengths.ToValues();
    Values results = v.ToValues();
    Values states = state.ToValues();
    for (int64_t i = 0; i < std::ssize(results); ++i) {
      const int64_t token = i / width;
      const int64_t head = token / tokens;
      const int64_t group = head / (v.shape[1] / k.shape[1]);
      const int64_t key = (group * tokens + token % tokens) * depth;
      const auto at = [&](int64_t row) -> double& {
        return states[(head * depth + row) * width + i % width];
      };
      double recalled = 0;
      for (int64_t row = 0; row < depth; ++row) {
        at(row) = factors[token] == 0 ? 0 : factors[token] * at(row);
        recalled += keys[key + row] * at(row);
      }
      const double written = strengths.present()
                                 ? shares[token] * (results[i] - recalled)
                                 : results[i];
      results[i] = 0;
      for (int64_t row = 0; row < depth; ++row) {
        at(row) += keys[key + row] * written;
        results[i] += alpha * queries[key + row] * at(row);
      }
    }
    return {results, states};
  }
};

class LinearAttention : public Conformance {
 protected:
  void SetUp() override {
    if (!GetParam()->trains())
      GTEST_SKIP() << "the firmware has no such kernel";
    Conformance::SetUp();
  }

  // `heads` is [B, H, L].
  Recurrent Sample(const Dims& heads, int64_t groups, int64_t depth,
                   int64_t width, bool delta_rule) {
    const bool plain = OneIn(2);
    const auto type = [&] { return plain ? kF32 : AnyFloat(); };
    const Dims keys = {heads[0], groups, heads[2], depth};
    // The delta rule is stable for keys no longer than 1.
    const double bound = 1 / std::sqrt(static_cast<double>(depth) + 1);
    return {Input(type(), keys, -bound, bound),
            Input(type(), keys, -bound, bound),
            Input(type(), Concat(heads, {width})),
            Filled(type(), heads, 0.5, 1),
            delta_rule ? Input(type(), heads, 0, 1) : Tensor{},
            Output(type(), Concat(heads, {width})),
            Filled(type(), {heads[0], heads[1], depth, width})};
  }

  void Compare(const Recurrent& r) {
    Attributes a;
    a.alpha = 0.75;
    const auto [y, state] = r.Expected(a.alpha);
    Run(Op::kLinearAttention, a, r.operands());
    EXPECT_TRUE(IsClose(r.y, y, kF32, 4));
    EXPECT_TRUE(IsClose(r.state, state, kF32, 4));
  }
};

TEST_P(LinearAttention, TakesAnyTypesAndLayouts) {
  for (int trial = 0; trial < 20; ++trial) {
    SCOPED_TRACE(trial);
    const int64_t groups = Between(1, 2);
    const Dims heads = {Between(1, 2), groups * Between(1, 2), AnyExtent()};
    const int64_t depth = AnyExtent();
    Compare(Sample(heads, groups, depth, AnyExtent(), trial % 2 == 0));
  }
}

TEST_P(LinearAttention, CarriesItsStateAcrossBlocksOfTokensAndColumns) {
  for (const bool delta_rule : {false, true}) {
    Compare(Sample({1, 2, 19}, 1, 9, 70, delta_rule));
    Compare(Sample({1, 1, 18}, 1, 70, 33, delta_rule));
    Compare(Sample({1, 1, 5}, 1, 512, 9, delta_rule));
  }
}

TEST_P(LinearAttention, ADecayOfZeroForgetsEvenNan) {
  for (const bool delta_rule : {false, true}) {
    const Recurrent r = Sample({1, 2, 4}, 1, 3, 5, delta_rule);
    for (int64_t i = 0; i < r.state.count(); ++i)
      r.state.Set(i, i % 2 == 0 ? kNan : kInf);
    for (const int64_t token : {0, 4, 6}) r.decays.Set(token, 0);
    Compare(r);
  }
}

TEST_P(LinearAttention, KeysOfZeroAndDecaysOfOneLeaveTheStateAlone) {
  Recurrent r = Sample({1, 1, 2}, 1, 3, 4, true);
  r.k = Dense(kF32, r.k.shape, std::vector<Exact>(6, 0));
  r.decays = Dense(kF32, r.decays.shape, {1, 1});
  const Values before = r.state.ToValues();
  Run(Op::kLinearAttention, {}, r.operands());
  EXPECT_EQ(r.state.ToValues(), before);
}

INSTANTIATE_TEST_SUITE_P(, LinearAttention, testing::ValuesIn(Devices()),
                         [](const auto& test) { return test.param->name(); });

}  // namespace
}  // namespace memplan::conformance
