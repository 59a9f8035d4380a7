#include "runtime/cpu/simd/byte_products.h"

#ifdef __aarch64__
#include <sys/auxv.h>
#endif

#include <array>
#include <cstring>
#include <utility>

#include "runtime/cpu/simd/dispatch.h"
#include "schema/panels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime/cpu/simd/byte_products.cc"
#include <hwy/foreach_target.h>

#include "runtime/cpu/simd/columns.h"

HWY_BEFORE_NAMESPACE();
namespace memplan::cpu::HWY_NAMESPACE::products {
namespace {

#if HWY_TARGET == HWY_SCALAR || HWY_TARGET == HWY_EMU128

const ByteKernels* FindByteKernels() { return nullptr; }

#else

using Words = VectorOf<int32_t>;
constexpr hn::ScalableTag<int32_t> kWords;
constexpr hn::ScalableTag<int16_t> kHalves;
constexpr hn::ScalableTag<uint8_t> kBytes;

constexpr bool kTakesSigned = HWY_TARGET == HWY_NEON;
constexpr bool kMayHaveDots = HWY_TARGET != HWY_SSE4;

// Words of four bytes, ready to be multiplied by a dot-product instruction.
template <bool Dots, bool Signed>
struct Quads {
  Quads() = default;
  HWY_INLINE explicit Quads(Words x) : all(x) {}

  Words all;
};

// Without one they are widened, since x86's product of bytes saturates.
template <bool Signed>
struct Quads<false, Signed> {
  Quads() = default;
  HWY_INLINE explicit Quads(Words x)
      : even(HighBytes(hn::ShiftLeft<8>(hn::BitCast(kHalves, x)))),
        odd(HighBytes(hn::BitCast(kHalves, x))) {}

  HWY_INLINE static VectorOf<int16_t> HighBytes(VectorOf<int16_t> x) {
    const hn::ScalableTag<std::conditional_t<Signed, int16_t, uint16_t> > d;
    return hn::BitCast(kHalves, hn::ShiftRight<8>(hn::BitCast(d, x)));
  }

