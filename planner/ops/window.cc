// Convolutions and pools.

#include "planner/ops/window.h"

#include <algorithm>
#include <utility>

#include "planner/ops/family.h"
#include "schema/panels.h"

namespace memplan::ops {
namespace {

// Float kernels work on a panel of channels at once. Integer ones are for
// firmware, which takes a few.
int64_t EfficientChannels(const Node& node) {
  return node.op == Op::kConv ? kPanelWidth : 16;
}

// Counted by the results, so that slices of them add up to the whole. Of a
// transposed convolution's taps, one in each stride reaches a result.
double ConvFlops(const Node& node) {
  using enum ConvOp::Operand;
  const Attributes& attributes = node.attributes;
  const int64_t inputs = node.tensor(kX).shape[1] / attributes.groups;
  const double taps =
      ProductOf(
          llvm::ArrayRef<int64_t>(node.tensor(kWeight).shape).drop_front(2)) /
      (attributes.transposed ? ProductOf(attributes.strides) : 1);
  // Scaling the sum is an integer convolution's one further operation.
  const double epilogue = node.op == Op::kConv ? EpilogueFlops(node)
                                               : OneIfPresent(node, kBias) + 1;
  return (2 * taps * static_cast<double>(inputs) + epilogue) *
         ElementsOf(node.tensor(kY));
}

void TileConv(const Node& node, Tiling& tiling) {
  using enum ConvOp::Operand;
  const Attributes& attributes = node.attributes;
  const Dims& x = node.tensor(kX).shape;
  // After the result come an addend like it, or vectors of its channels.
  const auto with_result = [&](size_t axis, std::vector<Tiling::Cut> cuts) {
    for (int i = kY; i < std::ssize(node.operands); ++i) {
      if (!node.operands[i].present()) continue;
      if (node.tensor(i).rank() > 1) {
        cuts.push_back({i, axis});
      } else if (axis == 1) {
        cuts.push_back({i, 0});
      }
    }
    return cuts;
  };
  tiling.Add(with_result(0, {{kX, 0}}), {.extent = x[0]});
  if (attributes.groups > 1) {
    return tiling.Add(
        with_result(1, {{kX, 1}, {kWeight, 0}, {kBias, 0}}),
        {.extent = attributes.groups, .counted_by = &Attributes::groups});
  }
  // The weight's axis of output channels. The other is that of the input's.
  const size_t outputs = attributes.transposed ? 1 : 0;
  tiling.Add(with_result(1, {{kWeight, outputs}, {kBias, 0}}),
             {.extent = node.tensor(kY).shape[1],
              .efficient_extent = EfficientChannels(node)});
  if (node.op == Op::kConv && !HasEpilogue(node)) {
    tiling.Add({{kX, 1}, {kWeight, 1 - outputs}},
               {.extent = x[1],
                .summed = true,
                .efficient_extent = EfficientChannels(node)});
  }
  // In space, only along an axis where each output needs just the same input.
  for (size_t i = 2; i < x.size(); ++i) {
    if (node.tensor(kWeight).shape[i] == 1 && attributes.strides[i - 2] == 1 &&
        attributes.pads_before[i - 2] == 0 &&
        attributes.pads_after[i - 2] == 0) {
      tiling.Add(with_result(i, {{kX, i}}), {.extent = x[i]});
    }
  }
}

std::optional<ScaledBias> TakeConvBias(Node& node) {
  Operand bias = std::exchange(node.operands[ConvOp::kBias], {});
  if (!bias.present()) return std::nullopt;
  const int64_t stride = bias.tensor.strides[0];
  bias.tensor.shape = node.tensor(ConvOp::kY).shape;
  bias.tensor.strides.assign(bias.tensor.rank(), 0);
  bias.tensor.strides[1] = stride;
  return ScaledBias{bias.tensor};
}

// A channels-last image may have any distance between its pixels, as a part of
// a concatenation does.
bool TakesImage(const Node& node, size_t operand, const Tensor& view) {
  const Tensor& old = node.tensor(operand);
  return KeepsStrides(node, operand, view) ||
         (old.shape[1] > 1 && old.strides[1] == 1 && view.strides[1] == 1 &&
          view.strides.back() >= view.shape[1] &&
          MergeAlike(old, view, old.rank() - 2));
}

bool ConvTakes(const Node& node, size_t operand, const Tensor& view) {
  const bool is_image = operand == ConvOp::kX || operand == ConvOp::kY;
  return (is_image ? TakesImage : KeepsStrides)(node, operand, view);
}

template <int Whole, int Pooled>
double PoolFlops(const Node& node) {
  const double pooled = ElementsOf(node.tensor(Pooled));
  return node.attributes.pooling == Pooling::kAdaptiveAverage
             ? ElementsOf(node.tensor(Whole)) + pooled
             : ProductOf(node.attributes.window) * pooled;
}

// From its first tap to its last.
int64_t WindowSpan(const Node& node, size_t axis) {
  const int64_t taps = node.op == Op::kPool
                           ? node.attributes.window[axis - 2]
                           : node.tensor(ConvOp::kWeight).shape[axis];
  return (taps - 1) * node.attributes.dilations[axis - 2] + 1;
}

template <size_t Result>
std::optional<WindowRows> WindowRowsOf(const Node& node) {
  const Dims& x = node.tensor(0).shape;
  const Dims& y = node.tensor(Result).shape;
  size_t axis = 2;
  while (axis + 1 < x.size() && x[axis] == 1 && y[axis] == 1) ++axis;
  const int64_t stride = node.attributes.strides[axis - 2];
  const int64_t pad = node.attributes.pads_before[axis - 2];
  const int64_t span = WindowSpan(node, axis);
  WindowRows rows{axis,
                  y[axis],
                  SlidingReach(span, stride, pad, x[axis]),
                  {{0, 1}, 1, {0, y[axis]}},
                  Result};
  if (node.attributes.transposed) {
    // A unit is as many rows as one of the input adds. It starts no later than
    // the input's first, since a pad before cannot be negative.
    rows.units = DivideUp(y[axis], stride);
    rows.output = {{0, stride}, stride, {0, y[axis]}};
    rows.input = {{std::min(DivideUp(pad - span + 1, stride), pad / stride),
                   DivideUp(pad, stride) + 1},
                  1,
                  {0, x[axis]}};
  }
  // A slice cannot be all padding.
  if (!rows.input.AlwaysInside(rows.units)) return std::nullopt;
  return rows;
}

// Indices count from the whole image's corner.
std::optional<WindowRows> PoolRows(const Node& node) {
  if (node.attributes.pooling == Pooling::kAdaptiveAverage ||
      node.operands[PoolOp::kIndices].present()) {
    return std::nullopt;
  }
  return WindowRowsOf<PoolOp::kY>(node);
}

Features PoolFeatures(const Node& node) {
  return IsFloat(node.tensor(PoolOp::kX).dtype) ? Features::NONE
                                                : Features::kQuantization;
}

}  // namespace

OpRules Rules(For<Op::kConv>) {
  return {.flops = ConvFlops,
          .tiling = TileConv,
          .window_rows = WindowRowsOf<ConvOp::kY>,
          .take_bias = TakeConvBias,
          .takes_layout = ConvTakes,
          .follows_layout = true,
          .features = ProductFeatures};
}

OpRules Rules(For<Op::kIntegerConv>) {
  return {.flops = ConvFlops,
          .tiling = TileConv,
          .window_rows = WindowRowsOf<ConvOp::kY>,
          .takes_layout = ConvTakes,
          .follows_layout = true};
}

OpRules Rules(For<Op::kPool>) {
  return {.flops = PoolFlops<PoolOp::kX, PoolOp::kY>,
          .tiling = TileFirstTwoAxes<PoolOp::kX>,
          .window_rows = PoolRows,
          .takes_layout = TakesImage,
          .follows_layout = true,
          .features = PoolFeatures};
}

OpRules Rules(For<Op::kPoolBackward>) {
  return {.flops = PoolFlops<PoolBackwardOp::kDx, PoolBackwardOp::kG>,
          .tiling = TileFirstTwoAxes<PoolBackwardOp::kG>};
}

}  // namespace memplan::ops

