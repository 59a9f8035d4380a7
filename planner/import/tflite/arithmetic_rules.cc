// Elementwise operators of several tensors, and running sums.

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

#include "planner/build/assertions.h"
#include "planner/build/constants.h"
#include "planner/build/pointwise.h"
#include "planner/import/tflite/fixed_point.h"
#include "planner/import/tflite/rules.h"

namespace memplan::tflite {
namespace {

using ScaledValues = QuantizedBuilder::Scaled;

ScaledValues ScaledBy(const Quantized& x, double scale) {
  return {x.values, FixedScale(scale, x.zero_point())};
}

// Of the stored values, whatever their scales.
void LowerPlain(OperatorCall& call, Function function, const Tensor& y) {
  const Tensor a = call.Arg(0);
  const Tensor b = call.Arg(1);
  Require(a.dtype == b.dtype);
  const bool divides = function == Function::kDivTrunc ||
                       function == Function::kDivFloor ||
                       function == Function::kRemainder;
  if (divides && !IsFloat(b.dtype)) {
    AssertNoZero(call, b, kIntegerDivisionByZero);
  }
  call.Map(function, {a, b}, y);
}

// Of values less their zero points.
int32_t FixedQuotient(int32_t a, int32_t b, const fb::Scaling& scale) {
  if (b == 0) return a < 0 ? INT16_MIN : INT16_MAX;
  if (b < 0) return FixedQuotient(-a, -b, scale);
  // b is 2^power times a number from 1 to 2.
  const int power = 31 - std::countl_zero(static_cast<uint32_t>(b));
  const int32_t inverse = FixedOneOverOnePlus((b << (31 - power)) & INT32_MAX);
  const int room = std::countl_zero(static_cast<uint32_t>(a < 0 ? ~a : a)) - 1;
  const int32_t quotient = DoublingHighProduct(a << room, inverse);
  const int shift = scale.shift() - power - room;
  return shift < kLeastShift ? 0
                             : ScaleTwice(quotient, scale.multiplier(), shift);
}

// By a table: of each dividend if the divisor is one constant, else of each
// pair.
void DivideQuantized(OperatorCall& call, const Quantized& a, const Quantized& b,
                     const Quantized& y, const Requantization& rule) {
  const DType dtype = y.values.dtype;
  Require(ElementBytes(dtype) == 1 && a.values.dtype == dtype &&
          b.values.dtype == dtype);
  const fb::Scaling scale =
      FixedScale(a.scale() / (double{b.scale()} * y.scale()));
  const auto quotient = [&](int32_t top, int32_t bottom) {
    return rule.bounds.Clamp(
        int64_t{FixedQuotient(top - a.zero_point(), bottom - b.zero_point(),
                              scale)} +
        y.zero_point());
  };
  if (ElementCount(b.values.shape) == 1 && call.IsConstant(1)) {
    const auto divisor = static_cast<int32_t>(call.Int(1));
    return call.quantized().Lookup(
        a.values, y.values, [&](int32_t x) { return quotient(x, divisor); });
  }
  const auto [lowest, highest] = Bounds().Within(dtype);
  std::string entries;
  for (int32_t top = lowest; top <= highest; ++top) {
    for (int32_t bottom = lowest; bottom <= highest; ++bottom) {
      entries.push_back(static_cast<char>(quotient(top, bottom)));
    }
  }
  const Dims count = {std::ssize(entries)};
  const Tensor table = AddConstantBytes(call.graph(), "quotients", dtype, count,
                                        std::move(entries));
  const Tensor place = call.Temporary(DType::kI32, y.values.shape);
  ((Pointwise(a.values) - lowest) * kTableEntries + b.values - lowest)
      .StoreExact(call, place);
  call.Gather(SlicesAt(table, 0, place), y.values);
}

template <typename Options>
void LowerArithmetic(OperatorCall& call, Function function) {
  const Activation activation = call.Options<Options>().activation();
  if (!call.IsQuantized(0)) {
    if (function == Function::kDiv && !IsFloat(call.ArgInfo(0).dtype)) {
      function = Function::kDivTrunc;
    }
    return call.Activated(
        activation, [&](const Tensor& y) { LowerPlain(call, function, y); });
  }
  const Quantized a = call.QuantizedArg(0);
  const Quantized b = call.QuantizedArg(1);
  const Quantized y = call.QuantizedResult();
  const Requantization rule = ResultRule(y, activation);
  if (function == Function::kDiv) return DivideQuantized(call, a, b, y, rule);
  call.quantized().Combine(function, a, b, y, rule);
}

void LowerSquaredDifference(OperatorCall& call) {
  if (!call.IsQuantized(0)) {
    const Pointwise difference = Pointwise(call.Arg(0)) - call.Arg(1);
    const Pointwise square = difference * difference;
    const Tensor y = call.Result();
    return IsFloat(y.dtype) ? square.Store(call, y)
                            : square.StoreExact(call, y);
  }
  const Quantized a = call.QuantizedArg(0);
  const Quantized b = call.QuantizedArg(1);
  const Quantized y = call.QuantizedResult();
  const bool wide = y.values.dtype == DType::kI16;
  const uint8_t headroom = wide ? 0 : 7;
  const double unit = 2.0 * std::max(a.scale(), b.scale());
  const ScaledValues difference = {
      call.Temporary(wide ? DType::kI32 : DType::kI16, y.values.shape),
      FixedScale(1)};
  call.quantized().Rescale(
      {ScaledBy(a, a.scale() / unit), ScaledBy(b, b.scale() / unit)},
      difference, {Rounding::kTwice}, Function::kSub, headroom);
  call.quantized().Rescale(
      {difference, difference},
      ScaledBy(y, unit * unit / std::ldexp(y.scale(), 2 * headroom)),
      {Rounding::kTwice}, Function::kMul);
}

void LowerSquare(OperatorCall& call) {
  if (call.IsQuantized(0)) {
    return call.quantized().MapReal(call.QuantizedArg(0),
                                    call.QuantizedResult(),
                                    [](float x) { return x * x; });
  }
  call.Map(Function::kMul, {call.Arg(0), call.Arg(0)}, call.Result());
}

// Bytes are compared as real numbers with 8 bits after the point.
void LowerComparison(OperatorCall& call, Function function) {
  if (!call.IsQuantized(0) || call.ArgInfo(0).dtype == DType::kI16) {
    return LowerPlain(call, function, call.Result());
  }
  const auto comparable = [&](size_t i) {
    const Quantized x = call.QuantizedArg(i);
    const fb::Scaling scale = FixedScale(x.scale());
    Tensor fixed = call.Temporary(DType::kI32, x.values.shape);
    call.quantized().Lookup(x.values, fixed, [&](int32_t value) {
      return TimesScale((value - x.zero_point()) * 256, scale);
    });
    return fixed;
  };
  call.Map(function, {comparable(0), comparable(1)}, call.Result());
}

// Gives the result of i32 `sums` of the first input's values less their zero
// point. The kernels start their sums at minus the zero point, and so does
// this.
void GiveSums(OperatorCall& call, const Tensor& sums) {
  constexpr int kHeadroom = 19;
  const Quantized x = call.QuantizedArg(0);
  const Quantized y = call.QuantizedResult();
  Require(x.values.dtype == DType::kI8);
  ((Pointwise(sums) - x.zero_point()) * (1 << kHeadroom))
      .StoreExact(call, sums);
  call.quantized().Rescale(
      {{sums, FixedScale(1)}},
      ScaledBy(y, std::ldexp(x.scale(), -kHeadroom) / double{y.scale()}),
      {Rounding::kTwice});
}

void LowerAddN(OperatorCall& call) {
  const Tensor y = call.Result();
  const bool quantized = call.IsQuantized(0);
  const Tensor sums = quantized ? call.Temporary(DType::kI32, y.shape) : y;
  call.Map(Function::kAdd, {call.Arg(0), call.Arg(1)}, sums);
  for (size_t i = 2; i < call.arg_count(); ++i) {
    call.Map(Function::kAdd, {sums, call.Arg(i)}, sums);
  }
  if (!quantized) return;
  const int64_t zeros = call.QuantizedArg(0).zero_point() *
                        static_cast<int64_t>(call.arg_count());
  call.Map(Function::kSub, {sums, zeros}, sums);
  GiveSums(call, sums);
}

void LowerCumsum(OperatorCall& call) {
  const auto& options = call.Options<wire::Cumsum>();
  const bool quantized = call.IsQuantized(0);
  Tensor x = call.Arg(0);
  Require(x.rank() > 0 && x.shape == call.ResultInfo().shape);
  const size_t axis = WrapAxis(call.Int(1), x.rank());
  if (quantized) {
    x = call.Apply(Function::kSub, {x, call.QuantizedArg(0).zero_point()},
                   DType::kI32);
  }
  const Tensor sums =
      quantized ? call.Temporary(DType::kI32, x.shape) : call.Result();
  Tensor y = sums;
  if (options.reverse()) {
    x = Reverse(x, axis);
    y = Reverse(y, axis);
  }
  if (options.exclusive()) {
    call.Fill(Slice(y, axis, 0, 1), 0);
    y = Slice(y, axis, 1, y.shape[axis] - 1);
    x = Slice(x, axis, 0, y.shape[axis]);
  }
  if (y.shape[axis] > 0) call.Scan(Reduction::kSum, x, axis, y);
  if (quantized) GiveSums(call, sums);
}

void LowerSelect(OperatorCall& call, bool by_rows) {
  Tensor condition = call.Arg(0);
  const Tensor y = call.Result();
  while (by_rows && condition.rank() < y.rank()) {
    condition = Unsqueeze(condition, condition.rank());
  }
  Require(call.ArgInfo(1).dtype == y.dtype && call.ArgInfo(2).dtype == y.dtype);
  call.Map(Function::kWhere, {condition, call.Arg(1), call.Arg(2)}, y);
}

constexpr std::pair<const char*, Function> kComparisons[] = {
    {"EQUAL", Function::kEq},   {"NOT_EQUAL", Function::kNe},
    {"LESS", Function::kLt},    {"LESS_EQUAL", Function::kLe},
    {"GREATER", Function::kGt}, {"GREATER_EQUAL", Function::kGe},
};

constexpr std::pair<const char*, Function> kPlainFunctions[] = {
    {"MAXIMUM", Function::kMaximum},
    {"MINIMUM", Function::kMinimum},
    {"LOGICAL_AND", Function::kLogicalAnd},
    {"LOGICAL_OR", Function::kLogicalOr},
    {"FLOOR_DIV", Function::kDivFloor},
    {"FLOOR_MOD", Function::kRemainder},
    {"POW:float32 POW:int32", Function::kPow},
    {"ATAN2:float32", Function::kAtan2},
};

}  // namespace

void AddArithmeticRules(Rules& rules) {
  rules.Add("ADD", LowerArithmetic<wire::Add>, Function::kAdd);
  rules.Add("SUB", LowerArithmetic<wire::Sub>, Function::kSub);
  rules.Add("MUL", LowerArithmetic<wire::Mul>, Function::kMul);
  rules.Add("DIV", LowerArithmetic<wire::Div>, Function::kDiv);
  rules.Add("SQUARED_DIFFERENCE", LowerSquaredDifference);
  rules.Add("SQUARE", LowerSquare);
  rules.AddRows(kComparisons, LowerComparison);
  rules.AddRows(kPlainFunctions, [](OperatorCall& call, Function function) {
    LowerPlain(call, function, call.Result());
  });
  rules.Add("ADD_N", LowerAddN);
  rules.Add("CUMSUM", LowerCumsum);
  rules.Add("SELECT", LowerSelect, true);
  rules.Add("SELECT_V2", LowerSelect, false);
}

}  // namespace memplan::tflite
