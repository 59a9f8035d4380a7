// The arithmetic of quantised values, which kernels and the planner share.
//
// A scale is `multiplier` * 2^(`shift` - 31). Every function is defined for all
// arguments, since scales come from the weights, which loading does not read.
#pragma once

#include <bit>
#include <cstdint>

#include "schema/dtype.h"

namespace memplan {

using fb::Rounding;

// The shifts that mean something. Others count as the nearest of these.
inline constexpr int32_t kLeastShift = -31;
inline constexpr int32_t kMostShift = 30;
inline constexpr int32_t kLeastFloatShift = -95;

template <typename T>
constexpr T Bounded(T value, T lowest, T highest) {
  return value < lowest ? lowest : (value > highest ? highest : value);
}

// a * b / 2^31, with halves rounded up.
constexpr int32_t DoublingHighProduct(int32_t a, int32_t b) {
  const int64_t rounded = (int64_t{a} * b + (1 << 30)) >> 31;
  return rounded > INT32_MAX ? INT32_MAX : static_cast<int32_t>(rounded);
}

// x / 2^bits, with halves rounded away from zero. `bits` is 0 to 31.
constexpr int32_t RoundedShift(int32_t x, int32_t bits) {
  const auto mask = static_cast<int32_t>((1U << bits) - 1);
  return (x >> bits) + ((x & mask) > (mask >> 1) + (x < 0 ? 1 : 0) ? 1 : 0);
}

// Rounding::kTwice, as TFLite Micro scales 32-bit sums.
constexpr int32_t ScaleTwice(int32_t x, int32_t multiplier, int32_t shift) {
  shift = Bounded(shift, kLeastShift, kMostShift);
  if (shift > 0) return DoublingHighProduct(x << shift, multiplier);
  return RoundedShift(DoublingHighProduct(x, multiplier), -shift);
}

// Rounding::kOnce, with halves rounded up. The product wraps at 64 bits.
constexpr int64_t ScaleOnce(int64_t x, int32_t multiplier, int32_t shift) {
  const int32_t bits = 31 - Bounded(shift, kLeastShift, kMostShift);
  const uint64_t product =
      static_cast<uint64_t>(x) * static_cast<uint64_t>(int64_t{multiplier});
  return static_cast<int64_t>(product + (uint64_t{1} << (bits - 1))) >> bits;
}

// Exact if the scale was made from a float.
constexpr float ScaleAsFloat(int32_t multiplier, int32_t shift) {
  const int32_t exponent = Bounded<int32_t>(shift, kLeastFloatShift, 127) - 31;
  return static_cast<float>(multiplier) *
         std::bit_cast<float>((exponent + 127) << 23);
}

// Rounding::kFloat ends so, as ONNX and PyTorch do: with halves to even. It
// saturates at 2^30, and NaN counts as the lowest.
constexpr int32_t RoundToEven(float x) {
  constexpr float kLimit = 1 << 30;
  // From here on a float has no fraction, so adding this rounds.
  constexpr float kWhole = 1 << 23;
  x = x > -kLimit ? (x < kLimit ? x : kLimit) : -kLimit;
  const float offset =
      x <= -kWhole || x >= kWhole ? 0 : (x < 0 ? -kWhole : kWhole);
  return static_cast<int32_t>(x + offset - offset);
}

constexpr int64_t Scale(Rounding rounding, int64_t x, int32_t multiplier,
                        int32_t shift) {
  if (rounding == Rounding::kOnce) return ScaleOnce(x, multiplier, shift);
  if (rounding == Rounding::kTwice)
    return ScaleTwice(static_cast<int32_t>(x), multiplier, shift);
  return RoundToEven(static_cast<float>(x) * ScaleAsFloat(multiplier, shift));
}

}  // namespace memplan
