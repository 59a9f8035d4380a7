// kGather, kScatter and kCacheWrite.

#include <algorithm>
#include <cstdlib>
#include <span>

#include "runtime/cuda/kernels/elements.cuh"
#include "runtime/cuda/kernels/kernels.h"
#include "runtime/math/cache_write.h"
#include "runtime/math/function.h"

namespace memplan::cuda {
namespace {

enum : int { kValues, kTable, kFirstIndex };

struct IndexedOperands {
  const TensorRef& values;
  const TensorRef& table;
  std::span<const TensorRef> indices;

  template <int N>
  math::Walkers<N> Walkers() const {
    math::Walkers<N> tensors{&values, &table};
    for (size_t i = 0; i < indices.size(); ++i) {
      tensors[kFirstIndex + i] = &indices[i];
    }
    return tensors;
  }
};

// Pairs values with elements of the table, by up to N - kFirstIndex indices.
template <int N>
class Lookup {
 public:
  Lookup(const IndexedOperands& o, const Call& call, const Context& context)
      : values_(o.values),
        table_(o.table),
        bad_index_step_(context.bad_index_step),
        step_(call.step),
        gathers_(call.op == Op::kGather),
        accumulates_(call.attributes->accumulate()),
        wrap_negative_(call.attributes->wrap_negative()) {
    for (size_t i = 0; i < o.indices.size(); ++i) {
      const size_t axis = o.values.rank() + i;
      axes_[i] = {Elements(o.indices[i]), o.table.shape[axis],
                  math::StrideOf(o.table, axis)};
    }
  }

  // Adds the indices' part to offsets[kTable], or reports a bad one.
  __device__ __forceinline__ bool Resolve(math::Offsets<N>& offsets) const {
    MEMPLAN_UNROLLED
    for (int i = kFirstIndex; i < N; ++i) {
      const Axis& axis = axes_[i - kFirstIndex];
      const Elements& indices = axis.indices;
      if (!indices.present()) continue;
      int64_t index = indices.dtype() == DType::kI32
                          ? indices.As<int32_t>()[offsets[i]]
                          : indices.As<int64_t>()[offsets[i]];
      if (!math::ResolveIndex(index, axis.extent, wrap_negative_)) {
        *bad_index_step_ = step_ + 1;
        return false;
      }
      offsets[kTable] += index * axis.stride;
    }
    return true;
  }

  __device__ __forceinline__ void Transfer(Strip values, Strip table) const {
    if (gathers_) return values_.CopyBits(values, table_, table);
    if (!accumulates_) return table_.CopyBits(table, values_, values);
    math::VisitDType(table_.dtype(), [&](auto zero) {
      using Stored = decltype(zero);
      using T = math::Widened<Stored>;
      const Stored* from = values_.As<Stored>() + values.offset;
      Stored* to = table_.As<Stored>() + table.offset;
      MEMPLAN_ROLLED
      for (int i = 0; i < values.count; ++i) {
        Stored& total = to[i * table.step];
        total = math::Cast<Stored>(math::Add(
            math::Cast<T>(total), math::Cast<T>(from[i * values.step])));
      }
    });
  }

 private:
  struct Axis {
    Elements indices;
    int64_t extent = 0;
    int64_t stride = 0;
  };

