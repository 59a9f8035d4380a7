#include "planner/transform/stream/rows.h"

#include <numeric>

#include "llvm/ADT/STLExtras.h"
#include "planner/ops/ops.h"

namespace memplan::stream {
namespace {

std::optional<WindowRows> WindowRowsOf(const Node& node) {
  const auto rule = RulesOf(node.op).window_rows;
  return rule != nullptr && !HasEmptyOperand(node) ? rule(node) : std::nullopt;
}

int64_t StrideBytes(const Tensor& x, size_t axis) {
  return x.strides[axis] * ElementBytes(x.dtype);
}

}  // namespace

bool HasWindows(llvm::ArrayRef<Node> nodes) {
  return llvm::any_of(nodes, [](const Node& node) {
    return RulesOf(node.op).window_rows != nullptr;
  });
}

Rows::Rows(const Graph& graph, llvm::ArrayRef<Node> nodes)
    : nodes_(nodes), sweeps_(nodes.size()) {
  for (const Storage& storage : graph.storages) {
    images_.push_back({1, 1, std::max<int64_t>(storage.size_bytes(), 1)});
  }
  for (size_t i = 0; i < nodes.size(); ++i) {
    const std::optional<WindowRows> window = WindowRowsOf(nodes[i]);
    if (!window) continue;
    sweeps_[i] = {window->units, *window};
    for (const size_t operand : {size_t{0}, window->result}) {
      const Tensor& x = nodes[i].tensor(operand);
      Suggest(graph, x, window->axis, x.shape[window->axis]);
    }
  }
  for (size_t i = 0; i < nodes.size(); ++i) Follow(graph, i);
  for (size_t i = nodes.size(); i-- > 0;) Follow(graph, i);
  for (size_t i = 0; i < nodes.size(); ++i) {
    for (uint32_t k = 0; k < nodes[i].operands.size(); ++k) {
      const Operand& x = nodes[i].operands[k];
      if (x.present() &&
          graph.storage(x.tensor.storage).space != Space::kWeight) {
        sweeps_[i].passes.push_back(
            {x.tensor.storage, x.access, ReachOf(i, k)});
      }
    }
  }
}

// The axis of `x` runs down `rows` rows. Of two suggestions that agree on the
// planes, rows that divide both are taken.
void Rows::Suggest(const Graph& graph, const Tensor& x, size_t axis,
                   int64_t rows) {
  const Storage& storage = graph.storage(x.storage);
  const int64_t span = StrideBytes(x, axis) * x.shape[axis];
  if (span <= 0 || rows < 2 || storage.space == Space::kWeight) return;
  int64_t plane = storage.size_bytes();
  for (size_t i = 0; i < x.rank(); ++i) {
    const int64_t stride = std::abs(StrideBytes(x, i));
    if (i != axis && x.shape[i] > 1 && stride > span - StrideBytes(x, axis)) {
      plane = std::gcd(plane, stride);
    }
  }
  Image& image = images_[Index(x.storage)];
  if (image.rows > 1 && image.plane_bytes() != plane) return;
  const int64_t row = std::gcd(std::gcd(span / rows, plane), image.row_bytes);
  image = {storage.size_bytes() / plane, plane / row, row};
}

// Cuts the node along the axis that runs furthest down a known image.
void Rows::Follow(const Graph& graph, size_t i) {
  const Node& node = nodes_[i];
  Sweep& sweep = sweeps_[i];
  if (sweep.cut.index() != 0 || RulesOf(node.op).window_rows != nullptr) return;
  const auto has_rows = [&](const Operand& x) {
    return x.present() && image(x.tensor.storage).rows > 1;
  };
  if (KindOf(node.op) != OpKind::kPure ||
      llvm::none_of(node.operands, has_rows))
    return;
  double furthest = 0;
  for (const TileAxis& axis : TileAxes(node)) {
    if (axis.summed || axis.carried || axis.counted_by != nullptr) continue;
    for (size_t k = 0; k < node.operands.size(); ++k) {
      if (!axis.of_operand[k] || !has_rows(node.operands[k])) continue;
      const Tensor x = OperandAlong(node, axis, k);
      const Image& seen = image(x.storage);
      const size_t along = *axis.of_operand[k];
      const int64_t stride =
          StrideBytes(x, along) * (x.shape[along] / axis.extent);
      if (stride <= 0 || stride * (axis.extent - 1) >= seen.plane_bytes())
        continue;
      // Several indices may make up a row, as pixels do.
      const int64_t group = seen.row_bytes / std::gcd(seen.row_bytes, stride);
      const double share = static_cast<double>(stride * axis.extent) /
                           static_cast<double>(seen.plane_bytes());
      if (axis.extent % group == 0 && axis.extent > group && share > furthest) {
        furthest = share;
        sweep = {axis.extent / group, axis};
      }
    }
  }
  const auto* const axis = std::get_if<TileAxis>(&sweep.cut);
  for (size_t k = 0; axis != nullptr && k < node.operands.size(); ++k) {
    if (axis->of_operand[k]) {
      Suggest(graph, OperandAlong(node, *axis, k), *axis->of_operand[k],
              sweep.units);
    }
  }
}

// Nothing unless each axis stays within a plane or steps by whole ones.
std::optional<RowRange> Rows::RowsOf(const Tensor& view) const {
  const Image& seen = image(view.storage);
  const int64_t width = ElementBytes(view.dtype);
  if (ElementCount(view.shape) == 0 || seen.row_bytes % width != 0)
    return std::nullopt;
  int64_t low = view.offset * width % seen.plane_bytes();
  int64_t high = low + width;
  for (size_t axis = 0; axis < view.rank(); ++axis) {
    const int64_t stride = StrideBytes(view, axis);
    if (stride % seen.plane_bytes() == 0) continue;
    (stride < 0 ? low : high) += stride * (view.shape[axis] - 1);
  }
  // A loop around the nodes may move the view from plane to plane.
  for (const Term& term : view.terms) {
    if (term.stride * width % seen.plane_bytes() != 0) return std::nullopt;
  }
  if (low < 0 || high > seen.plane_bytes()) return std::nullopt;
  return RowRange{low / seen.row_bytes, DivideUp(high, seen.row_bytes)};
}

Reach Rows::ReachOf(size_t i, size_t operand) const {
  const Node& node = nodes_[i];
  const Sweep& sweep = sweeps_[i];
  Tensor x = node.tensor(operand);
  const Image& seen = image(x.storage);
  const std::optional<RowRange> all = RowsOf(x);
  const RowRange bounds = all.value_or(RowRange{0, seen.rows});
  const Reach whole = {bounds, 0, bounds};
  // In places along the operand's own axis, at first.
  Reach reach;
  size_t axis = 0;
  int64_t places = 1;
  if (const auto* window = std::get_if<WindowRows>(&sweep.cut)) {
    const Reach* const along = window->ReachOf(node, operand);
    if (along == nullptr) return whole;
    reach = *along;
    axis = window->axis;
  } else if (const auto* tiled = std::get_if<TileAxis>(&sweep.cut);
             tiled != nullptr && tiled->of_operand[operand]) {
    x = OperandAlong(node, *tiled, operand);
    axis = *tiled->of_operand[operand];
    places = x.shape[axis] / sweep.units;
    reach = {{0, 1}, 1};
  } else {
    return whole;
  }
  const int64_t stride = StrideBytes(x, axis) * places;
  const std::optional<RowRange> top =
      RowsOf(memplan::Slice(x, axis, 0, places));
  if (!all || !top || stride <= 0 || stride % seen.row_bytes != 0 ||
      StrideBytes(x, axis) * (x.shape[axis] - 1) >= seen.plane_bytes()) {
    return whole;
  }
  const int64_t rows = stride / seen.row_bytes;
  return {{top->begin + reach.first.begin * rows,
           top->end + (reach.first.end - 1) * rows},
          reach.step * rows,
          bounds};
}

Node Rows::Slice(size_t i, RowRange units) const {
  Node node = nodes_[i];
  const Sweep& sweep = sweeps_[i];
  // Even all the windows may leave out the last rows, which no buffer holds.
  if (const auto* window = std::get_if<WindowRows>(&sweep.cut)) {
    return SliceWindows(std::move(node), *window, units);
  }
  if (units.count() == sweep.units) return node;
  const auto& axis = std::get<TileAxis>(sweep.cut);
  for (size_t k = 0; k < node.operands.size(); ++k) {
    if (!axis.of_operand[k]) continue;
    node.operands[k].tensor =
        NeededTile(OperandAlong(nodes_[i], axis, k), *axis.of_operand[k],
                   {sweep.units, units.begin, units.count()});
  }
  return node;
}

Tensor Rows::InBuffer(Tensor view, int64_t height, int64_t top) const {
  const Image& seen = image(view.storage);
  if (height == seen.rows) return view;
  const int64_t row = seen.row_bytes / ElementBytes(view.dtype);
  const int64_t plane = seen.rows * row;
  const auto shrink = [&](int64_t& distance) {
    distance = distance / plane * height * row + distance % plane;
  };
  shrink(view.offset);
  view.offset -= top * row;
  for (int64_t& stride : view.strides) shrink(stride);
  for (Term& term : view.terms) shrink(term.stride);
  return view;
}

}  // namespace memplan::stream
