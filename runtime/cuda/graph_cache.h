#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "runtime/core/backend.h"
#include "runtime/cuda/handles.h"

namespace memplan::cuda {

// The CUDA graphs of the segments that have run most recently.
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
  void Reserve(uint32_t bindings) {
    constexpr size_t kMaxGraphs = 256;
    // The step, the weights, the state and the workspace.
    constexpr size_t kFixedParts = 4;
    slots_ = std::vector<Slot>(kMaxGraphs);
    wanted_.reserve(kFixedParts + bindings);
    for (Slot& slot : slots_) slot.key.reserve(kFixedParts + bindings);
  }

  // A new entry takes the place of the one that has been idle longest.
  Entry& Find(const Segment& segment) noexcept {
    const auto add = [&](std::span<const std::byte> region) {
      wanted_.push_back(reinterpret_cast<intptr_t>(region.data()));
    };
    const Memory& memory = segment.memory;
    wanted_.assign(1, segment.first_step);
    add(memory.weights);
    add(memory.state);
    add(memory.workspace);
    std::ranges::for_each(memory.pools, add);
    std::ranges::for_each(memory.external, add);
    for (size_t i = 0; i < segment.variables.size(); ++i) {
      if (segment.variables[i].kind() == fb::VariableKind::kCallScalar) {
        wanted_.push_back(segment.values[i]);
      }
    }
    auto slot = std::ranges::find(slots_, wanted_, &Slot::key);
    if (slot == slots_.end()) {
      slot = std::ranges::min_element(slots_, {}, &Slot::used_at);
      slot->key = wanted_;
      slot->entry = {};
    }
    slot->used_at = ++clock_;
    return slot->entry;
  }

  void Clear() noexcept {
    for (Slot& slot : slots_) slot.entry = {};
  }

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
