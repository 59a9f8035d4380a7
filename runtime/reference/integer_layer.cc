#include "runtime/reference/integer_layer.h"

#include "runtime/reference/dsp.h"

namespace memplan::reference {

Requantizer::Requantizer(const Call& call)
    : multipliers(call.operands[IntegerConvOp::kMultipliers]),
      shifts(call.operands[IntegerConvOp::kShifts]),
      store(*call.attributes, call.operands[IntegerConvOp::kY].dtype) {}

[[gnu::noinline]] void Requantizer::Store(int64_t sum, ptrdiff_t channel,
                                          std::byte* y) const {
  store(sum, multipliers[channel], shifts[channel], y);
}

ByteLayer::ByteLayer(const Call& call)
    : results_(call), biases_(call.operands[IntegerConvOp::kBias]) {
  const TensorRef& x = call.operands[IntegerConvOp::kX];
  const TensorRef& weight = call.operands[IntegerConvOp::kWeight];
  const TensorRef& y = call.operands[IntegerConvOp::kY];
  const auto width = static_cast<ptrdiff_t>(ElementBytes(y.dtype));
  const int64_t* strides = call.attributes->strides()->data();
  const int64_t* dilations = call.attributes->dilations()->data();
  const int64_t* pads = call.attributes->pads_before()->data();
  for (size_t axis = 2; axis < x.rank(); ++axis) {
    (axis + 1 == x.rank() ? columns : rows) = {
        static_cast<int32_t>(x.shape[axis]),
        static_cast<int32_t>(y.shape[axis]),
        static_cast<int32_t>(weight.shape[axis]),
        static_cast<int32_t>(strides[axis - 2]),
        static_cast<int32_t>(dilations[axis - 2]),
        static_cast<int32_t>(pads[axis - 2]),
        StepOf(x, axis),
        StepOf(weight, axis),
        StepOf(y, axis) * width};
  }
  is_usual_ = width == 1 && results_.store.rounding == Rounding::kTwice;
  y_channel_step_ = StepOf(y, 1) * width;
  x_sample_step_ = StepOf(x, 0);
  y_sample_step_ = StepOf(y, 0) * width;
  x_ = x.data;
  y_ = y.data;
  places_left_ = static_cast<size_t>(y.shape[0]) * rows.output * columns.output;
}

bool ByteLayer::NextPlaces() {
  if (places_left_ == 0) return false;
  // Evenly, since a place alone costs almost twice as much.
  places = static_cast<int>(places_left_ /
                            ((places_left_ + kMostPlaces - 1) / kMostPlaces));
  places_left_ -= places;
  for (int p = 0; p < places; ++p, ++column_) {
    if (column_ == columns.output) {
      column_ = 0;
      if (++row_ == rows.output) {
        row_ = 0;
        x_ += x_sample_step_;
        y_ += y_sample_step_;
      }
    }
    corners[p] = {x_, row_ * rows.stride - rows.pad,
                  column_ * columns.stride - columns.pad};
    targets_[p] = y_ + row_ * rows.y_step + column_ * columns.y_step;
  }
  return true;
}

// For a multiplier that is not negative and a right shift of 2 or more,
// ScaleTwice is one product:
//
//   (sum * multiplier + (sum < 0 ? -1 : 1) * 2^30 + 2^(30 + shift))
//       >> (31 + shift)
void ByteLayer::Finish(const uint32_t* sums, ptrdiff_t first,
                       ptrdiff_t count) const {
  const auto [lowest, highest] = results_.store.bounds;
  const int32_t zero_point = results_.store.zero_point;
  std::byte* const* const end = targets_ + places;
  for (ptrdiff_t channel = first; channel < first + count; ++channel) {
    const auto bias = static_cast<uint32_t>(biases_[channel]);
    const int32_t multiplier = results_.multipliers[channel];
    const int32_t shift = -results_.shifts[channel];
    const ptrdiff_t offset = channel * y_channel_step_;
    std::byte* const* target = targets_;
    if (!is_usual_ || multiplier < 0 || shift < 2 || shift > -kLeastShift) {
      do {
        results_.Store(static_cast<int32_t>(*sums++ + bias), channel,
                       *target + offset);
      } while (++target != end);
      continue;
    }
    const auto excess = static_cast<uint32_t>(255 - (highest - lowest));
    const uint32_t origin = lowest - excess;
    do {
      const auto sum = static_cast<int32_t>(*sums++ + bias);
      const uint32_t low = (sum & 0x80000000U) | 1U << 30;
      const int32_t high = (1 << (shift - 2)) + (sum >> 31);
      const int32_t scaled =
          dsp::HighWord(sum, multiplier, high, low) >> (shift - 1);
      (*target)[offset] = static_cast<std::byte>(
          dsp::AddToByte(scaled + (zero_point - lowest), excess) + origin);
    } while (++target != end);
  }
}

}  // namespace memplan::reference
