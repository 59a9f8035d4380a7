// kIntegerConv, for every type and layout.

#include "runtime/math/attributes.h"
#include "runtime/math/image.h"
#include "runtime/math/quantized.h"
#include "runtime/reference/elements.h"
#include "runtime/reference/kernels.h"

namespace memplan::reference {

Status IntegerConv(const Call& call) {
  using enum IntegerConvOp::Operand;
  const auto o = call.operands;
  const fb::Attributes& attributes = *call.attributes;
  const TensorRef& x = o[kX];
  const TensorRef& weight = o[kWeight];
  const TensorRef& y = o[kY];
  const math::Windows windows = math::ConvWindowsOf(call);
  const bool transposed = attributes.transposed();
  const bool halved = weight.dtype == DType::kI4x2;
  // Of one group.
  const int64_t inputs = x.shape[1] / attributes.groups();
  const int64_t outputs = y.shape[1] / attributes.groups();
  const auto panels = math::PanelsOf(call);
  const int32_t offset = attributes.input_offset();
  const int32_t padding = attributes.padding();
  const int64_t x_step = math::StrideOf(x, 1);
  const int64_t weight_step = math::StrideOf(weight, transposed ? 0 : 1);
  const auto* weights = reinterpret_cast<const int8_t*>(weight.data);
  const math::SumStore store(attributes, y.dtype);
  const DType x_type = x.dtype;
  Place output;
  for (Walk walk(output, y.shape); walk; ++walk) {
    const Place channel = {output[1]};
    const int64_t group = output[1] / outputs;
    const auto zero = Get<int64_t>(o[kWeightZeros], channel);
    Place input = {output[0], group * inputs};
    Place tap = {transposed ? input[1] : output[1],
                 transposed ? output[1] - group * outputs : 0};
    auto total = static_cast<uint64_t>(Get<int64_t>(o[kBias], channel));
    for (Walk taps(tap, weight.shape, AxesFrom(2)); taps && inputs > 0;
         ++taps) {
      bool inside = true;
      for (size_t axis = 2; axis < x.rank(); ++axis) {
        const math::TapPairs pairs =
            windows[math::kSpatialAxes + axis - x.rank()].Pairs(
                tap[axis], {output[axis], output[axis] + 1}, transposed);
        inside = inside && pairs.count > 0;
        input[axis] = pairs.input;
      }
      if (!inside && transposed) continue;
      const std::byte* line = inside ? Address(x, input) : nullptr;
      const int64_t first = Address(weight, tap) - weight.data;
      for (int64_t i = 0; i < inputs; ++i) {
        const int64_t place = first + (halved ? i / 2 : i) * weight_step;
        int8_t w = weights[panels ? panels->PackedOffset(place) : place];
        if (halved) w = static_cast<int8_t>(i % 2 == 0 ? w << 4 : w) >> 4;
        const int32_t value =
            inside ? math::LoadQuantized(x_type, line, i * x_step) : padding;
        total += static_cast<uint64_t>((value - offset) * (w - zero));
      }
    }
    const int64_t sum = x_type == DType::kI16 ? static_cast<int64_t>(total)
                                              : static_cast<int32_t>(total);
    const auto multiplier =
        static_cast<int32_t>(Get<int64_t>(o[kMultipliers], channel));
    const auto shift = static_cast<int32_t>(Get<int64_t>(o[kShifts], channel));
    store(sum, multiplier, shift, Address(y, output));
  }
  return {};
}

}  // namespace memplan::reference
