// kIntegerConv of bytes, fully connected layers included.
//
// An output's sum runs over its window in the order row, column, channel. A
// slice of a few windows is widened to 16 bits on the stack, and then meets
// that slice of each output's weights, two products to an instruction.

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "runtime/reference/dsp.h"
#include "runtime/reference/integer_layer.h"
#include "runtime/reference/kernels.h"

namespace memplan::reference {
namespace {

// The most elements in a slice.
constexpr int32_t kSlice = 64;

// Four elements of one window: the first and third, and the other two.
struct alignas(8) Quad {
  dsp::Pair even;
  dsp::Pair odd;
};

// An image or a filter, from which slices of windows are read.
struct Plane {
  struct Axis {
    uint32_t extent;
    int32_t dilation;
    ptrdiff_t step;
  };

  // `count` elements of a window, from its element `first` on: where they lie,
  // if they are adjacent and whole words, or else in `spare`.
  const std::byte* Slice(const Corner& corner, uint32_t first, uint32_t count,
                         std::byte* spare) const;

  Axis rows;
  Axis columns;
  uint32_t column_taps;
  uint32_t channels;
  ptrdiff_t channel_step;
  int padding = 0;
};

const std::byte* Plane::Slice(const Corner& corner, uint32_t first,
                              uint32_t count, std::byte* spare) const {
  for (uint32_t done = 0; done < count;) {
    const uint32_t tap = (first + done) / channels;
    const uint32_t channel = (first + done) % channels;
    const uint32_t row = corner.row + tap / column_taps * rows.dilation;
    const uint32_t column =
        corner.column + tap % column_taps * columns.dilation;
    uint32_t run = channels - channel;
    if (row >= rows.extent || column >= columns.extent) {
      run = std::min(run, count - done);
      std::memset(spare + done, padding, run);
      done += run;
      continue;
    }
    const std::byte* from = corner.x + static_cast<ptrdiff_t>(row) * rows.step +
                            static_cast<ptrdiff_t>(column) * columns.step +
                            static_cast<ptrdiff_t>(channel) * channel_step;
    if (columns.dilation == 1 &&
        columns.step == channel_step * static_cast<ptrdiff_t>(channels)) {
      run += channels * (std::min(column_taps - tap % column_taps,
                                  columns.extent - column) -
                         1);
    }
    run = std::min(run, count - done);
    if (channel_step != 1) {
      for (ptrdiff_t i = 0; i < static_cast<ptrdiff_t>(run); ++i) {
        spare[done + i] = from[i * channel_step];
      }
    } else if (run == count && count % 4 == 0) {
      return from;
    } else {
      std::memcpy(spare + done, from, run);
    }
    done += run;
  }
  return spare;
}

// The slices of the current windows, word by word, with the places innermost.
struct WideSlices {
  Quad quads[kSlice / 4 * ByteLayer::kMostPlaces];
  int32_t words;
};

// The weights of some outputs, `step` apart.
struct Filters {
  const std::byte* weights;
  ptrdiff_t step;
  ptrdiff_t count;
};

// Adds to each output's sum at each place.
template <int Places>
void AddProducts(const WideSlices& slices, const Filters& filters,
                 uint32_t* sums) {
  const bool odd_words = slices.words % 2 != 0;
  const Quad* const end = slices.quads + slices.words * Places;
  const ptrdiff_t gap = filters.step - 4 * slices.words;
  const std::byte* weights = filters.weights;
  for (uint32_t* const last = sums + (filters.count - 1) * Places;;
       sums += Places, weights += gap) {
    uint32_t own[Places];
#pragma GCC unroll 8
    for (int p = 0; p < Places; ++p) own[p] = sums[p];
    const Quad* quads = slices.quads;
    const auto add_word = [&]() __attribute__((always_inline)) {
      const uint32_t word = dsp::LoadWord(weights);
      weights += 4;
      const dsp::Pair even = dsp::Widen<0>(word);
      const dsp::Pair odd = dsp::Widen<1>(word);
#pragma GCC unroll 8
      for (int p = 0; p < Places; ++p) {
        const Quad x = *quads++;
        own[p] = dsp::AddBoth(x.odd, odd, dsp::AddBoth(x.even, even, own[p]));
      }
    };
    if (odd_words) add_word();
    while (quads != end) {
      add_word();
      add_word();
    }
#pragma GCC unroll 8
    for (int p = 0; p < Places; ++p) sums[p] = own[p];
    if (sums == last) return;
  }
}

// The same at one place, as in a fully connected layer, where it is four
// outputs that share each load. Their count is a multiple of that.
void AddProductsInFours(const WideSlices& slices, const Filters& filters,
                        uint32_t* sums) {
  const Quad* const end = slices.quads + slices.words;
  const ptrdiff_t step = filters.step;
  for (ptrdiff_t first = 0; first < filters.count; first += 4) {
    uint32_t own[4];
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) own[i] = sums[first + i];
    const std::byte* weights = filters.weights + first * step;
    const Quad* quads = slices.quads;
    do {
      const Quad x = *quads++;
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i) {
        const uint32_t word = dsp::LoadWord(weights + i * step);
        own[i] = dsp::AddBoth(x.even, dsp::Widen<0>(word), own[i]);
        own[i] = dsp::AddBoth(x.odd, dsp::Widen<1>(word), own[i]);
      }
      weights += 4;
    } while (quads != end);
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) sums[first + i] = own[i];
  }
}

