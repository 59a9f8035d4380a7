// What attention and its gradient share: heads as matrices, and masking.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>

#include "runtime/cpu/fold.h"
#include "runtime/cpu/tile.h"
#include "runtime/cpu/vectorised.h"
#include "schema/attention_mask.h"

namespace memplan::cpu {

template <typename T>
inline constexpr T kHidden = -std::numeric_limits<T>::infinity();

inline Matrix HeadOf(const TensorRef& tensor, int64_t batch, int64_t head) {
  return Matrix::Of(tensor,
                    batch * StrideOf(tensor, 0) + head * StrideOf(tensor, 1));
}

inline float& LogSumExpAt(const TensorRef& tensor, int64_t batch, int64_t head,
                          int64_t query) {
  return reinterpret_cast<float*>(
      tensor.data)[batch * StrideOf(tensor, 0) + head * StrideOf(tensor, 1) +
                   query * StrideOf(tensor, 2)];
}

template <typename T>
MEMPLAN_VECTORISED static void ScaleKept(T* scores, T alpha, const T* keep,
                                         int64_t count) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) {
    const T score = scores[i] * alpha;
    scores[i] = keep[i] != 0 ? score : kHidden<T>;
  }
}

template <typename T>
MEMPLAN_VECTORISED static void AddOrReplace(T* scores, T alpha, const T* mask,
                                            int64_t count) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) {
    const T sum = scores[i] * alpha + mask[i];
    scores[i] = mask[i] <= static_cast<T>(kReplacesScore) ? mask[i] : sum;
  }
}

// Turns one head's products of queries and keys into scores, for at most
// kTileColumns keys at a time.
template <typename T>
class Masking {
 public:
  Masking(const fb::Attributes& attributes, const TensorRef& mask,
          int64_t batch, int64_t head)
      : alpha_(static_cast<T>(attributes.alpha())),
        causal_(attributes.causal()),
        safe_(attributes.safe()),
        masked_(mask.present()),
        mask_(masked_ ? HeadOf(mask, batch, head) : Matrix{}) {}

  // `keys`, less some at either end that none of `queries` sees.
  Interval Visible(Interval queries, Interval keys) const {
    if (causal_) keys.end = std::clamp(queries.end, keys.begin, keys.end);
    if (mask_.dtype != DType::kBool || mask_.column_stride != 1) return keys;
    const int64_t count = keys.size();
    alignas(64) uint8_t seen[kTileColumns] = {};
    for (int64_t query = queries.begin; query < queries.end; ++query) {
      const auto* row =
          reinterpret_cast<const uint8_t*>(mask_.RowAt(query, keys.begin).data);
#pragma omp simd
      for (int64_t i = 0; i < count; ++i) seen[i] |= row[i];
    }
    int64_t end = count;
    while (end > 0 && seen[end - 1] == 0) --end;
    int64_t begin = 0;
    while (begin < end && seen[begin] == 0) ++begin;
    return {keys.begin + begin / kVector * kVector,
            keys.begin + std::min(RoundUp(end, kVector), count)};
  }

  // For the `count` keys from `first`. Returns how many became scores. The
  // rest, which `causal` hides, become their weights, which are zero.
  int64_t Apply(int64_t query, int64_t first, int64_t count, T* scores) const {
    const int64_t seen =
        causal_ ? std::clamp<int64_t>(query + 1 - first, 0, count) : count;
    const int64_t padded = std::min(RoundUp(seen, kVector), count);
    if (masked_) {
      alignas(64) T block[kTileColumns];
      const T* values = Read(mask_.RowAt(query, first), padded, block);
      if (mask_.dtype == DType::kBool) {
        ScaleKept(scores, alpha_, values, padded);
      } else if (safe_) {
        AddOrReplace(scores, alpha_, values, padded);
      } else {
        Blend<T>(alpha_, scores, 1, values, padded);
      }
    } else {
      Scale(scores, padded, alpha_);
    }
    std::fill(scores + seen, scores + padded, kHidden<T>);
    std::fill(scores + padded, scores + count, 0);
    return padded;
  }

 private:
  // Whole vectors of hidden scores are cheaper than a scalar tail.
  static constexpr int64_t kVector = 16;

  T alpha_;
  bool causal_;
  bool safe_;
  bool masked_;
  Matrix mask_;
};

}  // namespace memplan::cpu
