// kAttention: divides a call among thread blocks, and merges what they find.

#include "runtime/cuda/kernels/attention.cuh"
#include "runtime/cuda/kernels/kernels.h"
#include "runtime/cuda/kernels/packs.cuh"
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
  using enum AttentionOp::Operand;
  const auto q = o[kQ].shape;
  const auto v = o[kV].shape;
  const double cap = attributes.soft_cap();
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
          .alpha = cap == 0 ? attributes.alpha() : cap,
          .tanh_scale = cap == 0 ? 0 : attributes.alpha() / cap,
          .capped = cap != 0,
          .causal = attributes.causal(),
          .safe = attributes.safe(),
          .guard = attributes.guard()};
}

namespace {

// It follows from shapes alone, so the bits are the same on every GPU.
Problem DividedProblemOf(const Call& call) {
  Problem p = ProblemOf(*call.attributes, call.operands);
  p.tile_heads = static_cast<int>(
      std::clamp<int64_t>(kTileQueries / p.queries, 1, p.heads_per_group));
  while (p.heads_per_group % p.tile_heads != 0) --p.tile_heads;
  p.tiles /= p.tile_heads;
  // Three for each multiprocessor of a large GPU.
  constexpr int64_t kWantedBlocks = 384;
  constexpr int64_t kLeastKeys = 128;
  constexpr int64_t kMaxSplits = 64;
  if (p.queries <= kTileQueries && !p.causal && !math::HasDoubles(call)) {
    p.splits = static_cast<int>(std::clamp<int64_t>(
        std::min(kWantedBlocks / p.tiles, p.keys / kLeastKeys), 1, kMaxSplits));
  }
  return p;
}

// Of all batches and heads.
int64_t QueryCount(const Call& call) {
  return ElementCount(call.operands[AttentionOp::kQ].shape.first(3));
}

struct MergeArguments {
  Problem problem;
  int64_t threads;
};

// A thread for each element of y, and one more for each log-sum-exp.
__global__ void __launch_bounds__(kBlockThreads)
    MergeSplitsKernel(const MergeArguments a) {
  const Problem& p = a.problem;
  ForEachIndex(a.threads, [&](int64_t index) {
    const int64_t query = index / (p.features + 1);
    const int64_t feature = index % (p.features + 1);
    float peak = -INFINITY;
#pragma unroll 16
    for (int split = 0; split < p.splits; ++split) {
      peak = std::fmax(peak, p.PartialOf(query, split)[p.features]);
    }
    const float shift = peak == -INFINITY ? 0 : peak;
    float total = 0;
    float sum = 0;
#pragma unroll 16
    for (int split = 0; split < p.splits; ++split) {
      const float* partial = p.PartialOf(query, split);
      const float factor = FastExp(partial[p.features] - shift);
      total += factor * partial[feature];
      sum += factor * partial[p.features + 1];
    }
    const int64_t batch = query / p.queries / p.heads;
    const int64_t head = query / p.queries % p.heads;
    const int64_t row = query % p.queries;
    if (feature < p.features) {
      math::VisitFloat(p.y.dtype, [&](auto zero) {
        using Stored = decltype(zero);
        *p.y.At<Stored>(batch, head, row, feature) =
            math::Cast<Stored>(IsZeroed(p.guard, sum) ? 0 : total / sum);
      });
    } else if (p.log_sum_exp.data != nullptr) {
      *p.log_sum_exp.At<float>(batch, head, row) = peak + std::log(sum);
    }
  });
}

}  // namespace
}  // namespace attention

int64_t AttentionWorkspaceBytes(const Call& call) noexcept {
  const attention::Problem p = attention::DividedProblemOf(call);
  if (p.splits == 1) return 0;
  return attention::QueryCount(call) * p.splits * (p.features + 2) *
         int64_t{sizeof(float)};
}

Status Attention(const Call& call, const Context& context) noexcept {
  using namespace attention;
  Problem p = DividedProblemOf(call);
  p.partials = reinterpret_cast<float*>(context.workspace.data());
  const bool in_double = math::HasDoubles(call);
  MEMPLAN_TRY(!in_double && SuitsTensorCores(p)
                  ? LaunchOnTensorCores(p, context)
                  : LaunchGeneral(p, in_double, context));
  if (p.splits == 1) return {};
  const MergeArguments merge{p, QueryCount(call) * (p.features + 1)};
  return LaunchThreads(MergeSplitsKernel, merge.threads, context, merge);
}

}  // namespace memplan::cuda
