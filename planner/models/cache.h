// The key-value cache, and attention through it.
//
// Context-parallel ranks deal a row's positions out in turn, so that all hold
// as much at every length. Each attends to its own with all the call's queries.
// The cache of a layer with a sliding window, or with chunked attention, is a
// ring just long enough for what a query sees and one call of prefill.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <tuple>
#include <vector>

#include "llvm/ADT/ArrayRef.h"
#include "planner/build/builder.h"

namespace memplan::models {

class DecoderBuilder;

struct KeyValueCache {
  int64_t heads = 0;
  int64_t head_size = 0;
  // How many of a row's last tokens it keeps. 0 is all.
  int64_t window = 0;

  // The keys of the call's rows, then as many tensors of values. Each is one
  // tensor unless the cache is quantised.
  std::vector<Tensor> Tensors(DecoderBuilder& build, int64_t layer) const;
};

// Of latent attention: one key a token for all heads, so every tensor-parallel
// rank has all of it. A key's first features are also its value.
struct LatentCache {
  int64_t width = 0;
  // Of the keys that the layer's indexer scores. 0 if it has none.
  int64_t index_width = 0;

  // Each is one tensor unless the cache is quantised.
  std::vector<Tensor> Latents(DecoderBuilder& build, int64_t layer) const;
  std::vector<Tensor> IndexKeys(DecoderBuilder& build, int64_t layer) const;
  std::vector<Tensor> Tensors(DecoderBuilder& build, int64_t layer) const;
};

// Zeros the slots of the first `lengths` positions of the call's one row, and
// perhaps a few more.
void ClearPositions(DecoderBuilder& build, const Tensor& lengths);

// How queries weigh the keys up to their own.
struct Scores {
  double scale = 1;
  // How many of those keys a query sees. 0 is all.
  int64_t window = 0;
  // Whether the sequence is instead cut into chunks of `window` tokens, and a
  // query sees the keys of its own.
  bool chunked = false;
  // See AttentionOp.
  double soft_cap = 0;
  // [heads]. One more score for each head, which has no value.
  std::optional<Tensor> sinks;
  // The earlier layer whose keys and values stand in for this one's.
  std::optional<int64_t> source;
  // [batch, 1, tokens, keys]: the only keys that each query sees. Not with
  // context parallelism, a window or sinks.
  std::optional<Tensor> selected;
};

// Causal attention, through the layer's cache if the call has caches,
// and else as a node for ExpandRings. All are [tokens, batch, heads, features].
Tensor Attend(DecoderBuilder& build, int64_t layer, const Builder::Qkv& qkv,
              const Scores& scores);

// How one call of prefill or decode reads and writes the caches. Borrows the
// builder.
class CacheAccess {
 public:
  // The call's inputs, each [batch].
  CacheAccess(DecoderBuilder& build, Tensor positions, Tensor lengths,
              bool prefills);

  // Zeros the rows that start a request, unless the caller has. A mask alone
  // would not do: zero times an infinity that the last request left is NaN.
  void ClearNewRows();

  bool prefills() const { return prefills_; }

  // Stores the keys and values in the layer's cache, and attends to those
  // there.
  Tensor Attend(int64_t layer, const Builder::Qkv& qkv, const Scores& scores);

  // Stores keys[tokens, batch, 1, features] in a cache that keeps all tokens.
  // Gives [batch, 1, tokens, slots]: which of its keys each token may see.
  Tensor Append(int64_t layer, const std::vector<Tensor>& cache,
                const Tensor& keys);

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

  const Addressing& AddressingFor(int64_t layer, int64_t kept,
                                  const Scores& scores);
  // The rows' positions. Fails the run if a ring of `period` positions no
  // longer has the keys that one of them would see.
  Tensor CheckedPositions(int64_t window, int64_t period);
  Tensor FromAllRanks(const Tensor& x);
  // Of the tokens that this rank may keep.
  Tensor KeptRows(const Tensor& x);
  // `cache` has as many tensors for each of `rows`, which are one or two.
  void Store(const std::vector<Tensor>& cache, llvm::ArrayRef<Tensor> rows,
             const Tensor& slots);
  Tensor MergeRanks(const Tensor& y, const Tensor& log_sum_exp,
                    const OptionalTensor& sinks);

  DecoderBuilder& build_;
  Tensor positions_;
  Tensor lengths_;
  bool prefills_;
  // Which of the call's tokens this rank keeps, and whether the row has each.
  Tensor kept_;
  Tensor present_;
  // By the window that the cache keeps, the one that queries see, and whether
  // that is a chunk.
  std::map<std::tuple<int64_t, int64_t, bool>, Addressing> by_window_;
};

}  // namespace memplan::models
