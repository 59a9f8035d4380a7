// Attention on tensor cores, after Dao's FlashAttention-2, for 16-bit floats
// and heads of 64 or 128. Each warp keeps 16 queries in registers. A block's
// values arrive while its keys are scored, and the next keys while the values
// are weighed. Sums are in f32; weights are rounded to the operands' type.

#include "runtime/cuda/kernels/attention.cuh"

namespace memplan::cuda::attention {
namespace {

constexpr int kKeys = 64;
// Elements in 16 bytes: one copy, and one row of an ldmatrix.
constexpr int kPiece = 8;
// The side of the squares that LoadMatrices reads.
constexpr int kSquare = 16;

// 64 rows of a head, in shared memory.
template <int kHead>
struct __align__(16) SharedRows {
  // The padding puts an ldmatrix's eight rows in different banks.
  static constexpr int kPitch = kHead + kPiece;

  uint16_t elements[kKeys * kPitch];

  // Complete after AwaitCopies. Rows from `height` on become zeros, since a
  // weight of zero would not cancel a stale NaN.
  __device__ __forceinline__ void StartLoad(const Operand& from, int64_t batch,
                                            int64_t head, int64_t top,
                                            int height) {
    const auto* corner = from.At<const uint16_t>(batch, head, top);
    const int thread = static_cast<int>(threadIdx.x);
    int copied = 0;
    if (from.MovesBy(sizeof(uint4), corner)) {
      constexpr int kPerRow = kHead / kPiece;
      const int column = thread % kPerRow * kPiece;
#pragma unroll
      for (int first = 0; first < kKeys; first += kThreads / kPerRow) {
        const int row = first + thread / kPerRow;
        if (row >= height) continue;
        StartCopy(elements + row * kPitch + column,
                  corner + row * from.row_stride + column);
      }
      copied = height;
    }
    const int column = thread % kHead;
    for (int row = copied + thread / kHead; row < kKeys;
         row += kThreads / kHead) {
      elements[row * kPitch + column] =
          row < height
              ? corner[row * from.row_stride + column * from.column_stride]
              : uint16_t{0};
    }
  }

  // The quarters of a square, in the order  0 2
  //                                         1 3
  template <bool kTransposed>
  __device__ __forceinline__ void LoadSquare(int top, int left,
                                             uint32_t (&to)[4]) const {
    const int lane = static_cast<int>(threadIdx.x % kWarp);
    LoadMatrices<kTransposed>(
        elements,
        (top + lane % kSquare) * kPitch + left + lane / kSquare * kPiece, to);
  }
};

// A lane's share of its warp's queries: parts of two that lie eight rows apart.
template <typename Element, int kHead>
class WarpQueries {
 public:
  __device__ __forceinline__ explicit WarpQueries(const SharedRows<kHead>& q) {
#pragma unroll
    for (int d = 0; d < kHead; d += kSquare) {
      q.template LoadSquare<false>(WarpTop(), d, q_[d / kSquare]);
    }
  }

  __device__ __forceinline__ void Score(const SharedRows<kHead>& keys) {
    upper_.ClearScores();
    lower_.ClearScores();
#pragma unroll
    for (int d = 0; d < kHead; d += kSquare) {
#pragma unroll
      for (int key = 0; key < kKeys; key += kSquare) {
        // A key is a column of B, so a row of quarters makes one operand.
        uint32_t b[4];
        keys.template LoadSquare<false>(key, d, b);
        float* upper = upper_.scores + key / kLanes;
        float* lower = lower_.scores + key / kLanes;
        MultiplyAdd<Element>(q_[d / kSquare], b[0], b[2], upper, lower);
        MultiplyAdd<Element>(q_[d / kSquare], b[1], b[3], upper + 2, lower + 2);
      }
    }
  }

  __device__ __forceinline__ void Weigh(const Problem& p, const Tile& tile,
                                        const KeyBlock& block,
                                        const SharedRows<kHead>& values) {
    upper_.Absorb(p, tile, UpperRow(), block);
    lower_.Absorb(p, tile, UpperRow() + 8, block);
#pragma unroll
    for (int key = 0; key < kKeys; key += kSquare) {
      // Two results of mma, side by side, are laid out like its operand A.
      const int i = key / kLanes;
      const uint32_t a[4] = {PairAt(upper_.scores, i), PairAt(lower_.scores, i),
                             PairAt(upper_.scores, i + 2),
                             PairAt(lower_.scores, i + 2)};
#pragma unroll
      for (int feature = 0; feature < kHead; feature += kSquare) {
        uint32_t b[4];
        values.template LoadSquare<true>(key, feature, b);
        float* upper = upper_.totals + feature / kLanes;
        float* lower = lower_.totals + feature / kLanes;
        MultiplyAdd<Element>(a, b[0], b[1], upper, lower);
        MultiplyAdd<Element>(a, b[2], b[3], upper + 2, lower + 2);
      }
    }
  }

