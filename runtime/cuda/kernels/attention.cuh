// What the attention kernels share. A thread block takes a tile of queries and
// walks the keys a block at a time. Each query keeps a running maximum and sum,
// so its scores never exist all at once.
//
// Where there are few queries, a tile takes those of several heads of a group,
// which then read their keys once. Where there are few tiles, several thread
// blocks split a tile's keys, and a second launch merges what they found.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <type_traits>

#include "runtime/cuda/kernels/attention_ptx.cuh"
#include "runtime/cuda/kernels/launch.cuh"
#include "runtime/math/element.h"
#include "runtime/math/elementary.h"
#include "runtime/math/index.h"
#include "schema/attention_mask.h"

namespace memplan::cuda::attention {

inline constexpr int kWarpQueries = 16;
inline constexpr int kWarps = 4;
inline constexpr int kTileQueries = kWarps * kWarpQueries;
inline constexpr int kThreads = kWarps * kWarp;

// [batch, head, row, column]. `data` is null if the operand is absent.
struct Operand {
  std::byte* data = nullptr;
  DType dtype = DType::kF32;
  int64_t batch_stride = 0;
  int64_t head_stride = 0;
  int64_t row_stride = 0;
  int64_t column_stride = 0;

  template <typename Stored>
  __device__ __forceinline__ Stored* At(int64_t batch, int64_t head,
                                        int64_t row, int64_t column = 0) const {
    return reinterpret_cast<Stored*>(data) +
           (batch * batch_stride + head * head_stride + row * row_stride +
            column * column_stride);
  }

  // Whether the rows from `corner` on can be moved `bytes` at a time.
  template <typename Stored>
  __device__ __forceinline__ bool MovesBy(size_t bytes,
                                          const Stored* corner) const {
    const uintptr_t starts =
        reinterpret_cast<uintptr_t>(corner) |
        static_cast<uintptr_t>(row_stride | head_stride) * sizeof(Stored);
    return column_stride == 1 && starts % bytes == 0;
  }
};

struct Problem {
  Operand q, k, v, mask, y, log_sum_exp;
  int64_t heads = 0;
  int64_t heads_per_group = 0;
  int64_t queries = 0;
  int64_t keys = 0;
  int64_t depth = 0;
  int64_t features = 0;
  int64_t tiles = 0;  // Of queries, over all batches and heads.
  // A score is alpha * product, or if `capped`, alpha * tanh(tanh_scale *
  // product).
  double alpha = 1;
  double tanh_scale = 0;
  bool capped = false;
  bool causal = false;
  bool safe = false;
  fb::RowGuard guard = fb::RowGuard::kHidden;
  // If above 1, a tile has all the queries of so many heads.
  int tile_heads = 1;
  // If above 1, each split leaves its part of each query in `partials`: the
  // weighted sum of the values, then the peak score and the sum of the weights.
  int splits = 1;
  float* partials = nullptr;

  // `query` counts those of all batches and heads.
  __device__ __forceinline__ float* PartialOf(int64_t query, int split) const {
    return partials + (query * splits + split) * (features + 2);
  }
};

Operand Describe(const TensorRef& tensor) noexcept;
// `o` begins with the operands of a kAttention. Each tile has one head, and all
// of its keys.
Problem ProblemOf(const fb::Attributes& attributes,
                  std::span<const TensorRef> o) noexcept;

Status LaunchGeneral(const Problem& problem, bool in_double,
                     const Context& context) noexcept;

// The answer depends on types and shapes, and never on addresses.
bool SuitsTensorCores(const Problem& problem) noexcept;
Status LaunchOnTensorCores(const Problem& problem,
                           const Context& context) noexcept;

// How many of the `size` places from `first` on lie before `end`.
__device__ __forceinline__ int CountBefore(int64_t end, int64_t first,
                                           int size) {
  const int64_t left = end - first;
  return left < 0 ? 0 : left < size ? static_cast<int>(left) : size;
}

struct Tile {
  int64_t batch;
  int64_t head;  // The first.
  int64_t group;
  int64_t top;  // The first query.
  int height;   // Of each head.
  int rows;     // Of all its heads, one after another.
  int split;

