#include "runtime/reference/routines.h"

#include <algorithm>

#include "runtime/math/attributes.h"
#include "runtime/reference/kernels.h"

namespace memplan::reference {
namespace {

#define MEMPLAN_ROW(function, name, ...) \
  constexpr Routine k##function = {function, #name, __VA_ARGS__};
MEMPLAN_ROUTINES(MEMPLAN_ROW)
#undef MEMPLAN_ROW

bool FillsWithInteger(const Call& call) {
  const DType dtype = call.operands[FillOp::kY].dtype;
  return !IsFloat(dtype) && dtype != DType::kBool &&
         call.attributes->literals()->size() == 1;
}

bool Converts(const Call& call) {
  return call.operands[CopyOp::kX].dtype != call.operands[CopyOp::kY].dtype;
}

template <DType Compute>
bool ComputesIn(const Call& call) {
  return call.attributes->compute() == Compute;
}

bool PoolsFloats(const Call& call) {
  return IsFloat(call.operands[PoolOp::kX].dtype);
}

struct Candidate {
  Op op;
  const Routine* routine;
  // Null if it takes every step.
  bool (*takes)(const Call&) = nullptr;
};

// The first that takes a step runs it. A kChain counts as a kElementwise.
constexpr Candidate kCandidates[] = {
    {Op::kCopy, &kConvert, Converts},
    {Op::kCopy, &kMove},
    {Op::kFill, &kFillInteger, FillsWithInteger},
    {Op::kFill, &kFill},
    {Op::kElementwise, &kIntegerFormula, ComputesIn<DType::kI64>},
    {Op::kElementwise, &kDoubleFormula, ComputesIn<DType::kF64>},
    {Op::kElementwise, &kArithmetic, IsArithmetic},
    {Op::kElementwise, &kFloatFormula},
    {Op::kReduce, &kReduce},
    {Op::kScan, &kScan},
    {Op::kTopK, &kTopK},
    {Op::kSoftmax, &kSoftmax},
    {Op::kNorm, &kNorm},
    {Op::kBatchNorm, &kBatchNorm},
    {Op::kMatmul, &kMatmul},
    {Op::kConv, &kConv},
    {Op::kPool, &kPool, PoolsFloats},
    {Op::kPool, &kIntegerPool},
    {Op::kAttention, &kAttention},
    {Op::kGather, &kGather},
    {Op::kScatter, &kScatter},
    {Op::kCacheWrite, &kCacheWrite},
    {Op::kIntegerConv, &kDepthwise, IsDepthwise},
    {Op::kIntegerConv, &kByteConv, IsByteConv},
    {Op::kIntegerConv, &kIntegerConv},
    {Op::kRescale, &kByteSum, IsByteSum},
    {Op::kRescale, &kRescale},
    {Op::kLookup, &kLookup},
    {Op::kIntegerSoftmax, &kIntegerSoftmax},
};

const Routine* FindRoutine(const Call& call) {
  const Op op = call.op == Op::kChain ? Op::kElementwise : call.op;
  for (const auto& [own, routine, takes] : kCandidates) {
    if (own == op && (takes == nullptr || takes(call))) return routine;
  }
  return nullptr;
}

static_assert(int{MatmulOp::kY} == ConvOp::kY);

// Apart, to keep its operands off the stack of other steps.
[[gnu::noinline]] Status Activate(const Call& call, Launcher activation) {
  return activation(
      math::ActivationCall(call, call.operands[ConvOp::kY]).call());
}

}  // namespace

std::optional<Choice> Choose(const Call& call) {
  Choice choice{FindRoutine(call)};
  if (choice.kernel == nullptr) return std::nullopt;
  if (!math::HasWork(call)) return Choice{};
  if ((call.op == Op::kMatmul || call.op == Op::kConv) &&
      math::HasActivation(call)) {
    choice.activation = FindRoutine(
        math::ActivationCall(call, call.operands[ConvOp::kY]).call());
  }
  return choice;
}

Status Launch(const Call& call, Launcher kernel, Launcher activation) {
  if (kernel == nullptr) return {};
  if (activation == nullptr) return kernel(call);
  MEMPLAN_TRY(kernel(call));
  return Activate(call, activation);
}

}  // namespace memplan::reference
