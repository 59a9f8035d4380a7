// kSoftmax and kNorm. Later passes over a line find it in the cache.

#include <cmath>

#include "runtime/cuda/kernels/kernels.h"
#include "runtime/cuda/kernels/lines.cuh"

namespace memplan::cuda {
namespace {

struct SoftmaxArguments {
  Lines<2> lines;
  Elements x;
  Elements y;
  bool log;
  bool safe;
};

template <typename T>
__global__ void __launch_bounds__(kBlockThreads, 3)
    SoftmaxKernel(const SoftmaxArguments a) {
  ForEachLine(a.lines, [&](const ThreadGroup<2>& group) {
    const auto peak = static_cast<T>(group.Fold<Reduction::kMax, T>(a.x));
    const auto sum = static_cast<T>(group.Fold<Reduction::kSum, T>(
        a.x, [peak](T value) { return math::Exp(value - peak); }));
    const bool hidden = a.safe && peak == -T(INFINITY);
    const T factor = a.log ? std::log(sum) : 1 / sum;
    group.ForEachPack([&](const Pack<2>& pack, int64_t) {
      T values[kPackWidth];
      a.x.Load(pack[0], values);
      MEMPLAN_UNROLLED
      for (int i = 0; i < kPackWidth; ++i) {
        const T below = values[i] - peak;
        const T result = a.log ? below - factor : math::Exp(below) * factor;
        values[i] = hidden ? 0 : result;
      }
      a.y.Store(pack[1], values);
    });
  });
}

using enum NormOp::Operand;

struct NormArguments {
  Lines<kCount> lines;
  Elements operands[kCount];
  double epsilon = 0;
  bool centered = false;
};

template <typename T>
__global__ void __launch_bounds__(kBlockThreads, 2)
    NormKernel(const NormArguments a) {
  ForEachLine(a.lines, [&](const ThreadGroup<kCount>& group) {
    const Moments moments = group.MomentsOf<T>(a.operands[kX], a.centered);
    const auto mean = static_cast<T>(moments.mean);
    const T rstd =
        1 /
        std::sqrt(static_cast<T>(
            math::Variance(moments.squares, a.lines.length, 0) + a.epsilon));
    if (group.leads()) {
      a.operands[kMean].Set(group.start(kMean), mean);
      a.operands[kRstd].Set(group.start(kRstd), rstd);
    }
    group.ForEachPack([&](const Pack<kCount>& pack, int64_t) {
      T values[kPackWidth];
      T other[kPackWidth];
      a.operands[kX].Load(pack[kX], values);
      a.operands[kWeight].LoadOr(T{1}, pack[kWeight], other);
      MEMPLAN_UNROLLED
      for (int i = 0; i < kPackWidth; ++i) {
        values[i] = (values[i] - mean) * rstd * other[i];
      }
      if (a.operands[kBias].present()) {
        a.operands[kBias].Load(pack[kBias], other);
        MEMPLAN_UNROLLED
        for (int i = 0; i < kPackWidth; ++i) values[i] += other[i];
      }
      a.operands[kY].Store(pack[kY], values);
    });
  });
}

}  // namespace

Status Softmax(const Call& call, const Context& context) noexcept {
  const SoftmaxArguments a{Lines(math::LinesOf<2>(call, 1)),
                           Elements(call.operands[SoftmaxOp::kX]),
                           Elements(call.operands[SoftmaxOp::kY]),
                           call.attributes->log(), call.attributes->safe()};
  return LaunchThreads(
      math::HasDoubles(call) ? SoftmaxKernel<double> : SoftmaxKernel<float>,
      a.lines.threads(), context, a);
}

Status Norm(const Call& call, const Context& context) noexcept {
  const auto o = call.operands;
  NormArguments a{Lines(math::LinesOf<kCount>(call, call.attributes->axes()))};
  for (int i = 0; i < kCount; ++i) a.operands[i] = Elements(o[i]);
  a.epsilon = call.attributes->epsilon();
  a.centered = call.attributes->centered();
  return LaunchThreads(
      math::HasDoubles(call) ? NormKernel<double> : NormKernel<float>,
      a.lines.threads(), context, a);
}

}  // namespace memplan::cuda
