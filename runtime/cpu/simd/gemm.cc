#include "runtime/cpu/gemm.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <type_traits>
#include <utility>

#include "runtime/cpu/simd/dispatch.h"
#include "runtime/math/element.h"
#include "schema/limits.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime/cpu/simd/gemm.cc"
#include <hwy/foreach_target.h>

#include "runtime/cpu/simd/columns.h"

HWY_BEFORE_NAMESPACE();
namespace memplan::cpu::HWY_NAMESPACE::products {
namespace {

constexpr bool kMayHavePairs = HWY_ARCH_X86 && kLanes == 16;
static_assert(kHasMasks || kMaxPanelMultiple % kLanes == 0);

template <bool Pairs>
HWY_INLINE Vector AddProduct(Vector a, Vector b, Vector sum) {
#if HWY_TARGET == HWY_AVX3
  if constexpr (Pairs) {
    // An intrinsic would need a target that this Highway lacks.
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
    return sum;
  }
#endif
  return hn::MulAdd(a, b, sum);
}

// Only the last vector of a ragged block may be partial.
template <Pairing P, int Rows, int Vectors, bool Ragged>
HWY_NOINLINE void MultiplyBlocks(const PanelProduct& p, Blocks& blocks) {
  const int64_t left = blocks.column * int64_t{sizeof(float)};
  const Part part(p.b.width - blocks.column - (Vectors - 1) * kLanes);
  const auto load = [&](const std::byte* row, int j) HWY_ATTR {
    row += j * kVectorBytes;
    return Ragged && j == Vectors - 1 ? part.Load(row) : LoadAt(row);
  };
  const int64_t pitch = p.b.pitch * int64_t{sizeof(float)};
  const std::byte* const panel = p.b.data + left;
  const int64_t a_step = p.a_step;
  const int64_t b_step = p.b_step * pitch;
  const int64_t fetch_step = blocks.fetch_step;
  uintptr_t fetch = blocks.fetch;
  for (int64_t n = 0; n < blocks.count; ++n, blocks.top += Rows) {
    const int64_t top = blocks.top;
    std::byte* rows[Rows] = {};
    if (!p.stretches.empty())
      FindRows(p.a, top, P == Pairing::kColumnwise ? left : 0, rows);
    Vector sums[Rows][Vectors];
#pragma GCC unroll 8
    for (int i = 0; i < Rows; ++i) {
#pragma GCC unroll 4
      for (int j = 0; j < Vectors; ++j) sums[i][j] = hn::Zero(Floats());
    }
    for (const Stretch& stretch : p.stretches) {
      const std::byte* b = panel + stretch.first * pitch;
      int64_t at = stretch.offset;
      for (int32_t k = stretch.count; k > 0; --k, at += a_step, b += b_step) {
        // One index for all rows; a compiler would rather step each pointer.
        asm("" : "+r"(at));
        if constexpr (Vectors == kBlockVectors && P != Pairing::kColumnwise) {
          Fetch(fetch);
          fetch += fetch_step;
        }
        Vector weights[Vectors];
#pragma GCC unroll 4
        for (int j = 0; j < Vectors; ++j) {
          weights[j] = kHasMasks ? load(b, j) : LoadAt(b + j * kVectorBytes);
        }
#pragma GCC unroll 8
        for (int i = 0; i < Rows; ++i) {
          float word;
          std::memcpy(&word, rows[i] + at, sizeof(word));
#pragma GCC unroll 4
          for (int j = 0; j < Vectors; ++j) {
            sums[i][j] = AddProduct < P ==
                         Pairing::kOuterPairs > (P == Pairing::kColumnwise
                                                     ? load(rows[i] + at, j)
                                                     : Splat(word),
                                                 weights[j], sums[i][j]);
          }
        }
      }
    }
    for (const RowSet& term : p.terms) {
      if (term.data == nullptr) continue;
      FindRows(term, top, left, rows);
#pragma GCC unroll 8
      for (int i = 0; i < Rows; ++i) {
#pragma GCC unroll 4
        for (int j = 0; j < Vectors; ++j) sums[i][j] += load(rows[i], j);
      }
    }
    if (p.bounds) {
      const Vector low = Splat(p.bounds->low);
      const Vector high = Splat(p.bounds->high);
#pragma GCC unroll 8
      for (int i = 0; i < Rows; ++i) {
#pragma GCC unroll 4
        for (Vector& sum : sums[i]) sum = Clamped(sum, low, high);
      }
    }
    FindRows(p.c, top, left, rows);
#pragma GCC unroll 8
    for (int i = 0; i < Rows; ++i) {
      std::byte* to = rows[i];
#pragma GCC unroll 4
      for (int j = 0; j < Vectors; ++j, to += kVectorBytes) {
        Ragged&& j == Vectors - 1 ? part.Store(sums[i][j], to)
                                  : StoreAt(sums[i][j], to);
      }
    }
  }
  blocks.fetch = fetch;
}

using BlockKernel = void (*)(const PanelProduct&, Blocks&);

template <Pairing P, int Vectors, bool Ragged, int... I>
constexpr std::array<BlockKernel, sizeof...(I)> ListKernels(
    std::integer_sequence<int, I...> /*heights*/) {
  return {MultiplyBlocks<P, I + 1, Vectors, Ragged>...};
}

// By height.
template <Pairing P, int Vectors, bool Ragged>
constexpr auto kBlockKernels = ListKernels<P, Vectors, Ragged>(
    std::make_integer_sequence<int, Vectors == 1 ? kNarrowRows : kBlockRows>());

// For `width` columns. The commonest shape alone is spared the mask.
template <Pairing P, int Vectors = 1>
std::span<const BlockKernel> KernelsFor(int64_t width) {
  if constexpr (Vectors < kBlockVectors) {
    if (width > Vectors * kLanes) return KernelsFor<P, Vectors + 1>(width);
  } else if (width >= Vectors * kLanes) {
    return kBlockKernels<P, Vectors, false>;
  }
  return kBlockKernels<P, Vectors, true>;
}

template <Pairing P>
void MultiplyAs(const PanelProduct& p) {
  ForEachBlock<kBlockVectors>(p, KernelsFor<P>);
}

// Of the right operand, read side by side.
constexpr int kDotColumns = 4;
constexpr int kDotRows = kHas32Registers ? 4 : 2;

template <typename Stored>
HWY_INLINE Vector LoadWidened(const std::byte* from) {
  if constexpr (std::is_same_v<Stored, float>) {
    return LoadAt(from);
  } else if constexpr (std::is_same_v<Stored, hwy::bfloat16_t> || kHasMasks ||
                       HWY_TARGET == HWY_NEON) {
    return hn::PromoteTo(Floats(),
                         hn::LoadU(hn::Rebind<Stored, Floats>(),
                                   reinterpret_cast<const Stored*>(from)));
  } else {
    // Without an instruction for it, Highway's loses infinities and NaNs.
    float lanes[kLanes];
    for (int64_t i = 0; i < kLanes; ++i) {
      lanes[i] = math::Load<float>(DType::kF16, from, i);
    }
    return hn::LoadU(Floats(), lanes);
  }
}

// The sum of each vector's lanes.
HWY_INLINE void SumLanes(const Vector (&x)[kDotColumns], float* sums) {
#if HWY_TARGET == HWY_SCALAR
  for (int j = 0; j < kDotColumns; ++j) sums[j] = hn::GetLane(x[j]);
#else
  const Floats d;
  const auto fold = [&](Vector a, Vector b) HWY_ATTR {
    return hn::InterleaveLower(d, a, b) + hn::InterleaveUpper(d, a, b);
  };
  float lanes[kLanes];
  hn::StoreU(fold(fold(x[0], x[2]), fold(x[1], x[3])), d, lanes);
  const hn::FixedTag<float, 4> four;
  auto total = hn::LoadU(four, lanes);
  for (int i = 4; i < kLanes; i += 4) total += hn::LoadU(four, lanes + i);
  hn::StoreU(total, four, sums);
#endif
}

template <typename Stored, bool Pairs, int Rows>
HWY_NOINLINE void DotBlock(const DotProducts& p, int64_t top, int64_t left) {
  const int64_t columns = std::min<int64_t>(kDotColumns, p.columns - left);
  const int64_t depth = Pairs ? p.depth / 2 : p.depth;
  const std::byte* a[Rows];
  const std::byte* b[kDotColumns];
  Vector sums[Rows][kDotColumns];
#pragma GCC unroll 4
  for (int j = 0; j < kDotColumns; ++j) {
    b[j] = p.b[left + std::min<int64_t>(j, columns - 1)];
#pragma GCC unroll 4
    for (int i = 0; i < Rows; ++i) {
      a[i] = p.a[top + i];
      sums[i][j] = hn::Zero(Floats());
    }
  }
  const auto add = [&](int j, Vector weights, const auto& load) HWY_ATTR {
#pragma GCC unroll 4
    for (int i = 0; i < Rows; ++i) {
      sums[i][j] = AddProduct<Pairs>(load(a[i]), weights, sums[i][j]);
    }
  };
  // The processor sees no stream in columns that are read side by side, so the
  // block after the next is fetched in order.
  uintptr_t ahead =
      reinterpret_cast<uintptr_t>(b[0]) + p.b.pitch * 2 * kDotColumns;
  int64_t k = 0;
  for (; k + kLanes <= depth; k += kLanes) {
#pragma GCC unroll 4
    for (int j = 0; j < kDotColumns; ++j) {
      const std::byte* from = b[j] + k * sizeof(Stored);
      Fetch<kFirstLevel>(ahead);
      ahead += kLanes * sizeof(Stored);
      add(j, LoadWidened<Stored>(from), [&](const std::byte* row) HWY_ATTR {
        return LoadAt(row + k * sizeof(float));
      });
    }
  }
  if (k < depth) {
    const Part part(depth - k);
#pragma GCC unroll 4
    for (int j = 0; j < kDotColumns; ++j) {
      alignas(64) std::byte rest[kVectorBytes] = {};
      std::memcpy(rest, b[j] + k * sizeof(Stored),
                  (depth - k) * sizeof(Stored));
      add(j, LoadWidened<Stored>(rest), [&](const std::byte* row) HWY_ATTR {
        return part.Load(row + k * sizeof(float));
      });
    }
  }
#pragma GCC unroll 4
  for (int i = 0; i < Rows; ++i) {
    float totals[kDotColumns];
    SumLanes(sums[i], totals);
    float* c = reinterpret_cast<float*>(p.c[top + i]) + left;
    for (int64_t j = 0; j < columns; ++j) {
      c[j] = p.accumulate ? c[j] + totals[j] : totals[j];
    }
  }
}

template <typename Stored, bool Pairs = false>
void DotsOf(const DotProducts& p) {
  for (int64_t left = 0; left < p.columns; left += kDotColumns) {
    int64_t top = 0;
    for (; top + kDotRows <= p.rows; top += kDotRows) {
      DotBlock<Stored, Pairs, kDotRows>(p, top, left);
    }
    if (top + 2 <= p.rows) DotBlock<Stored, Pairs, 2>(p, top, left);
    if (p.rows % 2 != 0) DotBlock<Stored, Pairs, 1>(p, p.rows - 1, left);
  }
}

void Dots(const DotProducts& p) {
  if (p.pairs) return DotsOf<float, kMayHavePairs>(p);
  if (p.b_dtype == DType::kBF16) return DotsOf<hwy::bfloat16_t>(p);
  p.b_dtype == DType::kF16 ? DotsOf<hwy::float16_t>(p) : DotsOf<float>(p);
}

// Vectors across so few columns would be nearly empty, as in the layer that
// makes an image's colours. They run along the terms instead.
bool HasFewColumns(const PanelProduct& p) {
  return kLanes > kDotColumns && p.b.width <= kDotColumns &&
         p.pairing == Pairing::kOuter && p.a_step == sizeof(float) &&
         p.b_step == 1 && !p.stretches.empty() &&
         p.stretches[0].count >= kLanes;
}

void MultiplyFewColumns(const PanelProduct& p) {
  constexpr int kRows = kHas32Registers ? 5 : 2;
  alignas(64) float columns[kDotColumns][kMaxPanelDepth];
  for (const auto [offset, first, count] : p.stretches) {
    for (int64_t j = 0; j < kDotColumns; ++j) {
      const float* column =
          reinterpret_cast<const float*>(p.b.data) + std::min(j, p.b.width - 1);
      for (int64_t k = first; k < first + count; ++k) {
        columns[j][k] = column[k * p.b.pitch];
      }
    }
  }
  const Part results(p.b.width);
  const Bounds bounds = p.bounds.value_or(kUnbounded);
  for (int64_t top = 0; top < p.rows; top += kRows) {
    const std::byte* rows[kRows];
    Vector sums[kRows][kDotColumns];
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i) {
      rows[i] = p.a[std::min(top + i, p.rows - 1)];
#pragma GCC unroll 4
      for (Vector& sum : sums[i]) sum = hn::Zero(Floats());
    }
    for (const auto [offset, first, count] : p.stretches) {
      for (int64_t k = 0; k < count; k += kLanes) {
        const Part part(count - k);
        Vector weights[kDotColumns];
#pragma GCC unroll 4
        for (int j = 0; j < kDotColumns; ++j) {
          weights[j] =
              part.Load(reinterpret_cast<std::byte*>(&columns[j][first + k]));
        }
#pragma GCC unroll 8
        for (int i = 0; i < kRows; ++i) {
          const Vector x = part.Load(rows[i] + offset + k * sizeof(float));
#pragma GCC unroll 4
          for (int j = 0; j < kDotColumns; ++j) {
            sums[i][j] = hn::MulAdd(x, weights[j], sums[i][j]);
          }
        }
      }
    }
    alignas(
        64) float totals[kRows][std::max<int64_t>(kLanes, kDotColumns)] = {};
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i) SumLanes(sums[i], totals[i]);
    for (int64_t i = 0; i < kRows && top + i < p.rows; ++i) {
      Vector total = hn::Load(Floats(), totals[i]);
      for (const RowSet& term : p.terms) {
        if (term.data != nullptr) total += results.Load(term[top + i]);
      }
      results.Store(Clamped(total, Splat(bounds.low), Splat(bounds.high)),
                    p.c[top + i]);
    }
  }
}

