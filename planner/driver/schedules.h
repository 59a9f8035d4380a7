// Chooses how far to rewrite a program, by placing what the rewrites leave.
#pragma once

#include <cstdint>

#include "llvm/Support/Error.h"
#include "planner/driver/layout.h"

namespace memplan {

struct Scheduled {
  // Numbered, and with only the storages that it uses.
  Graph graph;
  ArenaLayout layout;
};

// Takes a normalised graph. Under a budget that it cannot meet, gives the
// smallest arena that it found.
llvm::Expected<Scheduled> Schedule(const Graph& given, int64_t alignment,
                                   const PlanOptions& options,
                                   LayoutSearch& search);

}  // namespace memplan
