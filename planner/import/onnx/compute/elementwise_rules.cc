// Arithmetic, comparisons, logic and activations. A formula needs no storage
// but its result.

#include <algorithm>
#include <cmath>
#include <utility>

#include "planner/build/assertions.h"
#include "planner/build/formulas.h"
#include "planner/import/onnx/rules.h"

namespace memplan::onnx {
namespace {

using enum fb::Function;
using Named = std::pair<const char*, Function>;

constexpr Named kUnary[] = {{"Abs", kAbs},
                            {"BitwiseNot", kBitwiseNot},
                            {"Ceil", kCeil},
                            {"Cos", kCos},
                            {"Erf", kErf},
                            {"Exp", kExp},
                            {"Expm1", kExpm1},
                            {"Floor", kFloor},
                            {"HardSwish", kHardSwish},
                            {"Log", kLog},
                            {"Log1p", kLog1p},
                            {"Mish", kMish},
                            {"Neg", kNeg},
                            {"Not", kLogicalNot},
                            {"Reciprocal", kReciprocal},
                            {"Relu", kRelu},
                            {"Round", kRound},
                            {"Sigmoid", kSigmoid},
                            {"Sin", kSin},
                            {"Sqrt", kSqrt},
                            {"Tan", kTan},
                            {"Tanh", kTanh},
                            {"com.microsoft.Gelu", kGelu}};

// Folded over any number of inputs.
constexpr Named kArithmetic[] = {{"Add Sum", kAdd},
                                 {"Sub", kSub},
                                 {"Mul", kMul},
                                 {"Min", kMinimum},
                                 {"Max", kMaximum},
                                 {"And", kLogicalAnd},
                                 {"Or", kLogicalOr},
                                 {"Xor", kLogicalXor},
                                 {"BitwiseAnd", kBitwiseAnd},
                                 {"BitwiseOr", kBitwiseOr},
                                 {"BitwiseXor", kBitwiseXor},
                                 {"PRelu", kLeakyRelu},
                                 {"com.microsoft.BiasAdd", kAdd}};

constexpr Named kComparisons[] = {{"Equal", kEq},
                                  {"Less", kLt},
                                  {"LessOrEqual", kLe},
                                  {"Greater", kGt},
                                  {"GreaterOrEqual", kGe}};

// The shape that all inputs broadcast to.
Dims CommonShape(const OnnxCall& call) {
  Dims shape = call.Shape(0);
  for (size_t i = 1; i < call.input_count(); ++i) {
    shape = BroadcastShapes(shape, call.Shape(i));
  }
  return shape;
}

// The type of the inputs from `first` on.
Type CommonType(const OnnxCall& call, size_t first = 0) {
  const Type type = call.TypeOf(first);
  for (size_t i = first + 1; i < call.input_count(); ++i) {
    if (call.TypeOf(i) != type) {
      Refuse("its inputs must have one type, and are {0} and {1}", type.name(),
             call.TypeOf(i).name());
    }
  }
  return type;
}

// Keeps all but the last result in `partial`.
void FoldInto(OnnxCall& call, Function function, const Tensor& partial,
              const Tensor& y) {
  Tensor so_far = call.In(0);
  for (size_t i = 1; i == 1 || i < call.input_count(); ++i) {
    const Tensor& next = i + 1 < call.input_count() ? partial : y;
    call.Map(function, {so_far, call.In(i)}, next);
    so_far = next;
  }
}

void Fold(OnnxCall& call, Function function) {
  const Tensor y = call.Result(0, CommonType(call), CommonShape(call));
  const llvm::StringRef op = call.op();
  const bool variadic =
      op == "Sum" || op == "Mean" || op == "Min" || op == "Max";
  if (variadic && call.input_count() == 1) return call.Copy(call.In(0), y);
  const bool sums = function == kAdd && call.input_count() > 2;
  FoldInto(call, function, sums ? call.WideScratch(y) : y, y);
}

// False also for a constant that is large, or whose data is not at hand.
bool IsKnownNonzero(OnnxCall& call, const Tensor& x) {
  constexpr int64_t kMaxElementsRead = 4096;
  ConstantFolder& constants = call.importer().constants();
  const Tensor stored = Compact(x);
  if (!constants.IsConstant(x) || ElementCount(stored.shape) > kMaxElementsRead)
    return false;
  try {
    return std::ranges::none_of(
        constants.Numbers(stored),
        [](const Scalar& number) { return number.real == 0; });
  } catch (const Refusal&) {
    return false;
  }
}

void LowerDivision(OnnxCall& call, Function function) {
  const Tensor y = call.Result(0, CommonType(call), CommonShape(call));
  if (!IsFloat(y.dtype) && ElementCount(y.shape) > 0 &&
      !IsKnownNonzero(call, call.In(1))) {
    AssertNoZero(call, call.In(1), kIntegerDivisionByZero);
  }
  FoldInto(call, function, y, y);
}

void LowerIsInf(OnnxCall& call) {
  const Tensor y = call.Result(0, DType::kBool, call.Shape(0));
  const bool positive = call.Flag("detect_positive", true);
  const bool negative = call.Flag("detect_negative", true);
  if (positive && negative) {
    call.Map(kIsInf, {call.In(0)}, y);
  } else if (positive || negative) {
    call.Map(kEq, {call.In(0), positive ? HUGE_VAL : -HUGE_VAL}, y);
  } else {
    call.Fill(y, false);
  }
}

// The rules below compute a float `y` from an `x` of its type and shape.
using Formula = void (*)(OnnxCall& call, const Tensor& x, const Tensor& y);

void HardSigmoid(OnnxCall& call, const Tensor& x, double slope, double shift,
                 const Tensor& y) {
  call.Map(kMulAdd, {shift, x, slope}, y);
  call.Map(kClamp, {y, 0, 1}, y);
}

Pointwise Swish(const Pointwise& x, double slope) {
  return x * Pointwise(kSigmoid, {x * slope});
}

void SwishInto(OnnxCall& call, const Tensor& x, double slope, const Tensor& y) {
  if (slope == 1) return call.Map(kSilu, {x}, y);
  Swish(x, slope).Store(call, y);
}

Function GeluOf(const OnnxCall& call) {
  const llvm::StringRef approximation = call.Text("approximate", "none");
  Require(approximation == "none" || approximation == "tanh");
  return approximation == "tanh" ? kGeluTanh : kGelu;
}

// function(x + bias), where the bias is the second input, if any.
void Biased(OnnxCall& call, Function function, const Tensor& x,
            const Tensor& y) {
  if (!call.Has(1)) return call.Map(function, {x}, y);
  Pointwise(function, {Pointwise(x) + call.In(1)}).Store(call, y);
}

template <Pointwise (*kFormula)(const Pointwise&)>
void Plain(OnnxCall& call, const Tensor& x, const Tensor& y) {
  kFormula(x).Store(call, y);
}

using In = const Tensor&;

constexpr std::pair<const char*, Formula> kFormulas[] = {
    {"Acos", Plain<formulas::Acos>},
    {"Acosh", Plain<formulas::Acosh>},
    {"Asin", Plain<formulas::Asin>},
    {"Asinh", Plain<formulas::Asinh>},
    {"Atan", [](OnnxCall& call, In x, In y) { call.Map(kAtan2, {x, 1}, y); }},
    {"Atanh", Plain<formulas::Atanh>},
    {"Celu",
     [](OnnxCall& call, In x, In y) {
       const double alpha = call.Real("alpha", 1);
       Require(alpha > 0);
       formulas::Elu(x, alpha, 1, 1 / alpha).Store(call, y);
     }},
    {"Cosh", Plain<formulas::Cosh>},
    {"Elu", [](OnnxCall& call, In x,
               In y) { call.Map(kElu, {x, call.Real("alpha", 1)}, y); }},
    {"GeGLU",
     [](OnnxCall& call, In x, In y) {
       (Pointwise(GeluOf(call), {x}) * call.In(1)).Store(call, y);
     }},
    {"Gelu",
     [](OnnxCall& call, In x, In y) { call.Map(GeluOf(call), {x}, y); }},
    {"HardSigmoid",
     [](OnnxCall& call, In x, In y) {
       HardSigmoid(call, x, call.Real("alpha", 0.2F), call.Real("beta", 0.5),
                   y);
     }},
    {"LeakyRelu",
     [](OnnxCall& call, In x, In y) {
       call.Map(kLeakyRelu, {x, call.Real("alpha", 0.01F)}, y);
     }},
    {"Selu",
     [](OnnxCall& call, In x, In y) {
       formulas::Elu(x, call.Real("alpha", 1.67326319217681884765625),
                     call.Real("gamma", 1.05070102214813232421875), 1)
           .Store(call, y);
     }},
    {"Shrink",
     [](OnnxCall& call, In x, In y) {
       const double threshold = call.Real("lambd", 0.5);
       const Pointwise bias = call.Real("bias", 0);
       Choose({kLt, {x, -threshold}}, x + bias,
              Choose({kGt, {x, threshold}}, x - bias, 0))
           .Store(call, y);
     }},
    {"Sinh", Plain<formulas::Sinh>},
    // Above 40, log1p(exp(x)) is x even in f64.
    {"Softplus",
     [](OnnxCall& call, In x, In y) { call.Map(kSoftplus, {x, 1, 40}, y); }},
    {"Softsign", [](OnnxCall& call, In x,
                    In y) { (x / (1 + Pointwise(kAbs, {x}))).Store(call, y); }},
    {"SwiGLU",
     [](OnnxCall& call, In x, In y) {
       (Swish(x, call.Real("alpha", 1)) * call.In(1)).Store(call, y);
     }},
    {"Swish", [](OnnxCall& call, In x,
                 In y) { SwishInto(call, x, call.Real("alpha", 1), y); }},
    {"ThresholdedRelu",
     [](OnnxCall& call, In x, In y) {
       Choose({kGt, {x, call.Real("alpha", 1)}}, x, 0).Store(call, y);
     }},
    {"com.microsoft.BiasGelu",
     [](OnnxCall& call, In x, In y) { Biased(call, kGelu, x, y); }},
    {"com.microsoft.FastGelu",
     [](OnnxCall& call, In x, In y) { Biased(call, kGeluTanh, x, y); }},
    {"com.microsoft.QuickGelu", [](OnnxCall& call, In x, In y) {
       SwishInto(call, x, call.Real("alpha", 1.702F), y);
     }}};

}  // namespace

void ActivateFused(OnnxCall& call, const Tensor& y,
                   const std::vector<double>& parameters) {
  const llvm::StringRef name = call.Text("activation");
  if (name.empty()) return;
  for (const auto& [unary, function] : kUnary) {
    if (name == unary) return call.Map(function, {y}, y);
  }
  if (name == "LeakyRelu" && !parameters.empty()) {
    return call.Map(kLeakyRelu, {y, parameters[0]}, y);
  }
  Require(parameters.size() == 2 && (name == "Clip" || name == "HardSigmoid"));
  if (name == "Clip") {
    call.Map(kClamp, {y, parameters[0], parameters[1]}, y);
  } else {
    HardSigmoid(call, y, parameters[0], parameters[1], y);
  }
}

void AddElementwiseRules(Rules& rules) {
  rules.AddRows(kUnary, [](OnnxCall& call, Function function) {
    const Tensor y = ResultLikeInput(call);
    call.Map(function, {call.In(0)}, y);
  });
  rules.AddRows(kArithmetic, Fold);
  rules.AddRows(kComparisons, [](OnnxCall& call, Function function) {
    CommonType(call);
    const Tensor y = call.Result(0, DType::kBool, CommonShape(call));
    call.Map(function, {call.In(0), call.In(1)}, y);
  });
  rules.AddRows(kFormulas, [](OnnxCall& call, Formula formula) {
    const Tensor y = ResultLikeInput(call);
    Require(IsFloat(y.dtype));
    formula(call, call.In(0), y);
  });
  rules.Add("Div", [](OnnxCall& call) {
    LowerDivision(call, IsFloat(call.TypeOf(0).dtype()) ? kDiv : kDivTrunc);
  });
  rules.Add("Mod", [](OnnxCall& call) {
    LowerDivision(call, call.Flag("fmod") ? kFmod : kRemainder);
  });
  rules.Add("Mean", [](OnnxCall& call) {
    if (call.input_count() == 1) return Fold(call, kAdd);
    const Tensor y = call.Result(0, CommonType(call), CommonShape(call));
    const Tensor sum = call.WideScratch(y);
    FoldInto(call, kAdd, sum, sum);
    call.Map(kDiv, {sum, static_cast<int64_t>(call.input_count())}, y);
  });
  // Unlike PyTorch's, it keeps NaN.
  rules.Add("Sign", [](OnnxCall& call) {
    const Tensor y = ResultLikeInput(call);
    const Tensor x = call.In(0);
    if (!IsFloat(y.dtype)) return call.Map(kSign, {x}, y);
    Choose({kIsNan, {x}}, x, {kSign, {x}}).Store(call, y);
  });
  rules.Add("Where", [](OnnxCall& call) {
    const Tensor y = call.Result(0, CommonType(call, 1), CommonShape(call));
    call.Map(kWhere, {call.In(0), call.In(1), call.In(2)}, y);
  });
  rules.Add("IsNaN", [](OnnxCall& call) {
    const Tensor y = call.Result(0, DType::kBool, call.Shape(0));
    call.Map(kIsNan, {call.In(0)}, y);
  });
  rules.Add("IsInf", LowerIsInf);
  rules.Add("Pow", [](OnnxCall& call) {
    const Tensor y = call.ResultOfShape(CommonShape(call));
    Tensor exponent = call.In(1);
    // f32 does not hold every integer.
    if (!IsFloat(y.dtype) && IsFloat(exponent.dtype)) {
      exponent = call.Cast(exponent, DType::kF64);
    }
    call.Map(kPow, {call.In(0), exponent}, y);
  });
  rules.Add("BitShift", [](OnnxCall& call) {
    const llvm::StringRef direction = call.Text("direction");
    if (direction != "LEFT" && direction != "RIGHT") {
      Refuse("its direction must be LEFT or RIGHT");
    }
    Fold(call, direction == "LEFT" ? kShiftLeft : kShiftRight);
  });
  rules.Add("Clip", [](OnnxCall& call) {
    const Tensor y = ResultLikeInput(call);
    const auto bound = [&](const char* name, size_t i) -> std::optional<Input> {
      if (call.HasAttribute(name)) return Scalar(call.Real(name));
      if (call.Has(i)) return ViewAs(call.In(i), {});
      return {};
    };
    call.Clamp(call.In(0), bound("min", 1), bound("max", 2), y);
  });
}

}  // namespace memplan::onnx
