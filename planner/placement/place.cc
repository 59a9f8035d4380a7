#include "planner/placement/place.h"

#include <algorithm>
#include <utility>

#include "planner/placement/first_fit.h"

namespace memplan {

int64_t Height(const Problem& problem, std::span<const int64_t> offsets) {
  int64_t height = 0;
  for (size_t i = 0; i < offsets.size(); ++i) {
    const int64_t bytes = NeededBytes(problem.buffers[i]);
    if (bytes > 0) height = std::max(height, offsets[i] + bytes);
  }
  return height;
}

Placement PlaceAt(const Problem& problem, std::vector<int64_t> offsets) {
  const int64_t height = Height(problem, offsets);
  return {std::move(offsets), height, height == LivePeak(problem)};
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

}  // namespace memplan
