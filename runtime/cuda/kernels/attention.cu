// kAttention: describes a call to the kernel that suits it.

#include "runtime/cuda/kernels/attention.cuh"
#include "runtime/cuda/kernels/kernels.h"
#include "runtime/math/operands.h"

namespace memplan::cuda {
namespace attention {

Operand Describe(const TensorRef& tensor) noexcept {
  if (!tensor.present()) return {};
  return {.data = tensor.data,
          .dtype = tensor.dtype,
          .batch_stride = math::StrideOf(tensor, 0),
          .head_stride = math::StrideOf(tensor, 1),
          .row_stride = math::StrideOf(tensor, 2),
          .column_stride = tensor.rank() > 3 ? math::StrideOf(tensor, 3) : 0};
}

Problem ProblemOf(const fb::Attributes& attributes,
                  std::span<const TensorRef> o) noexcept {
  enum : int { kQ, kK, kV, kMask, kY, kLogSumExp };
  const auto q = o[kQ].shape;
  const auto v = o[kV].shape;
  return {.q = Describe(o[kQ]),
          .k = Describe(o[kK]),
          .v = Describe(o[kV]),
          .mask = Describe(o[kMask]),
          .y = Describe(o[kY]),
          .log_sum_exp = Describe(o[kLogSumExp]),
          .heads = q[1],
          .heads_per_group = q[1] / v[1],
          .queries = q[2],
          .keys = v[2],
          .depth = q[3],
          .features = v[3],
          .tiles = q[0] * q[1] * DivideUp(q[2], kTileQueries),
          .alpha = attributes.alpha(),
          .causal = attributes.causal()};
}

}  // namespace attention

Status Attention(const Call& call, const Context& context) noexcept {
  const attention::Problem problem =
      attention::ProblemOf(*call.attributes, call.operands);
  const bool in_double = math::VisitPrecision(
      call, [](auto zero) { return std::is_same_v<decltype(zero), double>; });
  if (!in_double && attention::SuitsTensorCores(problem)) {
    return attention::LaunchOnTensorCores(problem, context);
  }
  return attention::LaunchGeneral(problem, in_double, context);
}

}  // namespace memplan::cuda
