// kConv, a tile of output channels and positions at a time:
//
//   y[channels, positions] = weight[channels, taps] @ patches[taps, positions]
//
// where a tap is one input channel at one place of the window. Only a panel of
// the patches ever exists.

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
      : x_(call.operands[ConvOp::kX]),
        weight_(call.operands[ConvOp::kWeight]),
        bias_(call.operands[ConvOp::kBias]),
        y_(call.operands[ConvOp::kY]),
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
    math::Interval positions;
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
    const auto& [channels, positions] = grid_;
    const int64_t i = TakeDigit(number, channels.count());
    const int64_t j = TakeDigit(number, positions.count());
    const int64_t section = TakeDigit(number, sections_);
    return {number,
            section * outputs_ + channels.begin(i),
            channels.size(i),
            {positions.begin(j), positions.begin(j) + positions.size(j)}};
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
    std::array<Row, kDepthwiseRows> planes;
    std::array<int64_t, kDepthwiseRows> filters;
    for (int64_t i = 0; i < tile.channels; ++i) {
      planes[i] = RowOf(x_, InputOffset(tile.image, tile.channel + i), 1);
      filters[i] = FilterOffset(tile.channel + i);
      std::fill_n(ChannelOf(sums, i), sums.columns, 0);
    }
    for (int64_t place = 0; place < window_.count; ++place) {
      const Tap tap(geometry_, place, tile.positions);
      const int64_t offset = window_.At(place)[0];
      for (int64_t i = 0; i < tile.channels; ++i) {
        const T weight =
            math::Load<T>(weight_.dtype, weight_.data, filters[i] + offset);
        tap.Accumulate(planes[i], weight, ChannelOf(sums, i));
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
      return worker.Multiply(
          Filters(tile, 0, filter_.count, worker.left()),
          image.Block(0, filter_.count, tile.positions.begin, sums.columns),
          false, sums);
    }
    const Tiling taps(filter_.count, kTileDepth);
    for (int64_t k = 0; k < taps.count(); ++k) {
      GatherPatches(tile, taps.begin(k), taps.size(k), worker);
      worker.MultiplyByRight(
          Filters(tile, taps.begin(k), taps.size(k), worker.left()), k > 0,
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
