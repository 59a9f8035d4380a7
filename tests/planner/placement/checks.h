// Random problems, and a check too plain to share a solver's mistakes.
#pragma once

#include <gtest/gtest.h>

#include <random>

#include "planner/placement/place.h"

namespace memplan {

// The bytes of a buffer that are live at a time, from the arena's start.
inline std::pair<int64_t, int64_t> BytesAt(const Buffer& buffer, int64_t offset,
                                           int64_t time) {
  if (!buffer.live.Overlaps({time, time + 1})) return {0, 0};
  for (const Piece& gap : buffer.gaps) {
    if (gap.live.Overlaps({time, time + 1})) {
      return {offset + gap.low, offset + gap.high};
    }
  }
  return {offset, offset + buffer.size_bytes};
}

inline bool Collide(const Problem& problem, const std::vector<int64_t>& offsets,
                    size_t a, size_t b) {
  const Buffer& first = problem.buffers[a];
  const Buffer& second = problem.buffers[b];
  const auto meet = [](std::pair<int64_t, int64_t> x,
                       std::pair<int64_t, int64_t> y) {
    return std::max(x.first, y.first) < std::min(x.second, y.second);
  };
  for (int64_t time = first.live.begin; time < first.live.end; ++time) {
    if (meet(BytesAt(first, offsets[a], time),
             BytesAt(second, offsets[b], time))) {
      return true;
    }
  }
  const BufferId x{static_cast<uint32_t>(a)};
  const BufferId y{static_cast<uint32_t>(b)};
  return NeededBytes(first) > 0 && NeededBytes(second) > 0 &&
         meet({offsets[a], offsets[a] + first.size_bytes},
              {offsets[b], offsets[b] + second.size_bytes}) &&
         std::ranges::any_of(problem.conflicts, [&](const Conflict& c) {
           return (c.first == x && c.second == y) ||
                  (c.first == y && c.second == x);
         });
}

inline testing::AssertionResult IsValid(const Problem& problem,
                                        const Placement& placement) {
  for (size_t a = 0; a < problem.buffers.size(); ++a) {
    const Buffer& buffer = problem.buffers[a];
    const int64_t offset = placement.offsets[a];
    if (offset < 0 || offset % buffer.alignment != 0 ||
        offset != buffer.pinned_offset.value_or(offset) ||
        (NeededBytes(buffer) > 0 &&
         offset + buffer.size_bytes > placement.size_bytes)) {
      return testing::AssertionFailure() << a << " may not be at " << offset;
    }
    for (size_t b = 0; b < a; ++b) {
      if (Collide(problem, placement.offsets, a, b)) {
        return testing::AssertionFailure() << a << " collides with " << b;
      }
    }
  }
  return testing::AssertionSuccess();
}

// With `awkward`: alignments, gaps, hints, conflicts and one pinned buffer.
inline Problem RandomProblem(uint32_t seed, int64_t count, int64_t largest,
                             bool awkward) {
  std::mt19937 random(seed);
  const auto below = [&](int64_t n) {
    return static_cast<int64_t>(random() % n);
  };
  Problem problem;
  for (int64_t i = 0; i < count; ++i) {
    const int64_t begin = below(count);
    const int64_t length = 1 + below(1 + count / 2);
    Buffer buffer{.name = std::to_string(i),
                  .live = {begin, begin + length},
                  .size_bytes = 1 + below(largest)};
    if (awkward && below(3) == 0) buffer.alignment = 2 + below(3);
    if (awkward && below(5) == 0) buffer.hint = below(largest);
    if (awkward && length > 1 && below(3) == 0) {
      const int64_t at = begin + below(length);
      const int64_t low = below(buffer.size_bytes);
      buffer.gaps = {{{at, at + 1},
                      low,
                      low + below(2) * below(buffer.size_bytes - low + 1)}};
    }
    if (awkward && i > 0 && below(4) == 0) {
      problem.conflicts.push_back({BufferId{static_cast<uint32_t>(below(i))},
                                   BufferId{static_cast<uint32_t>(i)}});
    }
    if (awkward && i == 0 && below(2) == 0) {
      buffer.pinned_offset = buffer.alignment * below(largest);
    }
    problem.buffers.push_back(buffer);
  }
  return problem;
}

}  // namespace memplan