void Multiply(const PanelProduct& p) {
  if (HasFewColumns(p)) return MultiplyFewColumns(p);
  if constexpr (kMayHavePairs) {
    constexpr Pairing kPairs =
        kMayHavePairs ? Pairing::kOuterPairs : Pairing::kOuter;
    if (p.pairing == kPairs) return MultiplyAs<kPairs>(p);
  }
  p.pairing == Pairing::kOuter ? MultiplyAs<Pairing::kOuter>(p)
                               : MultiplyAs<Pairing::kColumnwise>(p);
}

void PairRows(RowSet from, int64_t words, int64_t width, RowSet to) {
  // Rows may be pages apart, which the processor would not fetch ahead.
  constexpr int64_t kAhead = 16;
  const hn::ScalableTag<uint32_t> wide;
  const hn::Rebind<uint16_t, decltype(wide)> narrow;
  for (int64_t k = 0; k < words; ++k) {
    for (int64_t j = 0; j < width; j += kLanes) {
      const auto load = [&](int64_t row) HWY_ATTR {
        const auto* values = reinterpret_cast<uint16_t*>(from[row]) + j;
        Fetch(reinterpret_cast<uintptr_t>(values) + kAhead * from.pitch);
        return hn::PromoteTo(wide, LoadUpTo(narrow, values, width - j));
      };
      StoreUpTo(hn::Or(load(2 * k), hn::ShiftLeft<16>(load(2 * k + 1))), wide,
                reinterpret_cast<uint32_t*>(to[k]) + j, width - j);
    }
  }
}

bool HasPairs() {
#if HWY_TARGET == HWY_AVX3
  return __builtin_cpu_supports("avx512bf16");
#else
  return false;
#endif
}

}  // namespace
}  // namespace memplan::cpu::HWY_NAMESPACE::products

namespace memplan::cpu::HWY_NAMESPACE {
const GemmKernels* GemmTable() {
  namespace p = products;
  static const GemmKernels kernels{p::kHasMasks ? 1 : p::kLanes, p::HasPairs(),
                                   p::Multiply, p::Dots, p::PairRows};
  return &kernels;
}
}  // namespace memplan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace memplan::cpu {
const GemmKernels& Gemm() { return *MEMPLAN_DISPATCH(GemmTable)(); }
}  // namespace memplan::cpu
#endif
