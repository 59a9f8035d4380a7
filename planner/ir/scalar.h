#pragma once

#include <cmath>
#include <cstdint>

#include "schema/dtype.h"

namespace memplan {

// A bool, integer or real, readable as either kind of number.
struct Scalar {
  DType dtype = DType::kI64;
  int64_t integer = 0;
  double real = 0;

  Scalar() = default;
  // These are implicit so that formulas can be written with plain numbers.
  Scalar(bool value) : dtype(DType::kBool), integer(value), real(value) {}
  Scalar(int value) : Scalar(int64_t{value}) {}
  Scalar(int64_t value) : integer(value), real(static_cast<double>(value)) {}
  Scalar(double value) : dtype(DType::kF64), real(value) {
    if (std::abs(value) < 0x1p63) {
      integer = static_cast<int64_t>(value);
    } else if (!std::isnan(value)) {
      integer = value < 0 ? INT64_MIN : INT64_MAX;
    }
  }
  Scalar(const void*) = delete;

  bool is_real() const { return dtype == DType::kF64; }
};

}  // namespace memplan
