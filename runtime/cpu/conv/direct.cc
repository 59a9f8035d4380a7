#include "runtime/cpu/conv/direct.h"

#include <algorithm>
#include <cstdlib>
#include <numeric>

namespace memplan::cpu {

template <typename T>
DirectConv<T>::DirectConv(const Call& call)
    : epilogue_(call, 1),
      operands_{.x = Image::Of(&call.operands[ConvOp::kX]),
                .sums = Image::Of(&call.operands[ConvOp::kY]),
                .addend = Image::Of(epilogue_.addend())},
      windows_(math::ConvWindowsOf(call)),
      transposed_(call.attributes->transposed()) {
  // With more outputs for each input, a product has enough to reuse.
  constexpr int64_t kMaxMultiplier = 4;
  const TensorRef& weight = call.operands[ConvOp::kWeight];
  const TensorRef& y = call.operands[ConvOp::kY];
  const int64_t groups = call.attributes->groups();
  if (const TensorRef* bias = epilogue_.bias()) {
    operands_.bias = {bias->data, bias->dtype, 0, {}, StrideOf(*bias, 0)};
  }
  images_ = y.shape[0];
  positions_ = ElementCount(y.shape) / y.shape[1];
  inputs_ = call.operands[ConvOp::kX].shape[1] / groups;
  outputs_ = y.shape[1] / groups;
  const bool readable =
      operands_.x.dtype == math::kDTypeOf<T> && operands_.x.channel_stride == 1;
  depthwise_ = inputs_ == 1 && groups > 1 && outputs_ <= kMaxMultiplier &&
               !call.attributes->packed() &&
               (readable || Boxes::CanStage(windows_, transposed_));
  stages_x_ = depthwise_ && !readable;
  // A section's channels are then too far apart for vectors.
  if (depthwise_ && outputs_ > 1) epilogue_.Stage();

  // From one output of a group to the next, and from one group to the next.
  int64_t column_stride = StrideOf(weight, transposed_ ? 1 : 0);
  int64_t section_stride =
      StrideOf(weight, 0) * (transposed_ ? inputs_ : outputs_);
  if (depthwise_) std::swap(column_stride, section_stride);
  sections_ = depthwise_ ? outputs_ : groups;
  section_bytes_ = section_stride * ElementBytes(weight.dtype);
  weights_ = {.data = weight.data,
              .dtype = weight.dtype,
              .outputs = depthwise_ ? groups : outputs_,
              .output_stride = column_stride,
              .packed = call.attributes->packed()};

  // Terms are numbered in the order in which the weight has them.
  const auto [d, h, w] = math::SpatialStridesOf(weight);
  const std::array strides = {StrideOf(weight, transposed_ ? 0 : 1), d, h, w};
  const std::array extents = {inputs_, windows_[0].taps, windows_[1].taps,
                              windows_[2].taps};
  terms_.channels = inputs_;
  std::iota(terms_.axes.begin(), terms_.axes.end(), 0);
  std::ranges::sort(terms_.axes, {}, [&](int axis) {
    return std::pair(-std::abs(strides[axis]), axis);
  });
  int64_t step = 1;
  for (int i = kBoxAxes; i-- > 0; step *= extents[terms_.axes[i]]) {
    terms_.steps[terms_.axes[i]] = step;
  }
  for (const int axis : terms_.axes) {
    weights_.terms.Append(extents[axis], {{strides[axis]}});
  }

  if (std::is_same_v<T, float> && depthwise_ && !transposed_ && y.rank() < 5 &&
      windows_[2].dilation == 1 && weights_.terms.count <= kTileDepth) {
    slide_ = SlidingKernel(windows_[2].taps, windows_[2].stride);
  }
}

template <typename T>
auto DirectConv<T>::ColumnsOf(int64_t panel) const -> Columns {
  const int64_t section = sections_ > 1 ? panel / weights_.panels() : 0;
  panel -= section * weights_.panels();
  const Interval own = weights_.ColumnsOf(panel);
  return {panel, weights_.data + section * section_bytes_,
          depthwise_ ? own.begin : section * inputs_,
          depthwise_ ? own.begin * outputs_ + section
                     : section * outputs_ + own.begin,
          own.size()};
}

template <typename T>
int64_t DirectConv<T>::MostRows() const {
  return slide_ != nullptr && epilogue_.sums_in_y() ? 2 * kMaxRegionRows
                                                    : kMaxRegionRows / 2;
}

template <typename T>
bool DirectConv<T>::TakesPairs() const {
  return std::is_same_v<T, float> && weights_.TakesPairs() && !depthwise_ &&
         terms_.steps[0] == 1 && inputs_ % 2 == 0 &&
         operands_.x.channel_stride == 1;
}

template <typename T>
ScratchSizes DirectConv<T>::Scratch() const {
  // A box may have nearly twice the rows that were asked for.
  const int64_t rows = std::min(positions_, 2 * MostRows());
  const int64_t depth = weights_.terms.count;
  ScratchSizes sizes{
      .right = weights_.NeedsPanel<T>() ? PanelElements(depth) : 0,
      .result = epilogue_.sums_in_y() ? 0 : rows * kPanelWidth};
  if (stages_x_) {
    sizes.left = Boxes::StagedElements(windows_, images_);
  } else if (operands_.x.dtype != math::kDTypeOf<T>) {
    sizes.left = ConvertedElements(rows, depth);
  }
  return sizes;
}

template <typename T>
void DirectConv<T>::ConvolveAll(Context& context) const {
  const int64_t panels = sections_ * weights_.panels();
  const Grid grid(
      {1, positions_, MostRows(), panels,
       std::min(weights_.outputs, kPanelWidth), weights_.terms.count},
      context.threads());
  const Boxes boxes(windows_, transposed_, images_, grid.rows, stages_x_);
  const Tiling groups(panels, grid.panels, 1);
  ForEachTile<T>(context, Scratch(), boxes.count() * groups.count(), grid.cost,
                 [&](int64_t task, TileWorker<T>& worker) {
                   const auto [box, group] =
                       grid.Split(task, boxes.count(), groups.count());
                   Convolve(boxes[box], groups[group], worker);
                 });
}

template <typename T>
void DirectConv<T>::Convolve(const Box& box, Interval panels,
                             TileWorker<T>& worker) const {
  // The lines under a sliding window then stay in the first-level cache.
  constexpr int64_t kSlidingPanels = 3;
  const bool pairs = TakesPairs();
  const Tiling chunks = weights_.Chunks(pairs);
  const auto lies_ready = [&](int64_t panel) {
    return TileWorker<T>::PanelInPlace(weights_, panel, chunks[0], RowsOf(box),
                                       pairs);
  };
  // With nothing in scratch memory, the regions are worked out once for all.
  int64_t step = 1;
  if (epilogue_.sums_in_y() && !stages_x_ && chunks.count() == 1 &&
      lies_ready(0) && lies_ready(weights_.panels() - 1)) {
    step = slide_ != nullptr ? kSlidingPanels : panels.size();
  }
  for (int64_t first = panels.begin; first < panels.end; first += step) {
    const Interval some{first, std::min(first + step, panels.end)};
    const Frame frame = FrameOf(box, ColumnsOf(first), worker);
    if (slide_ != nullptr) {
      Slide(frame, box, some, worker);
    } else {
      for (int64_t k = 0; k < chunks.count(); ++k) {
        MultiplyChunk(frame, box, some, chunks[k], worker);
      }
    }
    Finish(box, some, worker.result());
  }
}

template <typename T>
Frame DirectConv<T>::FrameOf(const Box& box, const Columns& first,
                             TileWorker<T>& worker) const {
  Frame frame{operands_.x.FromChannel(first.input),
              Image::Staged(worker.result(), box)};
  if (epilogue_.sums_in_y()) {
    frame.sums = operands_.sums.FromChannel(first.output);
    frame.bias = operands_.bias.FromChannel(first.output);
    frame.addend = operands_.addend.FromChannel(first.output);
  }
  if (stages_x_) {
    frame.x = StageInputs(frame.x, InputsOf(windows_, transposed_, box),
                          first.width, worker.left());
  }
  return frame;
}

template <typename T>
void DirectConv<T>::Slide(const Frame& frame, const Box& box, Interval panels,
                          TileWorker<T>& worker) const {
  const Columns first = ColumnsOf(panels.begin);
  const Columns last = ColumnsOf(panels.end - 1);
  Weights weights = weights_;
  weights.data = first.weights;
  const Panel filter = worker.PanelOf(
      weights, first.panel, {0, weights.terms.count}, RowsOf(box), false);
  const int64_t term_bytes = filter.pitch * int64_t{sizeof(T)};
  const Tiling strips(box[3].size(), kStripWidth, 1);
  for (int64_t image = box[0].begin; image < box[0].end; ++image) {
    Strip strip{.x = frame.x.RowsOf(image),
                .filter = {filter.data, terms_.steps[2] * term_bytes,
                           terms_.steps[3] * term_bytes},
                .bias = frame.bias.FirstChannel(),
                .addend = frame.addend.RowsOf(image),
                .y = frame.sums.RowsOf(image),
                .bounds = epilogue_.bounds().value_or(kUnbounded),
                .down = windows_[1],
                .across = windows_[2],
                .lines = box[2],
                .channels = last.input - first.input + last.width};
    for (int64_t i = 0; i < strips.count(); ++i) {
      strip.columns = {box[3].begin + strips[i].begin,
                       box[3].begin + strips[i].end};
      slide_(strip);
    }
  }
}

template <typename T>
void DirectConv<T>::MultiplyChunk(const Frame& frame, const Box& box,
                                  Interval panels, Interval chunk,
                                  TileWorker<T>& worker) const {
  const bool pairs = TakesPairs();
  const int64_t rows = RowsOf(box);
  const Columns first = ColumnsOf(panels.begin);
  const int64_t channel_bytes =
      frame.x.channel_stride * ElementBytes(frame.x.dtype);
  RegionTables tables;
  PanelProduct product{.pairing = depthwise_ ? Pairing::kColumnwise
                                  : pairs    ? Pairing::kOuterPairs
                                             : Pairing::kOuter};
  Weights weights = weights_;
  int64_t rows_done = 0;
  ForEachRegion(windows_, transposed_, box, [&](const Region& region) {
    const Destination to =
        tables.Describe(frame, region, terms_, chunk, pairs ? 2 : 1, product);
    const RowSet a = product.a;
    for (int64_t panel = panels.begin; panel < panels.end; ++panel) {
      const Columns columns = ColumnsOf(panel);
      weights.data = columns.weights;
      if (rows_done == 0 || panels.size() > 1) {
        product.b = worker.PanelOf(weights, columns.panel, chunk, rows, pairs);
      }
      const int64_t bytes =
          (columns.output - first.output) * int64_t{sizeof(T)};
      Destination{to.sums.Moved(bytes),
                  {to.terms[0].Moved(bytes), to.terms[1].Moved(bytes)},
                  epilogue_.bounds()}
          .Receive(product, chunk, weights.terms.count);
      if (product.stretches.empty() && chunk.begin > 0 && !product.bounds) {
        continue;
      }
      product.a = a.Moved((columns.input - first.input) * channel_bytes);
      // Each region fetches its share.
      const Upcoming next = weights.After(columns.panel, chunk);
      const int64_t share = next.bytes > 0 ? next.bytes / rows + 1 : 0;
      product.upcoming = {next.address + rows_done * share,
                          product.rows * share};
      worker.Run(product, frame.x.dtype);
    }
    rows_done += product.rows;
  });
}

template <typename T>
void DirectConv<T>::Finish(const Box& box, Interval panels, T* staged) const {
  if (epilogue_.sums_in_y() && !epilogue_.leaves_work()) return;
  const Columns first = ColumnsOf(panels.begin);
  const Columns last = ColumnsOf(panels.end - 1);
  const int64_t width = last.output - first.output + last.width;
  const auto section = [&](const Image& whole) {
    Image image = whole.FromChannel(first.output);
    if (depthwise_) image.channel_stride *= outputs_;
    return image;
  };
  if (epilogue_.sums_in_y()) {
    return ForEachSheet(std::array{section(operands_.sums)}, box, width,
                        [&](const auto& y) { epilogue_.FinishInPlace(y[0]); });
  }
  ForEachSheet(std::array{Image::Staged(staged, box), section(operands_.sums),
                          section(operands_.bias), section(operands_.addend)},
               box, width, [&](const auto& m) {
                 epilogue_.FinishStaged(m[0], {m[1], m[2], m[3]});
               });
}

template class DirectConv<float>;
template class DirectConv<double>;

}  // namespace memplan::cpu
