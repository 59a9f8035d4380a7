#include "runtime/cpu/conv/byte_filter.h"

#include <bit>
#include <cstring>

#include "runtime/math/attributes.h"

namespace memplan::cpu {
namespace {

static_assert(std::endian::native == std::endian::little);

// A byte's two signed nibbles as two bytes.
uint16_t WidenNibbles(uint16_t x) {
  x = (x | x << 4) & 0x0f0f;
  return x | (x & 0x0808) * 0x1e;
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

// Terms of one column's stretch, which begins at `offset`.
void ByteFilter::ReadTerms(int64_t offset, const Taps& taps, Interval terms,
                           std::byte* to) const {
  const int64_t step = taps.space.inner_strides()[1];
  const int64_t elements = halved_ ? inputs_ / 2 : inputs_;
  const bool adjacent = !packed_ && (input_stride_ == 1 || elements == 1) &&
                        (taps.joined == 1 || step == elements);
  if (adjacent && !halved_) {
    std::memcpy(to, data_ + offset + terms.begin, terms.size());
    return;
  }
  if (adjacent) {
    const auto* from =
        reinterpret_cast<uint8_t*>(data_) + offset + terms.begin / 2;
    auto* const pairs = reinterpret_cast<uint16_t*>(to);
    const int64_t count = terms.size() / 2;
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) pairs[i] = WidenNibbles(from[i]);
    return;
  }
  offset += terms.begin / inputs_ * step;
  for (int64_t k = 0, input = terms.begin % inputs_; k < terms.size(); ++k) {
    const int64_t at = offset + (halved_ ? input / 2 : input) * input_stride_;
    to[k] = data_[packed_ ? packed_->PackedOffset(at) : at];
    if (halved_) {
      to[k] = static_cast<std::byte>(
          WidenNibbles(std::to_integer<uint8_t>(to[k])) >> input % 2 * 8);
    }
    if (++input < inputs_) continue;
    input = 0;
    offset += step;
  }
}

// Into a panel's rows. Each column's last word ends in zeros.
void ByteFilter::CopyStretch(Interval channels, int64_t tap, const Taps& taps,
                             std::byte* rows) const {
  constexpr int64_t kWords = 64;
  alignas(64) uint16_t block[kPanelWidth][kWords * 2];
  const int64_t width = channels.size();
  const int64_t count = taps.joined * inputs_;
  for (int64_t first = 0; first < count; first += sizeof(block[0])) {
    const Interval terms{first,
                         std::min<int64_t>(first + sizeof(block[0]), count)};
    const int64_t words = DivideUp(terms.size(), kPanelWordBytes);
    for (int64_t j = 0; j < width; ++j) {
      block[j][2 * words - 2] = block[j][2 * words - 1] = 0;
      ReadTerms(OffsetOf(channels.begin + j) + tap, taps, terms,
                reinterpret_cast<std::byte*>(block[j]));
    }
    CopySheet({{reinterpret_cast<std::byte*>(block), DType::kI32, kWords}, 1},
              {words, width}, {{rows + first * width, DType::kI32, 1}, width});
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
    if (!columnwise_) {
      CopyStretch(channels, tap, taps, row);
    } else if (transposed_) {
      for (int64_t j = 0; j < width; ++j)
        row[j] = data_[OffsetOf(channels.begin + j) + tap];
    } else {
      CopyRow(
          {data_ + OffsetOf(channels.begin) + tap, DType::kI8, output_stride_},
          width, {row, DType::kI8, 1});
      RepeatAbreast(row, width);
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
