// kReduce and kScan. Both compute in double or int64_t.

#include <cmath>

#include "runtime/cpu/fold.h"
#include "runtime/cpu/kernels.h"
#include "runtime/cpu/walk.h"
#include "runtime/math/attributes.h"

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
                        Store(&value, 1, RowOf(y, at[1], 1));
                      });
}

template <Reduction R>
void FoldLines(const Call& call, Context& context, bool real) {
  const auto fold_in = [&](auto zero) {
    ReduceLines(call, context, [](const auto&... line) {
      return FoldLine<R, decltype(zero)>(line...);
    });
  };
  real ? fold_in(double{}) : fold_in(int64_t{});
}

template <typename T>
int64_t FirstExtreme(const TensorRef& x, const IndexSpace<1>& line,
                     const Offsets<1>& base, bool maximum) {
  T best = math::Load<T>(x.dtype, x.data, base[0]);
  int64_t place = 0;
  ForEachRun(line, base, [&](const Run<1>& run) {
    T block[kBlock];
    const T* values = Read(run.In(x, 0), run.count, block);
    for (int64_t i = 0; i < run.count; ++i) {
      if (!math::Beats(values[i], best, maximum)) continue;
      best = values[i];
      place = run.index + i;
    }
  });
  return place;
}

// kMean, kVariance and kNorm2.
double Statistic(const fb::Attributes& attributes, const TensorRef& x,
                 const IndexSpace<1>& line, const Offsets<1>& base) {
  if (attributes.reduction() == Reduction::kMean) {
    return FoldLine<Reduction::kSum, double>(x, line, base) /
           static_cast<double>(line.count);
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
  const size_t last = x.rank() - 1;
  const auto line = SpaceOf<2>({&x, &y}, last, x.rank());
  const auto scan = [&](const Offsets<2>& base) {
    T total = Reducer::Identity();
    ForEachRun(line, base, [&](const Run<2>& run) {
      T block[kBlock];
      Load(run.In(x, 0), run.count, block);
      for (int64_t i = 0; i < run.count; ++i) {
        block[i] = total = Reducer::Combine(total, Reducer::Map(block[i]));
      }
      Store(block, run.count, run.In(y, 1));
    });
  };
  ParallelForEachLine(context, SpaceOf<2>({&x, &y}, 0, last), line.count, scan);
}

}  // namespace

Status Reduce(const Call& call, Context& context) {
  const DType from = call.operands[ReduceOp::kX].dtype;
  const DType to = call.operands[ReduceOp::kY].dtype;
  const Reduction reduction = math::ReductionOf(call);
  switch (reduction) {
    case Reduction::kSum:
      FoldLines<Reduction::kSum>(call, context, IsFloat(to));
      break;
    case Reduction::kProd:
      FoldLines<Reduction::kProd>(call, context, IsFloat(to));
      break;
    case Reduction::kMax:
      FoldLines<Reduction::kMax>(call, context, IsFloat(from));
      break;
    case Reduction::kMin:
      FoldLines<Reduction::kMin>(call, context, IsFloat(from));
      break;
    case Reduction::kAny:
      FoldLines<Reduction::kAny>(call, context, true);
      break;
    case Reduction::kAll:
      FoldLines<Reduction::kAll>(call, context, true);
      break;
    case Reduction::kArgMax:
    case Reduction::kArgMin:
      ReduceLines(call, context, [&](const auto&... line) {
        const bool maximum = reduction == Reduction::kArgMax;
        return IsFloat(from) ? FirstExtreme<double>(line..., maximum)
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
  }
  return {};
}

Status Scan(const Call& call, Context& context) {
  const DType to = call.operands[ScanOp::kY].dtype;
  const auto scan_in = [&](auto zero) {
    using T = decltype(zero);
    switch (math::ReductionOf(call)) {
      case Reduction::kSum:
        return ScanLines<Reduction::kSum, T>(call, context);
      case Reduction::kProd:
        return ScanLines<Reduction::kProd, T>(call, context);
      case Reduction::kAny:
        return ScanLines<Reduction::kAny, double>(call, context);
      default:
        return ScanLines<Reduction::kAll, double>(call, context);
    }
  };
  IsFloat(to) ? scan_in(double{}) : scan_in(int64_t{});
  return {};
}

}  // namespace memplan::cpu
