// kRoutedMatmul and its backward form.

#include "tests/runtime/conformance/harness.h"

namespace memplan::conformance {
namespace {

using enum fb::DType;

struct RoutedSizes {
  int64_t tokens;
  int64_t slots;
  int64_t matrices;
  int64_t depth;
  int64_t width;
};

// Between them: one token, few rows for each matrix, more than a tile of them,
// long sums, wide results, and more matrices than are counted at once.
constexpr RoutedSizes kRoutedSizes[] = {{1, 4, 6, 264, 72}, {9, 2, 4, 40, 136},
                                        {40, 2, 3, 72, 80}, {420, 2, 2, 8, 8},
                                        {17, 1, 1, 600, 9}, {7, 2, 2, 16, 270},
                                        {20, 2, 1100, 2, 2}};

// Calls visit(row, matrix) for each row that has one.
template <typename Visitor>
void ForEachRoutedRow(const Tensor& choices, int64_t matrices, Visitor visit) {
  for (int64_t row = 0; row < choices.count(); ++row) {
    const Exact choice = choices.Get(row);
    if (choice >= 0 && choice < matrices)
      visit(row, static_cast<int64_t>(choice));
  }
}

Values RoutedReference(const Tensor& x, const Tensor& w, const Tensor& choices,
                       const Tensor& bias) {
  const int64_t depth = w.shape[1];
  const int64_t width = w.shape[2];
  const Values xs = x.ToValues();
  const Values ws = w.ToValues();
  const Values biases = bias.ToValues(w.shape[0] * width, 0);
  Values y(choices.count() * width);
  ForEachRoutedRow(choices, w.shape[0], [&](int64_t row, int64_t e) {
    for (int64_t n = 0; n < width; ++n) {
      double& sum = y[row * width + n] = biases[e * width + n];
      for (int64_t k = 0; k < depth; ++k)
        sum += xs[row * depth + k] * ws[(e * depth + k) * width + n];
    }
  });
  return y;
}

Values RoutedBackwardReference(const Tensor& g, const Tensor& x,
                               const Tensor& choices, const Tensor& dw) {
  const int64_t depth = dw.shape[1];
  const int64_t width = dw.shape[2];
  const Values xs = x.ToValues();
  const Values gs = g.ToValues();
  Values sums(dw.count());
  ForEachRoutedRow(choices, dw.shape[0], [&](int64_t row, int64_t e) {
    for (int64_t i = 0; i < depth * width; ++i) {
      sums[e * depth * width + i] +=
          xs[row * depth + i / width] * gs[row * width + i % width];
    }
  });
  return sums;
}

class Routed : public Conformance {
 protected:
  void SetUp() override {
    if (GetParam()->name() == "reference")
      GTEST_SKIP() << "the firmware has no experts";
    Conformance::SetUp();
  }

  // Some name no matrix.
  Tensor AnyChoices(const RoutedSizes& s) {
    return Input(kI64, {s.tokens, s.slots}, OneIn(2) ? -1 : 0,
                 static_cast<double>(s.matrices));
  }

  // Both forms.
  void Check(const Tensor& x, const Tensor& w, const Tensor& choices,
             const Tensor& y, const Tensor& dw) {
    const Tensor bias = Maybe(Input(x.dtype, {w.shape[0], w.shape[2]}));
    Run(Op::kRoutedMatmul, {}, {In(x), In(w), In(choices), In(bias), Out(y)});
    ASSERT_TRUE(IsClose(y, RoutedReference(x, w, choices, bias), x.dtype,
                        4 + static_cast<double>(w.shape[1])));

    const Tensor g =
        Randomised(y.dtype == x.dtype ? y : Dense(x.dtype, y.shape));
    Run(Op::kRoutedMatmulBackward, {}, {In(g), In(x), In(choices), Out(dw)});
    ASSERT_TRUE(IsClose(dw, RoutedBackwardReference(g, x, choices, dw), x.dtype,
                        4 + static_cast<double>(choices.count())));
  }
};

TEST_P(Routed, TakesAnyTypeAndLayout) {
  for (size_t trial = 0; trial < 60; ++trial) {
    SCOPED_TRACE(trial);
    const RoutedSizes s =
        trial < std::size(kRoutedSizes) - 1
            ? kRoutedSizes[trial]
            : RoutedSizes{AnyExtent(), AnyExtent(), AnyExtent(), AnyExtent(),
                          AnyExtent()};
    const DType dtype = AnyFloat();
    const Tensor x = Input(dtype, {s.tokens, s.slots, s.depth});
    const Tensor w = Input(dtype, {s.matrices, s.depth, s.width});
    const Tensor choices = AnyChoices(s);
    const Tensor y = Output(AnyFloat(), {s.tokens, s.slots, s.width});
    ASSERT_NO_FATAL_FAILURE(
        Check(x, w, choices, y, Output(AnyFloat(), w.shape)));
  }
}

// Dense operands, as the fast paths want them.
TEST_P(Routed, RunsExperts) {
  int trial = 0;
  for (const RoutedSizes& s : kRoutedSizes) {
    for (const DType dtype : {kF32, kBF16, kF16}) {
      SCOPED_TRACE(trial);
      // The gradient of x reads the matrices the other way round.
      const bool transposed = trial++ % 4 != 3;
      const auto matrices = [&] {
        return transposed ? Dense(dtype, {s.matrices, s.width, s.depth})
                                .Transposed(1, 2)
                          : Dense(dtype, {s.matrices, s.depth, s.width});
      };
      const Tensor x = Randomised(
          OneIn(2) ? Dense(dtype, {s.tokens, s.depth}).Expanded(1, s.slots)
                   : Dense(dtype, {s.tokens, s.slots, s.depth}));
      const Tensor w = Randomised(matrices());
      ASSERT_NO_FATAL_FAILURE(Check(x, w, AnyChoices(s),
                                    Dense(dtype, {s.tokens, s.slots, s.width}),
                                    matrices()));
    }
  }
}

TEST_P(Routed, IgnoresRowsAndMatricesThatAreNotChosen) {
  const Tensor x = Dense(kF32, {2, 2, 1}, {2, kNan, kInf, 3});
  const Tensor w = Dense(kF32, {2, 1, 1}, {kNan, 5});
  const Tensor choices = Dense(kI64, {2, 2}, {1, INT64_MIN, INT64_MAX, 1});
  const Tensor bias = Dense(kF32, {2, 1}, {kNan, 1});
  const Tensor y = Dense(kF32, {2, 2, 1});
  Run(Op::kRoutedMatmul, {}, {In(x), In(w), In(choices), In(bias), Out(y)});
  EXPECT_TRUE(Holds(y, {11, 0, 0, 16}));

  Run(Op::kRoutedMatmulBackward, {}, {In(x), In(x), In(choices), Out(w)});
  EXPECT_TRUE(Holds(w, {0, 13}));
}

INSTANTIATE_TEST_SUITE_P(, Routed, testing::ValuesIn(Devices()),
                         [](const auto& test) { return test.param->name(); });

}  // namespace
}  // namespace memplan::conformance
