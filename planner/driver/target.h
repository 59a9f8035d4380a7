// What the kernels of a plan's target add to its memory.
#pragma once

#include <cstdint>

#include "llvm/Support/Error.h"
#include "planner/driver/options.h"

namespace memplan {

// Refuses a graph that needs a kernel which the target lacks.
llvm::Error CheckTarget(const Graph& graph, const PlanOptions& options);

// For a plan that no kernels of ours will run, which may only be `custom`.
llvm::Error RefuseTarget(const PlanOptions& options, const char* reason);

int64_t WorkspaceBytes(const Graph& graph, const PlanOptions& options);

void RecordTarget(const PlanOptions& options, fb::OptionsT& recorded);

}  // namespace memplan