  VectorOf<int16_t> even;
  VectorOf<int16_t> odd;
};

template <bool Dots>
using Inputs = Quads<Dots, kTakesSigned>;
template <bool Dots>
using Factors = Quads<Dots, true>;

#if HWY_TARGET == HWY_NEON
// Gives the assembler the number of each vector register.
asm(".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,"
    "24,25,26,27,28,29,30,31\n.set .Lof_v\\n, \\n\n.endr");
#endif

// Intrinsics would need targets that this Highway lacks.
[[maybe_unused]] HWY_INLINE Words AddDots([[maybe_unused]] Inputs<true> a,
                                          [[maybe_unused]] Factors<true> b,
                                          Words sum) {
  auto raw = sum.raw;
#if HWY_TARGET == HWY_AVX3
  asm("vpdpbusd %2, %1, %0" : "+v"(raw) : "v"(a.all.raw), "v"(b.all.raw));
#elif HWY_TARGET == HWY_AVX2
  asm("%{vex%} vpdpbusd %2, %1, %0"
      : "+x"(raw)
      : "x"(a.all.raw), "x"(b.all.raw));
#elif HWY_TARGET == HWY_NEON
  // This is sdot, which an assembler for Armv8.0 refuses by name.
  asm(".inst 0x4e809400 | .Lof_%0 | (.Lof_%1 << 5) | (.Lof_%2 << 16)"
      : "+w"(raw)
      : "w"(a.all.raw), "w"(b.all.raw));
#endif
  return Words{raw};
}

HWY_INLINE Words AddPairs(VectorOf<int16_t> a, VectorOf<int16_t> b, Words sum) {
#if HWY_TARGET == HWY_AVX3
  return sum + Words{_mm512_madd_epi16(a.raw, b.raw)};
#elif HWY_TARGET == HWY_AVX2
  return sum + Words{_mm256_madd_epi16(a.raw, b.raw)};
#elif HWY_TARGET == HWY_NEON
  return Words(vpadalq_s16(sum.raw, vmulq_s16(a.raw, b.raw)));
#else
  return sum + Words{_mm_madd_epi16(a.raw, b.raw)};
#endif
}

HWY_INLINE Words AddDots(Inputs<false> a, Factors<false> b, Words sum) {
  return AddPairs(a.odd, b.odd, AddPairs(a.even, b.even, sum));
}

// Widened operands take twice the registers.
template <bool Dots>
constexpr int kByteVectors = Dots ? kBlockVectors : 2;
template <bool Dots, int Vectors>
constexpr int kByteRows = !Dots          ? 4
                          : Vectors == 1 ? kNarrowRows
                                         : kBlockRows;

template <bool Dots, int Rows, int Vectors>
HWY_NOINLINE void MultiplyByteBlocks(const ByteProduct& p, Blocks& blocks) {
  const Part part(p.b.width - blocks.column - (Vectors - 1) * kLanes);
  const int64_t pitch = p.b.pitch * kPanelWordBytes;
  const std::byte* const panel = p.b.data + blocks.column * kPanelWordBytes;
  const int64_t a_step = p.uniform ? 0 : kPanelWordBytes;
  const int64_t fetch_step = blocks.fetch_step;
  uintptr_t fetch = blocks.fetch;
  for (int64_t n = 0; n < blocks.count; ++n, blocks.top += Rows) {
    std::byte* rows[Rows];
    FindRows(p.a, blocks.top, 0, rows);
    Words sums[Rows][Vectors];
#pragma GCC unroll 4
    for (int j = 0; j < Vectors; ++j) {
      const Words start =
          hn::Load(kWords, p.start + blocks.column + j * kLanes);
#pragma GCC unroll 8
      for (int i = 0; i < Rows; ++i) sums[i][j] = start;
    }
    for (const Stretch& stretch : p.stretches) {
      const std::byte* b = panel + stretch.first * pitch;
      int64_t at = a_step != 0 ? stretch.offset : 0;
      int32_t left = stretch.count;
      do {
        // One index for all rows; a compiler would rather step each pointer.
        asm("" : "+r"(at));
        if constexpr (Vectors == kByteVectors<Dots>) {
          Fetch(fetch);
          fetch += fetch_step;
        }
        Factors<Dots> weights[Vectors];
#pragma GCC unroll 4
        for (int j = 0; j < Vectors; ++j) {
          const std::byte* from = b + j * kVectorBytes;
          weights[j] = Factors<Dots>(hn::BitCast(
              kWords, j == Vectors - 1 ? part.Load(from) : LoadAt(from)));
        }
#pragma GCC unroll 8
        for (int i = 0; i < Rows; ++i) {
          int32_t word;
          std::memcpy(&word, rows[i] + at, sizeof(word));
          const Inputs<Dots> inputs(Splat(word));
#pragma GCC unroll 4
          for (int j = 0; j < Vectors; ++j) {
            sums[i][j] = AddDots(inputs, weights[j], sums[i][j]);
          }
        }
        at += a_step;
        b += pitch;
      } while (--left > 0);
    }
    int32_t* const to = p.sums + blocks.top * kPanelWidth + blocks.column;
#pragma GCC unroll 8
    for (int i = 0; i < Rows; ++i) {
#pragma GCC unroll 4
      for (int j = 0; j < Vectors; ++j) {
        hn::Store(sums[i][j], kWords, to + i * kPanelWidth + j * kLanes);
      }
    }
  }
  blocks.fetch = fetch;
}

using ByteBlockKernel = void (*)(const ByteProduct&, Blocks&);

// By height.
template <bool Dots, int Vectors>
constexpr auto kByteBlocks = []<int... I>(std::integer_sequence<int, I...>) {
  return std::array<ByteBlockKernel, sizeof...(I)>{
      MultiplyByteBlocks<Dots, I + 1, Vectors>...};
}(std::make_integer_sequence<int, kByteRows<Dots, Vectors> >());

template <bool Dots, int Vectors = 1>
std::span<const ByteBlockKernel> ByteBlocksFor(int64_t width) {
  if constexpr (Vectors < kByteVectors<Dots>) {
    if (width > Vectors * kLanes)
      return ByteBlocksFor<Dots, Vectors + 1>(width);
  }
  return kByteBlocks<Dots, Vectors>;
}

template <bool Dots>
void MultiplyBytes(const ByteProduct& p) {
  ForEachBlock<kByteVectors<Dots> >(p, ByteBlocksFor<Dots>);
}

// Gives each 16 bytes one word from each quarter of the vector. Interleaving,
// which keeps within 16 bytes, then leaves the quarters in order.
HWY_INLINE VectorOf<uint8_t> Dealt(VectorOf<uint8_t> x) {
  return DealWords<kLanes / 4>(x);
}

// Word i of the results holds byte i of each of the four vectors.
template <typename Result>
HWY_INLINE void Zip(const VectorOf<uint8_t> (&x)[4], Result (&words)[4]) {
  const auto zip = [&](int first, VectorOf<uint8_t> ab,
                       VectorOf<uint8_t> cd) HWY_ATTR {
    const auto a = hn::BitCast(kHalves, ab);
    const auto b = hn::BitCast(kHalves, cd);
    words[first] =
        Result(hn::BitCast(kWords, hn::InterleaveLower(kHalves, a, b)));
    words[first + 1] =
        Result(hn::BitCast(kWords, hn::InterleaveUpper(kHalves, a, b)));
  };
  zip(0, hn::InterleaveLower(kBytes, x[0], x[1]),
      hn::InterleaveLower(kBytes, x[2], x[3]));
  zip(2, hn::InterleaveUpper(kBytes, x[0], x[1]),
      hn::InterleaveUpper(kBytes, x[2], x[3]));
}

// Adds at most Taps terms to the sums of four vectors of columns. `start`'s
// rows lie `start_pitch` apart.
template <bool Dots, int Taps>
HWY_NOINLINE void AddTaps(const ByteProduct& p, std::span<const Stretch> taps,
                          int64_t column, const int32_t* start,
                          int64_t start_pitch) {
  constexpr int kGroups = (Taps + 3) / 4;
  Factors<Dots> weights[kGroups][4];
  int64_t offsets[4 * kGroups];
#pragma GCC unroll 4
  for (int g = 0; g < kGroups; ++g) {
    VectorOf<uint8_t> four[4];
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) {
      const int tap = 4 * g + i;
      offsets[tap] = column;
      four[i] = hn::Zero(kBytes);
      if (tap >= Taps || tap >= std::ssize(taps)) continue;
      if (!p.uniform) offsets[tap] += taps[tap].offset;
      const auto* b = reinterpret_cast<const uint8_t*>(p.b.data) + column;
      four[i] = Dealt(LoadUpTo(kBytes, b + taps[tap].first * p.b.pitch,
                               p.b.width - column));
    }
    Zip(four, weights[g]);
  }
  const RowSet a = p.a;
  int32_t* to = p.sums + column;
  start += column;
  for (int64_t row = 0, rows = p.rows; row < rows; ++row) {
    const auto* x = reinterpret_cast<const uint8_t*>(a[row]);
    Words sums[4];
#pragma GCC unroll 4
    for (int j = 0; j < 4; ++j) sums[j] = hn::Load(kWords, start + j * kLanes);
#pragma GCC unroll 4
    for (int g = 0; g < kGroups; ++g) {
      VectorOf<uint8_t> four[4];
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i) {
        four[i] = 4 * g + i < Taps
                      ? Dealt(hn::LoadU(kBytes, x + offsets[4 * g + i]))
                      : four[0];
      }
      Inputs<Dots> inputs[4];
      Zip(four, inputs);
#pragma GCC unroll 4
      for (int j = 0; j < 4; ++j) {
        sums[j] = AddDots(inputs[j], weights[g][j], sums[j]);
      }
    }
#pragma GCC unroll 4
    for (int j = 0; j < 4; ++j) hn::Store(sums[j], kWords, to + j * kLanes);
    start += start_pitch;
    to += kPanelWidth;
  }
}

