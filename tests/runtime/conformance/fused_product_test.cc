// kMatmul and kConv as the rewrites for speed leave them: with addends,
// activations, packed weights and channels-last images, at sizes that end
// partway through a kernel's vectors, panels and chunks.

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <string>

#include "tests/runtime/conformance/harness.h"
#include "tests/runtime/conformance/products.h"

namespace memplan::conformance {
namespace {

using enum fb::DType;

struct Activation {
  const char* name;
  double (*apply)(double);
  // Value 0 is the sum. The literals follow, and then the links' results.
  Values literals;
  std::vector<fb::Link> links;
};

// The first three give an infinity a definite result.
const std::vector<Activation>& Activations() {
  using enum fb::Function;
  const auto link = [](Function function, uint8_t a, uint8_t b = 255,
                       uint8_t c = 255) {
    return fb::Link(function, false, kF32, a, b, c);
  };
  const auto gelu = [](double x) {
    return x / 2 * (1 + std::erf(x * std::sqrt(0.5)));
  };
  // clang-format off
  static const std::vector<Activation> rows = {
      {"none", [](double x) { return x; }, {}, {}},
      {"relu", [](double x) { return x < 0 ? 0 : x; }, {}, {link(kRelu, 0)}},
      {"clamp", [](double x) { return std::clamp(x, -0.5, 1.5); },
       {1.5, -0.5}, {link(kClamp, 0, 2, 1)}},
      {"hardswish", [](double x) { return x * std::clamp(x + 3, 0.0, 6.0) / 6; },
       {}, {link(kHardSwish, 0)}},
      {"silu", [](double x) { return x / (1 + std::exp(-x)); },
       {}, {link(kSilu, 0)}},
      {"gelu", gelu, {}, {link(kGelu, 0)}},
      {"gelu in links", gelu, {std::sqrt(0.5), 1, 0.5},
       {link(kMul, 0, 1), link(kErf, 4), link(kAdd, 5, 2), link(kMul, 0, 3),
        link(kMul, 7, 6)}},
      // These two only look like a plain relu and clamp.
      {"relu, then more", [](double x) { return (x < 0 ? 0 : x) - x; },
       {}, {link(kRelu, 0), link(kSub, 1, 0)}},
      {"clamp of a literal", [](double x) { return std::min(std::max(x, 0.25), 1.0); },
       {0.25, 1}, {link(kClamp, 1, 0, 2)}},
  };
  // clang-format on
  return rows;
}

// `weight` is dense, with each of its outputs' elements together.
Tensor InPanels(const Tensor& weight, int64_t outputs, int64_t groups) {
  const Tensor packed = Cloned(weight);
  const int64_t start = weight.offset * ElementBytes(weight.dtype);
  const int64_t row_bytes = (std::ssize(*weight.storage) - start) / outputs;
  const uint8_t* from = weight.storage->data() + start;
  uint8_t* to = packed.storage->data() + start;
  for (int64_t first = 0; first < outputs;) {
    const int64_t group = outputs / groups;
    const int64_t end = std::min(first + 64, (first / group + 1) * group);
    for (int64_t word = 0; word < row_bytes; word += 4) {
      for (int64_t output = first; output < end; ++output, to += 4) {
        std::memcpy(to, from + output * row_bytes + word, 4);
      }
    }
    first = end;
  }
  return packed;
}

struct ProductStep {
  Op op = Op::kMatmul;
  Attributes attributes;
  Tensor x, weight, bias, y;
  // Whether the weight can be packed, if its depth is whole words.
  bool packs = false;
  // Whether an operand holds an infinity or NaN.
  bool special = false;
};

struct ConvSizes {
  int64_t batch = 1;
  // Of one group.
  int64_t inputs = 1;
  int64_t outputs = 1;
  // Of x. One that is too short for a single output grows.
  Dims sides;
  Dims taps;
  // Whether to keep to f32 and the layouts that the planner chooses.
  bool usual = false;
};

class FusedProduct : public Conformance {
 protected:
  // A device without tiles has no edges to find, and is slow.
  int Trials(int count) const {
    const std::string name = GetParam()->name();
    return name == "reference" || name == "emulated_cuda" ? count / 5 : count;
  }