  // The last queries come first: under a causal mask they take longest.
  __device__ __forceinline__ Tile(const Problem& p, int64_t index) {
    split = static_cast<int>(index % p.splits);
    index /= p.splits;
    const int64_t per_head = DivideUp(p.queries, kTileQueries);
    const int64_t across = p.heads / p.tile_heads;
    head = index % across * p.tile_heads;
    index /= across;
    batch = index / per_head;
    group = head / p.heads_per_group;
    top = (per_head - 1 - index % per_head) * kTileQueries;
    height = CountBefore(p.queries, top, kTileQueries);
    rows = height * p.tile_heads;
  }

  // How many heads on from the first a row's is, and its query's distance from
  // `top`.
  __device__ __forceinline__ int HeadOf(int row) const {
    return rows == height ? 0 : row / height;
  }
  __device__ __forceinline__ int QueryOf(int row) const {
    return row - HeadOf(row) * height;
  }

  // In an operand that has a row for each query.
  template <typename Stored>
  __device__ __forceinline__ Stored* At(const Operand& x, int row,
                                        int64_t column = 0) const {
    return x.At<Stored>(batch, head + HeadOf(row), top + QueryOf(row), column);
  }

  // A warp without any only helps to load.
  __device__ __forceinline__ bool WarpHasQueries() const {
    return static_cast<int>(threadIdx.x) / kWarp * kWarpQueries < rows;
  }
};

struct KeyBlock {
  int64_t first = 0;
  int count = 0;            // Zero after the last block.
  bool needs_mask = false;  // Whether the mask operand changes any score.
};

// The blocks of kKeys keys in which a tile sees anything. Splits take them in
// turn, so that they share a cache evenly however full it is. All the threads
// of a thread block walk together.
template <int kKeys>
class KeyWalk {
 public:
  enum class Sight : uint8_t { kNone, kSome, kAll };
  // A bool mask is surveyed many blocks at a time, so that a hidden block costs
  // no barrier of its own.
  static constexpr int kSurveyBlocks = 32;
  using Survey = Sight[kSurveyBlocks];

  // `survey` is in shared memory.
  __device__ __forceinline__ KeyWalk(const Problem& p, const Tile& tile,
                                     Survey& survey)
      : p_(p),
        tile_(tile),
        survey_(survey),
        end_(p.causal ? std::min(p.keys, tile.top + tile.height) : p.keys) {}

  __device__ __forceinline__ KeyBlock Next() {
    const bool masked = p_.mask.data != nullptr;
    while (FirstOf(block_) < end_) {
      Sight sight = masked ? Sight::kSome : Sight::kAll;
      if (masked && p_.mask.dtype == DType::kBool) {
        if (block_ % kSurveyBlocks == 0) SurveyAhead();
        sight = survey_[block_ % kSurveyBlocks];
      }
      const int64_t first = FirstOf(block_++);
      if (sight == Sight::kNone) continue;
      return {first, CountBefore(end_, first, kKeys), sight == Sight::kSome};
    }
    return {};
  }

 private:
  __device__ __forceinline__ int64_t FirstOf(int64_t block) const {
    return (block * p_.splits + tile_.split) * kKeys;
  }

  __device__ __forceinline__ void SurveyAhead() {
    __syncthreads();
    for (int i = static_cast<int>(threadIdx.x) / kWarp;
         i < kSurveyBlocks && FirstOf(block_ + i) < end_; i += kWarps) {
      const Sight sight = Inspect(FirstOf(block_ + i));
      if (threadIdx.x % kWarp == 0) survey_[i] = sight;
    }
    __syncthreads();
  }

