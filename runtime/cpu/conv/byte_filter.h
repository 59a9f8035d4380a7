// An integer convolution's weight, as panels and stretches for the kernels.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>

#include "runtime/cpu/conv/staging.h"

namespace memplan::cpu {

// The taps of one staged region.
struct Taps {
  // Bytes in the staged image, and elements in the weight.
  IndexSpace<2> space;
  Offsets<2> first;
  // The neighbours that make one stretch.
  int64_t joined = 1;
  std::span<const Stretch> stretches;
};

class ByteFilter {
 public:
  explicit ByteFilter(const Call& call);

  // Whether each column reads a channel of its own, which has `repeats`
  // columns. All outputs then make one section. Otherwise each group does.
  bool columnwise() const { return columnwise_; }
  int64_t repeats() const { return columnwise_ ? outputs_ : 1; }
  int64_t sections() const { return columnwise_ ? 1 : groups_; }
  // Of a group.
  int64_t inputs() const { return inputs_; }
  int64_t taps() const { return taps_; }
  // Of one column, at most.
  int64_t words() const { return taps_ * DivideUp(inputs_, kPanelWordBytes); }
  // Of a section, and of each of its panels but the last.
  int64_t columns() const { return outputs_ * groups_ / sections(); }
  int64_t width() const { return width_; }

  // A columnwise one with few channels fills its panel with so many neighbours
  // in a line, which then count as one row.
  int64_t abreast() const { return abreast_; }
  // Gives each of them the values of the first.
  template <typename T>
  void RepeatAbreast(T* values, int64_t channels) const {
    for (int64_t i = channels; i < channels * abreast_; i *= 2) {
      std::copy_n(values, i, values + i);
    }
  }

  // The room that PanelOf needs.
  int64_t CopiedWords() const;

  // `room` has a stretch for each tap.
  Taps TapsOf(const Region& region, const StagedRegion& staged,
              Stretch* room) const;
  // Of some of y's channels: where it lies, or else a copy in `room`.
  Panel PanelOf(Interval channels, const Taps& taps, std::byte* room) const;
  // What the next panel is read from.
  Upcoming After(const Panel& panel) const;
  // A panel whose weights are all 1: as wide if columnwise, and else of one
  // column. `room` has words() words and kPanelWidth bytes.
  Panel Ones(int64_t width, const Taps& taps, std::byte* room) const;

 private:
  int64_t OffsetOf(int64_t channel) const;
  void ReadTerms(int64_t offset, const Taps& taps, Interval terms,
                 std::byte* to) const;
  void CopyStretch(Interval channels, int64_t tap, const Taps& taps,
                   std::byte* rows) const;

  std::byte* data_;
  bool halved_;
  bool transposed_;
  std::optional<PanelLayout> packed_;
  int64_t groups_;
  int64_t inputs_;
  int64_t outputs_;
  int64_t taps_;
  int64_t input_stride_;
  int64_t output_stride_;
  math::SpatialStrides tap_strides_;
  bool columnwise_;
  bool in_place_;
  int64_t width_ = kPanelWidth;
  int64_t abreast_ = 1;
};

}  // namespace memplan::cpu