  int64_t OneOf(const Dims& values) {
    return values[Between(0, std::ssize(values) - 1)];
  }
  // Often a multiple of 16, or next to one.
  int64_t Ragged(int64_t most) {
    if (most < 17 || OneIn(2)) return Between(1, most);
    return 16 * Between(1, (most - 1) / 16) + Between(-1, 1);
  }
  DType MostlyF32() { return !OneIn(4) ? kF32 : OneIn(3) ? kF16 : kBF16; }

  // With the axes in this order, outermost first, and `gap` elements after each
  // run of the innermost. It may start at an odd element.
  Tensor Ordered(DType dtype, const Dims& shape, const Dims& order,
                 int64_t gap = 0) {
    Dims strides(shape.size());
    int64_t next = 1;
    for (size_t i = order.size(); i-- > 0; gap = 0) {
      strides[order[i]] = next;
      next = next * shape[order[i]] + gap;
    }
    Tensor tensor = Strided(dtype, shape, strides);
    tensor.offset = OneIn(4) ? Between(1, 3) : 0;
    tensor.storage->resize(
        tensor.storage->size() + tensor.offset * ElementBytes(dtype), 0x7b);
    return tensor;
  }

  Tensor Matrices(DType dtype, const Dims& shape, bool by_columns,
                  int64_t gap) {
    Dims order(shape.size());
    std::iota(order.begin(), order.end(), 0);
    if (by_columns) std::swap(order.rbegin()[0], order.rbegin()[1]);
    return Ordered(dtype, shape, order, gap);
  }

  static Dims SpatialAxes(const Dims& shape) {
    Dims axes(shape.size() - 2);
    std::iota(axes.begin(), axes.end(), 2);
    return axes;
  }

  // Mostly channels-last, and then sometimes a slice of more channels.
  Tensor Image(DType dtype, const Dims& shape, bool usual) {
    if (!usual && OneIn(8)) return Output(dtype, shape);
    const Dims spatial = SpatialAxes(shape);
    if (!usual && OneIn(3))
      return Ordered(dtype, shape, Concat({0, 1}, spatial));
    return Ordered(dtype, shape, Concat(Concat({0}, spatial), {1}),
                   OneIn(3) ? Between(1, 20) : 0);
  }

  // Keeps the sums near 1, where activations bend.
  Tensor AsWeight(const Tensor& tensor, int64_t depth) {
    const double most = 2 / std::sqrt(static_cast<double>(depth));
    return Randomised(tensor, -most, most);
  }

  ProductStep AnyMatmul(const Dims& batch, int64_t m, int64_t n, int64_t k) {
    const DType dtype = OneIn(3) ? kBF16 : MostlyF32();
    const auto gap = [&] { return OneIn(3) ? Between(1, 5) : 0; };
    ProductStep step;
    step.packs = OneIn(2);
    if (step.packs && dtype != kF32) k += k % 2;
    if (OneIn(4)) step.attributes.alpha = -0.5;
    if (OneIn(4)) step.attributes.beta = OneIn(4) ? 0 : 2;
    const bool by_columns = OneIn(8);
    step.x =
        Randomised(Matrices(dtype, Concat(batch, {m, k}), by_columns, gap()));

    const bool shared = step.packs || OneIn(2);
    const Dims b = Concat(shared ? Dims{} : batch, {k, n});
    const bool b_by_columns = OneIn(2);
    step.weight = AsWeight(step.packs ? Matrices(dtype, b, true, 0)
                           : OneIn(8) ? Output(dtype, b)
                                      : Matrices(dtype, b, b_by_columns, gap()),
                           k);

    const Dims y = Concat(batch, {m, n});
    const DType result = OneIn(2) ? dtype : kF32;
    step.y = OneIn(8) ? Output(result, y) : Matrices(result, y, false, gap());
    const DType bias = OneIn(4) ? kF32 : dtype;
    step.bias = OneIn(6)   ? Filled(bias, {m}).Expanded(1, n)
                : OneIn(5) ? Filled(bias, {m, n})
                           : Randomised(Dense(bias, {n})).Expanded(0, m);
    for (size_t i = batch.size(); i-- > 0;) {
      if (shared) step.weight = step.weight.Expanded(0, batch[i]);
      step.bias = step.bias.Expanded(0, batch[i]);
    }
    step.bias = OneIn(8) ? Filled(bias, y) : Maybe(step.bias);
    return step;
  }

