// The formulas of the primitives on quantised values, which all backends share.
// Each is defined for any values that the weights or attributes may hold.
#pragma once

#include <bit>
#include <cstdint>

#include "runtime/math/host_device.h"
#include "schema/ops/primitives.h"
#include "schema/rescale.h"

namespace memplan::math {

// What a result may hold.
struct Bounds {
  int32_t lowest = INT32_MIN;
  int32_t highest = INT32_MAX;

  template <typename T>
  MEMPLAN_HOST_DEVICE constexpr int32_t Clamp(T value) const {
    return static_cast<int32_t>(Bounded<T>(value, lowest, highest));
  }
};

// Here and below, the types are i8, u8, i16 and i32.
MEMPLAN_HOST_DEVICE constexpr Bounds BoundsOf(DType dtype) {
  if (dtype == DType::kI8) return {INT8_MIN, INT8_MAX};
  if (dtype == DType::kU8) return {0, UINT8_MAX};
  if (dtype == DType::kI16) return {INT16_MIN, INT16_MAX};
  return {};
}

// A step's `lowest` and `highest`, as far as its result's type reaches.
inline Bounds BoundsOf(const fb::Attributes& attributes, DType dtype) {
  const Bounds all = BoundsOf(dtype);
  return {all.Clamp(attributes.lowest()), all.Clamp(attributes.highest())};
}

MEMPLAN_HOST_DEVICE inline int32_t LoadQuantized(DType dtype, const void* data,
                                                 ptrdiff_t offset) {
  if (dtype == DType::kI8) return static_cast<const int8_t*>(data)[offset];
  if (dtype == DType::kU8) return static_cast<const uint8_t*>(data)[offset];
  if (dtype == DType::kI16) return static_cast<const int16_t*>(data)[offset];
  return static_cast<const int32_t*>(data)[offset];
}

MEMPLAN_HOST_DEVICE inline void StoreQuantized(DType dtype, void* data,
                                               ptrdiff_t offset,
                                               int32_t value) {
  if (dtype == DType::kI32) {
    static_cast<int32_t*>(data)[offset] = value;
  } else if (dtype == DType::kI16) {
    static_cast<int16_t*>(data)[offset] = static_cast<int16_t>(value);
  } else {
    static_cast<uint8_t*>(data)[offset] = static_cast<uint8_t>(value);
  }
}

// What a kIntegerConv does with an output's sum.
struct SumStore {
  SumStore(const fb::Attributes& attributes, DType dtype)
      : result(dtype),
        rounding(attributes.rounding()),
        zero_point(attributes.zero_point()),
        bounds(BoundsOf(attributes, dtype)) {}

  void operator()(int64_t sum, int32_t multiplier, int32_t shift,
                  void* y) const {
    if (result == DType::kF32) {
      *static_cast<float*>(y) =
          static_cast<float>(sum) * ScaleAsFloat(multiplier, shift);
      return;
    }
    StoreQuantized(result, y, 0,
                   result == DType::kI32
                       ? static_cast<int32_t>(sum)
                       : bounds.Clamp(Scale(rounding, sum, multiplier, shift) +
                                      zero_point));
  }

  DType result;
  Rounding rounding;
  int32_t zero_point;
  Bounds bounds;
};

// What a kRescale does to an element. Trivially copyable.
struct Rescaling {
  struct Side {
    int32_t multiplier = 0;
    int32_t shift = 0;
    int32_t zero_point = 0;
  };

  // With one input, `b` and `function` mean nothing.
  Side a, b, y;
  bool binary = false;
  Function function = Function::kAdd;
  Rounding rounding = Rounding::kTwice;
  uint8_t headroom = 0;
  Bounds bounds;

  Rescaling(const fb::Attributes& attributes, DType result)
      : function(attributes.function()),
        rounding(attributes.rounding()),
        headroom(attributes.headroom()),
        bounds(BoundsOf(attributes, result)) {
    const auto scalings = AsSpan(attributes.scalings());
    const auto side = [](const fb::Scaling& scaling) {
      return Side{scaling.multiplier(), scaling.shift(), scaling.zero_point()};
    };
    a = side(scalings[0]);
    b = side(scalings[1]);
    y = side(scalings.back());
    binary = scalings.size() == 3;
  }

  MEMPLAN_HOST_DEVICE int32_t operator()(int32_t first, int32_t second) const {
    const int64_t p = int64_t{first} - a.zero_point;
    const int64_t q = int64_t{second} - b.zero_point;
    int64_t scaled = 0;
    if (!binary || function == Function::kMul) {
      scaled = Scaled(binary ? p * q : p, y);
    } else if (rounding == Rounding::kFloat) {
      const float left = Unrounded(p << headroom, a);
      const float right = Unrounded(q << headroom, b);
      scaled = RoundToEven(
          (function == Function::kAdd ? left + right : left - right) *
          ScaleAsFloat(y.multiplier, y.shift));
    } else {
      const int64_t left = Scaled(p << headroom, a);
      const int64_t right = Scaled(q << headroom, b);
      scaled =
          Scaled(function == Function::kAdd ? left + right : left - right, y);
    }
    return bounds.Clamp(scaled + y.zero_point);
  }

