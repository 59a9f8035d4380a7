// kCopy, kFill and kElementwise.

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numbers>

#include "tests/runtime/conformance/harness.h"

namespace memplan::conformance {
namespace {

using enum fb::DType;
using F = Function;

fb::Literal Both(int64_t value, uint8_t slot = 0) {
  return {value, static_cast<double>(value), slot};
}

// clang-format off
double Reference(F function, double a, double b, double c) {
  const auto i = static_cast<int64_t>(a);
  const auto j = static_cast<int64_t>(b);
  switch (function) {
    case F::kNeg: return -a;
    case F::kAbs: return std::abs(a);
    case F::kSign: return a == 0 ? 0 : std::copysign(1, a);
    case F::kRelu: return std::max(a, 0.0);
    case F::kFloor: return std::floor(a);
    case F::kCeil: return std::ceil(a);
    case F::kRound: return a - std::remainder(a, 1);
    case F::kTrunc: return std::trunc(a);
    case F::kLogicalNot: return a == 0;
    case F::kBitwiseNot: return -a - 1;
    case F::kReciprocal: return 1 / a;
    case F::kSqrt: return std::sqrt(a);
    case F::kRsqrt: return std::pow(a, -0.5);
    case F::kExp: return std::exp(a);
    case F::kExpm1: return std::expm1(a);
    case F::kLog: return std::log(a);
    case F::kLog1p: return std::log1p(a);
    case F::kLog2: return std::log2(a);
    case F::kSin: return std::sin(a);
    case F::kCos: return std::cos(a);
    case F::kTan: return std::tan(a);
    case F::kTanh: return std::tanh(a);
    case F::kErf: return std::erf(a);
    case F::kSigmoid: return (1 + std::tanh(a / 2)) / 2;
    case F::kSilu: return a * (1 + std::tanh(a / 2)) / 2;
    case F::kGelu: return a * std::erfc(-a / std::numbers::sqrt2) / 2;
    case F::kGeluTanh:
      return a / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) *
                                    (a + 0.044715 * std::pow(a, 3))));
    case F::kHardSigmoid: return std::clamp(a / 6 + 0.5, 0.0, 1.0);
    case F::kHardSwish: return a * std::clamp(a / 6 + 0.5, 0.0, 1.0);
    case F::kMish: return a * std::tanh(std::log(1 + std::exp(a)));
    case F::kIsNan: return std::isnan(a);
    case F::kIsInf: return std::isinf(a);
    case F::kAdd: return a + b;
    case F::kSub: return a - b;
    case F::kMul: return a * b;
    case F::kDiv: return a / b;
    case F::kDivFloor: return std::floor(a / b);
    case F::kDivTrunc: return std::trunc(a / b);
    case F::kRemainder: return a - b * std::floor(a / b);
    case F::kFmod: return a - b * std::trunc(a / b);
    case F::kPow: return std::pow(a, b);
    case F::kAtan2: return std::atan2(a, b);
    case F::kMinimum: return std::min(a, b);
    case F::kMaximum: return std::max(a, b);
    case F::kEq: return a == b;
    case F::kNe: return a != b;
    case F::kLt: return a < b;
    case F::kLe: return a <= b;
    case F::kGt: return a > b;
    case F::kGe: return a >= b;
    case F::kLogicalAnd: return a != 0 && b != 0;
    case F::kLogicalOr: return a != 0 || b != 0;
    case F::kLogicalXor: return (a == 0) != (b == 0);
    case F::kBitwiseAnd: return static_cast<double>(i & j);
    case F::kBitwiseOr: return static_cast<double>(i | j);
    case F::kBitwiseXor: return static_cast<double>(i ^ j);
    case F::kShiftLeft: return a * std::exp2(b);
    case F::kShiftRight: return std::floor(a / std::exp2(b));
    case F::kLeakyRelu: return a > 0 ? a : a * b;
    case F::kElu: return a > 0 ? a : b * (std::exp(a) - 1);
    case F::kMulAdd: return a + b * c;
    case F::kWhere: return a != 0 ? b : c;
    case F::kClamp: return std::min(std::max(a, b), c);
    case F::kLerp: return a + c * (b - a);
    case F::kSoftplus: return a * b > c ? a : std::log1p(std::exp(a * b)) / b;
    case F::kRoundAway: return std::copysign(std::floor(std::abs(a) + 0.5), a);
    case F::kQuantize: return a / b - std::remainder(a / b, 1) + c;
    case F::kDequantize: return a * b - c * b;
  }
  return kNan;
}
// clang-format on

