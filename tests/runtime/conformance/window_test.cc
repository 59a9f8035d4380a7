// kConv, kPool and kPoolBackward.

#include <algorithm>
#include <cmath>

#include "tests/runtime/conformance/harness.h"
#include "tests/runtime/conformance/products.h"

namespace memplan::conformance {
namespace {

using enum fb::DType;

TEST_P(Conformance, ConvTakesAnyGeometryTypeAndLayout) {
  for (int trial = 0; trial < 250; ++trial) {
    const int64_t axes = Between(1, 3);
    Attributes a{.groups = Between(1, 3), .transposed = OneIn(3)};
    Dims taps;
    Dims wide;
    Dims narrow;
    for (int64_t i = 0; i < axes; ++i) {
      taps.push_back(Between(1, 3));
      a.strides.push_back(OneIn(2) ? 1 : Between(2, 3));
      a.dilations.push_back(OneIn(3) ? 2 : 1);
      a.pads_before.push_back(Between(0, 2));
      a.pads_after.push_back(Between(a.transposed ? -2 : 0, 2));
      const int64_t short_by =
          Reach(a, taps, i) - a.pads_before[i] - a.pads_after[i];
      wide.push_back(std::max<int64_t>(short_by, 0) +
                     Between(0, 14 / axes / axes + 1));
      narrow.push_back((wide[i] - short_by) / a.strides[i] + 1);
    }
    const int64_t batch = OneIn(20) ? 0 : Between(1, 2);
    const int64_t fan = OneIn(3) ? 1 : AnyExtent();
    const int64_t filters = a.groups * (OneIn(3) ? 1 : AnyExtent());
    wide = Concat({batch, fan * a.groups}, wide);
    narrow = Concat({batch, filters}, narrow);
    const DType dtype = AnyFloat();
    const Tensor x = Input(dtype, a.transposed ? narrow : wide);
    const Tensor weight = Input(dtype, Concat({filters, fan}, taps));
    const Tensor y = Output(AnyFloat(), a.transposed ? wide : narrow);
    const Tensor bias = Maybe(Input(AnyFloat(), {y.shape[1]}));
    Run(Op::kConv, a, {In(x), In(weight), In(bias), Out(y)});
    ASSERT_TRUE(IsClose(y, ConvReference(a, x, weight, bias, y), dtype, 20))
        << trial;
  }
}

TEST_P(Conformance, ConvRunsTheLayersOfImageModels) {
  struct Layer {
    int64_t inputs, outputs, groups, side, taps, stride;
  };
  const Layer layers[] = {
      {3, 4, 1, 37, 7, 2},    {31, 3, 1, 19, 3, 1},   {2, 140, 1, 7, 3, 1},
      {270, 5, 1, 6, 1, 1},   {6, 9, 1, 18, 1, 1},    {6, 9, 1, 18, 1, 2},
      {20, 20, 20, 19, 3, 1}, {20, 20, 20, 35, 3, 2}, {3, 6, 3, 17, 5, 1},
      {2, 2, 1, 9, 17, 1},    {3, 5, 1, 33, 4, 4},
  };
  for (const auto& [inputs, outputs, groups, side, taps, stride] : layers) {
    for (const bool transposed : {false, true}) {
      const int64_t pad = (taps - 1) / 2;
      const int64_t places = (side + 2 * pad - taps) / stride + 1;
      const Attributes a{.strides = {stride, stride},
                         .pads_before = {pad, pad},
                         .pads_after = {pad, pad},
                         .dilations = {1, 1},
                         .groups = groups,
                         .transposed = transposed};
      Tensor x = Dense(kF32, {1, inputs, side, side});
      Tensor y = Dense(kF32, {1, outputs, places, places});
      if (transposed) std::swap(x, y);
      x = Randomised(x);
      const Tensor weight =
          Randomised(Dense(kF32, {outputs, inputs / groups, taps, taps}));
      const Tensor bias = Input(kF32, {y.shape[1]});
      Run(Op::kConv, a, {In(x), In(weight), In(bias), Out(y)});
      ASSERT_TRUE(IsClose(y, ConvReference(a, x, weight, bias, y), kF32, 50))
          << inputs << " inputs, transposed: " << transposed;
    }
  }
}

TEST_P(Conformance, ConvGivesKnownValues) {
  const Tensor x = Dense(kF32, {1, 1, 3}, {1, 2, 3});
  const Tensor weight = Dense(kF32, {1, 1, 2}, {10, 1});
  Attributes a{
      .strides = {2}, .pads_before = {1}, .pads_after = {0}, .dilations = {1}};
  const Tensor y = Dense(kF32, {1, 1, 2});
  Run(Op::kConv, a, {In(x), In(weight), In({}), Out(y)});
  EXPECT_TRUE(Holds(y, {1, 23}));

  a.transposed = true;
  a.pads_after = {-1};
  const Tensor spread = Dense(kF32, {1, 1, 6});
  Run(Op::kConv, a, {In(x), In(weight), In({}), Out(spread)});
  EXPECT_TRUE(Holds(spread, {1, 20, 2, 30, 3, 0}));
}

TEST_P(Conformance, TransposedConvKeepsAWeightFromOutputsThatItSkips) {
  const Tensor x = Dense(kF32, {1, 2, 3}, {1, 2, 3, 4, 5, 6});
  const Tensor weight = Dense(kF32, {2, 2, 2}, {kInf, 1, 2, 3, 1, 10, 1, kNan});
  // Mixed types keep it from cuDNN, whose engines promise nothing of this.
  for (const DType dtype : {kF16, kF64}) {
    const Tensor y = Dense(dtype, {1, 2, 6});
    Run(Op::kConv,
        {.strides = {2},
         .pads_before = {0},
         .pads_after = {0},
         .dilations = {1},
         .transposed = true},
        {In(x), In(weight), In({}), Out(y)});
    EXPECT_TRUE(
        Holds(y, {kInf, 41, kInf, 52, kInf, 63, 6, kNan, 9, kNan, 12, kNan}));
  }
}

TEST_P(Conformance, PaddingHidesTheEndOfTheRowBefore) {
  const Tensor x = Dense(kF32, {1, 1, 2, 3}, {1, 2, kNan, 4, 5, 6});
  const Tensor weight = Dense(kF32, {1, 1, 1, 3}, {1, 1, 1});
  const Tensor y = Dense(kF32, x.shape);
  Run(Op::kConv,
      {.strides = {1, 1},
       .pads_before = {0, 1},
       .pads_after = {0, 1},
       .dilations = {1, 1}},
      {In(x), In(weight), In({}), Out(y)});
  EXPECT_TRUE(Holds(y, {3, kNan, kNan, 9, 15, 11}));
}

// One output's inputs, as places in their plane, and kAverage's divisor.
struct Window {
  Dims places;
  double padded_count = 0;
};

Window WindowAt(const Attributes& a, const Dims& at, const Dims& wide,
                const Dims& narrow) {
  Window window;
  if (a.pooling == Pooling::kAdaptiveAverage) {
    // An input belongs to each output with whose share of the axis it overlaps.
    for (int64_t index = 0; index < Count(wide); ++index) {
      const Dims place = Unravel(index, wide);
      bool inside = true;
      for (size_t i = 0; i < wide.size(); ++i) {
        inside = inside && (place[i] + 1) * narrow[i] > at[i] * wide[i] &&
                 place[i] * narrow[i] < (at[i] + 1) * wide[i];
      }
      if (inside) window.places.push_back(index);
    }
    return window;
  }
  Attributes unpadded = a;
  Dims padded = wide;
  for (size_t i = 0; i < wide.size(); ++i) {
    unpadded.pads_before[i] = 0;
    padded[i] += a.pads_before[i] + a.pads_after[i];
  }
  for (int64_t t = 0; t < Count(a.window); ++t) {
    const Dims tap = Unravel(t, a.window);
    if (const auto place = Under(a, at, tap, wide)) {
      window.places.push_back(*place);
    }
    if (Under(unpadded, at, tap, padded)) ++window.padded_count;
  }
  return window;
}

TEST_P(Conformance, PoolsAndTheirGradientsMatchTheirDefinitions) {
  for (int trial = 0; trial < 200; ++trial) {
    Attributes a{.pooling = fb::EnumValuesPooling()[trial % 4]};
    const int64_t axes = Between(1, 3);
    Dims wide;
    Dims narrow;
    for (int64_t i = 0; i < axes; ++i) {
      if (a.pooling == Pooling::kAdaptiveAverage) {
        wide.push_back(Between(1, 6));
        narrow.push_back(AnyExtent());
        continue;
      }
      a.window.push_back(Between(1, 3));
      a.strides.push_back(Between(1, 3));
      a.dilations.push_back(OneIn(3) ? 2 : 1);
      a.pads_before.push_back(Between(0, 2));
      a.pads_after.push_back(Between(0, 2));
      const int64_t short_by =
          Reach(a, a.window, i) - a.pads_before[i] - a.pads_after[i];
      wide.push_back(std::max<int64_t>(short_by, 1) +
                     Between(0, axes == 1 ? 600 : 12 / axes / axes));
      const int64_t ceil_mode = Between(0, 1);
      narrow.push_back((wide[i] - short_by) / a.strides[i] + 1 + ceil_mode);
    }
    const Dims planes = {Between(1, 2), AnyExtent()};
    const Tensor x = Input(AnyFloat(), Concat(planes, wide));
    const Tensor y = Output(x.dtype, Concat(planes, narrow));
    const Tensor indices =
        a.pooling == Pooling::kMax ? Maybe(Output(kI64, y.shape)) : Tensor{};
    Run(Op::kPool, a, {In(x), Out(y), Out(indices)});

    const Tensor g = Input(x.dtype, y.shape);
    const Values gs = g.ToValues();
    const Values xs = x.ToValues();
    Values derivatives(x.count());
    Values expected(y.count());
    Values firsts(y.count());
    for (int64_t p = 0; p < Count(narrow); ++p) {
      const Window window = WindowAt(a, Unravel(p, narrow), wide, narrow);
      const double divisor = a.pooling == Pooling::kAverage
                                 ? window.padded_count
                                 : static_cast<double>(window.places.size());
      for (int64_t plane = 0; plane < Count(planes); ++plane) {
        const int64_t i = plane * Count(narrow) + p;
        if (a.pooling == Pooling::kMax) expected[i] = -kInf;
        for (const int64_t place : window.places) {
          const double value = xs[plane * Count(wide) + place];
          if (a.pooling != Pooling::kMax) {
            expected[i] += value / divisor;
            derivatives[plane * Count(wide) + place] += gs[i] / divisor;
          } else if (value > expected[i]) {
            expected[i] = value;
            firsts[i] = static_cast<double>(place);
          }
        }
      }
    }
    ASSERT_TRUE(IsClose(y, expected, x.dtype)) << trial;
    ASSERT_TRUE(IsClose(indices, firsts)) << trial;
    if (a.pooling == Pooling::kMax || !GetParam()->trains()) continue;
    const Tensor dx = Output(x.dtype, x.shape);
    Run(Op::kPoolBackward, a, {In(g), Out(dx)});
    ASSERT_TRUE(IsClose(dx, derivatives, x.dtype, 4)) << trial;
  }
}

TEST_P(Conformance, PoolsGiveKnownValuesInCeilMode) {
  Attributes a{.window = {3},
               .strides = {2},
               .pads_before = {1},
               .pads_after = {1},
               .dilations = {1}};
  const Tensor x = Dense(kF32, {1, 1, 4}, {3, 3, 6, 9});
  const Tensor y = Dense(kF32, {1, 1, 3});
  const Tensor indices = Dense(kI64, y.shape);
  Run(Op::kPool, a, {In(x), Out(y), Out(indices)});
  EXPECT_TRUE(Holds(y, {3, 9, 9}));
  EXPECT_TRUE(Holds(indices, {0, 3, 3}));
  Run(Op::kPool, a,
      {In(Dense(kF32, x.shape, {1, kNan, 2, 3})), Out(y), Out({})});
  EXPECT_TRUE(Holds(y, {kNan, kNan, 3}));

  a.pooling = Pooling::kAverage;
  Run(Op::kPool, a, {In(x), Out(y), Out({})});
  EXPECT_TRUE(Holds(y, {2, 6, 4.5}));
  a.pooling = Pooling::kAverageInside;
  Run(Op::kPool, a, {In(x), Out(y), Out({})});
  EXPECT_TRUE(Holds(y, {3, 6, 9}));
}

}  // namespace
}  // namespace memplan::conformance
