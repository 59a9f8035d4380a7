#include "runtime/cpu/conv/byte_filter.h"

#include <bit>
#include <cstring>
#include <utility>

#include "runtime/math/attributes.h"

namespace memplan::cpu {
namespace {

static_assert(std::endian::native == std::endian::little);

// Four signed nibbles as four bytes.
uint32_t WidenNibbles(uint32_t x) {
  x = (x | x << 8) & 0x00ff00ff;
  x = (x | x << 4) & 0x0f0f0f0f;
  return x | (x & 0x08080808) * 0x1e;
}

template <typename T>
T Unaligned(const std::byte* from) {
  T value;
  std::memcpy(&value, from, sizeof(value));
  return value;
}

}  // namespace

ByteFilter::ByteFilter(const Call& call)
    : transposed_(call.attributes->transposed()),
      packed_(math::PanelsOf(call)),
      groups_(call.attributes->groups()) {
  // With more outputs for each input, a product has enough to reuse.
  constexpr int64_t kMostRepeats = 8;
  // A copied panel is narrower if that keeps it in the first-level cache.
  constexpr int64_t kCachedWords = 8192;
  constexpr int64_t kLeastWidth = 16;
  // Then a panel's worth of windows is sure to fit what is staged.
  constexpr int64_t kMostAbreastTaps = 128;
  const TensorRef& weight = call.operands[IntegerConvOp::kWeight];
  data_ = weight.data;
  halved_ = weight.dtype == DType::kI4x2;
  inputs_ = call.operands[IntegerConvOp::kX].shape[1] / groups_;
  outputs_ = call.operands[IntegerConvOp::kY].shape[1] / groups_;
  taps_ = ElementCount(weight.shape.subspan(2));
  input_stride_ = StrideOf(weight, transposed_ ? 0 : 1);
  output_stride_ = StrideOf(weight, transposed_ ? 1 : 0);
  tap_strides_ = math::SpatialStridesOf(weight);
  columnwise_ =
      inputs_ == 1 && groups_ > 1 && outputs_ <= kMostRepeats && !packed_;
  if (columnwise_) {
    in_place_ =
        transposed_ ? outputs_ == 1 && input_stride_ == 1 : output_stride_ == 1;
    width_ -= kPanelWidth % outputs_;
    const TensorRef& y = call.operands[IntegerConvOp::kY];
    const int64_t channels = y.shape[1];
    if (!transposed_ && taps_ <= kMostAbreastTaps &&
        kPanelWidth % channels == 0 &&
        AsSpan(call.attributes->strides()).back() == 1 && y.strides[1] == 1 &&
        y.strides.back() == channels &&
        call.operands[IntegerConvOp::kX].dtype != DType::kI16 &&
        y.shape.back() * channels % kPanelWidth == 0) {
      abreast_ = kPanelWidth / channels;
      in_place_ &= abreast_ == 1;
    }
    return;
  }
  in_place_ = packed_ && input_stride_ == 1 && inputs_ % kPanelWordBytes == 0;
  while (!in_place_ && width_ > kLeastWidth && width_ * words() > kCachedWords)
    width_ /= 2;
}

int64_t ByteFilter::CopiedWords() const {
  if (in_place_) return 0;
  return columnwise_ ? taps_ * kPanelWidth / kPanelWordBytes
                     : words() * std::min(width_, outputs_);
}

Taps ByteFilter::TapsOf(const Region& region, const StagedRegion& staged,
                        Stretch* room) const {
  Taps taps;
  for (int axis = 1; axis < kBoxAxes; ++axis) {
    const math::Progression& along = region[axis].taps;
    if (along.count == 0) return {};
    const int64_t stride = tap_strides_[axis - 1];
    taps.first[1] += along.first * stride;
    taps.space.Append(along.count,
                      {{staged.tap_step(axis), along.step * stride}});
  }
  const Offsets<2> step = taps.space.inner_strides();
  if (!columnwise_ && step[0] == inputs_ && (!in_place_ || step[1] == inputs_))
    taps.joined = taps.space.shape[taps.space.rank - 1];
  const int64_t words = DivideUp(taps.joined * inputs_, kPanelWordBytes);
  const int64_t unit = columnwise_ ? 1 : kPanelWordBytes;
  int64_t count = 0;
  ForEachRun(taps.space, taps.first, [&](const Run<2>& run) {
    // A long line comes in several runs.
    for (int64_t i = count * taps.joined - run.index; i < run.count;
         i += taps.joined, ++count) {
      const int64_t first =
          in_place_ ? (run.offsets[1] + i * step[1]) / unit : count * words;
      room[count] = {run.offsets[0] + i * step[0], static_cast<int32_t>(first),
                     static_cast<int32_t>(words)};
    }
  });
  taps.stretches = {room, static_cast<size_t>(count)};
  return taps;
}

int64_t ByteFilter::OffsetOf(int64_t channel) const {
  if (!transposed_) return channel * output_stride_;
  return channel / outputs_ * inputs_ * input_stride_ +
         channel % outputs_ * output_stride_;
}

int8_t ByteFilter::Element(int64_t offset, int64_t input) const {
  offset += (halved_ ? input / 2 : input) * input_stride_;
  const auto byte = std::to_integer<uint32_t>(
      data_[packed_ ? packed_->PackedOffset(offset) : offset]);
  return static_cast<int8_t>(halved_ ? WidenNibbles(byte) >> input % 2 * 8
                                     : byte);
}

// Of one column. Its words lie `pitch` bytes apart, and the last ends in zeros.
void ByteFilter::CopyStretch(int64_t offset, const Taps& taps, std::byte* to,
                             int64_t pitch) const {
  const int64_t count = taps.joined * inputs_;
  const int64_t step = taps.space.inner_strides()[1];
  const std::byte* const from = data_ + offset;
  const auto put = [&](uint32_t word) {
    std::memcpy(to, &word, sizeof(word));
    to += pitch;
  };
  const bool adjacent =
      !packed_ && count >= kPanelWordBytes &&
      (input_stride_ == 1 || inputs_ == (halved_ ? 2 : 1)) &&
      (taps.joined == 1 || step == (halved_ ? inputs_ / 2 : inputs_));
  const int64_t whole = count / 4;
  if (adjacent && halved_) {
    for (int64_t k = 0; k < whole; ++k)
      put(WidenNibbles(Unaligned<uint16_t>(from + 2 * k)));
    if (count % 4 != 0) put(WidenNibbles(Unaligned<uint8_t>(from + 2 * whole)));
    return;
  }
  if (adjacent) {
    for (int64_t k = 0; k < whole; ++k) put(Unaligned<uint32_t>(from + 4 * k));
    if (count % 4 != 0)
      put(Unaligned<uint32_t>(from + count - 4) >> (32 - count % 4 * 8));
    return;
  }
  uint32_t word = 0;
  for (int64_t k = 0, input = 0; k < count; ++k) {
    word |= uint32_t{static_cast<uint8_t>(Element(offset, input))} << k % 4 * 8;
    if (k % 4 == 3 || k + 1 == count) put(std::exchange(word, 0));
    if (++input < inputs_) continue;
    input = 0;
    offset += step;
  }
}

Panel ByteFilter::PanelOf(Interval channels, const Taps& taps,
                          std::byte* room) const {
  const int64_t width = channels.size();
  if (in_place_)
    return {data_ + OffsetOf(channels.begin), columnwise_ ? 1 : width, width};
  const int64_t pitch = columnwise_ ? kPanelWidth : width * kPanelWordBytes;
  for (int64_t i = 0; i < std::ssize(taps.stretches); ++i) {
    const int64_t tap = taps.first[1] + taps.space.At(i * taps.joined)[1];
    std::byte* const row = room + taps.stretches[i].first * pitch;
    if (columnwise_ && !transposed_) {
      CopyRow(
          {data_ + OffsetOf(channels.begin) + tap, DType::kI8, output_stride_},
          width, {row, DType::kI8, 1});
      RepeatAbreast(row, width);
      continue;
    }
    for (int64_t j = 0; j < width; ++j) {
      const int64_t offset = OffsetOf(channels.begin + j) + tap;
      if (columnwise_) {
        row[j] = data_[offset];
      } else {
        CopyStretch(offset, taps, row + j * kPanelWordBytes, pitch);
      }
    }
  }
  return {room, columnwise_ ? pitch : width, width * abreast_};
}

Upcoming ByteFilter::After(const Panel& panel) const {
  if (!in_place_ || columnwise_) return {};
  const int64_t bytes = panel.width * taps_ * inputs_;
  return {reinterpret_cast<uintptr_t>(panel.data) + bytes, bytes};
}

Panel ByteFilter::Ones(int64_t width, const Taps& taps, std::byte* room) const {
  if (columnwise_) {
    std::memset(room, 1, kPanelWidth);
    return {room, 0, width};
  }
  for (const Stretch& stretch : taps.stretches) {
    std::byte* const words = room + stretch.first * kPanelWordBytes;
    std::memset(words, 0, stretch.count * kPanelWordBytes);
    std::memset(words, 1, taps.joined * inputs_);
  }
  return {room, 1, 1};
}

}  // namespace memplan::cpu
