// The primitives on quantised values. Every result must be exact.

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

#include "schema/panels.h"
#include "schema/rescale.h"
#include "tests/runtime/conformance/harness.h"
#include "tests/runtime/conformance/products.h"

namespace memplan::conformance {
namespace {

using enum fb::DType;

constexpr DType kNarrowTypes[] = {kI8, kI8, kU8, kI16};

std::pair<int32_t, int32_t> RangeOf(DType dtype) {
  if (dtype == kU8) return {0, 255};
  if (dtype == kI8 || dtype == kI4x2) return {-128, 127};
  return dtype == kI16 ? std::pair(-32768, 32767)
                       : std::pair(INT32_MIN, INT32_MAX);
}

int64_t IntegerAt(const Tensor& tensor, int64_t index) {
  return tensor.present() ? static_cast<int64_t>(tensor.Get(index)) : 0;
}

Exact Saturated(int64_t value, const Attributes& a, DType dtype) {
  const auto [low, high] = RangeOf(dtype);
  return std::clamp<int64_t>(std::clamp<int64_t>(value, a.lowest, a.highest),
                             low, high);
}

// The operands of a kIntegerConv. The weight is i8, and not packed.
struct IntegerLayer {
  Attributes a;
  Tensor x, weight, bias, y, multipliers, shifts, zeros;
};

// x[N,C,...] that lies as [N,...,C], with `gap` elements between places.
Tensor ChannelsInnermost(DType dtype, const Dims& shape, int64_t gap = 0) {
  Dims strides(shape.size(), 1);
  int64_t next = shape[1] + gap;
  for (size_t axis = shape.size(); axis-- > 2; next *= shape[axis]) {
    strides[axis] = next;
  }
  strides[0] = next;
  return Strided(dtype, shape, strides);
}

// A padded x is a zero-padded x - padding, plus `padding` everywhere.
Values IntegerSums(const IntegerLayer& layer) {
  const Attributes& a = layer.a;
  const int64_t outputs = layer.y.shape[1];
  const Tensor x = Dense(kF64, layer.x.shape);
  const int32_t border = a.transposed ? a.input_offset : a.padding;
  for (int64_t i = 0; i < x.count(); ++i) x.Set(i, layer.x.Get(i) - border);
  const Tensor weight = Dense(kF64, layer.weight.shape);
  const Tensor bias = Dense(kF64, {outputs}, std::vector<Exact>(outputs));
  for (int64_t i = 0; i < weight.count(); ++i) {
    const int64_t filter = i / Count(Spatial(weight));
    int64_t output = filter / weight.shape[1];
    if (a.transposed) {
      output = output / (weight.shape[0] / a.groups) * weight.shape[1] +
               filter % weight.shape[1];
    }
    const Exact value = layer.weight.Get(i) - IntegerAt(layer.zeros, output);
    weight.Set(i, value);
    bias.Set(output, bias.Get(output) + value * (border - a.input_offset));
  }
  for (int64_t o = 0; o < outputs; ++o) {
    bias.Set(o, bias.Get(o) + IntegerAt(layer.bias, o));
  }
  return ConvReference(a, x, weight, bias, layer.y);
}

std::vector<Exact> IntegerResults(const IntegerLayer& layer) {
  const Values sums = IntegerSums(layer);
  const Tensor& y = layer.y;
  const int64_t plane = Count(Spatial(y));
  std::vector<Exact> results;
  for (int64_t i = 0; i < std::ssize(sums); ++i) {
    auto sum = static_cast<int64_t>(sums[i]);
    if (layer.x.dtype != kI16 || y.dtype == kI32) {
      sum = static_cast<int32_t>(sum);
    }
    const int64_t o = i / plane % y.shape[1];
    const auto multiplier =
        static_cast<int32_t>(IntegerAt(layer.multipliers, o));
    const auto shift = static_cast<int32_t>(IntegerAt(layer.shifts, o));
    if (y.dtype == kI32) {
      results.push_back(sum);
    } else if (y.dtype == kF32) {
      results.push_back(static_cast<float>(sum) *
                        ScaleAsFloat(multiplier, shift));
    } else {
      results.push_back(Saturated(
          Scale(layer.a.rounding, sum, multiplier, shift) + layer.a.zero_point,
          layer.a, y.dtype));
    }
  }
  return results;
}

// Of a dense weight with its outputs outermost.
Tensor InPanels(const Tensor& weight, int64_t outputs, int64_t groups) {
  const PanelLayout panels{outputs / groups, weight.count() / outputs, 4};
  Tensor packed = Cloned(weight);
  for (int64_t i = 0; i < weight.count(); ++i) {
    (*packed.storage)[panels.PackedOffset(i)] = (*weight.storage)[i];
  }
  return packed;
}

// Puts each two input channels of `weight` into one element of `pairs`.
Tensor InHalves(const Tensor& weight, Tensor pairs) {
  const int64_t taps = Count(Spatial(weight));
  for (int64_t i = 0; i < pairs.count(); ++i) {
    const int64_t first = i / taps * 2 * taps + i % taps;
    *pairs.Address(i) = (IntegerAt(weight, first) & 15) |
                        (IntegerAt(weight, first + taps) & 15) << 4;
  }
  pairs.dtype = kI4x2;
  return pairs;
}

class Quantized : public Conformance {
 protected:
  Tensor Spread(const Tensor& tensor) {
    const auto [low, high] = RangeOf(tensor.dtype);
    return Randomised(tensor, low, high);
  }

