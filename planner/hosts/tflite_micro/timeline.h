// The clock by which TFLite Micro's planner measures lifetimes.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "llvm/Support/Error.h"
#include "planner/import/tflite/model.h"

namespace memplan::tflite {

// Ticks [begin, end). The default is tick 0 alone, before the model starts,
// where the host leaves whatever its walk does not reach.
struct Ticks {
  int64_t begin = 0;
  int64_t end = 1;

  bool Overlaps(Ticks other) const {
    return begin < other.end && other.begin < end;
  }
};

struct Tick {
  uint32_t subgraph = 0;
  // Nothing where the subgraph is entered.
  std::optional<uint32_t> op;
};

struct Timeline {
  // Tick 0 holds only a place. Tick 1 enters the first subgraph.
  std::vector<Tick> ticks;
  // By tensor.
  std::vector<Ticks> tensors;
  // By subgraph and operator, from its first visit to the end of its last.
  // Empty for a subgraph that is never entered.
  std::vector<std::vector<Ticks>> operators;
};

// Walks the first subgraph, and the others at each call.
llvm::Expected<Timeline> WalkModel(const Model& model);

}  // namespace memplan::tflite
