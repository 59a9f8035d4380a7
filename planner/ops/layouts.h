// The usual answers to TakesLayout, and the parts that others are made of.
#pragma once

#include <cstddef>

#include "planner/ir/graph.h"

namespace memplan::ops {

// The lengths of the evenly spaced runs that axes [begin, end) merge into.
// Kernels sum a run at a time, so these decide the rounding.
Dims MergedExtents(const Tensor& x, size_t begin, size_t end);
bool MergeAlike(const Tensor& a, const Tensor& b, size_t last_axes);

// Row-major or column-major, with any pitch: what BLAS takes.
bool IsBlasMatrix(const Tensor& x);

inline bool TakesAnyLayout(const Node&, size_t, const Tensor&) { return true; }
// The axis along which elements were adjacent still is, or else is broadcast.
bool KeepsInnerAxis(const Node& node, size_t operand, const Tensor& view);
// That axis is not broadcast either, and rows that suited vector loads still
// do.
bool KeepsRows(const Node& node, size_t operand, const Tensor& view);
// As KeepsRows, and the last `axes` axes merge as they did.
bool KeepsReducedAxes(const Node& node, size_t operand, const Tensor& view);
// Only the offset changes: cuDNN takes only packed images, and a scatter's
// order follows memory.
bool KeepsStrides(const Node& node, size_t operand, const Tensor& view);

}  // namespace memplan::ops
