// kReduce and kScan, which compute in double or int64_t, and kTopK.

#include <cmath>

#include "runtime/cpu/fold.h"
#include "runtime/cpu/kernels.h"
#include "runtime/cpu/simd/integers.h"
#include "runtime/cpu/walk.h"
#include "runtime/math/attributes.h"
#include "runtime/math/top_k.h"

namespace memplan::cpu {
namespace {

// Stores reduce(x, line, base) for each element of y.
template <typename Reducer>
void ReduceLines(const Call& call, Context& context, const Reducer& reduce) {
  const TensorRef& x = call.operands[ReduceOp::kX];
  const TensorRef& y = call.operands[ReduceOp::kY];
  const auto line = SpaceOf<1>({&x}, y.rank(), x.rank());
  ParallelForEachLine(context, SpaceOf<2>({&x, &y}, 0, y.rank()), line.count,
                      [&](const Offsets<2>& at) {
                        const auto value = reduce(x, line, Offsets<1>{{at[0]}});
                        math::Store(y.dtype, y.data, at[1], value);
                      });
}

template <Reduction R, typename T>
void FoldLines(const Call& call, Context& context) {
  ReduceLines(call, context,
              [](const auto&... line) { return FoldLine<R, T>(line...); });
}

template <typename T>
int64_t FirstExtreme(const TensorRef& x, const IndexSpace<1>& line,
                     const Offsets<1>& base, bool maximum) {
  T best = 0;
  Run<1> holder;
  ForEachRun(line, base, [&](const Run<1>& run) {
    const T extreme =
        maximum ? FoldRow<Reduction::kMax, T>(run.In(x, 0), run.count)
                : FoldRow<Reduction::kMin, T>(run.In(x, 0), run.count);
    if (run.index > 0 && !math::Beats(extreme, best, maximum)) return;
    best = extreme;
    holder = run;
  });
  alignas(64) T block[kBlock];
  const T* values = Read(holder.In(x, 0), holder.count, block);
  int64_t place = 0;
  while (math::Beats(best, values[place], maximum)) ++place;
  return holder.index + place;
}

// Takes neighbouring lines as the lanes of vectors, if they lie side by side,
// as an image's channels may. Returns whether it did.
bool ReduceSideBySide(const Call& call, Context& context) {
  const TensorRef& x = call.operands[ReduceOp::kX];
  const TensorRef& y = call.operands[ReduceOp::kY];
  const Reduction reduction = math::ReductionOf(call);
  const bool sums =
      reduction == Reduction::kSum || reduction == Reduction::kMean;
  const auto line = SpaceOf<1>({&x}, y.rank(), x.rank());
  const bool of_words = reduction != Reduction::kMean && !IsFloat(y.dtype) &&
                        line.count > 0 &&
                        SumFitsWord(x.dtype, static_cast<double>(line.count));
  if (!(sums || reduction == Reduction::kMax) ||
      !(of_words || (Stack::Holds(x.dtype) && Stack::Holds(y.dtype)))) {
    return false;
  }
  size_t across = 0;
  while (across < y.rank() && StrideOf(x, across) != 1) ++across;
  if (across == y.rank() || line.rank > Stack::kAxes) return false;

  Stack whole{.dtype = x.dtype};
  for (int axis = 0; axis < line.rank; ++axis) {
    whole.counts[Stack::kAxes - line.rank + axis] = line.shape[axis];
    whole.steps[Stack::kAxes - line.rank + axis] = line.strides[axis][0];
  }
  IndexSpace<2> outer;
  for (size_t axis = 0; axis < y.rank(); ++axis) {
    if (axis != across) AppendAxis<2>(outer, {&x, &y}, axis);
  }
  const double scale =
      reduction == Reduction::kMean ? 1 / static_cast<double>(line.count) : 1;
  constexpr int64_t kWidth = 64;
  const int64_t parts = DivideUp(y.shape[across], kWidth);
  const int64_t y_stride = StrideOf(y, across);
  const auto body = [&](int64_t begin, int64_t end, int) {
    for (int64_t i = begin; i < end; ++i) {
      const Offsets<2> at = outer.At(i / parts);
      const int64_t first = i % parts * kWidth;
      Stack stack = whole;
      stack.data = RowOf(x, at[0] + first, 1).data;
      stack.width = std::min(kWidth, y.shape[across] - first);
      const Row to = RowOf(y, at[1] + first * y_stride, y_stride);
      if (of_words) {
        alignas(64) int32_t words[kWidth];
        Integers().fold_stack(stack, !sums, 1, DType::kI32,
                              reinterpret_cast<std::byte*>(words));
        int64_t totals[kWidth];
        std::copy_n(words, stack.width, totals);
        Store(totals, stack.width, to);
        continue;
      }
      alignas(64) float results[kWidth];
      (sums ? FloatPasses().sum_stack : FloatPasses().max_stack)(stack, scale,
                                                                 results);
      Store(results, stack.width, to);
    }
  };
  context.ParallelFor(outer.count * parts,
                      static_cast<double>(line.count) * kWidth, body);
  return true;
}

// kMean, kVariance and kNorm2.
double Statistic(const fb::Attributes& attributes, const TensorRef& x,
                 const IndexSpace<1>& line, const Offsets<1>& base) {
  if (attributes.reduction() == Reduction::kMean) {
    return MeanOf<double>(x, line, base);
  }
  const bool centered = attributes.reduction() == Reduction::kVariance;
  const double squares = MomentsOf<double>(x, line, base, centered).squares;
  return centered ? math::Variance(squares, line.count, attributes.correction())
                  : std::sqrt(squares);
}

template <Reduction R, typename T>
void ScanLines(const Call& call, Context& context) {
  using Reducer = math::Reducer<R, T>;
  const TensorRef& x = call.operands[ScanOp::kX];
  const TensorRef& y = call.operands[ScanOp::kY];
  const auto lines = math::LinesOf<2>(call, 1);
  const auto scan = [&](const Offsets<2>& base) {
    T total = Reducer::Identity();
    ForEachRun(lines.inner, base, [&](const Run<2>& run) {
      T block[kBlock];
      Load(run.In(x, 0), run.count, block);
      for (int64_t i = 0; i < run.count; ++i) {
        block[i] = total = Reducer::Combine(total, Reducer::Map(block[i]));
      }
      Store(block, run.count, run.In(y, 1));
    });
  };
  ParallelForEachLine(context, lines.outer, lines.inner.count, scan);
}

}  // namespace

Status Reduce(const Call& call, Context& context) {
  if (ReduceSideBySide(call, context)) return {};
  const bool real = math::ReducesReals(call);
  const Reduction reduction = math::ReductionOf(call);
  switch (reduction) {
    case Reduction::kArgMax:
    case Reduction::kArgMin:
      ReduceLines(call, context, [&](const auto&... line) {
        const bool maximum = reduction == Reduction::kArgMax;
        return real ? FirstExtreme<double>(line..., maximum)
                    : FirstExtreme<int64_t>(line..., maximum);
      });
      break;
    case Reduction::kMean:
    case Reduction::kVariance:
    case Reduction::kNorm2:
      ReduceLines(call, context, [&](const auto&... line) {
        return Statistic(*call.attributes, line...);
      });
      break;
    default:
      math::VisitFold(reduction, [&]<Reduction R>() {
        real ? FoldLines<R, double>(call, context)
             : FoldLines<R, int64_t>(call, context);
      });
  }
  return {};
}

Status Scan(const Call& call, Context& context) {
  math::VisitFold(math::ReductionOf(call), [&]<Reduction R>() {
    math::ReducesReals(call) ? ScanLines<R, double>(call, context)
                             : ScanLines<R, int64_t>(call, context);
  });
  return {};
}

Status TopK(const Call& call, Context& context) {
  const TensorRef& x = call.operands[TopKOp::kX];
  VisitWidened(x.dtype, [&](auto zero) {
    const math::TopKLines<decltype(zero)> lines(call);
    context.ParallelFor(lines.count(), 8 * static_cast<double>(x.shape.back()),
                        [&](int64_t begin, int64_t end, int) {
                          for (int64_t i = begin; i < end; ++i) lines.Select(i);
                        });
  });
  return {};
}

}  // namespace memplan::cpu