 private:
  MEMPLAN_HOST_DEVICE int64_t Scaled(int64_t x, const Side& side) const {
    return Scale(rounding, x, side.multiplier, side.shift);
  }
  MEMPLAN_HOST_DEVICE static float Unrounded(int64_t x, const Side& side) {
    // So that no compiler fuses it with the sum, and changes the last bit.
    const volatile float product =
        static_cast<float>(x) * ScaleAsFloat(side.multiplier, side.shift);
    return product;
  }
};

// An integer kPool's average. A window without elements gives 0.
template <typename T>
MEMPLAN_HOST_DEVICE constexpr T RoundedAverage(T sum, T count) {
  if (count == 0) return 0;
  return (sum < 0 ? sum - count / 2 : sum + count / 2) / count;
}

// One row of a kIntegerSoftmax: first sum the Term of each element's entry,
// then ask for each one's share.
class SoftmaxRow {
 public:
  // In units of 2^-19.
  MEMPLAN_HOST_DEVICE static constexpr int32_t Term(uint32_t entry) {
    return RoundedShift(Exponential(entry), 31 - kSumBits);
  }

  // TFLite's sum has 32 bits, and it stops where a share's shift passes 31.
  // Wherever it gives a result, this gives the same.
  MEMPLAN_HOST_DEVICE SoftmaxRow(uint64_t sum, DType result)
      : bounds_(BoundsOf(result)) {
    const int spare = std::countl_zero(sum | 1);
    reciprocal_ =
        Reciprocal(static_cast<uint32_t>((sum | !sum) << spare >> 32));
    shift_ = 63 - spare - kSumBits + 31 - (result == DType::kI16 ? 16 : 8);
  }

  MEMPLAN_HOST_DEVICE int32_t Share(uint32_t entry) const {
    if (shift_ > 31) return bounds_.lowest;
    const int32_t share = DoublingHighProduct(reciprocal_, Exponential(entry));
    return bounds_.Clamp(RoundedShift(share, shift_ < 0 ? 0 : shift_) +
                         bounds_.lowest);
  }

 private:
  static constexpr int kSumBits = 19;

  MEMPLAN_HOST_DEVICE static constexpr int32_t Exponential(uint32_t entry) {
    return entry > INT32_MAX ? INT32_MAX : static_cast<int32_t>(entry);
  }

  // 1 / d for d in [1, 2), both in units of 2^-31. It takes three of Newton's
  // steps towards 2 / d, in units of 2^-29, from the best straight line.
  MEMPLAN_HOST_DEVICE static constexpr int32_t Reciprocal(uint32_t d) {
    constexpr int32_t kOne = 1 << 29;
    constexpr auto kIntercept = static_cast<int32_t>(kOne * 48.0 / 17);
    constexpr auto kSlope = -static_cast<int32_t>(kOne * 32.0 / 17);
    const auto half = static_cast<int32_t>(d / 2);
    int32_t x = kIntercept + DoublingHighProduct(half, kSlope);
    for (int step = 0; step < 3; ++step) {
      x += 4 * DoublingHighProduct(x, kOne - DoublingHighProduct(half, x));
    }
    return Bounds().Clamp(int64_t{x} * 2);
  }

  Bounds bounds_;
  int32_t reciprocal_ = 0;
  int shift_ = 0;
};

// Evenly spaced elements. The step counts them.
struct QuantizedLine {
  DType dtype;
  void* data;
  ptrdiff_t step;
};

// Of one row. y may be x.
MEMPLAN_HOST_DEVICE inline void IntegerSoftmax(const uint32_t* entries,
                                               ptrdiff_t length,
                                               const QuantizedLine& x,
                                               const QuantizedLine& y) {
  const auto at = [&](ptrdiff_t i) {
    return LoadQuantized(x.dtype, x.data, i * x.step);
  };
  int32_t largest = INT32_MIN;
  for (ptrdiff_t i = 0; i < length; ++i) {
    if (at(i) > largest) largest = at(i);
  }
  uint64_t sum = 0;
  for (ptrdiff_t i = 0; i < length; ++i) {
    sum += SoftmaxRow::Term(entries[largest - at(i)]);
  }
  const SoftmaxRow row(sum, y.dtype);
  for (ptrdiff_t i = 0; i < length; ++i) {
    StoreQuantized(y.dtype, y.data, i * y.step,
                   row.Share(entries[largest - at(i)]));
  }
}

}  // namespace memplan::math
