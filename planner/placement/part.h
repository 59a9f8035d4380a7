// A problem in parts that are placed one independently of another.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "planner/placement/problem.h"

namespace memplan {

// Time is renumbered into sections, one for each set of pieces that are live
// together and that no other such set contains. The same pieces overlap.
struct Part {
  // Its buffers have no names, all need room, and are in order of birth.
  Problem problem;
  // Which buffer of the whole problem each one is.
  std::vector<BufferId> ids;
  // The live bytes of each section.
  std::vector<int64_t> load;
  // No pins, gaps or conflicts.
  bool plain = true;
  bool hinted = false;
  // Only for a part that was cut from a longer one, and then for each section:
  // the bytes below this belong to buffers that cross the cuts.
  std::vector<int64_t> ground;

  int64_t sections() const { return std::ssize(load); }
};

// Splits wherever no lifetime and no conflict crosses, which loses nothing.
// Buffers that need no room are in no part.
std::vector<Part> SplitIntoParts(const Problem& problem);

// For each buffer, the first section that it cannot influence directly.
std::vector<int64_t> Reaches(const Problem& problem);

// Cuts a very long plain part into short ones, so that effort can go to the few
// stretches of time that decide the arena's size. It cuts where few bytes are
// live, but nowhere that this would raise a section above `peak_bytes`. The
// buffers that cross a cut are placed at the bottom, in the whole problem's
// `offsets`, and become the new parts' ground. Returns no parts if there is no
// such place.
std::vector<Part> CutPart(const Part& part, int64_t peak_bytes,
                          std::span<int64_t> offsets);

}  // namespace memplan
