// What can be computed again in an entry point, from what, and until when.
#pragma once

#include <cstdint>
#include <vector>

#include "llvm/ADT/SmallVector.h"
#include "planner/ir/graph.h"

namespace memplan::recompute {

// A node outside all regions, or a whole region. Only storages in the arena
// are listed, each once.
struct Stage {
  // Its nodes are [begin, end).
  uint32_t begin = 0;
  uint32_t end = 0;
  llvm::SmallVector<StorageId, 4> named;

  // The rest is of a single node, and leaves out running statistics.
  llvm::SmallVector<StorageId, 2> read;
  llvm::SmallVector<StorageId, 1> written;
  // Those on which written[0] may lie.
  llvm::SmallVector<StorageId, 2> overwritable;
  double flops = 0;
  // Arithmetic, and a little for the bytes moved. Never 0.
  double price = 0;
};

// How to get the final contents of a storage again.
struct Recipe {
  // As the arena holds it; 0 outside the arena.
  int64_t bytes = 0;
  // Those that write it, in order. None if it cannot be computed again.
  llvm::SmallVector<uint32_t, 1> stages;
  // The other storages in the arena that they read.
  llvm::SmallVector<StorageId, 2> inputs;
  // The storages that have this one among their inputs.
  llvm::SmallVector<StorageId, 2> readers;
  // The first stage that changes something which they read.
  uint32_t deadline = 0;

  // Whether repeating its stages just before `stage` gives the same bits.
  bool WorksBefore(uint32_t stage) const {
    return !stages.empty() && stages.back() < stage && stage <= deadline;
  }
};

struct Recipes {
  std::vector<Stage> stages;
  // By storage.
  std::vector<Recipe> recipes;

  const Recipe& of(StorageId id) const { return recipes[Index(id)]; }
};

Recipes FindRecipes(const Graph& graph, const EntryPoint& entry,
                    int64_t alignment);

// An operand that a repeat of the node must do without. A training batch norm
// normalises by the batch's own statistics, so its results do not change.
bool IsRunningStatistic(const Node& node, size_t operand);

}  // namespace memplan::recompute