  int32_t AnyOf(DType dtype) {
    const auto [low, high] = RangeOf(dtype == kI32 ? kI16 : dtype);
    return static_cast<int32_t>(Between(low, high));
  }

  Rounding AnyRounding() { return fb::EnumValuesRounding()[Between(0, 2)]; }

  void ChooseBounds(Attributes& a, DType dtype) {
    if (OneIn(2)) return;
    const auto [low, high] = RangeOf(dtype == kI32 ? kI16 : dtype);
    a.lowest = static_cast<int32_t>(Between(low, low + (high - low) / 3));
    a.highest = static_cast<int32_t>(Between(high - (high - low) / 3, high));
  }

  // Gives a layer that has x, its weight and y all else, with scales that keep
  // most results within their bounds.
  void Complete(IntegerLayer& layer, bool dense) {
    const auto vector = [&](DType dtype, double low, double high) {
      const Dims shape = {layer.y.shape[1]};
      if (!dense) return Input(dtype, shape, low, high);
      return Randomised(Strided(dtype, shape, {OneIn(4) ? 0 : 1}), low, high);
    };
    Attributes& a = layer.a;
    const bool wide = layer.x.dtype == kI16;
    a.input_offset = OneIn(3) ? 0 : AnyOf(layer.x.dtype);
    a.padding = OneIn(2) ? a.input_offset : AnyOf(layer.x.dtype);
    layer.bias = Maybe(vector(wide && OneIn(2) ? kI64 : kI32, -9000, 9000));
    if (OneIn(5)) layer.zeros = vector(kI8, -128, 127);
    if (layer.y.dtype == kI32) return;
    const int least = -10 - (wide ? 8 : 0) + (layer.y.dtype == kI16 ? 8 : 0);
    layer.multipliers = vector(kI32, 1 << 30, INT32_MAX);
    layer.shifts = vector(kI8, least, least + 3);
    if (layer.y.dtype == kF32) return;
    // The weights may hold anything.
    if (OneIn(10)) layer.multipliers = vector(kI32, INT32_MIN, INT32_MAX);
    if (OneIn(10)) layer.shifts = vector(kI8, -40, 40);
    if (OneIn(10)) layer.bias = vector(kI32, INT32_MIN, INT32_MAX);
    a.rounding = AnyRounding();
    a.zero_point = AnyOf(layer.y.dtype) / 2;
    ChooseBounds(a, layer.y.dtype);
  }