// By the number of places, less one.
constexpr decltype(&AddProducts<1>) kAddProducts[] = {
    AddProducts<1>, AddProducts<2>, AddProducts<3>, AddProducts<4>,
    AddProducts<5>};
static_assert(std::size(kAddProducts) == ByteLayer::kMostPlaces);

class ByteConvolution {
 public:
  explicit ByteConvolution(const Call& call);

  void Run();

 private:
  void WidenSlices(ptrdiff_t group, int32_t first, int32_t count);
  void Multiply(const Filters& filters, int32_t first, int32_t count);
  void SubtractZeros(ptrdiff_t first_output, ptrdiff_t outputs);

  ByteLayer layer_;
  const TensorRef& weight_zeros_;
  const std::byte* weights_;
  Plane image_;
  Plane filter_;
  ptrdiff_t filter_step_;
  ptrdiff_t groups_;
  // Of one group, and the length of their sums.
  ptrdiff_t outputs_;
  int32_t depth_;
  bool halved_;
  // Whether each output's weights are bytes that lie in the order of its sum.
  bool in_order_;
  // An unsigned byte with its top bit flipped is a signed one, 128 less.
  uint32_t flip_;
  dsp::Pair addend_;
  WideSlices slices_;
  uint32_t sums_[ByteLayer::kSums];
  std::byte spare_[kSlice];
};

ByteConvolution::ByteConvolution(const Call& call)
    : layer_(call), weight_zeros_(call.operands[IntegerConvOp::kWeightZeros]) {
  const TensorRef& x = call.operands[IntegerConvOp::kX];
  const TensorRef& weight = call.operands[IntegerConvOp::kWeight];
  const Slide& rows = layer_.rows;
  const Slide& columns = layer_.columns;
  weights_ = weight.data;
  halved_ = weight.dtype == DType::kI4x2;
  const auto stored = static_cast<uint32_t>(weight.shape[1]);
  const uint32_t channels = halved_ ? 2 * stored : stored;
  const auto taps = static_cast<uint32_t>(columns.taps);
  image_ = {
      {static_cast<uint32_t>(rows.input), rows.dilation, rows.x_step},
      {static_cast<uint32_t>(columns.input), columns.dilation, columns.x_step},
      taps,
      channels,
      x.shape[1] == 1 ? 1 : StepOf(x, 1),
      call.attributes->padding()};
  filter_ = {{static_cast<uint32_t>(rows.taps), 1, rows.weight_step},
             {taps, 1, columns.weight_step},
             taps,
             stored,
             stored == 1 ? 1 : StepOf(weight, 1)};
  filter_step_ = StepOf(weight, 0);
  groups_ = static_cast<ptrdiff_t>(call.attributes->groups());
  outputs_ = static_cast<ptrdiff_t>(weight.shape[0]) / groups_;
  const auto row_length = static_cast<int32_t>(taps * channels);
  depth_ = rows.taps * row_length;
  in_order_ =
      !halved_ && filter_.channel_step == 1 &&
      (taps == 1 || columns.weight_step == static_cast<int>(channels)) &&
      (rows.taps == 1 || rows.weight_step == row_length);
  const bool is_unsigned = x.dtype == DType::kU8;
  flip_ = is_unsigned ? 0x80808080 : 0;
  const int32_t addend =
      (is_unsigned ? 128 : 0) - call.attributes->input_offset();
  addend_ = dsp::PairOf(addend, addend);
}

[[gnu::noinline]] void ByteConvolution::WidenSlices(ptrdiff_t group,
                                                    int32_t first,
                                                    int32_t count) {
  // What is left of the last word's even and odd pairs, by the count's rest.
  static constexpr Quad kMasks[] = {
      {~0U, ~0U}, {0xffff, 0}, {0xffff, 0xffff}, {~0U, 0xffff}};
  const int places = layer_.places;
  const uint32_t flip = flip_;
  const dsp::Pair addend = addend_;
  const int32_t words = slices_.words = (count + 3) / 4;
  for (int p = 0; p < places; ++p) {
    Corner corner = layer_.corners[p];
    corner.x +=
        group * static_cast<ptrdiff_t>(image_.channels) * image_.channel_step;
    const std::byte* from = image_.Slice(corner, first, count, spare_);
    const std::byte* const last = from + 4 * (words - 1);
    Quad* to = slices_.quads + p;
    for (;; from += 4, to += places) {
      const uint32_t word = dsp::LoadWord(from) ^ flip;
      *to = {dsp::Widen<int8_t, 0>(word, addend),
             dsp::Widen<int8_t, 1>(word, addend)};
      if (from == last) break;
    }
    if (count % 4 == 0) continue;
    to->even &= kMasks[count % 4].even;
    to->odd &= kMasks[count % 4].odd;
  }
}

