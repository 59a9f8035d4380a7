// Our own kernels, one function for each primitive of schema/primitives.h. Each
// takes any call that has passed SignatureFault and math::HasWork, and needs no
// workspace.
#pragma once

#include "runtime/cuda/step.h"

namespace memplan::cuda {

Status Copy(const Call& call, const Context& context) noexcept;
Status Fill(const Call& call, const Context& context) noexcept;
Status Elementwise(const Call& call, const Context& context) noexcept;
Status Reduce(const Call& call, const Context& context) noexcept;
Status Scan(const Call& call, const Context& context) noexcept;
Status Softmax(const Call& call, const Context& context) noexcept;
Status Norm(const Call& call, const Context& context) noexcept;
Status BatchNorm(const Call& call, const Context& context) noexcept;
Status Gather(const Call& call, const Context& context) noexcept;
Status Scatter(const Call& call, const Context& context) noexcept;
Status Attention(const Call& call, const Context& context) noexcept;
Status Chain(const Call& call, const Context& context) noexcept;
Status SoftmaxBackward(const Call& call, const Context& context) noexcept;
Status NormBackward(const Call& call, const Context& context) noexcept;
Status PoolBackward(const Call& call, const Context& context) noexcept;
Status AttentionBackward(const Call& call, const Context& context) noexcept;

// For the types, layouts and addresses that the libraries do not take.
Status Matmul(const Call& call, const Context& context) noexcept;
Status Conv(const Call& call, const Context& context) noexcept;
Status Pool(const Call& call, const Context& context) noexcept;

}  // namespace memplan::cuda
