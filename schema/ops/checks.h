// What the primitives' checks of their signatures are made of.
#pragma once

#include <algorithm>

#include "schema/ops/primitives.h"

namespace memplan::checks {

using Operands = std::span<const OperandLayout>;
using Shape = std::span<const int64_t>;

inline constexpr const char* kAccesses = "wrong number or access of operands";
inline constexpr const char* kShapes = "operand shapes do not agree";
inline constexpr const char* kTypes = "unsupported operand types";
inline constexpr const char* kAttributes = "an attribute is out of range";

// True of an absent operand.
inline bool HasShape(const OperandLayout& operand, Shape shape) {
  return !operand.present() || std::ranges::equal(operand.shape, shape);
}

inline bool HasShape(const OperandLayout& operand,
                     std::initializer_list<int64_t> shape) {
  return HasShape(operand, Shape(shape.begin(), shape.size()));
}

inline bool AllHaveShape(Operands operands, Shape shape) {
  return std::ranges::all_of(operands,
                             [&](const auto& x) { return HasShape(x, shape); });
}

inline bool AllOfType(Operands operands, bool (*holds)(DType)) {
  return std::ranges::all_of(
      operands, [&](const auto& x) { return !x.present() || holds(x.dtype); });
}

// Bounded so that a window's arithmetic cannot overflow.
inline bool AllWithin(Shape values, size_t count, int64_t least) {
  return values.size() == count && std::ranges::all_of(values, [&](int64_t v) {
           return v >= least && v <= INT32_MAX / 2;
         });
}

inline OpFault CheckAlongLastAxis(Operands o, bool (*takes)(DType)) {
  if (!AllOfType(o, takes)) return kTypes;
  if (o.front().rank() == 0 || !AllHaveShape(o, o.front().shape))
    return kShapes;
  return {};
}

inline bool IsComputable(Function function, DType compute) {
  if (compute == DType::kI64) return TakesIntegers(function);
  return (compute == DType::kF32 || compute == DType::kF64) &&
         TakesFloats(function);
}

// `values` precede the link. Arguments that it does not take may hold anything.
inline OpFault CheckLink(const fb::Link& link, size_t values, DType compute) {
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

inline OpFault CheckLinks(const fb::Attributes& a, size_t inputs) {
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

}  // namespace memplan::checks
