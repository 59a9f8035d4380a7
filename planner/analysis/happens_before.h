// The partial order that streams and events put on an entry point's nodes.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "planner/ir/graph.h"

namespace memplan {

// Positions index the nodes, which must record each event before waiting on it.
class HappensBefore {
 public:
  explicit HappensBefore(std::span<const Node> nodes);

  size_t stream_count() const { return waits_.size(); }

  // The position from which the nodes of `stream` follow the node at `position`
  // of stream `source`; the number of nodes if none ever does.
  int64_t FirstAfter(size_t source, int64_t position, size_t stream) const;

 private:
  // For each stream, the position before which its nodes are known to be done.
  using Clock = std::vector<int64_t>;
  struct Wait {
    int64_t position = 0;
    Clock clock;
  };

  // By stream, in order, so that clocks only grow.
  std::vector<std::vector<Wait>> waits_;
  int64_t node_count_;
};

}  // namespace memplan
