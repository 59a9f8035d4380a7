#include "schema/primitives.h"

#include <iterator>

namespace memplan {

std::string_view OpName(Op op) {
  constexpr std::string_view kNames[] = {"opaque",
                                         "loop",
                                         "if",
                                         "else",
                                         "end",
                                         "record",
                                         "wait",
                                         "copy",
                                         "fill",
                                         "elementwise",
                                         "reduce",
                                         "scan",
                                         "softmax",
                                         "norm",
                                         "batch_norm",
                                         "matmul",
                                         "conv",
                                         "pool",
                                         "attention",
                                         "gather",
                                         "scatter",
                                         "chain",
                                         "softmax_backward",
                                         "norm_backward",
                                         "pool_backward",
                                         "attention_backward",
                                         "all_reduce",
                                         "all_gather",
                                         "reduce_scatter",
                                         "exchange",
                                         "cache_write"};
  static_assert(std::size(kNames) == static_cast<size_t>(Op::MAX) + 1);
  return kNames[static_cast<size_t>(op)];
}

// A function appended to the enum needs its own case in each of these.
static_assert(Function::MAX == Function::kSoftplus);

size_t Arity(Function function) {
  if (function < Function::kAdd) return 1;
  return function < Function::kMulAdd ? 2 : 3;
}

bool TakesIntegers(Function function) {
  switch (function) {
    case Function::kIsNan:
    case Function::kIsInf:
      return true;
    case Function::kDiv:
    case Function::kAtan2:
    case Function::kLeakyRelu:
    case Function::kElu:
    case Function::kLerp:
    case Function::kSoftplus:
      return false;
    default:
      return function < Function::kReciprocal || function >= Function::kAdd;
  }
}

bool TakesFloats(Function function) {
  return function != Function::kBitwiseNot &&
         (function < Function::kBitwiseAnd || function > Function::kShiftRight);
}

bool IsInPlaceSafe(Op op, size_t input) {
  switch (op) {
    case Op::kElementwise:
    case Op::kChain:
    case Op::kSoftmaxBackward:
      return true;
    case Op::kNormBackward:
      return input <= 1;
    case Op::kMatmul:
      return input == 2;
    case Op::kCopy:
    case Op::kScan:
    case Op::kSoftmax:
    case Op::kNorm:
    case Op::kBatchNorm:
    case Op::kAllReduce:
      return input == 0;
    default:
      return false;
  }
}

}  // namespace memplan
