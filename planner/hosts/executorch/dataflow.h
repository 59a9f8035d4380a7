// Follows a method's values through its plan, along every path. A static view
// has no instruction: only its offset tells whose bytes it reads.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "llvm/Support/Error.h"
#include "planner/hosts/executorch/program.h"

namespace memplan::pte {

// An instruction's use of a planned tensor's own bytes.
struct Touch {
  // Into Method::data.
  uint32_t data = 0;
  bool writes = false;
};

// Whether a tensor holds what was there before the call.
enum class Carried : uint8_t { kNo, kPerhaps, kYes };

struct Dataflow {
  // By instruction.
  std::vector<std::vector<Touch>> touches;
  // What the caller reads afterwards.
  std::vector<Touch> results;
  // By output: the planned tensor that has its bytes on every path, if one
  // does.
  std::vector<std::optional<uint32_t>> output_holders;
  // Tensors that must keep their distance from each other.
  std::vector<std::pair<uint32_t, uint32_t>> ties;
  // By tensor.
  std::vector<Carried> carried;
  std::vector<std::string> findings;
  std::optional<std::string> untouchable;
};

// Whether it takes bytes in an arena.
inline bool IsPlanned(const Data& data) {
  return data.place && data.size_bytes > 0;
}

llvm::Expected<Dataflow> FollowValues(const Method& method, Budget& budget);

}  // namespace memplan::pte
