// What tells the ranks of one program apart.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "runtime/core/plan.h"

namespace memplan {

// A rank's place in the group that one of its communicators names.
struct Membership {
  uint32_t group = 0;
  uint32_t member = 0;
  std::span<const uint32_t> members;
};

struct RankContext {
  uint32_t rank = 0;
  // One for each of the program's variables; 0 unless it is a rank binding.
  std::vector<int64_t> values;
  // One for each of its communicators.
  std::vector<Membership> memberships;
};

// For each program, its ranks in ascending order.
using RanksByProgram = std::vector<std::vector<RankContext>>;

RanksByProgram GroupRanksByProgram(const Plan& plan);

}  // namespace memplan
