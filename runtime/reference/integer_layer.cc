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
  writes_bytes_ = width == 1;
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
  // A byte saturates at `highest` if `excess` is added, and wraps into place.
  const int32_t above_lowest =
      writes_bytes_ ? results_.store.zero_point - lowest : 0;
  const uint32_t excess = 255U - (static_cast<uint32_t>(highest) - lowest);
  const uint32_t origin = lowest - excess;
  const bool rounds_twice =
      writes_bytes_ && results_.store.rounding == Rounding::kTwice;
  std::byte* const* const end = targets_ + places;
  for (ptrdiff_t channel = first; channel < first + count; ++channel) {
    const auto bias = static_cast<uint32_t>(biases_[channel]);
    const int32_t multiplier = results_.multipliers[channel];
    const int32_t shift = -results_.shifts[channel];
    const ptrdiff_t offset = channel * y_channel_step_;
    std::byte* const* target = targets_;
    const auto next_sum = [&] { return static_cast<int32_t>(*sums++ + bias); };
    const auto put = [&](int32_t scaled) {
      (*target)[offset] = static_cast<std::byte>(
          dsp::AddToByte(scaled + above_lowest, excess) + origin);
    };
    if (rounds_twice && multiplier >= 0 && shift >= 2 &&
        shift <= -kLeastShift) {
      do {
        const int32_t sum = next_sum();
        const uint32_t low = (sum & 0x80000000U) | 1U << 30;
        const int32_t high = (1 << (shift - 2)) + (sum >> 31);
        put(dsp::HighWord(sum, multiplier, high, low) >> (shift - 1));
      } while (++target != end);
    } else if (writes_bytes_ && results_.store.rounding == Rounding::kFloat) {
      const float scale = ScaleAsFloat(multiplier, -shift);
      do {
        put(RoundToEven(static_cast<float>(next_sum()) * scale));
      } while (++target != end);
    } else {
      do {
        results_.Store(next_sum(), channel, *target + offset);
      } while (++target != end);
    }
  }
}

}  // namespace memplan::reference
