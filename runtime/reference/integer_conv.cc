// kIntegerConv, for every type and layout.

#include "runtime/math/attributes.h"
#include "runtime/math/image.h"
#include "runtime/reference/elements.h"
#include "runtime/reference/integer_layer.h"
#include "runtime/reference/kernels.h"

namespace memplan::reference {
namespace {

// Sums the products of one tap, over a group's input channels.
class TapSummer {
 public:
  explicit TapSummer(const Call& call)
      : x_(call.operands[IntegerConvOp::kX]),
        weight_(call.operands[IntegerConvOp::kWeight]),
        panels_(math::PanelsOf(call)),
        count_(x_.shape[1] / call.attributes->groups()),
        x_step_(static_cast<ptrdiff_t>(math::StrideOf(x_, 1))),
        weight_step_(static_cast<ptrdiff_t>(
            math::StrideOf(weight_, call.attributes->transposed() ? 0 : 1))),
        offset_(call.attributes->input_offset()),
        padding_(call.attributes->padding()) {}

  int64_t count() const { return count_; }

  // Without `input`, the tap meets padding.
  uint64_t Sum(const Place* input, const Place& tap, int32_t zero) const {
    const std::byte* x = input != nullptr ? Address(x_, *input) : nullptr;
    const ptrdiff_t first = Address(weight_, tap) - weight_.data;
    uint64_t sum = 0;
    for (ptrdiff_t i = 0; i < static_cast<ptrdiff_t>(count_); ++i) {
      const int32_t value = x != nullptr
                                ? math::LoadQuantized(x_.dtype, x, i * x_step_)
                                : padding_;
      sum += static_cast<uint64_t>(int64_t{value - offset_} *
                                   (Weight(first, i) - zero));
    }
    return sum;
  }

 private:
  [[gnu::always_inline]] int32_t Weight(ptrdiff_t first,
                                        ptrdiff_t channel) const {
    const auto* weights = reinterpret_cast<const int8_t*>(weight_.data);
    if (weight_.dtype == DType::kI4x2) {
      const int8_t both = weights[first + channel / 2 * weight_step_];
      return static_cast<int8_t>(channel % 2 == 0 ? both << 4 : both) >> 4;
    }
    const ptrdiff_t place = first + channel * weight_step_;
    return weights[panels_ ? panels_->PackedOffset(place) : place];
  }

  const TensorRef& x_;
  const TensorRef& weight_;
  std::optional<PanelLayout> panels_;
  int64_t count_;
  ptrdiff_t x_step_;
  ptrdiff_t weight_step_;
  int32_t offset_;
  int32_t padding_;
};

}  // namespace

Status IntegerConv(const Call& call) {
  using enum IntegerConvOp::Operand;
  const auto o = call.operands;
  const math::Windows windows = math::ConvWindowsOf(call);
  const bool transposed = call.attributes->transposed();
  const TapSummer summer(call);
  const Requantizer results(call);
  const Channels<int8_t> zeros(o[kWeightZeros]);
  // Of one group.
  const int64_t outputs = o[kY].shape[1] / call.attributes->groups();
  Place output;
  for (Walk walk(output, o[kY].shape); walk; ++walk) {
    const auto channel = static_cast<ptrdiff_t>(output[1]);
    const int64_t group = channel / outputs;
    Place input = {output[0], group * summer.count()};
    Place tap = {transposed ? input[1] : channel,
                 transposed ? channel - group * outputs : 0};
    uint64_t sum = o[kBias].dtype == DType::kI64
                       ? Channels<int64_t>(o[kBias])[channel]
                       : Channels<int32_t>(o[kBias])[channel];
    for (Walk taps(tap, o[kWeight].shape, AxesFrom(2));
         taps && summer.count() > 0; ++taps) {
      const bool inside = FindInput(call, windows, tap, output, input);
      if (!inside && transposed) continue;
      sum += summer.Sum(inside ? &input : nullptr, tap, zeros[channel]);
    }
    results.Store(o[kX].dtype == DType::kI16 ? static_cast<int64_t>(sum)
                                             : static_cast<int32_t>(sum),
                  channel, Address(o[kY], output));
  }
  return {};
}

}  // namespace memplan::reference
