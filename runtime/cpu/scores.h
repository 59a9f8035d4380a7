// What attention and its gradient share: heads as matrices, and masking.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "runtime/cpu/fold.h"
#include "runtime/cpu/tile.h"
#include "schema/attention_mask.h"

namespace memplan::cpu {

// It has no data if the tensor is absent.
inline Matrix HeadOf(const TensorRef& tensor, int64_t batch, int64_t head) {
  if (!tensor.present()) return {};
  return Matrix::Of(tensor,
                    batch * StrideOf(tensor, 0) + head * StrideOf(tensor, 1));
}

inline float& LogSumExpAt(const TensorRef& tensor, int64_t batch, int64_t head,
                          int64_t query) {
  return reinterpret_cast<float*>(
      tensor.data)[batch * StrideOf(tensor, 0) + head * StrideOf(tensor, 1) +
                   query * StrideOf(tensor, 2)];
}

// Room for the products of some queries and keys, as Scores lays them out.
template <typename T>
Matrix ScoreMatrix(T* values, int64_t queries, int64_t keys) {
  return Matrix::Dense(values, queries, Scores<T>::PitchOf(keys))
      .Columns({0, keys});
}

// Turns one head's products of queries and keys into scores, for at most
// kTileColumns keys at a time.
template <typename T>
class Masking {
 public:
  // So many rows of scores stay in the first-level cache between passes.
  static constexpr int64_t kRows = 16;

  // `mask` has no data if there is none.
  Masking(const fb::Attributes& attributes, const Matrix& mask)
      : alpha_(static_cast<T>(attributes.alpha())),
        cap_(static_cast<T>(attributes.soft_cap())),
        causal_(attributes.causal()),
        masks_(mask.data == nullptr         ? Masks::kNothing
               : mask.dtype == DType::kBool ? Masks::kByZeros
               : attributes.safe()          ? Masks::kByAddingOrReplacing
                                            : Masks::kByAdding),
        mask_(mask) {}

  // `keys`, less some at either end that none of `queries` sees.
  Interval Visible(Interval queries, Interval keys) const {
    if (causal_) keys.end = std::clamp(queries.end, keys.begin, keys.end);
    if (masks_ != Masks::kByZeros || mask_.column_stride != 1) return keys;
    if (mask_.row_stride == 0) queries.end = queries.begin + 1;
    const int64_t count = keys.size();
    const int64_t groups = DivideUp(count, kGroup);
    int64_t begin = groups;
    int64_t end = 0;
    for (int64_t query = queries.begin; query < queries.end; ++query) {
      const std::byte* row = mask_.RowAt(query, keys.begin).data;
      const auto is_seen = [&](int64_t group) {
        uint64_t words[2] = {};
        if (const int64_t left = count - group * kGroup; left >= kGroup) {
          std::memcpy(words, row + group * kGroup, kGroup);
        } else {
          std::memcpy(words, row + group * kGroup, left);
        }
        return (words[0] | words[1]) != 0;
      };
      int64_t last = groups;
      while (last > end && !is_seen(last - 1)) --last;
      end = last;
      for (int64_t first = 0; first < std::min(begin, end); ++first) {
        if (is_seen(first)) begin = first;
      }
    }
    return {keys.begin + std::min(begin, end) * kGroup,
            keys.begin + std::min(end * kGroup, count)};
  }

  // Under a soft cap, replaces each of a ScoreMatrix's products by its score's
  // share of the cap, and returns true. Comes before Apply.
  bool Cap(const Matrix& products) const {
    if (cap_ == 0) return false;
    for (int64_t row = 0; row < products.rows; ++row) {
      PassesOf<T>().squash(reinterpret_cast<T*>(products.RowAt(row).data),
                           products.columns, alpha_ / cap_);
    }
    return true;
  }

  // Calls visit(scores, rows) on each few rows of a ScoreMatrix, once they are
  // scores and their `peaks` are no lower. Its corner is at `query` and `key`.
  template <typename Visitor>
  void Apply(const Matrix& products, int64_t query, int64_t key, T* peaks,
             const Visitor& visit) const {
    for (int64_t top = 0; top < products.rows; top += kRows) {
      const Interval rows{top, std::min(top + kRows, products.rows)};
      Scores<T> scores{
          .data = reinterpret_cast<T*>(products.RowAt(top).data),
          .pitch = products.row_stride,
          .size = {rows.size(), products.columns},
          .seen_by_first = causal_ ? query + top + 1 - key : products.columns,
          .alpha = cap_ == 0 ? alpha_ : cap_,
          .masks = masks_};
      alignas(64) T block[kRows * kTileColumns];
      if (masks_ != Masks::kNothing) {
        scores.mask =
            Read(Sheet{mask_.RowAt(query + top, key), mask_.row_stride},
                 scores.size, block);
      }
      PassesOf<T>().score(scores, peaks + top);
      visit(scores, rows);
    }
  }

 private:
  // Of keys that are skipped together.
  static constexpr int64_t kGroup = 16;

  T alpha_;
  T cap_;
  bool causal_;
  Masks masks_;
  Matrix mask_;
};

// What to subtract from a row's scores, given their peak or log-sum-exp.
template <typename T>
T ShiftFor(T peak) {
  return peak == kHidden<T> ? 0 : peak;
}

}  // namespace memplan::cpu
