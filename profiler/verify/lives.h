// Lifetimes, derived again from a plan's steps. Nothing here or elsewhere in
// the verifier may use the planner's code: it would share its mistakes.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "llvm/ADT/SmallVector.h"
#include "runtime/core/plan.h"

namespace memplan {

// A stretch of time over which some bytes of an arena buffer are needed.
struct Life {
  uint32_t buffer = 0;
  // Within the buffer. The end is rounded up to the plan's alignment.
  ByteRange bytes;
  // Times [begin, end): steps of the program, or a buffer list's own times.
  int64_t begin = 0;
  int64_t end = 0;
  // An input, which the caller writes before any step on any stream.
  bool from_start = false;
  // Read by the caller after the last step.
  bool to_end = false;
  // The first and last steps that name the buffer.
  std::optional<uint32_t> producer;
  std::optional<uint32_t> last_user;
  // For each stream that needs it, the last step that does.
  llvm::SmallVector<uint32_t, 2> needed_until;
};

// Lives that can meet: those of one entry point, or of a buffer list.
struct Timeline {
  // Null for a buffer list.
  const fb::EntryPoint* entry = nullptr;
  // In order of their beginnings.
  std::vector<Life> lives;
};

// The inputs that must be the same after a call as before it.
std::vector<fb::Port> UnchangedInputs(const fb::EntryPoint& entry);

std::vector<Timeline> DeriveTimelines(const Plan& plan, const Program& program);

// The bytes that are live from `time` until the next level's.
struct Level {
  int64_t time = 0;
  int64_t bytes = 0;
};

// In order of time. The last level is 0.
std::vector<Level> LiveLevels(std::span<const Life> lives);

// The earliest of the highest levels.
Level PeakOf(std::span<const Level> levels);

}  // namespace memplan