  testing::AssertionResult Convolves(const IntegerLayer& layer,
                                     const Tensor& stored_weight) {
    Run(Op::kIntegerConv, layer.a,
        {In(layer.x), In(stored_weight), In(layer.bias), Out(layer.y),
         In(layer.multipliers), In(layer.shifts), In(layer.zeros)});
    return Holds(layer.y, IntegerResults(layer));
  }

  // Adds a spatial axis to the attributes and to the three shapes.
  void AddAxis(Attributes& a, int64_t spare, Dims& taps, Dims& wide,
               Dims& narrow) {
    const size_t i = taps.size();
    taps.push_back(OneIn(2) ? 3 : Between(1, 4));
    a.strides.push_back(OneIn(2) ? 1 : Between(2, 3));
    a.dilations.push_back(OneIn(5) ? 2 : 1);
    a.pads_before.push_back(Between(0, 2));
    a.pads_after.push_back(Between(a.transposed ? -2 : 0, 2));
    const int64_t short_by =
        Reach(a, taps, i) - a.pads_before[i] - a.pads_after[i];
    wide.push_back(std::max<int64_t>(short_by, 0) + Between(0, spare));
    narrow.push_back((wide[i] - short_by) / a.strides[i] + 1);
  }
};

INSTANTIATE_TEST_SUITE_P(, Quantized, testing::ValuesIn(IntegerDevices()),
                         [](const auto& test) { return test.param->name(); });

TEST_P(Quantized, ConvTakesAnyGeometryTypeAndLayout) {
  if (!GetParam()->convolves_integers()) GTEST_SKIP();
  for (int trial = 0; trial < 300; ++trial) {
    IntegerLayer layer{{.groups = Between(1, 3), .transposed = OneIn(4)}};
    Attributes& a = layer.a;
    const int64_t axes = Between(1, 3);
    Dims taps, wide, narrow;
    for (int64_t i = 0; i < axes; ++i) {
      AddAxis(a, 12 / axes / axes, taps, wide, narrow);
    }
    const bool halved = !a.transposed && OneIn(4);
    const int64_t batch = OneIn(20) ? 0 : Between(1, 2);
    const int64_t fan = (OneIn(3) ? 1 : AnyExtent()) * (halved ? 2 : 1);
    const int64_t filters = a.groups * (OneIn(3) ? 1 : AnyExtent());
    wide = Concat({batch, fan * a.groups}, wide);
    narrow = Concat({batch, filters}, narrow);
    layer.x = Spread(
        Input(kNarrowTypes[Between(0, 3)], a.transposed ? narrow : wide));
    layer.weight = Input(kI8, Concat({filters, fan}, taps), halved ? -8 : -128,
                         halved ? 7 : 127);
    layer.y = Output(OneIn(4) ? std::array{kI32, kF32}[Between(0, 1)]
                              : kNarrowTypes[Between(0, 3)],
                     a.transposed ? wide : narrow);
    Complete(layer, false);
    ASSERT_TRUE(Convolves(
        layer, halved ? InHalves(layer.weight,
                                 Output(kI8, Concat({filters, fan / 2}, taps)))
                      : layer.weight))
        << trial;
  }
}

// The layouts that the readers and the rewrites make, for which the backends
// have loops of their own.
TEST_P(Quantized, ConvRunsChannelsLastLayers) {
  if (!GetParam()->convolves_integers()) GTEST_SKIP();
  enum Kind { kOrdinary, kPointwise, kDepthwise, kGrouped, kTransposed, kEnd };
  for (int trial = 0; trial < 400; ++trial) {
    const int kind = trial % kEnd;
    IntegerLayer layer{{.transposed = kind == kTransposed && OneIn(2)}};
    Attributes& a = layer.a;
    Dims taps, wide, narrow;
    for (int64_t axes = OneIn(5) ? 1 : 2; axes > 0; --axes) {
      AddAxis(a, axes == 1 ? 7 : 3, taps, wide, narrow);
    }
    int64_t fan = OneIn(2) ? 4 * Between(1, 4) : Between(1, 9);
    int64_t filters = OneIn(12) ? Between(60, 70) : Between(1, 9);
    if (kind == kPointwise) {
      taps = a.strides = a.dilations = Dims(taps.size(), 1);
      a.pads_before = a.pads_after = Dims(taps.size(), 0);
      if (OneIn(3)) {
        std::ranges::fill(wide, 1);
        fan = Between(1, 700);
      }
      narrow = wide;
    } else if (kind == kDepthwise) {
      a.groups = Between(1, 37);
      fan = 1;
      filters = OneIn(5) ? 2 : 1;
    } else if (kind == kGrouped) {
      a.groups = Between(2, 3);
    } else if (OneIn(8)) {
      fan = Between(30, 70);
      filters = Between(1, 4);
    }
    filters *= a.groups;
    wide = Concat({OneIn(4) ? 2 : 1, fan * a.groups}, wide);
    narrow = Concat({wide[0], filters}, narrow);
    const DType dtype = OneIn(2) ? kI8 : kNarrowTypes[Between(0, 3)];
    layer.x = Spread(ChannelsInnermost(dtype, a.transposed ? narrow : wide,
                                       OneIn(4) ? Between(1, 4) : 0));
    layer.y = ChannelsInnermost(
        OneIn(8) ? std::array{kI32, kF32}[Between(0, 1)] : dtype,
        a.transposed ? wide : narrow, OneIn(4) ? Between(1, 4) : 0);
    // A depthwise weight may have its channels innermost, as TFLite's has.
    const bool across = a.transposed || (kind == kDepthwise && !OneIn(4));
    layer.weight = ChannelsInnermost(
        kI8, Concat(across ? Dims{fan, filters} : Dims{filters, fan}, taps));
    if (across) layer.weight = layer.weight.Transposed(0, 1);
    const bool halved = !across && fan % 2 == 0 && OneIn(5);
    Randomised(layer.weight, halved ? -8 : -128, halved ? 7 : 127);
    Complete(layer, true);
    const int64_t outputs = layer.y.shape[1];
    a.packed = !halved && across == a.transposed &&
               layer.weight.count() / outputs % 4 == 0 && OneIn(2);
    Tensor stored = layer.weight;
    if (a.packed) stored = InPanels(stored, outputs, a.groups);
    if (halved) {
      stored = InHalves(
          stored, ChannelsInnermost(kI8, Concat({filters, fan / 2}, taps)));
    }
    ASSERT_TRUE(Convolves(layer, stored)) << trial;
  }
}

// Larger than what the CPU's kernels stage or sum at once, or give one thread.
TEST_P(Quantized, ConvRunsInParts) {
  if (!GetParam()->convolves_integers()) GTEST_SKIP();
  struct Sizes {
    int64_t inputs, outputs, groups, height, width, taps, stride, dilation;
    bool transposed = false;
  };
  for (const Sizes& s : {Sizes{3, 2, 1, 2, 530, 3, 1, 1},
                         {280, 1, 1, 20, 20, 1, 1, 1},
                         {32, 200, 1, 3, 4, 1, 1, 1},
                         {600, 40, 1, 1, 2, 1, 1, 1},
                         {2, 2, 2, 9, 300, 3, 2, 1},
                         {2, 6, 2, 24, 24, 3, 1, 9},
                         {8, 8, 8, 5, 24, 3, 1, 1},
                         {16, 32, 16, 2, 600, 3, 1, 1},
                         {32, 32, 32, 9, 6, 3, 1, 2},
                         {4, 16, 1, 3, 5, 1, 1, 1},
                         {70, 70, 70, 4, 4, 5, 1, 1},
                         {66, 66, 66, 2, 2, 7, 1, 1},
                         {2, 1, 1, 24, 30, 3, 2, 1, true}}) {
    const Dims pads(2, s.taps / 2 * s.dilation);
    IntegerLayer layer{{.strides = Dims(2, s.stride),
                        .pads_before = pads,
                        .pads_after = pads,
                        .dilations = Dims(2, s.dilation),
                        .groups = s.groups,
                        .transposed = s.transposed}};
    const auto slid = [&](int64_t extent) {
      return (s.transposed ? (extent - 1) * s.stride
                           : (extent - 1) / s.stride) +
             1;
    };
    const DType dtype = kNarrowTypes[Between(0, 3)];
    layer.x =
        Spread(ChannelsInnermost(dtype, {1, s.inputs, s.height, s.width}));
    layer.y =
        ChannelsInnermost(dtype, {1, s.outputs, slid(s.height), slid(s.width)});
    layer.weight = Spread(ChannelsInnermost(
        kI8, s.transposed
                 ? Dims{s.inputs, s.outputs, s.taps, s.taps}
                 : Dims{s.outputs, s.inputs / s.groups, s.taps, s.taps}));
    Complete(layer, true);
    layer.a.packed = s.outputs == 200;
    ASSERT_TRUE(Convolves(layer, layer.a.packed
                                     ? InPanels(layer.weight, s.outputs, 1)
                                     : layer.weight))
        << s.inputs << " to " << s.outputs;
  }
}

TEST_P(Quantized, SumsAndMaximaRunAcrossChannels) {
  for (int trial = 0; trial < 40; ++trial) {
    const Dims shape = {Between(1, 2), Between(1, 90), Between(1, 9)};
    const Tensor x =
        Spread(ChannelsInnermost(kNarrowTypes[Between(0, 3)], shape));
    const bool sums = !OneIn(3);
    const Tensor y = Output(sums ? kI32 : x.dtype, {shape[0], shape[1]});
    Run(Op::kReduce,
        {.reduction = sums ? Reduction::kSum : Reduction::kMax, .axes = 1},
        {In(x), Out(y)});
    std::vector<Exact> expected(y.count(), sums ? 0 : INT16_MIN);
    for (int64_t i = 0; i < x.count(); ++i) {
      Exact& total = expected[i / shape[2]];
      total = sums ? total + x.Get(i) : std::max(total, x.Get(i));
    }
    ASSERT_TRUE(Holds(y, expected)) << trial;
  }
}

TEST_P(Quantized, BytesAreTransposedAndConverted) {
  for (int trial = 0; trial < 60; ++trial) {
    const Dims shape = {1, OneIn(2) ? Between(2, 4) : Between(14, 40),
                        OneIn(2) ? Between(14, 40) : Between(60, 150)};
    const DType dtype = kNarrowTypes[Between(0, 3)];
    const Tensor x = Spread(Dense(dtype, shape));
    const Values values = x.ToValues();
    // There and back, in each way.
    Tensor from = x;
    for (const Tensor& to :
         {ChannelsInnermost(dtype, shape), Dense(dtype, shape),
          Dense(kF32, shape), Dense(dtype, shape)}) {
      Run(Op::kCopy, {}, {In(from), Out(to)});
      ASSERT_TRUE(Holds(to, {values.begin(), values.end()})) << trial;
      from = to;
    }
  }
}

TEST_P(Quantized, ABackendWithoutConvNamesIt) {
  if (GetParam()->convolves_integers()) return;
  const auto backend = GetParam()->MakeBackend();
  ASSERT_TRUE(backend->Reserve({.steps = 1}).ok());
  const Status status = backend->Prepare({.op = Op::kIntegerConv});
  EXPECT_EQ(status.code, Code::kNoKernel);
  EXPECT_NE(std::strstr(status.message, "integer_conv"), nullptr);
}

TEST_P(Quantized, EachRoundingGivesKnownValues) {
  // A quarter of each is -1.5, -1.25, -0.5, 0.25, 0.5, 1.25 and 2.5.
  const Tensor x = Vector(kI8, {-6, -5, -2, 1, 2, 5, 10});
  const Tensor y = Dense(kI8, x.shape);
  const auto quarter = [&](Rounding rounding) {
    Run(Op::kRescale,
        {.rounding = rounding, .scalings = {{}, {1 << 30, -1, 0}}},
        {In(x), Out(y)});
    return y;
  };
  EXPECT_TRUE(Holds(quarter(Rounding::kTwice), {-2, -1, -1, 1, 1, 2, 3}));
  EXPECT_TRUE(Holds(quarter(Rounding::kOnce), {-1, -1, 0, 0, 1, 1, 3}));
  EXPECT_TRUE(Holds(quarter(Rounding::kFloat), {-2, -1, 0, 0, 0, 1, 2}));
}

int64_t Rescaled(const Attributes& a, int64_t first, int64_t second) {
  const fb::Scaling& result = a.scalings.back();
  const auto scaled = [&](int64_t x, const fb::Scaling& by) {
    return Scale(a.rounding, x, by.multiplier(), by.shift());
  };
  const auto real = [](const fb::Scaling& by) {
    return ScaleAsFloat(by.multiplier(), by.shift());
  };
  int64_t p = first - a.scalings[0].zero_point();
  if (a.scalings.size() == 2) return scaled(p, result);
  int64_t q = second - a.scalings[1].zero_point();
  if (a.function == Function::kMul) return scaled(p * q, result);
  p *= 1 << a.headroom;
  q *= 1 << a.headroom;
  const int sign = a.function == Function::kAdd ? 1 : -1;
  if (a.rounding != Rounding::kFloat) {
    return scaled(scaled(p, a.scalings[0]) + sign * scaled(q, a.scalings[1]),
                  result);
  }
  // Apart, so that no compiler fuses a product with the sum.
  const volatile float left = static_cast<float>(p) * real(a.scalings[0]);
  const volatile float right =
      static_cast<float>(sign * q) * real(a.scalings[1]);
  return RoundToEven((left + right) * real(result));
}

TEST_P(Quantized, RescaleTakesAnyFunctionTypeAndLayout) {
  constexpr Function kFunctions[] = {Function::kAdd, Function::kAdd,
                                     Function::kSub, Function::kMul};
  for (int trial = 0; trial < 400; ++trial) {
    // Half are long, dense and of one type, as a model's are.
    const bool plain = OneIn(2);
    const DType common = kNarrowTypes[Between(0, 3)];
    const auto type = [&] {
      return plain ? common : OneIn(6) ? kI32 : kNarrowTypes[Between(0, 3)];
    };
    const Dims shape = plain ? Dims{2, Between(1, 90)} : AnyShape(0, 4);
    Attributes a{.function = kFunctions[Between(0, 3)],
                 .rounding = AnyRounding()};
    const bool wild = OneIn(8);
    const auto scaling = [&](DType dtype, int64_t shift) {
      a.scalings.emplace_back(Between(wild ? INT32_MIN : 1 << 30, INT32_MAX),
                              wild ? Between(-40, 40) : shift - Between(0, 2),
                              AnyOf(dtype) / 2);
    };
    std::vector<Operand> operands;
    for (int64_t i = OneIn(4) ? 1 : 2; i > 0; --i) {
      const DType dtype = type();
      operands.push_back(
          In(Spread(plain ? Dense(dtype, shape) : Input(dtype, shape))));
      scaling(dtype, 0);
    }
    const bool binary = operands.size() == 2;
    const bool multiplies = binary && a.function == Function::kMul;
    if (binary && !multiplies) {
      a.headroom = OneIn(3) ? Between(0, 30) : common == kI16 ? 15 : 20;
    }
    const Tensor first = Cloned(operands.front().tensor);
    const Tensor second = Cloned(operands.back().tensor);
    Tensor y = plain ? Dense(common, shape) : Output(type(), shape);
    if (plain && OneIn(2)) y = operands[Between(0, binary ? 1 : 0)].tensor;
    scaling(y.dtype, multiplies ? -6 : 1 - a.headroom);
    ChooseBounds(a, y.dtype);
    operands.push_back(Out(y));
    Run(Op::kRescale, a, operands);
    std::vector<Exact> expected(y.count());
    for (int64_t i = 0; i < y.count(); ++i) {
      expected[i] =
          Saturated(Rescaled(a, IntegerAt(first, i), IntegerAt(second, i)) +
                        a.scalings.back().zero_point(),
                    a, y.dtype);
    }
    ASSERT_TRUE(Holds(y, expected)) << trial;
  }
}

// The CPU estimates these, and must know which are too near a half for that.
TEST_P(Quantized, SumsOfBytesAreExactNearHalves) {
  for (int trial = 0; trial < 12; ++trial) {
    const DType dtype = trial % 2 == 0 ? kI8 : kU8;
    const Dims shape = {5000};
    const Tensor first = Spread(Dense(dtype, shape));
    const Tensor second = Spread(Dense(dtype, shape));
    const Tensor y = Dense(dtype, shape);
    // A scale just off a short fraction leaves many sums just off a half.
    const auto nearly = [&](int bits) {
      return (Between(1 << bits, (2 << bits) - 1) << (30 - bits)) +
             Between(0, 300);
    };
    const Attributes a{
        .function = OneIn(3) ? Function::kSub : Function::kAdd,
        .rounding = fb::EnumValuesRounding()[trial % 3],
        .scalings = {{1 << 30, 0, AnyOf(dtype)},
                     {static_cast<int32_t>(nearly(3)), -1, AnyOf(dtype)},
                     {static_cast<int32_t>(nearly(2)), -19, AnyOf(dtype)}},
        .headroom = 20};
    Run(Op::kRescale, a, {In(first), In(second), Out(y)});
    std::vector<Exact> expected(y.count());
    for (int64_t i = 0; i < y.count(); ++i) {
      expected[i] =
          Saturated(Rescaled(a, IntegerAt(first, i), IntegerAt(second, i)) +
                        a.scalings.back().zero_point(),
                    a, dtype);
    }
    ASSERT_TRUE(Holds(y, expected)) << trial;
  }
}

TEST_P(Quantized, LookupTakesAnyTypeAndLayout) {
  constexpr DType kResults[] = {kI8, kU8, kI16, kI32, kF16, kF32};
  for (int trial = 0; trial < 90; ++trial) {
    const Tensor table = Randomised(Dense(kResults[trial % 6], {256}), -99, 99);
    Attributes a;
    a.entries.resize(table.storage->size() / sizeof(uint32_t));
    std::memcpy(a.entries.data(), table.storage->data(), table.storage->size());
    const Dims shape = OneIn(3) ? Dims{Between(1, 300)} : AnyShape(0, 4);
    const bool in_place = trial % 6 < 2 && OneIn(2);
    const Tensor y = Output(table.dtype, shape);
    const Tensor x = Spread(in_place ? y : Input(OneIn(2) ? kI8 : kU8, shape));
    std::vector<Exact> expected(y.count());
    for (int64_t i = 0; i < y.count(); ++i) {
      expected[i] = table.Get(*x.Address(i));
    }
    Run(Op::kLookup, a, {In(x), Out(y)});
    ASSERT_TRUE(Holds(y, expected)) << trial;
  }
}

Attributes Exponentials(double scale) {
  Attributes a;
  for (int d = 0; d < 256; ++d) {
    a.entries.push_back(static_cast<uint32_t>(
        std::min<double>(std::exp(-d * scale) * 0x1p31, INT32_MAX)));
  }
  return a;
}

// The comparisons with TFLite Micro hold it to the last bit.
TEST_P(Quantized, SoftmaxIsTheTrueOneRounded) {
  for (int trial = 0; trial < 100; ++trial) {
    const double scale = static_cast<double>(Between(1, 100)) / 500;
    const int64_t length = trial % 25 == 0 ? 5000 : Between(1, 40);
    const Dims shape = Concat(length > 40 ? Dims{} : AnyShape(0, 2), {length});
    const Tensor y = Output(kNarrowTypes[Between(0, 3)], shape);
    const Tensor x = Spread(
        y.dtype != kI16 && OneIn(3) ? y : Input(OneIn(2) ? kI8 : kU8, shape));
    const Values xs = x.ToValues();
    Run(Op::kIntegerSoftmax, Exponentials(scale), {In(x), Out(y)});
    const auto [low, high] = RangeOf(y.dtype);
    for (int64_t row = 0; row < y.count(); row += length) {
      double sum = 0;
      for (int64_t i = row; i < row + length; ++i) {
        sum += std::exp(xs[i] * scale);
      }
      for (int64_t i = row; i < row + length; ++i) {
        const double share = std::exp(xs[i] * scale) / sum * (high - low + 1);
        // The sum's terms have 19 bits.
        ASSERT_NEAR(IntegerAt(y, i), std::min<double>(low + share, high),
                    0.501 + share * 0x1p-20 * length)
            << trial;
      }
    }
  }
}

TEST_P(Quantized, SoftmaxTakesAnyTable) {
  const Tensor x = Vector(kI8, {3, 3, -128, 127});
  const Tensor y = Dense(kI8, x.shape);
  Run(Op::kIntegerSoftmax, {.entries = std::vector<uint32_t>(256, 0)},
      {In(x), Out(y)});
  EXPECT_TRUE(Holds(y, {-128, -128, -128, -128}));
  Run(Op::kIntegerSoftmax, {.entries = std::vector(256, UINT32_MAX)},
      {In(x), Out(y)});
  EXPECT_TRUE(Holds(y, {-64, -64, -64, -64}));
}

// The pools of floats are tested against their definitions.
TEST_P(Quantized, PoolsAreThoseOfFloatsRounded) {
  for (int trial = 0; trial < 200; ++trial) {
    Attributes a{.pooling = fb::EnumValuesPooling()[trial % 4]};
    const int64_t axes = Between(1, 3);
    Dims wide, narrow;
    for (int64_t i = 0; i < axes; ++i) {
      AddAxis(a, 12 / axes / axes, a.window, wide, narrow);
      narrow[i] += Between(0, 1);
      if (a.pooling != Pooling::kAdaptiveAverage) continue;
      wide[i] = Between(1, 6);
      narrow[i] = AnyExtent();
    }
    if (Count(wide) == 0) continue;
    const Dims planes = {Between(1, 2),
                         OneIn(4) ? Between(6, 70) : AnyExtent()};
    wide = Concat(planes, wide);
    narrow = Concat(planes, narrow);
    const DType dtype = kNarrowTypes[Between(0, 3)];
    const bool last = OneIn(2);
    const Tensor x =
        Spread(last ? ChannelsInnermost(dtype, wide) : Input(dtype, wide));
    const Tensor y =
        last ? ChannelsInnermost(dtype, narrow) : Output(dtype, narrow);
    Run(Op::kPool, a, {In(x), Out(y), Out({})});

    const Values xs = x.ToValues();
    const Tensor reals = Dense(kF64, narrow);
    Run(Op::kPool, a,
        {In(Dense(kF64, wide, {xs.begin(), xs.end()})), Out(reals), Out({})});
    std::vector<Exact> expected(y.count());
    for (int64_t i = 0; i < y.count(); ++i) {
      // A half may have come out slightly less.
      expected[i] = std::max<Exact>(std::round(reals.Get(i) * (1 + 1e-12)),
                                    RangeOf(dtype).first);
    }
    ASSERT_TRUE(Holds(y, expected)) << trial;
  }
}

}  // namespace
}  // namespace memplan::conformance
