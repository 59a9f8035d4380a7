// Resizing. A reader says where in the input each place of the result lies.
// That becomes strided views where it is regular, and small tables, which are
// added to `graph` as weights.
#pragma once

#include <optional>
#include <vector>

#include "planner/build/builder.h"

namespace memplan {

// Of a resized axis, before and after. It bounds the tables.
inline constexpr int64_t kMaxResizedExtent = 1 << 18;

// For each place along an axis of the result, the input's place that it copies.
struct AxisSources {
  size_t axis = 0;
  std::vector<int32_t> places;
};

// Axes that are not listed stay as they are.
void PickAlongAxes(Builder& build, Graph& graph, const Tensor& x,
                   llvm::ArrayRef<AxisSources> axes, const Tensor& y);

// For each place along an axis of the result, where it lies in the input, whose
// elements are at 0, 1 and so on.
struct AxisPositions {
  size_t axis = 0;
  std::vector<double> positions;
  // Antialiasing widens the filter by this factor.
  double stretch = 1;
};

// How interpolating 8-bit integers comes back to them. Both ways saturate.
enum class ByteResults : uint8_t { kUnsupported, kTruncated, kRounded };

struct ResizeFilter {
  // The coefficient of Keys's cubic. Without it the filter is linear.
  std::optional<double> cubic;
  // Leaves out what lies beyond the input, rather than repeating its edge.
  bool exclude_outside = false;
  ByteResults bytes = ByteResults::kUnsupported;
};

// In floats, an axis at a time. As in PyTorch, an element within the filter's
// reach counts even with a weight of 0, so a NaN there spreads.
void Interpolate(Builder& build, Graph& graph, Tensor x,
                 std::vector<AxisPositions> axes, const ResizeFilter& filter,
                 const Tensor& y);

}  // namespace memplan