template <bool Dots>
void MultiplyColumnwise(const ByteProduct& p) {
  for (int64_t column = 0; column < p.b.width; column += kVectorBytes) {
    std::span<const Stretch> left = p.stretches;
    bool first = true;
    do {
      // An odd square is one more than a multiple of eight.
      const size_t most = left.size() <= 4 ? 4 : left.size() % 4 == 1 ? 9 : 8;
      const size_t count = std::min(most, left.size());
      const auto add = most == 4   ? AddTaps<Dots, 4>
                       : most == 8 ? AddTaps<Dots, 8>
                                   : AddTaps<Dots, 9>;
      add(p, left.first(count), column, first ? p.start : p.sums,
          first ? 0 : kPanelWidth);
      left = left.subspan(count);
      first = false;
    } while (!left.empty());
  }
}

// With the widest vectors that a row fills, unless there are masks for bytes.
template <int64_t Width = kVectorBytes>
void FlipBytes(Sink<uint8_t> from, Size size, uint8_t flip,
               const Sink<uint8_t>& sink) {
  if constexpr (Width > 1 && HWY_TARGET != HWY_AVX3) {
    if (size.columns < Width)
      return FlipBytes<Width / 2>(from, size, flip, sink);
  }
  const Sink<uint8_t> to = {sink.data, sink.pitch};
  const hn::CappedTag<uint8_t, Width> d;
  const auto flips = hn::Set(d, flip);
  const auto for_each_row = [&](const auto& copy) HWY_ATTR {
    for (int64_t row = 0; row < size.rows; ++row) {
      copy(from.data + row * from.pitch, to.data + row * to.pitch);
    }
  };
  if (size.columns <= Width) {
    return for_each_row([&](const uint8_t* a, uint8_t* b) HWY_ATTR {
      StoreUpTo(hn::Xor(LoadUpTo(d, a, size.columns), flips), d, b,
                size.columns);
    });
  }
  const int64_t last = size.columns - Width;
  for_each_row([&](const uint8_t* a, uint8_t* b) HWY_ATTR {
    const auto end = hn::Xor(hn::LoadU(d, a + last), flips);
    for (int64_t i = 0; i < last; i += Width) {
      hn::StoreU(hn::Xor(hn::LoadU(d, a + i), flips), d, b + i);
    }
    hn::StoreU(end, d, b + last);
  });
}

