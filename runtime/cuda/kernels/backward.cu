// kSoftmaxBackward, kNormBackward and kPoolBackward. In the first two, a thread
// writes only packs that it alone reads, so dx may be an operand.

#include "runtime/cuda/kernels/kernels.h"
#include "runtime/cuda/kernels/lines.cuh"
#include "runtime/math/pool_gradient.h"

namespace memplan::cuda {
namespace {

// The sum of a[i] * b[i] over a pack of `count`.
template <typename T>
__device__ __forceinline__ T DotOfPack(const T (&a)[kPackWidth],
                                       const T (&b)[kPackWidth], int count) {
  T sum = 0;
  MEMPLAN_UNROLLED
  for (int i = 0; i < kPackWidth; ++i) sum += i < count ? a[i] * b[i] : 0;
  return sum;
}

struct SoftmaxBackwardArguments {
  Lines<SoftmaxBackwardOp::kCount> lines;
  Elements operands[SoftmaxBackwardOp::kCount];
  bool log = false;
};

// y (g - sum(g y)), or for a logarithm g - exp(y) sum(g).
template <typename T>
__global__ void __launch_bounds__(kBlockThreads, 2)
    SoftmaxBackwardKernel(const SoftmaxBackwardArguments a) {
  using A = SoftmaxBackwardOp;
  ForEachLine(a.lines, [&](const ThreadGroup<A::kCount>& group) {
    T g[kPackWidth];
    T y[kPackWidth];
    const auto load = [&](const Pack<A::kCount>& pack) {
      a.operands[A::kG].Load(pack[A::kG], g);
      a.operands[A::kY].Load(pack[A::kY], y);
    };
    double part = 0;
    group.ForEachPack([&](const Pack<A::kCount>& pack, int64_t) {
      load(pack);
      MEMPLAN_UNROLLED
      for (int i = 0; i < kPackWidth; ++i) y[i] = a.log ? 1 : y[i];
      part += DotOfPack(g, y, pack.count);
    });
    const auto sum = static_cast<T>(group.Combine<Reduction::kSum>(part));
    group.ForEachPack([&](const Pack<A::kCount>& pack, int64_t) {
      load(pack);
      MEMPLAN_UNROLLED
      for (int i = 0; i < kPackWidth; ++i) {
        g[i] = a.log ? g[i] - math::Exp(y[i]) * sum : y[i] * (g[i] - sum);
      }
      a.operands[A::kDx].Store(pack[A::kDx], g);
    });
  });
}

struct NormBackwardArguments {
  Lines<NormBackwardOp::kCount> lines;
  Elements operands[NormBackwardOp::kCount];
};

// With n for normalised x and h for g times the weight,
// rstd (h - mean(h) - n mean(h n)). RMS norm lacks the middle term.
template <typename T>
__global__ void __launch_bounds__(kBlockThreads, 2)
    NormBackwardKernel(const NormBackwardArguments a) {
  using A = NormBackwardOp;
  ForEachLine(a.lines, [&](const ThreadGroup<A::kCount>& group) {
    // Groups past the last line start where the first does.
    const bool centered = a.operands[A::kMean].present();
    const T mean =
        centered ? a.operands[A::kMean].Get<T>(group.start(A::kMean)) : 0;
    const T rstd = a.operands[A::kRstd].Get<T>(group.start(A::kRstd));
    T h[kPackWidth];
    T n[kPackWidth];
    const auto load = [&](const Pack<A::kCount>& pack) {
      a.operands[A::kG].Load(pack[A::kG], h);
      a.operands[A::kWeight].LoadOr(T{1}, pack[A::kWeight], n);
      MEMPLAN_UNROLLED
      for (int i = 0; i < kPackWidth; ++i) h[i] *= n[i];
      a.operands[A::kX].Load(pack[A::kX], n);
      MEMPLAN_UNROLLED
      for (int i = 0; i < kPackWidth; ++i) n[i] = (n[i] - mean) * rstd;
    };
    double sum = 0;
    double along = 0;
    group.ForEachPack([&](const Pack<A::kCount>& pack, int64_t) {
      load(pack);
      along += DotOfPack(h, n, pack.count);
      MEMPLAN_UNROLLED
      for (int i = 0; i < kPackWidth; ++i) n[i] = 1;
      sum += DotOfPack(h, n, pack.count);
    });
    const auto mean_of = [&](double part) {
      return static_cast<T>(group.Combine<Reduction::kSum>(part) /
                            static_cast<double>(a.lines.length));
    };
    const T center = centered ? mean_of(sum) : 0;
    const T slope = mean_of(along);
    group.ForEachPack([&](const Pack<A::kCount>& pack, int64_t) {
      load(pack);
      MEMPLAN_UNROLLED
      for (int i = 0; i < kPackWidth; ++i) {
        h[i] = (h[i] - n[i] * slope - center) * rstd;
      }
      a.operands[A::kDx].Store(pack[A::kDx], h);
    });
  });
}

struct PoolBackwardArguments {
  // Offsets in dx, of the plane in g, and the place in dx's plane.
  enum : int { kDx, kPlane, kPlace, kCount };

  Packs<kCount> elements;
  Elements dx;
  math::PoolGradient gradient;
};

template <typename T>
__global__ void __launch_bounds__(kBlockThreads)
    PoolBackwardKernel(const PoolBackwardArguments a) {
  using A = PoolBackwardArguments;
  ForEachIndex(a.elements.count(), [&](int64_t index) {
    const auto at = a.elements.At(index).offsets;
    a.dx.Set(at[A::kDx], a.gradient.At<T>(at[A::kPlane], at[A::kPlace]));
  });
}

}  // namespace

Status SoftmaxBackward(const Call& call, const Context& context) noexcept {
  using A = SoftmaxBackwardOp;
  const auto o = call.operands;
  SoftmaxBackwardArguments a{Lines(math::LinesOf<A::kCount>(call, 1))};
  for (int i = 0; i < A::kCount; ++i) a.operands[i] = Elements(o[i]);
  a.log = call.attributes->log();
  return LaunchThreads(math::HasDoubles(call) ? SoftmaxBackwardKernel<double>
                                              : SoftmaxBackwardKernel<float>,
                       a.lines.threads(), context, a);
}

Status NormBackward(const Call& call, const Context& context) noexcept {
  using A = NormBackwardOp;
  const auto o = call.operands;
  NormBackwardArguments a{
      Lines(math::LinesOf<A::kCount>(call, call.attributes->axes()))};
  for (int i = 0; i < A::kCount; ++i) a.operands[i] = Elements(o[i]);
  return LaunchThreads(math::HasDoubles(call) ? NormBackwardKernel<double>
                                              : NormBackwardKernel<float>,
                       a.lines.threads(), context, a);
}

Status PoolBackward(const Call& call, const Context& context) noexcept {
  using A = PoolBackwardArguments;
  const TensorRef& dx = call.operands[PoolBackwardOp::kDx];
  auto space =
      math::SpaceOf<A::kCount>({&dx, &call.operands[PoolBackwardOp::kG]}, 0, 2);
  for (size_t axis = 2; axis < dx.rank(); ++axis) {
    space.Append(dx.shape[axis], {{math::StrideOf(dx, axis), 0,
                                   ElementCount(dx.shape.subspan(axis + 1))}});
  }
  const A a{{space, 1}, Elements(dx), math::PoolGradient(call)};
  return LaunchThreads(math::HasDoubles(call) ? PoolBackwardKernel<double>
                                              : PoolBackwardKernel<float>,
                       space.count, context, a);
}

}  // namespace memplan::cuda
