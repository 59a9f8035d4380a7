// kCopy.

#include "runtime/cuda/kernels/elements.cuh"
#include "runtime/cuda/kernels/kernels.h"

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

}  // namespace memplan::cuda
