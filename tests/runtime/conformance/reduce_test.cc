// kReduce, kScan, kTopK, kSoftmax, kNorm and kBatchNorm.

#include <algorithm>
#include <cmath>
#include <numeric>

#include "tests/runtime/conformance/harness.h"

namespace memplan::conformance {
namespace {

using enum fb::DType;
using R = Reduction;

Values Line(const Values& all, int64_t line, int64_t length) {
  return {all.begin() + line * length, all.begin() + (line + 1) * length};
}

double Reference(R reduction, const Values& x, double correction = 0) {
  const auto count = static_cast<double>(x.size());
  const double sum = std::accumulate(x.begin(), x.end(), 0.0);
  const auto zeros = static_cast<double>(std::ranges::count(x, 0.0));
  double squares = 0;
  switch (reduction) {
    case R::kSum:
      return sum;
    case R::kProd:
      return std::accumulate(x.begin(), x.end(), 1.0, std::multiplies<>());
    case R::kMean:
      return sum / count;
    case R::kMax:
      return std::ranges::max(x);
    case R::kMin:
      return std::ranges::min(x);
    case R::kAny:
      return zeros < count;
    case R::kAll:
      return zeros == 0;
    case R::kArgMax:
      return static_cast<double>(std::ranges::max_element(x) - x.begin());
    case R::kArgMin:
      return static_cast<double>(std::ranges::min_element(x) - x.begin());
    case R::kVariance:
      for (const double v : x) squares += std::pow(v - sum / count, 2);
      return squares / std::max(count - correction, 0.0);
    case R::kNorm2:
      for (const double v : x) squares += v * v;
      return std::sqrt(squares);
  }
  return kNan;
}

// Long enough for several blocks and threads, and odd enough for a tail.
constexpr int64_t kLong = 2503;

TEST_P(Conformance, ReductionsMatchTheirDefinitions) {
  for (const R reduction : fb::EnumValuesReduction()) {
    const bool picks = reduction == R::kArgMax || reduction == R::kArgMin;
    const bool needs_one =
        picks || reduction == R::kMax || reduction == R::kMin;
    const bool real = reduction == R::kMean || reduction == R::kVariance ||
                      reduction == R::kNorm2;
    for (int trial = 0; trial < 25; ++trial) {
      const Dims outer = trial == 0 ? Dims{8} : AnyShape(0, 2);
      const Dims inner = trial == 0 ? Dims{kLong} : AnyShape(0, 3);
      if (needs_one && Count(inner) == 0) continue;
      const DType dtype = OneIn(8) ? kBool : AnyNumber();
      const double bound = reduction == R::kProd ? 1 : 3;
      const Tensor x = Input(dtype, Concat(outer, inner), -bound, bound);
      DType result = real || IsFloat(dtype) ? AnyFloat() : kI64;
      if (reduction == R::kAny || reduction == R::kAll) result = kBool;
      const Tensor y = Output(picks ? kI64 : result, outer);
      const Attributes attributes{.reduction = reduction,
                                  .axes = static_cast<uint8_t>(inner.size()),
                                  .correction = trial % 2 * 1.0};
      Run(Op::kReduce, attributes, {In(x), Out(y)});

      const Values all = x.ToValues();
      Values expected(y.count());
      for (int64_t i = 0; i < y.count(); ++i) {
        expected[i] = Reference(reduction, Line(all, i, Count(inner)),
                                attributes.correction);
      }
      ASSERT_TRUE(IsClose(y, expected, y.dtype, 10))
          << fb::EnumNameReduction(reduction) << " " << trial;
    }
  }
}

TEST_P(Conformance, ReductionsFollowPyTorchAtTheEdges) {
  const auto reduce = [&](R reduction, const Tensor& x, DType result) {
    Tensor y = Dense(result, {});
    Run(Op::kReduce, {.reduction = reduction}, {In(x), Out(y)});
    return y;
  };
  std::vector<Exact> values(40, 1);
  values[5] = values[21] = kNan;
  const Tensor holed = Vector(kF32, values);
  EXPECT_TRUE(Holds(reduce(R::kMax, holed, kF32), {kNan}));
  EXPECT_TRUE(Holds(reduce(R::kMin, holed, kF32), {kNan}));
  EXPECT_TRUE(Holds(reduce(R::kArgMax, holed, kI64), {5}));
  EXPECT_TRUE(Holds(reduce(R::kArgMin, holed, kI64), {5}));
  const Tensor big = Vector(kI64, {INT64_MAX - 1, INT64_MAX});
  EXPECT_TRUE(Holds(reduce(R::kArgMax, big, kI64), {1}));
  EXPECT_TRUE(Holds(reduce(R::kSum, big, kI64), {-3}));
  const Tensor halves = Vector(kF32, {0.5, -0.5, 1.5, -1.5, 0.75, -0.75});
  EXPECT_TRUE(Holds(reduce(R::kSum, Vector(kF32, {1.5, 1.5}), kI64), {2}));
  EXPECT_TRUE(Holds(reduce(R::kSum, halves, kBool), {1}));
  EXPECT_TRUE(
      Holds(reduce(R::kVariance, Vector(kF32, {1e7, 1e7 + 2}), kF32), {1}));
  // A sum kept in bf16 would stop at 256.
  const Tensor ones = Dense(kBF16, {}, {1}).Expanded(0, 4096);
  EXPECT_TRUE(Holds(reduce(R::kSum, ones, kBF16), {4096}));
}

TEST_P(Conformance, ScansRunAlongTheLastAxis) {
  for (int trial = 0; trial < 60; ++trial) {
    const R reduction = trial % 2 == 0 ? R::kSum : R::kProd;
    const Dims shape = trial == 0 ? Dims{8, kLong} : AnyShape(1, 3);
    const bool in_place = OneIn(3);
    const Tensor x =
        in_place ? Filled(AnyFloat(), shape) : Input(AnyNumber(), shape);
    const Tensor y =
        in_place ? x : Output(IsFloat(x.dtype) ? AnyFloat() : kI64, shape);
    Values expected = x.ToValues();
    Run(Op::kScan, {.reduction = reduction}, {In(x), Out(y)});
    for (int64_t i = 0; i < x.count(); ++i) {
      if (i % shape.back() == 0) continue;
      expected[i] = reduction == R::kSum ? expected[i] + expected[i - 1]
                                         : expected[i] * expected[i - 1];
    }
    ASSERT_TRUE(IsClose(y, expected, y.dtype, 10)) << trial;
  }
}

TEST_P(Conformance, TopKIsTheStartOfAStableSort) {
  for (int trial = 0; trial < 80; ++trial) {
    Dims shape = trial < 4 ? Dims{8, kLong} : AnyShape(1, 3);
    const bool largest = trial % 2 == 0;
    const Tensor x = Input(AnyNumber(), shape);
    if (IsFloat(x.dtype) && x.count() > 0 && OneIn(2)) {
      x.Set(x.count() / 2, NAN);
      x.Set(x.count() / 3, NAN);
    }
    const int64_t length = shape.back();
    const int64_t k = shape.back() = OneIn(3) ? length : Between(0, length);
    const Tensor values = Output(x.dtype, shape);
    const Tensor indices = Output(kI64, shape);
    Run(Op::kTopK, {.reduction = largest ? R::kMax : R::kMin},
        {In(x), Out(values), Out(indices)});

    const Values all = x.ToValues();
    Values expected_values;
    Values expected_indices;
    for (int64_t i = 0; i * length < x.count(); ++i) {
      const Values line = Line(all, i, length);
      const auto key = [&](int64_t place) {
        const double value = std::isnan(line[place]) ? HUGE_VAL : line[place];
        return largest ? -value : value;
      };
      Dims places(length);
      std::iota(places.begin(), places.end(), 0);
      std::ranges::stable_sort(places, {}, key);
      for (int64_t j = 0; j < k; ++j) {
        expected_values.push_back(line[places[j]]);
        expected_indices.push_back(static_cast<double>(places[j]));
      }
    }
    ASSERT_EQ(indices.ToValues(), expected_indices) << trial;
    ASSERT_TRUE(IsClose(values, expected_values, kF64)) << trial;
  }
}

TEST_P(Conformance, SoftmaxMatchesItsDefinition) {
  for (int trial = 0; trial < 80; ++trial) {
    const Dims shape = trial < 6 ? Dims{7, kLong} : AnyShape(1, 4);
    const Tensor x = Filled(trial < 2 ? kF32 : AnyFloat(), shape, 90, 99);
    const Tensor y = OneIn(2) ? x : Output(AnyFloat(), shape);
    const Attributes attributes{.log = trial % 2 == 1, .safe = OneIn(2)};
    const Values all = x.ToValues();
    Run(Op::kSoftmax, attributes, {In(x), Out(y)});

    Values expected;
    for (int64_t i = 0; i * shape.back() < x.count(); ++i) {
      const Values line = Line(all, i, shape.back());
      double sum = 0;
      for (const double v : line) sum += std::exp(v);
      for (const double v : line) {
        expected.push_back(attributes.log ? v - std::log(sum)
                                          : std::exp(v) / sum);
      }
    }
    ASSERT_TRUE(IsClose(y, expected, x.dtype, attributes.log ? 1 : 1e-3))
        << trial;
  }
}

TEST_P(Conformance, OnlySafeSoftmaxForgivesAHiddenRow) {
  const Tensor x = Dense(kF32, {3, 2}, {-kInf, -kInf, -kInf, 7, -kInf, kNan});
  const Tensor y = Dense(kF32, {3, 2});
  Run(Op::kSoftmax, {.safe = true}, {In(x), Out(y)});
  EXPECT_TRUE(Holds(y, {0, 0, 0, 1, kNan, kNan}));
  Run(Op::kSoftmax, {}, {In(x), Out(y)});
  EXPECT_TRUE(Holds(y, {kNan, kNan, 0, 1, kNan, kNan}));
}

TEST_P(Conformance, NormsMatchTheirDefinitions) {
  for (int trial = 0; trial < 100; ++trial) {
    const Dims outer = trial < 4 ? Dims{7} : AnyShape(0, 2);
    const Dims inner = trial < 4 ? Dims{kLong} : AnyShape(0, 2);
    const Dims shape = Concat(outer, inner);
    const Tensor x = Filled(AnyFloat(), shape, -1, 3);
    const Tensor weight = Maybe(Input(AnyFloat(), shape));
    const Tensor bias = Maybe(Input(AnyFloat(), shape));
    const Tensor y = OneIn(2) ? x : Output(AnyFloat(), shape);
    const bool centered = trial % 2 == 0;
    const Tensor mean = centered ? Maybe(Output(AnyFloat(), outer)) : Tensor{};
    const Tensor rstd = Maybe(Output(AnyFloat(), outer));
    Values expected = x.ToValues();
    Run(Op::kNorm,
        {.axes = static_cast<uint8_t>(inner.size()),
         .centered = centered,
         .epsilon = 0.1},
        {In(x), In(weight), In(bias), Out(y), Out(mean), Out(rstd)});

    const Values w = weight.ToValues(x.count(), 1);
    const Values b = bias.ToValues(x.count(), 0);
    const int64_t length = Count(inner);
    Values means;
    Values rstds;
    for (int64_t i = 0; i < Count(outer); ++i) {
      Values line = Line(expected, i, length);
      means.push_back(centered ? Reference(R::kMean, line) : 0);
      for (double& v : line) v = std::pow(v - means[i], 2);
      rstds.push_back(1 / std::sqrt(Reference(R::kMean, line) + 0.1));
      for (int64_t j = i * length; j < (i + 1) * length; ++j) {
        expected[j] = (expected[j] - means[i]) * rstds[i] * w[j] + b[j];
      }
    }
    SCOPED_TRACE(trial);
    ASSERT_TRUE(IsClose(y, expected, x.dtype));
    ASSERT_TRUE(IsClose(mean, means, x.dtype));
    ASSERT_TRUE(IsClose(rstd, rstds, x.dtype));
  }
}

TEST_P(Conformance, BatchNormMatchesItsDefinition) {
  for (int trial = 0; trial < 100; ++trial) {
    const bool training = trial % 2 == 0;
    const Dims shape = trial < 4   ? Dims{3, 1100, 2}
                       : trial < 6 ? Dims{2, 4, kLong}
                                   : AnyShape(2, 5);
    const int64_t channels = shape[1];
    const Tensor x = Filled(AnyFloat(), shape, -1, 3);
    const Tensor weight = Maybe(Input(AnyFloat(), {channels}));
    const Tensor bias = Maybe(Input(AnyFloat(), {channels}));
    const bool tracks = !training || !OneIn(3);
    const Tensor mean = tracks ? Filled(x.dtype, {channels}) : Tensor{};
    const Tensor variance =
        tracks ? Filled(x.dtype, {channels}, 0, 2) : Tensor{};
    const Tensor y = OneIn(2) ? x : Output(AnyFloat(), shape);
    const Tensor used_mean = Maybe(Output(AnyFloat(), {channels}));
    const Tensor used_rstd = Maybe(Output(AnyFloat(), {channels}));
    Values expected = x.ToValues();
    Values means = mean.ToValues(channels);
    Values variances = variance.ToValues(channels);
    const auto running = training ? InOut : In;
    Run(Op::kBatchNorm,
        {.epsilon = 0.1, .training = training, .momentum = 0.25},
        {In(x), In(weight), In(bias), running(mean), running(variance), Out(y),
         Out(used_mean), Out(used_rstd)});

    std::vector<Values> batches(channels);
    for (int64_t i = 0; i < x.count(); ++i) {
      batches[Unravel(i, shape)[1]].push_back(expected[i]);
    }
    Values centers = means;
    Values rstds = variances;
    for (int64_t c = 0; training && c < channels; ++c) {
      centers[c] = Reference(R::kMean, batches[c]);
      rstds[c] = Reference(R::kVariance, batches[c]);
      if (batches[c].empty()) continue;
      means[c] += (centers[c] - means[c]) / 4;
      variances[c] +=
          (Reference(R::kVariance, batches[c], 1) - variances[c]) / 4;
    }
    for (double& v : rstds) v = 1 / std::sqrt(v + 0.1);
    const Values w = weight.ToValues(channels, 1);
    const Values b = bias.ToValues(channels, 0);
    for (int64_t i = 0; i < x.count(); ++i) {
      const int64_t c = Unravel(i, shape)[1];
      expected[i] = (expected[i] - centers[c]) * rstds[c] * w[c] + b[c];
    }
    SCOPED_TRACE(trial);
    ASSERT_TRUE(IsClose(y, expected, x.dtype));
    ASSERT_TRUE(IsClose(mean, means, x.dtype));
    ASSERT_TRUE(IsClose(variance, variances, x.dtype));
    ASSERT_TRUE(IsClose(used_mean, centers, x.dtype));
    ASSERT_TRUE(IsClose(used_rstd, rstds, x.dtype));
  }
}

// A device may cut such lines into parts.
TEST_P(Conformance, SumsFewLongLines) {
  const Tensor inputs[] = {Dense(kBF16, {2, 16400}),
                           Dense(kF32, {130, 5}).Transposed(0, 1),
                           Dense(kF16, {67, 3}).Transposed(0, 1),
                           Dense(kF32, {2, 96, 3}).Transposed(1, 2)};
  for (const Tensor& x : inputs) {
    const int64_t length = x.shape.back();
    const Tensor y = Output(kF32, Dims(x.shape.begin(), x.shape.end() - 1));
    Values sums(y.count());
    for (int64_t i = 0; i < x.count(); ++i) {
      const int64_t value = Between(-9, 9);
      x.Set(i, value);
      sums[i / length] += static_cast<double>(value);
    }
    Run(Op::kReduce, {.reduction = Reduction::kSum}, {In(x), Out(y)});
    EXPECT_EQ(y.ToValues(), sums);
    for (double& sum : sums) sum /= static_cast<double>(length);
    Run(Op::kReduce, {.reduction = Reduction::kMean}, {In(x), Out(y)});
    EXPECT_TRUE(IsClose(y, sums, kF32));
  }
}

}  // namespace
}  // namespace memplan::conformance