// Whether the second argument is a divisor, an exponent or a shift.
bool WantsPositive(F function) {
  return function == F::kDiv || function == F::kDivFloor ||
         function == F::kDivTrunc || function == F::kRemainder ||
         function == F::kFmod || function == F::kPow ||
         function == F::kShiftLeft || function == F::kShiftRight ||
         function == F::kSoftplus || function == F::kQuantize;
}

TEST_P(Conformance, EveryFunctionMatchesItsDefinition) {
  for (const F function : fb::EnumValuesFunction()) {
    for (int trial = 0; trial < 12; ++trial) {
      const DType compute = std::array{kF32, kF64, kI64}[trial % 3];
      const bool real = compute != kI64;
      if (!(real ? TakesFloats(function) : TakesIntegers(function))) continue;
      SCOPED_TRACE(testing::Message()
                   << fb::EnumNameFunction(function) << " " << trial);
      const Dims shape = trial < 3 ? Dims{3, 37} : AnyShape(0, 4);
      Attributes attributes{.function = function, .compute = compute};
      std::vector<Operand> operands;
      std::vector<Values> arguments(3, Values(Count(shape)));
      for (size_t slot = 0; slot < Arity(function); ++slot) {
        const int low = slot == 1 && WantsPositive(function) ? 1 : -4;
        if (trial >= 3 && OneIn(4)) {
          const int64_t value = Between(low, 4);
          attributes.literals.push_back(Both(value, slot));
          std::ranges::fill(arguments[slot], value);
          continue;
        }
        // Narrowing to `compute` would move values across discontinuities.
        DType dtype = real ? AnyNumber() : AnyInteger();
        if (dtype == kF64 || trial < 3) dtype = compute;
        operands.push_back(In(Input(dtype, shape, low, 4)));
        arguments[slot] = operands.back().tensor.ToValues();
      }
      const Tensor y = Output(real && trial >= 3 ? AnyFloat() : compute, shape);
      operands.push_back(Out(y));
      Run(Op::kElementwise, attributes, operands);

      Values expected(y.count());
      for (size_t i = 0; i < expected.size(); ++i) {
        expected[i] = Reference(function, arguments[0][i], arguments[1][i],
                                arguments[2][i]);
      }
      ASSERT_TRUE(IsClose(y, expected, compute));
    }
  }
}

struct Known {
  F function;
  std::vector<std::vector<Exact>> arguments;
  std::vector<Exact> expected;
};

std::vector<Operand> OperandsOf(const Known& known, DType dtype) {
  std::vector<Operand> operands;
  operands.reserve(known.arguments.size() + 1);
  for (const auto& values : known.arguments) {
    operands.push_back(In(Vector(dtype, values)));
  }
  operands.push_back(Out(Dense(dtype, {std::ssize(known.expected)})));
  return operands;
}

TEST_P(Conformance, FloatFunctionsFollowPyTorchAtTheEdges) {
  const Known cases[] = {
      {F::kRound, {{0.5, 1.5, 2.5, -2.5}}, {0, 2, 2, -2}},
      {F::kRelu, {{kNan, -kInf, kInf}}, {kNan, 0, kInf}},
      {F::kSign, {{kNan, -kInf}}, {0, -1}},
      {F::kExp, {{-kInf, -1e30, 0, 1e30, kNan}}, {0, 0, 1, kInf, kNan}},
      {F::kTanh, {{-kInf, 0, 1e30, kNan}}, {-1, 0, 1, kNan}},
      {F::kErf, {{-kInf, 0, 1e30, kNan}}, {-1, 0, 1, kNan}},
      {F::kSigmoid, {{-kInf, 0, kInf}}, {0, 0.5, 1}},
      {F::kGeluTanh, {{-0x1p100, 0x1p100}}, {0, 0x1p100}},
      {F::kIsNan, {{kNan, kInf, 0}}, {1, 0, 0}},
      {F::kIsInf, {{kNan, kInf, -kInf, 0}}, {0, 1, 1, 0}},
      {F::kMaximum, {{kNan, 1}, {1, kNan}}, {kNan, kNan}},
      {F::kMinimum, {{kNan, 1}, {1, kNan}}, {kNan, kNan}},
      {F::kNe, {{kNan, 1}, {kNan, 1}}, {1, 0}},
      {F::kDivFloor, {{1, -1, -1}, {0.1, 0, kInf}}, {9, -kInf, -1}},
      {F::kRemainder, {{-3, 3, 1}, {2, -2, 0}}, {1, -1, kNan}},
      {F::kFmod, {{-3, 3}, {2, -2}}, {-1, 1}},
      {F::kClamp, {{kNan, 1, 1}, {0, kNan, 5}, {2, 2, 3}}, {kNan, kNan, 3}},
      {F::kWhere, {{1, 0}, {2, kNan}, {kInf, 3}}, {2, 3}},
  };
  for (const Known& known : cases) {
    for (const DType dtype : {kF32, kF64}) {
      const auto operands = OperandsOf(known, dtype);
      Run(Op::kElementwise, {.function = known.function, .compute = dtype},
          operands);
      EXPECT_TRUE(Holds(operands.back().tensor, known.expected))
          << fb::EnumNameFunction(known.function);
    }
  }
}

