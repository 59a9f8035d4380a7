// kFill.

#include "runtime/cuda/kernels/elements.cuh"
#include "runtime/cuda/kernels/kernels.h"
#include "runtime/math/attributes.h"
#include "runtime/math/function.h"

namespace memplan::cuda {
namespace {

template <typename T>
struct FillArguments {
  Packs<1> packs;
  Elements y;
  T first;
  T step;
  bool counts;  // Only with packs of one element, in C order.
};

template <typename T, int Width>
__global__ void __launch_bounds__(kBlockThreads)
    FillKernel(const FillArguments<T> a) {
  ForEachIndex(a.packs.count(), [&](int64_t index) {
    const T value =
        a.counts ? math::Add(a.first, math::Mul(static_cast<T>(index), a.step))
                 : a.first;
    T values[Width];
    MEMPLAN_UNROLLED
    for (int i = 0; i < Width; ++i) values[i] = value;
    a.y.Store(a.packs.At(index)[0], values);
  });
}

template <typename T, int Width>
Status FillIn(const Call& call, const Context& context) {
  const TensorRef& y = call.operands[FillOp::kY];
  const auto literals = AsSpan(call.attributes->literals());
  const bool counts = literals.size() == 2;
  const FillArguments<T> a{{counts ? math::SpaceOf<1>({&y}, 0, y.rank())
                                   : math::MemoryOrderSpace<1>({&y}),
                            Width},
                           Elements(y),
                           math::ValueOf<T>(literals.front()),
                           math::ValueOf<T>(literals.back()),
                           counts};
  return LaunchThreads(FillKernel<T, Width>, a.packs.count(), context, a);
}

}  // namespace

Status Fill(const Call& call, const Context& context) noexcept {
  const DType dtype = call.operands[FillOp::kY].dtype;
  if (IsNarrowFloat(dtype) && call.attributes->literals()->size() == 1) {
    return FillIn<float, kPackWidth>(call, context);
  }
  return IsFloat(dtype) ? FillIn<double, 1>(call, context)
                        : FillIn<int64_t, 1>(call, context);
}

}  // namespace memplan::cuda
