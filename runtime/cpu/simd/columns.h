// What the kernels of products share. Included once for each instruction set.

#if defined(MEMPLAN_SIMD_COLUMNS_H) == defined(HWY_TARGET_TOGGLE)
#ifdef MEMPLAN_SIMD_COLUMNS_H
#undef MEMPLAN_SIMD_COLUMNS_H
#else
#define MEMPLAN_SIMD_COLUMNS_H
#endif

#include <hwy/highway.h>

#include <algorithm>

#include "runtime/cpu/gemm.h"
#include "runtime/cpu/simd/lanewise.h"
#include "schema/limits.h"

HWY_BEFORE_NAMESPACE();
namespace memplan::cpu::HWY_NAMESPACE::products {

using Floats = hn::ScalableTag<float>;
using Vector = VectorOf<float>;
inline constexpr int64_t kLanes = kLanesOf<float>;
inline constexpr int64_t kVectorBytes = kLanes * sizeof(float);
inline constexpr bool kHasMasks = HWY_ARCH_X86 && kLanes >= 8;

HWY_INLINE Vector LoadAt(const std::byte* from) {
  return hn::LoadU(Floats(), reinterpret_cast<const float*>(from));
}

HWY_INLINE void StoreAt(Vector x, std::byte* to) {
  hn::StoreU(x, Floats(), reinterpret_cast<float*>(to));
}

// LoadUpTo and StoreUpTo for many vectors of one length, without a branch where
// the processor has masks.
class Part {
 public:
  HWY_INLINE explicit Part(int64_t count)
      : count_(std::min(count, kLanes)), mask_(hn::FirstN(Floats(), count_)) {}

  HWY_INLINE Vector Load(const std::byte* from) const {
    const auto* values = reinterpret_cast<const float*>(from);
#if HWY_TARGET == HWY_AVX2
    return {_mm256_maskload_ps(values, _mm256_castps_si256(mask_.raw))};
#else
    if constexpr (kHasMasks) return hn::MaskedLoad(mask_, Floats(), values);
    return LoadUpTo(Floats(), values, count_);
#endif
  }

  HWY_INLINE void Store(Vector x, std::byte* to) const {
    auto* values = reinterpret_cast<float*>(to);
    if (!kHasMasks || (kLanes < 16 && count_ == kLanes))
      return StoreUpTo(x, Floats(), values, count_);
    hn::BlendedStore(x, mask_, Floats(), values);
  }

 private:
  int64_t count_;
  hn::Mask<Floats> mask_;
};

HWY_INLINE Vector Clamped(Vector x, Vector low, Vector high) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_SSE4
  // These give their second argument if either is NaN.
  return hn::Min(high, hn::Max(low, x));
#else
  x = hn::IfThenElse(hn::Lt(x, low), low, x);
  return hn::IfThenElse(hn::Lt(high, x), high, x);
#endif
}

// A block of kBlockRows x kBlockVectors sums stays in registers.
inline constexpr bool kHas32Registers = kLanes == 16 || HWY_TARGET == HWY_NEON;
inline constexpr int kBlockRows = kLanes > 1 ? 6 : 2;
// Of a block one vector wide, whose six sums would wait for one another.
inline constexpr int kNarrowRows = kLanes > 1 ? 8 : 2;
inline constexpr int kBlockVectors = kHas32Registers ? 4 : 2;
inline constexpr int64_t kLineBytes = 64;

// Caches, as __builtin_prefetch numbers them.
inline constexpr int kFirstLevel = 3;
inline constexpr int kSecondLevel = 2;

// The address need not be mapped.
template <int Cache = kSecondLevel>
HWY_INLINE void Fetch(uintptr_t address) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, Cache);
}

// Blocks of equal height, one below another.
struct Blocks {
  int64_t top;
  int64_t count;
  int64_t column;
  // Moves on by `fetch_step` with each term.
  uintptr_t fetch;
  int64_t fetch_step;
};

template <int Rows>
HWY_INLINE void FindRows(const RowSet& set, int64_t top, int64_t left,
                         std::byte* (&rows)[Rows]) {
  std::byte* const data = set.data + left;
  if (set.offsets != nullptr) {
#pragma GCC unroll 8
    for (int i = 0; i < Rows; ++i) rows[i] = data + set.offsets[top + i];
  } else {
    rows[0] = data + top * set.pitch;
#pragma GCC unroll 8
    for (int i = 1; i < Rows; ++i) rows[i] = rows[i - 1] + set.pitch;
  }
}

// Covers a product with blocks. kernels_for(width) lists, by height, the
// kernels for the first `Vectors` vectors of so many columns.
template <int Vectors, typename Product, typename Kernels>
HWY_INLINE void ForEachBlock(const Product& p, const Kernels& kernels_for) {
  constexpr int64_t kWidth = Vectors * kLanes;
  Blocks blocks{.fetch = reinterpret_cast<uintptr_t>(p.b.data)};
  if (p.upcoming.bytes > 0) {
    int64_t terms = 1;
    for (const Stretch& stretch : p.stretches) terms += stretch.count;
    terms *= DivideUp(p.rows, kBlockRows) * DivideUp(p.b.width, kWidth);
    blocks.fetch = p.upcoming.address;
    blocks.fetch_step = std::min(DivideUp(p.upcoming.bytes, terms), kLineBytes);
  }
  for (; blocks.column < p.b.width; blocks.column += kWidth) {
    const auto kernels = kernels_for(p.b.width - blocks.column);
    // Even heights, since a block of one or two rows waits for its loads.
    const int64_t count = DivideUp(p.rows, std::ssize(kernels));
    const int64_t height = p.rows / count;
    blocks.top = 0;
    blocks.count = p.rows % count;
    if (blocks.count > 0) kernels[height](p, blocks);
    blocks.count = count - blocks.count;
    kernels[height - 1](p, blocks);
  }
}

}  // namespace memplan::cpu::HWY_NAMESPACE::products
HWY_AFTER_NAMESPACE();

#endif
