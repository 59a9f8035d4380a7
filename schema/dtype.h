#pragma once

#include <cstdint>
#include <string_view>

#include "schema/plan_generated.h"

namespace memplan {

using fb::DType;

int64_t ElementBytes(DType dtype);

// As PyTorch spells it: "float32".
std::string_view DTypeName(DType dtype);

// Whether kernels compute with the type. The others are only sized and copied.
constexpr bool IsComputeType(DType dtype) { return dtype <= DType::kF64; }

constexpr bool IsFloat(DType dtype) {
  return dtype >= DType::kF16 && dtype <= DType::kF64;
}

}  // namespace memplan
