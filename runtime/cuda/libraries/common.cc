#include "runtime/cuda/libraries/common.h"

#include <array>

#include "runtime/cuda/kernels/kernels.h"

namespace memplan::cuda {

Status StageBias(const Call& call, const TensorRef& bias, const TensorRef& y,
                 const Context& context) noexcept {
  if (bias.data == y.data) return {};
  const std::array operands = {bias, y};
  Call copy = call;
  copy.op = Op::kCopy;
  copy.operands = operands;
  return Copy(copy, context);
}

}  // namespace memplan::cuda