TEST_P(Conformance, IntegerFunctionsAreDefinedEverywhere) {
  constexpr Exact kMin = INT64_MIN;
  constexpr Exact kMax = INT64_MAX;
  const Known cases[] = {
      {F::kAdd, {{kMax, kMax - 2}, {1, 1}}, {kMin, kMax - 1}},
      {F::kMul, {{kMax}, {2}}, {-2}},
      {F::kNeg, {{kMin}}, {kMin}},
      {F::kAbs, {{kMin}}, {kMin}},
      {F::kDivTrunc, {{kMin, 7, -7}, {-1, 0, 2}}, {kMin, 0, -3}},
      {F::kDivFloor, {{kMin, 7, 7}, {-1, 0, -2}}, {kMin, 0, -4}},
      {F::kRemainder, {{kMin, 7, 7}, {-1, 0, -2}}, {0, 0, -1}},
      {F::kFmod, {{kMin, 7, 7}, {-1, 0, -2}}, {0, 0, 1}},
      {F::kPow, {{2, -1, -1, 2, 0}, {-1, -3, -2, 64, 0}}, {0, -1, 1, 0, 1}},
      {F::kShiftLeft, {{1, 1, 1}, {63, 64, -1}}, {kMin, 0, 0}},
      {F::kShiftRight, {{-8, 8, -8}, {64, 64, -1}}, {-1, 0, -1}},
  };
  for (const Known& known : cases) {
    const auto operands = OperandsOf(known, kI64);
    Run(Op::kElementwise, {.function = known.function, .compute = kI64},
        operands);
    EXPECT_TRUE(Holds(operands.back().tensor, known.expected))
        << fb::EnumNameFunction(known.function);
  }
}

TEST_P(Conformance, ElementwiseRunsInPlaceOnAnyArgument) {
  for (int slot = 0; slot < 6; ++slot) {
    const Dims shape = {7, 2500};
    const DType dtype = slot < 3 ? kF32 : kBF16;
    const Tensor x[] = {Filled(dtype, shape), Filled(dtype, shape),
                        Filled(dtype, shape)};
    Values expected = x[0].ToValues();
    const Values b = x[1].ToValues();
    const Values c = x[2].ToValues();
    for (size_t i = 0; i < b.size(); ++i) expected[i] += b[i] * c[i];
    Run(Op::kElementwise, {.function = F::kMulAdd},
        {In(x[0]), In(x[1]), In(x[2]), Out(x[slot % 3])});
    EXPECT_TRUE(IsClose(x[slot % 3], expected, kF32));
  }
}

TEST_P(Conformance, SmallWholePowersAreProducts) {
  const Tensor x = Vector(kF32, {-3, 0.5});
  const Tensor y = Dense(kF32, {2});
  Run(Op::kElementwise, {.function = F::kPow, .literals = {Both(2, 1)}},
      {In(x), Out(y)});
  EXPECT_TRUE(Holds(y, {9, 0.25}));
  Run(Op::kElementwise, {.function = F::kPow, .literals = {Both(3, 1)}},
      {In(x), Out(y)});
  EXPECT_TRUE(Holds(y, {-27, 0.125}));
}

TEST_P(Conformance, EachElementOfAPowerHasItsOwnExponent) {
  const Tensor x = Vector(kF32, {-3, -3, 4, 2});
  const Tensor exponent = Vector(kF32, {2, 3, 0.5, -2});
  const Tensor y = Dense(kF32, {4});
  Run(Op::kElementwise, {.function = F::kPow}, {In(x), In(exponent), Out(y)});
  EXPECT_TRUE(IsClose(y, {9, -27, 2, 0.25}));
}

TEST_P(Conformance, CopyCastsBetweenAllComputeTypes) {
  for (const DType from : fb::EnumValuesDType()) {
    for (const DType to : fb::EnumValuesDType()) {
      if (!IsComputeType(from) || !IsComputeType(to)) continue;
      for (const Dims& shape : {Dims{50}, AnyShape(0, 5)}) {
        const Tensor x = Input(from, shape, to == kU8 ? 0 : -99, 99);
        const Tensor y = Output(to, shape);
        Run(Op::kCopy, {}, {In(x), Out(y)});
        Values expected = x.ToValues();
        for (double& value : expected) {
          if (to == kBool) value = value != 0;
          if (!IsFloat(to)) value = std::trunc(value);
        }
        ASSERT_TRUE(IsClose(y, expected)) << DTypeName(from);
      }
    }
  }
}

