// What the kernels of kIntegerConv share.
#pragma once

#include <cstddef>
#include <cstdint>

#include "runtime/core/backend.h"
#include "runtime/math/quantized.h"
#include "runtime/reference/runs.h"

namespace memplan::reference {

// An operand with a value for each output channel. An absent one holds zeros.
template <typename T>
class Channels {
 public:
  explicit Channels(const TensorRef& vector) {
    if (!vector.present()) return;
    data_ = reinterpret_cast<const T*>(vector.data);
    step_ = StepOf(vector, 0);
  }

  T operator[](ptrdiff_t channel) const { return data_[channel * step_]; }

 private:
  static constexpr T kZero = 0;

  const T* data_ = &kZero;
  ptrdiff_t step_ = 0;
};

// Turns sums, with their biases, into elements of y.
struct Requantizer {
  explicit Requantizer(const Call& call);

  void Store(int64_t sum, ptrdiff_t channel, std::byte* y) const;

  Channels<int32_t> multipliers;
  Channels<int8_t> shifts;
  math::SumStore store;
};

// One spatial axis of a convolution. The defaults are those of one that is not
// there. Steps count bytes.
struct Slide {
  int32_t input = 1;
  int32_t output = 1;
  int32_t taps = 1;
  int32_t stride = 1;
  int32_t dilation = 1;
  int32_t pad = 0;
  ptrdiff_t x_step = 0;
  ptrdiff_t weight_step = 0;
  ptrdiff_t y_step = 0;
};

// Where one window begins, which may be in the padding.
struct Corner {
  // Its sample's first element.
  const std::byte* x;
  int32_t row;
  int32_t column;
};

// A convolution that IsByteConv, taken a few places of y at a time. They share
// each weight that is loaded, and each channel's scale.
class ByteLayer {
 public:
  // As many as leave a register for each one's sum.
  static constexpr int kMostPlaces = 5;
  // How many sums a kernel keeps on the stack.
  static constexpr int kSums = 16 * kMostPlaces;

  explicit ByteLayer(const Call& call);

  // Goes to the next places, or at first to the first. False after the last.
  bool NextPlaces();

  // Writes `count` channels from `first` on, at those places. The sum for
  // channel c at place p, without its bias, is sums[(c - first) * places + p].
  void Finish(const uint32_t* sums, ptrdiff_t first, ptrdiff_t count) const;

  Slide rows;
  Slide columns;
  int places = 0;
  Corner corners[kMostPlaces];

 private:
  Requantizer results_;
  Channels<int32_t> biases_;
  bool writes_bytes_;
  ptrdiff_t y_channel_step_;
  ptrdiff_t x_sample_step_;
  ptrdiff_t y_sample_step_;
  // Of the next place.
  const std::byte* x_;
  std::byte* y_;
  int32_t row_ = 0;
  int32_t column_ = 0;
  size_t places_left_;
  std::byte* targets_[kMostPlaces];
};

}  // namespace memplan::reference
