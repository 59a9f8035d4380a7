// kCopy and kFill.

#include "runtime/cuda/kernels/elements.cuh"
#include "runtime/cuda/kernels/kernels.h"
#include "runtime/math/attributes.h"
#include "runtime/math/function.h"

namespace memplan::cuda {
namespace {

enum : int { kY, kX, kCount };

struct CopyArguments {
  Packs<kCount> packs;
  Elements y;
  Elements x;
};

__global__ void __launch_bounds__(kBlockThreads)
    CopyKernel(const CopyArguments a) {
  ForEachIndex(a.packs.count(), [&](int64_t index) {
    const Pack<kCount> pack = a.packs.At(index);
    a.y.CopyBits(pack[kY], a.x, pack[kX]);
  });
}

template <typename T, int Width>
__global__ void __launch_bounds__(kBlockThreads, 6)
    CastKernel(const CopyArguments a) {
  ForEachIndex(a.packs.count(), [&](int64_t index) {
    const Pack<kCount> pack = a.packs.At(index);
    T values[Width];
    a.x.Load(pack[kX], values);
    a.y.Store(pack[kY], values);
  });
}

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

Status Copy(const Call& call, const Context& context) noexcept {
  const TensorRef& x = call.operands[CopyOp::kX];
  const TensorRef& y = call.operands[CopyOp::kY];
  const auto launch = [&](void (*kernel)(CopyArguments), int width) {
    CopyArguments a{{math::MemoryOrderSpace<kCount>({&y, &x}), width},
                    Elements(y),
                    Elements(x)};
    if (width > 1) a.packs.CoalesceFor(kX);
    return LaunchThreads(kernel, a.packs.count(), context, a);
  };
  if (x.dtype == y.dtype) return launch(CopyKernel, Elements(y).copy_width());
  if (IsNarrowFloat(x.dtype)) {
    return launch(CastKernel<float, kPackWidth>, kPackWidth);
  }
  return IsFloat(x.dtype) ? launch(CastKernel<double, 1>, 1)
                          : launch(CastKernel<int64_t, 1>, 1);
}

Status Fill(const Call& call, const Context& context) noexcept {
  const DType dtype = call.operands[FillOp::kY].dtype;
  if (IsNarrowFloat(dtype) && call.attributes->literals()->size() == 1) {
    return FillIn<float, kPackWidth>(call, context);
  }
  return IsFloat(dtype) ? FillIn<double, 1>(call, context)
                        : FillIn<int64_t, 1>(call, context);
}

}  // namespace memplan::cuda