  // One warp reads the tile's mask over one block.
  __device__ __forceinline__ Sight Inspect(int64_t first) const {
    const Operand& mask = p_.mask;
    const auto* corner = tile_.At<const uint8_t>(mask, 0, first);
    // Heads mostly share their mask.
    const int rows = mask.head_stride == 0 ? tile_.height : tile_.rows;
    const int count = CountBefore(end_, first, kKeys);
    const int lane = static_cast<int>(threadIdx.x) % kWarp;
    bool keeps = false;
    bool hides = false;
    if (count == kKeys && rows == tile_.height &&
        mask.MovesBy(sizeof(uint4), corner)) {
      constexpr int kPerRow = kKeys / sizeof(uint4);
#pragma unroll
      for (int top = 0; top < kTileQueries; top += kWarp / kPerRow) {
        // Repeating the last row, rather than branching, lets the loads
        // overlap.
        const int row = std::min(top + lane / kPerRow, tile_.height - 1);
        const uint4 piece = reinterpret_cast<const uint4*>(
            corner + row * mask.row_stride)[lane % kPerRow];
        keeps |= (piece.x | piece.y | piece.z | piece.w) != 0;
        hides |= (ZeroBytes(piece.x) | ZeroBytes(piece.y) | ZeroBytes(piece.z) |
                  ZeroBytes(piece.w)) != 0;
      }
    } else {
      for (int row = 0; row < rows; ++row) {
        const auto* places = tile_.At<const uint8_t>(mask, row, first);
        for (int key = lane; key < count; key += kWarp) {
          const bool kept = places[key * mask.column_stride] != 0;
          keeps |= kept;
          hides |= !kept;
        }
      }
    }
    if (!__any_sync(kAllLanes, keeps)) return Sight::kNone;
    return __any_sync(kAllLanes, hides) ? Sight::kSome : Sight::kAll;
  }

  // Not zero exactly if one of the word's bytes is.
  __device__ __forceinline__ static uint32_t ZeroBytes(uint32_t word) {
    return (word - 0x01010101U) & ~word & 0x80808080U;
  }

  const Problem& p_;
  const Tile& tile_;
  Survey& survey_;
  int64_t end_;
  int64_t block_ = 0;
};

// One lane's share of a query, in registers. kLanes neighbouring lanes split
// each eight columns, whether keys or features, into equal runs:
//
//   column            0 1 2 3 4 5 6 7 8 9 ..
//   lane, kLanes = 4  0 0 1 1 2 2 3 3 0 0     as mma leaves its results
//   lane, kLanes = 8  0 1 2 3 4 5 6 7 0 1
//
// Absorb and Finish need the whole warp, even where `row` is past the tile.
// The loops use indices: nvcc keeps the arrays in memory under a range-for.
template <typename T, int kLanes, int kKeys, int kFeatures>
class Query {
 public:
  static constexpr int kScores = kKeys / kLanes;
  static constexpr int kTotals = kFeatures / kLanes;

  T scores[kScores];
  T totals[kTotals] = {};  // The weighted sum of the values so far.

  __device__ __forceinline__ static int Column(int i) {
    constexpr int kRun = 8 / kLanes;
    return i / kRun * 8 + static_cast<int>(threadIdx.x % kLanes) * kRun +
           i % kRun;
  }

  __device__ __forceinline__ void ClearScores() {
#pragma unroll
    for (int i = 0; i < kScores; ++i) scores[i] = 0;
  }

  // Comes before Absorb if the problem is `capped`.
  __device__ __forceinline__ void Cap(const Problem& p) {
#pragma unroll
    for (int i = 0; i < kScores; ++i)
      scores[i] = math::Tanh(scores[i] * static_cast<T>(p.tanh_scale));
  }

  // Replaces the products in `scores` by their weights, and brings `totals` to
  // the same scale.
  __device__ __forceinline__ void Absorb(const Problem& p, const Tile& tile,
                                         int row, const KeyBlock& block) {
    ScaleAndMask(p, tile, row, block);
    // fmax drops a NaN, which still reaches the sum through its weight.
    T higher = peak_;
#pragma unroll
    for (int i = 0; i < kScores; ++i) higher = std::fmax(higher, scores[i]);
#pragma unroll
    for (int step = 1; step < kLanes; step *= 2) {
      higher = std::fmax(higher, __shfl_xor_sync(kAllLanes, higher, step));
    }
    const T shift = higher == kHidden ? 0 : higher;
    const T factor = FastExp(peak_ - shift);
    peak_ = higher;
    sum_ *= factor;
#pragma unroll
    for (int i = 0; i < kTotals; ++i) totals[i] *= factor;
#pragma unroll
    for (int i = 0; i < kScores; ++i) {
      scores[i] = FastExp(scores[i] - shift);
      sum_ += scores[i];
    }
  }

