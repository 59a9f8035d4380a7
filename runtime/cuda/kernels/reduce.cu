// kReduce, kScan and kTopK.

#include <cmath>

#include "runtime/cuda/kernels/kernels.h"
#include "runtime/cuda/kernels/lines.cuh"
#include "runtime/math/attributes.h"
#include "runtime/math/top_k.h"

namespace memplan::cuda {
namespace {

using enum ReduceOp::Operand;

struct ReduceArguments {
  Lines<kCount> lines;
  Elements x;
  Elements y;
  Reduction reduction;
  double correction;
  // What a mean divides by.
  int64_t count;
};

// The first place in the line that holds `extreme`, which may be NaN.
template <typename T>
__device__ __forceinline__ int64_t FirstPlaceOf(
    T extreme, const ThreadGroup<kCount>& group, const ReduceArguments& a) {
  int64_t first = INT64_MAX;
  group.ForEachPack([&](const Pack<kCount>& pack, int64_t index) {
    T values[kPackWidth];
    a.x.Load(pack[kX], values);
    const int64_t place = a.lines.packs.PlaceOf(index);
    MEMPLAN_UNROLLED
    for (int i = 0; i < kPackWidth; ++i) {
      if (i < pack.count && (values[i] == extreme || math::IsNan(values[i]))) {
        first = math::Minimum(first, place + i);
      }
    }
  });
  return group.Combine<Reduction::kMin>(first);
}

// R is the fold that a.reduction is built from.
template <Reduction R, typename T>
__global__ void __launch_bounds__(kBlockThreads, 4)
    ReduceKernel(const ReduceArguments a) {
  ForEachLine(a.lines, [&](const ThreadGroup<kCount>& group) {
    const auto store = [&](auto value) {
      if (group.leads()) a.y.Set(group.start(kY), value);
    };
    if constexpr (R == Reduction::kNorm2) {
      const bool centered = a.reduction == Reduction::kVariance;
      const double squares = group.MomentsOf<T>(a.x, centered).squares;
      store(centered ? math::Variance(squares, a.lines.length, a.correction)
                     : std::sqrt(squares));
    } else {
      const auto total = group.Fold<R, T>(a.x);
      if (a.reduction == R) {
        store(total);
      } else if constexpr (R == Reduction::kSum) {
        store(static_cast<double>(total) / static_cast<double>(a.count));
      } else if constexpr (R == Reduction::kMax || R == Reduction::kMin) {
        store(FirstPlaceOf(static_cast<T>(total), group, a));
      }
    }
  });
}

// A group, of at most a warp, takes one pack for each member at a time.
template <Reduction R, typename T>
__global__ void __launch_bounds__(kBlockThreads)
    ScanKernel(const ReduceArguments a) {
  using Reducer = math::Reducer<R, T>;
  ForEachLine(a.lines, [&](const ThreadGroup<kCount>& group) {
    const int last_lane =
        static_cast<int>(threadIdx.x % kWarp) | (group.size() - 1);
    T carry = Reducer::Identity();
    for (int64_t done = 0; done < a.lines.packs.count(); done += group.size()) {
      const int64_t index = done + group.member();
      Pack<kCount> pack;
      if (group.HasPack(index)) pack = group.PackAt(index);
      T values[kPackWidth];
      a.x.Load(pack[kX], values);
      // Only the line's last pack is short, and nothing uses its total.
      T total = group.member() == 0 ? carry : Reducer::Identity();
      MEMPLAN_UNROLLED
      for (int i = 0; i < kPackWidth; ++i) {
        values[i] = total = Reducer::Combine(total, Reducer::Map(values[i]));
      }
      for (int distance = 1; distance < group.size(); distance *= 2) {
        const T earlier = __shfl_up_sync(kAllLanes, total, distance);
        if (group.member() >= distance)
          total = Reducer::Combine(earlier, total);
      }
      const T before = __shfl_up_sync(kAllLanes, total, 1);
      carry = __shfl_sync(kAllLanes, total, last_lane);
      MEMPLAN_UNROLLED
      for (int i = 0; i < kPackWidth; ++i) {
        if (group.member() > 0) values[i] = Reducer::Combine(before, values[i]);
      }
      a.y.Store(pack[kY], values);
    }
  });
}

// A thread takes each line, which suits a router's many short ones.
template <typename T>
__global__ void __launch_bounds__(kBlockThreads)
    TopKKernel(const math::TopKLines<T> lines) {
  ForEachIndex(lines.count(), [&](int64_t line) { lines.Select(line); });
}

// In decoding a router has so few lines that a thread takes each element.
template <typename T>
__global__ void __launch_bounds__(kBlockThreads)
    RankKernel(const math::TopKLines<T> lines) {
  ForEachIndex(lines.count() * lines.length(), [&](int64_t i) {
    lines.Rank(i / lines.length(), i % lines.length());
  });
}

using Kernel = void (*)(ReduceArguments);

template <Reduction R>
Kernel ExtremeKernel(DType from) {
  return math::VisitWidened(from, [](auto zero) -> Kernel {
    return ReduceKernel<R, decltype(zero)>;
  });
}

Kernel ReduceKernelFor(Reduction reduction, DType from, DType to) {
  const bool narrow = IsNarrowFloat(from) && IsNarrowFloat(to);
  switch (reduction) {
    case Reduction::kSum:
    case Reduction::kMean:
      if (!IsFloat(to)) return ReduceKernel<Reduction::kSum, int64_t>;
      if (narrow) return ReduceKernel<Reduction::kSum, float>;
      return ReduceKernel<Reduction::kSum, double>;
    case Reduction::kProd:
      if (!IsFloat(to)) return ReduceKernel<Reduction::kProd, int64_t>;
      return ReduceKernel<Reduction::kProd, double>;
    case Reduction::kMax:
    case Reduction::kArgMax:
      return ExtremeKernel<Reduction::kMax>(from);
    case Reduction::kMin:
    case Reduction::kArgMin:
      return ExtremeKernel<Reduction::kMin>(from);
    case Reduction::kAny:
      return ReduceKernel<Reduction::kAny, double>;
    case Reduction::kAll:
      return ReduceKernel<Reduction::kAll, double>;
    case Reduction::kVariance:
    case Reduction::kNorm2:
      break;
  }
  if (narrow) return ReduceKernel<Reduction::kNorm2, float>;
  return ReduceKernel<Reduction::kNorm2, double>;
}

Kernel ScanKernelFor(Reduction reduction, DType to) {
  switch (reduction) {
    case Reduction::kSum:
      if (IsFloat(to)) return ScanKernel<Reduction::kSum, double>;
      return ScanKernel<Reduction::kSum, int64_t>;
    case Reduction::kProd:
      if (IsFloat(to)) return ScanKernel<Reduction::kProd, double>;
      return ScanKernel<Reduction::kProd, int64_t>;
    case Reduction::kAny:
      return ScanKernel<Reduction::kAny, double>;
    default:
      return ScanKernel<Reduction::kAll, double>;
  }
}

Status LaunchOver(const Lines<kCount>& lines, Kernel kernel, const Call& call,
                  const Context& context) {
  return LaunchThreads(
      kernel, lines.threads(), context,
      ReduceArguments{lines, Elements(call.operands[kX]),
                      Elements(call.operands[kY]), math::ReductionOf(call),
                      call.attributes->correction(), lines.length});
}

// A sum or mean whose lines are too few to fill the device is done in two
// launches. The first cuts each line into `parts`, and leaves their sums in the
// workspace as doubles, [parts, lines].
struct SplitSum : math::LineSpaces<kCount> {
  explicit SplitSum(const Call& call)
      : math::LineSpaces<kCount>(
            math::LinesOf<kCount>(call, call.attributes->axes())) {
    const TensorRef& x = call.operands[kX];
    const TensorRef& y = call.operands[kY];
    const Reduction reduction = call.attributes->reduction();
    if ((reduction != Reduction::kSum && reduction != Reduction::kMean) ||
        !IsNarrowFloat(x.dtype) || !IsNarrowFloat(y.dtype)) {
      return;
    }
    // Lines that lie side by side get a thread each, and others a block.
    const bool side_by_side = outer.inner_strides()[kX] == 1;
    const int64_t most_lines = side_by_side ? 1 << 17 : 1 << 9;
    const int64_t least_length = side_by_side ? 32 : 8192;
    parts = std::max<int64_t>(
        1, std::min(most_lines / outer.count, inner.count / least_length));
    while (inner.shape[0] % parts != 0) --parts;
  }

