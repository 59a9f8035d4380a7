// The clock by which TFLite Micro's planner measures lifetimes.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "llvm/Support/Error.h"
#include "planner/import/tflite/model.h"
#include "planner/placement/problem.h"

namespace memplan::tflite {

// Tick 0 alone, before the model starts: the lifetime that the host gives to
// whatever its walk does not reach.
inline constexpr Lifetime kBeforeStart = {0, 1};

struct Tick {
  uint32_t subgraph = 0;
  // Nothing where the subgraph is entered.
  std::optional<uint32_t> op;
};

struct Timeline {
  // Tick 0 holds only a place. Tick 1 enters the first subgraph.
  std::vector<Tick> ticks;
  // By tensor.
  std::vector<Lifetime> tensors;
  // By subgraph and operator, from its first visit to the end of its last.
  // Empty for a subgraph that is never entered.
  std::vector<std::vector<Lifetime>> operators;
};

// Walks the first subgraph, and the others at each call.
llvm::Expected<Timeline> WalkModel(const Model& model);

}  // namespace memplan::tflite
