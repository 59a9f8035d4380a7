#include "planner/ops/tiling.h"

#include <algorithm>
#include <utility>

#include "llvm/ADT/STLExtras.h"
#include "planner/ops/ops.h"
#include "schema/limits.h"

namespace memplan {
namespace {

// With the axes before `last` taken into it, if one stride steps through all.
std::optional<Tensor> Folded(const Tensor& x, size_t last) {
  Dims shape = x.shape;
  for (size_t i = 0; i < last; ++i) shape[last] *= std::exchange(shape[i], 1);
  return Reshape(x, shape);
}

}  // namespace

std::vector<TileAxis> TileAxes(const Node& node) {
  std::vector<TileAxis> axes;
  Tiling tiling(node, axes);
  const auto rule = RulesOf(node.op).tiling;
  if (rule != nullptr && !HasEmptyOperand(node)) rule(node, tiling);
  return axes;
}

Tensor OperandAlong(const Node& node, const TileAxis& axis, size_t operand) {
  const Tensor& x = node.tensor(operand);
  return axis.folded ? Folded(x, axis.of_operand[operand].value()).value() : x;
}

Tensor NeededTile(const Tensor& x, size_t axis, const Portion& portion) {
  const int64_t unit = x.shape[axis] / portion.total;
  Tensor tile = Slice(x, axis, portion.first * unit, portion.count * unit);
  if (portion.index && x.strides[axis] != 0) {
    tile.terms.push_back(
        {*portion.index, portion.count * unit * x.strides[axis]});
  }
  return tile;
}

void Tiling::Add(llvm::ArrayRef<Cut> cuts, TileAxis axis) {
  // Partial sums that were stored in fewer bits would lose accuracy.
  const DType result = node_.operands.back().tensor.dtype;
  if (axis.extent < 2 ||
      (axis.summed && result != DType::kF32 && result != DType::kF64)) {
    return;
  }
  axis.of_operand.resize(node_.operands.size());
  for (const auto [operand, index] : cuts) {
    if (node_.operands[operand].present()) axis.of_operand[operand] = index;
  }
  for (const Operand& x : node_.operands)
    axis.splittable &= x.tensor.rank() < kMaxRank;
  axes_.push_back(std::move(axis));
}

void Tiling::AddShared(size_t index, TileAxis axis) {
  llvm::SmallVector<Cut, 8> cuts;
  for (int i = 0; i < std::ssize(node_.operands); ++i)
    cuts.push_back({i, index});
  Add(cuts, std::move(axis));
}

void Tiling::AddLeading(size_t count) {
  const Dims& shape = node_.operands.front().tensor.shape;
  for (size_t i = 0; i < count; ++i) {
    AddShared(i, {.extent = shape[i], .splittable = true});
  }
  // As many of them as every operand can see as one.
  for (size_t last = count; last-- > 1;) {
    const auto merged = std::span(shape).first(last + 1);
    const int64_t extent = ElementCount(merged);
    if (std::ranges::max(merged) == extent) return;
    if (llvm::all_of(node_.operands, [&](const Operand& operand) {
          return !operand.present() || Folded(operand.tensor, last);
        })) {
      return AddShared(last,
                       {.extent = extent, .splittable = true, .folded = true});
    }
  }
}

}  // namespace memplan