  int64_t parts = 1;
};

Status SumInParts(SplitSum sum, const Call& call, const Context& context) {
  const int64_t lines = sum.outer.count;
  const int64_t length = sum.inner.count;
  sum.inner.shape[0] /= sum.parts;
  sum.inner.count /= sum.parts;
  math::IndexSpace<kCount> pieces;
  pieces.Append(sum.parts,
                {{sum.inner.shape[0] * sum.inner.strides[0][kX], lines}});
  int64_t stride = lines;
  for (int axis = 0; axis < sum.outer.rank; ++axis) {
    stride /= sum.outer.shape[axis];
    pieces.Append(sum.outer.shape[axis],
                  {{sum.outer.strides[axis][kX], stride}});
    sum.outer.strides[axis][kX] = stride;
  }
  math::IndexSpace<kCount> across;
  across.Append(sum.parts, {{lines, 0}});
  const Elements partial(
      TensorRef{{{DType::kF64}, Access::kUpdate}, context.workspace.data()});
  const ReduceArguments first{Lines<kCount>({pieces, sum.inner}),
                              Elements(call.operands[kX]), partial,
                              Reduction::kSum};
  MEMPLAN_TRY(LaunchThreads(ReduceKernel<Reduction::kSum, float>,
                            first.lines.threads(), context, first));
  const ReduceArguments second{.lines = Lines<kCount>({sum.outer, across}),
                               .x = partial,
                               .y = Elements(call.operands[kY]),
                               .reduction = call.attributes->reduction(),
                               .count = length};
  return LaunchThreads(ReduceKernel<Reduction::kSum, double>,
                       second.lines.threads(), context, second);
}

}  // namespace

int64_t ReduceWorkspaceBytes(const Call& call) noexcept {
  const SplitSum sum(call);
  return sum.parts > 1 ? sum.parts * sum.outer.count * int64_t{sizeof(double)}
                       : 0;
}

Status Reduce(const Call& call, const Context& context) noexcept {
  const SplitSum sum(call);
  if (sum.parts > 1) return SumInParts(sum, call, context);
  return LaunchOver(
      Lines<kCount>(sum),
      ReduceKernelFor(math::ReductionOf(call), call.operands[kX].dtype,
                      call.operands[kY].dtype),
      call, context);
}

Status Scan(const Call& call, const Context& context) noexcept {
  return LaunchOver(
      Lines(math::LinesOf<kCount>(call, 1), kWarp),
      ScanKernelFor(math::ReductionOf(call), call.operands[kY].dtype), call,
      context);
}

Status TopK(const Call& call, const Context& context) noexcept {
  return math::VisitWidened(call.operands[TopKOp::kX].dtype, [&](auto zero) {
    const math::TopKLines<decltype(zero)> lines(call);
    constexpr int64_t kShortLine = 1024;
    constexpr int64_t kFewElements = 1 << 17;
    const int64_t elements = lines.count() * lines.length();
    if (lines.length() <= kShortLine && elements <= kFewElements)
      return LaunchThreads(RankKernel<decltype(zero)>, elements, context,
                           lines);
    return LaunchThreads(TopKKernel<decltype(zero)>, lines.count(), context,
                         lines);
  });
}

}  // namespace memplan::cuda
