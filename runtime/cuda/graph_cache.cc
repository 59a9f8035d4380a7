#include "runtime/cuda/graph_cache.h"

#include <algorithm>

namespace memplan::cuda {

void GraphCache::Reserve(uint32_t bindings) {
  constexpr size_t kMostGraphs = 256;
  // The step, the weights, the state and the workspace.
  constexpr size_t kFixedParts = 4;
  slots_ = std::vector<Slot>(kMostGraphs);
  wanted_.reserve(kFixedParts + bindings);
  for (Slot& slot : slots_) slot.key.reserve(kFixedParts + bindings);
}

GraphCache::Entry& GraphCache::Find(const Segment& segment) noexcept {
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

void GraphCache::Clear() noexcept {
  for (Slot& slot : slots_) slot.entry = {};
}

}  // namespace memplan::cuda
