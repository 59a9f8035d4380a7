// A kChain or kElementwise as its kernel runs it: links whose values have been
// given places, as a compiler gives them registers. Host code makes it.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>

#include "runtime/math/attributes.h"

namespace memplan::cuda {

struct ChainSource {
  enum class Kind : uint8_t { kSlot, kLiteral, kLastResult };

  Kind kind = Kind::kSlot;
  // Of the slot or the literal.
  uint8_t index = 0;
  // Whether the slot still holds the input of the same number.
  bool is_input = false;
};

struct ChainInstruction {
  math::Operation operation;
  ChainSource sources[3];
  uint8_t arity = 1;
  // Whether any link but the next reads the result, from `slot`.
  bool is_kept = false;
  uint8_t slot = 0;
};

// Input i starts in slot i.
struct ChainProgram {
  static constexpr int kMostSlots = kMaxChainInputs + kMaxChainLinks;

  explicit ChainProgram(const Call& call)
      : inputs(static_cast<int>(call.operands.size()) - 1),
        links(static_cast<int>(math::LinkCount(call))),
        slots(inputs) {
    const int first_result =
        inputs + static_cast<int>(AsSpan(call.attributes->literals()).size());
    // By the values' numbers.
    std::array<int, kMostSlots + kMaxChainLiterals> last_reader{};
    std::array<uint8_t, kMostSlots + kMaxChainLiterals> slot_of{};
    for (int i = 0; i < links; ++i) {
      code[i].operation = math::OperationOf(call, i);
      for (const int value : code[i].operation.arguments)
        last_reader[value] = i;
    }
    for (int i = 0; i < inputs; ++i) slot_of[i] = static_cast<uint8_t>(i);
    uint32_t taken = (1U << inputs) - 1;
    for (int i = 0; i < links; ++i) {
      ChainInstruction& link = code[i];
      const math::Operation& operation = link.operation;
      if (!operation.cast && operation.power == 0) {
        link.arity = static_cast<uint8_t>(Arity(operation.function));
      }
      for (int place = 0; place < 3; ++place) {
        const int value = operation.arguments[place];
        ChainSource& source = link.sources[place];
        if (value >= inputs && value < first_result) {
          source = {ChainSource::Kind::kLiteral,
                    static_cast<uint8_t>(value - inputs)};
        } else if (i > 0 && value == first_result + i - 1) {
          source = {ChainSource::Kind::kLastResult};
        } else {
          source = {ChainSource::Kind::kSlot, slot_of[value], value < inputs};
          if (last_reader[value] == i) taken &= ~(1U << slot_of[value]);
        }
      }
      link.is_kept = last_reader[first_result + i] > i + 1;
      if (!link.is_kept) continue;
      link.slot = static_cast<uint8_t>(std::countr_one(taken));
      slot_of[first_result + i] = link.slot;
      taken |= 1U << link.slot;
      slots = std::max(slots, link.slot + 1);
    }
  }

  int inputs;
  int links;
  int slots;
  ChainInstruction code[kMaxChainLinks];
};

}  // namespace memplan::cuda
