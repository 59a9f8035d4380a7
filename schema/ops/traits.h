// What a row of primitives.h is made of.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "schema/layout.h"
#include "schema/plan_generated.h"

namespace memplan {

using fb::Access;
using fb::Features;
using fb::Op;

constexpr bool Reads(Access access) {
  return access == Access::kRead || access == Access::kUpdate;
}

constexpr bool Writes(Access access) {
  return access == Access::kWrite || access == Access::kUpdate;
}

struct OperandLayout : Layout {
  Access access = Access::kAbsent;

  bool present() const { return access != Access::kAbsent; }
};

// How a primitive uses one operand.
struct OperandRule {
  enum Flag : uint8_t {
    // It may be absent.
    kOptional = 1,
    // The rule stands for any number of operands in a row.
    kVariadic = 2,
    // Every backend gives the right answer if this input and the first result
    // have the same elements.
    kInPlace = 4,
    // This input may be updated instead, and the results do not then depend on
    // it.
    kRunningStatistic = 8,
    // It is written, and yet may hold an element twice.
    kMayRepeat = 16,
  };

  // The operand's name, which is its position unless it follows a variadic one.
  uint8_t position = 0;
  Access access = Access::kAbsent;
  uint8_t flags = 0;

  constexpr bool Has(Flag flag) const { return (flags & flag) != 0; }
};

enum class OpKind : uint8_t {
  // A kernel that does nothing but write its results.
  kPure,
  // A region's marker or an event, which the executor handles itself.
  kControl,
  // It communicates with other ranks.
  kTransfer,
  // The embedder's own kernel, which may do anything.
  kOpaque,
};

// What is wrong with a step, if anything.
using OpFault = std::optional<const char*>;

// Checks types, shapes and attributes. The operands already match their rules.
using OpCheck = OpFault(const fb::Attributes& a,
                        std::span<const OperandLayout> o);

struct OpTraits {
  Op op;
  const char* name;
  OpKind kind;
  // What a runtime must know to run it. NONE is only for the primitives of the
  // first release.
  Features feature;
  std::span<const OperandRule> operands;
  // Null if the rules say all.
  OpCheck* check;
};

// The words in which the primitives state their operands.
struct OpBase {
  using enum OperandRule::Flag;
  // The name of an operand without a fixed place, at the end.
  static constexpr int kLast = UINT8_MAX;

  static constexpr OperandRule In(uint8_t name, uint8_t flags = 0) {
    return {name, Access::kRead, flags};
  }
  static constexpr OperandRule Out(uint8_t name, uint8_t flags = 0) {
    return {name, Access::kWrite, flags};
  }
  static constexpr OperandRule InOut(uint8_t name, uint8_t flags = 0) {
    return {name, Access::kUpdate, flags};
  }
};

// The row of a primitive whose operands `Signature` names.
template <typename Signature>
constexpr OpTraits OpRow(Op op, const char* name, OpKind kind,
                         Features feature) {
  static_assert(
      [] {
        int next = 0;
        for (const OperandRule& rule : Signature::kRules) {
          if (rule.position == OpBase::kLast) continue;
          if (rule.position != next++) return false;
        }
        return next == Signature::kCount;
      }(),
      "each named operand needs a rule, in order");
  return {op, name, kind, feature, Signature::kRules, Signature::Check};
}

}  // namespace memplan
