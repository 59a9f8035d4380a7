#include "runtime/cpu/conv/planar.h"

#include <algorithm>
#include <array>
#include <span>
#include <type_traits>

#include "runtime/cpu/epilogue.h"
#include "runtime/math/image.h"

namespace memplan::cpu {
namespace {

constexpr int64_t kPlanesTogether = 16;

struct ConvGeometry {
  math::Windows windows;
  math::SpatialStrides x_strides;
  bool transposed = false;
  // Whether each channel of x is one array.
  bool dense_planes = false;
};

// What one tap of a convolution's filter reads for a tile of output positions.
// It is the same for every channel, so it is worked out once for many.
class Tap {
 public:
  // `tap` and `positions` count in C order. At most kTileColumns positions.
  Tap(const ConvGeometry& geometry, int64_t tap, Interval positions) {
    const auto& [depth, height, width] = geometry.windows;
    const math::SpatialStrides& strides = geometry.x_strides;
    const bool transposed = geometry.transposed;
    position_step_ = transposed ? width.stride : 1;
    offset_step_ = strides[2] * (transposed ? 1 : width.stride);
    const bool may_merge =
        geometry.dense_planes && position_step_ == 1 && offset_step_ == 1;
    keep_.fill(1);

    const int64_t width_tap = TakeDigit(tap, width.taps);
    const int64_t height_tap = TakeDigit(tap, height.taps);
    int64_t d = positions.begin;
    int64_t w = TakeDigit(d, width.output);
    int64_t h = TakeDigit(d, height.output);
    for (int64_t done = 0; done < positions.size(); w = 0) {
      const int64_t count = std::min(width.output - w, positions.size() - done);
      const auto layer = depth.Pairs(tap, {d, d + 1}, transposed);
      const auto row = height.Pairs(height_tap, {h, h + 1}, transposed);
      const auto pairs = width.Pairs(width_tap, {w, w + count}, transposed);
      if (layer.count > 0 && row.count > 0 && pairs.count > 0) {
        Add({.position = done + pairs.output - w,
             .offset = layer.input * strides[0] + row.input * strides[1] +
                       pairs.input * strides[2],
             .count = pairs.count},
            may_merge);
      }
      done += count;
      if (++h == height.output) {
        h = 0;
        ++d;
      }
    }
  }

  // sums[p] += weight * (what position p reads from the channel at `plane`).
  template <typename T>
  void Accumulate(const Row& plane, T weight, T* sums) const {
    for (const Stretch& stretch : std::span(stretches_).first(stretch_count_)) {
      alignas(64) T block[kTileColumns];
      const T* x =
          Read({plane.data + stretch.offset * ElementBytes(plane.dtype),
                plane.dtype, offset_step_},
               stretch.count, block);
      T* y = sums + stretch.position;
      const int32_t* keep = &keep_[stretch.position];
      if constexpr (std::is_same_v<T, float>) {
        if (position_step_ == 1) {
          Gemm().add_kept(weight, x, keep, stretch.count, y);
          continue;
        }
      }
      for (int64_t i = 0; i < stretch.count; ++i) {
        if (keep[i] != 0) y[i * position_step_] += weight * x[i];
      }
    }
  }

 private:
  // Evenly spaced positions that read evenly spaced inputs.
  struct Stretch {
    int64_t position;
    int64_t offset;
    int64_t count;
  };

  void Add(Stretch stretch, bool may_merge) {
    if (may_merge && stretch_count_ > 0) {
      Stretch& last = stretches_[stretch_count_ - 1];
      if (stretch.position - last.position == stretch.offset - last.offset) {
        std::fill(keep_.begin() + last.position + last.count,
                  keep_.begin() + stretch.position, 0);
        last.count = stretch.position + stretch.count - last.position;
        return;
      }
    }
    stretches_[stretch_count_++] = stretch;
  }

  int64_t position_step_;
  int64_t offset_step_;
  int64_t stretch_count_ = 0;
  std::array<Stretch, kTileColumns> stretches_;
  // Zero for positions within a stretch that read padding. Rows of small images
  // are too short for vectors, so stretches run on across their ends.
  alignas(64) std::array<int32_t, kTileColumns> keep_;
};

template <typename T>
class PlanarConv {
 public:
  explicit PlanarConv(const Call& call)
      : x_(call.operands[ConvOp::kX]),
        weight_(call.operands[ConvOp::kWeight]),
        y_(call.operands[ConvOp::kY]),
        epilogue_(call, 1),
        y_plane_(SpaceOf<2>({&y_, epilogue_.addend()}, 2, y_.rank())),
        window_(SpaceOf<1>({&weight_}, 2, weight_.rank())),
        geometry_{.windows = math::ConvWindowsOf(call),
                  .x_strides = math::SpatialStridesOf(x_),
                  .transposed = call.attributes->transposed(),
                  .dense_planes = IsContiguous(
                      {x_.dtype, x_.shape.subspan(2), x_.strides.subspan(2)})},
        multiplier_(y_.shape[1] / x_.shape[1]),
        channels_(y_.shape[1], kPlanesTogether),
        positions_(y_plane_.count, kTileColumns) {}