  Elements values_;
  Elements table_;
  Axis axes_[N - kFirstIndex];
  uint32_t* bad_index_step_;
  uint32_t step_;
  bool gathers_;
  bool accumulates_;
  bool wrap_negative_;
};

template <int N>
bool IndicesAreConstant(const math::Offsets<N>& strides) {
  return std::all_of(strides.of + kFirstIndex, strides.of + N,
                     [](int64_t stride) { return stride == 0; });
}

template <int N>
struct DirectArguments {
  Lookup<N> lookup;
  Packs<N> packs;
};

// A gather, or a scatter whose values cannot meet.
template <int N>
__global__ void __launch_bounds__(kBlockThreads)
    DirectKernel(const DirectArguments<N> a) {
  ForEachIndex(a.packs.count(), [&](int64_t index) {
    Pack<N> pack = a.packs.At(index);
    if (a.lookup.Resolve(pack.offsets)) {
      a.lookup.Transfer(pack[kValues], pack[kTable]);
    }
  });
}

template <int N>
Status LaunchDirect(const IndexedOperands& o, const Call& call,
                    const Context& context) {
  const auto space = math::MemoryOrderSpace<N>(o.Walkers<N>());
  const int width = IndicesAreConstant(space.inner_strides())
                        ? Elements(o.values).copy_width()
                        : 1;
  const DirectArguments<N> a{{o, call, context}, {space, width}};
  return LaunchThreads(DirectKernel<N>, a.packs.count(), context, a);
}

// A scatter whose values may meet. Each element of the table has one thread
// that writes it, and that takes its values in C order, so neither a sum nor
// the winner depends on timing. The values' axes are of three kinds:
//
//   rivals  the table does not move along them    an embedding's tokens
//   row     it moves, and the indices do not      its features
//   groups  both move                             scatter_add's other axes
//
// Destinations are hashed into buckets. A warp takes one bucket of one group,
// and one pack of the row for each lane. It reads all the rivals' indices, 32
// at a time, and moves the rows that fall in its bucket.
template <int N>
struct OrderedArguments {
  Lookup<N> lookup;
  Packs<N> sources;  // Groups, then rivals.
  Packs<2> row;
  int64_t rivals;
  int64_t row_warps;
  uint32_t buckets;
  int64_t threads;
};

// Bit i is lane i's vote.
__device__ __forceinline__ uint32_t Ballot(bool vote) {
#ifdef __CUDA_ARCH__
  return __ballot_sync(kAllLanes, vote);
#else
  uint32_t votes = vote ? 1U << (threadIdx.x % kWarp) : 0;
  for (int distance = 1; distance < kWarp; distance *= 2) {
    votes |= __shfl_xor_sync(kAllLanes, votes, distance);
  }
  return votes;
#endif
}

// Fibonacci hashing, since offsets are often multiples of a power of two.
__device__ __forceinline__ uint32_t BucketOf(int64_t offset, uint32_t buckets) {
  const uint64_t mixed = static_cast<uint64_t>(offset) * 0x9e3779b97f4a7c15U;
  return __umulhi(static_cast<uint32_t>(mixed >> 32), buckets);
}

template <int N>
__global__ void __launch_bounds__(kBlockThreads)
    OrderedKernel(const OrderedArguments<N> a) {
  ForEachIndex(a.threads, [&](int64_t thread) {
    const int64_t lane = thread % kWarp;
    const int64_t warp = thread / kWarp;
    const int64_t in_row = warp % a.row_warps * kWarp + lane;
    const int64_t bucket = warp / a.row_warps % a.buckets;
    const int64_t group = warp / a.row_warps / a.buckets;
    Pack<2> part;
    if (in_row < a.row.count()) part = a.row.At(in_row);

    for (int64_t done = 0; done < a.rivals; done += kWarp) {
      math::Offsets<N> at;
      bool ours = done + lane < a.rivals;
      if (ours) {
        at = a.sources.At(group * a.rivals + done + lane).offsets;
        ours =
            a.lookup.Resolve(at) && BucketOf(at[kTable], a.buckets) == bucket;
      }
      uint32_t votes = Ballot(ours);
      for (int voter = 0; votes != 0; ++voter, votes >>= 1) {
        if ((votes & 1) == 0) continue;
        Strip values = part[kValues];
        Strip table = part[kTable];
        values.offset += __shfl_sync(kAllLanes, at[kValues], voter);
        table.offset += __shfl_sync(kAllLanes, at[kTable], voter);
        if (part.count > 0) a.lookup.Transfer(values, table);
      }
    }
  });
}

// Whether each nonzero stride passes all that the smaller ones reach, so that
// only axes of stride zero repeat an element.
bool StridesNest(const TensorRef& tensor) {
  for (size_t axis = 0; axis < tensor.rank(); ++axis) {
    const int64_t stride = std::abs(math::StrideOf(tensor, axis));
    int64_t reach = 0;
    for (size_t other = 0; other < tensor.rank(); ++other) {
      const int64_t smaller = std::abs(math::StrideOf(tensor, other));
      if (other != axis && smaller <= stride) {
        reach += smaller * (tensor.shape[other] - 1);
      }
    }
    if (stride != 0 && stride <= reach) return false;
  }
  return true;
}

template <int N>
Status LaunchScatter(const IndexedOperands& o, const Call& call,
                     const Context& context) {
  const math::Walkers<N> tensors = o.Walkers<N>();
  const bool nests = StridesNest(o.table);
  const auto is_rival = [&](size_t axis) {
    return !nests || math::StrideOf(o.table, axis) == 0;
  };
  math::IndexSpace<N> sources;
  math::IndexSpace<2> row;
  for (size_t axis = 0; axis < o.values.rank(); ++axis) {
    if (is_rival(axis)) continue;
    const auto alone = math::SpaceOf<N>(tensors, axis, axis + 1);
    if (IndicesAreConstant(alone.inner_strides())) {
      math::AppendAxis<2>(row, {&o.values, &o.table}, axis);
    } else {
      math::AppendAxis<N>(sources, tensors, axis);
    }
  }
  const int64_t groups = sources.count;
  for (size_t axis = 0; axis < o.values.rank(); ++axis) {
    if (is_rival(axis)) math::AppendAxis<N>(sources, tensors, axis);
  }
  const int64_t rivals = sources.count / groups;
  if (rivals == 1) return LaunchDirect<N>(o, call, context);

  const Packs<2> packs(row, Elements(o.values).copy_width());
  const int64_t row_warps = DivideUp(packs.count(), kWarp);
  // Every bucket reads every index, so more than fill the device only cost.
  constexpr int64_t kFullDeviceWarps = 4096;
  const int64_t entries = ElementCount(o.table.shape.last(o.indices.size()));
  const int64_t buckets = std::max<int64_t>(
      1, std::min({kFullDeviceWarps / (groups * row_warps), rivals, entries}));
  const OrderedArguments<N> a{{o, call, context},
                              {sources, 1},
                              packs,
                              rivals,
                              row_warps,
                              static_cast<uint32_t>(buckets),
                              groups * buckets * row_warps * kWarp};
  return LaunchThreads(OrderedKernel<N>, a.threads, context, a);
}

// One index is by far the commonest case, and needs far fewer registers.
constexpr int kOneIndex = kFirstIndex + 1;
constexpr int kAnyIndices = kFirstIndex + kMaxRank;

std::span<const TensorRef> IndicesOf(const Call& call) {
  return call.operands.subspan(GatherOp::kIndices, call.operands.size() - 2);
}

using enum math::CacheWrite::Walker;

struct CachePart {
  CachePart() = default;
  explicit CachePart(const math::CacheWrite& w)
      : fresh(w.fresh),
        cache(w.cache),
        slot_stride(w.slot_stride),
        // The indices are constant along a row.
        packs(w.elements, w.fresh.shape[3] > 1 ? fresh.copy_width() : 1) {}