void SplitBytes(Sink<uint16_t> from, Size size, int shift, uint8_t flip,
                const Sink<uint8_t>& to) {
  const hn::ScalableTag<uint16_t> wide;
  const hn::Rebind<uint8_t, decltype(wide)> narrow;
  for (int64_t row = 0; row < size.rows; ++row) {
    for (int64_t i = 0; i < size.columns; i += kLanesOf<uint16_t>) {
      const int64_t left = size.columns - i;
      const auto x = LoadUpTo(wide, from.data + row * from.pitch + i, left);
      StoreUpTo(hn::Xor(hn::TruncateTo(narrow, hn::ShiftRightSame(x, shift)),
                        hn::Set(narrow, flip)),
                narrow, to.data + row * to.pitch + i, left);
    }
  }
}

template <bool Dots>
constexpr ByteKernels kByteKernels{kTakesSigned, MultiplyBytes<Dots>,
                                   MultiplyColumnwise<Dots>, FlipBytes<>,
                                   SplitBytes};

bool HasDots() {
#if HWY_TARGET == HWY_AVX3
  return __builtin_cpu_supports("avx512vnni");
#elif HWY_TARGET == HWY_AVX2
  return __builtin_cpu_supports("avxvnni");
#elif HWY_TARGET == HWY_NEON
  return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
#else
  return false;
#endif
}

const ByteKernels* FindByteKernels() {
  return ExtensionsInUse() && HasDots() ? &kByteKernels<kMayHaveDots>
                                        : &kByteKernels<false>;
}

#endif

}  // namespace
}  // namespace memplan::cpu::HWY_NAMESPACE::products

namespace memplan::cpu::HWY_NAMESPACE {
const ByteKernels* ByteTable() { return products::FindByteKernels(); }
}  // namespace memplan::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace memplan::cpu {
const ByteKernels* ByteProducts() { return MEMPLAN_DISPATCH(ByteTable)(); }
}  // namespace memplan::cpu
#endif