  ProductStep AnyConv(const Attributes& a, ConvSizes sizes) {
    auto& [batch, inputs, outputs, sides, taps, usual] = sizes;
    usual = usual || OneIn(2);
    Dims places;
    for (size_t i = 0; i < sides.size(); ++i) {
      const int64_t over =
          Reach(a, taps, i) - a.pads_before[i] - a.pads_after[i];
      if (a.transposed) {
        while ((sides[i] - 1) * a.strides[i] + over < 1) ++sides[i];
        places.push_back((sides[i] - 1) * a.strides[i] + over);
      } else {
        sides[i] = std::max(sides[i], over);
        places.push_back((sides[i] - over) / a.strides[i] + 1);
      }
    }
    const DType dtype = usual ? kF32 : MostlyF32();
    ProductStep step{Op::kConv, a};
    step.x = Randomised(
        Image(dtype, Concat({batch, inputs * a.groups}, sides), usual));
    step.y = Image(OneIn(4) ? kF32 : dtype,
                   Concat({batch, outputs * a.groups}, places), usual);
    step.bias = Maybe(Randomised(Dense(dtype, {outputs * a.groups})));

    const Dims weight = Concat(a.transposed ? Dims{inputs * a.groups, outputs}
                                            : Dims{outputs * a.groups, inputs},
                               taps);
    const int64_t o = a.transposed ? 1 : 0;
    const int64_t i = 1 - o;
    const Dims spatial = SpatialAxes(weight);
    const bool depthwise = inputs == 1 && a.groups > 1;
    const Dims orders[] = {Concat({o}, Concat(spatial, {i})),
                           Concat({o, i}, spatial), Concat(spatial, {i, o}),
                           Concat({i, o}, spatial)};
    const int64_t order = !usual ? Between(0, 3) : depthwise ? 2 : 0;
    step.packs =
        order < 2 && (!a.transposed || a.groups == 1) && (usual || OneIn(2));
    step.weight =
        AsWeight(Ordered(dtype, weight, orders[order]), inputs * Count(taps));
    return step;
  }

  static Attributes Square(int64_t stride, int64_t pad) {
    return {.strides = {stride, stride},
            .pads_before = {pad, pad},
            .pads_after = {pad, pad},
            .dilations = {1, 1}};
  }

  void Spoil(ProductStep& step, const Tensor& operand, int64_t index) {
    operand.Set(index, OneIn(2) ? kNan : OneIn(2) ? kInf : -kInf);
    step.special = true;
  }

  Tensor AnyAddend(const Tensor& y, bool is_image) {
    if (OneIn(2)) return {};
    if (OneIn(6)) return Input(y.dtype, y.shape);
    if (OneIn(2)) return Randomised(y);
    return Randomised(is_image
                          ? Image(y.dtype, y.shape, true)
                          : Matrices(y.dtype, y.shape, false, Between(0, 1)));
  }

