// The elementwise functions, which plan.fbs defines.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "schema/plan_generated.h"
#include "schema/table.h"

namespace memplan {

using fb::Function;

struct FunctionTraits {
  // kReal takes only floats, kBitwise only integers, and the others both.
  enum Kind : uint8_t { kAny, kReal, kBitwise, kComparison, kLogical };

  Function function;
  uint8_t arity;
  Kind kind;
  // What a runtime must know to compute it.
  fb::Features feature = fb::Features::NONE;
};

inline constexpr auto kFunctionTraits = [] {
  using enum fb::Function;
  using enum FunctionTraits::Kind;
  constexpr fb::Features kQuantized = fb::Features::kQuantization;
  // clang-format off
  constexpr FunctionTraits kRows[] = {
      {kNeg, 1, kAny},                {kAbs, 1, kAny},
      {kSign, 1, kAny},               {kRelu, 1, kAny},
      {kFloor, 1, kAny},              {kCeil, 1, kAny},
      {kRound, 1, kAny},              {kTrunc, 1, kAny},
      {kLogicalNot, 1, kLogical},     {kBitwiseNot, 1, kBitwise},
      {kReciprocal, 1, kReal},        {kSqrt, 1, kReal},
      {kRsqrt, 1, kReal},             {kExp, 1, kReal},
      {kExpm1, 1, kReal},             {kLog, 1, kReal},
      {kLog1p, 1, kReal},             {kLog2, 1, kReal},
      {kSin, 1, kReal},               {kCos, 1, kReal},
      {kTan, 1, kReal},               {kTanh, 1, kReal},
      {kErf, 1, kReal},               {kSigmoid, 1, kReal},
      {kSilu, 1, kReal},              {kGelu, 1, kReal},
      {kGeluTanh, 1, kReal},          {kHardSigmoid, 1, kReal},
      {kHardSwish, 1, kReal},         {kMish, 1, kReal},
      {kIsNan, 1, kAny},              {kIsInf, 1, kAny},
      {kAdd, 2, kAny},                {kSub, 2, kAny},
      {kMul, 2, kAny},                {kDiv, 2, kReal},
      {kDivFloor, 2, kAny},           {kDivTrunc, 2, kAny},
      {kRemainder, 2, kAny},          {kFmod, 2, kAny},
      {kPow, 2, kAny},                {kAtan2, 2, kReal},
      {kMinimum, 2, kAny},            {kMaximum, 2, kAny},
      {kEq, 2, kComparison},          {kNe, 2, kComparison},
      {kLt, 2, kComparison},          {kLe, 2, kComparison},
      {kGt, 2, kComparison},          {kGe, 2, kComparison},
      {kLogicalAnd, 2, kLogical},     {kLogicalOr, 2, kLogical},
      {kLogicalXor, 2, kLogical},     {kBitwiseAnd, 2, kBitwise},
      {kBitwiseOr, 2, kBitwise},      {kBitwiseXor, 2, kBitwise},
      {kShiftLeft, 2, kBitwise},      {kShiftRight, 2, kBitwise},
      {kLeakyRelu, 2, kReal},         {kElu, 2, kReal},
      {kMulAdd, 3, kAny},             {kWhere, 3, kAny},
      {kClamp, 3, kAny},              {kLerp, 3, kReal},
      {kSoftplus, 3, kReal},
      {kRoundAway, 1, kReal, kQuantized},
      {kQuantize, 3, kReal, kQuantized},
      {kDequantize, 3, kReal, kQuantized},
  };
  // clang-format on
  static_assert(CoversInOrder(kRows, &FunctionTraits::function));
  return std::to_array(kRows);
}();

constexpr const FunctionTraits& TraitsOf(Function function) {
  return kFunctionTraits[static_cast<size_t>(function)];
}

constexpr size_t Arity(Function function) { return TraitsOf(function).arity; }

constexpr fb::Features FeatureOf(Function function) {
  return TraitsOf(function).feature;
}

// Whether `compute` may be kI64.
constexpr bool TakesIntegers(Function function) {
  return TraitsOf(function).kind != FunctionTraits::kReal;
}

// Whether it may be kF32 or kF64.
constexpr bool TakesFloats(Function function) {
  return TraitsOf(function).kind != FunctionTraits::kBitwise;
}

inline bool IsComparison(Function function) {
  return TraitsOf(function).kind == FunctionTraits::kComparison;
}

// Whether it asks of each argument only whether that is zero.
inline bool IsLogical(Function function) {
  return TraitsOf(function).kind == FunctionTraits::kLogical;
}

}  // namespace memplan
