// Placement into several kinds of memory, and under a cap on one allocation.
// docs/placement.md gives the rules.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "planner/placement/pools/packer.h"
#include "planner/placement/portfolio.h"

namespace memplan {

struct PoolRequest {
  // One for each tier, the fastest first. The first without a capacity, or else
  // the last, is the main tier: it takes the buffers that faster ones leave,
  // and the pinned ones that have no tier.
  std::vector<std::optional<int64_t>> capacities = {std::nullopt};
  // Of each arena. Positive, and no buffer may end above it by itself.
  std::optional<int64_t> cap_bytes;
  // One for each buffer, or empty if all are used equally.
  std::vector<int64_t> uses;
  // The tier that each buffer must be in, if any; or empty.
  std::vector<std::optional<uint32_t>> tiers;
  Method method = Method::kSearch;
  // The budget is for all arenas together, and the work for all searches.
  SearchOptions search;
};

struct PoolPlacement {
  struct Pool {
    uint32_t tier = 0;
    int64_t size_bytes = 0;
  };

  // In the order of the tiers, each of which has at least one.
  std::vector<Pool> pools;
  // One of each for every buffer.
  std::vector<uint32_t> pool_of;
  std::vector<int64_t> offsets;

  int64_t total_bytes = 0;
  int64_t live_peak_bytes = 0;
  // Proved: no total is smaller. At least the live peak.
  int64_t floor_bytes = 0;
  // A tier holds more than its capacity.
  bool overflows = false;
  // Proved: that is so in every placement.
  bool must_overflow = false;
  SearchEnd end = SearchEnd::kAnswered;
};

// Puts the most bytes times uses into the fastest tier, then into the next.
PoolPlacement PlaceInPools(const Problem& problem, const PoolRequest& request);

}  // namespace memplan
