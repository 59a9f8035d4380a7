// A depthwise kIntegerConv of bytes, four channels to a word.

#include <algorithm>

#include "runtime/reference/dsp.h"
#include "runtime/reference/integer_layer.h"
#include "runtime/reference/kernels.h"

namespace memplan::reference {
namespace {

// The part of a window that lies within x.
struct Patch {
  const std::byte* x;
  const std::byte* weights;
  int32_t rows;
  int32_t columns;
};

// Moves the patch past the taps that are before x, and counts those within it.
[[gnu::always_inline]] inline int32_t Trim(const Slide& slide, int32_t origin,
                                           Patch& patch) {
  const int32_t skipped =
      origin < 0 ? (slide.dilation - 1 - origin) / slide.dilation : 0;
  const int32_t end = std::min(
      slide.taps, (slide.input - origin + slide.dilation - 1) / slide.dilation);
  if (end <= skipped) return 0;
  patch.x += (origin + skipped * slide.dilation) * slide.x_step;
  patch.weights += skipped * slide.weight_step;
  return end - skipped;
}

// From one tap to the next.
struct TapSteps {
  ptrdiff_t x_row;
  ptrdiff_t x_column;
  ptrdiff_t weight_row;
  ptrdiff_t weight_column;
};

// Sets the sums of `count` channels, a multiple of four, which lie `places`
// apart. T is x's type. `Columns` is the patch's, or 0 for any number.
template <typename T, int Columns>
[[gnu::noinline]] void SumPatch(const Patch& patch, const TapSteps& steps,
                                dsp::Pair addend, ptrdiff_t first,
                                ptrdiff_t count, int places, uint32_t* sums) {
  const ptrdiff_t x_step = steps.x_column;
  const ptrdiff_t weight_step = steps.weight_column;
  for (ptrdiff_t channel = first; channel != first + count; channel += 4) {
    uint32_t a = 0, b = 0, c = 0, d = 0;
    const std::byte* x = patch.x + channel;
    const std::byte* weights = patch.weights + channel;
    const auto add_tap = [&](ptrdiff_t tap) __attribute__((always_inline)) {
      const uint32_t inputs = dsp::LoadWord(x + tap * x_step);
      const uint32_t factors = dsp::LoadWord(weights + tap * weight_step);
      dsp::Pair p = dsp::Widen<T, 0>(inputs, addend);
      dsp::Pair q = dsp::Widen<0>(factors);
      a = dsp::AddLow(p, q, a);
      c = dsp::AddHigh(p, q, c);
      p = dsp::Widen<T, 1>(inputs, addend);
      q = dsp::Widen<1>(factors);
      b = dsp::AddLow(p, q, b);
      d = dsp::AddHigh(p, q, d);
    };
    for (int32_t rows = patch.rows;;) {
      if constexpr (Columns == 0) {
        for (ptrdiff_t tap = 0; tap < patch.columns; ++tap) add_tap(tap);
      } else {
#pragma GCC unroll 4
        for (ptrdiff_t tap = 0; tap < Columns; ++tap) add_tap(tap);
      }
      if (--rows <= 0) break;
      x += steps.x_row;
      weights += steps.weight_row;
    }
    for (const uint32_t sum : {a, b, c, d}) {
      *sums = sum;
      sums += places;
    }
  }
}

}  // namespace

bool IsDepthwise(const Call& call) {
  using enum IntegerConvOp::Operand;
  const auto o = call.operands;
  const fb::Attributes& a = *call.attributes;
  return IsByteConv(call) && a.groups() >= 4 && a.groups() == o[kX].shape[1] &&
         a.groups() == o[kY].shape[1] && o[kX].strides[1] == 1 &&
         o[kWeight].strides[0] == 1 && !o[kWeightZeros].present() &&
         (a.padding() == a.input_offset() ||
          (std::ranges::count(AsSpan(a.pads_before()), 0) +
           std::ranges::count(AsSpan(a.pads_after()), 0)) ==
              2 * std::ssize(o[kX].shape) - 4);
}

Status Depthwise(const Call& call) {
  const TensorRef& x = call.operands[IntegerConvOp::kX];
  ByteLayer layer(call);
  // Where no two taps lie within x, the product might overflow.
  const auto x_step = [](const Slide& slide) {
    return slide.taps > 1 && slide.dilation < slide.input
               ? slide.x_step * slide.dilation
               : 0;
  };
  const TapSteps steps = {x_step(layer.rows), x_step(layer.columns),
                          layer.rows.weight_step, layer.columns.weight_step};
  const int32_t offset = call.attributes->input_offset();
  const dsp::Pair addend = dsp::PairOf(-offset, -offset);
  const auto channels = static_cast<ptrdiff_t>(x.shape[1]);
  const bool is_signed = x.dtype == DType::kI8;
  Patch patches[ByteLayer::kMostPlaces];
  // With room to step past the last sum.
  uint32_t sums[ByteLayer::kSums + ByteLayer::kMostPlaces];
  while (layer.NextPlaces()) {
    for (int p = 0; p < layer.places; ++p) {
      const Corner& corner = layer.corners[p];
      Patch& patch = patches[p];
      patch.x = corner.x;
      patch.weights = call.operands[IntegerConvOp::kWeight].data;
      patch.rows = Trim(layer.rows, corner.row, patch);
      patch.columns =
          patch.rows > 0 ? Trim(layer.columns, corner.column, patch) : 0;
    }
    const ptrdiff_t most = ByteLayer::kSums / layer.places / 4 * 4;
    for (ptrdiff_t first = 0, count = 0; first < channels; first += count) {
      // The last few channels are done with some of those before them.
      first = std::min(first, channels - 4);
      count = std::min(most, (channels - first) / 4 * 4);
      for (int p = 0; p < layer.places; ++p) {
        const auto sum = !is_signed                ? SumPatch<uint8_t, 0>
                         : patches[p].columns == 3 ? SumPatch<int8_t, 3>
                                                   : SumPatch<int8_t, 0>;
        sum(patches[p], steps, addend, first, count, layer.places, sums + p);
      }
      layer.Finish(sums, first, count);
    }
  }
  return {};
}

}  // namespace memplan::reference
