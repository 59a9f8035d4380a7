// Which rows of its input a part of a convolution's or a pool's result needs.
#pragma once

#include "planner/ir/graph.h"

namespace memplan {

// Positions [begin, end) along one axis.
struct RowRange {
  int64_t begin = 0;
  int64_t end = 0;

  int64_t count() const { return end - begin; }
  bool operator==(const RowRange&) const = default;
};

// The least that holds both. An empty one adds nothing.
inline RowRange Hull(RowRange a, RowRange b) {
  if (a.count() <= 0) return b;
  if (b.count() <= 0) return a;
  return {std::min(a.begin, b.begin), std::max(a.end, b.end)};
}

// The rows that units of a node's work reach: unit u those from
// `first.begin` + u * `step` to `first.end` + u * `step`, within `bounds`.
struct Reach {
  RowRange first;
  int64_t step = 0;
  RowRange bounds;

  // With the padding beyond the bounds.
  RowRange Padded(RowRange units) const {
    return {first.begin + units.begin * step,
            first.end + (units.end - 1) * step};
  }
  RowRange Of(RowRange units) const {
    const RowRange rows = Padded(units);
    return {std::max(rows.begin, bounds.begin), std::min(rows.end, bounds.end)};
  }
  // Whether none of so many units reaches only padding.
  bool AlwaysInside(int64_t units) const {
    return Of({0, 1}).count() > 0 && Of({units - 1, units}).count() > 0;
  }
};

// Of windows that slide over `rows` and the padding before them.
inline Reach SlidingReach(int64_t span, int64_t stride, int64_t pad_before,
                          int64_t rows) {
  return {{-pad_before, span - pad_before}, stride, {0, rows}};
}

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
