// What the kernels of a plan's target add to its memory.
#pragma once

#include <cstdint>

#include "llvm/Support/Error.h"
#include "planner/driver/options.h"
#include "schema/targets.h"

namespace memplan {

// Refuses a graph that needs a kernel which the target lacks.
llvm::Error CheckTarget(const Graph& graph, const PlanOptions& options);

// For a plan that no kernels of ours will run, which may only be `custom`.
llvm::Error RefuseTarget(const PlanOptions& options, const char* reason);

// Those of the target's that suit the program. `settings` are its job's.
Speedups SpeedupsFor(const Graph& graph, std::span<const fb::SettingT> settings,
                     const PlanOptions& options);

// For firmware, which has no workspace, it is the runtime's own RAM.
int64_t WorkspaceBytes(const Graph& graph, const PlanOptions& options);

void RecordTarget(const PlanOptions& options, fb::OptionsT& recorded);

}  // namespace memplan
