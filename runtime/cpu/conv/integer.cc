// kIntegerConv. A task stages the inputs of a box of outputs, and multiplies
// them by some panels, a tile of rows at a time.
//
// A staged byte is u = x - base, so with o = `input_offset` - base,
//
//   sum((x - input_offset) * w) = sum(u * w) - o * sum(1 * w)
//
// The last sum is one more row to multiply. The planner moves it to the bias
// where it can, and so leaves o at 0. An i16 is staged as two images of bytes.

#include <algorithm>
#include <array>
#include <numeric>

#include "runtime/cpu/conv/byte_filter.h"
#include "runtime/cpu/kernels.h"
#include "runtime/cpu/simd/integers.h"
#include "runtime/reference/kernels.h"

namespace memplan::cpu {
namespace {

constexpr int64_t kByteBoxRows = 512;
// So many rows of sums stay in the first-level cache beside their operands.
constexpr int64_t kByteTileRows = 60;

using ChannelWords = std::array<int32_t, kPanelWidth>;

struct alignas(64) SumTile {
  int32_t* operator[](int64_t row) { return values + row * kPanelWidth; }

  int32_t values[kByteTileRows * kPanelWidth];
};

int32_t Wrapped(int64_t x) { return static_cast<int32_t>(x); }

// What the kernels read beside the weights, whatever the box.
struct Constants {
  alignas(64) ChannelWords zeros{};
  alignas(64) std::array<std::byte, kPanelWidth> ones = [] {
    std::array<std::byte, kPanelWidth> all;
    all.fill(std::byte{1});
    return all;
  }();
};
constexpr Constants kConstants;
constexpr Term kWidening;

// The rows of a region in one image, with a table if they are uneven.
class RegionRows {
 public:
  // step(axis) gives the bytes from one output to the next.
  template <typename Steps>
  RegionRows(const Region& region, int64_t abreast, const Steps& step) {
    for (int axis = 0; axis < kBoxAxes; ++axis) {
      const int64_t together = axis + 1 == kBoxAxes ? abreast : 1;
      const int64_t count = region[axis].outputs.count / together;
      if (count > 1) space_.Append(count, {{step(axis) * together}});
    }
    if (space_.rank > 1) ListOffsets(space_, 0, 1, offsets_.data());
  }

  int64_t count() const { return space_.count; }
  RowSet At(std::byte* first) const {
    return {first, space_.strides[0][0],
            space_.rank > 1 ? offsets_.data() : nullptr};
  }

 private:
  IndexSpace<1> space_;
  std::array<int64_t, kByteBoxRows> offsets_;
};

class ByteConv {
 public:
  // The rest are too odd for anything but the reference kernel.
  static bool Suits(const Call& call);

  explicit ByteConv(const Call& call);

  ScratchSizes Scratch() const;
  void ConvolveAll(const ByteKernels& kernels, Context& context);

 private:
  using enum IntegerConvOp::Operand;

  // One panel's part in a region.
  struct Product {
    Interval channels;
    Tiling tiles;
    // Of the tile at hand.
    ByteProduct part;
    Requantization how;
    // Only with weight zeros.
    Panel ones;
    alignas(64) ChannelWords zeros;
    alignas(64) ChannelWords multipliers;
    alignas(64) ChannelWords shifts;
  };

  // What x is where a window leaves it.
  static int32_t PaddingOf(const fb::Attributes& attributes) {
    return attributes.transposed() ? attributes.input_offset()
                                   : attributes.padding();
  }

  bool wide() const { return operands_[kX].dtype == DType::kI16; }
  int64_t MostRows() const { return kByteBoxRows * filter_.abreast(); }
  void ChoosePlanes();
  std::array<Tiling, kBoxAxes> CutIntoBoxes(int64_t rows) const;
  void Convolve(const Region& region, Interval panels,
                TileWorker<float>& worker) const;
  void LoadChannels(IntegerConvOp::Operand operand, Interval channels,
                    ChannelWords& values) const;
  void Sum(const Product& product, ByteProduct& part) const;
  void MultiplyPanel(Product& product, const RowSet& a, const RowSet& y) const;
  void Finish(const Product& product, SumTile& sums, const RowSet& y) const;
  void FinishWide(const Product& product, const ChannelWords& totals,
                  SumTile (&sums)[2], const RowSet& y) const;

