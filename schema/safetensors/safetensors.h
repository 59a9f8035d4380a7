// The JSON at the head of a safetensors file.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "schema/layout.h"

namespace memplan {

// Empty for a type that safetensors lacks.
std::string_view SafetensorsName(DType dtype);

// A tensor's member of that object, after a comma. One of a type that the
// format lacks is described as bytes.
std::string SafetensorsEntry(const std::string& name, DType dtype,
                             std::span<const int64_t> shape, int64_t offset,
                             int64_t size_bytes);

}  // namespace memplan
