#include "planner/placement/place.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "planner/placement/occupancy.h"

namespace memplan {
namespace {

// Buffers with a higher priority are placed first.
using Priority = double (*)(const Buffer&);

double Size(const Buffer& buffer) {
  return static_cast<double>(buffer.size_bytes);
}

double Length(const Buffer& buffer) {
  return static_cast<double>(buffer.live.end) -
         static_cast<double>(buffer.live.begin);
}

double Area(const Buffer& buffer) { return Size(buffer) * Length(buffer); }

Placement PlaceGreedy(const Problem& problem, Priority priority,
                      bool use_hints) {
  const std::vector<Buffer>& buffers = problem.buffers;
  std::vector<uint32_t> order(buffers.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater<>(), [&](uint32_t id) {
    return std::pair(buffers[id].pinned_offset.has_value(),
                     priority(buffers[id]));
  });
  std::vector<std::vector<uint32_t>> rivals(buffers.size());
  for (const auto& [first, second] : problem.conflicts) {
    rivals[static_cast<uint32_t>(first)].push_back(
        static_cast<uint32_t>(second));
    rivals[static_cast<uint32_t>(second)].push_back(
        static_cast<uint32_t>(first));
  }

  Occupancy occupancy(buffers);
  std::vector<int64_t> offsets(buffers.size());
  std::vector<std::vector<Range>> avoid(buffers.size());
  for (const uint32_t id : order) {
    const Buffer& buffer = buffers[id];
    std::ranges::sort(avoid[id], {}, &Range::low);
    if (buffer.pinned_offset) {
      offsets[id] = *buffer.pinned_offset;
    } else if (use_hints && buffer.hint &&
               occupancy.LowestFit(buffer, *buffer.hint, avoid[id]) ==
                   *buffer.hint) {
      offsets[id] = *buffer.hint;
    } else {
      offsets[id] = occupancy.LowestFit(buffer, 0, avoid[id]);
    }
    occupancy.Insert(buffer, offsets[id]);
    if (buffer.size_bytes == 0) continue;
    for (const uint32_t rival : rivals[id]) {
      avoid[rival].push_back({offsets[id], offsets[id] + buffer.size_bytes});
    }
  }
  return PlaceAt(problem, std::move(offsets));
}

}  // namespace

Placement PlaceAt(const Problem& problem, std::vector<int64_t> offsets) {
  Placement placement{std::move(offsets)};
  for (size_t i = 0; i < problem.buffers.size(); ++i) {
    const int64_t bytes = NeededBytes(problem.buffers[i]);
    if (bytes == 0) continue;
    placement.size_bytes =
        std::max(placement.size_bytes, placement.offsets[i] + bytes);
  }
  placement.optimal = placement.size_bytes == LivePeak(problem);
  return placement;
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
    const int64_t next =
        (top + buffer.alignment - 1) / buffer.alignment * buffer.alignment;
    offsets.push_back(buffer.pinned_offset.value_or(next));
    top = std::max(top, offsets.back() + buffer.size_bytes);
  }
  return PlaceAt(problem, std::move(offsets));
}

Placement PlaceGreedyBySize(const Problem& problem) {
  return PlaceGreedy(problem, Size, /*use_hints=*/false);
}

Placement PlaceBest(const Problem& problem) {
  Placement best = PlaceGreedyBySize(problem);
  for (const Priority priority : {Area, Length}) {
    if (best.optimal) break;
    Placement other = PlaceGreedy(problem, priority, /*use_hints=*/true);
    if (other.size_bytes < best.size_bytes) best = std::move(other);
  }
  return best;
}

}  // namespace memplan