  std::span<const TensorRef> operands_;
  const fb::Attributes& attributes_;
  math::Windows windows_;
  ByteFilter filter_;
  Image y_;
  int64_t positions_;
  int64_t pixel_bytes_;
  // The most pixels that are staged at once.
  int64_t places_;
  // Of one plane.
  int64_t staged_bytes_;

  // These depend on the processor.
  const ByteKernels* kernels_ = nullptr;
  const IntegerPasses* passes_ = nullptr;
  // The low bytes first.
  std::array<BytePlane, 2> planes_;
  int32_t offset_ = 0;
};

bool ByteConv::Suits(const Call& call) {
  // An i16 is summed in parts, which must not wrap.
  constexpr int64_t kDeepestWide = INT32_MAX / (255 * 255);
  constexpr int64_t kDeepest = 1 << 24;
  const TensorRef& x = call.operands[kX];
  const TensorRef& weight = call.operands[kWeight];
  if (ElementCount(x.shape) == 0 || Extent(weight).size() > INT32_MAX)
    return false;
  const int64_t deepest = x.dtype == DType::kI16 ? kDeepestWide : kDeepest;
  const int32_t padding = PaddingOf(*call.attributes);
  return math::BoundsOf(x.dtype).Clamp(padding) == padding &&
         ElementCount(weight.shape.subspan(2)) <=
             deepest / (x.shape[1] / call.attributes->groups());
}

ByteConv::ByteConv(const Call& call)
    : operands_(call.operands),
      attributes_(*call.attributes),
      windows_(math::ConvWindowsOf(call)),
      filter_(call),
      y_(Image::Of(&operands_[kY])),
      positions_(ElementCount(operands_[kY].shape) / operands_[kY].shape[1]),
      pixel_bytes_(filter_.columnwise() ? kPanelWidth / filter_.abreast()
                                        : filter_.inputs()) {
  // Enough rows of a deep product to repay fetching its weights.
  constexpr int64_t kStagedBytes = 104 << 10;
  // A columnwise one reads each pixel too seldom to wait for it.
  constexpr int64_t kColumnwiseBytes = 30 << 10;
  places_ = std::clamp(
      (filter_.columnwise() ? kColumnwiseBytes : kStagedBytes) / pixel_bytes_,
      filter_.taps(), MostRows() * filter_.taps());
  int64_t all = std::min(operands_[kY].shape[0], places_);
  for (const math::WindowAxis& axis : windows_) {
    const int64_t along = StagedRegion::PlacesFor(
        axis, attributes_.transposed(), std::min(axis.output, MostRows()));
    all = std::min(all * std::min(along, places_), places_);
  }
  // The last word may reach beyond the last pixel.
  staged_bytes_ = RoundUp(all * pixel_bytes_ + kPanelWordBytes, kPanelWidth);
}

ScratchSizes ByteConv::Scratch() const {
  constexpr int64_t kWord = sizeof(float);
  return {.left = staged_bytes_ * (wide() ? 2 : 1) / kWord,
          .right = filter_.CopiedWords(),
          .result = filter_.taps() * int64_t{sizeof(Stretch)} / kWord,
          .extra = operands_[kWeightZeros].present() ? filter_.words() : 0};
}

void ByteConv::ChoosePlanes() {
  const TensorRef& x = operands_[kX];
  const int count = wide() ? 2 : 1;
  offset_ = attributes_.input_offset();
  for (int i = 0; i < count; ++i) {
    BytePlane& plane = planes_[i];
    plane.image = Image::Of(&x);
    plane.half = i;
    plane.image.channel_stride *= count;
    for (int64_t& stride : plane.image.strides) stride *= count;
    const bool is_signed = x.dtype != DType::kU8 && i + 1 == count;
    if (is_signed != kernels_->takes_signed) {
      plane.flip = 128;
      offset_ += (is_signed ? 128 : -128) << 8 * i;
    }
    plane.padding = (PaddingOf(attributes_) >> 8 * i ^ plane.flip) & 255;
  }
}

// Each phase of a box has at most so many rows, and its inputs fit.
std::array<Tiling, kBoxAxes> ByteConv::CutIntoBoxes(int64_t rows) const {
  const bool transposed = attributes_.transposed();
  std::array<Tiling, kBoxAxes> tilings;
  int64_t places = places_;
  // Of the axes that are still to come.
  int64_t taps = filter_.taps();
  for (int i = kBoxAxes; i-- > 0;) {
    const math::WindowAxis axis =
        i > 0 ? windows_[i - 1]
              : math::WindowAxis{.output = operands_[kY].shape[0]};
    if (axis.output == 1 && axis.taps == 1) {
      tilings[i] = {1, 1, 1};
      continue;
    }
    taps /= axis.taps;
    // A long line would leave no room for those that share its inputs.
    const bool shares = i == kBoxAxes - 1 && windows_[1].output > 1 &&
                        windows_[1].taps > 1 && filter_.columnwise();
    const int64_t room =
        std::max(places / (shares ? 2 * taps : taps), axis.taps);
    const int64_t phases = transposed ? axis.stride : 1;
    const int64_t most =
        std::min(rows, StagedRegion::OutputsIn(axis, transposed, room));
    const int64_t abreast = i == kBoxAxes - 1 ? filter_.abreast() : 1;
    tilings[i] = {axis.output,
                  std::max(most - most % abreast, abreast) * phases,
                  phases * abreast};
    const int64_t outputs = DivideUp(tilings[i].largest(), phases);
    places /= StagedRegion::PlacesFor(axis, transposed, outputs);
    rows = std::max<int64_t>(rows / outputs, 1);
  }
  return tilings;
}

void ByteConv::ConvolveAll(const ByteKernels& kernels, Context& context) {
  // Staging and scaling take as long as so many more words would.
  constexpr int64_t kOverheadWords = 8;
  // Below this, a second thread gains less than it waits for the first's data.
  constexpr double kCostForThread = 1 << 14;
  constexpr int64_t kRowsForThread = 48;
  kernels_ = &kernels;
  passes_ = &Integers();
  ChoosePlanes();
  const int64_t channels = operands_[kY].shape[1];
  const int64_t panels =
      filter_.sections() * DivideUp(filter_.columns(), filter_.width());
  const double cost =
      ProductCost(positions_, channels, filter_.words() + kOverheadWords);
  const auto threads = static_cast<int64_t>(
      std::clamp<double>(cost / kCostForThread, 1, context.threads()));
  // Threads divide the rows if they can, and so each reads what it wrote in the
  // last step. But no thread should read all of weights that outweigh the rows.
  const int64_t weights = channels * filter_.taps() * filter_.inputs();
  int64_t parts = 1;
  if (positions_ < kRowsForThread * threads ||
      positions_ < weights / (channels + operands_[kX].shape[1]))
    parts = panels >= 2 * threads ? threads : std::gcd(panels, threads);
  const int64_t bands =
      RoundUp(DivideUp(positions_, MostRows()), threads / parts);
  // Boxes are whole lines, so one of an even share would be too short.
  const int64_t rows =
      std::min(RoundUp(DivideUp(positions_, bands),
                       windows_[1].output >= bands ? windows_[2].output : 1),
               MostRows());
  const Boxes boxes(CutIntoBoxes(rows));
  parts = std::max(parts, DivideUp(threads, boxes.count()));
  const Tiling groups(panels, DivideUp(panels, parts), 1);
  const int64_t tasks = boxes.count() * groups.count();
  ForEachTile<float>(context, Scratch(), tasks,
                     threads > 1 ? cost / static_cast<double>(tasks) : 1,
                     [&](int64_t task, TileWorker<float>& worker) {
                       const Box box = boxes[TakeDigit(task, boxes.count())];
                       ForEachRegion<Edges::kIgnored>(
                           windows_, attributes_.transposed(), box,
                           [&](const Region& region) {
                             Convolve(region, groups[task], worker);
                           });
                     });
}

// Panels count on through the sections.
void ByteConv::Convolve(const Region& region, Interval panels,
                        TileWorker<float>& worker) const {
  const auto bytes_of = [](float* room) {
    return reinterpret_cast<std::byte*>(room);
  };
  const StagedRegion staged(windows_, region, pixel_bytes_);
  const Taps taps = filter_.TapsOf(region, staged,
                                   reinterpret_cast<Stretch*>(worker.result()));
  const RegionRows a(region, filter_.abreast(),
                     [&](int axis) { return staged.output_step(axis); });
  const int64_t y_bytes = ElementBytes(y_.dtype);
  const RegionRows y(region, filter_.abreast(), [&](int axis) {
    return region[axis].outputs.step * y_.strides[axis] * y_bytes;
  });
  int64_t first = 0;
  for (int axis = 0; axis < kBoxAxes; ++axis) {
    first += region[axis].outputs.first * y_.strides[axis];
  }
  const int64_t columns = filter_.columns();
  const int64_t in_section = DivideUp(columns, filter_.width());
  const int64_t repeats = filter_.repeats();
  Product product;
  product.tiles = {a.count(), kByteTileRows, 6};
  product.part.stretches = taps.stretches;
  const bool scaled = operands_[kMultipliers].present();
  product.how = {.rounding = attributes_.rounding(),
                 .multipliers = scaled ? product.multipliers.data() : nullptr,
                 .shifts = product.shifts.data(),
                 .zero_point = attributes_.zero_point(),
                 .bounds = math::BoundsOf(attributes_, y_.dtype),
                 .dtype = y_.dtype};
  for (int64_t panel = panels.begin; panel < panels.end; ++panel) {
    const int64_t section = panel / in_section;
    const int64_t column = panel % in_section * filter_.width();
    const int64_t width = std::min(filter_.width(), columns - column);
    const int64_t channel = section * columns + column;
    if (panel == panels.begin || column == 0 || filter_.columnwise()) {
      for (int i = 0; i < (wide() ? 2 : 1); ++i) {
        BytePlane plane = planes_[i];
        plane.image = plane.image.FromChannel(
            filter_.columnwise() ? column / repeats : section * pixel_bytes_);
        staged.Fill(*kernels_, plane,
                    filter_.columnwise() ? width / repeats : pixel_bytes_,
                    repeats, panel == panels.begin,
                    bytes_of(worker.left()) + i * staged_bytes_);
      }
    }
    product.channels = {channel, channel + width};
    product.part.b =
        filter_.PanelOf(product.channels, taps, bytes_of(worker.right()));
    if (operands_[kWeightZeros].present()) {
      product.ones =
          filter_.Ones(product.part.b.width, taps, bytes_of(worker.extra()));
      LoadChannels(kWeightZeros, product.channels, product.zeros);
    }
    LoadChannels(kMultipliers, product.channels, product.multipliers);
    LoadChannels(kShifts, product.channels, product.shifts);
    MultiplyPanel(
        product, a.At(bytes_of(worker.left()) + staged.origin()),
        y.At(y_.data + (first + channel * y_.channel_stride) * y_bytes));
  }
}

void ByteConv::LoadChannels(IntegerConvOp::Operand operand, Interval channels,
                            ChannelWords& values) const {
  const TensorRef& list = operands_[operand];
  if (!list.present()) return values.fill(0);
  const int64_t stride = list.shape[0] > 1 ? list.strides[0] : 0;
  LoadTerm(*passes_, {RowOf(list, channels.begin * stride, stride)},
           {1, channels.size()}, kWidening, values.data());
  filter_.RepeatAbreast(values.data(), channels.size());
}

// part.sums = part.start + a @ (weights - their zeros).
void ByteConv::Sum(const Product& product, ByteProduct& part) const {
  const bool columnwise = filter_.columnwise();
  const auto multiply =
      columnwise ? kernels_->multiply_columnwise : kernels_->multiply;
  multiply(part);
  if (!operands_[kWeightZeros].present()) return;
  SumTile inputs;
  ByteProduct counting = part;
  counting.b = product.ones;
  counting.start = kConstants.zeros.data();
  counting.sums = inputs.values;
  counting.upcoming = {};
  multiply(counting);
  passes_->subtract_products({inputs.values, kPanelWidth, columnwise ? 1 : 0},
                             product.zeros.data(), {part.rows, part.b.width},
                             {part.sums, kPanelWidth});
}

void ByteConv::MultiplyPanel(Product& product, const RowSet& a,
                             const RowSet& y) const {
  ByteProduct& part = product.part;
  // Of each column's weights.
  alignas(64) ChannelWords totals;
  if (offset_ != 0) {
    ByteProduct ones{.rows = 1,
                     .a = {const_cast<std::byte*>(kConstants.ones.data())},
                     .uniform = true,
                     .stretches = part.stretches,
                     .b = part.b,
                     .start = kConstants.zeros.data(),
                     .sums = totals.data()};
    Sum(product, ones);
  }
  alignas(64) ChannelWords start;
  part.start = wide() ? kConstants.zeros.data() : start.data();
  if (!wide()) {
    LoadChannels(kBias, product.channels, start);
    for (int64_t j = 0; offset_ != 0 && j < part.b.width; ++j) {
      start[j] = Wrapped(start[j] - int64_t{offset_} * totals[j]);
    }
  }
  const Upcoming next = filter_.After(part.b);
  const Tiling& tiles = product.tiles;
  // Each tile fetches its share.
  const int64_t share = next.bytes / tiles.extent();
  SumTile sums[2];
  for (int64_t i = 0; i < tiles.count(); ++i) {
    const int64_t top = tiles[i].begin;
    part.rows = tiles[i].size();
    part.a = a.From(top);
    part.sums = sums[0].values;
    part.upcoming = {next.address + top * share, part.rows * share};
    Sum(product, part);
    if (!wide()) {
      Finish(product, sums[0], y.From(top));
      continue;
    }
    part.a = part.a.Moved(staged_bytes_);
    part.sums = sums[1].values;
    Sum(product, part);
    FinishWide(product, offset_ != 0 ? totals : kConstants.zeros, sums,
               y.From(top));
  }
}

void ByteConv::Finish(const Product& product, SumTile& sums,
                      const RowSet& y) const {
  const int64_t rows = product.part.rows;
  const Size size{rows, product.part.b.width};
  const Requantization& how = product.how;
  const Source<int32_t> from{sums.values, kPanelWidth, 1};
  if (y_.channel_stride == 1 || size.columns == 1)
    return passes_->requantize(from, size, how, y);
  SumTile results;
  const int64_t bytes = ElementBytes(y_.dtype);
  auto* const data = reinterpret_cast<std::byte*>(results.values);
  passes_->requantize(from, size, how, {data, kPanelWidth * bytes});
  if (y.offsets == nullptr) {
    return CopySheet({{data, y_.dtype, kPanelWidth}, 1}, {size.columns, rows},
                     {{y.data, y_.dtype, y.pitch / bytes}, y_.channel_stride});
  }
  for (int64_t i = 0; i < rows; ++i) {
    CopyRow({data + i * kPanelWidth * bytes, y_.dtype, 1}, size.columns,
            {y[i], y_.dtype, y_.channel_stride});
  }
}

void ByteConv::FinishWide(const Product& product, const ChannelWords& totals,
                          SumTile (&sums)[2], const RowSet& y) const {
  const TensorRef& bias = operands_[kBias];
  const int64_t bias_stride = StrideOf(bias, 0);
  const Size size{product.part.rows, product.channels.size()};
  std::array<int64_t, kPanelWidth> starts{};
  for (int64_t j = 0; j < size.columns; ++j) {
    starts[j] = -int64_t{offset_} * totals[j];
    if (!bias.present()) continue;
    starts[j] = math::Add(
        starts[j],
        math::Load<int64_t>(bias.dtype, bias.data,
                            (product.channels.begin + j) * bias_stride));
  }
  const WideSums all{starts.data(), sums[0].values, sums[1].values,
                     kPanelWidth};
  if (y_.dtype == DType::kI16 && y_.channel_stride == 1 &&
      product.how.rounding == Rounding::kOnce)
    return passes_->requantize_wide(all, size, product.how, y);
  const math::SumStore store(attributes_, y_.dtype);
  const int64_t step = y_.channel_stride * ElementBytes(y_.dtype);
  for (int64_t i = 0; i < size.rows; ++i) {
    for (int64_t j = 0; j < size.columns; ++j) {
      store(all.At(i, j), product.multipliers[j], product.shifts[j],
            y[i] + j * step);
    }
  }
}

}  // namespace

int64_t IntegerConvScratchBytes(const Call& call) {
  return ByteConv::Suits(call)
             ? TileWorker<float>::Bytes(ByteConv(call).Scratch())
             : 0;
}

Status IntegerConv(const Call& call, Context& context) {
  const ByteKernels* kernels = ByteProducts();
  if (kernels == nullptr || !ByteConv::Suits(call))
    return reference::IntegerConv(call);
  ByteConv(call).ConvolveAll(*kernels, context);
  return {};
}

}  // namespace memplan::cpu
