// Discrete Fourier transforms, as products with a constant basis. The last axis
// of each signal and spectrum holds a real number, or the two parts of a
// complex one.
#pragma once

#include "planner/build/builder.h"

namespace memplan {

// Both factors broadcast to `y`.
void MultiplyComplex(Builder& build, const Tensor& x, const Tensor& other,
                     const Tensor& y);

struct FourierOptions {
  // Of the transform. The input is cropped to it, or padded with zeros.
  int64_t length = 0;
  // How many of those zeros come before the input.
  int64_t lead = 0;
  bool inverse = false;
  double scale = 1;
};

// Transforms `x` along `axis`, and gives as many of the first results as `y`
// has room for. If `y` is real, `x` is the first half of a symmetric spectrum.
// The bases become weights of `graph`.
void Fourier(Builder& build, Graph& graph, Tensor x, size_t axis, Tensor y,
             const FourierOptions& options);

struct FrameOptions {
  // In samples: a frame's length, and the distance between frames.
  int64_t length = 0;
  int64_t hop = 0;
  // Only so many samples in the middle of a frame count.
  int64_t span = 0;
  // [span]
  OptionalTensor window;
  double scale = 1;
};

// x[B, samples, parts] gives y[B, frames, bins, 2].
void ShortTimeFourier(Builder& build, Graph& graph, const Tensor& x,
                      const Tensor& y, const FrameOptions& options);

// The window a0 - a1 cos(t) + a2 cos(2t), over one turn of t.
struct CosineTerms {
  double a0 = 0;
  double a1 = 0;
  double a2 = 0;
};
inline constexpr CosineTerms kHann = {0.5, 0.5};
inline constexpr CosineTerms kHamming = {0.54, 0.46};
inline constexpr CosineTerms kBlackman = {0.42, 0.5, 0.08};

// A periodic window leaves out the end of the turn.
void CosineWindow(Builder& build, CosineTerms terms, bool periodic,
                  const Tensor& y);

}  // namespace memplan
