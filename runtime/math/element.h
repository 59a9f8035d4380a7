// How elements are stored, and PyTorch's casts between them. Every cast is
// defined for every bit pattern.
#pragma once

#include <cassert>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "runtime/math/host_device.h"
#include "schema/dtype.h"

namespace memplan::math {

// Any byte but 0 is true, which C++'s bool does not allow.
struct Bool {
  uint8_t bits;
};

struct Half {
  uint16_t bits;
};

struct BFloat16 {
  uint16_t bits;
};

template <typename To, typename From>
MEMPLAN_HOST_DEVICE inline To BitCast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// The 16-bit conversions select rather than branch, so that they vectorise. A
// GPU has instructions for them.

MEMPLAN_HOST_DEVICE inline float ToFloat(BFloat16 x) {
  return BitCast<float>(uint32_t{x.bits} << 16);
}

MEMPLAN_HOST_DEVICE inline float ToFloat(Half x) {
#ifdef __CUDA_ARCH__
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
#else
  constexpr uint32_t kRebias = uint32_t{127 - 15} << 23;
  const uint32_t bits = x.bits;
  const uint32_t size = bits & 0x7fff;
  const uint32_t normal =
      (size << 13) + (size >= 0x7c00 ? 2 * kRebias : kRebias);
  const auto subnormal = BitCast<uint32_t>(
      static_cast<float>(static_cast<int32_t>(size)) * 0x1p-24F);
  return BitCast<float>((size < 0x400 ? subnormal : normal) | (bits & 0x8000)
                                                                  << 16);
#endif
}

MEMPLAN_HOST_DEVICE inline BFloat16 ToBFloat16(float x) {
#ifdef __CUDA_ARCH__
  BFloat16 narrow;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(narrow.bits) : "f"(x));
  return narrow;
#else
  const auto bits = BitCast<uint32_t>(x);
  const uint32_t rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  return {static_cast<uint16_t>(x != x ? 0x7fc0 : rounded)};
#endif
}

MEMPLAN_HOST_DEVICE inline Half ToHalf(float x) {
#ifdef __CUDA_ARCH__
  Half narrow;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(narrow.bits) : "f"(x));
  return narrow;
#else
  constexpr uint32_t kRebias = uint32_t{127 - 15} << 23;
  const auto bits = BitCast<uint32_t>(x);
  const uint32_t size = bits & 0x7fffffff;
  const uint32_t normal = (size - kRebias + 0xfff + (size >> 13 & 1)) >> 13;
  // The last place of 0.5F is that of a subnormal half, so the sum rounds it.
  const uint32_t subnormal =
      BitCast<uint32_t>(BitCast<float>(size) + 0.5F) - BitCast<uint32_t>(0.5F);
  uint32_t result = size < 0x38800000 ? subnormal : normal;
  result = size >= 0x477ff000 ? 0x7c00 : result;
  result = size > 0x7f800000 ? 0x7e00 : result;
  return {static_cast<uint16_t>(result | (bits >> 16 & 0x8000))};
#endif
}

// Truncates. NaN gives 0, and what lies outside the range its nearer end.
template <typename T>
MEMPLAN_HOST_DEVICE inline int64_t ToInteger(T x) {
  if (x >= T{0x1p63}) return INT64_MAX;
  if (x > T{-0x1p63}) return static_cast<int64_t>(x);
  return x < 0 ? INT64_MIN : 0;
}

// Narrower integers wrap. 16-bit floats convert by way of f32.
template <typename To, typename From>
MEMPLAN_HOST_DEVICE inline To Cast(From x) {
  if constexpr (std::is_same_v<From, Bool>) {
    return Cast<To>(static_cast<int32_t>(x.bits != 0));
  } else if constexpr (std::is_class_v<From>) {
    return Cast<To>(ToFloat(x));
  } else if constexpr (std::is_same_v<To, Bool>) {
    return {static_cast<uint8_t>(x != 0)};
  } else if constexpr (std::is_same_v<To, Half>) {
    return ToHalf(static_cast<float>(x));
  } else if constexpr (std::is_same_v<To, BFloat16>) {
    return ToBFloat16(static_cast<float>(x));
  } else if constexpr (std::is_integral_v<To> && !std::is_integral_v<From>) {
    return static_cast<To>(ToInteger(x));
  } else {
    return static_cast<To>(x);
  }
}

// The DType of a type that kernels compute in.
template <typename T>
inline constexpr DType kDTypeOf = std::is_same_v<T, float>    ? DType::kF32
                                  : std::is_same_v<T, double> ? DType::kF64
                                                              : DType::kI64;

// The narrowest of those types that holds every value of a stored one.
template <typename Stored>
using Widened = std::conditional_t<
    std::is_integral_v<Stored> || std::is_same_v<Stored, Bool>, int64_t,
    std::conditional_t<std::is_same_v<Stored, double>, double, float>>;

// Calls `visit` with a zero of the type that stores `dtype`, a float.
template <typename Visitor>
MEMPLAN_HOST_DEVICE inline auto VisitFloat(DType dtype, Visitor visit) {
  switch (dtype) {
    case DType::kF16:
      return visit(Half{});
    case DType::kBF16:
      return visit(BFloat16{});
    case DType::kF32:
      return visit(float{});
    default:
      assert(dtype == DType::kF64);
      return visit(double{});
  }
}

// The same for any compute type.
template <typename Visitor>
MEMPLAN_HOST_DEVICE inline auto VisitDType(DType dtype, Visitor visit) {
  switch (dtype) {
    case DType::kBool:
      return visit(Bool{});
    case DType::kU8:
      return visit(uint8_t{});
    case DType::kI8:
      return visit(int8_t{});
    case DType::kI16:
      return visit(int16_t{});
    case DType::kI32:
      return visit(int32_t{});
    case DType::kI64:
      return visit(int64_t{});
    default:
      return VisitFloat(dtype, visit);
  }
}

template <typename T>
MEMPLAN_HOST_DEVICE inline T Load(DType dtype, const void* data,
                                  int64_t offset) {
  return VisitDType(dtype, [=](auto zero) {
    return Cast<T>(static_cast<const decltype(zero)*>(data)[offset]);
  });
}

template <typename T>
MEMPLAN_HOST_DEVICE inline void Store(DType dtype, void* data, int64_t offset,
                                      T value) {
  VisitDType(dtype, [=](auto zero) {
    using Stored = decltype(zero);
    static_cast<Stored*>(data)[offset] = Cast<Stored>(value);
  });
}

}  // namespace memplan::math
