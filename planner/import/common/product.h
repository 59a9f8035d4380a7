// Matrix products by NumPy's rules: vectors gain an axis, and batches
// broadcast.
#pragma once

#include <optional>

#include "planner/ir/steps.h"

namespace memplan {

// The leading axes of `like`, then two more.
Dims Batched(const Tensor& like, int64_t rows, int64_t columns);

// y = alpha * a @ b + beta * bias. If beta is 0, not even a NaN in the bias
// reaches the result.
void Product(Emitter& call, Tensor a, Tensor b, std::optional<Tensor> bias,
             Tensor y, double alpha = 1, double beta = 1);

}  // namespace memplan