namespace memplan {

bool SuitsWinograd(const Node& node) {
  if (node.op != Op::kConv) return false;
  const Attributes& attributes = node.attributes;
  const Tensor& weight = node.tensor(ConvOp::kWeight);
  const std::vector<int64_t> ones = {1, 1};
  return weight.dtype == DType::kF32 && weight.rank() == 4 &&
         weight.shape[2] == 3 && weight.shape[3] == 3 &&
         attributes.strides == ones && attributes.dilations == ones &&
         attributes.groups == 1 && !attributes.transposed;
}

const Reach* WindowRows::ReachOf(const Node& node, size_t operand) const {
  if (operand == 0) return &input;
  return operand >= result && node.tensor(operand).rank() > axis ? &output
                                                                 : nullptr;
}

Node SliceWindows(Node node, const WindowRows& rows, RowRange units) {
  Attributes& attributes = node.attributes;
  const size_t i = rows.axis - 2;
  const RowRange x = rows.input.Of(units);
  const RowRange y = rows.output.Of(units);
  // Windows slide over the one, and give the other.
  const auto [wide, narrow] =
      attributes.transposed ? std::pair(y, x) : std::pair(x, y);
  const int64_t begin =
      narrow.begin * attributes.strides[i] - attributes.pads_before[i];
  const int64_t end = begin + (narrow.count() - 1) * attributes.strides[i] +
                      ops::WindowSpan(node, rows.axis);
  attributes.pads_before[i] = wide.begin - begin;
  // A pool's last window may pass its pad, and an average must know that.
  attributes.pads_after[i] =
      attributes.transposed
          ? end - wide.end
          : std::min(end - wide.end, attributes.pads_after[i]);
  for (size_t k = 0; k < node.operands.size(); ++k) {
    const Reach* const reach = rows.ReachOf(node, k);
    if (reach == nullptr) continue;
    Tensor& part = node.operands[k].tensor;
    const RowRange range = reach->Of(units);
    part = Slice(part, rows.axis, range.begin, range.count());
  }
  return node;
}

}  // namespace memplan
