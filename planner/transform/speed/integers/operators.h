// The integer forms of single float steps. Each function writes to `build` the
// steps that can stand where node `at` does, or throws Unsupported.
#pragma once

#include "planner/transform/speed/integers/trace.h"

namespace memplan::speed {

// Multiplies each channel along `axis` by its gain, and adds its shift. Without
// any, it changes nothing.
struct ChannelMap {
  size_t axis = 0;
  std::vector<double> gains;
  std::vector<double> shifts;
};

struct MappedProduct {
  uint32_t product = 0;
  // That of the last step, in the shape and order of the product's.
  Tensor result;
  ChannelMap map;
};

// If node `at` ends a run of steps that only map the channels of a product, and
// nothing else reads what they pass on (channel_maps.cc).
MappedProduct FindMappedProduct(Trace& trace, uint32_t at);

// A kBatchNorm as one kMulAdd, which a chain can hold (channel_maps.cc).
void NormalizeByMulAdd(Trace& trace, uint32_t at, Builder& build,
                       const Tensor& y);

// The result of a kConv or kMatmul with a constant weight, in `y`: quantised if
// there is a scheme, and else as the node itself has it. Only a quantised one
// takes a map (products.cc).
void MultiplyIntegers(Trace& trace, uint32_t at, Builder& build,
                      const std::optional<Scheme>& scheme, const Tensor& y,
                      const ChannelMap& map = {});

// The quantised result of an average kPool (products.cc).
void AverageIntegers(Trace& trace, uint32_t at, Builder& build,
                     const Scheme& scheme, const Tensor& y);

// Quantises `x` by a table, if pointwise steps make it from one tensor of bytes
// (tables.cc).
void LookUpQuantized(Trace& trace, uint32_t at, Builder& build, const Tensor& x,
                     const Scheme& scheme, const Tensor& y);

// The result of a maximum, a mean or a gather, which works on the integers and
// dequantises only what it gives (delays.cc).
void DequantizeLater(Trace& trace, uint32_t at, Builder& build);

}  // namespace memplan::speed