  Elements fresh;
  Elements cache;
  int64_t slot_stride = 0;
  Packs<kWalkers> packs;
};

struct CacheWriteArguments {
  CachePart parts[2];
  Elements slots;
  Elements keeps;
  int64_t slot_count;
  uint32_t* bad_index_step;
  uint32_t step;
};

__global__ void __launch_bounds__(kBlockThreads)
    CacheWriteKernel(const CacheWriteArguments a) {
  const int64_t of_keys = a.parts[0].packs.count();
  ForEachIndex(of_keys + a.parts[1].packs.count(), [&](int64_t index) {
    const CachePart& part = a.parts[index < of_keys ? 0 : 1];
    Pack<kWalkers> pack =
        part.packs.At(index < of_keys ? index : index - of_keys);
    int64_t slot = a.slots.As<int64_t>()[pack.offsets[kSlot]];
    if (a.keeps.As<uint8_t>()[pack.offsets[kKeeps]] == 0) return;
    if (!math::ResolveIndex(slot, a.slot_count, false)) {
      *a.bad_index_step = a.step + 1;
      return;
    }
    pack.offsets[kCache] += slot * part.slot_stride;
    part.cache.CopyBits(pack[kCache], part.fresh, pack[kFresh]);
  });
}

}  // namespace

Status Gather(const Call& call, const Context& context) noexcept {
  const IndexedOperands o{call.operands.back(), call.operands.front(),
                          IndicesOf(call)};
  return o.indices.size() == 1 ? LaunchDirect<kOneIndex>(o, call, context)
                               : LaunchDirect<kAnyIndices>(o, call, context);
}

Status Scatter(const Call& call, const Context& context) noexcept {
  const IndexedOperands o{call.operands.front(), call.operands.back(),
                          IndicesOf(call)};
  return o.indices.size() == 1 ? LaunchScatter<kOneIndex>(o, call, context)
                               : LaunchScatter<kAnyIndices>(o, call, context);
}

Status CacheWrite(const Call& call, const Context& context) noexcept {
  const math::CacheWrite keys(call, 0);
  const CacheWriteArguments a{
      {CachePart(keys), math::CacheWrite::CountOf(call) > 1
                            ? CachePart(math::CacheWrite(call, 1))
                            : CachePart()},
      Elements(keys.slots),
      Elements(keys.keeps),
      keys.slot_count,
      context.bad_index_step,
      call.step};
  return LaunchThreads(CacheWriteKernel,
                       a.parts[0].packs.count() + a.parts[1].packs.count(),
                       context, a);
}

}  // namespace memplan::cuda
