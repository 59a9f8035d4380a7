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
  using enum SoftmaxBackwardOp::Operand;

  Lines<kCount> lines;
  Elements operands[kCount];
  bool log = false;
};

// y (g - sum(g y)), or for a logarithm g - exp(y) sum(g).
template <typename T>
__global__ void __launch_bounds__(kBlockThreads, 2)
    SoftmaxBackwardKernel(const SoftmaxBackwardArguments a) {
  using A = SoftmaxBackwardArguments;
  ForEachLine(a.lines, [&](const Team<A::kCount>& team) {
    T g[kPackWidth];
    T y[kPackWidth];
    const auto load = [&](const Pack<A::kCount>& pack) {
      a.operands[A::kG].Load(pack[A::kG], g);
      a.operands[A::kY].Load(pack[A::kY], y);
    };
    double part = 0;
    team.ForEachPack([&](const Pack<A::kCount>& pack, int64_t) {
      load(pack);
      MEMPLAN_UNROLLED
      for (int i = 0; i < kPackWidth; ++i) y[i] = a.log ? 1 : y[i];
      part += DotOfPack(g, y, pack.count);
    });
    const auto sum = static_cast<T>(team.Combine<Reduction::kSum>(part));
    team.ForEachPack([&](const Pack<A::kCount>& pack, int64_t) {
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
  using enum NormBackwardOp::Operand;

  Lines<kCount> lines;
  Elements operands[kCount];
};

// With n for normalised x and h for g times the weight,
// rstd (h - mean(h) - n mean(h n)). RMS norm lacks the middle term.
template <typename T>
__global__ void __launch_bounds__(kBlockThreads, 2)
    NormBackwardKernel(const NormBackwardArguments a) {
  using A = NormBackwardArguments;
  ForEachLine(a.lines, [&](const Team<A::kCount>& team) {
    // Teams past the last line start where the first does.
    const bool centered = a.operands[A::kMean].present();
    const T mean =
        centered ? a.operands[A::kMean].Get<T>(team.start(A::kMean)) : 0;
    const T rstd = a.operands[A::kRstd].Get<T>(team.start(A::kRstd));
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
    team.ForEachPack([&](const Pack<A::kCount>& pack, int64_t) {
      load(pack);
      along += DotOfPack(h, n, pack.count);
      MEMPLAN_UNROLLED
      for (int i = 0; i < kPackWidth; ++i) n[i] = 1;
      sum += DotOfPack(h, n, pack.count);
    });
    const auto mean_of = [&](double part) {
      return static_cast<T>(team.Combine<Reduction::kSum>(part) /
                            static_cast<double>(a.lines.length));
    };
    const T center = centered ? mean_of(sum) : 0;
    const T slope = mean_of(along);
    team.ForEachPack([&](const Pack<A::kCount>& pack, int64_t) {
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
  using A = SoftmaxBackwardArguments;
  const auto o = call.operands;
  const math::Walkers<A::kCount> tensors{&o[A::kG], &o[A::kY], &o[A::kDx]};
  const size_t last = o[A::kG].rank() - 1;
  A a;
  a.lines = {math::SpaceOf<A::kCount>(tensors, 0, last),
             math::SpaceOf<A::kCount>(tensors, last, last + 1)};
  for (int i = 0; i < A::kCount; ++i) a.operands[i] = Elements(o[i]);
  a.log = call.attributes->log();
  return math::VisitPrecision(call, [&](auto zero) {
    return LaunchThreads(SoftmaxBackwardKernel<decltype(zero)>,
                         a.lines.threads(), context, a);
  });
}

Status NormBackward(const Call& call, const Context& context) noexcept {
  using A = NormBackwardArguments;
  const auto o = call.operands;
  const size_t rank = o[A::kX].rank();
  const size_t outer = rank - call.attributes->axes();
  math::Walkers<A::kCount> tensors{&o[A::kG], &o[A::kX], &o[A::kWeight],
                                   nullptr,   nullptr,   &o[A::kDx]};
  const auto line = math::SpaceOf<A::kCount>(tensors, outer, rank);
  tensors[A::kMean] = &o[A::kMean];
  tensors[A::kRstd] = &o[A::kRstd];
  A a;
  a.lines = {math::SpaceOf<A::kCount>(tensors, 0, outer), line};
  for (int i = 0; i < A::kCount; ++i) a.operands[i] = Elements(o[i]);
  return math::VisitPrecision(call, [&](auto zero) {
    return LaunchThreads(NormBackwardKernel<decltype(zero)>, a.lines.threads(),
                         context, a);
  });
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
  return math::VisitPrecision(call, [&](auto zero) {
    return LaunchThreads(PoolBackwardKernel<decltype(zero)>, space.count,
                         context, a);
  });
}

}  // namespace memplan::cuda
