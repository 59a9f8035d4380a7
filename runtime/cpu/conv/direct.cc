#include "runtime/cpu/conv/direct.h"

#include <algorithm>
#include <cstdlib>

namespace memplan::cpu {
namespace {

constexpr int kBoxAxes = 1 + math::kSpatialAxes;
// A box is whole lines where it can be, so it may have nearly twice its share.
constexpr int64_t kMaxBoxRows = 4 * kTileRows;

int64_t RowsOf(const Box& box) {
  int64_t rows = 1;
  for (const Interval& axis : box) rows *= axis.size();
  return rows;
}

// How many elements of `terms` have a first offset below `bound`. That offset
// grows from each element to the next.
int64_t CountBelow(const IndexSpace<2>& terms, int64_t bound) {
  int64_t reach = 0;
  for (int axis = 0; axis < terms.rank; ++axis) {
    reach += (terms.shape[axis] - 1) * terms.strides[axis][0];
  }
  if (bound <= 0) return 0;
  if (bound > reach) return terms.count;
  int64_t count = 0;
  for (int axis = 0; axis < terms.rank; ++axis) {
    const int64_t stride = terms.strides[axis][0];
    reach -= (terms.shape[axis] - 1) * stride;
    const int64_t whole = bound > reach ? DivideUp(bound - reach, stride) : 0;
    count = count * terms.shape[axis] + whole;
    bound -= whole * stride;
  }
  return count;
}

}  // namespace

// The rows and stretches of one region, for the first channel of x and y.
template <typename T>
class DirectConv<T>::Region {
 public:
  using Axes = std::array<AxisRegion, kBoxAxes>;

  // Staged sums are those of `box`, in C order and a panel wide.
  Region(const DirectConv& conv, const Box& box, T* staged)
      : strides_(conv.strides_), conv_(conv) {
    const TensorRef* addend = conv.epilogue_.addend();
    data_ = {conv.x_.data, conv.y_.data,
             addend != nullptr ? addend->data : nullptr};
    if (staged == nullptr) return;
    data_[kSums] = reinterpret_cast<std::byte*>(staged);
    data_[kAddend] = nullptr;
    int64_t stride = kPanelWidth;
    for (int axis = kBoxAxes; axis-- > 0; stride *= box[axis].size()) {
      strides_[axis][kSums] = stride;
      strides_[axis][kAddend] = 0;
      origin_[kSums] -= box[axis].begin * stride;
    }
  }

  // Sets the product's rows, left operand and stretches.
  Destination Enter(const Axes& axes, Interval chunk, int64_t word,
                    PanelProduct& product) {
    ListStretches(axes, chunk, word, product);
    IndexSpace<kWalkers> rows;
    Offsets<kWalkers> first = origin_;
    for (int axis = 0; axis < kBoxAxes; ++axis) {
      const AxisRegion& along = axes[axis];
      Offsets<kWalkers> steps;
      for (int i = 0; i < kWalkers; ++i) {
        const bool input = i == kInput;
        first[i] +=
            strides_[axis][i] * (input ? along.input : along.outputs.first);
        steps[i] = strides_[axis][i] *
                   (input ? along.output_step : along.outputs.step);
      }
      rows.Append(along.outputs.count, steps);
    }
    product.rows = rows.count;
    product.a = RowsIn(kInput, rows, first, ElementBytes(conv_.x_.dtype));
    return {RowsIn(kSums, rows, first, sizeof(T)),
            {{}, RowsIn(kAddend, rows, first, sizeof(T))}};
  }

 private:
  RowSet RowsIn(Walker walker, const IndexSpace<kWalkers>& rows,
                const Offsets<kWalkers>& first, int64_t bytes) {
    if (data_[walker] == nullptr) return {};
    RowSet set{data_[walker] + first[walker] * bytes,
               rows.strides[0][walker] * bytes};
    if (rows.rank == 1) return set;
    int64_t* offsets = offsets_[walker].data();
    offsets[0] = 0;
    int64_t done = 1;
    for (int axis = rows.rank; axis-- > 0;) {
      const int64_t step = rows.strides[axis][walker] * bytes;
      for (int64_t i = 1; i < rows.shape[axis]; ++i) {
#pragma omp simd
        for (int64_t j = 0; j < done; ++j) {
          offsets[i * done + j] = offsets[j] + i * step;
        }
      }
      done *= rows.shape[axis];
    }
    set.offsets = offsets;
    return set;
  }

