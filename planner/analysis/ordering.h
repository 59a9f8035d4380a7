// The order in which nodes run, given their regions and streams.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "planner/ir/graph.h"
#include "planner/placement/problem.h"

namespace memplan {

// Where a node lies among the regions. A kElse or kEnd counts as within its
// region, and a kLoop or kIf as outside it.
struct Nesting {
  // The kLoop or kIf of the innermost region.
  std::optional<uint32_t> opener;
  // The innermost loop body or arm, or else all nodes.
  Lifetime body;
  // Nothing from here on runs before the node does: one past the outermost loop
  // around it, or past itself.
  int64_t horizon = 0;
  // How many regions are open.
  size_t depth = 0;
};

std::vector<Nesting> FindNesting(const std::vector<Node>& nodes);

// The partial order that streams and events put on an entry point's nodes.
// Positions index the nodes, which must record each event before waiting on it.
class HappensBefore {
 public:
  explicit HappensBefore(std::span<const Node> nodes);

  size_t stream_count() const { return waits_.size(); }

  // The position from which the nodes of `stream` follow a storage's last uses
  // on all other streams; the number of nodes if none ever does. `ends` are as
  // in Usage.
  int64_t FirstAfter(std::span<const int64_t> ends, size_t stream) const;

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
