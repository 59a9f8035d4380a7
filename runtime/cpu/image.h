#pragma once

#include "runtime/cpu/walk.h"
#include "runtime/math/image.h"

namespace memplan::cpu {

using math::kSpatialAxes;
using math::SpatialStrides;
using math::SpatialStridesOf;
using math::Windows;
using math::WindowsOf;

}  // namespace memplan::cpu
