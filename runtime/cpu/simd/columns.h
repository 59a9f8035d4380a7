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

}  // namespace memplan::cpu::HWY_NAMESPACE::products
HWY_AFTER_NAMESPACE();

#endif
