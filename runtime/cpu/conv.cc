// kConv, a tile of output channels and positions at a time:
//
//   y[channels, positions] = weight[channels, taps] @ patches[taps, positions]
//
// where a tap is one input channel at one place of the window. Only a panel of
// the patches ever exists. oneDNN's own convolution is fast only on its blocked
// layouts, which would need whole copies of x, y and the weights.

#include "runtime/cpu/fold.h"
#include "runtime/cpu/kernels.h"
#include "runtime/cpu/tap.h"
#include "runtime/cpu/tile.h"

namespace memplan::cpu {
namespace {

template <typename T>
class Convolver {
 public:
  explicit Convolver(const Call& call)
      : x_(call.operands[0]),
        weight_(call.operands[1]),
        bias_(call.operands[2]),
        y_(call.operands[3]),
        x_plane_(SpaceOf<1>({&x_}, 2, x_.rank())),
        y_plane_(SpaceOf<1>({&y_}, 2, y_.rank())),
        window_(SpaceOf<1>({&weight_}, 2, weight_.rank())),
        geometry_{
            .windows =
                WindowsOf(*call.attributes, x_, y_, weight_.shape.subspan(2)),
            .x_strides = SpatialStridesOf(x_),
            .transposed = call.attributes->transposed(),
            .dense_planes = x_plane_.rank == 1 && x_plane_.strides[0][0] == 1},
        inputs_(x_.shape[1] / call.attributes->groups()),
        outputs_(y_.shape[1] / call.attributes->groups()),
        depthwise_(inputs_ == 1 && outputs_ <= kMaxMultiplier),
        sections_(depthwise_ ? 1 : call.attributes->groups()),
        channels_(y_.shape[1] / sections_,
                  depthwise_ ? kDepthwiseRows : kTileRows),
        positions_(y_plane_.count, kTileColumns) {
    filter_.Append(inputs_,
                   {{StrideOf(weight_, geometry_.transposed ? 0 : 1)}});
    for (size_t axis = 2; axis < weight_.rank(); ++axis) {
      AppendAxis<1>(filter_, {&weight_}, axis);
    }
  }

  ScratchSizes Scratch() const {
    const int64_t panel = depthwise_ ? 0 : std::min(filter_.count, kTileDepth);
    return {.left = channels_.largest() * panel,
            .right = panel * positions_.largest(),
            .result = channels_.largest() * positions_.largest()};
  }

