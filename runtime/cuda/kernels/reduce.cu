// kReduce and kScan.

#include <cmath>

#include "runtime/cuda/kernels/kernels.h"
#include "runtime/cuda/kernels/lines.cuh"
#include "runtime/math/attributes.h"

namespace memplan::cuda {
namespace {

enum : int { kX, kY, kCount };

struct ReduceArguments {
  Lines<kCount> lines;
  Elements x;
  Elements y;
  Reduction reduction;
  double correction;
};

// The first place in the line that holds `extreme`, which may be NaN.
template <typename T>
__device__ __forceinline__ int64_t FirstPlaceOf(T extreme,
                                                const Team<kCount>& team,
                                                const ReduceArguments& a) {
  int64_t first = INT64_MAX;
  team.ForEachPack([&](const Pack<kCount>& pack, int64_t index) {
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
  return team.Combine<Reduction::kMin>(first);
}

// R is the fold that a.reduction is built from.
template <Reduction R, typename T>
__global__ void __launch_bounds__(kBlockThreads)
    ReduceKernel(const ReduceArguments a) {
  ForEachLine(a.lines, [&](const Team<kCount>& team) {
    const auto store = [&](auto value) {
      if (team.leads()) a.y.Set(team.start(kY), value);
    };
    if constexpr (R == Reduction::kNorm2) {
      const bool centered = a.reduction == Reduction::kVariance;
      const double squares = team.MomentsOf<T>(a.x, centered).squares;
      store(centered ? math::Variance(squares, a.lines.length, a.correction)
                     : std::sqrt(squares));
    } else {
      const auto total = team.Fold<R, T>(a.x);
      if (a.reduction == R) {
        store(total);
      } else if constexpr (R == Reduction::kSum) {
        store(static_cast<double>(total) / static_cast<double>(a.lines.length));
      } else if constexpr (R == Reduction::kMax || R == Reduction::kMin) {
        store(FirstPlaceOf(static_cast<T>(total), team, a));
      }
    }
  });
}

// A team, of at most a warp, takes one pack for each member at a time.
template <Reduction R, typename T>
__global__ void __launch_bounds__(kBlockThreads)
    ScanKernel(const ReduceArguments a) {
  using Reducer = math::Reducer<R, T>;
  ForEachLine(a.lines, [&](const Team<kCount>& team) {
    const int last_lane =
        static_cast<int>(threadIdx.x % kWarp) | (team.size() - 1);
    T carry = Reducer::Identity();
    for (int64_t done = 0; done < a.lines.packs.count(); done += team.size()) {
      const int64_t index = done + team.member();
      Pack<kCount> pack;
      if (team.HasPack(index)) pack = team.PackAt(index);
      T values[kPackWidth];
      a.x.Load(pack[kX], values);
      // Only the line's last pack is short, and nothing uses its total.
      T total = team.member() == 0 ? carry : Reducer::Identity();
      MEMPLAN_UNROLLED
      for (int i = 0; i < kPackWidth; ++i) {
        values[i] = total = Reducer::Combine(total, Reducer::Map(values[i]));
      }
      for (int distance = 1; distance < team.size(); distance *= 2) {
        const T earlier = __shfl_up_sync(kAllLanes, total, distance);
        if (team.member() >= distance) total = Reducer::Combine(earlier, total);
      }
      const T before = __shfl_up_sync(kAllLanes, total, 1);
      carry = __shfl_sync(kAllLanes, total, last_lane);
      MEMPLAN_UNROLLED
      for (int i = 0; i < kPackWidth; ++i) {
        if (team.member() > 0) values[i] = Reducer::Combine(before, values[i]);
      }
      a.y.Store(pack[kY], values);
    }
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
                      call.attributes->correction()});
}

}  // namespace

Status Reduce(const Call& call, const Context& context) noexcept {
  const TensorRef& x = call.operands[kX];
  const TensorRef& y = call.operands[kY];
  return LaunchOver({math::SpaceOf<kCount>({&x, &y}, 0, y.rank()),
                     math::SpaceOf<kCount>({&x}, y.rank(), x.rank())},
                    ReduceKernelFor(math::ReductionOf(call), x.dtype, y.dtype),
                    call, context);
}

Status Scan(const Call& call, const Context& context) noexcept {
  const TensorRef& x = call.operands[kX];
  const TensorRef& y = call.operands[kY];
  const size_t last = x.rank() - 1;
  return LaunchOver({math::SpaceOf<kCount>({&x, &y}, 0, last),
                     math::SpaceOf<kCount>({&x, &y}, last, last + 1), kWarp},
                    ScanKernelFor(math::ReductionOf(call), y.dtype), call,
                    context);
}

}  // namespace memplan::cuda