  // `totals` has the features from `left` on. Stores all that there is to store
  // but y, and returns whether `totals` is then to be stored there.
  __device__ __forceinline__ bool Finish(const Problem& p, const Tile& tile,
                                         int row, int64_t left) {
#pragma unroll
    for (int step = 1; step < kLanes; step *= 2) {
      sum_ += __shfl_xor_sync(kAllLanes, sum_, step);
    }
    if (row >= tile.rows) return false;
    const bool leads = left == 0 && Column(0) == 0;
    if (p.splits > 1) {
      float* partial = p.PartialOf(
          (tile.batch * p.heads + tile.head) * p.queries + tile.top + row,
          tile.split);
#pragma unroll
      for (int i = 0; i < kTotals; ++i) {
        if (left + Column(i) >= p.features) continue;
        partial[left + Column(i)] = static_cast<float>(totals[i]);
      }
      if (!leads) return false;
      partial[p.features] = static_cast<float>(peak_);
      partial[p.features + 1] = static_cast<float>(sum_);
      return false;
    }
    const T inverse = 1 / sum_;
#pragma unroll
    for (int i = 0; i < kTotals; ++i) {
      totals[i] = IsZeroed(p.guard, sum_) ? 0 : totals[i] * inverse;
    }
    if (leads && p.log_sum_exp.data != nullptr) {
      *tile.At<float>(p.log_sum_exp, row) =
          static_cast<float>(peak_ + std::log(sum_));
    }
    return true;
  }

 private:
  static constexpr T kHidden = -INFINITY;

  struct Biases {
    T of[kScores];
  };

  __device__ __forceinline__ void ScaleAndMask(const Problem& p,
                                               const Tile& tile, int row,
                                               const KeyBlock& block) {
    const auto alpha = static_cast<T>(p.alpha);
#pragma unroll
    for (int i = 0; i < kScores; ++i) scores[i] *= alpha;

    if (block.needs_mask && row < tile.rows) {
      const auto load = [&](auto zero) {
        return LoadBiases(
            tile.At<const decltype(zero)>(p.mask, row, block.first),
            p.mask.column_stride, block.count);
      };
      const Biases biases = p.mask.dtype == DType::kBool
                                ? load(math::Bool{})
                                : math::VisitFloat(p.mask.dtype, load);
      const bool replaces = p.safe || p.mask.dtype == DType::kBool;
#pragma unroll
      for (int i = 0; i < kScores; ++i) {
        const T bias = biases.of[i];
        scores[i] = replaces && bias <= static_cast<T>(kReplacesScore)
                        ? bias
                        : scores[i] + bias;
      }
    }
    const int seen = p.causal ? CountBefore(tile.top + tile.QueryOf(row) + 1,
                                            block.first, block.count)
                              : block.count;
    if (seen == kKeys) return;
#pragma unroll
    for (int i = 0; i < kScores; ++i) {
      scores[i] = Column(i) < seen ? scores[i] : kHidden;
    }
  }

  template <typename Stored>
  __device__ __forceinline__ static Biases LoadBiases(const Stored* mask,
                                                      int64_t stride,
                                                      int count) {
    Biases biases;
#pragma unroll
    for (int i = 0; i < kScores; ++i) {
      // The scores past `count` are about to be hidden.
      const Stored element = mask[std::min(Column(i), count - 1) * stride];
      if constexpr (std::is_same_v<Stored, math::Bool>) {
        biases.of[i] = element.bits != 0 ? 0 : kHidden;
      } else {
        biases.of[i] = math::Cast<T>(element);
      }
    }
    return biases;
  }

  T peak_ = kHidden;
  T sum_ = 0;  // Over this lane's keys alone, until Finish.
};

}  // namespace memplan::cuda::attention
