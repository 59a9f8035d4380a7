#include "planner/placement/place.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "planner/placement/occupancy.h"

namespace memplan {
namespace {

Placement PlaceAt(const Problem& problem, std::vector<int64_t> offsets) {
  const int64_t height = Height(problem, offsets);
  return {std::move(offsets), height, height == LivePeak(problem)};
}

}  // namespace

int64_t Height(const Problem& problem, std::span<const int64_t> offsets) {
  int64_t height = 0;
  for (size_t i = 0; i < offsets.size(); ++i) {
    const int64_t bytes = NeededBytes(problem.buffers[i]);
    if (bytes > 0) height = std::max(height, offsets[i] + bytes);
  }
  return height;
}

Placement PlaceApart(const Problem& problem) {
  int64_t top = 0;
  for (const Buffer& buffer : problem.buffers) {
    if (buffer.pinned_offset) {
      top = std::max(top, *buffer.pinned_offset + buffer.size_bytes);
    }
  }
  std::vector<int64_t> offsets;
  for (const Buffer& buffer : problem.buffers) {
    const int64_t next = AlignUp(top, buffer.alignment);
    offsets.push_back(buffer.pinned_offset.value_or(next));
    top = std::max(top, offsets.back() + buffer.size_bytes);
  }
  return PlaceAt(problem, std::move(offsets));
}

Placement PlaceGreedyBySize(const Problem& problem) {
  std::vector<int64_t> sizes;
  sizes.reserve(problem.buffers.size());
  for (const Buffer& buffer : problem.buffers)
    sizes.push_back(buffer.size_bytes);
  int64_t work = 0;
  return PlaceAt(problem, FirstFit(problem, sizes, {}, work));
}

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
