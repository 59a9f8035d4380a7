#include "planner/build/resize.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "planner/build/constants.h"
#include "planner/build/pointwise.h"
#include "planner/build/quantized.h"
#include "planner/build/tap_blocks.h"
#include "schema/limits.h"

namespace memplan {
namespace {

// A tap is one input element that a result reads, and its weight.
constexpr int64_t kMaxTapsOfResult = 512;
constexpr int64_t kMaxTapsOfAxis = 4 * kMaxResizedExtent;

// A list, as a tensor of that shape which varies only along the axis.
Tensor SpreadAlong(const Tensor& list, size_t axis, const Dims& shape) {
  Dims line(shape.size(), 1);
  line[axis] = shape[axis];
  return BroadcastTo(ViewAs(list, line), shape);
}

double FilterWeight(const ResizeFilter& filter, double distance) {
  const double t = std::abs(distance);
  if (!filter.cubic) return std::max(1 - t, 0.0);
  const double a = *filter.cubic;
  if (t <= 1) return ((a + 2) * t - (a + 3)) * t * t + 1;
  return t < 2 ? a * (t - 1) * (t - 2) * (t - 2) : 0;
}

struct Tap {
  int32_t place = 0;
  double weight = 0;
};

// Their weights sum to 1.
std::vector<Tap> TapsAround(double position, int64_t extent, double stretch,
                            const ResizeFilter& filter) {
  const double reach = (filter.cubic ? 2 : 1) * stretch;
  Require(2 * reach <= kMaxTapsOfResult && !std::isnan(position));
  const bool plain = !filter.cubic && !filter.exclude_outside && stretch == 1;
  // Further out, all taps fall on the edge.
  position = std::clamp(position, plain ? 0 : -reach,
                        static_cast<double>(extent) + reach);
  const auto first = static_cast<int64_t>(std::floor(position - reach)) + 1;
  const auto last = static_cast<int64_t>(std::floor(position + reach));
  std::vector<Tap> taps;
  double total = 0;
  for (int64_t i = first; i <= last; ++i) {
    const int64_t place = std::clamp<int64_t>(i, 0, extent - 1);
    if (filter.exclude_outside && place != i) continue;
    const double distance = (static_cast<double>(i) - position) / stretch;
    taps.push_back(
        {static_cast<int32_t>(place), FilterWeight(filter, distance)});
    total += taps.back().weight;
  }
  if (total == 0) {
    return {{position < 0 ? 0 : static_cast<int32_t>(extent - 1), 1}};
  }
  for (Tap& tap : taps) tap.weight /= total;
  return taps;
}

// Each is [taps, places of the result].
struct TapTables {
  std::vector<int32_t> places;
  Tensor weights;
  ByteResults bytes;
};

TapTables AddTapTables(Graph& graph, const Tensor& x,
                       const AxisPositions& along, const ResizeFilter& filter) {
  const int64_t length = std::ssize(along.positions);
  std::vector<std::vector<Tap>> lists;
  int64_t count = 0;
  for (const double position : along.positions) {
    lists.push_back(
        TapsAround(position, x.shape[along.axis], along.stretch, filter));
    count = std::max(count, std::ssize(lists.back()));
    Require(count * length <= kMaxTapsOfAxis);
  }
  std::vector<int32_t> places;
  std::vector<double> weights;
  for (int64_t k = 0; k < count; ++k) {
    for (const std::vector<Tap>& taps : lists) {
      // A short list shares out its last weight, since padding it with zeros
      // would turn an infinity into NaN.
      const int64_t last = std::ssize(taps) - 1;
      const Tap& tap = taps[std::min(k, last)];
      places.push_back(tap.place);
      weights.push_back(tap.weight /
                        static_cast<double>(k < last ? 1 : count - last));
    }
  }
  const Dims shape = {count, length};
  return {std::move(places),
          x.dtype == DType::kF64
              ? AddConstant(graph, "resize", DType::kF64, shape, weights)
              : AddConstant(graph, "resize", DType::kF32, shape,
                            std::vector<float>(weights.begin(), weights.end())),
          filter.bytes};
}

void StoreSum(Builder& build, const Pointwise& sum, ByteResults bytes,
              const Tensor& y) {
  if (IsFloat(y.dtype)) return sum.Store(build, y);
  // A whole sum must not lose a step because it was rounded to just below.
  constexpr double kNudge = 1 + 0x1p-21;
  const Pointwise near = bytes == ByteResults::kRounded
                             ? Pointwise(Function::kRound, {sum})
                             : sum * kNudge;
  const Bounds held = Bounds().Within(y.dtype);
  Pointwise(Function::kClamp, {near, held.lowest, held.highest})
      .StoreTruncated(build, y);
}

// Adds two taps to the sum in each step. `tap` gives one and its weight.
void SumTaps(Builder& build, const TapTables& tables,
             llvm::function_ref<std::pair<Tensor, Tensor>(int64_t)> tap,
             const Tensor& y) {
  const DType precision = tables.weights.dtype;
  std::optional<Pointwise> sum;
  for (int64_t k = 0; k < tables.weights.shape[0]; ++k) {
    if (k > 0 && k % 2 == 0) {
      const Tensor partial =
          y.dtype == precision ? y : build.Temporary(precision, y.shape);
      sum->Store(build, partial);
      sum = partial;
    }
    const auto [value, weight] = tap(k);
    sum = sum ? Pointwise(Function::kMulAdd, {*sum, value, weight})
              : Pointwise(value) * weight;
  }
  StoreSum(build, Must(sum), tables.bytes, y);
}

// The result is made in bands, so that the gathered taps take a fraction of an
// image and stay in the cache. This is a band's extent along `axis`.
int64_t BandExtent(const Tensor& x, const Tensor& y, size_t axis) {
  constexpr int64_t kFewestBands = 8;
  constexpr int64_t kMostBands = 32;
  constexpr int64_t kSmallestBand = 1 << 12;
  constexpr int64_t kCachedBand = 1 << 16;
  const int64_t count = ElementCount(y.shape);
  const int64_t fraction =
      std::max(ElementCount(x.shape), count) / kFewestBands;
  const int64_t elements = std::max(
      std::clamp(fraction, kSmallestBand, kCachedBand), count / kMostBands);
  return DivideUp(elements, count / y.shape[axis]);
}

void GatherTaps(Builder& build, Graph& graph, const Tensor& x, size_t axis,
                const TapTables& tables, size_t band_axis, const Tensor& y) {
  const Tensor& weights = tables.weights;
  const Tensor places =
      AddConstant(graph, "resize", DType::kI32, weights.shape, tables.places);
  const int64_t extent = y.shape[band_axis];
  const int64_t band = BandExtent(x, y, band_axis);
  for (int64_t start = 0; start < extent; start += band) {
    const auto cut = [&](const Tensor& whole, size_t along, bool is_cut) {
      return is_cut ? Slice(whole, along, start, std::min(band, extent - start))
                    : whole;
    };
    const Tensor part = cut(y, band_axis, true);
    const auto tap = [&](int64_t k) {
      const auto row = [&](const Tensor& table) {
        return cut(Select(table, 0, k), 0, band_axis == axis);
      };
      const Tensor value = build.Temporary(x.dtype, part.shape);
      build.Gather(
          SlicesAt(cut(x, band_axis, band_axis != axis), axis, row(places)),
          value);
      return std::pair(value, SpreadAlong(row(weights), axis, part.shape));
    };
    SumTaps(build, tables, tap, part);
  }
}

void InterpolateAxis(Builder& build, Graph& graph, const Tensor& x, size_t axis,
                     const TapTables& tables, size_t band_axis,
                     const Tensor& y) {
  const int64_t length = y.shape[axis];
  const auto blocks = FindTapBlocks(tables.places, length);
  if (!blocks || y.rank() >= kMaxRank) {
    return GatherTaps(build, graph, x, axis, tables, band_axis, y);
  }
  const Tensor& weights = tables.weights;
  for (const TapBlock& block : *blocks) {
    const auto tap = [&](int64_t k) {
      return std::pair(
          block.InInput(x, axis, tables.places[k * length + block.first]),
          block.InResult(SpreadAlong(Select(weights, 0, k), axis, y.shape),
                         axis));
    };
    SumTaps(build, tables, tap, block.InResult(y, axis));
  }
}

// A copy for each combination of the axes' blocks. False if there are too many.
bool CopyBlocks(Builder& build, const Tensor& x, std::vector<AxisSources> axes,
                const Tensor& y) {
  // The last first, since each becomes two.
  std::ranges::sort(axes, std::greater<>(), &AxisSources::axis);
  std::vector<std::pair<Tensor, Tensor>> copies = {{x, y}};
  for (const auto& [axis, places] : axes) {
    const auto blocks = FindTapBlocks(places, std::ssize(places));
    if (!blocks || blocks->size() * copies.size() > kMostTapBlocks ||
        y.rank() + axes.size() > kMaxRank) {
      return false;
    }
    for (const auto& [from, to] : std::exchange(copies, {})) {
      for (const TapBlock& block : *blocks) {
        copies.emplace_back(block.InInput(from, axis, places[block.first]),
                            block.InResult(to, axis));
      }
    }
  }
  for (const auto& [from, to] : copies) build.Copy(from, to);
  return true;
}

}  // namespace

void PickAlongAxes(Builder& build, Graph& graph, const Tensor& x,
                   llvm::ArrayRef<AxisSources> axes, const Tensor& y) {
  if (ElementCount(y.shape) == 0) return build.Fill(y, 0);
  if (CopyBlocks(build, x, axes.vec(), y)) return;
  Places picked{x};
  Tensor& table = picked.table;
  for (const auto& [axis, places] : axes) {
    const Tensor list =
        AddConstant(graph, "resize", DType::kI32, {std::ssize(places)}, places);
    picked.indices.push_back(SpreadAlong(list, axis, y.shape));
    table.shape[axis] = y.shape[axis];
    table.strides[axis] = 0;
    table.shape.push_back(x.shape[axis]);
    table.strides.push_back(x.strides[axis]);
  }
  build.Gather(picked, y);
}

void Interpolate(Builder& build, Graph& graph, Tensor x,
                 std::vector<AxisPositions> axes, const ResizeFilter& filter,
                 const Tensor& y) {
  if (ElementCount(y.shape) == 0) return build.Fill(y, 0);
  const bool of_bytes = (x.dtype == DType::kU8 || x.dtype == DType::kI8) &&
                        filter.bytes != ByteResults::kUnsupported;
  Require((IsFloat(x.dtype) || of_bytes) && ElementCount(x.shape) > 0);
  const DType between = of_bytes ? DType::kF32 : x.dtype;
  if (axes.empty()) return build.Copy(x, y);
  // Bands are whole rows, unless there are too few of those.
  constexpr int64_t kFewRows = 8;
  const auto banded = std::find_if(
      axes.begin(), axes.end() - 1,
      [&](const AxisPositions& a) { return y.shape[a.axis] >= kFewRows; });
  const size_t band_axis = banded->axis;
  // Gathering along an inner axis is the slowest, so it gets the smallest
  // image: axes shrink from the outside in, and then grow from the inside out.
  std::ranges::sort(axes, {}, [&](const AxisPositions& a) {
    const auto axis = static_cast<int64_t>(a.axis);
    const bool grows = y.shape[a.axis] > x.shape[a.axis];
    return std::pair(grows, grows ? -axis : axis);
  });
  for (const AxisPositions& along : axes) {
    Dims shape = x.shape;
    shape[along.axis] = y.shape[along.axis];
    const Tensor next =
        &along == &axes.back() ? y : build.Temporary(between, shape);
    Require(next.shape == shape);
    InterpolateAxis(build, graph, x, along.axis,
                    AddTapTables(graph, x, along, filter), band_axis, next);
    x = next;
  }
}

}  // namespace memplan
