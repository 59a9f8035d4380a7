// What the stand-ins for cuBLASLt and cuDNN share, and what tests may see and
// set of them.
#pragma once

#include <bit>
#include <cstdint>

namespace memplan::emulator {

struct LibraryState {
  // Calls that enqueued work.
  int64_t matmuls = 0;
  int64_t bias_epilogues = 0;
  int64_t convolutions = 0;
  // Handles and descriptors not yet destroyed.
  int64_t objects = 0;

  // What the heuristics answer, which differs between real GPUs.
  bool has_algorithms = true;
  bool has_bias_epilogue = true;
  int64_t workspace_bytes_per_image = 512;
  // Whether they go back on that when a step is launched.
  bool refuses_launches = false;
};

LibraryState& Libraries();

// The emulated module exports a LibraryState*() under this name.
inline constexpr const char* kLibraryStateSymbol = "MemplanEmulatedLibraries";

// Counts `object`, which the caller has just made with new.
template <typename Handle, typename Object>
void Adopt(Handle* handle, Object* object) {
  ++Libraries().objects;
  *handle = reinterpret_cast<Handle>(object);
}

template <typename Object>
void Release(Object* object) {
  --Libraries().objects;
  delete object;
}

inline bool IsAligned(const void* address, int64_t bytes) {
  return reinterpret_cast<uintptr_t>(address) % bytes == 0;
}

// A factor as a tensor core sees it in TF32, which has 10 bits of fraction.
inline float Factor(float value, bool tf32) {
  if (!tf32) return value;
  return std::bit_cast<float>(std::bit_cast<uint32_t>(value) & ~0x1fffU);
}

}  // namespace memplan::emulator
