// From the options to a request for placement, and from its answer to a layout.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "llvm/Support/Error.h"
#include "planner/driver/options.h"
#include "planner/emit/plan_writer.h"

namespace memplan {

// The name of the only pool, when the caller gives none.
inline constexpr const char* kDefaultPool = "arena";

// One program's arena buffers.
struct LayoutTask {
  Problem problem;
  // See ArenaLayout.
  std::vector<StorageId> storages;
  // See PoolRequest.
  std::vector<int64_t> uses;
  std::vector<std::optional<uint32_t>> tiers;
  StoredLayout stored;
};

// Refuses tiers, a cap or a time limit that make no sense for any input.
llvm::Error CheckLayoutOptions(const PlanOptions& options);

// One layout for each task. Each has its own limit on work, and they share the
// time limit. Fails if a buffer cannot fit under the cap.
llvm::Expected<std::vector<ArenaLayout>> LayOut(std::vector<LayoutTask> tasks,
                                                const PlanOptions& options);

}  // namespace memplan
