// Functions of one tensor, conversions and softmax. On 8 bits most are a table,
// which is filled with the arithmetic of TFLite's kernel.

#include <algorithm>
#include <cmath>
#include <functional>
#include <utility>

#include "planner/build/formulas.h"
#include "planner/import/tflite/fixed_point.h"
#include "planner/import/tflite/rules.h"

namespace memplan::tflite {
namespace {

// Takes a stored value less its zero point, and gives the result likewise.
void Tabulate(OperatorCall& call,
              llvm::function_ref<double(int32_t)> function) {
  const Quantized x = call.QuantizedArg(0);
  const Quantized y = call.QuantizedResult();
  call.quantized().Lookup(x.values, y.values, [&](int32_t value) {
    return function(value - x.zero_point()) + y.zero_point();
  });
}

float InputScale(OperatorCall& call) { return call.QuantizedArg(0).scale(); }

double ScaleRatio(OperatorCall& call) {
  return double{InputScale(call)} / call.QuantizedResult().scale();
}

struct UnaryRule {
  Function function;
  // For a quantised input, where TFLite has no arithmetic of its own.
  float (*real)(float) = nullptr;
};

void LowerUnary(OperatorCall& call, UnaryRule rule) {
  if (!call.IsQuantized(0)) {
    return call.Map(rule.function, {call.Arg(0)}, call.Result());
  }
  Require(rule.real != nullptr);
  call.quantized().MapReal(call.QuantizedArg(0), call.QuantizedResult(),
                           rule.real);
}

constexpr std::pair<const char*, UnaryRule> kUnaryRules[] = {
    {"ABS", {Function::kAbs, [](float x) { return std::abs(x); }}},
    {"CEIL", {Function::kCeil}},
    {"COS", {Function::kCos, [](float x) { return std::cos(x); }}},
    {"EXP", {Function::kExp, [](float x) { return std::exp(x); }}},
    {"FLOOR", {Function::kFloor}},
    {"HARD_SWISH", {Function::kHardSwish}},
    {"LOG", {Function::kLog, [](float x) { return std::log(x); }}},
    {"LOGICAL_NOT", {Function::kLogicalNot}},
    {"LOGISTIC",
     {Function::kSigmoid, [](float x) { return 1 / (1 + std::exp(-x)); }}},
    {"NEG", {Function::kNeg, [](float x) { return -x; }}},
    {"ROUND", {Function::kRound}},
    {"RSQRT", {Function::kRsqrt}},
    {"SIGN", {Function::kSign}},
    {"SIN", {Function::kSin, [](float x) { return std::sin(x); }}},
    {"SQRT", {Function::kSqrt, [](float x) { return std::sqrt(x); }}},
    {"TANH", {Function::kTanh, [](float x) { return std::tanh(x); }}},
};

void LowerGelu(OperatorCall& call) {
  constexpr UnaryRule kExact = {Function::kGelu, [](float x) {
                                  return x * std::erfc(-x * 0.70710678F) / 2;
                                }};
  constexpr UnaryRule kRough = {Function::kGeluTanh, [](float x) {
                                  const float inner =
                                      0.79788456F * (x + 0.044715F * x * x * x);
                                  return x * (1 + std::tanh(inner)) / 2;
                                }};
  LowerUnary(call, call.Options<wire::Gelu>().approximate() ? kRough : kExact);
}

void LowerRelu(OperatorCall& call, float low, float high) {
  if (!call.IsQuantized(0)) {
    const Tensor y = call.Result();
    if (std::isinf(high)) return call.Map(Function::kRelu, {call.Arg(0)}, y);
    return call.Clamp(call.Arg(0), Convert(low, y.dtype),
                      Convert(high, y.dtype), y);
  }
  const Quantized x = call.QuantizedArg(0);
  // TFLite Micro's RELU6 leaves the values in its input's scheme.
  const bool keeps_scheme = high == 6 && x.values.dtype != DType::kU8;
  const Quantized y =
      keeps_scheme ? x.With(call.Result()) : call.QuantizedResult();
  call.quantized().Rescale(
      {{x.values, FixedScale(1, x.zero_point())}},
      {y.values, FixedScale(double{x.scale()} / y.scale(), y.zero_point())},
      {Rounding::kTwice, StoredRange(y, low, high)});
}

// y is x times `slope` from the zero point up. Below it, `write_lower` turns
// the smaller of x and its zero point into what is added or subtracted.
void JoinAtZero(
    OperatorCall& call, double slope, Function join,
    llvm::function_ref<void(const Tensor&, const Tensor&)> write_lower) {
  const Quantized x = call.QuantizedArg(0);
  const Quantized y = call.QuantizedResult();
  const QuantizedBuilder::Scaled input = {x.values,
                                          FixedScale(1, x.zero_point())};
  QuantizedBuilder build = call.quantized();
  const Tensor below = call.Temporary(x.values.dtype, x.values.shape);
  build.Rescale({input}, {below, input.scaling},
                {Rounding::kTwice, {.highest = x.zero_point()}});
  const Tensor lower = call.Temporary(y.values.dtype, y.values.shape);
  write_lower(below, lower);
  const Tensor upper = call.Temporary(y.values.dtype, y.values.shape);
  build.Rescale({input}, {upper, FixedScale(slope, y.zero_point())},
                {Rounding::kTwice, {.lowest = y.zero_point()}});
  const fb::Scaling same = FixedScale(1, y.zero_point());
  build.Rescale({{upper, same}, {lower, same}}, {y.values, same},
                {Rounding::kTwice}, join);
}

void LowerLeakyRelu(OperatorCall& call) {
  const float alpha = call.Options<wire::LeakyRelu>().alpha();
  if (!call.IsQuantized(0)) {
    return call.Map(Function::kLeakyRelu, {call.Arg(0), Scalar(alpha)},
                    call.Result());
  }
  const Quantized x = call.QuantizedArg(0);
  const Quantized y = call.QuantizedResult();
  const fb::Scaling above = FixedScale(ScaleRatio(call));
  const fb::Scaling below = FixedScale(
      double{x.scale()} * std::abs(alpha) / y.scale(), y.zero_point());
  if (x.values.dtype != DType::kI16) {
    return Tabulate(call, [&](int32_t value) -> double {
      if (value >= 0) return TimesScale(value, above);
      return TimesScale(value, below) * (alpha < 0 ? -1.0 : 1.0);
    });
  }
  JoinAtZero(call, ScaleRatio(call),
             alpha < 0 ? Function::kSub : Function::kAdd,
             [&](const Tensor& part, const Tensor& lower) {
               call.quantized().Rescale({{part, FixedScale(1, x.zero_point())}},
                                        {lower, below}, {Rounding::kTwice});
             });
}

void LowerPrelu(OperatorCall& call) {
  if (!call.IsQuantized(0)) {
    const Pointwise x = call.Arg(0);
    return Choose(x < 0, x * call.RealArg(1), x).Store(call, call.Result());
  }
  const Quantized x = call.QuantizedArg(0);
  const Quantized y = call.QuantizedResult();
  JoinAtZero(call, ScaleRatio(call), Function::kAdd,
             [&](const Tensor& part, const Tensor& lower) {
               call.quantized().Combine(Function::kMul, x.With(part),
                                        call.QuantizedArg(1), y.With(lower),
                                        {Rounding::kTwice});
             });
}

void LowerElu(OperatorCall& call) {
  if (!call.IsQuantized(0)) {
    return formulas::Elu(call.Arg(0), 1, 1, 1).Store(call, call.Result());
  }
  const float scale = InputScale(call);
  const float inverse = 1 / call.QuantizedResult().scale();
  Tabulate(call, [&](int32_t value) -> double {
    const float x = scale * static_cast<float>(value);
    return std::round((x < 0 ? std::exp(x) - 1 : x) * inverse);
  });
}

void LowerIntegerAbs(OperatorCall& call) {
  if (!call.IsQuantized(0)) return LowerUnary(call, {Function::kAbs});
  const Quantized x = call.QuantizedArg(0);
  const Quantized y = call.QuantizedResult();
  const fb::Scaling scale = FixedScale(ScaleRatio(call), y.zero_point());
  if (x.values.dtype != DType::kI16) {
    return Tabulate(call, [&](int32_t value) {
      return TimesScale(std::abs(value), scale);
    });
  }
  Require(x.zero_point() == 0);
  const Tensor size = call.Apply(Function::kAbs, {x.values}, DType::kI32);
  call.quantized().Rescale({{size, FixedScale(1)}}, {y.values, scale},
                           {Rounding::kTwice});
}

// What has no root gives the highest value.
void WriteInverseRoots(OperatorCall& call, const Tensor& x, const Tensor& y) {
  constexpr int kFractionBits = 20;
  const Quantized result = call.QuantizedResult();
  const fb::Scaling scale =
      FixedScale(1.0 / (std::sqrt(double{InputScale(call)}) * result.scale()));
  IntegerFormulas formulas(call, call.graph());
  const Pointwise value = Pointwise(x) - call.QuantizedArg(0).zero_point();
  const auto [multipliers, shifts] = FixedInverseRoot(
      formulas, formulas.Stored(Greatest(value, 0), DType::kI32, x.shape));
  const Tensor roots = formulas.Stored(
      FixedProduct(1 << (Pointwise(shifts) + kFractionBits), multipliers),
      DType::kI32, x.shape);
  const Tensor scaled = call.Temporary(y.dtype, x.shape);
  call.quantized().Rescale({{roots, FixedScale(1)}},
                           {scaled,
                            {scale.multiplier(), scale.shift() - kFractionBits,
                             result.zero_point()}},
                           {Rounding::kTwice});
  Choose(0 < value, scaled, Bounds().Within(y.dtype).highest)
      .StoreExact(call, y);
}

void LowerIntegerRsqrt(OperatorCall& call) {
  const Tensor x = call.Arg(0);
  const Tensor y = call.Result();
  if (x.dtype == DType::kI16) return WriteInverseRoots(call, x, y);
  const std::vector<Scalar> table =
      call.importer().constants().Numbers(call.Folded([&] {
        Tensor all = call.Temporary(y.dtype, {kTableEntries});
        WriteInverseRoots(call, call.Iota(all.shape, INT8_MIN), all);
        return all;
      }));
  call.quantized().Lookup(
      x, y, [&](int32_t value) { return table[value - INT8_MIN].real; });
}

// The result has `bits` bits after the point and that zero point, whatever the
// file says.
void LowerSaturating(OperatorCall& call, int32_t (*function)(int32_t), int bits,
                     int32_t zero_point) {
  const Quantized x = call.QuantizedArg(0);
  Require(call.ResultInfo().dtype == DType::kI8);
  const FixedInput fixed(x.scale(), 4);
  call.quantized().Lookup(x.values, call.Result(), [&](int32_t value) {
    value -= x.zero_point();
    if (value <= -fixed.radius()) return INT8_MIN;
    if (value >= fixed.radius()) return INT8_MAX;
    return RoundedShift(function(fixed(value)), 31 - bits) + zero_point;
  });
}

// x times a ramp from 0 to 1, both with 15 bits after the point.
void LowerIntegerHardSwish(OperatorCall& call) {
  const double fine = InputScale(call) / 128;
  const fb::Scaling to_result =
      FixedScale(fine / call.QuantizedResult().scale());
  const fb::Scaling to_ramp = FixedScale(fine / (3.0F / 32768));
  Require(to_result.shift() <= 0);
  const Bounds bounds = Bounds().Within(DType::kI16);
  const auto times = [&](int64_t x, const fb::Scaling& scale) {
    const int64_t multiplier =
        bounds.Clamp((int64_t{scale.multiplier()} + (1 << 15)) >> 16);
    return static_cast<int32_t>((x * multiplier + (1 << 14)) >> 15);
  };
  Tabulate(call, [&](int32_t value) {
    const int64_t x = int64_t{value} * 128;
    const int shift = to_ramp.shift();
    const int32_t ramp =
        shift > 0 ? bounds.Clamp(int64_t{2} *
                                 times(bounds.Clamp(x << (shift - 1)), to_ramp))
                  : RoundedShift(times(x, to_ramp), -shift);
    const int32_t product = (ramp + (1 << 15)) / 2 * times(x, to_result);
    return RoundedShift(product / (1 << 15), -to_result.shift());
  });
}

void LowerSoftmax(OperatorCall& call) {
  const float beta = call.Options<wire::Softmax>().beta();
  Tensor x = call.Arg(0);
  const Tensor y = call.Result();
  Require(x.rank() > 0 && x.shape == y.shape);
  if (!call.IsQuantized(0)) {
    if (beta != 1) x = call.Apply(Function::kMul, {x, Scalar(beta)}, x.dtype);
    return call.Softmax(x, x.rank() - 1, y);
  }
  const Quantized result = call.QuantizedResult();
  const Bounds held = Bounds().Within(y.dtype);
  const double span = result.scale() * (held.highest + 1.0 - held.lowest);
  if (result.zero_point() != held.lowest || std::abs(span - 1) > 0.01) {
    Decline("its result must be quantised from 0 to 1");
  }
  const FixedInput fixed(static_cast<double>(beta) * InputScale(call), 5);
  Attributes attributes;
  for (int32_t below = 0; below < int32_t{kTableEntries}; ++below) {
    attributes.entries.push_back(
        below > fixed.radius() ? 0 : FixedExp(fixed(-below), 5));
  }
  call.Emit(Op::kIntegerSoftmax, std::move(attributes), {Read(x), Write(y)});
}

void LowerLogSoftmax(OperatorCall& call) {
  const Tensor x = call.Arg(0);
  Require(x.rank() > 0 && x.shape == call.ResultInfo().shape);
  call.Softmax(x, x.rank() - 1, call.Result(), {.log = true});
}

// The result has 4 bits after the point, and its highest value stands for 0.
void LowerIntegerLogSoftmax(OperatorCall& call) {
  const Tensor x = call.Arg(0);
  const Quantized y = call.QuantizedResult();
  Require(x.rank() > 0 && x.shape == y.values.shape &&
          y.values.dtype == DType::kI8 && y.zero_point() == INT8_MAX &&
          y.scale() == 1.0F / 16);
  const FixedInput fixed(InputScale(call), 5);
  IntegerFormulas formulas(call, call.graph());
  const Dims last = AxesFrom(x.rank() - 1, x.rank());
  const Tensor largest = call.Temporary(x.dtype, ReducedShape(x.shape, last));
  call.Reduce(Reduction::kMax, x, last, largest);
  const Tensor gaps = call.Apply(Function::kSub, {largest, x}, DType::kU8);
  const auto of_gaps = [&](int32_t if_far, auto function) {
    Tensor values = call.Temporary(DType::kI32, x.shape);
    call.quantized().Lookup(gaps, values, [&](int32_t gap) {
      return gap > fixed.radius() ? if_far : function(fixed(-gap));
    });
    return values;
  };
  const Tensor sum = call.Temporary(DType::kI32, largest.shape);
  call.Reduce(
      Reduction::kSum,
      of_gaps(0, [](int32_t q5) { return RoundedShift(FixedExp(q5, 5), 12); }),
      last, sum);
  const Tensor log = FixedLog(formulas, sum);
  const Pointwise exponents = of_gaps(INT32_MIN, std::identity());
  Greatest(Least(FixedShift(exponents - log, 22), 0) + INT8_MAX, INT8_MIN)
      .StoreExact(call, y.values);
}

void LowerQuantize(OperatorCall& call) {
  const Quantized y = call.QuantizedResult();
  if (IsFloat(call.ArgInfo(0).dtype)) {
    return call.quantized().Quantize(call.Arg(0), y, {Rounding::kTwice});
  }
  const Quantized x = call.QuantizedArg(0);
  if (x.SameScheme(y)) return call.Give(x.values);
  call.quantized().Requantize(x, y, {Rounding::kTwice});
}

void LowerDequantize(OperatorCall& call) {
  const Tensor y = call.Result();
  if (IsFloat(call.ArgInfo(0).dtype)) return call.Copy(call.Arg(0), y);
  const Quantized x = call.QuantizedArg(0);
  if (ElementBytes(x.values.dtype) > 1 || call.IsConstant(0)) {
    return call.quantized().Dequantize(x, y);
  }
  Require(IsFloat(y.dtype));
  call.quantized().MapReal(x, {y}, [](float real) { return real; });
}

// Steps do not compute with uint32, so they take its bits as an int32.
void LowerCast(OperatorCall& call) {
  Tensor x = call.Arg(0);
  Tensor y = call.Result();
  if (y.dtype == DType::kU32) {
    y.dtype = DType::kI32;
    if (IsFloat(x.dtype)) x = call.Cast(x, DType::kI64);
  }
  if (x.dtype != DType::kU32) return call.Copy(x, y);
  x.dtype = DType::kI32;
  Pointwise(Function::kBitwiseAnd, {x, UINT32_MAX}).StoreExact(call, y);
}

}  // namespace

void AddActivationRules(Rules& rules) {
  rules.AddRows(kUnaryRules, LowerUnary);
  rules.Add("GELU", LowerGelu);
  rules.Add("RELU", LowerRelu, 0.0F, HUGE_VALF);
  rules.Add("RELU6", LowerRelu, 0.0F, 6.0F);
  rules.Add("RELU_N1_TO_1", LowerRelu, -1.0F, 1.0F);
  rules.Add("RELU_0_TO_1", LowerRelu, 0.0F, 1.0F);
  rules.Add("LEAKY_RELU", LowerLeakyRelu);
  rules.Add("PRELU", LowerPrelu);
  rules.Add("ELU", LowerElu);
  rules.Add("ABS:int8 ABS:int16", LowerIntegerAbs);
  rules.Add("RSQRT:int8 RSQRT:int16", LowerIntegerRsqrt);
  rules.Add("LOGISTIC:int8", LowerSaturating, FixedLogistic, 8, INT8_MIN);
  rules.Add("TANH:int8", LowerSaturating, FixedTanh, 7, 0);
  rules.Add("HARD_SWISH:int8 HARD_SWISH:uint8", LowerIntegerHardSwish);
  rules.Add("SOFTMAX", LowerSoftmax);
  rules.Add("LOG_SOFTMAX", LowerLogSoftmax);
  rules.Add("LOG_SOFTMAX:int8", LowerIntegerLogSoftmax);
  rules.Add("QUANTIZE", LowerQuantize);
  rules.Add("DEQUANTIZE", LowerDequantize);
  rules.Add("CAST", LowerCast);
}

}  // namespace memplan::tflite
