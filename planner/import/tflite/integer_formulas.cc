#include "planner/import/tflite/integer_formulas.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "planner/build/constants.h"
#include "planner/build/quantized.h"

namespace memplan::tflite {
namespace {

// An entry of a curve's table holds a value, and in these low bits the step to
// the next.
constexpr int kCurveStepBits = 10;

// The sigmoid of 0, 1/24, 2/24 and so on, in 16 bits. Each sample is raised by
// half of what the chord after it lacks at its middle. From the last entry on,
// the value is `limit`.
std::vector<int32_t> SigmoidTable(int32_t limit) {
  constexpr int kLast = 255;
  const auto sample = [](int i) -> int32_t {
    const auto at = [](double x) { return 65536 / (1 + std::exp(-x / 24)); };
    const double lack = at(i + 0.5) - (at(i) + at(i + 1)) / 2;
    return i == kLast ? UINT16_MAX : std::lround(at(i) + lack / 2);
  };
  std::vector<int32_t> table;
  for (int i = 0; i < kLast; ++i) {
    table.push_back(sample(i) << kCurveStepBits | (sample(i + 1) - sample(i)));
  }
  table.push_back(limit << kCurveStepBits);
  return table;
}

// `function` at the ends of 512 equal parts of [first, last], corrected like
// the sigmoid's samples. Every rounding to float is the host's.
Tensor AddSampled(Graph& graph, const char* kind, float (*function)(float),
                  float first, float last) {
  constexpr int kParts = 512;
  constexpr float kUnit = 2.0F / UINT16_MAX;
  constexpr float kOne = 65536 / (kUnit * INT16_MAX - kUnit * INT16_MIN);
  const float step = (last - first) / kParts;
  const auto place = [&](int i) {
    return first + static_cast<float>(i) * step;
  };
  const auto rounded = [&](float x) { return std::round(function(x) * kOne); };
  std::vector<int16_t> table;
  const auto append = [&](float value) {
    table.push_back(static_cast<int16_t>(std::min<float>(value, INT16_MAX)));
  };
  for (int i = 0; i < kParts; ++i) {
    const float value = rounded(place(i));
    const float chord = std::round((function(place(i + 1)) * kOne + value) / 2);
    append(value - std::round((chord - rounded(place(i) + step / 2)) / 2));
  }
  append(rounded(last));
  return AddConstant(graph, kind, DType::kI16, {kParts + 1}, table);
}

}  // namespace

NearestPower::NearestPower(float scale) {
  Require(scale > 0 && std::isfinite(scale));
  const float log2 = std::log(scale) * (1 / std::log(2.0F));
  exponent = static_cast<int>(std::round(log2));
  exact = std::abs(log2 - static_cast<float>(exponent)) < 1e-3F;
}

Tensor IntegerFormulas::Stored(const Pointwise& value, DType dtype,
                               const Dims& shape) {
  Tensor y = build_.Temporary(dtype, shape);
  value.StoreExact(build_, y);
  return y;
}

Tensor IntegerFormulas::Entries(const Tensor& table, const Tensor& index) {
  Tensor y = build_.Temporary(table.dtype, index.shape);
  build_.Gather(SlicesAt(table, 0, index), y);
  return y;
}

Tensor IntegerFormulas::Log2(const Pointwise& x, const Dims& shape) {
  Pointwise bits = Choose(x >> 16, 16, 0);
  for (const int more : {8, 4, 2, 1}) {
    const Pointwise tried = bits + more;
    bits = Choose(x >> tried, tried, bits);
  }
  return Stored(bits, DType::kI8, shape);
}

// Both read one table, since tanh(x) is 2 sigmoid(2x) - 1.
void IntegerFormulas::Curve(Function function, const Tensor& x,
                            CurveInput input, const Tensor& y) {
  Require(input.multiplier <= UINT16_MAX && input.shift < 32);
  const bool tanh = function == Function::kTanh;
  // Of the position between two entries.
  const int bits = tanh ? 8 : 9;
  const Pointwise scaled =
      ShiftRounding(Pointwise(x) * input.multiplier, input.shift);
  const Pointwise size(Function::kAbs, {scaled});
  const std::vector<int32_t> table = SigmoidTable(UINT16_MAX - (tanh ? 0 : 1));
  const Tensor entry = Entries(
      AddConstant(graph_, "sigmoids", DType::kI32, {std::ssize(table)}, table),
      Stored(Least(size >> bits, table.size() - 1), DType::kI32, y.shape));
  const Pointwise sigmoid =
      ((entry >> kCurveStepBits) << bits) +
      LowBits(size, bits) * LowBits(entry, kCurveStepBits);
  const int dropped = tanh ? 8 : 10;
  const int64_t one = int64_t{65536} << bits;
  const int64_t offset = (1 << (dropped - 1)) - (tanh ? one / 2 : 0);
  (Choose(scaled < 0, one + offset - 1 - sigmoid, sigmoid + offset) >> dropped)
      .StoreExact(build_, y);
}

// The table spans the range of an i16.
void IntegerFormulas::Interpolate(const Tensor& table, const Tensor& x,
                                  const Tensor& y) {
  const Tensor index = Stored((x >> 7) + 256, DType::kI32, x.shape);
  const Pointwise low = Entries(table, index);
  const Pointwise high = Entries(Slice(table, 0, 1, table.shape[0] - 1), index);
  (low + ShiftRounding((high - low) * LowBits(x, 7), 7)).StoreExact(build_, y);
}

void IntegerFormulas::Softmax(const Tensor& x, double scale, const Tensor& y) {
  Require(x.rank() > 0 && x.shape == y.shape && x.shape.back() <= UINT16_MAX);
  const Dims last = {std::ssize(x.shape) - 1};
  const Dims rows = ReducedShape(x.shape, last);
  const Tensor largest = build_.Temporary(DType::kI16, rows);
  build_.Reduce(Reduction::kMax, x, last, largest);

  // The exponentials' table covers -10 to 0.
  const Tensor exponent = build_.Temporary(DType::kI16, x.shape);
  QuantizedBuilder(build_, graph_)
      .Rescale({{Stored(Pointwise(x) - largest, DType::kI32, x.shape), {}}},
               {exponent, ToScaling(scale / (10.0 / UINT16_MAX),
                                    Rounding::kTwice, INT16_MAX)},
               {.rounding = Rounding::kTwice});
  const Tensor powers = build_.Temporary(DType::kI16, x.shape);
  Interpolate(AddSampled(
                  graph_, "exponentials", [](float t) { return std::exp(t); },
                  10.0F / UINT16_MAX * -UINT16_MAX, 0),
              exponent, powers);

  // The sum is 2^bits * (1 + t), and the reciprocals' table covers t.
  const Tensor sum = build_.Temporary(DType::kI32, rows);
  build_.Reduce(Reduction::kSum, powers, last, sum);
  const Pointwise bits = Log2(sum, rows);
  const Pointwise fraction = ShiftRounding(sum << (30 - bits), 14) - (3 << 15);
  const Tensor reciprocal = build_.Temporary(DType::kI16, rows);
  Interpolate(AddSampled(
                  graph_, "reciprocals", [](float t) { return 1 / (1 + t); }, 0,
                  1.0F / UINT16_MAX * UINT16_MAX),
              Stored(Least(fraction, INT16_MAX), DType::kI16, rows),
              reciprocal);
  Least((Pointwise(powers) * reciprocal + (1 << (bits - 1))) >> bits, INT16_MAX)
      .StoreExact(build_, y);
}

}  // namespace memplan::tflite
