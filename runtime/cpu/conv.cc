// kConv, a tile of output channels and positions at a time:
//
//   y[channels, positions] = weight[channels, taps] @ patches[taps, positions]
//
// where a tap is one input channel at one place of the window. Only a panel of
// the patches ever exists.

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>
#include <type_traits>

#include "runtime/cpu/fold.h"
#include "runtime/cpu/kernels.h"
#include "runtime/cpu/tile.h"
#include "runtime/cpu/vectorised.h"
#include "runtime/math/image.h"

namespace memplan::cpu {
namespace {

// A Step of zero stands for the steps given, and the others for an input step
// known to the compiler, with neighbouring positions.
template <bool Adds, int Step, typename Stored, typename T, typename Stretch>
MEMPLAN_VECTORISED void ReadStretches(std::span<const Stretch> stretches,
                                      int64_t position_step,
                                      int64_t offset_step, const int32_t* keep,
                                      const Stored* plane, T weight, T* sums) {
  const auto take = [=](T& to, Stored from, bool kept) {
    if constexpr (Adds) {
      const T product = weight * math::Cast<T>(from);
      to += kept ? product : 0;
    } else {
      to = kept ? math::Cast<T>(from) : 0;
    }
  };
  for (const Stretch& stretch : stretches) {
    const Stored* x = plane + stretch.offset;
    T* y = sums + stretch.position;
    const int64_t count = stretch.count;
    if constexpr (Step == 1) {
      const int32_t* kept = keep + stretch.position;
#pragma omp simd
      for (int64_t i = 0; i < count; ++i) take(y[i], x[i], kept[i] != 0);
    } else if constexpr (Step == 2) {
#pragma omp simd
      for (int64_t i = 0; i < count; ++i) take(y[i], x[2 * i], true);
    } else {
      for (int64_t i = 0; i < count; ++i) {
        take(y[i * position_step], x[i * offset_step], true);
      }
    }
  }
}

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
  // T is float or double.
  template <typename T>
  void Accumulate(const Row& plane, T weight, T* sums) const {
    Apply<true>(plane, weight, sums);
  }