  void ListStretches(const Axes& axes, Interval chunk, int64_t word,
                     PanelProduct& product) {
    // The term's number, and its offset in x.
    IndexSpace<2> terms;
    int64_t first = 0;
    for (const int axis : conv_.term_order_) {
      const int64_t step = conv_.term_steps_[axis];
      if (axis == 0) {
        terms.Append(conv_.inputs_, {{step, StrideOf(conv_.x_, 1)}});
        continue;
      }
      const AxisRegion& along = axes[axis];
      first += along.taps.first * step;
      terms.Append(
          along.taps.count,
          {{along.taps.step * step, along.tap_step * strides_[axis][kInput]}});
    }
    const int64_t bytes = ElementBytes(conv_.x_.dtype);
    const int64_t shift = word / 2;
    size_t count = 0;
    if (terms.count > 0) {
      ForEachRun(terms, {{first - chunk.begin, 0}},
                 CountBelow(terms, chunk.begin - first),
                 CountBelow(terms, chunk.end - first), [&](const Run<2>& run) {
                   stretches_[count++] = {
                       run.offsets[1] * bytes,
                       static_cast<int32_t>(run.offsets[0] >> shift),
                       static_cast<int32_t>(run.count >> shift)};
                 });
    }
    product.stretches = std::span(stretches_).first(count);
    product.a_step = terms.inner_strides()[1] * bytes * word;
    product.b_step = terms.inner_strides()[0];
  }

