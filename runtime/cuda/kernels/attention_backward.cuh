// What the kernels of kAttentionBackward share. One launch finds dq and another
// dk and dv. A thread block owns a few rows of those, and walks the keys or
// queries that they meet. The weights are thus found twice, but every sum has
// one owner and a fixed order.
#pragma once

#include "runtime/cuda/kernels/attention.cuh"

namespace memplan::cuda::attention {

// What the pairs of a query share.
struct QueryTerms {
  // The log-sum-exp, or infinity where there is no weight to find.
  float shift;
  // g . y
  float mean;
};

struct Gradients {
  Problem forward;
  Operand g, dq, dk, dv;
  // Whether this launch finds dk and dv, or dq.
  bool of_keys = false;
  // The thread blocks' shares: of columns, of rows, of heads, and in all.
  int64_t parts = 0;
  int64_t bands = 0;
  int64_t heads = 0;
  int64_t blocks = 0;
  // On tensor cores, the first launch leaves these for the second, with each
  // head's padded to whole bands.
  QueryTerms* terms = nullptr;
};

// Rows of one head.
struct Band {
  int64_t batch;
  int64_t head;
  int64_t top;
  int height;
};

// The heads and rows that a band of a gradient meets.
struct Reach {
  __device__ __forceinline__ Reach(const Problem& p, const Band& own,
                                   bool of_keys)
      : first_head(of_keys ? own.head * p.heads_per_group
                           : own.head / p.heads_per_group),
        end_head(first_head + (of_keys ? p.heads_per_group : 1)),
        begin(of_keys && p.causal ? own.top : 0),
        end(of_keys    ? p.queries
            : p.causal ? std::min(p.keys, own.top + own.height)
                       : p.keys) {}

  int64_t first_head;
  int64_t end_head;
  int64_t begin;
  int64_t end;
};

// For bands of kTileQueries rows, in one part. Requires SuitsTensorCores,
// gradients of the operands' type, and at most 2^30 heads, queries and keys.
Status LaunchGradientsOnTensorCores(const Gradients& gradients,
                                    const Context& context) noexcept;

}  // namespace memplan::cuda::attention