  // Runs the step with any addend and activation.
  testing::AssertionResult Matches(ProductStep step) {
    auto& [op, a, x, weight, bias, y, packs, special] = step;
    const bool is_conv = op == Op::kConv;
    Values expected =
        (is_conv ? ConvReference : MatmulReference)(a, x, weight, bias, y);
    const Tensor addend = AnyAddend(y, is_conv);
    const Values addends = addend.ToValues(y.count(), 0);
    const Activation& activation = Activations()[Between(
        0, special || OneIn(2) ? 2 : std::ssize(Activations()) - 1)];
    double largest = 0;
    for (size_t i = 0; i < expected.size(); ++i) {
      if (std::isfinite(expected[i])) {
        largest = std::max(largest, std::abs(expected[i]));
      }
      expected[i] = activation.apply(expected[i] + addends[i]);
    }
    for (const double literal : activation.literals) {
      a.literals.emplace_back(0, literal, 0);
    }
    a.links = activation.links;
    if (!a.links.empty()) {
      const fb::Link last = a.links.back();
      a.links.back() = {last.function(), false,    y.dtype,
                        last.a(),        last.b(), last.c()};
    }

    const int64_t outputs = is_conv ? y.shape[1] : y.shape.back();
    const int64_t depth = is_conv ? weight.count() / outputs : x.shape.back();
    a.packed = packs && depth * ElementBytes(x.dtype) % 4 == 0;
    std::vector<Operand> operands = {
        In(x), In(a.packed ? InPanels(weight, outputs, a.groups) : weight),
        In(bias), Out(y)};
    if (addend.present()) operands.push_back(In(addend));
    Run(op, a, operands);

    // The scale counts in 2e-6. A 16-bit y may be rounded before its addend
    // and its activation.
    double scale = a.winograd ? 100 : 20;
    if (y.dtype != kF32 && (addend.present() || !a.links.empty())) {
      scale += (largest + 2) * (y.dtype == kBF16 ? 3000 : 400);
    }
    testing::AssertionResult result = IsClose(y, expected, kF32, scale);
    if (result) return result;
    using testing::PrintToString;
    for (const auto& [tensor, access] : operands) {
      result << "\n  " << DTypeName(tensor.dtype) << PrintToString(tensor.shape)
             << " by " << PrintToString(tensor.strides) << " at "
             << tensor.offset;
    }
    return result << "\n  activation " << activation.name << ", packed "
                  << a.packed << ", in place " << (addend.storage == y.storage)
                  << ", special " << special << ", strides "
                  << PrintToString(a.strides) << ", dilations "
                  << PrintToString(a.dilations) << ", pads "
                  << PrintToString(Concat(a.pads_before, a.pads_after));
  }
};

TEST_P(FusedProduct, MatmulOfFewRows) {
  for (int trial = 0; trial < Trials(200); ++trial) {
    const int64_t m = OneIn(4) ? 1 : trial % 20 + 1;
    const int64_t n = Ragged(200);
    const int64_t k = Ragged(OneIn(2) ? 20 : 80);
    ASSERT_TRUE(Matches(AnyMatmul({}, m, n, k))) << trial;
  }
}

TEST_P(FusedProduct, MatmulOfGreatDepth) {
  for (int trial = 0; trial < Trials(50); ++trial) {
    const int64_t m = Between(1, OneIn(2) ? 4 : 20);
    const int64_t n = Ragged(OneIn(3) ? 140 : 34);
    const int64_t k =
        OneIn(2) ? Between(200, 1300) : OneOf({512, 1024}) + Between(-2, 2);
    ASSERT_TRUE(Matches(AnyMatmul({}, m, n, k))) << trial;
  }
}

TEST_P(FusedProduct, MatmulOfManyRows) {
  for (int trial = 0; trial < Trials(25); ++trial) {
    const bool deep = trial % 8 == 7;
    const int64_t m = Between(21, deep ? 150 : 400);
    const int64_t n = Ragged(deep ? 80 : 150);
    const int64_t k = deep ? Between(1025, 1100) : Ragged(70);
    ASSERT_TRUE(Matches(AnyMatmul({}, m, n, k))) << trial;
  }
}

TEST_P(FusedProduct, MatmulOfBatches) {
  for (int trial = 0; trial < Trials(80); ++trial) {
    Dims batch = {Between(1, 4)};
    if (OneIn(2)) batch.push_back(Between(1, 3));
    const Dims sides = {OneIn(4) ? 1 : Between(1, 15), Ragged(70), Ragged(34)};
    ASSERT_TRUE(Matches(AnyMatmul(batch, sides[0], sides[1], sides[2])))
        << trial;
  }
}

TEST_P(FusedProduct, NanAndInfinityReachTheirOwnOutputs) {
  for (int trial = 0; trial < Trials(150); ++trial) {
    const Dims sizes = {Between(1, 9), Ragged(70), Ragged(20)};
    const auto [m, n, k] = std::tuple(sizes[0], sizes[1], sizes[2]);
    Attributes a = Square(Between(1, 2), 1);
    a.transposed = trial % 4 == 2;
    a.groups = trial % 4 == 3 ? n : 1;
    ProductStep step =
        trial % 4 == 0
            ? AnyMatmul({}, m, n, k)
            : AnyConv(a,
                      {1, a.groups > 1 ? 1 : k, n / a.groups, {3, m}, {3, 3}});
    Spoil(step, step.x, Between(0, step.x.count() - 1));
    ASSERT_TRUE(Matches(step)) << trial;
  }
}

TEST_P(FusedProduct, ConvOfAnyGeometry) {
  for (int trial = 0; trial < Trials(200); ++trial) {
    const int64_t axes = Between(1, 3);
    Attributes a{.groups = OneIn(3) ? Between(2, 3) : 1,
                 .transposed = OneIn(4),
                 .winograd = OneIn(8)};
    ConvSizes sizes{Between(1, 2), Ragged(OneIn(4) ? 20 : 5),
                    Ragged(OneIn(4) && axes < 3 ? 80 : 18)};
    for (int64_t i = 0; i < axes; ++i) {
      const int64_t most_pad = axes < 3 && OneIn(4) ? 5 : 1;
      sizes.taps.push_back(Between(1, axes < 3 && OneIn(4) ? 6 : 3));
      sizes.sides.push_back(Between(1, axes == 1 ? 40 : axes == 2 ? 8 : 3));
      a.strides.push_back(OneIn(2) ? 1 : Between(2, 3));
      a.dilations.push_back(OneIn(4) ? Between(2, 3) : 1);
      a.pads_before.push_back(Between(0, most_pad));
      a.pads_after.push_back(Between(a.transposed ? -2 : 0, most_pad));
    }
    ASSERT_TRUE(Matches(AnyConv(a, sizes))) << trial;
  }
}

TEST_P(FusedProduct, ConvLayers) {
  // The most inputs, outputs and side; then the taps and the groups.
  const Dims layers[] = {{3, 40, 30, 3, 1},   {3, 70, 16, 7, 1},
                         {100, 150, 9, 1, 1}, {20, 40, 30, 1, 1},
                         {1100, 70, 4, 1, 1}, {40, 140, 7, 3, 1},
                         {150, 70, 5, 3, 1},  {18, 18, 20, 3, 1},
                         {8, 70, 6, 3, 2},    {8, 8, 9, 3, 9}};
  for (int trial = 0; trial < Trials(80); ++trial) {
    const Dims& layer = layers[trial % std::size(layers)];
    const int64_t taps = layer[3];
    const int64_t pad = OneIn(4) ? 0 : taps / 2;
    Attributes a = Square(OneIn(3) ? 2 : 1, pad);
    a.groups = layer[4];
    ASSERT_TRUE(Matches(AnyConv(
        a, {OneIn(4) ? 2 : 1,
            layer[0] == 3 ? 3 : Between(layer[0] / 2, layer[0]),
            Ragged(layer[1]),
            {Between(layer[2] / 2, layer[2]), Between(layer[2] / 2, layer[2])},
            {taps, taps}})))
        << trial;
  }
}

TEST_P(FusedProduct, DepthwiseConv) {
  for (int trial = 0; trial < Trials(200); ++trial) {
    const int64_t side = OneOf({3, 3, 5, 7});
    const Dims taps =
        OneIn(6) ? Dims{Between(1, 4), Between(1, 9)} : Dims{side, side};
    Attributes a = Square(Between(1, 2), side / 2);
    if (OneIn(3)) {
      a.pads_before = {Between(0, 3), Between(0, side + 1)};
      a.pads_after = {Between(0, 3), Between(0, side + 1)};
    }
    if (OneIn(8)) a.dilations = {Between(1, 2), 2};
    if (OneIn(8)) a.strides = {Between(1, 3), Between(1, 3)};
    const int64_t width = trial * 7 % 40 + 1;
    a.groups = 1 + Ragged(width < 10 ? 80 : 20);
    ASSERT_TRUE(Matches(AnyConv(a, {OneIn(6) ? 2 : 1,
                                    1,
                                    OneIn(8) ? Between(2, 3) : 1,
                                    {Between(1, OneIn(4) ? 10 : 4), width},
                                    taps})))
        << trial;
  }
}

TEST_P(FusedProduct, TransposedConv) {
  for (int trial = 0; trial < Trials(60); ++trial) {
    const int64_t taps = OneOf({2, 2, 3, 4});
    Attributes a = Square(2, taps > 2 ? 1 : 0);
    a.transposed = true;
    if (OneIn(3)) --a.pads_after[Between(0, 1)];
    if (OneIn(4)) a.groups = Between(2, 4);
    ASSERT_TRUE(Matches(AnyConv(a, {OneIn(4) ? 2 : 1,
                                    Ragged(40 / a.groups),
                                    Ragged(80 / a.groups),
                                    {Between(1, 4), Between(1, 10)},
                                    {taps, taps}})))
        << trial;
  }
}

TEST_P(FusedProduct, WinogradConv) {
  // The most inputs, outputs, height and width. A backend may find that the
  // smaller images do not repay the transforms.
  const Dims layers[] = {{20, 20, 22, 22}, {20, 150, 14, 14}, {150, 20, 16, 16},
                         {18, 18, 12, 40}, {18, 18, 40, 12},  {20, 20, 7, 7}};
  for (int trial = 0; trial < Trials(30); ++trial) {
    const Dims most = trial == 29   ? Dims{16, 16, 48, 48}
                      : trial == 28 ? Dims{90, 90, 14, 14}
                                    : layers[trial % std::size(layers)];
    const auto up_to = [&](int64_t least, size_t i) {
      return Between(std::max(least, most[i] * 3 / 4), most[i]);
    };
    Attributes a = Square(1, 1);
    a.winograd = true;
    if (OneIn(3)) {
      a.pads_before = {Between(0, 3), Between(0, 3)};
      a.pads_after = {Between(0, 3), Between(0, 3)};
    }
    const ConvSizes sizes{
        trial % 5 == 1 ? 2 : 1,     up_to(16, 0), up_to(16, 1),
        {up_to(5, 2), up_to(5, 3)}, {3, 3},       !OneIn(3)};
    ASSERT_TRUE(Matches(AnyConv(a, sizes))) << trial;
  }
}

// Its transforms mix a tile's inputs, and a filter's taps.
TEST_P(FusedProduct, WinogradKeepsExtremesToTheirOwnOutputs) {
  for (int trial = 0; trial < Trials(30); ++trial) {
    const int64_t pad = Between(0, 1);
    Attributes a = Square(1, pad);
    a.winograd = true;
    ProductStep step = AnyConv(a, {1,
                                   Between(16, 20),
                                   Between(16, 20),
                                   {Between(17, 20), Between(17, 20)},
                                   {3, 3},
                                   true});
    if (trial % 3 == 0) {
      Spoil(step, step.x, Between(0, step.x.count() - 1));
    } else if (trial % 3 == 1) {
      step.x.Set(Between(0, step.x.count() - 1), 0x1p24);
      step.special = true;
    } else {
      // Backends may skip padding or multiply it, so this tap never meets any.
      const int64_t filter = Between(0, step.weight.count() / 9 - 1);
      Spoil(step, step.weight, 9 * filter + (pad > 0 ? 4 : Between(0, 8)));
    }
    ASSERT_TRUE(Matches(step)) << trial;
  }
}

INSTANTIATE_TEST_SUITE_P(, FusedProduct, testing::ValuesIn(Devices()),
                         [](const auto& test) { return test.param->name(); });

}  // namespace
}  // namespace memplan::conformance
