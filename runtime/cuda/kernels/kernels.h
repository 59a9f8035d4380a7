// Our own kernels, one function for each primitive of schema/ops/primitives.h.
// Each takes any call that has passed SignatureFault and math::HasWork. Which
// kernels it launches depends on types, shapes and strides, and never on
// addresses.
#pragma once

#include "runtime/cuda/step.h"

namespace memplan::cuda {

Status Copy(const Call& call, const Context& context) noexcept;
Status Fill(const Call& call, const Context& context) noexcept;
Status Scan(const Call& call, const Context& context) noexcept;
Status TopK(const Call& call, const Context& context) noexcept;
Status Softmax(const Call& call, const Context& context) noexcept;
Status Norm(const Call& call, const Context& context) noexcept;
Status BatchNorm(const Call& call, const Context& context) noexcept;
Status Pool(const Call& call, const Context& context) noexcept;
Status LinearAttention(const Call& call, const Context& context) noexcept;
Status Gather(const Call& call, const Context& context) noexcept;
Status Scatter(const Call& call, const Context& context) noexcept;
Status CacheWrite(const Call& call, const Context& context) noexcept;
Status Rescale(const Call& call, const Context& context) noexcept;
Status Lookup(const Call& call, const Context& context) noexcept;
Status IntegerSoftmax(const Call& call, const Context& context) noexcept;
// Also kElementwise.
Status Chain(const Call& call, const Context& context) noexcept;
Status SoftmaxBackward(const Call& call, const Context& context) noexcept;
Status NormBackward(const Call& call, const Context& context) noexcept;
Status PoolBackward(const Call& call, const Context& context) noexcept;

// These need so many bytes of workspace.
Status Reduce(const Call& call, const Context& context) noexcept;
int64_t ReduceWorkspaceBytes(const Call& call) noexcept;
Status Attention(const Call& call, const Context& context) noexcept;
int64_t AttentionWorkspaceBytes(const Call& call) noexcept;
Status AttentionBackward(const Call& call, const Context& context) noexcept;
int64_t AttentionBackwardWorkspaceBytes(const Call& call) noexcept;
Status RoutedMatmul(const Call& call, const Context& context) noexcept;
Status RoutedMatmulBackward(const Call& call, const Context& context) noexcept;
int64_t RoutedWorkspaceBytes(const Call& call) noexcept;

// For the types, layouts and addresses that the libraries do not take.
Status Matmul(const Call& call, const Context& context) noexcept;
Status Conv(const Call& call, const Context& context) noexcept;

}  // namespace memplan::cuda
