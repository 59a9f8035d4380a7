// Host tensors for the conformance suite. They share no code with the kernels.
#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <limits>
#include <memory>
#include <vector>

#include "schema/ops/primitives.h"

namespace memplan::conformance {

using Dims = std::vector<int64_t>;
// Wide enough for every double and every int64_t.
using Exact = long double;
using Values = std::vector<double>;

inline constexpr double kInf = std::numeric_limits<double>::infinity();
inline constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

int64_t Count(const Dims& shape);
Dims Concat(Dims front, const Dims& back);
// Between an element's coordinates and its place in C order.
Dims Unravel(int64_t index, const Dims& shape);
int64_t Ravel(const Dims& place, const Dims& shape);

// A view: copies share the storage. Default-constructed, it is absent.
struct Tensor {
  DType dtype = DType::kF32;
  Dims shape;
  Dims strides;
  int64_t offset = 0;
  std::shared_ptr<std::vector<uint8_t>> storage;

  bool present() const { return storage != nullptr; }
  int64_t count() const { return Count(shape); }

  // Elements are numbered in C order.
  uint8_t* Address(int64_t index) const;
  Exact Get(int64_t index) const;
  // Rounds towards zero.
  void Set(int64_t index, Exact value) const;
  // `count()` times `fallback`, if absent.
  Values ToValues(int64_t count = 0, double fallback = 0) const;

  Tensor Transposed(size_t a, size_t b) const;
  // With a new axis of stride zero.
  Tensor Expanded(size_t axis, int64_t extent) const;
};

// Storage that just holds these strides, filled with a huge value so that a
// stray read or a missing write shows.
Tensor Strided(DType dtype, const Dims& shape, const Dims& strides);
Tensor Dense(DType dtype, const Dims& shape);
Tensor Dense(DType dtype, const Dims& shape, const std::vector<Exact>& values);
Tensor Vector(DType dtype, const std::vector<Exact>& values);
// With storage of its own.
Tensor Cloned(Tensor tensor);

// Equal, or both NaN.
testing::AssertionResult Holds(const Tensor& actual,
                               const std::vector<Exact>& expected);

// Within the rounding of `actual`'s type, and of `compute` over sums of size
// `scale`. True of an absent tensor.
testing::AssertionResult IsClose(const Tensor& actual, const Values& expected,
                                 DType compute = DType::kF64, double scale = 1);

}  // namespace memplan::conformance
