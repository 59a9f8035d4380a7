#include "planner/placement/slots.h"

#include <algorithm>
#include <functional>
#include <queue>
#include <utility>

namespace memplan {

std::vector<int64_t> FillSlots(const Part& part) {
  const std::vector<Buffer>& buffers = part.problem.buffers;
  using EndAndSlot = std::pair<int64_t, size_t>;
  std::priority_queue<EndAndSlot, std::vector<EndAndSlot>, std::greater<>> busy;
  std::vector<std::vector<uint32_t>> slots;
  for (uint32_t id = 0; id < buffers.size(); ++id) {
    size_t slot = slots.size();
    if (!busy.empty() && busy.top().first <= buffers[id].live.begin) {
      slot = busy.top().second;
      busy.pop();
    } else {
      slots.emplace_back();
    }
    slots[slot].push_back(id);
    busy.emplace(buffers[id].live.end, slot);
  }
  std::vector<int64_t> offsets(buffers.size());
  int64_t top = 0;
  for (const std::vector<uint32_t>& slot : slots) {
    const int64_t bottom = top;
    for (const uint32_t id : slot) {
      offsets[id] = AlignUp(bottom, buffers[id].alignment);
      top = std::max(top, offsets[id] + buffers[id].size_bytes);
    }
  }
  return offsets;
}

}  // namespace memplan
