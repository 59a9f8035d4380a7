// The shapes and layouts for which a device may have vectorised paths.

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "tests/runtime/conformance/harness.h"

namespace memplan::conformance {
namespace {

using enum fb::DType;
using F = Function;

// With `gap` unused elements after each pixel.
Tensor ChannelsLastImage(DType dtype, const Dims& shape, int64_t gap) {
  const int64_t pitch = shape[1] + gap;
  return Strided(dtype, shape,
                 {shape[2] * shape[3] * pitch, 1, shape[3] * pitch, pitch});
}

// In units in the last place of a float.
double UnitsOff(double actual, double exact) {
  const auto rounded = static_cast<float>(exact);
  if (actual == rounded || (std::isnan(actual) && std::isnan(exact))) {
    return actual == 0 && std::signbit(actual) != std::signbit(exact) ? kInf
                                                                      : 0;
  }
  const double unit =
      std::max(std::ldexp(1.0, std::ilogb(exact) - 23), 0x1p-149);
  const double units = std::abs(actual - exact) / unit;
  return std::isnan(units) ? kInf : units;
}

// Of every magnitude, with more of those near 1.
std::vector<Exact> AllSortsOfFloats() {
  std::vector<Exact> values = {kNan, kInf, -kInf, 0.0, -0.0, 1, -1, 355};
  for (uint32_t bits = 1; bits < 0x7f800000; bits += 4'999'999) {
    values.push_back(std::bit_cast<float>(bits));
    values.push_back(-values.back());
  }
  for (int i = -400; i < 400; ++i)
    values.push_back(static_cast<float>(i) * 0.0173F);
  return values;
}

TEST_P(Conformance, ElementaryFunctionsAreAccurateEverywhere) {
  const std::pair<F, double (*)(double)> functions[] = {
      {F::kExp, std::exp},     {F::kExpm1, std::expm1}, {F::kLog, std::log},
      {F::kLog1p, std::log1p}, {F::kLog2, std::log2},   {F::kSin, std::sin},
      {F::kCos, std::cos},     {F::kTan, std::tan},     {F::kTanh, std::tanh},
      {F::kErf, std::erf}};
  const Tensor x = Vector(kF32, AllSortsOfFloats());
  const Tensor y = Dense(kF32, x.shape);
  const Values xs = x.ToValues();
  for (const auto& [function, exact] : functions) {
    Run(Op::kElementwise, {.function = function}, {In(x), Out(y)});
    const Values ys = y.ToValues();
    for (size_t i = 0; i < xs.size(); ++i) {
      ASSERT_LE(UnitsOff(ys[i], exact(xs[i])), 4)
          << fb::EnumNameFunction(function) << " of " << xs[i];
    }
  }
  for (const double power : {0.5, -1.25, 4.0, 37.0, 0.0, kInf}) {
    Run(Op::kElementwise, {.function = F::kPow, .literals = {{0, power, 1}}},
        {In(x), Out(y)});
    const Values ys = y.ToValues();
    for (size_t i = 0; i < xs.size(); ++i) {
      ASSERT_LE(UnitsOff(ys[i], std::pow(xs[i], power)), 4)
          << xs[i] << " to the " << power;
    }
  }
}

TEST_P(Conformance, ActivationsAreAccurateEverywhere) {
  const std::pair<F, double (*)(double)> functions[] = {
      {F::kGelu,
       [](double a) { return a * std::erfc(-a / std::sqrt(2.0)) / 2; }},
      {F::kSilu, [](double a) { return a / (1 + std::exp(-a)); }},
      {F::kSigmoid, [](double a) { return 1 / (1 + std::exp(-a)); }}};
  const Tensor x = Vector(kF32, AllSortsOfFloats());
  const Tensor y = Dense(kF32, x.shape);
  const Values xs = x.ToValues();
  for (const auto& [function, exact] : functions) {
    Run(Op::kElementwise, {.function = function}, {In(x), Out(y)});
    const Values ys = y.ToValues();
    for (size_t i = 0; i < xs.size(); ++i) {
      const double wanted = exact(xs[i]);
      ASSERT_TRUE(UnitsOff(ys[i], wanted) <= 4 ||
                  std::abs(ys[i] - wanted) < 5e-7)
          << fb::EnumNameFunction(function) << " of " << xs[i] << " is "
          << ys[i];
    }
  }
}

TEST_P(Conformance, SigmoidKeepsItsSmallestValues) {
  const Tensor x = Vector(kF32, {-86, -87, -87.25});
  const Tensor y = Dense(kF32, x.shape);
  Run(Op::kElementwise, {.function = F::kSigmoid}, {In(x), Out(y)});
  const Values xs = x.ToValues();
  const Values ys = y.ToValues();
  for (size_t i = 0; i < xs.size(); ++i)
    EXPECT_LE(UnitsOff(ys[i], std::exp(xs[i])), 4) << xs[i];
}

TEST_P(Conformance, AnElementsBitsDoNotDependOnItsPlace) {
  for (const F function : {F::kGelu, F::kSilu, F::kLog, F::kSin, F::kTanh}) {
    const Tensor x = Randomised(Dense(kF32, {35}), 0, 4);
    const Tensor y = Dense(kF32, {35});
    Run(Op::kElementwise, {.function = function}, {In(x), Out(y)});
    // Rows shorter than any vector.
    const Tensor rows = Strided(kF32, {35, 3}, {4, 1});
    for (int64_t i = 0; i < rows.count(); ++i) rows.Set(i, x.Get(i % 35));
    Run(Op::kElementwise, {.function = function}, {In(rows), Out(rows)});
    for (int64_t i = 0; i < rows.count(); ++i)
      ASSERT_EQ(rows.Get(i), y.Get(i % 35));
  }
}

TEST_P(Conformance, ShortRowsMeetRepeatedAndTransposedOperands) {
  for (const int64_t columns : {3, 16, 24, 58}) {
    const int64_t rows = 2300 / columns;
    const Tensor y =
        Randomised(Strided(kF32, {rows, columns}, {columns + columns % 3, 1}));
    const DType dtype = columns == 24 ? kBF16 : kF32;
    const Tensor scale = Randomised(Dense(dtype, {columns})).Expanded(0, rows);
    const Tensor shift = Randomised(Dense(dtype, {rows})).Expanded(1, columns);
    const Tensor other =
        Randomised(Dense(kF32, {columns, rows})).Transposed(0, 1);
    Values expected = y.ToValues();
    for (int64_t i = 0; i < y.count(); ++i) {
      expected[i] = static_cast<double>(
          shift.Get(i) + expected[i] * scale.Get(i) - other.Get(i));
    }
    Attributes chain;
    chain.links = {{F::kMulAdd, false, kF32, 2, 0, 1},
                   {F::kSub, false, kF32, 4, 3, 0}};
    Run(Op::kChain, chain, {In(y), In(scale), In(shift), In(other), Out(y)});
    EXPECT_TRUE(IsClose(y, expected, kF32)) << columns;
  }
}

TEST_P(Conformance, CopyTransposesAndInterleaves) {
  const Dims shapes[] = {{2, 58, 2},  {2, 2, 58},   {1, 41, 3},
                         {1, 3, 41},  {3, 5, 7},    {1, 9, 13},
                         {2, 17, 33}, {1, 35, 140}, {1, 300, 18}};
  for (const Dims& shape : shapes) {
    const Tensor x =
        Dense(kI32, {shape[0], shape[2], shape[1]}).Transposed(1, 2);
    for (uint8_t& byte : *x.storage) byte = Between(0, 255);
    const Tensor y = Dense(kI32, shape);
    Run(Op::kCopy, {}, {In(x), Out(y)});
    EXPECT_EQ(y.ToValues(), x.ToValues()) << testing::PrintToString(shape);
  }
}

TEST_P(Conformance, PoolsAndReductionsIgnoreTheLayout) {
  for (const int64_t channels : {3, 24, 70}) {
    const DType dtype = channels == 24 ? kBF16 : kF32;
    const Dims shape = {2, channels, 5, 4};
    const Tensor last =
        Randomised(ChannelsLastImage(dtype, shape, channels % 4));
    last.Set(7, kNan);
    last.Set(last.count() - 1, kInf);
    const Tensor first = Dense(dtype, shape);
    Run(Op::kCopy, {}, {In(last), Out(first)});
    const auto compare = [&](Op op, const Attributes& attributes,
                             const Tensor& y) {
      const Tensor expected = Dense(dtype, y.shape);
      for (const auto& [from, to] : {std::pair{first, expected}, {last, y}}) {
        std::vector<Operand> operands = {In(from), Out(to)};
        if (op == Op::kPool) operands.push_back(Out({}));
        Run(op, attributes, operands);
      }
      EXPECT_TRUE(IsClose(y, expected.ToValues(), kF32)) << channels;
    };
    for (const Pooling pooling : fb::EnumValuesPooling()) {
      Attributes attributes{.window = {3, 2},
                            .strides = {2, 1},
                            .pads_before = {1, 1},
                            .pads_after = {1, 0},
                            .dilations = {1, 1}};
      if (pooling == Pooling::kAdaptiveAverage) attributes = {};
      attributes.pooling = pooling;
      compare(Op::kPool, attributes,
              ChannelsLastImage(dtype, {2, channels, 3, 4}, 1));
    }
    compare(Op::kPool, {.pooling = Pooling::kAdaptiveAverage},
            Output(dtype, {2, channels, 1, 1}));
    for (const auto reduction :
         {Reduction::kSum, Reduction::kMean, Reduction::kMax}) {
      compare(Op::kReduce, {.reduction = reduction, .axes = 2},
              Output(dtype, {2, channels}));
    }
  }
}

TEST_P(Conformance, GatherEnlargesAnImage) {
  // The table's last two axes are those that the indices pick from.
  for (const bool channels_last : {false, true}) {
    const Dims small = {1, 5, 4, 9};
    const Dims large = {1, 5, 8, 18};
    const Tensor x = Randomised(
        channels_last ? ChannelsLastImage(kF32, small, 0) : Dense(kF32, small));
    const Tensor y =
        channels_last ? ChannelsLastImage(kF32, large, 0) : Dense(kF32, large);
    const auto halves = [&](size_t axis) {
      Dims strides(4);
      strides[axis] = 1;
      const Tensor index = Strided(kI64, large, strides);
      for (int64_t i = 0; i < index.count(); ++i)
        index.Set(i, Unravel(i, large)[axis] >> 1);
      return index;
    };
    Run(Op::kGather, {},
        {In(x.Expanded(2, 8).Expanded(3, 18)), In(halves(2)), In(halves(3)),
         Out(y)});
    for (int64_t i = 0; i < y.count(); ++i) {
      const Dims at = Unravel(i, large);
      ASSERT_EQ(y.Get(i),
                x.Get(Ravel({0, at[1], at[2] / 2, at[3] / 2}, small)));
    }
  }
}

}  // namespace
}  // namespace memplan::conformance
