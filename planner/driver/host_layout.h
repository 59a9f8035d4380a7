// Between a host's arenas and ours.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "planner/driver/layout.h"
#include "planner/ir/host_model.h"

namespace memplan {

// Packs each of the host's arenas by itself, as one pool.
llvm::Expected<ArenaLayout> LayOutForHost(const HostModel& model,
                                          LayoutTask task, PlanOptions options);

// The layout that the file has. SlotFaults must have found none.
ArenaLayout LayoutInFile(const HostModel& model, LayoutTask task,
                         int64_t alignment);

// Slots that are misaligned or leave their arena, and state that shares bytes.
// Lifetimes are the plan verifier's to check.
std::vector<std::string> SlotFaults(const HostModel& model, int64_t alignment);

// State lies at the bottom of its arena, and `layout` above it. With
// `keep_smaller`, an arena that would not shrink stays as the file has it.
HostPlan ToHostPlan(const HostModel& model, const ArenaLayout& layout,
                    int64_t alignment, bool keep_smaller);

// Of all arenas, as the file has them.
int64_t HostBytes(const HostModel& model);

}  // namespace memplan
