// Arithmetic, comparisons and activations. An operator that is not one function
// is one step of several, or else steps through its result if that loses
// nothing.

#include <algorithm>
#include <cfloat>
#include <limits>
#include <numbers>

#include "planner/build/assertions.h"
#include "planner/build/formulas.h"
#include "planner/import/pt2/rules.h"

namespace memplan::pt2 {
namespace {

using enum Function;

constexpr double kInfinity = std::numeric_limits<double>::infinity();

// Operators whose leading arguments are the function's.
constexpr std::pair<const char*, Function> kDirect[] = {
    {"neg negative", kNeg},
    {"abs absolute", kAbs},
    {"sign sgn", kSign},
    {"relu", kRelu},
    {"floor", kFloor},
    {"ceil", kCeil},
    {"trunc fix", kTrunc},
    {"logical_not", kLogicalNot},
    {"reciprocal", kReciprocal},
    {"sqrt", kSqrt},
    {"rsqrt", kRsqrt},
    {"exp", kExp},
    {"expm1 special_expm1", kExpm1},
    {"log", kLog},
    {"log1p special_log1p", kLog1p},
    {"log2", kLog2},
    {"sin", kSin},
    {"cos", kCos},
    {"tan", kTan},
    {"tanh", kTanh},
    {"erf special_erf", kErf},
    {"sigmoid special_expit", kSigmoid},
    {"silu", kSilu},
    {"hardsigmoid", kHardSigmoid},
    {"hardswish", kHardSwish},
    {"mish", kMish},
    {"isnan", kIsNan},
    {"isinf", kIsInf},
    {"mul multiply", kMul},
    {"true_divide", kDiv},
    {"floor_divide", kDivFloor},
    {"remainder", kRemainder},
    {"fmod", kFmod},
    {"pow float_power", kPow},
    {"atan2 arctan2", kAtan2},
    {"minimum clamp_max", kMinimum},
    {"maximum clamp_min", kMaximum},
    {"eq", kEq},
    {"ne not_equal", kNe},
    {"lt less", kLt},
    {"le less_equal", kLe},
    {"gt greater", kGt},
    {"ge greater_equal", kGe},
    {"logical_and", kLogicalAnd},
    {"logical_or", kLogicalOr},
    {"logical_xor", kLogicalXor},
    {"bitwise_and __and__", kBitwiseAnd},
    {"bitwise_or __or__", kBitwiseOr},
    {"bitwise_xor __xor__", kBitwiseXor},
    {"bitwise_left_shift __lshift__", kShiftLeft},
    {"bitwise_right_shift __rshift__", kShiftRight},
    {"_prelu_kernel", kLeakyRelu},
    {"where", kWhere},
    {"lerp", kLerp},
};

bool DividesIntegers(Function function, const std::vector<Input>& inputs) {
  return (function == kDivFloor || function == kDivTrunc ||
          function == kRemainder || function == kFmod) &&
         std::ranges::none_of(inputs, [](const Input& input) {
           const Tensor* x = std::get_if<Tensor>(&input);
           return x != nullptr ? IsFloat(x->dtype)
                               : std::get<Scalar>(input).is_real();
         });
}

void ApplyDirect(AtenCall& call, Function function) {
  std::vector<Input> inputs;

  for (size_t i = 0; i < Arity(function); ++i) {
    inputs.push_back(call.TensorOrNumber(static_cast<int>(i)));
  }
  if (DividesIntegers(function, inputs) &&
      ElementCount(call.Expected().shape) > 0) {
    AssertNoZero(call, inputs[1], kIntegerDivisionByZero);
  }
  call.Map(function, std::move(inputs), call.Result());
}

// Steps that all write the result, and may read it as `y`.
class Chain {
 public:
  explicit Chain(AtenCall& source)
      : call(source), x(source.In(0)), y(source.Result()) {}

  void operator()(Function function, std::vector<Input> inputs) const {
    call.Map(function, std::move(inputs), y);
  }

