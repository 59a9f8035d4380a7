// kRoutedMatmul and its backward form: dot products for the few rows of
// decoding, and else the list of rows and the tiles that routed.cuh describes.

#include <algorithm>

#include "runtime/cuda/kernels/kernels.h"
#include "runtime/cuda/kernels/lines.cuh"
#include "runtime/cuda/kernels/routed.cuh"

namespace memplan::cuda {
namespace routed {
namespace {

using math::StrideOf;

// Both forms have their choices here.
static_assert(int{RoutedMatmulOp::kChoices} ==
              RoutedMatmulBackwardOp::kChoices);
const TensorRef& ChoicesOf(const Call& call) {
  return call.operands[RoutedMatmulOp::kChoices];
}

int64_t MatricesOf(const Call& call) {
  return call.op == Op::kRoutedMatmul
             ? call.operands[RoutedMatmulOp::kW].shape[0]
             : call.operands[RoutedMatmulBackwardOp::kDw].shape[0];
}

// Whether so few rows share a matrix that each may as well read its own.
bool SuitsDots(const Call& call) {
  return call.op == Op::kRoutedMatmul &&
         ElementCount(ChoicesOf(call).shape) <=
             std::max<int64_t>(MatricesOf(call) / 2, 4);
}

struct DotArguments {
  enum Walker : int { kW, kX, kChoices, kBias, kY, kCount };

