#include "planner/placement/live_profile.h"

#include <algorithm>
#include <bit>
#include <limits>

namespace memplan {
namespace {

constexpr int64_t kNoPeak = std::numeric_limits<int64_t>::min();

}  // namespace

LiveProfile::LiveProfile(size_t steps)
    : steps_(static_cast<int64_t>(steps)),
      leaves_(std::bit_ceil(steps + 2)),
      cells_(2 * leaves_) {}

LiveProfile::LiveProfile(std::span<const int64_t> bytes)
    : LiveProfile(bytes.size()) {
  for (size_t i = 0; i < bytes.size(); ++i) Raise(leaves_ + 1 + i, bytes[i]);
  for (size_t cell = leaves_ - 1; cell > 0; --cell) Gather(cell);
}

Lifetime LiveProfile::Clamp(Lifetime steps) const {
  return {std::max<int64_t>(steps.begin, 0), std::min(steps.end, steps_)};
}

void LiveProfile::Raise(size_t cell, int64_t bytes) {
  cells_[cell].added += bytes;
  cells_[cell].peak += bytes;
}

void LiveProfile::Gather(size_t cell) {
  cells_[cell].peak = cells_[cell].added + std::max(cells_[2 * cell].peak,
                                                    cells_[2 * cell + 1].peak);
}

// Both walk up from the leaves just outside the range, whose inner siblings
// make up the range.

void LiveProfile::Add(Lifetime steps, int64_t bytes) {
  steps = Clamp(steps);
  if (steps.empty() || bytes == 0) return;
  size_t left = leaves_ + steps.begin;
  size_t right = leaves_ + steps.end + 1;
  while (left / 2 != right / 2) {
    if (left % 2 == 0) Raise(left + 1, bytes);
    if (right % 2 == 1) Raise(right - 1, bytes);
    Gather(left /= 2);
    Gather(right /= 2);
  }
  while (left > 1) Gather(left /= 2);
}

int64_t LiveProfile::Peak(Lifetime steps) const {
  steps = Clamp(steps);
  if (steps.empty()) return kNoPeak;
  size_t left = leaves_ + steps.begin;
  size_t right = leaves_ + steps.end + 1;
  int64_t on_left = kNoPeak;
  int64_t on_right = kNoPeak;
  while (left / 2 != right / 2) {
    if (left % 2 == 0) on_left = std::max(on_left, cells_[left + 1].peak);
    if (right % 2 == 1) on_right = std::max(on_right, cells_[right - 1].peak);
    left /= 2;
    right /= 2;
    if (on_left != kNoPeak) on_left += cells_[left].added;
    if (on_right != kNoPeak) on_right += cells_[right].added;
  }
  int64_t peak = std::max(on_left, on_right);
  while (left > 1) peak += cells_[left /= 2].added;
  return peak;
}

}  // namespace memplan