  void operator()(const Pointwise& formula) const { formula.Store(call, y); }

  AtenCall& call;
  const Tensor x;
  const Tensor y;
};

// a + alpha * b, or a - alpha * b.
void AddScaled(AtenCall& call, Key a, Key b, bool subtract) {
  Scalar alpha = call.Number("alpha", 1);
  std::vector<Input> inputs = {call.TensorOrNumber(a), call.TensorOrNumber(b)};
  if (alpha.real == 1) {
    return call.Map(subtract ? kSub : kAdd, inputs, call.Result());
  }
  Require(alpha.integer != INT64_MIN);
  if (subtract) {
    alpha = alpha.is_real() ? Scalar(-alpha.real) : Scalar(-alpha.integer);
  }
  inputs.emplace_back(alpha);
  call.Map(kMulAdd, inputs, call.Result());
}

void Clamp(const Chain& f) {
  const auto bound = [&](const char* name) -> std::optional<Input> {
    if (!f.call.Has(name)) return {};
    return f.call.TensorOrNumber(name);
  };
  f.call.Clamp(f.x, bound("min"), bound("max"), f.y);
}

void Round(const Chain& f) {
  const int64_t decimals = f.call.Int("decimals", 0);
  if (decimals == 0) return f(kRound, {f.x});
  const double scale = std::pow(10.0, std::abs(static_cast<double>(decimals)));
  const Pointwise x = f.x;
  const Pointwise whole(kRound, {decimals > 0 ? x * scale : x / scale});
  f(decimals > 0 ? whole / scale : whole * scale);
}

void Elu(const Chain& f, double alpha, double scale, double input_scale) {
  if (scale == 1 && input_scale == 1) return f(kElu, {f.x, alpha});
  f(formulas::Elu(f.x, alpha, scale, input_scale));
}

void Prelu(const Chain& f) {
  const Tensor weight = f.call.In("weight");
  Dims shape(f.x.rank(), 1);
  if (f.x.rank() > 1) shape[1] = ElementCount(weight.shape);
  f(kLeakyRelu, {f.x, ViewAs(weight, shape)});
}

void Glu(const Chain& f) {
  const size_t axis = f.call.Axis("dim", f.x.rank(), -1);
  const int64_t half = f.x.shape[axis] / 2;
  f(Slice(f.x, axis, 0, half) *
    Pointwise(kSigmoid, {Slice(f.x, axis, half, half)}));
}

// self + value * function(tensor1, tensor2).
void AddCombined(const Chain& f, Function function) {
  const Scalar value = f.call.Number("value", 1);
  const Tensor a = f.call.In("tensor1");
  const Tensor b = f.call.In("tensor2");
  if (function == kMul && value.real == 1) return f(kMulAdd, {f.x, a, b});
  if (IsFloat(f.y.dtype)) {
    return f(f.x + Pointwise(function, {Pointwise(a) * value.real, b}));
  }
  f(function, {a, b});
  f(kMulAdd, {f.x, f.y, value});
}

double Largest(DType dtype) {
  if (dtype == DType::kF16) return 65504;
  if (dtype == DType::kBF16) return 0x1.FEp127;
  return dtype == DType::kF32 ? FLT_MAX : DBL_MAX;
}

void NanToNum(const Chain& f) {
  if (!IsFloat(f.x.dtype)) return f.call.Copy(f.x, f.y);
  const double largest = Largest(f.x.dtype);
  const Pointwise x = f.x;
  const Pointwise infinite = Choose(x < 0, f.call.Real("neginf", -largest),
                                    f.call.Real("posinf", largest));
  f(Choose({kIsNan, {x}}, f.call.Real("nan", 0),
           Choose({kIsInf, {x}}, infinite, x)));
}

void Logit(const Chain& f) {
  Pointwise x = f.x;
  if (const double eps = f.call.Real("eps", -1); eps >= 0) {
    // Unlike clamp, this lets the lower bound win when the two cross.
    x = Choose(x < eps, eps, {kMinimum, {x, 1 - eps}});
  }
  f(Pointwise(kLog, {x / (1 - x)}));
}

// Like maximum and minimum, but a NaN loses.
void IgnoreNan(const Chain& f, Function function) {
  const Tensor other = f.call.In("other");
  f(function, {f.x, other});
  const auto is_nan = [&](const Tensor& x) {
    return f.call.Apply(kIsNan, {BroadcastTo(x, f.y.shape)}, DType::kBool);
  };
  f(kWhere, {is_nan(f.x), other, f.y});
  f(kWhere, {is_nan(other), f.x, f.y});
}

// First differences of `prepend`, the input and `append` laid end to end.
void Diff(const Chain& f) {
  Require(f.call.Int("n", 1) == 1 && f.y.rank() == f.x.rank());
  const size_t axis = f.call.Axis("dim", f.x.rank(), -1);
  const Function subtract = f.y.dtype == DType::kBool ? kNe : kSub;
  int64_t done = 0;
  const auto append = [&](const Tensor& later, const Tensor& earlier) {
    const int64_t count = later.shape[axis];
    Require(count <= f.y.shape[axis] - done);
    f.call.Map(subtract, {later, earlier}, Slice(f.y, axis, done, count));
    done += count;
  };
  OptionalTensor last;
  for (const OptionalTensor& piece :
       {f.call.OptionalIn("prepend"), std::optional(f.x),
        f.call.OptionalIn("append")}) {
    if (!piece) continue;
    Require(piece->rank() == f.x.rank() && piece->shape[axis] > 0);
    const int64_t gaps = piece->shape[axis] - 1;
    if (last) append(Slice(*piece, axis, 0, 1), *last);
    if (gaps > 0 || f.y.shape[axis] == 0) {
      append(Slice(*piece, axis, 1, gaps), Slice(*piece, axis, 0, gaps));
    }
    last = Slice(*piece, axis, gaps, 1);
  }
  Require(done == f.y.shape[axis]);
}

using Formula = void (*)(const Chain& f);
using F = const Chain&;

constexpr std::pair<const char*, Formula> kFormulas[] = {
    {"gelu",
     [](F f) {
       f(f.call.Text("approximate", "") == "tanh" ? kGeluTanh : kGelu, {f.x});
     }},
    {"relu6", [](F f) { f(kClamp, {f.x, 0, 6}); }},
    {"hardtanh",
     [](F f) {
       f(kClamp, {f.x, Convert(f.call.Number("min_val", -1), f.y.dtype),
                  Convert(f.call.Number("max_val", 1), f.y.dtype)});
     }},
    {"leaky_relu",
     [](F f) { f(kLeakyRelu, {f.x, f.call.Real("negative_slope", 0.01)}); }},
    {"prelu", Prelu},
    {"elu",
     [](F f) {
       Elu(f, f.call.Real("alpha", 1), f.call.Real("scale", 1),
           f.call.Real("input_scale", 1));
     }},
    {"selu", [](F f) { Elu(f, 1.6732632423543772, 1.0507009873554805, 1); }},
    {"celu",
     [](F f) {
       const double alpha = f.call.Real("alpha", 1);
       Elu(f, alpha, 1, 1 / alpha);
     }},
    {"softplus",
     [](F f) {
       f(kSoftplus,
         {f.x, f.call.Real("beta", 1), f.call.Real("threshold", 20)});
     }},
    {"log_sigmoid", [](F f) { f(kSoftplus, {f.x, -1.0, 40.0}); }},
    {"glu", Glu},
    {"threshold",
     [](F f) {
       f(kLe, {f.x, f.call.Number("threshold")});
       f(kWhere, {f.y, Convert(f.call.Number("value"), f.y.dtype), f.x});
     }},
    {"hardshrink",
     [](F f) {
       f(kAbs, {f.x});
       f(kLe, {f.y, f.call.Real("lambd", 0.5)});
       f(kWhere, {f.y, 0, f.x});
     }},
    {"softshrink",
     [](F f) {
       const double limit = f.call.Real("lambd", 0.5);
       f(kClamp, {f.x, -limit, limit});
       f(kSub, {f.x, f.y});
     }},
    {"clamp clip", Clamp},
    {"round special_round", Round},
    {"square", [](F f) { f(kMul, {f.x, f.x}); }},
    {"frac", [](F f) { f(kFmod, {f.x, 1}); }},
    {"exp2 special_exp2", [](F f) { f(kPow, {2.0, f.x}); }},
    {"log10", [](F f) { f(Pointwise(kLog, {f.x}) * std::numbers::log10e); }},
    {"deg2rad", [](F f) { f(kMul, {f.x, std::numbers::pi / 180}); }},
    {"rad2deg", [](F f) { f(kMul, {f.x, 180 / std::numbers::pi}); }},
    {"atan arctan", [](F f) { f(kAtan2, {f.x, 1.0}); }},
    {"asin arcsin", [](F f) { f(formulas::Asin(f.x)); }},
    {"acos arccos", [](F f) { f(formulas::Acos(f.x)); }},
    {"sinh", [](F f) { f(formulas::Sinh(f.x)); }},
    {"cosh", [](F f) { f(formulas::Cosh(f.x)); }},
    {"asinh arcsinh", [](F f) { f(formulas::Asinh(f.x)); }},
    {"acosh arccosh", [](F f) { f(formulas::Acosh(f.x)); }},
    {"atanh arctanh", [](F f) { f(formulas::Atanh(f.x)); }},
    {"logit special_logit", Logit},
    {"fmax", [](F f) { IgnoreNan(f, kMaximum); }},
    {"fmin", [](F f) { IgnoreNan(f, kMinimum); }},
    {"addcmul", [](F f) { AddCombined(f, kMul); }},
    {"addcdiv", [](F f) { AddCombined(f, kDiv); }},
    {"outer ger",
     [](F f) { f(kMul, {Unsqueeze(f.x, f.x.rank()), f.call.In(1)}); }},
    {"bitwise_not",
     [](F f) {
       f(f.x.dtype == DType::kBool ? kLogicalNot : kBitwiseNot, {f.x});
     }},
    {"isfinite",
     [](F f) {
       // x - x is zero unless x is infinite or NaN.
       f(kSub, {f.x, f.x});
       f(kLogicalNot, {f.y});
     }},
    {"isposinf", [](F f) { f(kEq, {f.x, kInfinity}); }},
    {"isneginf", [](F f) { f(kEq, {f.x, -kInfinity}); }},
    {"nan_to_num", NanToNum},
    {"masked_fill",
     [](F f) {
       f.call.MaskedFill(f.call.In("mask"), f.call.TensorOrNumber("value"), f.x,
                         f.y);
     }},
    {"diff", Diff},
};

}  // namespace

void AddElementwiseRules(Rules& rules) {
  rules.AddRows(kDirect, ApplyDirect);
  rules.AddRows(kFormulas,
                [](AtenCall& call, Formula formula) { formula(Chain(call)); });
  rules.Add("add", AddScaled, 0, 1, /*subtract=*/false);
  rules.Add("sub subtract", AddScaled, 0, 1, /*subtract=*/true);
  rules.Add("rsub", AddScaled, 1, 0, /*subtract=*/true);
  rules.Add("div divide", [](AtenCall& call) {
    const llvm::StringRef mode = call.Text("rounding_mode", "");
    Require(mode.empty() || mode == "floor" || mode == "trunc");
    if (mode.empty()) return ApplyDirect(call, kDiv);
    ApplyDirect(call, mode == "floor" ? kDivFloor : kDivTrunc);
  });
}

}  // namespace memplan::pt2
