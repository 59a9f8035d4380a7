// Finds the values that make a rank need more than its baseline.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "profiler/gate/baseline.h"

namespace memplan {

// Values that changed in the same way, such as one in each layer.
struct GrowthCause {
  // Equal sizes are listed in this order. kHeld is no change: the value is
  // among the largest at the peak, and nothing more is known.
  enum class Change : uint8_t { kLivesLonger, kGrew, kAppeared, kHeld };

  Change change = Change::kHeld;
  Space space = Space::kArena;
  // What they add to the live peak, the weights or the state.
  int64_t added_bytes = 0;
  int64_t count = 1;
  // Of the first of them.
  std::string name;
  std::optional<StepInfo> producer;
  std::optional<StepInfo> last_use;
  ValueGroup now;
  std::optional<ValueGroup> before;
  std::vector<uint32_t> ranks;
};

// The largest first. `now` must come from a plan. For the arena, it gives the
// values at the peak as kHeld if it finds no change.
std::vector<GrowthCause> FindGrowthCauses(const RankBaseline& before,
                                          const RankBaseline& now, Space space);

// The values at the peak as kHeld, the largest first.
std::vector<GrowthCause> ListHeldValues(const RankBaseline& now);

}  // namespace memplan
