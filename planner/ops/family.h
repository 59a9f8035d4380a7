// What the file of a family of primitives is written with.
#pragma once

#include <functional>
#include <numeric>

#include "planner/ops/gradients.h"
#include "planner/ops/ops.h"
#include "planner/ops/tiling.h"

namespace memplan::ops {

// A family defines `OpRules Rules(For<Op::kName>)` for each of its primitives.
// This declares them all, so nothing lists them and a missing one does not
// link.
#ifndef __clang__
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wnon-template-friend"
#endif
template <Op>
struct For {
  friend OpRules Rules(For);
};
#ifndef __clang__
#pragma GCC diagnostic pop
#endif

// For each element: the maximum, a difference, exp, the sum and a quotient.
inline constexpr int kSoftmaxFlops = 5;
// Two products, a sum and a difference.
inline constexpr int kSoftmaxBackwardFlops = 4;

// With fewer rows in a tile, a product waits for its other operand.
inline constexpr int64_t kEfficientRows = 128;

inline double ProductOf(llvm::ArrayRef<int64_t> extents) {
  return std::accumulate(extents.begin(), extents.end(), 1.0,
                         std::multiplies<>());
}

inline double ElementsOf(const Tensor& x) { return ProductOf(x.shape); }

inline double OneIfPresent(const Node& node, size_t operand) {
  return node.operands[operand].present() ? 1 : 0;
}

// For each element of a chain, or of a product's activation (elementwise.cc).
double LinkFlops(const Node& node);

// What the functions of those, or of a kElementwise, need of a runtime.
Features FunctionFeatures(const Node& node);

// The gradient of a kElementwise or a kChain (derivatives.cc).
void FormulaGradient(Node& node, const Tensor& g, Gradients& grads);

// What both kinds of product share (matmul.cc). The first is for each element
// of the result: its bias, addend and activation.
double EpilogueFlops(const Node& product);
bool HasEpilogue(const Node& product);
Features ProductFeatures(const Node& product);

// By samples, and by the channels, or groups of heads, of the operand `Like`.
template <int Like>
void TileFirstTwoAxes(const Node& node, Tiling& tiling) {
  for (const size_t i : {0, 1})
    tiling.AddShared(i, {.extent = node.tensor(Like).shape[i]});
}

inline bool Always(const Node& /*node*/) { return true; }
inline bool HasOneAxis(const Node& node) { return node.attributes.axes == 1; }

// The usual answers to TakesLayout, and their parts (layouts.cc).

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
