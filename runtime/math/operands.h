// What a kernel works out from its operands. Host code, shared by the backends.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdlib>

#include "runtime/core/backend.h"
#include "runtime/math/index.h"

namespace memplan::math {

// Zero where a stride does not matter, and so may hold anything: in an absent
// or empty operand, and along an axis of one element.
inline int64_t StrideOf(const TensorRef& tensor, size_t axis) {
  const bool matters = tensor.present() && tensor.shape[axis] > 1 &&
                       std::ranges::count(tensor.shape, 0) == 0;
  return matters ? tensor.strides[axis] : 0;
}

// The first gives the shape. The others may be null or absent.
template <int N>
using Walkers = std::array<const TensorRef*, N>;

template <int N>
void AppendAxis(IndexSpace<N>& space, const Walkers<N>& tensors, size_t axis) {
  Offsets<N> strides;
  for (int i = 0; i < N; ++i) {
    if (tensors[i] != nullptr) strides[i] = StrideOf(*tensors[i], axis);
  }
  space.Append(tensors[0]->shape[axis], strides);
}

// Axes [begin, end), in C order.
template <int N>
IndexSpace<N> SpaceOf(const Walkers<N>& tensors, size_t begin, size_t end) {
  IndexSpace<N> space;
  for (size_t axis = begin; axis < end; ++axis) {
    AppendAxis<N>(space, tensors, axis);
  }
  return space;
}

// The lines that a kernel reduces or scans: `outer` goes from one line to the
// next, and `inner` along one.
template <int N>
struct LineSpaces {
  IndexSpace<N> outer;
  IndexSpace<N> inner;
};

// Lines along the last `axes` of the first operand. The walkers are the call's
// operands, and one that lacks those axes stays put along a line.
template <int N>
LineSpaces<N> LinesOf(const Call& call, size_t axes) {
  const size_t rank = call.operands[0].rank();
  Walkers<N> all;
  Walkers<N> along;
  for (int i = 0; i < N; ++i) {
    all[i] = &call.operands[i];
    along[i] = all[i]->rank() == rank ? all[i] : nullptr;
  }
  return {SpaceOf<N>(all, 0, rank - axes),
          SpaceOf<N>(along, rank - axes, rank)};
}

// All axes, in the order in which the first tensor lies in memory.
template <int N>
IndexSpace<N> MemoryOrderSpace(const Walkers<N>& tensors) {
  const TensorRef& lead = *tensors[0];
  std::array<size_t, kMaxRank> order;
  // An insertion sort, because std::stable_sort allocates.
  for (size_t axis = 0; axis < lead.rank(); ++axis) {
    const int64_t stride = std::abs(StrideOf(lead, axis));
    size_t place = axis;
    for (; place > 0 && std::abs(StrideOf(lead, order[place - 1])) < stride;
         --place) {
      order[place] = order[place - 1];
    }
    order[place] = axis;
  }
  IndexSpace<N> space;
  for (size_t i = 0; i < lead.rank(); ++i) {
    AppendAxis<N>(space, tensors, order[i]);
  }
  return space;
}

// Whether a kernel has anything to do.
inline bool HasWork(const Call& call) {
  const auto has_elements = [](const TensorRef& x) {
    return ElementCount(x.shape) > 0;
  };
  // Every index into an empty table is an error to report.
  if (call.op == Op::kScatter) return has_elements(call.operands.front());
  if (call.op == Op::kCacheWrite) {
    return has_elements(call.operands[CacheWriteOp::kK]) ||
           (call.operands[CacheWriteOp::kV].present() &&
            has_elements(call.operands[CacheWriteOp::kV]));
  }
  return std::ranges::any_of(call.operands, [&](const TensorRef& x) {
    return Writes(x.access) && has_elements(x);
  });
}

// Calls `visit` with a zero of the type that holds `dtype`'s values.
template <typename Visitor>
auto VisitWidened(DType dtype, const Visitor& visit) {
  if (!IsFloat(dtype)) return visit(int64_t{});
  return dtype == DType::kF64 ? visit(double{}) : visit(float{});
}

inline bool HasDoubles(const Call& call) {
  return std::ranges::any_of(call.operands, [](const TensorRef& x) {
    return x.present() && x.dtype == DType::kF64;
  });
}

// Calls `visit` with a double if any operand is one, else with a float.
template <typename Visitor>
auto VisitPrecision(const Call& call, const Visitor& visit) {
  return HasDoubles(call) ? visit(double{}) : visit(float{});
}

}  // namespace memplan::math
