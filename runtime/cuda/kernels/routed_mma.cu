// Routed products of 16-bit floats, on tensor cores. Four warps each take a
// quarter of a tile, and the next terms arrive while they multiply.

#include "runtime/cuda/kernels/attention_ptx.cuh"
#include "runtime/cuda/kernels/routed.cuh"

namespace memplan::cuda::routed {
namespace {

using attention::LoadMatrices;
using attention::MultiplyAdd;

constexpr int kWideTile = 128;
constexpr int kStageTerms = 32;
// Elements in 16 bytes, and the side of the squares that LoadMatrices reads.
constexpr int kPiece = 8;
constexpr int kSquare = 16;

// kStageTerms terms of kRows rows of a factor. It lies in shared memory as the
// factor does: a line is a row, or a term of each row.
template <int kRows, bool kByTerms>
struct Stage {
  static constexpr int kLines = kByTerms ? kStageTerms : kRows;
  static constexpr int kLength = kByTerms ? kRows : kStageTerms;
  // The padding puts an ldmatrix's eight rows in different banks.
  static constexpr int kPitch = kLength + kPiece;

  alignas(16) uint16_t elements[kLines * kPitch];

  // Of the terms from `first` on. Complete after AwaitCopies. What lies beyond
  // the factor becomes zeros.
  __device__ __forceinline__ void StartLoad(const Operand& from,
                                            const int64_t* row_offsets,
                                            int rows,
                                            const Tile<kWideTile>& tile,
                                            int64_t first) {
    constexpr int kPieces = kLength / kPiece;
    const int terms = tile.Within(tile.terms - first, kStageTerms);
    const int place = static_cast<int>(threadIdx.x) % kPieces * kPiece;
    const int count = tile.Within((kByTerms ? rows : terms) - place, kPiece);
    const int64_t step = kByTerms ? from.down.stride : from.across.stride;
    MEMPLAN_UNROLLED
    for (int top = 0; top < kLines; top += kThreads / kPieces) {
      const int line = top + static_cast<int>(threadIdx.x) / kPieces;
      uint16_t* to = elements + line * kPitch + place;
      if (count == 0 || line >= (kByTerms ? terms : rows)) {
        *reinterpret_cast<uint4*>(to) = uint4{};
        continue;
      }
      const uint16_t* source =
          from.elements.As<const uint16_t>() +
          (kByTerms ? row_offsets[place] +
                          from.across.OffsetOf(tile.list, first + line)
                    : row_offsets[line] + (first + place) * step);
      if (detail::IsWide(source, {0, step, count}, kPiece)) {
        StartCopy(to, source);
        continue;
      }
      MEMPLAN_ROLLED
      for (int i = 0; i < kPiece; ++i)
        to[i] = i < count ? source[i * step] : uint16_t{0};
    }
  }

  // The quarters of a square of rows by terms, in the order  0 2
  //                                                          1 3
  __device__ __forceinline__ void LoadSquare(int row, int term,
                                             uint32_t (&to)[4]) const {
    const int lane = static_cast<int>(threadIdx.x) % kWarp;
    const int quarter = lane / kPiece;
    row += quarter % 2 * kPiece;
    term += quarter / 2 * kPiece;
    LoadMatrices<kByTerms>(elements,
                           kByTerms ? (term + lane % kPiece) * kPitch + row
                                    : (row + lane % kPiece) * kPitch + term,
                           to);
  }
};

template <typename Element, bool kLeftByTerms, bool kRightByTerms>
__global__ void __launch_bounds__(kThreads, 3)
    TensorCoreProducts(const Problem p) {
  constexpr int kDown = kTileRows / 2 / kSquare;
  constexpr int kAcross = kWideTile / 2 / kSquare;
  struct Stages {
    Stage<kTileRows, kLeftByTerms> left[2];
    Stage<kWideTile, kRightByTerms> right[2];
  };
  union Storage {
    Stages stages;
    float sums[kTileRows][kWideTile + kPiece];
  };
  __shared__ Storage storage;
  __shared__ Tile<kWideTile>::RowOffsets offsets;
  Stages& stages = storage.stages;
  const int warp = static_cast<int>(threadIdx.x) / kWarp;
  const int top = warp / 2 * kDown * kSquare;
  const int left = warp % 2 * kAcross * kSquare;

  for (int64_t b = blockIdx.x; b < p.TilesOf(kWideTile); b += gridDim.x) {
    const Tile<kWideTile> tile(p, b);
    if (tile.height == 0) continue;
    tile.FindRows(p, offsets);
    // The lane's two elements of each eight columns, in its upper and lower
    // row.
    float sums[kDown][2][kAcross * 4] = {};
    // The first round only loads, and the last only multiplies.
    int filling = 0;
    MEMPLAN_ROLLED
    for (int64_t first = 0; first < tile.terms + kStageTerms;
         first += kStageTerms, filling ^= 1) {
      AwaitCopies();
      if (first < tile.terms) {
        stages.left[filling].StartLoad(p.left, offsets.left, tile.height, tile,
                                       first);
        stages.right[filling].StartLoad(p.right, offsets.right, tile.width,
                                        tile, first);
      }
      if (first == 0 || top >= tile.height || left >= tile.width) continue;
      MEMPLAN_UNROLLED
      for (int term = 0; term < kStageTerms; term += kSquare) {
        uint32_t a[kDown][4];
        MEMPLAN_UNROLLED
        for (int i = 0; i < kDown; ++i)
          stages.left[filling ^ 1].LoadSquare(top + i * kSquare, term, a[i]);
        MEMPLAN_UNROLLED
        for (int j = 0; j < kAcross; ++j) {
          uint32_t w[4];
          stages.right[filling ^ 1].LoadSquare(left + j * kSquare, term, w);
          MEMPLAN_UNROLLED
          for (int i = 0; i < kDown; ++i) {
            float* upper = sums[i][0] + 4 * j;
            float* lower = sums[i][1] + 4 * j;
            MultiplyAdd<Element>(a[i], w[0], w[2], upper, lower);
            MultiplyAdd<Element>(a[i], w[1], w[3], upper + 2, lower + 2);
          }
        }
      }
    }
    __syncthreads();
    const int lane = static_cast<int>(threadIdx.x) % kWarp;
    MEMPLAN_UNROLLED
    for (int i = 0; i < 2 * kDown; ++i) {
      MEMPLAN_UNROLLED
      for (int j = 0; j < kAcross * 4; ++j) {
        storage.sums[top + i * kPiece + lane / 4]
                    [left + j / 2 * kPiece + lane % 4 * 2 + j % 2] =
            sums[i / 2][i % 2][j];
      }
    }
    tile.Store(p, storage.sums);
  }
}

// Only the backward form has a left factor that lies by terms, as both then do.
template <typename Element>
Status LaunchFor(const Problem& p, const Context& context) {
  return Launch(p.left.LiesByTerms() ? TensorCoreProducts<Element, true, true>
                : p.right.LiesByTerms()
                    ? TensorCoreProducts<Element, false, true>
                    : TensorCoreProducts<Element, false, false>,
                p.TilesOf(kWideTile), kThreads, context, p);
}

}  // namespace

Status LaunchOnTensorCores(const Problem& problem,
                           const Context& context) noexcept {
  return problem.left.elements.dtype() == DType::kF16
             ? LaunchFor<math::Half>(problem, context)
             : LaunchFor<math::BFloat16>(problem, context);
}

}  // namespace memplan::cuda::routed