  Lines<kCount> lines;
  Elements operands[kCount];
  int64_t matrices = 0;
  int64_t matrix_stride = 0;
  int64_t bias_stride = 0;
};

// A line is the terms of one element of the result.
template <typename T>
__global__ void __launch_bounds__(kBlockThreads)
    DotKernel(const DotArguments d) {
  using enum DotArguments::Walker;
  ForEachLine(d.lines, [&](const ThreadGroup<kCount>& group) {
    const int64_t choice =
        d.operands[kChoices].As<const int64_t>()[group.start(kChoices)];
    const bool routed = choice >= 0 && choice < d.matrices;
    T sum = 0;
    if (routed) {
      group.ForEachPack([&](Pack<kCount> pack, int64_t) {
        pack.offsets[kW] += choice * d.matrix_stride;
        T w[kPackWidth];
        T x[kPackWidth];
        d.operands[kW].Load(pack[kW], w);
        d.operands[kX].Load(pack[kX], x);
        MEMPLAN_UNROLLED
        for (int i = 0; i < kPackWidth; ++i)
          sum = i < pack.count ? sum + w[i] * x[i] : sum;
      });
    }
    sum = group.Combine<Reduction::kSum>(sum);
    if (!group.leads()) return;
    if (routed && d.operands[kBias].present()) {
      sum +=
          d.operands[kBias].Get<T>(group.start(kBias) + choice * d.bias_stride);
    }
    d.operands[kY].Set(group.start(kY), sum);
  });
}

Status LaunchDots(const Call& call, const Context& context) {
  using enum RoutedMatmulOp::Operand;
  const auto o = call.operands;
  // In the order of DotArguments::Walker.
  math::LineSpaces<DotArguments::kCount> spaces;
  for (const size_t axis : {0, 1}) {
    spaces.outer.Append(o[kY].shape[axis],
                        {{0, StrideOf(o[kX], axis), StrideOf(o[kChoices], axis),
                          0, StrideOf(o[kY], axis)}});
  }
  spaces.outer.Append(
      o[kY].shape[2],
      {{StrideOf(o[kW], 2), 0, 0, StrideOf(o[kBias], 1), StrideOf(o[kY], 2)}});
  spaces.inner.Append(o[kX].shape[2],
                      {{StrideOf(o[kW], 1), StrideOf(o[kX], 2), 0, 0, 0}});
  const DotArguments d{Lines<DotArguments::kCount>(spaces),
                       {Elements(o[kW]), Elements(o[kX]), Elements(o[kChoices]),
                        Elements(o[kBias]), Elements(o[kY])},
                       MatricesOf(call),
                       StrideOf(o[kW], 0),
                       StrideOf(o[kBias], 0)};
  return math::VisitPrecision(call, [&](auto zero) {
    return LaunchThreads(DotKernel<decltype(zero)>, d.lines.threads(), context,
                         d);
  });
}

struct ListArguments {
  const int64_t* choices = nullptr;
  int64_t token_stride = 0;
  int64_t slot_stride = 0;
  Divisor slots;
  int64_t rows = 0;
  int64_t matrices = 0;
  int64_t* starts = nullptr;
  ListedRow* list = nullptr;
};

// A block reads all the choices for one matrix. It lists the rows of its first
// thread, then those of its second, and so on, which needs no atomics.
__global__ void __launch_bounds__(kBlockThreads)
    ListKernel(const ListArguments a) {
  __shared__ int64_t earlier[kBlockThreads];
  __shared__ int64_t places[kBlockThreads];
  const auto for_each_row = [&](const auto& visit) {
    for (int64_t i = threadIdx.x; i < a.rows; i += kBlockThreads) {
      const int64_t token = a.slots.Divide(i);
      const ListedRow row{token, i - token * a.slots.value()};
      const int64_t choice =
          a.choices[row.token * a.token_stride + row.slot * a.slot_stride];
      visit(row, choice >= 0 && choice < a.matrices ? choice : a.matrices);
    }
  };
  for (int64_t matrix = blockIdx.x; matrix <= a.matrices; matrix += gridDim.x) {
    int64_t before = 0;
    int64_t own = 0;
    for_each_row([&](ListedRow, int64_t choice) {
      before += choice < matrix;
      own += choice == matrix;
    });
    earlier[threadIdx.x] = before;
    places[threadIdx.x] = own;
    __syncthreads();
    if (threadIdx.x == 0) {
      int64_t next = 0;
      for (int i = 0; i < kBlockThreads; ++i) next += earlier[i];
      a.starts[matrix] = next;
      for (int i = 0; i < kBlockThreads; ++i) {
        const int64_t count = places[i];
        places[i] = next;
        next += count;
      }
      if (matrix == a.matrices) a.starts[matrix + 1] = next;
    }
    __syncthreads();
    if (own == 0) continue;
    int64_t place = places[threadIdx.x];
    for_each_row([&](ListedRow row, int64_t choice) {
      if (choice == matrix) a.list[place++] = row;
    });
  }
}

constexpr int kPlainTile = kTileRows;
constexpr int kPlainTerms = 16;

template <typename T>
using PlainStage = T[kPlainTerms][kPlainTile + 1];

template <typename T>
__device__ __forceinline__ void LoadStage(const Operand& from,
                                          const int64_t* row_offsets, int rows,
                                          const Tile<kPlainTile>& tile,
                                          int64_t first, PlainStage<T>& to) {
  const bool by_terms = from.LiesByTerms();
  math::VisitFloat(from.elements.dtype(), [&](auto zero) {
    const auto* elements = from.elements.As<const decltype(zero)>();
    for (int i = static_cast<int>(threadIdx.x); i < kPlainTerms * kPlainTile;
         i += kThreads) {
      const int row = by_terms ? i % kPlainTile : i / kPlainTerms;
      const int term = by_terms ? i / kPlainTile : i % kPlainTerms;
      to[term][row] =
          row < rows && first + term < tile.terms
              ? math::Cast<T>(
                    elements[row_offsets[row] +
                             from.across.OffsetOf(tile.list, first + term)])
              : T{0};
    }
  });
}

// For f32 and f64. A thread has four columns of eight rows.
template <typename T>
__global__ void __launch_bounds__(kThreads) PlainProducts(const Problem p) {
  constexpr int kDown = 8;
  constexpr int kAcross = 4;
  constexpr int kApart = kPlainTile / kAcross;
  static_assert(kThreads * kDown * kAcross == kTileRows * kPlainTile);
  union Storage {
    PlainStage<T> stages[2];
    T sums[kTileRows][kPlainTile];
  };
  __shared__ Storage storage;
  __shared__ Tile<kPlainTile>::RowOffsets offsets;
  const int top = static_cast<int>(threadIdx.x) / kApart * kDown;
  const int left = static_cast<int>(threadIdx.x) % kApart;

  for (int64_t b = blockIdx.x; b < p.TilesOf(kPlainTile); b += gridDim.x) {
    const Tile<kPlainTile> tile(p, b);
    if (tile.height == 0) continue;
    tile.FindRows(p, offsets);
    T sums[kDown][kAcross] = {};
    for (int64_t first = 0; first < tile.terms; first += kPlainTerms) {
      LoadStage<T>(p.left, offsets.left, tile.height, tile, first,
                   storage.stages[0]);
      LoadStage<T>(p.right, offsets.right, tile.width, tile, first,
                   storage.stages[1]);
      __syncthreads();
      for (int term = 0; term < kPlainTerms && top < tile.height; ++term) {
        MEMPLAN_UNROLLED
        for (int i = 0; i < kDown * kAcross; ++i) {
          sums[i / kAcross][i % kAcross] +=
              storage.stages[0][term][top + i / kAcross] *
              storage.stages[1][term][left + i % kAcross * kApart];
        }
      }
      __syncthreads();
    }
    MEMPLAN_UNROLLED
    for (int i = 0; i < kDown * kAcross; ++i) {
      storage.sums[top + i / kAcross][left + i % kAcross * kApart] =
          sums[i / kAcross][i % kAcross];
    }
    tile.Store(p, storage.sums);
  }
}

// Of x, y or g: the listed rows down, or else across.
Operand Listed(const TensorRef& x, bool down) {
  const Axis rows{StrideOf(x, 0), StrideOf(x, 1), true};
  const Axis features{StrideOf(x, 2)};
  return {Elements(x), 0, down ? rows : features, down ? features : rows};
}

// Of w or dw, with that axis down.
Operand Stacked(const TensorRef& w, size_t down) {
  return {Elements(w),
          StrideOf(w, 0),
          {StrideOf(w, down)},
          {StrideOf(w, 3 - down)}};
}

int64_t StartsBytes(const Call& call) {
  return RoundUp((MatricesOf(call) + 2) * int64_t{sizeof(int64_t)},
                 sizeof(ListedRow));
}

Status LaunchTiles(Problem p, const Call& call, const Context& context) {
  const TensorRef& choices = ChoicesOf(call);
  p.matrices = MatricesOf(call);
  // There is no workspace yet while kernels are only loaded.
  if (!context.only_loads) {
    p.starts = reinterpret_cast<int64_t*>(context.workspace.data());
    p.list = reinterpret_cast<ListedRow*>(context.workspace.data() +
                                          StartsBytes(call));
  }
  MEMPLAN_TRY(Launch(
      ListKernel, p.matrices + 1, kBlockThreads, context,
      ListArguments{
          reinterpret_cast<const int64_t*>(choices.data), StrideOf(choices, 0),
          StrideOf(choices, 1), Divisor(std::max<int64_t>(choices.shape[1], 1)),
          ElementCount(choices.shape), p.matrices, p.starts, p.list}));
  if (!math::HasDoubles(call) && p.left.elements.dtype() != DType::kF32)
    return LaunchOnTensorCores(p, context);
  return math::VisitPrecision(call, [&](auto zero) {
    return Launch(PlainProducts<decltype(zero)>, p.TilesOf(kPlainTile),
                  kThreads, context, p);
  });
}

}  // namespace
}  // namespace routed

int64_t RoutedWorkspaceBytes(const Call& call) noexcept {
  using namespace routed;
  if (SuitsDots(call)) return 0;
  return StartsBytes(call) +
         ElementCount(ChoicesOf(call).shape) * int64_t{sizeof(ListedRow)};
}

Status RoutedMatmul(const Call& call, const Context& context) noexcept {
  using namespace routed;
  using enum RoutedMatmulOp::Operand;
  if (SuitsDots(call)) return LaunchDots(call, context);
  const auto o = call.operands;
  return LaunchTiles({.left = Listed(o[kX], true),
                      .right = Stacked(o[kW], 2),
                      .bias = {Elements(o[kBias]),
                               StrideOf(o[kBias], 0),
                               {},
                               {StrideOf(o[kBias], 1)}},
                      .result = Listed(o[kY], true),
                      .columns = o[kW].shape[2],
                      .terms = o[kW].shape[1],
                      .bands = ElementCount(o[kChoices].shape) / kTileRows +
                               o[kW].shape[0] + 1},
                     call, context);
}

Status RoutedMatmulBackward(const Call& call, const Context& context) noexcept {
  using namespace routed;
  using enum RoutedMatmulBackwardOp::Operand;
  const auto o = call.operands;
  // The result's rows are stored a pack at a time.
  const bool transposed = StrideOf(o[kDw], 1) == 1;
  const size_t down = transposed ? 2 : 1;
  const int64_t rows = o[kDw].shape[down];
  return LaunchTiles({.left = Listed(o[transposed ? kG : kX], false),
                      .right = Listed(o[transposed ? kX : kG], false),
                      .result = Stacked(o[kDw], down),
                      .rows = rows,
                      .columns = o[kDw].shape[3 - down],
                      .bands = o[kDw].shape[0] * DivideUp(rows, kTileRows)},
                     call, context);
}

}  // namespace memplan::cuda
