// SignatureFault, and each primitive's check of the types, shapes and
// attributes that primitives.h describes.

#include <algorithm>
#include <array>
#include <limits>

#include "schema/limits.h"
#include "schema/ops/checks.h"
#include "schema/ops/state_depth.h"

namespace memplan {
namespace {

using namespace checks;

constexpr const char* kScattered = "a transfer's operand is not contiguous";

bool RepeatsElements(const Layout& layout) {
  for (size_t axis = 0; axis < layout.rank(); ++axis) {
    if (layout.shape[axis] > 1 && layout.strides[axis] == 0) {
      return ElementCount(layout.shape) > 0;
    }
  }
  return false;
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

OpFault AttentionOp::Check(const fb::Attributes& a, Operands o) {
  // Kernels divide by the cap in f32.
  const double cap = a.soft_cap();
  if (cap != 0 && !(cap >= std::numeric_limits<float>::min() &&
                    cap <= std::numeric_limits<float>::max())) {
    return kAttributes;
  }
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

OpFault LinearAttentionOp::Check(const fb::Attributes& /*attributes*/,
                                 Operands o) {
  if (!AllOfType(o, IsFloat)) return kTypes;
  if (o[kQ].rank() != 4 || o[kV].rank() != 4) return kShapes;
  const Shape q = o[kQ].shape;
  const Shape v = o[kV].shape;
  if (q[0] != v[0] || q[2] != v[2] || q[1] == 0 || v[1] % q[1] != 0 ||
      !HasShape(o[kK], q) || !HasShape(o[kY], v) ||
      !HasShape(o[kDecays], v.first(3)) ||
      !HasShape(o[kStrengths], v.first(3)) ||
      !HasShape(o[kState], {v[0], v[1], q[3], v[3]})) {
    return kShapes;
  }
  if (q[3] > kMaxStateDepth) return "the keys have too many features";
  return {};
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

OpFault AllToAllOp::Check(const fb::Attributes& a, Operands o) {
  if (ElementCount(o[kX].shape) != ElementCount(o[kY].shape)) return kShapes;
  return CollectiveOp::Check(a, o);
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
