// The steps from a graph to a verified plan that every kind of input shares.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "planner/driver/layout.h"
#include "planner/driver/planner.h"

namespace memplan {

llvm::Expected<int64_t> ResolveAlignment(const PlanOptions& options,
                                         int64_t by_default);

// The options as a plan stores them, with the dimensions as the reader named
// them. The target is left to RecordTarget, since only some plans have one.
fb::OptionsT Record(PlanOptions options, std::span<const DimBinding> dims);

// The graph's versions must be numbered.
llvm::Expected<LayoutTask> TaskFor(const Graph& graph, int64_t alignment);

// Loads and verifies a finished plan.
llvm::Expected<Planned> Check(std::vector<std::byte> bytes, WeightsFile weights,
                              std::vector<ArenaLayout> layouts);

// Writes the plan of a job, with one layout for each program, and checks it.
// `parked` is empty, or has what was taken from each program.
llvm::Expected<Planned> Assemble(const Job& job, int64_t alignment,
                                 fb::OptionsT options, WeightsFile weights,
                                 std::vector<ArenaLayout> layouts,
                                 std::span<const ParkedNodes> parked = {});

}  // namespace memplan
