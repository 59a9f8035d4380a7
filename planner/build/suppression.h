// Non-maximum suppression, into a result of a fixed size.
#pragma once

#include <optional>
#include <string>

#include "planner/build/pointwise.h"
#include "planner/build/region_builder.h"

namespace memplan {

// What the four numbers of a box are, two at a time.
enum class BoxFormat : uint8_t { kLowAndHigh, kAnyCorners, kCenterAndSize };

struct SuppressionOptions {
  BoxFormat format = BoxFormat::kLowAndHigh;
  // A kept box drops those whose intersection over union with it is greater.
  Pointwise overlap = 0;
  // Only boxes with greater scores count.
  std::optional<Pointwise> least_score;
  // For each class of each image.
  int64_t most_kept = INT64_MAX;
  // What a run reports if the result has too few rows.
  std::string failure;
};

// Of boxes[B, N, 4] and scores[B, C, N], both f32 or both f64. Each row of the
// i64 y[R, 3] is an image, a class and a kept box, in that order and then by
// falling score, with the earlier of equals first. y[R] has only the boxes. The
// rows that are left over hold -1.
void SuppressBoxes(RegionBuilder& build, const Tensor& boxes,
                   const Tensor& scores, const SuppressionOptions& options,
                   const Tensor& y);

}  // namespace memplan
