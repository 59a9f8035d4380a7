#include "runtime/cuda/libraries/common.h"

#include <array>

#include "runtime/cuda/kernels/kernels.h"

namespace memplan::cuda {

Status CopyBetween(const Call& call, const TensorRef& x, const TensorRef& y,
                   const Context& context) noexcept {
  if (x.data == y.data) return {};
  const std::array operands = {x, y};
  Call copy = call;
  copy.op = Op::kCopy;
  copy.operands = operands;
  return Copy(copy, context);
}

}  // namespace memplan::cuda
