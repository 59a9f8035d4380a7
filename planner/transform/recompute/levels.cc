#include "planner/transform/recompute/levels.h"

#include <algorithm>
#include <bit>
#include <limits>

namespace memplan::recompute {
namespace {

constexpr int64_t kNoLevel = std::numeric_limits<int64_t>::min();

}  // namespace

Levels::Levels(uint32_t count)
    : leaves_(std::bit_ceil(count + 2)),
      added_(size_t{2} * leaves_),
      highest_(size_t{2} * leaves_) {}

void Levels::Raise(uint32_t node, int64_t bytes) {
  added_[node] += bytes;
  highest_[node] += bytes;
}

void Levels::Gather(uint32_t node) {
  const size_t left = size_t{2} * node;
  highest_[node] = added_[node] + std::max(highest_[left], highest_[left + 1]);
}

// Both walk up from the leaves just outside the range, whose inner siblings
// make up the range.

void Levels::Add(uint32_t begin, uint32_t end, int64_t bytes) {
  if (begin >= end || bytes == 0) return;
  uint32_t left = leaves_ + begin;
  uint32_t right = leaves_ + end + 1;
  while (left / 2 != right / 2) {
    if (left % 2 == 0) Raise(left + 1, bytes);
    if (right % 2 == 1) Raise(right - 1, bytes);
    Gather(left /= 2);
    Gather(right /= 2);
  }
  while (left > 1) Gather(left /= 2);
}

int64_t Levels::Highest(uint32_t begin, uint32_t end) const {
  if (begin >= end) return kNoLevel;
  uint32_t left = leaves_ + begin;
  uint32_t right = leaves_ + end + 1;
  int64_t on_left = kNoLevel;
  int64_t on_right = kNoLevel;
  while (left / 2 != right / 2) {
    if (left % 2 == 0) on_left = std::max(on_left, highest_[left + 1]);
    if (right % 2 == 1) on_right = std::max(on_right, highest_[right - 1]);
    left /= 2;
    right /= 2;
    if (on_left != kNoLevel) on_left += added_[left];
    if (on_right != kNoLevel) on_right += added_[right];
  }
  int64_t highest = std::max(on_left, on_right);
  while (left > 1) highest += added_[left /= 2];
  return highest;
}

}  // namespace memplan::recompute
