// The CUDA graphs of the segments that have run most recently.
#pragma once

#include <cstdint>
#include <vector>

#include "runtime/core/backend.h"
#include "runtime/cuda/handles.h"

namespace memplan::cuda {

// A graph holds addresses, so each lane and each binding of memory has its own,
// and going from one to another records nothing again.
class GraphCache {
 public:
  struct Entry {
    int64_t runs = 0;
    // Null before it is recorded, and if that has failed.
    GraphInstance graph;
    int64_t launches = 0;
  };

  // See ProgramCounts::bindings.
  void Reserve(uint32_t bindings);

  // A new entry takes the place of the one that has been idle longest.
  Entry& Find(const Segment& segment) noexcept;
  void Clear() noexcept;

 private:
  using Key = std::vector<int64_t>;

  struct Slot {
    Key key;
    uint64_t used_at = 0;
    Entry entry;
  };

  std::vector<Slot> slots_;
  Key wanted_;
  uint64_t clock_ = 0;
};

}  // namespace memplan::cuda
