// Groups a method's tensors into blocks, which a new plan moves as wholes.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "llvm/Support/Error.h"
#include "planner/hosts/executorch/dataflow.h"
#include "planner/hosts/executorch/program.h"
#include "planner/hosts/host.h"

namespace memplan::pte {

struct Block {
  // In the file's plan.
  Place place;
  // The tensor that names it.
  uint32_t leader = 0;
  bool is_state = false;
  // It lives over times [first, last]. The caller supplies inputs at time 0,
  // instruction i runs at i + 1, and the caller reads results after the last.
  int64_t first = 0;
  int64_t last = 0;
};

struct Blocks {
  std::vector<Block> blocks;
  // By tensor. A planned tensor has none if nothing ever touches its bytes.
  std::vector<std::optional<uint32_t>> block_of;
  std::vector<std::string> findings;
};

// A block's lifetime is one interval over all paths, so the file's plan may
// rightly overlap two: one arm's result and the other's temporaries. For
// Sharing::kAsInFile those become one block; `flow` has the true faults.
llvm::Expected<Blocks> FindBlocks(const Method& method, const Dataflow& flow,
                                  Sharing sharing, Budget& budget);

}  // namespace memplan::pte
