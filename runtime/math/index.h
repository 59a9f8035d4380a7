// From an element's place in C order to its offset in each operand.
#pragma once

#include <cstdint>

#include "runtime/math/host_device.h"
#include "schema/limits.h"

namespace memplan::math {

// One number of elements for each of N operands.
template <int N>
struct Offsets {
  int64_t of[N] = {};

  MEMPLAN_HOST_DEVICE int64_t& operator[](int i) { return of[i]; }
  MEMPLAN_HOST_DEVICE int64_t operator[](int i) const { return of[i]; }

  MEMPLAN_HOST_DEVICE void Advance(const Offsets& strides, int64_t times) {
    for (int i = 0; i < N; ++i) of[i] += strides[i] * times;
  }
};

// A shape that N operands walk together, each with its own strides. It starts
// as one element, and always has an axis. Trivially copyable, so it can be a
// CUDA kernel's argument.
template <int N>
struct IndexSpace {
  int rank = 1;
  int64_t count = 1;
  int64_t shape[kMaxRank] = {1};
  Offsets<N> strides[kMaxRank];

  // Adds an innermost axis, merged with the last if all operands allow it.
  MEMPLAN_HOST_DEVICE void Append(int64_t extent, const Offsets<N>& steps) {
    if (extent == 1) return;
    bool merges = true;
    for (int i = 0; i < N; ++i) {
      merges = merges && strides[rank - 1][i] == steps[i] * extent;
    }
    if (count > 1 && !merges) shape[rank++] = 1;
    shape[rank - 1] *= extent;
    count *= extent;
    strides[rank - 1] = steps;
  }

  MEMPLAN_HOST_DEVICE const Offsets<N>& inner_strides() const {
    return strides[rank - 1];
  }

  // Requires 0 <= index < count.
  MEMPLAN_HOST_DEVICE Offsets<N> At(int64_t index) const {
    Offsets<N> offsets;
    for (int axis = rank - 1; axis > 0; --axis) {
      offsets.Advance(strides[axis], index % shape[axis]);
      index /= shape[axis];
    }
    offsets.Advance(strides[0], index);
    return offsets;
  }
};

// Makes a kGather or kScatter index non-negative; false if it is out of range.
MEMPLAN_HOST_DEVICE inline bool ResolveIndex(int64_t& index, int64_t extent,
                                             bool wrap_negative) {
  if (index < 0 && wrap_negative) index += extent;
  return index >= 0 && index < extent;
}

}  // namespace memplan::math
