// Which rows of its input a part of a convolution's or a pool's result needs.
#pragma once

#include "planner/ir/graph.h"

namespace memplan {

// Positions [begin, end) along one axis.
struct RowRange {
  int64_t begin = 0;
  int64_t end = 0;

  int64_t count() const { return end - begin; }
};

// The rows that units of a node's work reach: unit u those from
// `first.begin` + u * `step` to `first.end` + u * `step`, within `bounds`.
struct Reach {
  RowRange first;
  int64_t step = 0;
  RowRange bounds;

  RowRange Of(RowRange units) const {
    return {std::max(first.begin + units.begin * step, bounds.begin),
            std::min(first.end + (units.end - 1) * step, bounds.end)};
  }
};

// The outermost spatial axis that has several rows. The input is operand 0.
struct WindowRows {
  size_t axis = 2;
  int64_t units = 1;
  Reach input;
  // It holds for the operand `result`, and for any addend after that.
  Reach output;
  size_t result = 0;

  // Null for an operand that every unit needs whole.
  const Reach* ReachOf(const Node& node, size_t operand) const;
};

// Whether it is a convolution that Winograd's method can compute.
bool SuitsWinograd(const Node& node);

// The node, for only those units.
Node SliceWindows(Node node, const WindowRows& rows, RowRange units);

}  // namespace memplan
