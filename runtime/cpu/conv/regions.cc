#include "runtime/cpu/conv/regions.h"

namespace memplan::cpu {
namespace {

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

Destination RegionTables::Describe(const Frame& frame, const Region& region,
                                   const TermOrder& order, Interval chunk,
                                   int64_t word, PanelProduct& product) {
  ListStretches(frame.x, region, order, chunk, word, product);
  const std::array<const Image*, kImages> images = {&frame.x, &frame.sums,
                                                    &frame.addend};
  IndexSpace<kImages> rows;
  Offsets<kImages> first;
  for (int axis = 0; axis < kBoxAxes; ++axis) {
    const AxisRegion& along = region[axis];
    Offsets<kImages> steps;
    for (int i = 0; i < kImages; ++i) {
      const int64_t stride = images[i]->strides[axis];
      first[i] += stride * (i == 0 ? along.input : along.outputs.first);
      steps[i] = stride * (i == 0 ? along.output_step : along.outputs.step);
    }
    rows.Append(along.outputs.count, steps);
  }
  const auto rows_in = [&](int i) {
    const Image& image = *images[i];
    if (image.data == nullptr || (i == 0 && product.stretches.empty()))
      return RowSet{};
    const int64_t bytes = ElementBytes(image.dtype);
    if (rows.rank > 1) ListOffsets(rows, i, bytes, offsets_[i].data());
    return RowSet{image.data + (image.origin + first[i]) * bytes,
                  rows.strides[0][i] * bytes,
                  rows.rank > 1 ? offsets_[i].data() : nullptr};
  };
  product.rows = rows.count;
  product.a = rows_in(0);
  return {rows_in(1), {{frame.bias.FirstChannel()}, rows_in(2)}};
}

void RegionTables::ListStretches(const Image& x, const Region& region,
                                 const TermOrder& order, Interval chunk,
                                 int64_t word, PanelProduct& product) {
  // The term's number, and its offset in x.
  IndexSpace<2> terms;
  int64_t first = 0;
  for (const int axis : order.axes) {
    const int64_t step = order.steps[axis];
    if (axis == 0) {
      terms.Append(order.channels, {{step, x.channel_stride}});
      continue;
    }
    const AxisRegion& along = region[axis];
    first += along.taps.first * step;
    terms.Append(along.taps.count,
                 {{along.taps.step * step, along.tap_step * x.strides[axis]}});
  }
  const int64_t bytes = ElementBytes(x.dtype);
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

}  // namespace memplan::cpu
