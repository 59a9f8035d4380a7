// SignatureFault: the shapes and types that primitives.h describes, checked.

#include <algorithm>
#include <array>

#include "schema/limits.h"
#include "schema/primitives.h"

namespace memplan {
namespace {

using Fault = std::optional<const char*>;
using Operands = std::span<const OperandLayout>;
using Shape = std::span<const int64_t>;

constexpr const char* kAccesses = "wrong number or access of operands";
constexpr const char* kShapes = "operand shapes do not agree";
constexpr const char* kTypes = "unsupported operand types";
constexpr const char* kAttributes = "an attribute is out of range";

// One letter an operand: r, w or u, in capitals where it may be absent.
bool HasAccesses(Operands operands, std::string_view letters) {
  return std::ranges::equal(
      operands, letters, [](const OperandLayout& operand, char letter) {
        constexpr std::string_view kAllowed[] = {"RWU", "rR", "wW", "uU"};
        return kAllowed[static_cast<size_t>(operand.access)].find(letter) !=
               std::string_view::npos;
      });
}

// Any number of reads, then one operand with access `last`.
bool ReadsThen(Operands operands, Access last) {
  return !operands.empty() && operands.back().access == last &&
         std::all_of(operands.begin(), operands.end() - 1,
                     [](const auto& x) { return x.access == Access::kRead; });
}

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

// A backward form is checked as the forward step that it implies.
OperandLayout With(Access access, OperandLayout operand) {
  if (operand.present()) operand.access = access;
  return operand;
}

OperandLayout Written(const OperandLayout& operand) {
  return With(Access::kWrite, operand);
}

bool RepeatsElements(const Layout& layout) {
  for (size_t axis = 0; axis < layout.rank(); ++axis) {
    if (layout.shape[axis] > 1 && layout.strides[axis] == 0) {
      return ElementCount(layout.shape) > 0;
    }
  }
  return false;
}

Fault CheckCopy(Operands o) {
  if (!HasAccesses(o, "rw")) return kAccesses;
  if (o[0].dtype != o[1].dtype && !AllOfType(o, IsComputeType)) return kTypes;
  if (!HasShape(o[1], o[0].shape)) return kShapes;
  return {};
}

Fault CheckFill(const fb::Attributes& a, Operands o) {
  if (!HasAccesses(o, "w")) return kAccesses;
  if (!IsComputeType(o[0].dtype)) return kTypes;
  const size_t literals = AsSpan(a.literals()).size();
  if (literals != 1 && literals != 2) return kAttributes;
  return {};
}

bool IsComputable(Function function, DType compute) {
  if (compute == DType::kI64) return TakesIntegers(function);
  return (compute == DType::kF32 || compute == DType::kF64) &&
         TakesFloats(function);
}

Fault CheckElementwise(const fb::Attributes& a, Operands o) {
  if (a.function() > Function::MAX) return kAttributes;
  const size_t arity = Arity(a.function());
  const auto literals = AsSpan(a.literals());
  if (!ReadsThen(o, Access::kWrite) ||
      o.size() - 1 + literals.size() != arity) {
    return kAccesses;
  }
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

// `values` precede the link. Arguments that it does not take may hold anything.
Fault CheckLink(const fb::Link& link, size_t values, DType compute) {
  if (link.function() > Function::MAX) return kAttributes;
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

Fault CheckChain(const fb::Attributes& a, Operands o) {
  if (!ReadsThen(o, Access::kWrite) || o.size() - 1 > kMaxChainInputs) {
    return kAccesses;
  }
  const size_t literals = AsSpan(a.literals()).size();
  const auto links = AsSpan(a.links());
  if (literals > kMaxChainLiterals || links.empty() ||
      links.size() > kMaxChainLinks) {
    return kAttributes;
  }
  size_t values = o.size() - 1 + literals;
  for (const fb::Link& link : links) {
    if (const Fault fault = CheckLink(link, values++, a.compute()))
      return fault;
  }
  if (!AllOfType(o, IsComputeType)) return kTypes;
  if (!AllHaveShape(o, o.back().shape)) return kShapes;
  return {};
}

Fault CheckReduce(const fb::Attributes& a, Operands o) {
  if (!HasAccesses(o, "rw")) return kAccesses;
  if (a.reduction() > Reduction::MAX || a.axes() > o[0].rank()) {
    return kAttributes;
  }
  if (!HasShape(o[1], o[0].shape.first(o[0].rank() - a.axes()))) return kShapes;
  if (!AllOfType(o, IsComputeType)) return kTypes;
  switch (a.reduction()) {
    case Reduction::kMean:
    case Reduction::kVariance:
    case Reduction::kNorm2:
      if (!IsFloat(o[1].dtype)) return kTypes;
      break;
    case Reduction::kArgMax:
    case Reduction::kArgMin:
      if (o[1].dtype != DType::kI64) return kTypes;
      [[fallthrough]];
    case Reduction::kMax:
    case Reduction::kMin:
      if (ElementCount(o[0].shape.last(a.axes())) == 0) return kShapes;
      break;
    default:
      break;
  }
  return {};
}

// kScan, kSoftmax and kSoftmaxBackward.
Fault CheckAlongLastAxis(Operands o, std::string_view accesses,
                         bool (*takes)(DType)) {
  if (!HasAccesses(o, accesses)) return kAccesses;
  if (!AllOfType(o, takes)) return kTypes;
  if (o[0].rank() == 0 || !AllHaveShape(o, o[0].shape)) return kShapes;
  return {};
}

Fault CheckNorm(const fb::Attributes& a, Operands o) {
  if (!HasAccesses(o, "rRRwWW")) return kAccesses;
  if (a.axes() > o[0].rank()) return kAttributes;
  if (!AllOfType(o, IsFloat)) return kTypes;
  if (!AllHaveShape(o.first(4), o[0].shape) ||
      !AllHaveShape(o.last(2), o[0].shape.first(o[0].rank() - a.axes()))) {
    return kShapes;
  }
  return {};
}

Fault CheckNormBackward(const fb::Attributes& a, Operands o) {
  if (!HasAccesses(o, "rrRRrw") || o[3].present() != a.centered()) {
    return kAccesses;
  }
  if (!IsFloat(o[5].dtype)) return kTypes;
  if (!HasShape(o[5], o[0].shape)) return kShapes;
  return CheckNorm(a, std::array{o[1], o[2], OperandLayout{}, Written(o[0]),
                                 Written(o[3]), Written(o[4])});
}

Fault CheckBatchNorm(const fb::Attributes& a, Operands o) {
  if (!HasAccesses(o, a.training() ? "rRRUUwWW" : "rRRrrwWW")) return kAccesses;
  if (!AllOfType(o, IsFloat)) return kTypes;
  if (o[0].rank() < 2 || !HasShape(o[5], o[0].shape)) return kShapes;
  const Shape channels = o[0].shape.subspan(1, 1);
  if (!AllHaveShape(o.subspan(1, 4), channels) ||
      !AllHaveShape(o.last(2), channels)) {
    return kShapes;
  }
  return {};
}

Fault CheckMatmul(Operands o) {
  if (!HasAccesses(o, "rrRw")) return kAccesses;
  if (o[0].dtype != o[1].dtype || !AllOfType(o, IsComputeType)) return kTypes;
  const Shape a = o[0].shape;
  const Shape b = o[1].shape;
  const Shape y = o[3].shape;
  if (y.size() < 2 || a.size() != y.size() || b.size() != y.size()) {
    return kShapes;
  }
  const size_t m = y.size() - 2;
  if (!std::ranges::equal(a.first(m + 1), y.first(m + 1)) ||
      !std::ranges::equal(b.first(m), y.first(m)) || a[m + 1] != b[m] ||
      b[m + 1] != y[m + 1] || !HasShape(o[2], y)) {
    return kShapes;
  }
  return {};
}

// Bounded so that a window's arithmetic cannot overflow.
bool AllWithin(Shape values, size_t count, int64_t least) {
  return values.size() == count && std::ranges::all_of(values, [&](int64_t v) {
           return v >= least && v <= INT32_MAX / 2;
         });
}

// Sliding `window` over the spatial extents `wide` must give `narrow`, or up to
// `spare` places fewer.
Fault CheckWindows(const fb::Attributes& a, Shape window, Shape wide,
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

Fault CheckConv(const fb::Attributes& a, Operands o) {
  if (!HasAccesses(o, "rrRw")) return kAccesses;
  if (!AllOfType(o, IsFloat) || o[0].dtype != o[1].dtype) return kTypes;
  if (!AreImages(o[0], o[3]) || o[1].rank() != o[0].rank() ||
      !HasShape(o[2], {o[3].shape[1]})) {
    return kShapes;
  }
  // A transposed convolution is an ordinary one from y to x, run backwards.
  const Shape wide = o[a.transposed() ? 3 : 0].shape;
  const Shape narrow = o[a.transposed() ? 0 : 3].shape;
  const Shape weight = o[1].shape;
  if (a.groups() < 1) return kAttributes;
  if (wide[1] % a.groups() != 0 || narrow[1] % a.groups() != 0 ||
      weight[0] != narrow[1] || weight[1] != wide[1] / a.groups()) {
    return kShapes;
  }
  return CheckWindows(a, weight.subspan(2), wide.subspan(2), narrow.subspan(2),
                      0, a.transposed() ? INT32_MIN / 2 : 0);
}

Fault CheckPool(const fb::Attributes& a, Operands o) {
  if (!HasAccesses(o, "rwW")) return kAccesses;
  if (a.pooling() > Pooling::MAX) return kAttributes;
  if (!IsFloat(o[0].dtype) || o[1].dtype != o[0].dtype ||
      (o[2].present() &&
       (o[2].dtype != DType::kI64 || a.pooling() != Pooling::kMax))) {
    return kTypes;
  }
  if (!AreImages(o[0], o[1]) || o[0].shape[1] != o[1].shape[1] ||
      !HasShape(o[2], o[1].shape) ||
      !AllWithin(o[0].shape.subspan(2), o[0].rank() - 2, 1) ||
      !AllWithin(o[1].shape.subspan(2), o[0].rank() - 2, 0)) {
    return kShapes;
  }
  if (a.pooling() == Pooling::kAdaptiveAverage) return {};
  return CheckWindows(a, AsSpan(a.window()), o[0].shape.subspan(2),
                      o[1].shape.subspan(2), 1, 0);
}

Fault CheckPoolBackward(const fb::Attributes& a, Operands o) {
  if (!HasAccesses(o, "rw")) return kAccesses;
  if (a.pooling() == Pooling::kMax) return kAttributes;
  return CheckPool(
      a, std::array{With(Access::kRead, o[1]), Written(o[0]), OperandLayout{}});
}

Fault CheckAttention(Operands o) {
  if (!HasAccesses(o, "rrrRwW")) return kAccesses;
  const DType dtype = o[0].dtype;
  if (!IsFloat(dtype) || o[1].dtype != dtype || o[2].dtype != dtype ||
      !IsFloat(o[4].dtype) ||
      (o[3].present() && o[3].dtype != DType::kBool && !IsFloat(o[3].dtype)) ||
      (o[5].present() && o[5].dtype != DType::kF32)) {
    return kTypes;
  }
  if (o[0].rank() != 4 || o[2].rank() != 4) return kShapes;
  const Shape q = o[0].shape;
  const Shape v = o[2].shape;
  if (v[0] != q[0] || v[1] == 0 || q[1] % v[1] != 0 ||
      !HasShape(o[1], {q[0], v[1], v[2], q[3]}) ||
      !HasShape(o[3], {q[0], q[1], q[2], v[2]}) ||
      !HasShape(o[4], {q[0], q[1], q[2], v[3]}) ||
      !HasShape(o[5], q.first(3))) {
    return kShapes;
  }
  return {};
}

Fault CheckAttentionBackward(Operands o) {
  if (!HasAccesses(o, "rrrrRrrwww")) return kAccesses;
  if (!IsFloat(o[0].dtype) || !AllOfType(o.last(3), IsFloat)) return kTypes;
  if (!HasShape(o[0], o[5].shape) || !HasShape(o[7], o[1].shape) ||
      !HasShape(o[8], o[2].shape) || !HasShape(o[9], o[3].shape)) {
    return kShapes;
  }
  return CheckAttention(
      std::array{o[1], o[2], o[3], o[4], Written(o[5]), Written(o[6])});
}

// kGather and kScatter.
Fault CheckIndexed(const Layout& table, Operands indices,
                   const Layout& values) {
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

Fault CheckCacheWrite(Operands o) {
  enum : size_t { kK, kV, kSlots, kKeeps, kKeys, kValues };
  if (!HasAccesses(o, "rRrruU") || o[kV].present() != o[kValues].present()) {
    return kAccesses;
  }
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
  return AllHaveShape(o.subspan(kSlots, 2), tokens) ? Fault() : kShapes;
}

bool AllContiguous(Operands operands) {
  return std::ranges::all_of(operands,
                             [](const auto& x) { return IsContiguous(x); });
}

constexpr const char* kScattered = "a transfer's operand is not contiguous";

// Whoever knows the group's size checks the operands' against it.
Fault CheckCollective(Op op, const fb::Attributes& a, Operands o) {
  if (!HasAccesses(o, "rw")) return kAccesses;
  if (o[0].dtype != o[1].dtype) return kTypes;
  if (!AllContiguous(o)) return kScattered;
  if (op == Op::kAllGather) return {};
  if (!IsComputeType(o[0].dtype) || o[0].dtype == DType::kBool ||
      o[0].dtype == DType::kI16) {
    return kTypes;
  }
  const bool known = a.reduction() == Reduction::kSum ||
                     a.reduction() == Reduction::kMax ||
                     a.reduction() == Reduction::kMin;
  return known ? Fault() : kAttributes;
}

Fault CheckExchange(const fb::Attributes& a, Operands o) {
  Access least = Access::kRead;
  for (const OperandLayout& operand : o) {
    if (operand.access < least || operand.access > Access::kWrite) {
      return kAccesses;
    }
    least = operand.access;
  }
  if (!AllWithin(AsSpan(a.peers()), o.size(), 1)) return kAttributes;
  return AllContiguous(o) ? Fault() : kScattered;
}

Fault CheckControl(Op op, Operands o) {
  if (op == Op::kWait) {
    const auto reads = [](auto& x) { return x.access == Access::kRead; };
    return std::ranges::all_of(o, reads) ? Fault() : kAccesses;
  }
  if (op == Op::kLoop) {
    const auto updates = [](auto& x) { return x.access == Access::kUpdate; };
    return std::ranges::all_of(o, updates) ? Fault() : kAccesses;
  }
  if (o.empty()) return {};
  if (op != Op::kIf || !HasAccesses(o, "r")) return kAccesses;
  if (o[0].dtype != DType::kBool) return kTypes;
  return ElementCount(o[0].shape) == 1 ? Fault() : kShapes;
}

}  // namespace

Fault SignatureFault(Op op, const fb::Attributes& a, Operands o) {
  if (op == Op::kOpaque) return a.kernel() == nullptr ? kAttributes : Fault();
  if (IsControl(op)) return CheckControl(op, o);
  for (const OperandLayout& operand : o) {
    if (Writes(operand.access) && op != Op::kScatter &&
        RepeatsElements(operand)) {
      return "a result holds an element twice";
    }
  }
  switch (op) {
    case Op::kCopy:
      return CheckCopy(o);
    case Op::kFill:
      return CheckFill(a, o);
    case Op::kElementwise:
      return CheckElementwise(a, o);
    case Op::kReduce:
      return CheckReduce(a, o);
    case Op::kScan:
      if (a.reduction() > Reduction::kProd) return kAttributes;
      return CheckAlongLastAxis(o, "rw", IsComputeType);
    case Op::kSoftmax:
      return CheckAlongLastAxis(o, "rw", IsFloat);
    case Op::kNorm:
      return CheckNorm(a, o);
    case Op::kBatchNorm:
      return CheckBatchNorm(a, o);
    case Op::kMatmul:
      return CheckMatmul(o);
    case Op::kConv:
      return CheckConv(a, o);
    case Op::kPool:
      return CheckPool(a, o);
    case Op::kAttention:
      return CheckAttention(o);
    case Op::kGather:
      if (o.size() < 3 || !ReadsThen(o, Access::kWrite)) return kAccesses;
      return CheckIndexed(o.front(), o.subspan(1, o.size() - 2), o.back());
    case Op::kScatter:
      if (o.size() < 3 || !ReadsThen(o, Access::kUpdate)) return kAccesses;
      if (a.accumulate() && !IsComputeType(o[0].dtype)) return kTypes;
      return CheckIndexed(o.back(), o.subspan(1, o.size() - 2), o.front());
    case Op::kCacheWrite:
      return CheckCacheWrite(o);
    case Op::kChain:
      return CheckChain(a, o);
    case Op::kSoftmaxBackward:
      return CheckAlongLastAxis(o, "rrw", IsFloat);
    case Op::kNormBackward:
      return CheckNormBackward(a, o);
    case Op::kPoolBackward:
      return CheckPoolBackward(a, o);
    case Op::kAttentionBackward:
      return CheckAttentionBackward(o);
    case Op::kAllReduce:
    case Op::kAllGather:
    case Op::kReduceScatter:
      return CheckCollective(op, a, o);
    case Op::kExchange:
      return CheckExchange(a, o);
    default:
      return "unknown primitive";
  }
}

}  // namespace memplan
