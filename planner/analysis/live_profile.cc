#include "planner/analysis/live_profile.h"

#include <algorithm>
#include <bit>
#include <numeric>

namespace memplan {

LiveProfile::LiveProfile(std::span<const int64_t> bytes)
    : all_{0, static_cast<int64_t>(std::bit_ceil(bytes.size()))},
      cells_(2 * all_.end) {
  for (size_t i = 0; i < bytes.size(); ++i) {
    cells_[all_.end + i].peak = bytes[i];
  }
  for (size_t i = all_.end; i-- > 1;) {
    cells_[i].peak = std::max(cells_[2 * i].peak, cells_[2 * i + 1].peak);
  }
}

void LiveProfile::Add(size_t cell, Lifetime range, Lifetime nodes,
                      int64_t bytes) {
  if (!range.Overlaps(nodes)) return;
  Cell& here = cells_[cell];
  if (nodes.begin <= range.begin && range.end <= nodes.end) {
    here.added += bytes;
    here.peak += bytes;
    return;
  }
  const int64_t middle = std::midpoint(range.begin, range.end);
  Add(2 * cell, {range.begin, middle}, nodes, bytes);
  Add(2 * cell + 1, {middle, range.end}, nodes, bytes);
  here.peak =
      here.added + std::max(cells_[2 * cell].peak, cells_[2 * cell + 1].peak);
}

int64_t LiveProfile::Peak(size_t cell, Lifetime range, Lifetime nodes) const {
  const Cell& here = cells_[cell];
  if (nodes.begin <= range.begin && range.end <= nodes.end) return here.peak;
  const int64_t middle = std::midpoint(range.begin, range.end);
  const auto left = [&] {
    return Peak(2 * cell, {range.begin, middle}, nodes);
  };
  const auto right = [&] {
    return Peak(2 * cell + 1, {middle, range.end}, nodes);
  };
  if (nodes.end <= middle) return here.added + left();
  if (nodes.begin >= middle) return here.added + right();
  return here.added + std::max(left(), right());
}

}  // namespace memplan