  Status ConvolveAll(Context& context) const {
    const int64_t rows = channels_.largest() * (depthwise_ ? 8 : 1);
    return ForEachTile<T>(
        context, Scratch(),
        y_.shape[0] * sections_ * channels_.count() * positions_.count(),
        ProductCost(rows, positions_.largest(), filter_.count),
        [&](int64_t number, TileWorker<T>& worker) {
          const Tile tile = TileAt(number);
          if (depthwise_) {
            SumTaps(tile, worker.result());
          } else {
            MultiplyPatches(tile, worker);
          }
          Finish(tile, worker.result());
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
    math::Interval positions;
  };

  Tile TileAt(int64_t number) const {
    const int64_t i = TakeDigit(number, channels_.count());
    const int64_t j = TakeDigit(number, positions_.count());
    const int64_t section = TakeDigit(number, sections_);
    return {number,
            section * outputs_ + channels_.begin(i),
            channels_.size(i),
            {positions_.begin(j), positions_.begin(j) + positions_.size(j)}};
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

  void SumTaps(const Tile& tile, T* sums) const {
    const int64_t width = tile.positions.size();
    std::fill_n(sums, tile.channels * width, 0);
    std::array<Row, kDepthwiseRows> planes;
    std::array<int64_t, kDepthwiseRows> filters;
    for (int64_t i = 0; i < tile.channels; ++i) {
      planes[i] = RowOf(x_, InputOffset(tile.image, tile.channel + i), 1);
      filters[i] = FilterOffset(tile.channel + i);
    }
    for (int64_t place = 0; place < window_.count; ++place) {
      const Tap tap(geometry_, place, tile.positions);
      const int64_t offset = window_.At(place)[0];
      for (int64_t i = 0; i < tile.channels; ++i) {
        const T weight =
            math::Load<T>(weight_.dtype, weight_.data, filters[i] + offset);
        tap.Accumulate(planes[i], weight, sums + i * width);
      }
    }
  }

  // Taps [first, first + count) of the tile's filters.
  Matrix Filters(const Tile& tile, int64_t first, int64_t count,
                 T* panel) const {
    const int64_t base = FilterOffset(tile.channel);
    const int64_t pitch = StrideOf(weight_, geometry_.transposed ? 1 : 0);
    if (filter_.rank == 1) {
      const Row row = RowOf(weight_, base + filter_.At(first)[0], 1);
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

  // What those taps read at the tile's positions.
  Matrix Patches(const Tile& tile, int64_t first, int64_t count,
                 T* panel) const {
    const int64_t base = InputOffset(tile.image, tile.channel);
    const int64_t pitch = StrideOf(x_, 1);
    const int64_t width = tile.positions.size();
    if (IsPointwise()) {
      const Matrix image{
          RowOf(x_, base, 1).data, x_.dtype, inputs_,
          x_plane_.count,          pitch,    x_plane_.strides[0][0]};
      return image.Block(first, count, tile.positions.begin, width);
    }
    std::fill_n(panel, count * width, 0);
    const int64_t places = window_.count;
    for (int64_t i = 0; i < std::min(places, count); ++i) {
      const Tap tap(geometry_, (first + i) % places, tile.positions);
      int64_t offset = base + (first + i) / places * pitch;
      for (int64_t row = i; row < count; row += places, offset += pitch) {
        tap.Accumulate<T>(RowOf(x_, offset, 1), 1, panel + row * width);
      }
    }
    return Matrix::Dense(panel, count, width);
  }

  void MultiplyPatches(const Tile& tile, TileWorker<T>& worker) const {
    if (filter_.count == 0) {
      std::fill_n(worker.result(), tile.channels * tile.positions.size(), 0);
    }
    const Tiling taps(filter_.count, kTileDepth);
    for (int64_t k = 0; k < taps.count(); ++k) {
      worker.Multiply(
          Filters(tile, taps.begin(k), taps.size(k), worker.left()),
          Patches(tile, taps.begin(k), taps.size(k), worker.right()), k > 0,
          worker.result());
    }
  }

  void Finish(const Tile& tile, T* sums) const {
    const auto [begin, end] = tile.positions;
    const int64_t width = end - begin;
    if (bias_.present()) {
      const int64_t step = StrideOf(bias_, 0);
      T biases[kTileRows];
      Load(RowOf(bias_, tile.channel * step, step), tile.channels, biases);
      for (int64_t i = 0; i < tile.channels; ++i) {
        Affine<T>(sums + i * width, width, 0, 1, biases[i], sums + i * width);
      }
    }
    const int64_t pitch = StrideOf(y_, 1);
    const int64_t base = tile.image * StrideOf(y_, 0) + tile.channel * pitch;
    ForEachRun(y_plane_, {{base}}, begin, end, [&](const Run<1>& run) {
      const T* values = sums + (run.index - tile.positions.begin);
      for (int64_t i = 0; i < tile.channels; ++i) {
        Store(values + i * width, run.count,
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
  IndexSpace<1> filter_;  // One output channel's weights.
  ConvGeometry geometry_;
  int64_t inputs_;  // Channels in a group.
  int64_t outputs_;
  bool depthwise_;
  // Runs of y's channels that no tile crosses: the groups, unless depthwise.
  int64_t sections_;
  Tiling channels_;
  Tiling positions_;
};

}  // namespace

int64_t ConvScratchBytes(const Call& call) {
  return VisitPrecision(call, [&](auto zero) {
    using T = decltype(zero);
    return TileWorker<T>::Bytes(Convolver<T>(call).Scratch());
  });
}

Status Conv(const Call& call, Context& context) {
  return VisitPrecision(call, [&](auto zero) {
    return Convolver<decltype(zero)>(call).ConvolveAll(context);
  });
}

}  // namespace memplan::cpu
