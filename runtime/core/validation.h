// The checks of a plan at load, and what they are written with.
#pragma once

#include <cstdint>

#include "runtime/core/plan.h"
#include "schema/limits.h"

namespace memplan::validation {

// A call is shorter than a status, and firmware holds dozens of them.
[[gnu::noinline]] inline Status Damaged(const char* message) {
  return {Code::kDamagedPlan, message};
}

inline Status Require(bool holds, const char* message) {
  return holds ? Status{} : Damaged(message);
}

inline bool IsSize(int64_t bytes) { return bytes >= 0 && bytes <= kMaxBytes; }

inline bool Fits(int64_t offset, int64_t size, int64_t room) {
  return IsSize(offset) && IsSize(size) && (size == 0 || offset + size <= room);
}

inline bool Fits(const fb::Range& range, size_t room) {
  return uint64_t{range.begin()} + range.count() <= room;
}

// FlatBuffers' verifier does not check the alignment of a vector's elements.
template <typename... Vectors>
bool AreAligned(const Vectors*... vectors) {
  return ((vectors == nullptr || vectors->size() == 0 ||
           reinterpret_cast<uintptr_t>(vectors->Data()) % 8 == 0) &&
          ...);
}

// Checks every index, range and signature of a plan that has passed
// FlatBuffers' verifier. Allocates nothing.
Status Validate(const fb::Plan& plan);

// Of a step that communicates and has passed SignatureFault.
Status ValidateTransfer(const Program& program, const fb::Step& step);

// Of an entry point whose ports are valid.
Status ValidateShardings(const Program& program, const fb::EntryPoint& entry);

// Of a plan whose programs are valid.
Status ValidateRanks(const fb::Plan& plan);

}  // namespace memplan::validation

#define MEMPLAN_REQUIRE(holds, message)                           \
  do {                                                            \
    if (!(holds)) return ::memplan::validation::Damaged(message); \
  } while (false)
