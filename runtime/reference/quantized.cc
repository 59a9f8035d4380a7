// kRescale, kLookup, kIntegerSoftmax and kPool of integers.

#include "runtime/math/quantized.h"

#include <cstring>

#include "runtime/math/image.h"
#include "runtime/reference/elements.h"
#include "runtime/reference/kernels.h"

namespace memplan::reference {
namespace {

int32_t GetQuantized(const TensorRef& x, const Place& place) {
  return math::LoadQuantized(x.dtype, Address(x, place), 0);
}

void SetQuantized(const TensorRef& y, const Place& place, int32_t value) {
  math::StoreQuantized(y.dtype, Address(y, place), 0, value);
}

}  // namespace

Status Rescale(const Call& call) {
  const auto o = call.operands;
  const TensorRef& y = o.back();
  const math::Rescaling rescale(*call.attributes, y.dtype);
  Place place;
  for (Walk walk(place, y.shape); walk; ++walk) {
    SetQuantized(y, place,
                 rescale(GetQuantized(o[0], place),
                         GetQuantized(o[o.size() - 2], place)));
  }
  return {};
}

Status Lookup(const Call& call) {
  const TensorRef& x = call.operands[LookupOp::kX];
  const TensorRef& y = call.operands[LookupOp::kY];
  const uint8_t* entries = call.attributes->entries()->Data();
  const size_t width = ElementBytes(y.dtype);
  Place place;
  for (Walk walk(place, y.shape); walk; ++walk) {
    std::memcpy(Address(y, place),
                entries + std::to_integer<size_t>(*Address(x, place)) * width,
                width);
  }
  return {};
}

Status IntegerSoftmax(const Call& call) {
  const TensorRef& x = call.operands[IntegerSoftmaxOp::kX];
  const TensorRef& y = call.operands[IntegerSoftmaxOp::kY];
  const auto entries = AsSpan(call.attributes->entries());
  const size_t last = x.rank() - 1;
  Place place = {};
  for (Walk rows(place, x.shape, AxesBefore(last)); rows; ++rows) {
    int32_t largest = INT32_MIN;
    for (Walk walk(place, x.shape, AxesFrom(last)); walk; ++walk) {
      largest = std::max(largest, GetQuantized(x, place));
    }
    uint64_t sum = 0;
    for (Walk walk(place, x.shape, AxesFrom(last)); walk; ++walk) {
      sum += math::SoftmaxRow::Term(entries[largest - GetQuantized(x, place)]);
    }
    const math::SoftmaxRow row(sum, y.dtype);
    for (Walk walk(place, x.shape, AxesFrom(last)); walk; ++walk) {
      SetQuantized(y, place,
                   row.Share(entries[largest - GetQuantized(x, place)]));
    }
  }
  return {};
}

Status IntegerPool(const Call& call) {
  const TensorRef& x = call.operands[PoolOp::kX];
  const TensorRef& y = call.operands[PoolOp::kY];
  const math::Windows windows = math::PoolWindowsOf(*call.attributes, x, y);
  const Pooling pooling = call.attributes->pooling();
  const size_t axes = x.rank() - 2;
  Place output = {};
  for (Walk walk(output, y.shape); walk; ++walk) {
    std::array<math::Progression, math::kSpatialAxes> inputs;
    Place shape;
    int64_t count = 1;
    for (size_t i = 0; i < axes; ++i) {
      const math::WindowAxis& window = windows[math::kSpatialAxes - axes + i];
      inputs[i] = window.Inputs(pooling, output[2 + i]);
      shape[i] = inputs[i].count;
      count *= pooling == Pooling::kAverage ? window.PaddedTaps(output[2 + i])
                                            : shape[i];
    }
    int64_t sum = 0;
    int32_t largest = math::BoundsOf(x.dtype).lowest;
    Place tap;
    Place input = output;
    for (Walk taps(tap, std::span(shape).first(axes)); taps; ++taps) {
      for (size_t i = 0; i < axes; ++i) {
        input[2 + i] = inputs[i].first + tap[i] * inputs[i].step;
      }
      const int32_t value = GetQuantized(x, input);
      sum += value;
      largest = std::max(largest, value);
    }
    SetQuantized(y, output,
                 pooling == Pooling::kMax
                     ? largest
                     : static_cast<int32_t>(math::RoundedAverage(sum, count)));
  }
  return {};
}

}  // namespace memplan::reference