  __device__ __forceinline__ void Store(const Problem& p, const Tile& tile) {
    StoreRow(p, tile, UpperRow(), upper_);
    StoreRow(p, tile, UpperRow() + 8, lower_);
  }

 private:
  static constexpr int kLanes = 4;
  using Row = Query<float, kLanes, kKeys, kHead>;

  __device__ __forceinline__ static int WarpTop() {
    return static_cast<int>(threadIdx.x / kWarp) * kWarpQueries;
  }

  __device__ __forceinline__ static int UpperRow() {
    return WarpTop() + static_cast<int>(threadIdx.x % kWarp) / kLanes;
  }

  __device__ __forceinline__ static uint32_t PairAt(const float* x, int i) {
    return Pack<Element>(x[i], x[i + 1]);
  }

  __device__ __forceinline__ static void StoreRow(const Problem& p,
                                                  const Tile& tile, int row,
                                                  Row& query) {
    const float log_sum_exp = query.Finish();
    if (row >= tile.height) return;
    Row::StoreLogSumExp(p, tile, row, log_sum_exp);
    auto* y = p.y.At<uint16_t>(tile.batch, tile.head, tile.top + row);
    const bool paired = p.y.MovesBy(sizeof(uint32_t), y);
#pragma unroll
    for (int i = 0; i < Row::kTotals; i += 2) {
      const uint32_t pair = PairAt(query.totals, i);
      uint16_t* place = y + Row::Column(i) * p.y.column_stride;
      if (paired) {
        *reinterpret_cast<uint32_t*>(place) = pair;
      } else {
        place[0] = static_cast<uint16_t>(pair);
        place[p.y.column_stride] = static_cast<uint16_t>(pair >> 16);
      }
    }
  }

  uint32_t q_[kHead / kSquare][4];
  Row upper_;
  Row lower_;
};

// Left alone, the compiler spends so many registers on addresses that only two
// thread blocks fit a multiprocessor.
template <typename Element, int kHead>
__global__ void __launch_bounds__(kThreads, kHead == 64 ? 3 : 2)
    TensorCoreAttention(Problem p) {
  __shared__ SharedRows<kHead> keys;
  __shared__ SharedRows<kHead> values;
  __shared__ KeyWalk<kKeys>::Survey survey;

  for (int64_t b = blockIdx.x; b < p.tiles; b += gridDim.x) {
    const Tile tile(p, b);
    const bool works = tile.WarpHasQueries();
    const auto start_load = [&](SharedRows<kHead>& to, const Operand& from,
                                const KeyBlock& block) {
      if (block.count == 0) return;
      to.StartLoad(from, tile.batch, tile.group, block.first, block.count);
    };

    // The queries pass through the values' rows on their way to registers.
    static_assert(kTileQueries == kKeys);
    values.StartLoad(p.q, tile.batch, tile.head, tile.top, tile.height);
    KeyWalk<kKeys> walk(p, tile, survey);
    KeyBlock block = walk.Next();
    start_load(keys, p.k, block);
    AwaitCopies();
    WarpQueries<Element, kHead> queries(values);

    // Each barrier completes one set of rows and frees the other.
    while (block.count > 0) {
      const KeyBlock next = walk.Next();
      AwaitCopies();
      start_load(values, p.v, block);
      if (works) queries.Score(keys);
      AwaitCopies();
      start_load(keys, p.k, next);
      if (works) queries.Weigh(p, tile, block, values);
      block = next;
    }
    if (works) queries.Store(p, tile);
    __syncthreads();
  }
}

template <typename Element>
Status LaunchFor(const Problem& problem, const Context& context) {
  return Launch(problem.depth == 64 ? TensorCoreAttention<Element, 64>
                                    : TensorCoreAttention<Element, 128>,
                problem.tiles, kThreads, context, problem);
}

}  // namespace

bool SuitsTensorCores(const Problem& problem) noexcept {
  const DType dtype = problem.q.dtype;
  // A wider result would show the rounding of the weights.
  return (dtype == DType::kF16 || dtype == DType::kBF16) &&
         problem.y.dtype == dtype && problem.features == problem.depth &&
         (problem.depth == 64 || problem.depth == 128);
}

Status LaunchOnTensorCores(const Problem& problem,
                           const Context& context) noexcept {
  return problem.q.dtype == DType::kF16
             ? LaunchFor<math::Half>(problem, context)
             : LaunchFor<math::BFloat16>(problem, context);
}

}  // namespace memplan::cuda::attention
