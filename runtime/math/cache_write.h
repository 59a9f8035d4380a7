// The operands of a kCacheWrite, as kernels walk them. Host code.
#pragma once

#include "runtime/math/operands.h"

namespace memplan::math {

// One of its caches, with the rows that go there.
struct CacheWrite {
  enum Walker : int { kFresh, kCache, kSlot, kKeeps, kWalkers };

  static size_t CountOf(const Call& call) {
    return call.operands[CacheWriteOp::kV].present() ? 2 : 1;
  }

  // `which` is 0 for the keys and 1 for the values.
  CacheWrite(const Call& call, size_t which)
      : fresh(call.operands[CacheWriteOp::kK + which]),
        cache(call.operands[CacheWriteOp::kKeys + which]),
        slots(call.operands[CacheWriteOp::kSlots]),
        keeps(call.operands[CacheWriteOp::kKeeps]),
        slot_count(cache.shape[2]),
        slot_stride(StrideOf(cache, 2)) {
    for (size_t axis = 0; axis < 3; ++axis) {
      const auto by_token = [&](const TensorRef& x) {
        return axis == 1 ? 0 : StrideOf(x, axis / 2);
      };
      rows.Append(fresh.shape[axis], {{StrideOf(fresh, axis),
                                       axis == 2 ? 0 : StrideOf(cache, axis),
                                       by_token(slots), by_token(keeps)}});
    }
    elements = rows;
    elements.Append(fresh.shape[3], {{StrideOf(fresh, 3), StrideOf(cache, 3)}});
  }

  const TensorRef& fresh;
  const TensorRef& cache;
  const TensorRef& slots;
  const TensorRef& keeps;
  int64_t slot_count;
  int64_t slot_stride;
  // The cache's offsets are those in slot 0.
  IndexSpace<kWalkers> rows;
  IndexSpace<kWalkers> elements;
};

}  // namespace memplan::math
