// A part as the bottom-up search sees it: for each buffer, those that it can
// rest on and those that can rest on it.
#pragma once

#include <cstdint>
#include <vector>

#include "planner/placement/occupancy.h"
#include "planner/placement/part.h"

namespace memplan {

// Every piece is taken to start at its buffer's first byte. Of two buffers that
// meet, one is then wholly above the other.
struct Contacts {
  // Costs the square of the number of buffers.
  explicit Contacts(const Part& part);

  struct Neighbour {
    uint32_t id = 0;
    // If true, the neighbour is no support: see `supports`.
    bool encloses_us = false;
    // How far above the lower one's offset the upper one must start.
    int64_t clearance = 0;
  };

  // Over some sections, a buffer keeps others off this many bytes.
  struct Footprint {
    Lifetime sections;
    int64_t bytes = 0;
  };

  struct Item {
    Lifetime live;
    int64_t reach = 0;
    int64_t size_bytes = 0;
    int64_t alignment = 1;
    bool pinned = false;
    // Has no gaps.
    bool solid = true;
    // Its pinned offset, or else the lowest above the ground that is allowed.
    int64_t lowest = 0;
    // The offsets at which it would meet a pinned buffer, by `low`.
    std::vector<Range> forbidden;
    std::vector<Footprint> footprints;
    // Neighbours that are not pinned, with their clearance when above it.
    std::vector<Neighbour> above;
    // The same, with its clearance when above them. The first `supports` are
    // not enclosed by it. The others could all trade places with it, as a
    // block, if they alone lay between it and a lower offset.
    std::vector<Neighbour> below;
    size_t supports = 0;

    // The lowest allowed offset from `from` on.
    int64_t Fit(int64_t from) const;
  };

  struct Section {
    // The buffers that are live and not pinned, and their footprints' sum.
    std::vector<uint32_t> members;
    int64_t bytes = 0;
    // Footprints include the padding up to an alignment that all buffers
    // share. The topmost needs none, which saves at most this.
    int64_t padding = 0;
    std::vector<Range> pins;
  };

  std::vector<Item> items;
  std::vector<Section> sections;
  // False if a piece starts above its buffer's first byte: then there may be
  // placements in which buffers interlock, which these contacts rule out.
  bool complete = true;
};

}  // namespace memplan
