// Attention through the key-value caches.
//
// Context-parallel ranks deal a row's positions out in turn, so that all hold
// as much at every length. Each attends to its own with all the call's queries.
// The cache of a layer with a sliding window is a ring just long enough for the
// window and one chunk.
#pragma once

#include <cstdint>
#include <map>
#include <utility>

#include "planner/parallel/rank_builder.h"

namespace memplan::hf {

// For one entry point. Borrows the pass.
class CachedAttention {
 public:
  // The call's inputs, each [batch].
  CachedAttention(Pass& pass, Tensor positions, Tensor lengths, bool prefills);

  // Zeros the rows that start a request. A mask alone would not do: zero times
  // an infinity that the last request left is NaN.
  void ClearNewRows();

  // As Attend in layers.h.
  Tensor operator()(int64_t layer, const Tensor& q, const Tensor& k,
                    const Tensor& v);

 private:
  // What layers with the same window share.
  struct Addressing {
    // How many positions this rank keeps of a row.
    int64_t slots = 0;
    // [tokens that this rank may keep, batch].
    Tensor slot;
    // [batch, 1, the call's tokens, slots].
    Tensor mask;
  };

  const Addressing& AddressingFor(int64_t layer);
  // The rows' positions. Fails the run if a ring of `period` positions no
  // longer has the keys that one of them would see.
  Tensor CheckedPositions(int64_t window, int64_t period);
  Tensor FromAllRanks(const Tensor& x);
  // The lane's keys or values, and any scales.
  std::vector<Tensor> CacheOf(int64_t layer, const char* which);
  // Of the tokens that this rank may keep.
  Tensor KeptRows(const Tensor& x);
  void Store(const std::vector<Tensor>& keys, const std::vector<Tensor>& values,
             const Tensor& k, const Tensor& v, const Tensor& slots);
  Tensor MergeRanks(const Tensor& y, const Tensor& log_sum_exp);

  Pass& pass_;
  Tensor positions_;
  Tensor lengths_;
  bool prefills_;
  // Which of the call's tokens this rank keeps, and whether the row has each.
  Tensor kept_;
  Tensor present_;
  // By the window that the cache keeps, and the one that queries see.
  std::map<std::pair<int64_t, int64_t>, Addressing> by_window_;
};

}  // namespace memplan::hf
