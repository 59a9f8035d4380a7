// SignatureFault, and each primitive's check of the types, shapes and
// attributes that primitives.h describes.

#include <algorithm>
#include <array>

#include "schema/limits.h"
#include "schema/ops/primitives.h"
#include "schema/panels.h"

namespace memplan {
namespace {

using Operands = std::span<const OperandLayout>;
using Shape = std::span<const int64_t>;

constexpr const char* kAccesses = "wrong number or access of operands";
constexpr const char* kShapes = "operand shapes do not agree";
constexpr const char* kTypes = "unsupported operand types";
constexpr const char* kAttributes = "an attribute is out of range";
constexpr const char* kScattered = "a transfer's operand is not contiguous";

// True of an absent operand.
bool HasShape(const OperandLayout& operand, Shape shape) {
  return !operand.present() || std::ranges::equal(operand.shape, shape);
}

bool HasShape(const OperandLayout& operand,
              std::initializer_list<int64_t> shape) {
  return HasShape(operand, Shape(shape.begin(), shape.size()));
}

bool AllHaveShape(Operands operands, Shape shape) {
  return std::ranges::all_of(operands,
                             [&](const auto& x) { return HasShape(x, shape); });
}

bool AllOfType(Operands operands, bool (*holds)(DType)) {
  return std::ranges::all_of(
      operands, [&](const auto& x) { return !x.present() || holds(x.dtype); });
}

bool RepeatsElements(const Layout& layout) {
  for (size_t axis = 0; axis < layout.rank(); ++axis) {
    if (layout.shape[axis] > 1 && layout.strides[axis] == 0) {
      return ElementCount(layout.shape) > 0;
    }
  }
  return false;
}

bool IsComputable(Function function, DType compute) {
  if (compute == DType::kI64) return TakesIntegers(function);
  return (compute == DType::kF32 || compute == DType::kF64) &&
         TakesFloats(function);
}

// `values` precede the link. Arguments that it does not take may hold anything.
OpFault CheckLink(const fb::Link& link, size_t values, DType compute) {
  if (!IsKnown(link.function())) return kAttributes;
  const size_t arity = link.cast() ? 1 : Arity(link.function());
  if (link.a() >= values || (arity > 1 && link.b() >= values) ||
      (arity > 2 && link.c() >= values)) {
    return "a link uses a value that does not precede it";
  }
  // Every type that steps compute in can be negated.
  const Function function = link.cast() ? Function::kNeg : link.function();
  if (!IsComputable(function, compute) || !IsComputeType(link.dtype())) {
    return kTypes;
  }
  return {};
}

OpFault CheckLinks(const fb::Attributes& a, size_t inputs) {
  const size_t literals = AsSpan(a.literals()).size();
  const auto links = AsSpan(a.links());
  if (literals > kMaxChainLiterals || links.empty() ||
      links.size() > kMaxChainLinks) {
    return kAttributes;
  }
  size_t values = inputs + literals;
  for (const fb::Link& link : links) {
    if (const OpFault fault = CheckLink(link, values++, a.compute())) {
      return fault;
    }
  }
  return {};
}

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

// Bounded so that a window's arithmetic cannot overflow.
bool AllWithin(Shape values, size_t count, int64_t least) {
  return values.size() == count && std::ranges::all_of(values, [&](int64_t v) {
           return v >= least && v <= INT32_MAX / 2;
         });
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

bool AllContiguous(Operands operands) {
  return std::ranges::all_of(operands,
                             [](const auto& x) { return IsContiguous(x); });
}

OpFault MatchRules(Op op, Operands o) {
  using enum OperandRule::Flag;
  size_t next = 0;
  for (const OperandRule rule : OpTrait<&OpTraits::operands>(op)) {
    const size_t first = next;
    for (; next < o.size() && (next == first || rule.Has(kVariadic)); ++next) {
      const Access access = o[next].access;
      if (access != rule.access &&
          !(access == Access::kAbsent && rule.Has(kOptional)) &&
          !(access == Access::kUpdate && rule.Has(kRunningStatistic))) {
        break;
      }
      if (Writes(access) && !rule.Has(kMayRepeat) && RepeatsElements(o[next])) {
        return "a result holds an element twice";
      }
    }
    if (next == first && !rule.Has(kVariadic)) return kAccesses;
  }
  return next == o.size() ? OpFault() : kAccesses;
}

OpFault CheckAlongLastAxis(Operands o, bool (*takes)(DType)) {
  if (!AllOfType(o, takes)) return kTypes;
  if (o.front().rank() == 0 || !AllHaveShape(o, o.front().shape))
    return kShapes;
  return {};
}

// Of a gather or a scatter, whose indices lie between the other two operands.
OpFault CheckIndexed(Operands o, const Layout& table, const Layout& values) {
  const Operands indices = o.subspan(GatherOp::kIndices, o.size() - 2);
  if (indices.empty()) return kAccesses;
  const auto is_index = [](DType dtype) {
    return dtype == DType::kI32 || dtype == DType::kI64;
  };
  if (table.dtype != values.dtype || !AllOfType(indices, is_index)) {
    return kTypes;
  }
  if (table.rank() != values.rank() + indices.size() ||
      !std::ranges::equal(table.shape.first(values.rank()), values.shape) ||
      !AllHaveShape(indices, values.shape)) {
    return kShapes;
  }
  return {};
}

}  // namespace

OpFault SignatureFault(Op op, const fb::Attributes& a, Operands o) {
  if (!IsKnown(op)) return "unknown primitive";
  if (op == Op::kOpaque) return a.kernel() == nullptr ? kAttributes : OpFault();
  if (const OpFault fault = MatchRules(op, o)) return fault;
  OpCheck* const check = OpTrait<&OpTraits::check>(op);
  return check != nullptr ? check(a, o) : OpFault();
}

OpFault CopyOp::Check(const fb::Attributes& /*attributes*/, Operands o) {
  if (o[kX].dtype != o[kY].dtype && !AllOfType(o, IsComputeType)) return kTypes;
  return HasShape(o[kY], o[kX].shape) ? OpFault() : kShapes;
}

OpFault FillOp::Check(const fb::Attributes& a, Operands o) {
  if (!IsComputeType(o[kY].dtype)) return kTypes;
  const size_t literals = AsSpan(a.literals()).size();
  return literals == 1 || literals == 2 ? OpFault() : kAttributes;
}

OpFault ElementwiseOp::Check(const fb::Attributes& a, Operands o) {
  if (!IsKnown(a.function())) return kAttributes;
  const size_t arity = Arity(a.function());
  const auto literals = AsSpan(a.literals());
  if (o.size() - 1 + literals.size() != arity) return kAccesses;
  unsigned taken = 0;
  for (const fb::Literal& literal : literals) {
    if (literal.slot() >= arity || (taken >> literal.slot() & 1) != 0) {
      return kAttributes;
    }
    taken |= 1U << literal.slot();
  }
  if (!IsComputable(a.function(), a.compute()) ||
      !AllOfType(o, IsComputeType)) {
    return kTypes;
  }
  if (!AllHaveShape(o, o.back().shape)) return kShapes;
  return {};
}

OpFault ChainOp::Check(const fb::Attributes& a, Operands o) {
  if (o.size() - 1 > kMaxChainInputs) return kAccesses;
  if (const OpFault fault = CheckLinks(a, o.size() - 1)) return fault;
  if (!AllOfType(o, IsComputeType)) return kTypes;
  if (!AllHaveShape(o, o.back().shape)) return kShapes;
  return {};
}

OpFault ReduceOp::Check(const fb::Attributes& a, Operands o) {
  if (!IsKnown(a.reduction()) || a.axes() > o[kX].rank()) {
    return kAttributes;
  }
  if (!HasShape(o[kY], o[kX].shape.first(o[kX].rank() - a.axes())))
    return kShapes;
  if (!AllOfType(o, IsComputeType)) return kTypes;
  switch (a.reduction()) {
    case Reduction::kMean:
    case Reduction::kVariance:
    case Reduction::kNorm2:
      if (!IsFloat(o[kY].dtype)) return kTypes;
      break;
    case Reduction::kArgMax:
    case Reduction::kArgMin:
      if (o[kY].dtype != DType::kI64) return kTypes;
      [[fallthrough]];
    case Reduction::kMax:
    case Reduction::kMin:
      if (ElementCount(o[kX].shape.last(a.axes())) == 0) return kShapes;
      break;
    default:
      break;
  }
  return {};
}

OpFault ScanOp::Check(const fb::Attributes& a, Operands o) {
  if (!IsSumOrProduct(a.reduction())) return kAttributes;
  return CheckAlongLastAxis(o, IsComputeType);
}

OpFault TopKOp::Check(const fb::Attributes& a, Operands o) {
  if (a.reduction() != Reduction::kMax && a.reduction() != Reduction::kMin)
    return kAttributes;
  if (o[kValues].dtype != o[kX].dtype || o[kIndices].dtype != DType::kI64)
    return kTypes;
  const Shape x = o[kX].shape;
  const Shape y = o[kValues].shape;
  if (y.size() != x.size()) return kShapes;
  if (const OpFault fault =
          CheckAlongLastAxis(o.subspan(kValues), IsComputeType))
    return fault;
  const bool fits =
      std::equal(x.begin(), x.end() - 1, y.begin()) && y.back() <= x.back();
  return fits ? OpFault() : kShapes;
}

OpFault SoftmaxOp::Check(const fb::Attributes& /*attributes*/, Operands o) {
  return CheckAlongLastAxis(o, IsFloat);
}

OpFault SoftmaxBackwardOp::Check(const fb::Attributes& /*attributes*/,
                                 Operands o) {
  return CheckAlongLastAxis(o, IsFloat);
}

OpFault NormOp::Check(const fb::Attributes& a, Operands o) {
  const Shape x = o[kX].shape;
  if (a.axes() > x.size()) return kAttributes;
  if (!AllOfType(o, IsFloat)) return kTypes;
  if (!AllHaveShape(o.first(kMean), x) ||
      !AllHaveShape(o.subspan(kMean), x.first(x.size() - a.axes()))) {
    return kShapes;
  }
  return {};
}

// A backward form is checked as the forward step that it implies.
OpFault NormBackwardOp::Check(const fb::Attributes& a, Operands o) {
  if (o[kMean].present() != a.centered()) return kAccesses;
  if (!IsFloat(o[kDx].dtype)) return kTypes;
  if (!HasShape(o[kDx], o[kG].shape)) return kShapes;
  return NormOp::Check(a, std::array{o[kX], o[kWeight], OperandLayout{}, o[kG],
                                     o[kMean], o[kRstd]});
}

OpFault BatchNormOp::Check(const fb::Attributes& a, Operands o) {
  for (const Operand i : {kMean, kVariance}) {
    if ((o[i].access == Access::kRead) == a.training()) return kAccesses;
  }
  if (!AllOfType(o, IsFloat)) return kTypes;
  const Shape x = o[kX].shape;
  if (x.size() < 2) return kShapes;
  for (int i = kWeight; i < kCount; ++i) {
    if (!HasShape(o[i], i == kY ? x : x.subspan(1, 1))) return kShapes;
  }
  return {};
}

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

OpFault AttentionOp::Check(const fb::Attributes& /*attributes*/, Operands o) {
  const DType dtype = o[kQ].dtype;
  if (!IsFloat(dtype) || o[kK].dtype != dtype || o[kV].dtype != dtype ||
      !IsFloat(o[kY].dtype) ||
      (o[kMask].present() && o[kMask].dtype != DType::kBool &&
       !IsFloat(o[kMask].dtype)) ||
      (o[kLogSumExp].present() && o[kLogSumExp].dtype != DType::kF32)) {
    return kTypes;
  }
  if (o[kQ].rank() != 4 || o[kV].rank() != 4) return kShapes;
  const Shape q = o[kQ].shape;
  const Shape v = o[kV].shape;
  if (v[0] != q[0] || v[1] == 0 || q[1] % v[1] != 0 ||
      !HasShape(o[kK], {q[0], v[1], v[2], q[3]}) ||
      !HasShape(o[kMask], {q[0], q[1], q[2], v[2]}) ||
      !HasShape(o[kY], {q[0], q[1], q[2], v[3]}) ||
      !HasShape(o[kLogSumExp], q.first(3))) {
    return kShapes;
  }
  return {};
}

OpFault AttentionBackwardOp::Check(const fb::Attributes& a, Operands o) {
  if (!IsFloat(o[kG].dtype) || !AllOfType(o.subspan(kDq), IsFloat))
    return kTypes;
  if (!HasShape(o[kG], o[kY].shape) || !HasShape(o[kDq], o[kQ].shape) ||
      !HasShape(o[kDk], o[kK].shape) || !HasShape(o[kDv], o[kV].shape)) {
    return kShapes;
  }
  return AttentionOp::Check(a, o.subspan(kQ, AttentionOp::kCount));
}

OpFault GatherOp::Check(const fb::Attributes& /*attributes*/, Operands o) {
  return CheckIndexed(o, o[kTable], o.back());
}

OpFault ScatterOp::Check(const fb::Attributes& a, Operands o) {
  if (a.accumulate() && !IsComputeType(o[kValues].dtype)) return kTypes;
  return CheckIndexed(o, o.back(), o[kValues]);
}

OpFault CacheWriteOp::Check(const fb::Attributes& /*attributes*/, Operands o) {
  if (o[kV].present() != o[kValues].present()) return kAccesses;
  if (o[kSlots].dtype != DType::kI64 || o[kKeeps].dtype != DType::kBool) {
    return kTypes;
  }
  if (o[kK].rank() != 4 || o[kKeys].rank() != 4) return kShapes;
  const Shape k = o[kK].shape;
  for (const size_t i : {kK, kV}) {
    const OperandLayout& cache = o[kKeys + i];
    if (!cache.present()) continue;
    if (o[i].dtype != cache.dtype) return kTypes;
    if (cache.rank() != 4 ||
        !HasShape(o[i], {k[0], k[1], k[2], cache.shape[3]}) ||
        !HasShape(cache, {k[0], k[1], o[kKeys].shape[2], cache.shape[3]})) {
      return kShapes;
    }
  }
  const std::array tokens = {k[0], k[2]};
  return AllHaveShape(o.subspan(kSlots, 2), tokens) ? OpFault() : kShapes;
}

// Whoever knows the group's size checks the operands' against it.
OpFault CollectiveOp::Check(const fb::Attributes& /*attributes*/, Operands o) {
  if (o[kX].dtype != o[kY].dtype) return kTypes;
  return AllContiguous(o) ? OpFault() : kScattered;
}

OpFault AllReduceOp::Check(const fb::Attributes& a, Operands o) {
  if (const OpFault fault = CollectiveOp::Check(a, o)) return fault;
  if (!IsComputeType(o[kX].dtype) || o[kX].dtype == DType::kBool ||
      o[kX].dtype == DType::kI16) {
    return kTypes;
  }
  const bool known = a.reduction() == Reduction::kSum ||
                     a.reduction() == Reduction::kMax ||
                     a.reduction() == Reduction::kMin;
  return known ? OpFault() : kAttributes;
}

OpFault ReduceScatterOp::Check(const fb::Attributes& a, Operands o) {
  return AllReduceOp::Check(a, o);
}

OpFault ExchangeOp::Check(const fb::Attributes& a, Operands o) {
  if (!AllWithin(AsSpan(a.peers()), o.size(), 1)) return kAttributes;
  return AllContiguous(o) ? OpFault() : kScattered;
}

OpFault IfOp::Check(const fb::Attributes& /*attributes*/, Operands o) {
  if (o.empty()) return {};
  if (o.size() > kCount) return kAccesses;
  if (o[kCondition].dtype != DType::kBool) return kTypes;
  return ElementCount(o[kCondition].shape) == 1 ? OpFault() : kShapes;
}

}  // namespace memplan
