// The bytes that a region of an integer convolution reads, copied to scratch
// memory. There they have the channels last, the signedness that the kernels
// take, and their padding, so that every output has the same taps.
#pragma once

#include <array>
#include <cstdint>

#include "runtime/cpu/conv/regions.h"
#include "runtime/cpu/simd/byte_products.h"

namespace memplan::cpu {

// An image of i8 or u8: x itself, or one byte of each element of an i16.
struct BytePlane {
  // With strides in bytes.
  Image image;
  // Of an i16: 0 for the low byte, and 1 for the high one.
  int half = 0;
  // The bits that staging inverts.
  uint8_t flip = 0;
  // With that done.
  uint8_t padding = 0;
};

class StagedRegion {
 public:
  // The most places that so many outputs of one phase take along an axis.
  static int64_t PlacesFor(const math::WindowAxis& axis, bool transposed,
                           int64_t outputs);
  // The most outputs for so many places, which are at least the taps.
  static int64_t OutputsIn(const math::WindowAxis& axis, bool transposed,
                           int64_t places);

  StagedRegion(const math::Windows& windows, const Region& region,
               int64_t pixel_bytes);

  // In bytes: where the first output's first tap lies, and how that moves.
  int64_t origin() const { return origin_; }
  int64_t output_step(int axis) const { return axes_[axis].output_step; }
  int64_t tap_step(int axis) const { return axes_[axis].tap_step; }

  // Fills each pixel with `repeats` copies of each of the first `channels`.
  // The padding stays from the last time unless it `pads`.
  void Fill(const ByteKernels& kernels, const BytePlane& x, int64_t channels,
            int64_t repeats, bool pads, std::byte* to) const;

 private:
  // Either one run of all the inputs that the windows span, or, if that is
  // fewer, a run for each tap of the inputs that it meets.
  struct Axis {
    math::Progression run;
    int64_t runs;
    // From the first input of a run to that of the next.
    int64_t run_step;
    int64_t inputs;
    // Bytes.
    int64_t pitch;
    int64_t output_step;
    int64_t tap_step;
  };
  struct Copier;

  std::array<Axis, kBoxAxes> axes_;
  int64_t origin_ = 0;
  int64_t bytes_;
};

}  // namespace memplan::cpu
