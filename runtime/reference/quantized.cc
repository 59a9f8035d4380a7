// kRescale, kIntegerSoftmax and kPool of integers.

#include "runtime/math/quantized.h"

#include <algorithm>
#include <cstdlib>
#include <limits>

#include "runtime/math/image.h"
#include "runtime/reference/elements.h"
#include "runtime/reference/kernels.h"
#include "runtime/reference/runs.h"

namespace memplan::reference {
namespace {

// ScaleTwice by less than 1, of a number below 2^30.
class Shrinker {
 public:
  static bool Takes(const fb::Scaling& by) {
    return by.multiplier() >= 0 && by.shift() <= 0 && by.shift() >= -30 &&
           std::abs(by.zero_point()) <= UINT8_MAX;
  }

  explicit Shrinker(const math::Rescaling::Side& side)
      : multiplier_(side.multiplier),
        bits_(-side.shift),
        half_(1 << bits_ >> 1) {}

  [[gnu::always_inline]] int32_t operator()(int32_t x) const {
    const auto product =
        static_cast<int32_t>((int64_t{2 * x} * multiplier_ + (1U << 31)) >> 32);
    return (product + half_ - (product < 0 && bits_ > 0 ? 1 : 0)) >> bits_;
  }

 private:
  int32_t multiplier_;
  int32_t bits_;
  int32_t half_;
};

// The inputs under one window of a pool, along an axis. The step counts
// elements.
struct Taps {
  ptrdiff_t count = 1;
  ptrdiff_t step = 0;
};

// Gives the largest, or the sum.
template <typename T>
int64_t PoolChannel(const std::byte* first,
                    const Taps (&taps)[math::kSpatialAxes], bool maximum) {
  const T* x = reinterpret_cast<const T*>(first);
  int32_t largest = +std::numeric_limits<T>::min();
  int64_t sum = 0;
  for (ptrdiff_t i = 0; i < taps[0].count; ++i) {
    for (ptrdiff_t j = 0; j < taps[1].count; ++j) {
      const T* row = x + i * taps[0].step + j * taps[1].step;
      const auto [count, step] = taps[2];
      for (ptrdiff_t k = 0; k < count; ++k) {
        const int32_t value = +row[k * step];
        maximum ? largest = std::max(largest, value) : sum += value;
      }
    }
  }
  return maximum ? largest : sum;
}

}  // namespace

Status Rescale(const Call& call) {
  const auto o = call.operands;
  const math::Rescaling rescale(*call.attributes, o.back().dtype);
  const size_t y = o.size() - 1;
  Runs runs(o);
  do {
    const auto& [count, data, steps] = runs.run();
    for (ptrdiff_t i = 0; i < count; ++i) {
      const int32_t first =
          math::LoadQuantized(o[0].dtype, data[0] + i * steps[0], 0);
      const int32_t second = math::LoadQuantized(
          o[y - 1].dtype, data[y - 1] + i * steps[y - 1], 0);
      math::StoreQuantized(o[y].dtype, data[y] + i * steps[y], 0,
                           rescale(first, second));
    }
  } while (runs.Next());
  return {};
}

bool IsByteSum(const Call& call) {
  const fb::Attributes& a = *call.attributes;
  return call.operands.size() == 3 && a.function() != Function::kMul &&
         a.rounding() == Rounding::kTwice && a.headroom() <= 20 &&
         std::ranges::count(call.operands, DType::kI8, &TensorRef::dtype) ==
             3 &&
         std::ranges::all_of(AsSpan(a.scalings()), Shrinker::Takes);
}

Status ByteSum(const Call& call) {
  const math::Rescaling r(*call.attributes, DType::kI8);
  const Shrinker first(r.a), second(r.b), result(r.y);
  // Rounding is not symmetric, so the sign cannot join the scale.
  const int32_t sign = r.function == Function::kSub ? -1 : 1;
  Runs runs(call.operands);
  do {
    const auto [count, data, steps] = runs.run();
    for (ptrdiff_t i = 0; i < count; ++i) {
      const int32_t p =
          static_cast<int8_t>(data[0][i * steps[0]]) - r.a.zero_point;
      const int32_t q =
          static_cast<int8_t>(data[1][i * steps[1]]) - r.b.zero_point;
      const int32_t sum =
          first(p << r.headroom) + sign * second(q << r.headroom);
      data[2][i * steps[2]] =
          static_cast<std::byte>(r.bounds.Clamp(result(sum) + r.y.zero_point));
    }
  } while (runs.Next());
  return {};
}

Status IntegerSoftmax(const Call& call) {
  const TensorRef& x = call.operands[IntegerSoftmaxOp::kX];
  const TensorRef& y = call.operands[IntegerSoftmaxOp::kY];
  const size_t last = x.rank() - 1;
  Place place = {};
  for (Walk rows(place, x.shape, AxesBefore(last)); rows; ++rows) {
    math::IntegerSoftmax(call.attributes->entries()->data(),
                         static_cast<ptrdiff_t>(x.shape[last]),
                         {x.dtype, Address(x, place), StepOf(x, last)},
                         {y.dtype, Address(y, place), StepOf(y, last)});
  }
  return {};
}

Status IntegerPool(const Call& call) {
  constexpr Axes kPlaces = ~(Axes{1} << 1);
  const TensorRef& x = call.operands[PoolOp::kX];
  const TensorRef& y = call.operands[PoolOp::kY];
  const math::Windows windows = math::PoolWindowsOf(*call.attributes, x, y);
  const Pooling pooling = call.attributes->pooling();
  const bool maximum = pooling == Pooling::kMax;
  const auto pool = x.dtype == DType::kI8   ? PoolChannel<int8_t>
                    : x.dtype == DType::kU8 ? PoolChannel<uint8_t>
                                            : PoolChannel<int16_t>;
  const ptrdiff_t x_step = StepOf(x, 1) * (x.dtype == DType::kI16 ? 2 : 1);
  const ptrdiff_t y_step = StepOf(y, 1);
  Place output = {};
  for (Walk walk(output, y.shape, kPlaces); walk; ++walk) {
    Place input = {output[0]};
    Taps taps[math::kSpatialAxes];
    // Three extents of 2^30 would overflow, and any large count gives zero.
    int64_t count = 1;
    for (size_t axis = 2; axis < x.rank(); ++axis) {
      const size_t i = math::kSpatialAxes + axis - x.rank();
      const math::Progression inputs = windows[i].Inputs(pooling, output[axis]);
      taps[i].count = static_cast<ptrdiff_t>(inputs.count);
      if (inputs.count > 0) input[axis] = inputs.first;
      if (inputs.count > 1)
        taps[i].step = static_cast<ptrdiff_t>(inputs.step) * StepOf(x, axis);
      count =
          std::min<int64_t>(count, UINT32_MAX) *
          (pooling == Pooling::kAverage ? windows[i].PaddedTaps(output[axis])
                                        : inputs.count);
    }
    const std::byte* from = Address(x, input);
    std::byte* to = Address(y, output);
    for (ptrdiff_t c = 0; c < static_cast<ptrdiff_t>(y.shape[1]); ++c) {
      const int64_t pooled = pool(from + c * x_step, taps, maximum);
      math::StoreQuantized(
          y.dtype, to, c * y_step,
          static_cast<int32_t>(maximum ? pooled
                                       : math::RoundedAverage(pooled, count)));
    }
  }
  return {};
}

}  // namespace memplan::reference
