// Chooses how far to rewrite a program, by placing what the rewrites leave.
#pragma once

#include <cstdint>
#include <functional>
#include <span>

#include "llvm/Support/Error.h"
#include "planner/driver/layout.h"
#include "schema/targets.h"

namespace memplan {

struct Scheduled {
  // Numbered, and with only the storages that it uses.
  Graph graph;
  ArenaLayout layout;
};

// Makes a graph that computes the same with fewer values held and more
// arithmetic. Rewrites cannot find every such graph themselves: they repeat no
// transfer, and do not know that two gathers give the same parameters.
using GraphVariant = std::function<llvm::Expected<Graph>()>;

// Takes normalised graphs, and the variants from the cheapest on. Under a
// budget that it cannot meet, gives the smallest arena that it found.
// `given` is parked meanwhile, and is as it was after a success.
llvm::Expected<Scheduled> Schedule(Graph& given,
                                   std::span<const GraphVariant> variants,
                                   int64_t alignment, Speedups speedups,
                                   const PlanOptions& options,
                                   LayoutSearch& search);

// Adds what the rewrites would otherwise hide of the model: the stored weights,
// the gradients' size and any early update.
void RecordGivenFacts(const Graph& given, Scheduled& scheduled);

}  // namespace memplan
