// Quantising and dequantising as ONNX and PyTorch define them, with scales that
// are tensors of the model. Readers put these steps around float operators, and
// FuseIntegers makes integer operators of them.
#pragma once

#include "planner/build/pointwise.h"
#include "planner/build/quantized.h"

namespace memplan {

// A real number is (stored value - zero point) * scale.
struct QParams {
  Input scale = Scalar(1);
  Input zero_point = Scalar(0);
  // For each axis, how many neighbours share a scale; the last block may be
  // shorter. Without it, the scale and the zero point broadcast.
  Dims block;
  // Of the stored values. Their type narrows them.
  Bounds bounds;
};

// A list for the places along `axis`, so that it broadcasts to that rank.
Tensor ListAlong(const Tensor& list, size_t axis, size_t rank);

// One kChain, of kQuantize and then kClamp, or one for each size of block.
void QuantizeAffine(Builder& build, const Tensor& x, const QParams& qparams,
                    const Tensor& y);

// The same number of kDequantize steps. They carry the bounds as `lowest` and
// `highest`, which no kernel reads. FuseIntegers takes only steps that have
// them, and so leaves the arithmetic of a TFLite model alone.
void DequantizeAffine(Builder& build, const Tensor& x, const QParams& qparams,
                      const Tensor& y);

// How a run finds the scale and the zero point that span the elements and 0.
struct DynamicRange {
  // Not narrowed by any type.
  Bounds bounds;
  // With 0, elements that are all 0 get a scale of 1.
  double least_scale = 0;
  // If set, the range is symmetric, and this is the zero point.
  std::optional<int32_t> middle;
};

// One of each for what remains of `x` without the axes.
void ChooseQParams(Builder& build, const Tensor& x, const Dims& axes,
                   const DynamicRange& range, const Tensor& scale,
                   const Tensor& zero_point);

// Spreads the values of 2 or 4 bits along the last axis of `bytes`, lowest bits
// first, into the i8 or u8 `y`. An i8 takes them as signed.
void UnpackBits(Builder& build, const Tensor& bytes, int bits, const Tensor& y);
// The reverse, for an `x` whose last axis fills the bytes.
void PackBits(Builder& build, const Tensor& x, int bits, const Tensor& bytes);

}  // namespace memplan