TEST_P(Conformance, CopyKeepsTheBitsOfAnyType) {
  for (const DType dtype : fb::EnumValuesDType()) {
    for (int trial = 0; trial < 4; ++trial) {
      const Tensor x = Output(dtype, AnyShape(0, 4));
      for (uint8_t& byte : *x.storage) byte = Between(0, 255);
      const Tensor y = Output(dtype, x.shape);
      Run(Op::kCopy, {}, {In(x), Out(y)});
      for (int64_t i = 0; i < x.count(); ++i) {
        ASSERT_EQ(std::memcmp(x.Address(i), y.Address(i), ElementBytes(dtype)),
                  0);
      }
    }
  }
}

TEST_P(Conformance, CastsRoundToEvenAndWrap) {
  const auto cast = [&](const Tensor& x, DType to) {
    Tensor y = Dense(to, x.shape);
    Run(Op::kCopy, {}, {In(x), Out(y)});
    return y;
  };
  EXPECT_TRUE(Holds(cast(Vector(kF32, {257, 259, kNan, 3.4e38}), kBF16),
                    {256, 260, kNan, kInf}));
  EXPECT_TRUE(Holds(
      cast(Vector(kF32, {2049, 2051, 65519, 65520, 0x1p-25, 0x3p-25}), kF16),
      {2048, 2052, 65504, kInf, 0, 0x1p-23}));
  EXPECT_TRUE(Holds(cast(Vector(kF32, {kNan, kInf, -1e30, -1.9}), kI64),
                    {0, INT64_MAX, INT64_MIN, -1}));
  EXPECT_TRUE(Holds(cast(Vector(kI32, {257, -1}), kU8), {1, 255}));
  EXPECT_TRUE(Holds(cast(Vector(kF32, {0.1, kNan, 0}), kBool), {1, 1, 0}));
  EXPECT_TRUE(Holds(cast(Vector(kI32, {256, 0}), kBool), {1, 0}));
  EXPECT_TRUE(Holds(cast(Vector(kBool, {0, 2, 255}), kF32), {0, 1, 1}));
}

TEST_P(Conformance, EverySixteenBitFloatSurvivesF32) {
  for (const DType dtype : {kF16, kBF16}) {
    Tensor x = Dense(kI16, {65536});
    for (int64_t i = 0; i < 65536; ++i) x.Set(i, i);
    x.dtype = dtype;
    const Values values = x.ToValues();
    const Tensor wide = Dense(kF32, x.shape);
    const Tensor back = Dense(dtype, x.shape);
    Run(Op::kCopy, {}, {In(x), Out(wide)});
    Run(Op::kCopy, {}, {In(wide), Out(back)});
    EXPECT_TRUE(Holds(wide, {values.begin(), values.end()}));
    EXPECT_TRUE(Holds(back, {values.begin(), values.end()}));
  }
}

TEST_P(Conformance, CopyCastsInPlace) {
  const Tensor x = Filled(kI32, {3, 700}, -99, 99);
  const Values expected = x.ToValues();
  Tensor y = x;
  y.dtype = kF32;
  Run(Op::kCopy, {}, {In(x), Out(y)});
  EXPECT_TRUE(IsClose(y, expected));
}

TEST_P(Conformance, FillCountsInCOrder) {
  for (int trial = 0; trial < 60; ++trial) {
    const Tensor y = trial == 0 ? Output(kI32, {9, 2000})
                                : Output(AnyNumber(), AnyShape(0, 3));
    Attributes attributes{.literals = {Both(2)}};
    if (trial % 2 == 0) attributes.literals.push_back(Both(1));
    Run(Op::kFill, attributes, {Out(y)});
    Values expected(y.count());
    for (int i = 0; i < y.count(); ++i) expected[i] = trial % 2 ? 2 : 2 + i;
    ASSERT_TRUE(IsClose(y, expected)) << trial;
  }
}

TEST_P(Conformance, FillReadsTheLiteralOfItsType) {
  const Attributes attributes{.literals = {{INT64_MAX, -kInf, 0}}};
  for (const auto& [dtype, value] :
       {std::pair<DType, Exact>{kI64, INT64_MAX}, {kF16, -kInf}, {kBool, 1}}) {
    const Tensor y = Dense(dtype, {2});
    Run(Op::kFill, attributes, {Out(y)});
    EXPECT_TRUE(Holds(y, {value, value}));
  }
}

}  // namespace
}  // namespace memplan::conformance
