// kSoftmaxBackward, kNormBackward and kPoolBackward. The first two finish a
// line's sums before they write it, and read a block of every operand before
// they write it, so dx may be an operand.

#include "runtime/cpu/fold.h"
#include "runtime/cpu/kernels.h"
#include "runtime/cpu/walk.h"
#include "runtime/math/pool_gradient.h"

namespace memplan::cpu {
namespace {

// y (g - sum(g y)), or for a logarithm g - exp(y) sum(g).
template <typename T>
void SoftmaxBackwardIn(const Call& call, Context& context) {
  using enum SoftmaxBackwardOp::Operand;
  const auto o = call.operands;
  const auto lines = math::LinesOf<kCount>(call, 1);
  const auto& line = lines.inner;
  const bool log = call.attributes->log();

  const auto differentiate = [&](const Offsets<kCount>& base) {
    double sum = 0;
    if (log) {
      sum = FoldLine<Reduction::kSum, T>(o[kG], line, base);
    } else {
      ForEachRun(line, base, [&](const Run<kCount>& run) {
        sum += Dot<T>(run.In(o[kG], kG), run.In(o[kY], kY), run.count);
      });
    }
    ForEachRun(line, base, [&](const Run<kCount>& run) {
      alignas(64) T block[kBlock];
      alignas(64) T results[kBlock];
      const auto read = [&](int i) {
        return Read(run.In(o[i], i), run.count, block);
      };
      if (log) {
        ExpAndSum<T>(read(kY), run.count, 0, results);
        Blend<T>(-sum, results, 1, read(kG), run.count);
      } else {
        Affine<T>(read(kG), run.count, sum, 1, 0, results);
        Multiply(results, read(kY), run.count, results);
      }
      Store(results, run.count, run.In(o[kDx], kDx));
    });
  };
  ParallelForEachLine(context, lines.outer, line.count, differentiate);
}

// With n for normalised x and h for g times the weight,
// rstd (h - mean(h) - n mean(h n)). RMS norm lacks the middle term.
template <typename T>
void NormBackwardIn(const Call& call, Context& context) {
  using enum NormBackwardOp::Operand;
  const auto o = call.operands;
  const auto lines = math::LinesOf<kCount>(call, call.attributes->axes());
  const auto& line = lines.inner;
  const bool centered = call.attributes->centered();

  const auto differentiate = [&](const Offsets<kCount>& base) {
    const auto statistic = [&](int i) {
      return math::Load<T>(o[i].dtype, o[i].data, base[i]);
    };
    const T mean = centered ? statistic(kMean) : 0;
    const T rstd = statistic(kRstd);
    alignas(64) T n[kBlock];
    alignas(64) T h[kBlock];
    const auto load = [&](const Run<kCount>& run) {
      Load(run.In(o[kG], kG), run.count, h);
      if (o[kWeight].present()) {
        Multiply(h, Read(run.In(o[kWeight], kWeight), run.count, n), run.count,
                 h);
      }
      Affine<T>(Read(run.In(o[kX], kX), run.count, n), run.count, mean, rstd, 0,
                n);
    };
    double sum = 0;
    double along = 0;
    ForEachRun(line, base, [&](const Run<kCount>& run) {
      load(run);
      if (centered) sum += Fold<Reduction::kSum>(h, run.count);
      Multiply(h, n, run.count, h);
      along += Fold<Reduction::kSum>(h, run.count);
    });
    const auto length = static_cast<double>(line.count);
    ForEachRun(line, base, [&](const Run<kCount>& run) {
      load(run);
      Blend<T>(1, h, -along / length, n, run.count);
      Affine<T>(h, run.count, sum / length, rstd, 0, h);
      Store(h, run.count, run.In(o[kDx], kDx));
    });
  };
  ParallelForEachLine(context, lines.outer, line.count, differentiate);
}

}  // namespace

Status SoftmaxBackward(const Call& call, Context& context) {
  VisitPrecision(call, [&](auto zero) {
    SoftmaxBackwardIn<decltype(zero)>(call, context);
  });
  return {};
}

Status NormBackward(const Call& call, Context& context) {
  VisitPrecision(
      call, [&](auto zero) { NormBackwardIn<decltype(zero)>(call, context); });
  return {};
}

Status PoolBackward(const Call& call, Context& context) {
  const TensorRef& dx = call.operands[PoolBackwardOp::kDx];
  const math::PoolGradient gradient(call);
  const auto plane = SpaceOf<2>({&dx, nullptr}, 2, dx.rank());
  const auto differentiate = [&](const Offsets<2>& base) {
    ForEachRun(plane, base, [&](const Run<2>& run) {
      alignas(64) double results[kBlock];
      for (int64_t i = 0; i < run.count; ++i) {
        results[i] = gradient.At<double>(base[1], run.index + i);
      }
      Store(results, run.count, run.In(dx, 0));
    });
  };
  ParallelForEachLine(
      context, SpaceOf<2>({&dx, &call.operands[PoolBackwardOp::kG]}, 0, 2),
      plane.count, differentiate);
  return {};
}

}  // namespace memplan::cpu