  ScratchSizes Scratch() const {
    return {.result = channels_.largest() * positions_.largest()};
  }

  void ConvolveAll(Context& context) const {
    ForEachTile<T>(context, Scratch(),
                   y_.shape[0] * channels_.count() * positions_.count(),
                   static_cast<double>(Scratch().result * window_.count),
                   [&](int64_t task, TileWorker<T>& worker) {
                     const Interval positions =
                         positions_[TakeDigit(task, positions_.count())];
                     const Interval channels =
                         channels_[TakeDigit(task, channels_.count())];
                     SumTaps(task, channels, positions, worker.result());
                     Finish(task, channels, positions, worker.result());
                   });
  }

 private:
  void SumTaps(int64_t image, Interval channels, Interval positions,
               T* sums) const {
    std::array<int64_t, kPlanesTogether> planes;
    std::array<int64_t, kPlanesTogether> filters;
    for (int64_t i = 0; i < channels.size(); ++i) {
      const int64_t channel = channels.begin + i;
      const int64_t input = channel / multiplier_;
      planes[i] = image * StrideOf(x_, 0) + input * StrideOf(x_, 1);
      filters[i] = geometry_.transposed
                       ? input * StrideOf(weight_, 0) +
                             channel % multiplier_ * StrideOf(weight_, 1)
                       : channel * StrideOf(weight_, 0);
    }
    std::fill_n(sums, channels.size() * positions.size(), 0);
    for (int64_t place = 0; place < window_.count; ++place) {
      const Tap tap(geometry_, place, positions);
      const int64_t offset = window_.At(place)[0];
      for (int64_t i = 0; i < channels.size(); ++i) {
        tap.Accumulate(
            RowOf(x_, planes[i], 1),
            math::Load<T>(weight_.dtype, weight_.data, filters[i] + offset),
            sums + i * positions.size());
      }
    }
  }

  void Finish(int64_t image, Interval channels, Interval positions,
              T* sums) const {
    ForEachRun(y_plane_, {}, positions.begin, positions.end, [&](auto& run) {
      const auto matrix = [&](const TensorRef* tensor, size_t axis,
                              int64_t offset, int64_t step) {
        if (tensor == nullptr) return Matrix{};
        const int64_t pitch = StrideOf(*tensor, axis);
        if (axis == 1) offset += image * StrideOf(*tensor, 0);
        return Matrix{RowOf(*tensor, offset + channels.begin * pitch, 1).data,
                      tensor->dtype,
                      channels.size(),
                      run.count,
                      pitch,
                      step};
      };
      const int64_t first = run.index - positions.begin;
      epilogue_.FinishStaged(
          Matrix::Dense(sums, channels.size(), positions.size())
              .Columns({first, first + run.count}),
          {matrix(&y_, 1, run.offsets[0], run.strides[0]),
           matrix(epilogue_.bias(), 0, 0, 0),
           matrix(epilogue_.addend(), 1, run.offsets[1], run.strides[1])});
    });
  }

  const TensorRef& x_;
  const TensorRef& weight_;
  const TensorRef& y_;
  Epilogue<T> epilogue_;
  // Of y and the addend.
  IndexSpace<2> y_plane_;
  IndexSpace<1> window_;
  ConvGeometry geometry_;
  int64_t multiplier_;
  Tiling channels_;
  Tiling positions_;
};

}  // namespace

template <typename T>
ScratchSizes PlanarScratch(const Call& call) {
  return PlanarConv<T>(call).Scratch();
}

template <typename T>
void ConvolvePlanes(const Call& call, Context& context) {
  PlanarConv<T>(call).ConvolveAll(context);
}

template ScratchSizes PlanarScratch<float>(const Call&);
template ScratchSizes PlanarScratch<double>(const Call&);
template void ConvolvePlanes<float>(const Call&, Context&);
template void ConvolvePlanes<double>(const Call&, Context&);

}  // namespace memplan::cpu