  // values[p] = the same, unweighted. Those that read padding must be zero.
  template <typename T>
  void Gather(const Row& plane, T* values) const {
    Apply<false, T>(plane, 1, values);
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

  template <bool Adds, typename T>
  void Apply(const Row& plane, T weight, T* sums) const {
    const auto stretches = std::span(stretches_).first(stretch_count_);
    math::VisitFloat(plane.dtype, [&](auto zero) {
      using Stored = decltype(zero);
      auto read = ReadStretches<Adds, 0, Stored, T, Stretch>;
      if (position_step_ == 1 && offset_step_ == 1) {
        read = ReadStretches<Adds, 1, Stored, T, Stretch>;
      }
      if constexpr (std::is_same_v<Stored, T>) {
        if (position_step_ == 1 && offset_step_ == 2) {
          read = ReadStretches<Adds, 2, Stored, T, Stretch>;
        }
      }
      read(stretches, position_step_, offset_step_, keep_.data(),
           reinterpret_cast<const Stored*>(plane.data), weight, sums);
    });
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
class Convolver {
 public:
  explicit Convolver(const Call& call)
      : x_(call.operands[ConvOp::kX]),
        weight_(call.operands[ConvOp::kWeight]),
        bias_(call.operands[ConvOp::kBias]),
        y_(call.operands[ConvOp::kY]),
        x_plane_(SpaceOf<1>({&x_}, 2, x_.rank())),
        y_plane_(SpaceOf<1>({&y_}, 2, y_.rank())),
        window_(SpaceOf<1>({&weight_}, 2, weight_.rank())),
        geometry_{
            .windows = math::ConvWindowsOf(call),
            .x_strides = math::SpatialStridesOf(x_),
            .transposed = call.attributes->transposed(),
            .dense_planes = x_plane_.rank == 1 && x_plane_.strides[0][0] == 1},
        inputs_(x_.shape[1] / call.attributes->groups()),
        outputs_(y_.shape[1] / call.attributes->groups()),
        depthwise_(inputs_ == 1 && outputs_ <= kMaxMultiplier),
        sections_(depthwise_ ? 1 : call.attributes->groups()),
        filter_(FilterSpace()),
        sums_in_y_(y_.dtype == math::kDTypeOf<T> && y_plane_.rank == 1 &&
                   y_plane_.strides[0][0] == 1),
        copies_filters_(weight_.dtype != math::kDTypeOf<T> || filter_.rank > 1),
        grid_{{y_.shape[1] / sections_, MostRows()},
              {y_plane_.count, kTileColumns}} {}

  ScratchSizes Scratch() const {
    const int64_t panel = depthwise_ ? 0 : std::min(filter_.count, kTileDepth);
    const int64_t rows = grid_.rows.largest();
    return {.left = copies_filters_ ? rows * panel : 0,
            .right = PanelElements(panel, grid_.columns.largest()),
            .result = sums_in_y_ ? 0 : rows * grid_.columns.largest()};
  }

  void ConvolveAll(Context& context) {
    const ScratchSizes scratch = Scratch();
    const int64_t copies = y_.shape[0] * sections_;
    grid_.ShareAmong(context.threads(), copies);
    const int64_t rows = grid_.rows.largest() * (depthwise_ ? 8 : 1);
    ForEachTile<T>(context, scratch, copies * grid_.count(),
                   ProductCost(rows, grid_.columns.largest(), filter_.count),
                   [&](int64_t number, TileWorker<T>& worker) {
                     const Tile tile = TileAt(number);
                     const Matrix sums = SumsOf(tile, worker);
                     if (depthwise_) {
                       SumTaps(tile, sums);
                     } else {
                       MultiplyPatches(tile, sums, worker);
                       if (geometry_.transposed) RedoNans(tile, sums);
                     }
                     Finish(tile, sums);
                   });
  }

 private:
  // With one input to a group and so few outputs, GEMM has nothing to reuse.
  static constexpr int64_t kMaxMultiplier = 4;
  static constexpr int64_t kDepthwiseRows = 16;

  struct Tile {
    int64_t image;
    int64_t channel;  // The first, of y.
    int64_t channels;
    Interval positions;
  };

  IndexSpace<1> FilterSpace() const {
    IndexSpace<1> filter;
    filter.Append(inputs_, {{StrideOf(weight_, geometry_.transposed ? 0 : 1)}});
    for (size_t axis = 2; axis < weight_.rank(); ++axis) {
      AppendAxis<1>(filter, {&weight_}, axis);
    }
    return filter;
  }

  int64_t MostRows() const {
    if (depthwise_) return kDepthwiseRows;
    return sums_in_y_ && !copies_filters_ ? kTallTileRows : kTileRows;
  }

  Tile TileAt(int64_t number) const {
    const auto& [rows, columns] = grid_;
    const Interval channels = rows[TakeDigit(number, rows.count())];
    const Interval positions = columns[TakeDigit(number, columns.count())];
    const int64_t section = TakeDigit(number, sections_);
    return {number, section * outputs_ + channels.begin, channels.size(),
            positions};
  }

  int64_t OutputOffset(const Tile& tile) const {
    return tile.image * StrideOf(y_, 0) + tile.channel * StrideOf(y_, 1);
  }

  Matrix SumsOf(const Tile& tile, const TileWorker<T>& worker) const {
    Matrix sums =
        Matrix::Dense(worker.result(), tile.channels, tile.positions.size());
    if (sums_in_y_) {
      sums.data = RowOf(y_, OutputOffset(tile) + tile.positions.begin, 1).data;
      sums.row_stride = StrideOf(y_, 1);
    }
    return sums;
  }

  static T* ChannelOf(const Matrix& sums, int64_t channel) {
    return reinterpret_cast<T*>(sums.data) + channel * sums.row_stride;
  }

  // Of the first input channel that an output channel reads.
  int64_t InputOffset(int64_t image, int64_t channel) const {
    return image * StrideOf(x_, 0) +
           channel / outputs_ * inputs_ * StrideOf(x_, 1);
  }

  int64_t FilterOffset(int64_t channel) const {
    if (!geometry_.transposed) return channel * StrideOf(weight_, 0);
    return channel / outputs_ * inputs_ * StrideOf(weight_, 0) +
           channel % outputs_ * StrideOf(weight_, 1);
  }

  void SumTaps(const Tile& tile, const Matrix& sums) const {
    std::array<int64_t, kDepthwiseRows> planes;
    std::array<int64_t, kDepthwiseRows> filters;
    for (int64_t i = 0; i < tile.channels; ++i) {
      planes[i] = InputOffset(tile.image, tile.channel + i);
      filters[i] = FilterOffset(tile.channel + i);
      std::fill_n(ChannelOf(sums, i), sums.columns, 0);
    }
    const int64_t x_step = StrideOf(x_, 1);
    const int64_t weight_step = StrideOf(weight_, geometry_.transposed ? 0 : 1);
    for (int64_t place = 0; place < window_.count; ++place) {
      const Tap tap(geometry_, place, tile.positions);
      int64_t offset = window_.At(place)[0];
      for (int64_t c = 0; c < inputs_; ++c, offset += weight_step) {
        for (int64_t i = 0; i < tile.channels; ++i) {
          const T weight =
              math::Load<T>(weight_.dtype, weight_.data, filters[i] + offset);
          tap.Accumulate(RowOf(x_, planes[i] + c * x_step, 1), weight,
                         ChannelOf(sums, i));
        }
      }
    }
  }

  // A transposed convolution's patches have zeros between the inputs, and an
  // infinite or NaN weight turns those into NaNs. Summing tap by tap skips
  // them. The other sums stay, so that their bits do not depend on the tiling.
  void RedoNans(const Tile& tile, const Matrix& sums) const {
    for (int64_t i = 0; i < tile.channels; ++i) {
      T* values = ChannelOf(sums, i);
      if (!math::IsNan(Fold<Reduction::kSum>(values, sums.columns))) continue;
      alignas(64) T redone[kTileColumns];
      SumTaps({tile.image, tile.channel + i, 1, tile.positions},
              Matrix::Dense(redone, 1, sums.columns));
      for (int64_t j = 0; j < sums.columns; ++j) {
        if (math::IsNan(values[j])) values[j] = redone[j];
      }
    }
  }

  // Taps [first, first + count) of the tile's filters.
  Matrix Filters(const Tile& tile, int64_t first, int64_t count,
                 T* panel) const {
    const int64_t base = FilterOffset(tile.channel);
    const int64_t pitch = StrideOf(weight_, geometry_.transposed ? 1 : 0);
    if (filter_.rank == 1 || count == 0) {
      const Row row = RowOf(weight_, base + first * filter_.strides[0][0], 1);
      return {row.data, row.dtype, tile.channels,
              count,    pitch,     filter_.strides[0][0]};
    }
    ForEachRun(filter_, {{base}}, first, first + count, [&](const Run<1>& run) {
      for (int64_t i = 0; i < tile.channels; ++i) {
        Load(RowOf(weight_, run.offsets[0] + i * pitch, run.strides[0]),
             run.count, panel + i * count + run.index - first);
      }
    });
    return Matrix::Dense(panel, tile.channels, count);
  }

  // Whether x itself is the matrix of patches.
  bool IsPointwise() const {
    return x_plane_.rank == 1 &&
           std::ranges::all_of(geometry_.windows, [](const auto& axis) {
             return axis.taps == 1 && axis.stride == 1 &&
                    axis.pad_before == 0 && axis.pad_after == 0;
           });
  }

  // What those taps read at the tile's positions becomes the right operand.
  void GatherPatches(const Tile& tile, int64_t first, int64_t count,
                     TileWorker<T>& worker) const {
    const int64_t base = InputOffset(tile.image, tile.channel);
    const int64_t pitch = StrideOf(x_, 1);
    const int64_t places = window_.count;
    alignas(64) T values[kTileColumns];
    for (int64_t i = 0; i < std::min(places, count); ++i) {
      const Tap tap(geometry_, (first + i) % places, tile.positions);
      // Each channel has its padding in the same places.
      std::fill_n(values, tile.positions.size(), 0);
      int64_t offset = base + (first + i) / places * pitch;
      for (int64_t row = i; row < count; row += places, offset += pitch) {
        tap.Gather(RowOf(x_, offset, 1), values);
        worker.SetRightRow(values, row, count, tile.positions.size());
      }
    }
  }

  void MultiplyPatches(const Tile& tile, const Matrix& sums,
                       TileWorker<T>& worker) const {
    const Matrix image{RowOf(x_, InputOffset(tile.image, tile.channel), 1).data,
                       x_.dtype,
                       inputs_,
                       x_plane_.count,
                       StrideOf(x_, 1),
                       x_plane_.strides[0][0]};
    if (filter_.count == 0 || (IsPointwise() && filter_.rank == 1)) {
      return worker.Multiply(Filters(tile, 0, filter_.count, worker.left()),
                             image.Block({0, filter_.count}, tile.positions),
                             false, sums);
    }
    const Tiling taps(filter_.count, kTileDepth);
    for (int64_t k = 0; k < taps.count(); ++k) {
      GatherPatches(tile, taps[k].begin, taps[k].size(), worker);
      worker.MultiplyByRight(
          Filters(tile, taps[k].begin, taps[k].size(), worker.left()), k > 0,
          sums);
    }
  }

  void Finish(const Tile& tile, const Matrix& sums) const {
    const auto [begin, end] = tile.positions;
    if (bias_.present()) {
      const int64_t step = StrideOf(bias_, 0);
      T biases[kTallTileRows];
      Load(RowOf(bias_, tile.channel * step, step), tile.channels, biases);
      for (int64_t i = 0; i < tile.channels; ++i) {
        T* values = ChannelOf(sums, i);
        Affine<T>(values, sums.columns, 0, 1, biases[i], values);
      }
    }
    if (sums_in_y_) return;
    const int64_t pitch = StrideOf(y_, 1);
    const int64_t base = OutputOffset(tile);
    ForEachRun(y_plane_, {{base}}, begin, end, [&](const Run<1>& run) {
      for (int64_t i = 0; i < tile.channels; ++i) {
        Store(ChannelOf(sums, i) + run.index - tile.positions.begin, run.count,
              RowOf(y_, run.offsets[0] + i * pitch, run.strides[0]));
      }
    });
  }

  const TensorRef& x_;
  const TensorRef& weight_;
  const TensorRef& bias_;
  const TensorRef& y_;
  IndexSpace<1> x_plane_;
  IndexSpace<1> y_plane_;
  IndexSpace<1> window_;
  ConvGeometry geometry_;
  int64_t inputs_;  // Channels in a group.
  int64_t outputs_;
  bool depthwise_;
  // Runs of y's channels that no tile crosses: the groups, unless depthwise.
  int64_t sections_;
  IndexSpace<1> filter_;  // One output channel's weights.
  bool sums_in_y_;
  bool copies_filters_;
  Grid grid_;  // Of channels by positions.
};

}  // namespace

int64_t ConvScratchBytes(const Call& call) {
  return VisitPrecision(call, [&](auto zero) {
    using T = decltype(zero);
    return TileWorker<T>::Bytes(Convolver<T>(call).Scratch());
  });
}

Status Conv(const Call& call, Context& context) {
  VisitPrecision(call, [&](auto zero) {
    Convolver<decltype(zero)>(call).ConvolveAll(context);
  });
  return {};
}

}  // namespace memplan::cpu
