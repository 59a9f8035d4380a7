// kCacheWrite.

#include "runtime/cuda/kernels/elements.cuh"
#include "runtime/cuda/kernels/kernels.h"
#include "runtime/math/cache_write.h"

namespace memplan::cuda {
namespace {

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
