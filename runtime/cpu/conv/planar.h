// Depthwise convolution of an image whose channels are not adjacent. Vectors
// run along each channel's positions.
#pragma once

#include "runtime/cpu/tile.h"

namespace memplan::cpu {

// T is float or double.
template <typename T>
ScratchSizes PlanarScratch(const Call& call);
template <typename T>
void ConvolvePlanes(const Call& call, Context& context);

}  // namespace memplan::cpu
