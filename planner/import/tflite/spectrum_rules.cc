// The operators of TFLite Micro's signal library that turn a frame of samples
// into features.

#include <bit>
#include <cmath>
#include <vector>

#include "planner/build/constants.h"
#include "planner/build/fourier.h"
#include "planner/import/tflite/integer_formulas.h"
#include "planner/import/tflite/rules.h"

namespace memplan::tflite {
namespace {

constexpr int64_t kLongestTransform = 1 << 16;
constexpr int64_t kMostFilterTaps = 1 << 20;

// An operand of that type and of rank 1. Steps do not compute with unsigned
// types, so those are seen as signed.
Tensor AsLine(Tensor x, DType dtype) {
  Require(x.dtype == dtype && x.rank() == 1 && x.shape[0] > 0);
  if (dtype == DType::kU32) x.dtype = DType::kI32;
  if (dtype == DType::kU64) x.dtype = DType::kI64;
  return x;
}

Pointwise UnsignedArg(OperatorCall& call, size_t i) {
  return LowBits(AsLine(call.Arg(i), DType::kU32), 32);
}

void LowerWindow(OperatorCall& call) {
  const Tensor weights = AsLine(call.Arg(1), DType::kI16);
  const Dims frames = {ElementCount(call.Arg(0).shape) / weights.shape[0],
                       weights.shape[0]};
  Saturated16(Pointwise(ViewAs(call.Arg(0), frames)) * weights >>
              call.CustomInt("shift", 0, 31))
      .StoreExact(call, ViewAs(call.Result(), frames));
}

// A frame with -32768 is left as it is. The host overflows on that value, and
// then goes by the samples after it.
void LowerAutoScale(OperatorCall& call) {
  IntegerFormulas formulas(call, call.graph());
  const Tensor x = AsLine(call.Arg(0), DType::kI16);
  const Tensor highest = call.Temporary(x.dtype, {});
  const Tensor lowest = call.Temporary(x.dtype, {});
  call.Reduce(Reduction::kMax, x, {0}, highest);
  call.Reduce(Reduction::kMin, x, {0}, lowest);
  const Tensor largest = formulas.Stored(
      Greatest(highest, 0 - Pointwise(lowest)), DType::kI32, {});
  const Tensor bits = ViewAs(call.Result(1), {});
  Choose(largest, Greatest(14 - Pointwise(formulas.Log2(largest, {})), 0), 0)
      .StoreExact(call, bits);
  (Pointwise(x) << bits).StoreExact(call, AsLine(call.Result(), x.dtype));
}

// A spectrum has the two parts of each bin side by side.
void LowerRealFourier(OperatorCall& call, bool inverse) {
  const int64_t length = call.CustomInt("fft_length", 4, kLongestTransform);
  const Tensor x = call.Arg(0);
  const Tensor y = call.Result();
  Require(x.rank() > 0 && ElementCount(x.shape) > 0 && x.dtype == y.dtype &&
          length % 2 == 0);
  const int64_t rows = ElementCount(x.shape) / x.shape.back();
  const int64_t samples = inverse ? length : x.shape.back();
  Require(samples <= length);
  Tensor signal = ViewAs(inverse ? y : x, {rows, samples});
  const Tensor spectrum = ViewAs(inverse ? x : y, {rows, length / 2 + 1, 2});
  if (IsFloat(x.dtype)) {
    signal = Unsqueeze(signal, 2);
    return Fourier(call, call.graph(), inverse ? spectrum : signal, 1,
                   inverse ? signal : spectrum,
                   {.length = length,
                    .inverse = inverse,
                    .scale = inverse ? 1 / static_cast<double>(length) : 1});
  }
  Require(x.dtype == DType::kI16 || x.dtype == DType::kI32);
  if (!std::has_single_bit(static_cast<uint64_t>(length))) {
    Decline("on integers, its length must be a power of two");
  }
  if (samples < length) {
    const Tensor padded = call.Temporary(x.dtype, {rows, length});
    call.Pad(signal, padded,
             {.before = {0, 0}, .after = {0, length - samples}});
    signal = padded;
  }
  IntegerFourier(call, call.graph(), signal, spectrum, inverse);
}

// The bins outside the range, which the host does not write, are zero.
void LowerEnergy(OperatorCall& call) {
  const Tensor x = call.Arg(0);
  const Tensor y = AsLine(call.Result(), DType::kU32);
  const int64_t bins = std::min(y.shape[0], AsLine(x, x.dtype).shape[0] / 2);
  const int64_t end = call.CustomInt("end_index", 1, bins);
  const int64_t first = call.CustomInt("start_index", 0, end - 1);
  const Pointwise real = Slice(x, 0, 2 * first, end - first, 2);
  const Pointwise imaginary = Slice(x, 0, 2 * first + 1, end - first, 2);
  call.Fill(y, 0);
  (real * real + imaginary * imaginary)
      .StoreExact(call, Slice(y, 0, first, end - first));
}

// The bins of band b count for channel b - 1 by their weights, and for channel
// b by their "unweights".
void LowerFilterBank(OperatorCall& call) {
  enum : uint8_t {
    kWeights = 1,
    kUnweights,
    kFirstBins,
    kFirstWeights,
    kWidths
  };
  IntegerFormulas formulas(call, call.graph());
  const Tensor x = AsLine(call.Arg(0), DType::kU32);
  const Tensor y = AsLine(call.Result(), DType::kU64);
  const Dims first_bins = call.Ints(kFirstBins);
  const Dims first_weights = call.Ints(kFirstWeights);
  const Dims widths = call.Ints(kWidths);
  const size_t channels = y.shape[0];
  Require(call.CustomInt("num_channels") >= y.shape[0] &&
          channels < std::min({first_bins.size(), first_weights.size(),
                               widths.size()}));
  call.Fill(y, 0);
  for (const size_t operand : {kWeights, kUnweights}) {
    const Dims factors = call.Ints(operand);
    std::vector<int32_t> bins, weights, targets;
    for (size_t channel = 0; channel < channels; ++channel) {
      const size_t band = operand == kWeights ? channel + 1 : channel;
      Require(std::ssize(bins) + widths[band] <= kMostFilterTaps);
      for (int64_t i = 0; i < widths[band]; ++i) {
        const int64_t bin = first_bins[band] + i;
        const size_t place = first_weights[band] + i;
        Require(place < factors.size());
        if (factors[place] == 0) continue;
        Require(bin >= 0 && bin < x.shape[0]);
        bins.push_back(static_cast<int32_t>(bin));
        weights.push_back(static_cast<int32_t>(factors[place]));
        targets.push_back(static_cast<int32_t>(channel));
      }
    }
    if (bins.empty()) continue;
    const Dims taps = {std::ssize(bins)};
    const auto list = [&](const std::vector<int32_t>& values) {
      return AddConstant(call.graph(), "filters", DType::kI32, taps, values);
    };
    const Pointwise energies = LowBits(formulas.Entries(x, list(bins)), 32);
    call.Scatter(formulas.Stored(energies * list(weights), DType::kI64, taps),
                 SlicesAt(y, 0, list(targets)), {.accumulate = true});
  }
}

// To the nearest whole number that half of the input's bits can hold. An f64
// is less than 1 from it.
void LowerSquareRoot(OperatorCall& call) {
  const Tensor x = AsLine(call.Arg(0), DType::kU64);
  const Tensor estimate = call.Temporary(DType::kF64, x.shape);
  const Pointwise value = x;
  Pointwise(Function::kSqrt, {Choose(value < 0, value + 0x1p64, value)})
      .Store(call, estimate);
  const Pointwise root = call.Cast(estimate, DType::kI64);
  const Pointwise nearest = root + (root < value - root * root);
  (Least(nearest, Choose(value >> 32, UINT32_MAX, UINT16_MAX)) >>
   ViewAs(call.Cast(call.Arg(1), DType::kI32), {}))
      .StoreExact(call, AsLine(call.Result(), DType::kU32));
}

// The estimate of each channel's noise follows its signal slowly, with other
// factors in the odd channels.
void LowerSpectralSubtraction(OperatorCall& call) {
  IntegerFormulas formulas(call, call.graph());
  const Dims shape = {call.CustomInt("num_channels", 1)};
  const int64_t extra = call.CustomInt("smoothing_bits", 0, 31);
  const int64_t point = call.CustomInt("spectral_subtraction_bits", 0, 32);
  const Tensor x = ViewAs(AsLine(call.Arg(0), DType::kU32), shape);
  const Tensor noise = call.OwnState(".noise", DType::kI32, shape);
  const auto widened = [&](const Tensor& signal) {
    return LowBits(Pointwise(signal) << extra, 32);
  };
  const auto follow = [&](int64_t first, const std::string& prefix) {
    const auto part = [&](const Tensor& all) {
      return Slice(all, 0, first, (shape[0] - first + 1) / 2, 2);
    };
    ((widened(part(x)) * call.CustomInt(prefix + "smoothing") +
      LowBits(part(noise), 32) *
          call.CustomInt(prefix + "one_minus_smoothing")) >>
     point)
        .StoreExact(call, part(noise));
  };
  follow(0, "");
  if (shape[0] > 1) follow(1, "alternate_");
  const Pointwise signal = widened(x);
  const Pointwise removed = Least(LowBits(noise, 32), signal);
  const Pointwise floor = LowBits(
      LowBits(x, 32) * call.CustomInt("min_signal_remaining") >> point, 32);
  Greatest((signal - removed) >> extra, floor)
      .StoreExact(call, AsLine(call.Result(), DType::kU32));
  if (call.CustomInt("clamping") != 0) removed.StoreExact(call, noise);
  call.Copy(noise, AsLine(call.Result(1), DType::kU32));
}

// Divides each channel by a power of its noise, and compresses the result. For
// each octave of the noise, the table has the three terms of a parabola.
void LowerGainControl(OperatorCall& call) {
  IntegerFormulas formulas(call, call.graph());
  const Tensor y = AsLine(call.Result(), DType::kU32);
  const Tensor table = AsLine(call.Arg(2), DType::kI16);
  Require(table.shape[0] > 2);
  const Pointwise noise = UnsignedArg(call, 1);
  const Pointwise octave = formulas.Log2(noise, y.shape);
  const Tensor index = formulas.Stored(Choose(noise < 2, noise, 4 * octave - 2),
                                       DType::kI32, y.shape);
  std::vector<Pointwise> terms;
  for (int64_t i = 0; i < 3; ++i) {
    terms.emplace_back(
        formulas.Entries(Slice(table, 0, i, table.shape[0] - 2), index));
  }
  const Pointwise t = LowBits(noise << 10 >> octave, 10);
  const Tensor gain = formulas.Stored(
      terms[0] + ShiftRounding(((terms[2] * t >> 5) + (terms[1] << 5)) * t, 15),
      DType::kI16, y.shape);
  const Pointwise ratio = LowBits(UnsignedArg(call, 0) * LowBits(gain, 32) >>
                                      call.CustomInt("snr_shift", 0, 32),
                                  32);
  Choose(ratio < 8192, ratio * ratio >> 20, (ratio >> 6) - 64)
      .StoreExact(call, y);
}

// With 16 bits after the point, log2(2^n (1 + t)) is n + t plus a correction
// from a table.
void LowerLogarithm(OperatorCall& call) {
  constexpr int kParts = 128;
  constexpr int64_t kLn2 = 45426;
  IntegerFormulas formulas(call, call.graph());
  const Tensor y = AsLine(call.Result(), DType::kI16);
  std::vector<int16_t> corrections;
  for (int i = 0; i <= kParts; ++i) {
    const double t = static_cast<double>(i) / kParts;
    corrections.push_back(
        static_cast<int16_t>(std::lround(65536 * (std::log2(1 + t) - t))));
  }
  const Tensor table = AddConstant(call.graph(), "logarithms", DType::kI16,
                                   {kParts + 1}, corrections);
  const Pointwise x = formulas.Stored(
      Greatest(LowBits(UnsignedArg(call, 0)
                           << call.CustomInt("input_correction_bits", 0, 31),
                       32),
               1),
      DType::kI64, y.shape);
  const Pointwise n = formulas.Log2(x, y.shape);
  const Pointwise t =
      formulas.Stored(LowBits(x << 16 >> n, 16), DType::kI32, y.shape);
  const Tensor index = formulas.Stored(t >> 9, DType::kI32, y.shape);
  const Pointwise low = formulas.Entries(table, index);
  const Pointwise high = formulas.Entries(Slice(table, 0, 1, kParts), index);
  const Pointwise log2 = formulas.Stored(
      (n << 16) + t + low + ((high - low) * LowBits(t, 9) >> 16), DType::kI32,
      y.shape);
  const Pointwise scaled =
      ShiftRounding(log2 * kLn2, 16) * call.CustomInt("output_scale");
  Least(LowBits(ShiftRounding(scaled, 16), 16), INT16_MAX).StoreExact(call, y);
}

}  // namespace

void AddSpectrumRules(Rules& rules) {
  rules.Add("CUSTOM.SignalWindow:int16", LowerWindow);
  rules.Add("CUSTOM.SignalFftAutoScale", LowerAutoScale);
  rules.Add("CUSTOM.SignalRfft", LowerRealFourier, false);
  rules.Add("CUSTOM.SignalIrfft", LowerRealFourier, true);
  rules.Add("CUSTOM.SignalEnergy:int16", LowerEnergy);
  rules.Add("CUSTOM.SignalFilterBank", LowerFilterBank);
  rules.Add("CUSTOM.SignalFilterBankSquareRoot", LowerSquareRoot);
  rules.Add("CUSTOM.SignalFilterBankSpectralSubtraction",
            LowerSpectralSubtraction);
  rules.Add("CUSTOM.SignalPCAN", LowerGainControl);
  rules.Add("CUSTOM.SignalFilterBankLog", LowerLogarithm);
}

}  // namespace memplan::tflite