  std::array<Offsets<kWalkers>, kBoxAxes> strides_;
  const DirectConv& conv_;
  std::array<std::byte*, kWalkers> data_;
  Offsets<kWalkers> origin_;
  std::array<std::array<int64_t, kMaxBoxRows>, kWalkers> offsets_;
  std::array<Stretch, kTileDepth> stretches_;
};

template <typename T>
DirectConv<T>::DirectConv(const Call& call)
    : x_(call.operands[ConvOp::kX]),
      weight_(call.operands[ConvOp::kWeight]),
      y_(call.operands[ConvOp::kY]),
      epilogue_(call, 1),
      windows_(math::ConvWindowsOf(call)),
      transposed_(call.attributes->transposed()),
      inputs_(x_.shape[1] / call.attributes->groups()),
      outputs_(y_.shape[1] / call.attributes->groups()),
      depthwise_(IsDepthwise(call)),
      sections_(depthwise_ ? outputs_ : call.attributes->groups()) {
  // A section's channels are then too far apart for vectors.
  if (depthwise_ && outputs_ > 1) epilogue_.Stage();
  const Walkers<kWalkers> tensors{&x_, &y_, epilogue_.addend()};
  for (int i = 0; i < kWalkers; ++i) {
    if (tensors[i] == nullptr) continue;
    strides_[0][i] = StrideOf(*tensors[i], 0);
    const math::SpatialStrides spatial = math::SpatialStridesOf(*tensors[i]);
    for (int axis = 1; axis < kBoxAxes; ++axis) {
      strides_[axis][i] = spatial[axis - 1];
    }
  }

  const math::SpatialStrides taps = math::SpatialStridesOf(weight_);
  const std::array strides = {StrideOf(weight_, transposed_ ? 0 : 1), taps[0],
                              taps[1], taps[2]};
  const std::array extents = {inputs_, windows_[0].taps, windows_[1].taps,
                              windows_[2].taps};
  std::iota(term_order_.begin(), term_order_.end(), 0);
  std::ranges::sort(term_order_, {}, [&](int axis) {
    return std::pair(-std::abs(strides[axis]), axis);
  });
  int64_t step = 1;
  for (int i = kTermAxes; i-- > 0; step *= extents[term_order_[i]]) {
    term_steps_[term_order_[i]] = step;
  }
  weights_ = {weight_.data, weight_.dtype, outputs_,
              StrideOf(weight_, transposed_ ? 1 : 0)};
  if (depthwise_) {
    weights_.outputs = x_.shape[1];
    weights_.output_stride =
        StrideOf(weight_, 0) * (transposed_ ? 1 : outputs_);
  }
  weights_.packed = call.attributes->packed();
  for (const int axis : term_order_) {
    weights_.terms.Append(extents[axis], {{strides[axis]}});
  }
  if (depthwise_ && !transposed_ && x_.rank() < 5 && epilogue_.sums_in_y() &&
      x_.dtype == DType::kF32 && std::is_same_v<T, float> &&
      weights_.output_stride == 1 && windows_[2].dilation == 1) {
    slide_ = SlidingKernel(windows_[2].taps, windows_[2].stride);
  }
}

template <typename T>
std::byte* DirectConv<T>::SectionOf(int64_t section) const {
  const int64_t stride =
      depthwise_ ? StrideOf(weight_, transposed_ ? 1 : 0)
                 : StrideOf(weight_, 0) * (transposed_ ? inputs_ : outputs_);
  return RowOf(weight_, section * stride, 1).data;
}

template <typename T>
auto DirectConv<T>::ColumnsOf(int64_t panel) const -> Columns {
  const int64_t section = sections_ > 1 ? panel / weights_.panels() : 0;
  panel -= section * weights_.panels();
  const Interval own = weights_.ColumnsOf(panel);
  return {section, panel, depthwise_ ? own.begin : section * inputs_,
          depthwise_ ? own.begin * outputs_ + section
                     : section * outputs_ + own.begin,
          own.size()};
}

template <typename T>
int64_t DirectConv<T>::MostRows() const {
  if (slide_ != nullptr) return 2 * kMaxBoxRows;
  return epilogue_.sums_in_y() ? kMaxBoxRows / 2 : kMaxBoxRows / 4;
}

template <typename T>
bool DirectConv<T>::TakesPairs() const {
  return std::is_same_v<T, float> && weights_.TakesPairs() &&
         term_steps_[0] == 1 && inputs_ % 2 == 0 && StrideOf(x_, 1) == 1;
}

template <typename T>
ScratchSizes DirectConv<T>::Scratch() const {
  const int64_t rows =
      std::min(ElementCount(y_.shape) / y_.shape[1], 2 * MostRows());
  const int64_t depth = weights_.terms.count;
  return {.left = x_.dtype != math::kDTypeOf<T>
                      ? ConvertedElements(rows * (depthwise_ ? kPanelWidth : 1),
                                          depth)
                      : 0,
          .right = slide_ == nullptr && weights_.NeedsPanel<T>()
                       ? PanelElements(depth)
                       : 0,
          .result = epilogue_.sums_in_y() ? 0 : rows * kPanelWidth};
}

template <typename T>
void DirectConv<T>::ConvolveAll(Context& context) const {
  const int64_t panels = sections_ * weights_.panels();
  const Grid grid(
      {1, ElementCount(y_.shape) / y_.shape[1], MostRows(), panels,
       std::min(weights_.outputs, kPanelWidth), weights_.terms.count},
      context.threads());
  int64_t room = grid.rows;
  const auto cut = [&](int64_t extent) {
    const Tiling tiling(extent, room, 1);
    room = DivideUp(room, extent);
    return tiling;
  };
  // The innermost first.
  const std::array axes = {cut(windows_[2].output), cut(windows_[1].output),
                           cut(windows_[0].output), cut(y_.shape[0])};
  int64_t boxes = 1;
  for (const Tiling& axis : axes) boxes *= axis.count();
  const Tiling groups(panels, grid.panels, 1);
  ForEachTile<T>(
      context, Scratch(), boxes * groups.count(), grid.cost,
      [&](int64_t task, TileWorker<T>& worker) {
        auto [number, group] = grid.Split(task, boxes, groups.count());
        Box box;
        for (int i = 0; i < kBoxAxes; ++i) {
          box[kBoxAxes - 1 - i] = axes[i][TakeDigit(number, axes[i].count())];
        }
        Convolve(box, groups[group], worker);
      });
}

template <typename T>
void DirectConv<T>::Convolve(const Box& box, Interval panels,
                             TileWorker<T>& worker) const {
  if (slide_ != nullptr) {
    Slide(box, panels);
    return Finish(box, panels, nullptr);
  }
  const bool pairs = TakesPairs();
  const Tiling chunks = weights_.Chunks(pairs);
  const auto lies_ready = [&](int64_t panel) {
    return TileWorker<T>::PanelInPlace(weights_, panel, chunks[0], RowsOf(box),
                                       pairs);
  };
  // Then the regions are worked out once for all of the panels.
  const bool together = epilogue_.sums_in_y() && chunks.count() == 1 &&
                        lies_ready(0) && lies_ready(weights_.panels() - 1);
  const int64_t step = together ? panels.size() : 1;
  for (int64_t first = panels.begin; first < panels.end; first += step) {
    for (int64_t k = 0; k < chunks.count(); ++k) {
      MultiplyChunk(box, {first, first + step}, chunks[k], pairs, worker);
    }
    Finish(box, {first, first + step}, worker.result());
  }
}

template <typename T>
void DirectConv<T>::Slide(const Box& box, Interval panels) const {
  // The lines under a window then stay in the first-level cache.
  constexpr int64_t kPanelsTogether = 3;
  const math::SpatialStrides taps = math::SpatialStridesOf(weight_);
  const Tiling strips(box[3].size(), kStripWidth, 1);
  for (int64_t image = box[0].begin; image < box[0].end; ++image) {
    for (int64_t panel = panels.begin; panel < panels.end;
         panel += kPanelsTogether) {
      const int64_t first = panel * kPanelWidth;
      const int64_t end = std::min(panel + kPanelsTogether, panels.end);
      const auto rows = [&](const TensorRef* tensor, int64_t down,
                            int64_t across, int64_t offset) {
        if (tensor == nullptr) return ImageRows{};
        return ImageRows{RowOf(*tensor, offset + first, 1).data,
                         down * int64_t{sizeof(T)},
                         across * int64_t{sizeof(T)}};
      };
      const auto image_rows = [&](const TensorRef* tensor, Walker i) {
        return rows(tensor, strides_[2][i], strides_[3][i],
                    image * strides_[0][i]);
      };
      Strip strip{.x = image_rows(&x_, kInput),
                  .filter = rows(&weight_, taps[1], taps[2], 0),
                  .bias = rows(epilogue_.bias(), 0, 0, 0).data,
                  .addend = image_rows(epilogue_.addend(), kAddend),
                  .y = image_rows(&y_, kSums),
                  .bounds = epilogue_.bounds().value_or(kUnbounded),
                  .down = windows_[1],
                  .across = windows_[2],
                  .lines = box[2],
                  .channels = weights_.ColumnsOf(end - 1).end - first};
      for (int64_t i = 0; i < strips.count(); ++i) {
        strip.columns = {box[3].begin + strips[i].begin,
                         box[3].begin + strips[i].end};
        slide_(strip);
      }
    }
  }
}

template <typename T>
void DirectConv<T>::MultiplyChunk(const Box& box, Interval panels,
                                  Interval chunk, bool pairs,
                                  TileWorker<T>& worker) const {
  const bool staged = !epilogue_.sums_in_y();
  const int64_t rows = RowsOf(box);
  const int64_t depth = weights_.terms.count;
  const int64_t channel_bytes = StrideOf(x_, 1) * ElementBytes(x_.dtype);
  const TensorRef* bias = epilogue_.bias();
  Region region(*this, box, staged ? worker.result() : nullptr);
  PanelProduct product{.pairing = depthwise_ ? Pairing::kColumnwise
                                  : pairs    ? Pairing::kOuterPairs
                                             : Pairing::kOuter};
  Weights weights = weights_;
  int64_t rows_done = 0;
  const auto multiply = [&](const typename Region::Axes& axes) {
    const Destination first = region.Enter(axes, chunk, pairs ? 2 : 1, product);
    const RowSet a = product.a;
    for (int64_t panel = panels.begin; panel < panels.end; ++panel) {
      const Columns columns = ColumnsOf(panel);
      weights.data = SectionOf(columns.section);
      if (rows_done == 0 || panels.size() > 1) {
        product.b = worker.PanelOf(weights, columns.panel, chunk, rows, pairs);
      }
      Destination to = first;
      if (!staged) {
        const int64_t bytes = columns.output * int64_t{sizeof(T)};
        to = {first.sums.Moved(bytes),
              {RowSet{bias != nullptr ? bias->data : nullptr}.Moved(bytes),
               first.terms[1].Moved(bytes)},
              epilogue_.bounds()};
      }
      to.Receive(product, chunk, depth);
      if (product.stretches.empty() && chunk.begin > 0 && !product.bounds) {
        continue;
      }
      product.a = a.Moved(columns.input * channel_bytes);
      // Each region fetches its share.
      const Upcoming next = weights.After(columns.panel, chunk);
      const int64_t share = next.bytes > 0 ? next.bytes / rows + 1 : 0;
      product.upcoming = {next.address + rows_done * share,
                          product.rows * share};
      worker.Run(product, x_.dtype);
    }
    rows_done += product.rows;
  };
  const AxisRegion images{
      {box[0].begin, 1, box[0].size()}, {}, box[0].begin, 1};
  ForEachAxisRegion(windows_[0], transposed_, box[1], [&](const auto& d) {
    ForEachAxisRegion(windows_[1], transposed_, box[2], [&](const auto& h) {
      ForEachAxisRegion(windows_[2], transposed_, box[3],
                        [&](const auto& w) { multiply({images, d, h, w}); });
    });
  });
}

template <typename T>
void DirectConv<T>::Finish(const Box& box, Interval panels, T* staged) const {
  if (epilogue_.sums_in_y() && !epilogue_.leaves_work()) return;
  const Columns first = ColumnsOf(panels.begin);
  const Columns last = ColumnsOf(panels.end - 1);
  const int64_t width = last.output - first.output + last.width;
  IndexSpace<kWalkers> rows;
  Offsets<kWalkers> origin;
  for (int axis = 0; axis < kBoxAxes; ++axis) {
    Offsets<kWalkers> steps = strides_[axis];
    steps[kInput] = 0;
    rows.Append(box[axis].size(), steps);
    origin.Advance(steps, box[axis].begin);
  }
  ForEachRun(rows, origin, [&](const Run<kWalkers>& run) {
    const auto matrix = [&](const TensorRef* tensor, size_t channels,
                            int64_t offset, int64_t pitch) {
      if (tensor == nullptr) return Matrix{};
      const int64_t step = StrideOf(*tensor, channels);
      return Matrix{RowOf(*tensor, offset + first.output * step, 1).data,
                    tensor->dtype,
                    run.count,
                    width,
                    pitch,
                    step * (depthwise_ ? outputs_ : 1)};
    };
    const Matrix y = matrix(&y_, 1, run.offsets[kSums], run.strides[kSums]);
    if (epilogue_.sums_in_y()) return epilogue_.FinishInPlace(y);
    epilogue_.FinishStaged(
        Matrix::Dense(staged + run.index * kPanelWidth, run.count, kPanelWidth)
            .Columns({0, width}),
        {y, matrix(epilogue_.bias(), 0, 0, 0),
         matrix(epilogue_.addend(), 1, run.offsets[kAddend],
                run.strides[kAddend])});
  });
}

template class DirectConv<float>;
template class DirectConv<double>;

}  // namespace memplan::cpu
