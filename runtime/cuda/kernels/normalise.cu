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
  ForEachLine(a.lines, [&](const Team<2>& team) {
    const auto peak = static_cast<T>(team.Fold<Reduction::kMax, T>(a.x));
    const auto sum = static_cast<T>(team.Fold<Reduction::kSum, T>(
        a.x, [peak](T value) { return math::Exp(value - peak); }));
    const bool hidden = a.safe && peak == -T(INFINITY);
    const T factor = a.log ? std::log(sum) : 1 / sum;
    team.ForEachPack([&](const Pack<2>& pack, int64_t) {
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
  ForEachLine(a.lines, [&](const Team<kCount>& team) {
    const Moments moments = team.MomentsOf<T>(a.operands[kX], a.centered);
    const auto mean = static_cast<T>(moments.mean);
    const T rstd =
        1 /
        std::sqrt(static_cast<T>(
            math::Variance(moments.squares, a.lines.length, 0) + a.epsilon));
    if (team.leads()) {
      a.operands[kMean].Set(team.start(kMean), mean);
      a.operands[kRstd].Set(team.start(kRstd), rstd);
    }
    team.ForEachPack([&](const Pack<kCount>& pack, int64_t) {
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
  const TensorRef& x = call.operands[SoftmaxOp::kX];
  const TensorRef& y = call.operands[SoftmaxOp::kY];
  const size_t last = x.rank() - 1;
  const SoftmaxArguments a{{math::SpaceOf<2>({&x, &y}, 0, last),
                            math::SpaceOf<2>({&x, &y}, last, last + 1)},
                           Elements(x),
                           Elements(y),
                           call.attributes->log(),
                           call.attributes->safe()};
  return math::VisitPrecision(call, [&](auto zero) {
    return LaunchThreads(SoftmaxKernel<decltype(zero)>, a.lines.threads(),
                         context, a);
  });
}

Status Norm(const Call& call, const Context& context) noexcept {
  const auto o = call.operands;
  const size_t outer = o[kX].rank() - call.attributes->axes();
  math::Walkers<kCount> tensors{&o[kX], &o[kWeight], &o[kBias], &o[kY]};
  const auto line = math::SpaceOf<kCount>(tensors, outer, o[kX].rank());
  tensors[kMean] = &o[kMean];
  tensors[kRstd] = &o[kRstd];

  NormArguments a;
  a.lines = {math::SpaceOf<kCount>(tensors, 0, outer), line};
  for (int i = 0; i < kCount; ++i) a.operands[i] = Elements(o[i]);
  a.epsilon = call.attributes->epsilon();
  a.centered = call.attributes->centered();
  return math::VisitPrecision(call, [&](auto zero) {
    return LaunchThreads(NormKernel<decltype(zero)>, a.lines.threads(), context,
                         a);
  });
}

}  // namespace memplan::cuda
