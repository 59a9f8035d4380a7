// One function for each primitive of schema/ops/primitives.h. Each requires a
// call that has passed SignatureFault and has something to write.
#pragma once

#include <cstdint>

#include "runtime/core/backend.h"
#include "runtime/cpu/context.h"
#include "runtime/math/operands.h"

namespace memplan::cpu {

Status Copy(const Call& call, Context& context);
Status Fill(const Call& call, Context& context);
Status Elementwise(const Call& call, Context& context);
Status Reduce(const Call& call, Context& context);
Status Scan(const Call& call, Context& context);
Status TopK(const Call& call, Context& context);
Status Softmax(const Call& call, Context& context);
Status Norm(const Call& call, Context& context);
Status BatchNorm(const Call& call, Context& context);
Status Gather(const Call& call, Context& context);
Status Scatter(const Call& call, Context& context);
Status CacheWrite(const Call& call, Context& context);
Status Chain(const Call& call, Context& context);
Status SoftmaxBackward(const Call& call, Context& context);
Status NormBackward(const Call& call, Context& context);
Status PoolBackward(const Call& call, Context& context);
Status Rescale(const Call& call, Context& context);
Status TableLookup(const Call& call, Context& context);
Status IntegerSoftmax(const Call& call, Context& context);

// Applies a product's activation in place, on the calling thread.
void Activate(const Call& product, float* values, int64_t rows, int64_t columns,
              int64_t pitch);

// These work in tiles, and need so many bytes of workspace for each thread.
Status Matmul(const Call& call, Context& context);
int64_t MatmulScratchBytes(const Call& call);
Status RoutedMatmul(const Call& call, Context& context);
int64_t RoutedMatmulScratchBytes(const Call& call);
Status RoutedMatmulBackward(const Call& call, Context& context);
int64_t RoutedMatmulBackwardScratchBytes(const Call& call);
Status Conv(const Call& call, Context& context);
int64_t ConvScratchBytes(const Call& call);
Status IntegerConv(const Call& call, Context& context);
int64_t IntegerConvScratchBytes(const Call& call);
Status Pool(const Call& call, Context& context);
int64_t PoolScratchBytes(const Call& call);
Status Attention(const Call& call, Context& context);
int64_t AttentionScratchBytes(const Call& call);
Status AttentionBackward(const Call& call, Context& context);
int64_t AttentionBackwardScratchBytes(const Call& call);
Status LinearAttention(const Call& call, Context& context);
int64_t LinearAttentionScratchBytes(const Call& call);

using math::VisitPrecision;
using math::VisitWidened;

}  // namespace memplan::cpu
