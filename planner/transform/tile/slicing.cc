#include "planner/transform/tile/slicing.h"

namespace memplan {
namespace {

// With the runs of `axis` along a new first axis.
Tensor SplitRuns(Tensor x, std::optional<uint8_t> axis, int64_t outer) {
  int64_t stride = 0;
  if (axis) {
    x.shape[*axis] /= outer;
    stride = x.shape[*axis] * x.strides[*axis];
  }
  x.shape.insert(x.shape.begin(), outer);
  x.strides.insert(x.strides.begin(), stride);
  return x;
}

// In a storage that has only the portion's part of each period.
Tensor Compacted(Tensor x, size_t axis, const Portion& portion,
                 StorageId storage) {
  const int64_t period = x.shape[axis] * x.strides[axis];
  x.storage = storage;
  x.offset = portion.Of(x.offset - x.offset % period) + x.offset % period;
  for (int64_t& stride : x.strides) {
    if (stride % period == 0) stride = portion.Of(stride);
  }
  x.shape[axis] = portion.Of(x.shape[axis]);
  return x;
}

}  // namespace

std::optional<int64_t> PeriodOf(const Graph& graph, const Node& node,
                                Slicing slicing, size_t operand) {
  const std::optional<uint8_t> axis = slicing.axis->of_operand[operand];
  if (!axis) return std::nullopt;
  const Tensor x = OperandAlong(node, *slicing.axis, operand);
  if (!x.terms.empty() || x.strides[*axis] <= 0) return std::nullopt;
  const Storage& storage = graph.storage(x.storage);
  const int64_t step = x.strides[*axis];
  const int64_t period = x.shape[*axis] / slicing.outer * step;
  if (ElementBytes(x.dtype) != ElementBytes(storage.dtype) ||
      ElementCount(storage.shape) % period != 0) {
    return std::nullopt;
  }
  // Every other axis must move by whole periods, or stay within one step.
  int64_t low = x.offset % period;
  int64_t high = low;
  for (size_t i = 0; i < x.rank(); ++i) {
    if (i == *axis || x.strides[i] % period == 0) continue;
    (x.strides[i] < 0 ? low : high) += (x.shape[i] - 1) * x.strides[i];
  }
  if (low < 0 || high >= step) return std::nullopt;
  return period;
}

std::optional<Slicing> SlicingFor(const Node& node, const TileAxis& axis,
                                  size_t operand, int64_t period) {
  const std::optional<uint8_t> index = axis.of_operand[operand];
  if (!index) return std::nullopt;
  const Tensor x = OperandAlong(node, axis, operand);
  const int64_t span = x.shape[*index] * x.strides[*index];
  if (span <= 0 || span % period != 0) return std::nullopt;
  const int64_t outer = span / period;
  if (axis.extent % outer != 0 || (outer > 1 && !axis.splittable)) {
    return std::nullopt;
  }
  return Slicing{&axis, outer};
}

Node SliceNode(const Node& node, Slicing slicing, const Portion& portion,
               const std::map<StorageId, StorageId>& sliced) {
  Node slice = node;
  if (const auto count = slicing.axis->counted_by) {
    slice.attributes.*count = portion.Of(node.attributes.*count);
  }
  for (size_t i = 0; i < slice.operands.size(); ++i) {
    if (!slice.operands[i].present()) continue;
    Tensor& x = slice.operands[i].tensor;
    x = OperandAlong(node, *slicing.axis, i);
    std::optional<uint8_t> axis = slicing.axis->of_operand[i];
    if (slicing.outer > 1) {
      x = SplitRuns(x, axis, slicing.outer);
      if (axis) ++*axis;
    }
    if (!axis) continue;
    const auto found = sliced.find(x.storage);
    x = found != sliced.end() ? Compacted(x, *axis, portion, found->second)
                              : NeededTile(x, *axis, portion);
  }
  return slice;
}

}  // namespace memplan
