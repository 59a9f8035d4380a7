// The definitions of kMatmul and kConv, as plain loops.
#pragma once

#include <optional>

#include "tests/runtime/conformance/harness.h"

namespace memplan::conformance {

// These two know of no addend, activation or packing, and read only y's shape.
Values MatmulReference(const Attributes& attributes, const Tensor& a,
                       const Tensor& b, const Tensor& bias, const Tensor& y);
Values ConvReference(const Attributes& a, const Tensor& x, const Tensor& weight,
                     const Tensor& bias, const Tensor& y);

Dims Spatial(const Tensor& image);

// The place in a `wide` plane under one tap of one window, or nothing.
std::optional<int64_t> Under(const Attributes& a, const Dims& window,
                             const Dims& tap, const Dims& wide);

// How many places a dilated window spans along an axis.
int64_t Reach(const Attributes& a, const Dims& taps, size_t axis);

}  // namespace memplan::conformance
