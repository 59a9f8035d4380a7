// Arithmetic on what a 64-bit process takes from malloc.
#pragma once

#include <algorithm>
#include <cstdint>

#include "llvm/ADT/ArrayRef.h"
#include "schema/limits.h"

namespace memplan::pte {

inline constexpr int64_t kPointerBytes = 8;
// Products stop here, so that a million of them can be added. A figure that
// reaches it is not to be used.
inline constexpr int64_t kTooManyBytes = int64_t{1} << 40;

// No factor is negative.
inline int64_t CappedProduct(llvm::ArrayRef<int64_t> factors) {
  __int128 product = 1;
  for (const int64_t factor : factors) {
    product = std::min<__int128>(product * factor, kTooManyBytes);
  }
  return static_cast<int64_t>(product);
}

// With glibc's header and rounding. A large block may be mapped by itself, in
// whole pages.
constexpr int64_t HeapBlock(int64_t bytes) {
  constexpr int64_t kMapped = 128 << 10;
  constexpr int64_t kPage = 4096;
  const int64_t block = std::max<int64_t>(RoundUp(bytes + 8, 16), 32);
  return block < kMapped ? block : RoundUp(block + 8, kPage);
}

// The same for a block that is aligned to a cache line.
constexpr int64_t AlignedHeapBlock(int64_t bytes) {
  return HeapBlock(RoundUp(bytes, 64) + 96);
}

}  // namespace memplan::pte
