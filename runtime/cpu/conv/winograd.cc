#include "runtime/cpu/conv/winograd.h"

#include <algorithm>
#include <array>
#include <span>

#include "runtime/cpu/conv/winograd_transforms.h"

namespace memplan::cpu {
namespace {

constexpr int64_t kWidestVector = 16;
constexpr int64_t kChannelsTogether = 64;
constexpr int64_t kMaxSquares = 96;
constexpr int64_t kScratchElements = 128 << 10;
// Each row of six sums is folded to four before the next is made.
constexpr int64_t kSumsHeld = (kPointsAcross - 1) * kSquareSide + kPointsAcross;

// Keeps the points out of one another's sets in the cache.
int64_t PointStride(int64_t rows, int64_t pitch) {
  return rows * pitch | kWidestVector;
}

int64_t BytesAlong(const TensorRef* tensor, size_t axis) {
  return tensor != nullptr ? StrideOf(*tensor, axis) * int64_t{sizeof(float)}
                           : 0;
}

ImageRows RowsOfImage(const TensorRef* image, int64_t channel) {
  if (image == nullptr) return {};
  return {RowOf(*image, channel, 1).data, BytesAlong(image, 2),
          BytesAlong(image, 3)};
}

}  // namespace

bool WinogradConv::Suits(const Call& call, const DirectConv<float>& direct) {
  const fb::Attributes& attributes = *call.attributes;
  const TensorRef& x = call.operands[ConvOp::kX];
  const TensorRef& y = call.operands[ConvOp::kY];
  const auto is_plain = [](const math::WindowAxis& axis) {
    return axis.taps == 3 && axis.stride == 1 && axis.dilation == 1 &&
           axis.input > 0;
  };
  if (!attributes.winograd() || attributes.transposed() ||
      attributes.groups() != 1 || x.rank() != 4 || x.dtype != DType::kF32 ||
      StrideOf(x, 1) != 1 || !direct.epilogue().sums_in_y() ||
      (!attributes.packed() && direct.weights().output_stride != 1) ||
      !is_plain(direct.windows()[1]) || !is_plain(direct.windows()[2])) {
    return false;
  }
  // Both in multiplications for a pair of channels. The transforms of the
  // filter cost as much as a few more squares, and those of the images as a few
  // more channels.
  const auto real = [](int64_t count) { return static_cast<double>(count); };
  const double squares = real(y.shape[0] * DivideUp(y.shape[2], kSquareSide) *
                              DivideUp(y.shape[3], kSquareSide));
  const double transformed =
      kPointsAcross * kPointsAcross * (squares + 6) *
      (1 + 8 / real(x.shape[1]) + 10 / real(std::min(y.shape[1], kPanelWidth)));
  return transformed <
         real(y.shape[0]) * real(3 * y.shape[2] - 2) * real(3 * y.shape[3] - 2);
}

WinogradConv::WinogradConv(const Call& call, const DirectConv<float>& direct)
    : x_(call.operands[ConvOp::kX]),
      weight_(call.operands[ConvOp::kWeight]),
      y_(call.operands[ConvOp::kY]),
      direct_(direct),
      down_(DivideUp(y_.shape[2], kSquareSide)),
      across_(DivideUp(y_.shape[3], kSquareSide)),
      squares_(y_.shape[0] * down_ * across_),
      pitch_(RoundUp(std::min(y_.shape[1], kPanelWidth), kWidestVector)),
      depth_(RoundUp(std::min(x_.shape[1], kChannelsTogether), kWidestVector)),
      most_squares_(
          std::min({squares_, kMaxSquares,
                    (kScratchElements - kPointsAcross * depth_ * pitch_) /
                        (kSumsHeld * pitch_ + kPointsAcross * depth_)})) {}

ScratchSizes WinogradConv::Scratch() const {
  return {.left = kPointsAcross * PointStride(most_squares_, depth_),
          .right = std::max(kPointsAcross * PointStride(depth_, pitch_),
                            direct_.Scratch().right),
          .result = kSumsHeld * PointStride(most_squares_, pitch_)};
}

template <typename Visitor>
void WinogradConv::ForEachBox(Interval squares, const Visitor& visit) const {
  const auto outputs = [&](int64_t first, int64_t count, size_t axis) {
    return Interval{first * kSquareSide,
                    std::min((first + count) * kSquareSide, y_.shape[axis])};
  };
  while (squares.size() > 0) {
    int64_t image = squares.begin;
    const int64_t column = TakeDigit(image, across_);
    const int64_t row = TakeDigit(image, down_);
    const int64_t count = std::min(squares.size(), across_ - column);
    visit(Box{{{image, image + 1},
               {0, 1},
               outputs(row, 1, 2),
               outputs(column, count, 3)}});
    squares.begin += count;
  }
}

void WinogradConv::ConvolveAll(Context& context) const {
  const int64_t panels = direct_.weights().panels();
  int64_t bands = DivideUp(squares_, most_squares_);
  // Each task transforms the filter, so there are no more than need be.
  while (bands * panels % context.threads() != 0 &&
         bands * panels < 8 * int64_t{context.threads()} &&
         squares_ / (bands + 1) >= kPointsAcross) {
    ++bands;
  }
  const bool rows_outer = squares_ * kSquareSide > y_.shape[1];
  ForEachTile<float>(
      context, Scratch(), bands * panels,
      ProductCost(most_squares_, pitch_, 36 * x_.shape[1]),
      [&](int64_t task, TileWorker<float>& worker) {
        const int64_t band = rows_outer ? task / panels : task % bands;
        const int64_t panel = rows_outer ? task % panels : task / bands;
        const Interval squares{band * squares_ / bands,
                               (band + 1) * squares_ / bands};
        std::array<bool, kMaxSquares> written;
        Convolve(squares, panel, worker, written.data());
        for (int64_t i = 0, end = 0; i < squares.size(); i = end) {
          while (end < squares.size() && written[end] == written[i]) ++end;
          if (written[i] && !direct_.epilogue().leaves_work()) continue;
          ForEachBox({squares.begin + i, squares.begin + end}, [&](Box box) {
            if (written[i])
              return direct_.Finish(box, {panel, panel + 1}, nullptr);
            for (int64_t h = box[2].begin, last = box[2].end; h < last; ++h) {
              box[2] = {h, h + 1};
              direct_.Convolve(box, {panel, panel + 1}, worker);
            }
          });
        }
      });
}

void WinogradConv::Convolve(Interval squares, int64_t panel,
                            TileWorker<float>& worker, bool* written) const {
  const TensorRef* addend = direct_.epilogue().addend();
  std::array<Square, kMaxSquares> all;
  size_t count = 0;
  ForEachBox(squares, [&](const Box& box) {
    const auto place = [&](size_t axis, int64_t first, int64_t base,
                           auto& offsets, auto& keeps) {
      const math::WindowAxis& window = direct_.windows()[axis - 1];
      const int64_t step = BytesAlong(&x_, axis);
      for (int i = 0; i < kPointsAcross; ++i) {
        const int64_t wanted = first + i - window.pad_before;
        const int64_t input = std::clamp<int64_t>(wanted, 0, window.input - 1);
        offsets[i] = base + input * step;
        keeps[i] = input == wanted ? 1 : 0;
      }
    };
    const auto offset = [&](const TensorRef* image, int64_t w) {
      return box[0].begin * BytesAlong(image, 0) +
             box[2].begin * BytesAlong(image, 2) + w * BytesAlong(image, 3);
    };
    Square square{.y = offset(&y_, box[3].begin),
                  .addend = offset(addend, box[3].begin),
                  .height = static_cast<int32_t>(box[2].size())};
    const int64_t y_step = kSquareSide * BytesAlong(&y_, 3);
    const int64_t addend_step = kSquareSide * BytesAlong(addend, 3);
    place(2, box[2].begin, box[0].begin * BytesAlong(&x_, 0), square.rows,
          square.row_keeps);
    for (int64_t w = box[3].begin; w < box[3].end; w += kSquareSide) {
      place(3, w, 0, square.columns, square.column_keeps);
      square.width =
          static_cast<int32_t>(std::min<int64_t>(kSquareSide, box[3].end - w));
      all[count++] = square;
      square.y += y_step;
      square.addend += addend_step;
    }
  });
  const std::span<const Square> own(all.data(), count);

  const Weights& weights = direct_.weights();
  const Interval columns = weights.ColumnsOf(panel);
  const int64_t width = columns.size();
  // In a packed panel, each term is a row of `width`.
  const int64_t spread = weights.packed ? width : 1;
  const ImageRows filter{
      RowOf(weight_, columns.begin * weights.output_stride, 1).data,
      BytesAlong(&weight_, 2) * spread, BytesAlong(&weight_, 3) * spread};
  const int64_t channel_stride = BytesAlong(&weight_, 1) * spread;

  const WinogradKernels& kernels = WinogradTransforms();
  const Points inputs{worker.left(), PointStride(squares.size(), depth_),
                      depth_};
  const Points filters{worker.right(), PointStride(depth_, pitch_), pitch_};
  const Points folded{worker.result(), PointStride(squares.size(), pitch_),
                      pitch_};
  const auto rows_of = [](const Points& points, int point) {
    return RowSet{
        reinterpret_cast<std::byte*>(points.data + point * points.stride),
        points.pitch * int64_t{sizeof(float)}};
  };
  const Tiling chunks(x_.shape[1], depth_);
  for (int row = 0; row < kPointsAcross; ++row) {
    Points sums = folded;
    sums.data += row * sums.stride * kSquareSide;
    for (int64_t k = 0; k < chunks.count(); ++k) {
      const Interval chunk = chunks[k];
      kernels.transform_inputs(row, RowOf(x_, chunk.begin, 1).data, own,
                               chunk.size(), inputs);
      kernels.transform_filter(row,
                               {filter.data + chunk.begin * channel_stride,
                                filter.down, filter.across},
                               channel_stride, chunk.size(), width, filters);
      const Stretch channels{0, 0, static_cast<int32_t>(chunk.size())};
      for (int point = 0; point < kPointsAcross; ++point) {
        Gemm().multiply({.rows = squares.size(),
                         .a = rows_of(inputs, point),
                         .a_step = sizeof(float),
                         .stretches = {&channels, 1},
                         .b = {rows_of(filters, point).data, pitch_, width},
                         .c = rows_of(sums, point),
                         .terms = {k > 0 ? rows_of(sums, point) : RowSet{}}});
      }
    }
    kernels.fold_row(sums, squares.size(), width);
  }
  const TensorRef* bias = direct_.epilogue().bias();
  kernels.write_outputs(
      folded, own, width,
      bias != nullptr ? RowOf(*bias, columns.begin, 1).data : nullptr,
      RowsOfImage(addend, columns.begin),
      direct_.epilogue().bounds().value_or(kUnbounded),
      RowsOfImage(&y_, columns.begin), written);
}

}  // namespace memplan::cpu
