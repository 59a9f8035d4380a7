// The checks of products, pools and the primitives of quantised models.
#include <array>

#include "schema/ops/checks.h"
#include "schema/panels.h"

namespace memplan {
namespace {

using namespace checks;

// The addend, activation and packed weight of either kind of product. The
// weight's outputs lie along the axis `outputs`.
OpFault CheckProductExtras(const fb::Attributes& a, Operands o,
                           const Layout& weight, size_t outputs) {
  using enum ConvOp::Operand;
  constexpr size_t kAddend = ProductOp::kAddend;
  const bool activates = !AsSpan(a.links()).empty();
  if (o.size() == kAddend && !activates && !a.packed()) return {};
  if (o.size() > kAddend + 1) return kAccesses;
  const auto is_narrow = [](DType dtype) {
    return IsFloat(dtype) && dtype != DType::kF64;
  };
  if (!AllOfType(o, is_narrow) || o.back().dtype != o[kY].dtype ||
      a.compute() != DType::kF32) {
    return kTypes;
  }
  if (!HasShape(o.back(), o[kY].shape)) return kShapes;
  if (a.packed() && !CanHoldPanels(weight, outputs))
    return "a packed weight is not dense";
  return activates ? CheckLinks(a, 1) : OpFault();
}

// Sliding `window` over the spatial extents `wide` must give `narrow`, or up to
// `spare` places fewer.
OpFault CheckWindows(const fb::Attributes& a, Shape window, Shape wide,
                     Shape narrow, int64_t spare, int64_t least_pad_after) {
  const size_t axes = wide.size();
  const Shape strides = AsSpan(a.strides());
  const Shape dilations = AsSpan(a.dilations());
  const Shape before = AsSpan(a.pads_before());
  const Shape after = AsSpan(a.pads_after());
  if (!AllWithin(window, axes, 1) || !AllWithin(strides, axes, 1) ||
      !AllWithin(dilations, axes, 1) || !AllWithin(before, axes, 0) ||
      !AllWithin(after, axes, least_pad_after)) {
    return kAttributes;
  }
  for (size_t i = 0; i < axes; ++i) {
    const int64_t room = wide[i] + before[i] + after[i] + strides[i] -
                         ((window[i] - 1) * dilations[i] + 1);
    const int64_t places = room / strides[i];
    if (room < 0 || narrow[i] < places || narrow[i] > places + spare) {
      return kShapes;
    }
  }
  return {};
}

bool AreImages(const Layout& x, const Layout& y) {
  return x.rank() >= 3 && x.rank() <= 5 && y.rank() == x.rank() &&
         x.shape[0] == y.shape[0];
}

// A weight's element holds `per_element` input channels.
OpFault CheckConvShapes(const fb::Attributes& a, Operands o,
                        int64_t per_element) {
  using enum ConvOp::Operand;
  if (!AreImages(o[kX], o[kY]) || o[kWeight].rank() != o[kX].rank() ||
      !HasShape(o[kBias], {o[kY].shape[1]})) {
    return kShapes;
  }
  // A transposed convolution is an ordinary one from y to x, run backwards.
  const Shape wide = o[a.transposed() ? kY : kX].shape;
  const Shape narrow = o[a.transposed() ? kX : kY].shape;
  const Shape weight = o[kWeight].shape;
  if (a.groups() < 1 || (a.packed() && a.transposed() && a.groups() > 1)) {
    return kAttributes;
  }
  if (wide[1] % a.groups() != 0 || narrow[1] % a.groups() != 0 ||
      weight[0] != narrow[1] ||
      weight[1] * per_element != wide[1] / a.groups()) {
    return kShapes;
  }
  return CheckWindows(a, weight.subspan(2), wide.subspan(2), narrow.subspan(2),
                      0, a.transposed() ? INT32_MIN / 2 : 0);
}

bool IsByte(DType dtype) { return dtype == DType::kI8 || dtype == DType::kU8; }

bool IsZeroPoint(int32_t value) {
  return value >= INT16_MIN && value <= INT16_MAX;
}

bool HasBounds(const fb::Attributes& a) {
  return IsKnown(a.rounding()) && a.lowest() <= a.highest();
}

}  // namespace

OpFault MatmulOp::Check(const fb::Attributes& attributes, Operands o) {
  if (o[kA].dtype != o[kB].dtype || !AllOfType(o, IsComputeType)) return kTypes;
  const Shape a = o[kA].shape;
  const Shape b = o[kB].shape;
  const Shape y = o[kY].shape;
  if (y.size() < 2 || a.size() != y.size() || b.size() != y.size()) {
    return kShapes;
  }
  const size_t m = y.size() - 2;
  if (!std::ranges::equal(a.first(m + 1), y.first(m + 1)) ||
      !std::ranges::equal(b.first(m), y.first(m)) || a[m + 1] != b[m] ||
      b[m + 1] != y[m + 1] || !HasShape(o[kBias], y)) {
    return kShapes;
  }
  for (size_t i = 0; attributes.packed() && i < m; ++i) {
    if (b[i] != 1 && o[kB].strides[i] != 0) return "a packed b has a batch";
  }
  return CheckProductExtras(attributes, o,
                            {o[kB].dtype, b.last(2), o[kB].strides.last(2)}, 1);
}

OpFault ConvOp::Check(const fb::Attributes& a, Operands o) {
  if (!AllOfType(o, IsFloat) || o[kX].dtype != o[kWeight].dtype) return kTypes;
  if (const OpFault fault = CheckConvShapes(a, o, 1)) return fault;
  return CheckProductExtras(a, o, o[kWeight], a.transposed() ? 1 : 0);
}

OpFault IntegerConvOp::Check(const fb::Attributes& a, Operands o) {
  const auto is = [&](Operand i, DType dtype) {
    return !o[i].present() || o[i].dtype == dtype;
  };
  const bool halved = is(kWeight, DType::kI4x2);
  const bool sums = is(kY, DType::kI32);
  if (!IsNarrowInteger(o[kX].dtype) || !(halved || is(kWeight, DType::kI8)) ||
      !(is(kBias, DType::kI32) ||
        (is(kBias, DType::kI64) && is(kX, DType::kI16))) ||
      !(sums || is(kY, DType::kF32) || IsNarrowInteger(o[kY].dtype)) ||
      !is(kMultipliers, DType::kI32) || !is(kShifts, DType::kI8) ||
      !is(kWeightZeros, DType::kI8)) {
    return kTypes;
  }
  if (o[kMultipliers].present() == sums || o[kShifts].present() == sums) {
    return kAccesses;
  }
  if ((halved && (a.transposed() || a.packed())) || !HasBounds(a) ||
      !AsSpan(a.links()).empty() || !IsZeroPoint(a.input_offset()) ||
      !IsZeroPoint(a.padding()) || !IsZeroPoint(a.zero_point())) {
    return kAttributes;
  }
  if (const OpFault fault = CheckConvShapes(a, o, halved ? 2 : 1)) return fault;
  if (a.packed() && !CanHoldPanels(o[kWeight], a.transposed() ? 1 : 0))
    return "a packed weight is not dense";
  return AllHaveShape(o.subspan(kMultipliers), o[kY].shape.subspan(1, 1))
             ? OpFault()
             : kShapes;
}

OpFault RescaleOp::Check(const fb::Attributes& a, Operands o) {
  if (o.size() < 2 || o.size() > 3) return kAccesses;
  const bool known = o.size() == 2 || a.function() == Function::kAdd ||
                     a.function() == Function::kSub ||
                     a.function() == Function::kMul;
  if (!known || !HasBounds(a) || a.headroom() > 30 ||
      AsSpan(a.scalings()).size() != o.size()) {
    return kAttributes;
  }
  for (const fb::Scaling& scaling : AsSpan(a.scalings())) {
    if (!IsZeroPoint(scaling.zero_point())) return kAttributes;
  }
  const auto takes = [](DType dtype) {
    return IsNarrowInteger(dtype) || dtype == DType::kI32;
  };
  if (!AllOfType(o, takes)) return kTypes;
  return AllHaveShape(o, o.back().shape) ? OpFault() : kShapes;
}

OpFault LookupOp::Check(const fb::Attributes& a, Operands o) {
  const size_t width = ElementBytes(o[kY].dtype);
  if (!IsByte(o[kX].dtype) || width > sizeof(uint32_t)) return kTypes;
  if (AsSpan(a.entries()).size_bytes() != kTableEntries * width)
    return kAttributes;
  return HasShape(o[kY], o[kX].shape) ? OpFault() : kShapes;
}

OpFault IntegerSoftmaxOp::Check(const fb::Attributes& a, Operands o) {
  if (AsSpan(a.entries()).size() != kTableEntries) return kAttributes;
  if (!IsByte(o[kX].dtype)) return kTypes;
  return CheckAlongLastAxis(o, IsNarrowInteger);
}

OpFault PoolOp::Check(const fb::Attributes& a, Operands o) {
  if (!IsKnown(a.pooling())) return kAttributes;
  const bool of_integers =
      IsNarrowInteger(o[kX].dtype) && !o[kIndices].present();
  if (!(of_integers || IsFloat(o[kX].dtype)) || o[kY].dtype != o[kX].dtype ||
      (o[kIndices].present() &&
       (o[kIndices].dtype != DType::kI64 || a.pooling() != Pooling::kMax))) {
    return kTypes;
  }
  if (!AreImages(o[kX], o[kY]) || o[kX].shape[1] != o[kY].shape[1] ||
      !HasShape(o[kIndices], o[kY].shape) ||
      !AllWithin(o[kX].shape.subspan(2), o[kX].rank() - 2, 1) ||
      !AllWithin(o[kY].shape.subspan(2), o[kX].rank() - 2, 0)) {
    return kShapes;
  }
  if (a.pooling() == Pooling::kAdaptiveAverage) return {};
  return CheckWindows(a, AsSpan(a.window()), o[kX].shape.subspan(2),
                      o[kY].shape.subspan(2), 1, 0);
}

OpFault PoolBackwardOp::Check(const fb::Attributes& a, Operands o) {
  if (a.pooling() == Pooling::kMax) return kAttributes;
  if (!IsFloat(o[kG].dtype)) return kTypes;
  return PoolOp::Check(a, std::array{o[kDx], o[kG], OperandLayout{}});
}

}  // namespace memplan