[[gnu::noinline]] void ByteConvolution::Multiply(const Filters& filters,
                                                 int32_t first, int32_t count) {
  const auto add = kAddProducts[layer_.places - 1];
  // A last word that is not whole may reach into the next output's weights.
  ptrdiff_t done = 0;
  if (in_order_ && (count % 4 == 0 || filters.step >= 4)) {
    const ptrdiff_t end = filters.count - (count % 4 == 0 ? 0 : 1);
    if (layer_.places == 1) {
      done = end / 4 * 4;
      AddProductsInFours(slices_, {filters.weights + first, filters.step, done},
                         sums_);
    }
    if (done < end) {
      add(slices_,
          {filters.weights + first + done * filters.step, filters.step,
           end - done},
          sums_ + done);
    }
    done = end;
  }
  for (; done < filters.count; ++done) {
    const Corner corner = {filters.weights + done * filters.step, 0, 0};
    const std::byte* weights =
        filter_.Slice(corner, halved_ ? first / 2 : first,
                      halved_ ? count / 2 : count, spare_);
    if (halved_) {
      for (int32_t i = count / 2; i-- > 0;) {
        const auto both = static_cast<int8_t>(weights[i]);
        spare_[2 * i + 1] = static_cast<std::byte>(both >> 4);
        spare_[2 * i] =
            static_cast<std::byte>(static_cast<int8_t>(both << 4) >> 4);
      }
      weights = spare_;
    }
    add(slices_, {weights, 0, 1}, sums_ + done * layer_.places);
  }
}

// Takes off each output's zero point times the sum of the slice.
[[gnu::noinline]] void ByteConvolution::SubtractZeros(ptrdiff_t first_output,
                                                      ptrdiff_t outputs) {
  const int places = layer_.places;
  uint32_t totals[ByteLayer::kMostPlaces] = {};
  std::memset(spare_, 1, sizeof spare_);
  kAddProducts[places - 1](slices_, {spare_, 0, 1}, totals);
  const Channels<int8_t> zeros(weight_zeros_);
  for (ptrdiff_t i = 0; i < outputs; ++i) {
    const auto zero = static_cast<uint32_t>(+zeros[first_output + i]);
    for (int p = 0; p < places; ++p) sums_[i * places + p] -= zero * totals[p];
  }
}

void ByteConvolution::Run() {
  while (layer_.NextPlaces()) {
    const ptrdiff_t most = ByteLayer::kSums / layer_.places;
    for (ptrdiff_t group = 0; group < groups_; ++group) {
      for (ptrdiff_t done = 0; done < outputs_; done += most) {
        const ptrdiff_t output = group * outputs_ + done;
        const Filters filters = {weights_ + output * filter_step_, filter_step_,
                                 std::min(most, outputs_ - done)};
        std::memset(sums_, 0, filters.count * layer_.places * sizeof *sums_);
        for (int32_t first = 0; first < depth_; first += kSlice) {
          const int32_t count = std::min(kSlice, depth_ - first);
          // A window of one slice serves all the group's outputs.
          if (done == 0 || depth_ > kSlice) WidenSlices(group, first, count);
          Multiply(filters, first, count);
          if (weight_zeros_.present()) SubtractZeros(output, filters.count);
        }
        layer_.Finish(sums_, output, filters.count);
      }
    }
  }
}

}  // namespace

bool IsByteConv(const Call& call) {
  // So that no index overflows 32 bits.
  constexpr int64_t kLargest = 1 << 28;
  const fb::Attributes& a = *call.attributes;
  const TensorRef& x = call.operands[IntegerConvOp::kX];
  const auto is_small = [](std::span<const int64_t> numbers) {
    return std::ranges::all_of(numbers, [](int64_t n) { return n < kLargest; });
  };
  const int64_t weights =
      ElementCount(call.operands[IntegerConvOp::kWeight].shape);
  return x.dtype != DType::kI16 && x.rank() <= 4 && !a.transposed() &&
         !a.packed() && ElementCount(x.shape) > 0 && weights < kLargest &&
         math::BoundsOf(x.dtype).Clamp(a.padding()) == a.padding() &&
         std::abs(a.input_offset()) <= UINT8_MAX && is_small(x.shape) &&
         is_small(AsSpan(a.pads_before())) && is_small(AsSpan(a.pads_after()));
}

Status ByteConv(const Call& call) {
  ByteConvolution(call).Run();
  return {};
}

}  // namespace memplan::reference
