// How the windows of TFLite's convolutions and pools lie on an image.
#pragma once

#include <cstdint>
#include <optional>

#include "planner/import/tflite/model.h"

namespace memplan::tflite {

struct Pads {
  int64_t before = 0;
  int64_t after = 0;

  bool operator==(const Pads&) const = default;
};

// Along one axis.
struct Window {
  // From its first tap to its last.
  int64_t span = 1;
  int64_t stride = 1;
  // SAME pads so that only the stride shrinks the image. VALID does not pad.
  bool same = false;
  // From one tap to the next.
  int64_t dilation = 1;

  Pads PadsOn(int64_t extent) const;
  int64_t ResultsOn(int64_t extent) const;
};

// Along axis 1 or 2 of an NHWC image. Nothing for another operator than
// CONV_2D, DEPTHWISE_CONV_2D, AVERAGE_POOL_2D or MAX_POOL_2D, or if its options
// and shapes disagree.
std::optional<Window> WindowOf(const Model& model, const OperatorInfo& op,
                               size_t axis);

}  // namespace memplan::tflite
