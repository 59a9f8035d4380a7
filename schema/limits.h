#pragma once

#include <cstddef>
#include <cstdint>

namespace memplan {

// The version that this build writes, and the newest that it reads.
inline constexpr uint32_t kFormatVersion = 1;

inline constexpr size_t kMaxRank = 12;
inline constexpr size_t kMaxRegionDepth = 16;
inline constexpr size_t kMaxVariables = 160;
inline constexpr size_t kMaxWorldSize = 65536;
inline constexpr size_t kMaxStreams = 32;
// Of a step that runs. An opaque step with more is still planned.
inline constexpr size_t kMaxOperands = 32;
// Of a buffer, and of all buffers of a program together. It leaves room to add
// any few sizes and offsets without overflow.
inline constexpr int64_t kMaxBytes = int64_t{1} << 60;
inline constexpr int64_t kMaxAlignment = int64_t{1} << 30;

// `part` is positive.
constexpr int64_t DivideUp(int64_t whole, int64_t part) {
  return whole / part + (whole % part > 0 ? 1 : 0);
}

constexpr int64_t RoundUp(int64_t value, int64_t multiple) {
  return (value + multiple - 1) / multiple * multiple;
}

}  // namespace memplan
