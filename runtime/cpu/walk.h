// Walking several operands together, a run of their innermost axis at a time.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "runtime/core/backend.h"
#include "runtime/cpu/context.h"
#include "runtime/cpu/row.h"
#include "runtime/math/operands.h"

namespace memplan::cpu {

using math::AppendAxis;
using math::IndexSpace;
using math::MemoryOrderSpace;
using math::Offsets;
using math::SpaceOf;
using math::StrideOf;
using math::Walkers;

// At most kBlock neighbours along the innermost axis.
template <int N>
struct Run {
  int64_t index = 0;  // Of the first, in the space's order.
  int64_t count = 0;
  Offsets<N> offsets;
  Offsets<N> strides;

  Row In(const TensorRef& tensor, int walker) const {
    return RowOf(tensor, offsets[walker], strides[walker]);
  }
};

// Visits the runs that make up elements [begin, end), offset by `base`.
template <int N, typename Visitor>
void ForEachRun(const IndexSpace<N>& space, const Offsets<N>& base,
                int64_t begin, int64_t end, const Visitor& visit) {
  if (begin >= end) return;
  const int inner = space.rank - 1;
  Run<N> run{.index = begin, .offsets = base, .strides = space.strides[inner]};
  std::array<int64_t, kMaxRank> place{};
  for (int64_t axis = inner, rest = begin; rest != 0; --axis) {
    place[axis] = rest % space.shape[axis];
    rest /= space.shape[axis];
    run.offsets.Advance(space.strides[axis], place[axis]);
  }
  for (; run.index < end; run.index += run.count) {
    run.count =
        std::min({kBlock, end - run.index, space.shape[inner] - place[inner]});
    visit(run);
    place[inner] += run.count;
    run.offsets.Advance(run.strides, run.count);
    for (int axis = inner; axis > 0 && place[axis] == space.shape[axis];
         --axis) {
      place[axis] = 0;
      ++place[axis - 1];
      run.offsets.Advance(space.strides[axis], -space.shape[axis]);
      run.offsets.Advance(space.strides[axis - 1], 1);
    }
  }
}

template <int N, typename Visitor>
void ForEachRun(const IndexSpace<N>& space, const Offsets<N>& base,
                const Visitor& visit) {
  if (space.rank > 1 || space.count > kBlock) {
    ForEachRun(space, base, 0, space.count, visit);
  } else if (space.count > 0) {
    visit(Run<N>{0, space.count, base, space.strides[0]});
  }
}

template <int N, typename Visitor>
void ParallelForEachRun(Context& context, const IndexSpace<N>& space,
                        const Visitor& visit) {
  context.ParallelFor(space.count, 1, [&](int64_t begin, int64_t end, int) {
    ForEachRun(space, {}, begin, end, visit);
  });
}

// Calls visit(offsets) for each element of `space`, which stands for a line of
// `length` elements.
template <int N, typename Visitor>
void ParallelForEachLine(Context& context, const IndexSpace<N>& space,
                         int64_t length, const Visitor& visit) {
  context.ParallelFor(space.count, static_cast<double>(length),
                      [&](int64_t begin, int64_t end, int) {
                        for (int64_t i = begin; i < end; ++i)
                          visit(space.At(i));
                      });
}

// The same in stages, for kernels that pass over a line several times. Each
// stage(offsets, state) takes a few lines before the next begins, so that the
// processor need not wait for one short line's sums.
template <typename State, int N, typename... Stage>
void ParallelForEachLineInStages(Context& context, const IndexSpace<N>& space,
                                 int64_t length, const Stage&... stages) {
  constexpr int64_t kMostLines = 8;
  const int64_t lines =
      std::clamp<int64_t>(2 * kBlock / (length + 1), 1, kMostLines);
  const auto body = [&](int64_t begin, int64_t end, int) {
    Offsets<N> offsets[kMostLines];
    State states[kMostLines];
    for (; begin < end; begin += lines) {
      const int64_t count = std::min(lines, end - begin);
      for (int64_t i = 0; i < count; ++i) {
        if (i == 0 || space.rank > 1) {
          offsets[i] = space.At(begin + i);
          continue;
        }
        for (int k = 0; k < N; ++k)
          offsets[i][k] = offsets[0][k] + i * space.strides[0][k];
      }
      const auto run = [&](const auto& stage) {
        for (int64_t i = 0; i < count; ++i) stage(offsets[i], states[i]);
      };
      (run(stages), ...);
    }
  };
  context.ParallelFor(space.count, static_cast<double>(length), body);
}

}  // namespace memplan::cpu
