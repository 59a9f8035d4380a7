// kMatmul for what cuBLASLt refuses: a thread for each result.

#include "runtime/cuda/kernels/elements.cuh"
#include "runtime/cuda/kernels/kernels.h"
#include "runtime/math/attributes.h"
#include "runtime/math/function.h"

namespace memplan::cuda {
namespace {

using enum MatmulOp::Operand;

struct MatmulArguments {
  Packs<kCount> results;
  Elements operands[kCount];
  int64_t depth = 0;
  int64_t a_step = 0;
  int64_t b_step = 0;
  double alpha = 1;
  double beta = 0;
};

template <typename T>
__global__ void __launch_bounds__(kBlockThreads)
    MatmulKernel(const MatmulArguments m) {
  ForEachIndex(m.results.count(), [&](int64_t index) {
    const math::Offsets<kCount> at = m.results.At(index).offsets;
    T sum = 0;
    for (int64_t k = 0; k < m.depth; ++k) {
      sum = math::Add(sum,
                      math::Mul(m.operands[kA].Get<T>(at[kA] + k * m.a_step),
                                m.operands[kB].Get<T>(at[kB] + k * m.b_step)));
    }
    sum = math::Mul(math::Cast<T>(m.alpha), sum);
    if (m.operands[kBias].present()) {
      sum = math::Add(sum, math::Mul(math::Cast<T>(m.beta),
                                     m.operands[kBias].Get<T>(at[kBias])));
    }
    m.operands[kY].Set(at[kY], sum);
  });
}

}  // namespace

Status Matmul(const Call& call, const Context& context) noexcept {
  const auto o = call.operands;
  const size_t rows = o[kY].rank() - 2;
  const size_t columns = rows + 1;
  auto space =
      math::SpaceOf<kCount>({&o[kA], &o[kB], &o[kBias], &o[kY]}, 0, rows);
  for (const size_t axis : {rows, columns}) {
    math::Offsets<kCount> strides;
    for (int i = 0; i < kCount; ++i) strides[i] = math::StrideOf(o[i], axis);
    strides[axis == rows ? kB : kA] = 0;
    space.Append(o[kY].shape[axis], strides);
  }

  MatmulArguments m;
  m.results = {space, 1};
  for (int i = 0; i < kCount; ++i) m.operands[i] = Elements(o[i]);
  m.depth = o[kA].shape[columns];
  m.a_step = math::StrideOf(o[kA], columns);
  m.b_step = math::StrideOf(o[kB], rows);
  m.alpha = call.attributes->alpha();
  m.beta = call.attributes->beta();
  if (!math::HasBias(call)) m.operands[kBias] = {};

  return math::VisitProductType(call, [&](auto zero) {
    return LaunchThreads(MatmulKernel<decltype(zero)>, space.count, context, m);
  });
}

}  // namespace memplan::cuda
