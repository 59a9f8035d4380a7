#include "runtime/cpu/conv/staging.h"

#include <cstring>

namespace memplan::cpu {

int64_t StagedRegion::PlacesFor(const math::WindowAxis& axis, bool transposed,
                                int64_t outputs) {
  return std::min(outputs * axis.taps,
                  (outputs - 1) * (transposed ? 1 : axis.stride) +
                      (axis.taps - 1) * axis.dilation + 1);
}

int64_t StagedRegion::OutputsIn(const math::WindowAxis& axis, bool transposed,
                                int64_t places) {
  return std::max(places / axis.taps,
                  DivideUp(places - (axis.taps - 1) * axis.dilation,
                           transposed ? 1 : axis.stride));
}

StagedRegion::StagedRegion(const math::Windows& windows, const Region& region,
                           int64_t pixel_bytes)
    : bytes_(pixel_bytes) {
  for (int i = kBoxAxes; i-- > 0;) {
    const AxisRegion& along = region[i];
    const int64_t outputs = along.outputs.count;
    const int64_t taps = i > 0 ? along.taps.count : 1;
    const int64_t reach = std::max<int64_t>(taps - 1, 0) * along.tap_step;
    const int64_t span =
        (outputs - 1) * along.output_step + std::abs(reach) + 1;
    const int64_t inputs = i > 0 ? windows[i - 1].input : INT64_MAX;
    Axis& axis = axes_[i];
    if (span <= outputs * taps) {
      const int64_t back = std::min<int64_t>(reach, 0);
      axis = {.run = {along.input + back, 1, span},
              .runs = 1,
              .run_step = 0,
              .inputs = inputs,
              .pitch = bytes_,
              .output_step = outputs > 1 ? along.output_step * bytes_ : 0,
              .tap_step = taps > 1 ? along.tap_step * bytes_ : 0};
      origin_ -= back * bytes_;
    } else {
      axis = {.run = {along.input, along.output_step, outputs},
              .runs = taps,
              .run_step = along.tap_step,
              .inputs = inputs,
              .pitch = bytes_,
              .output_step = bytes_,
              .tap_step = outputs * bytes_};
    }
    bytes_ *= axis.runs * axis.run.count;
  }
}

struct StagedRegion::Copier {
  const std::array<Axis, kBoxAxes>& axes;
  const ByteKernels& kernels;
  const BytePlane& x;
  int64_t channels;
  int64_t repeats;
  bool pads;

  void Pad(std::byte* to, int64_t bytes) const {
    if (pads && bytes > 0) std::memset(to, x.padding, bytes);
  }

  // Copies pixels that lie `step` apart.
  void CopyLine(std::byte* from, int64_t step, int64_t count,
                std::byte* to) const {
    const int64_t pitch = axes.back().pitch;
    const int64_t stride = x.image.channel_stride;
    const auto flip = [&](std::byte* source, int64_t source_pitch) {
      const int64_t width = channels * repeats;
      const bool joins = source_pitch == width && pitch == width;
      kernels.flip({reinterpret_cast<uint8_t*>(source), source_pitch},
                   joins ? Size{1, count * width} : Size{count, width}, x.flip,
                   {reinterpret_cast<uint8_t*>(to), pitch});
    };
    if (repeats == 1 && (stride == 1 || channels == 1))
      return flip(from + x.half, step);
    if (repeats == 1 && stride == 2 && x.image.dtype == DType::kI16) {
      return kernels.split({reinterpret_cast<uint16_t*>(from), step / 2},
                           {count, channels}, 8 * x.half, x.flip,
                           {reinterpret_cast<uint8_t*>(to), pitch});
    }
    for (int64_t i = 0; i < repeats; ++i) {
      CopySheet({{from + x.half, DType::kU8, stride}, step}, {count, channels},
                {{to + i, DType::kU8, repeats}, pitch});
    }
    if (x.flip != 0) flip(to, pitch);
  }

  template <int I>
  void Copy(int64_t offset, std::byte* to) const {
    const Axis& axis = axes[I];
    const auto [first, step, count] = axis.run;
    const int64_t stride = x.image.strides[I];
    for (int64_t run = 0; run < axis.runs; ++run, to += count * axis.pitch) {
      const int64_t start = first + run * axis.run_step;
      const Interval inside =
          math::StepsWithin(start, step, count, {0, axis.inputs});
      Pad(to, inside.begin * axis.pitch);
      Pad(to + inside.end * axis.pitch, (count - inside.end) * axis.pitch);
      for (int64_t i = inside.begin; i < inside.end; ++i) {
        const int64_t at = offset + (start + i * step) * stride;
        if constexpr (I + 1 < kBoxAxes) {
          Copy<I + 1>(at, to + i * axis.pitch);
        } else {
          CopyLine(x.image.data + at, inside.size() > 1 ? step * stride : 0,
                   inside.size(), to + i * axis.pitch);
          break;
        }
      }
    }
  }
};

void StagedRegion::Fill(const ByteKernels& kernels, const BytePlane& x,
                        int64_t channels, int64_t repeats, bool pads,
                        std::byte* to) const {
  if (bytes_ == 0) return;
  Copier{axes_, kernels, x, channels, repeats, pads}.Copy<0>(x.image.origin,
                                                             to);
}

}  // namespace memplan::cpu
