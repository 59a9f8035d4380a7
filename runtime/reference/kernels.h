// The reference kernels. Each requires math::HasWork.
#pragma once

#include "runtime/core/backend.h"

namespace memplan::reference {

Status Copy(const Call& call);
Status Fill(const Call& call);
// kElementwise and kChain.
Status Elementwise(const Call& call);
Status Gather(const Call& call);
Status Scatter(const Call& call);
Status CacheWrite(const Call& call);

Status Reduce(const Call& call);
Status Scan(const Call& call);
Status TopK(const Call& call);
Status Softmax(const Call& call);
Status Norm(const Call& call);
Status BatchNorm(const Call& call);

Status Matmul(const Call& call);
Status Attention(const Call& call);

Status Conv(const Call& call);
Status Pool(const Call& call);

Status IntegerConv(const Call& call);
Status IntegerPool(const Call& call);
Status IntegerSoftmax(const Call& call);
Status Rescale(const Call& call);
Status Lookup(const Call& call);

}  // namespace memplan::reference
