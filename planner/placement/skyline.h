// Fills the arena from the bottom up, a valley at a time.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "planner/placement/part.h"

namespace memplan {

// Puts the buffer of highest priority that lies within a valley of the skyline
// on its floor; a valley that holds none is filled up to its lower side. Near
// n log n however many buffers are live at once.
//
// Obeys alignments and the ground, but ignores pins, gaps and conflicts.
class Skyline {
 public:
  // Borrows `part`.
  explicit Skyline(const Part& part);

  // Priorities are clamped to 32 bits. Returns the offsets and adds to `work`.
  std::vector<int64_t> Fill(std::span<const int64_t> priorities,
                            int64_t& work) const;

  struct Leaf {
    int32_t begin = 0;
    int32_t end = 0;
    uint32_t id = 0;
  };

 private:
  const Part& part_;
  // The buffers as points (begin, end), in the order of a k-d tree's leaves.
  std::vector<Leaf> leaves_;
};

}  // namespace memplan
