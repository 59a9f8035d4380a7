#include "planner/placement/first_fit.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "planner/placement/occupancy.h"

namespace memplan {

std::vector<int64_t> FirstFit(const Problem& problem,
                              std::span<const int64_t> priorities,
                              FirstFitOptions options, int64_t& work) {
  const std::vector<Buffer>& buffers = problem.buffers;
  std::vector<uint32_t> order(buffers.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater<>(), [&](uint32_t id) {
    return std::pair(buffers[id].pinned_offset.has_value(), priorities[id]);
  });
  const std::vector<std::vector<uint32_t>> rivals = ConflictLists(problem);
  Occupancy occupancy(buffers);
  std::vector<int64_t> offsets(buffers.size());
  std::vector<bool> taken(buffers.size());
  std::vector<Range> avoid;
  for (const uint32_t id : order) {
    const Buffer& buffer = buffers[id];
    offsets[id] = buffer.pinned_offset.value_or(0);
    if (NeededBytes(buffer) == 0) continue;
    avoid.clear();
    if (!rivals.empty()) {
      for (const uint32_t rival : rivals[id]) {
        if (!taken[rival]) continue;
        avoid.push_back(
            {offsets[rival], offsets[rival] + buffers[rival].size_bytes});
      }
      std::ranges::sort(avoid, {}, &Range::low);
      work += 2 * std::ssize(rivals[id]) + 12 * std::ssize(avoid);
    }
    if (!buffer.pinned_offset) {
      const bool hinted =
          options.hints && buffer.hint &&
          occupancy.LowestFit(buffer, *buffer.hint, avoid) == *buffer.hint;
      offsets[id] =
          hinted ? *buffer.hint : occupancy.LowestFit(buffer, 0, avoid);
    }
    occupancy.Insert(buffer, offsets[id]);
    taken[id] = true;
    if (occupancy.work() > options.work_limit) {
      offsets.clear();
      break;
    }
  }
  work += occupancy.work();
  return offsets;
}

}  // namespace memplan
