// Optima by trying every offset, and problems on which that is informative.
#pragma once

#include "tests/planner/placement/checks.h"

namespace memplan {

inline bool FitsSomehow(const Problem& problem, int64_t capacity,
                        std::vector<int64_t>& offsets, size_t next = 0) {
  if (next == problem.buffers.size()) return true;
  const Buffer& buffer = problem.buffers[next];
  if (NeededBytes(buffer) == 0) {
    return FitsSomehow(problem, capacity, offsets, next + 1);
  }
  for (int64_t& at = offsets[next] = 0; at + buffer.size_bytes <= capacity;
       at += buffer.alignment) {
    bool free = at == buffer.pinned_offset.value_or(at);
    for (size_t other = 0; free && other < next; ++other) {
      free = !Collide(problem, offsets, next, other);
    }
    if (free && FitsSomehow(problem, capacity, offsets, next + 1)) return true;
  }
  return false;
}

inline int64_t BruteForceOptimum(const Problem& problem) {
  std::vector<int64_t> offsets(problem.buffers.size());
  int64_t capacity = LivePeak(problem);
  while (!FitsSomehow(problem, capacity, offsets)) ++capacity;
  return capacity;
}

// Exactly `height` bytes are live at every step. Unlike random problems, these
// often need more than that.
inline Problem TightProblem(uint32_t seed, int64_t steps, int64_t height,
                            int64_t longest) {
  std::mt19937 random(seed);
  const auto up_to = [&](int64_t n) {
    return 1 + static_cast<int64_t>(random() % n);
  };
  Problem problem;
  std::vector<int64_t> load(steps);
  for (int64_t step = 0; step < steps; ++step) {
    while (load[step] < height) {
      const int64_t size = std::min(height - load[step], up_to(height * 2 / 3));
      const int64_t end = std::min(steps, step + up_to(longest));
      for (int64_t t = step; t < end; ++t) load[t] += size;
      problem.buffers.push_back({.live = {step, end}, .size_bytes = size});
    }
  }
  return problem;
}

// Moves the bytes that gaps keep to their buffers' starts.
inline Problem WithoutInterlocking(Problem problem) {
  for (Buffer& buffer : problem.buffers) {
    for (Piece& gap : buffer.gaps) gap.high -= std::exchange(gap.low, 0);
  }
  return problem;
}

// Tight, with a few of every kind of constraint.
inline Problem ConstrainedProblem(uint32_t seed, int64_t steps,
                                  int64_t height) {
  Problem problem = TightProblem(seed, steps, height, 4);
  std::mt19937 random(~seed);
  const auto any = [&] {
    return static_cast<uint32_t>(random() % problem.buffers.size());
  };
  problem.buffers[any()].alignment = 2 + seed % 3;
  if (seed % 7 == 0) {
    for (Buffer& buffer : problem.buffers) buffer.alignment = 2;
  }
  if (const uint32_t a = any(), b = any(); a != b && seed % 2 == 0) {
    problem.conflicts.push_back({BufferId{a}, BufferId{b}});
  }
  if (Buffer& buffer = problem.buffers[any()]; seed % 3 == 0) {
    buffer.pinned_offset = buffer.alignment * (random() % 3);
  }
  if (Buffer& buffer = problem.buffers[any()]; seed % 5 < 2) {
    const int64_t at = (buffer.live.begin + buffer.live.end) / 2;
    buffer.gaps = {{{at, at + 1}, 0, buffer.size_bytes / 2}};
  }
  return problem;
}

}  // namespace memplan
