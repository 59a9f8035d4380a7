// Removes a copy by keeping its two sides in one storage.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <optional>
#include <set>
#include <utility>
#include <vector>

#include "llvm/ADT/ArrayRef.h"
#include "planner/analysis/footprint.h"
#include "planner/analysis/ordering.h"
#include "planner/placement/live_profile.h"
#include "planner/transform/rewrite.h"

namespace memplan {

enum class Merge : uint8_t {
  // The readers of a copy's result view its source.
  kIntoSource,
  // The users of a copy's source use the place that it is copied to.
  kIntoDestination,
  // The readers of a fill's result view one element.
  kIntoScalar,
};

// Whether the node gives its second operand the very values of its first.
bool IsPlainCopy(const Node& node);

// Edits one entry point. Nodes keep their positions until Finish.
class Merger {
 public:
  // No merge may change what is live at a `frozen` position.
  Merger(Graph& graph, EntryPoint& entry, int64_t alignment,
         const std::set<int64_t>& frozen);

  const std::vector<Node>& nodes() const { return nodes_; }
  const Graph& graph() const { return graph_; }
  bool IsRemoved(uint32_t node) const { return removed_[node]; }
  Lifetime LifeOf(uint32_t node, size_t operand) const;

  // Merges at those nodes where it is safe and does not raise the peak among
  // the nodes that it affects. Some merges pay only together, as those of one
  // split do, so it tries all, then fewer from the front, then one at a time.
  void Try(Merge merge, llvm::ArrayRef<uint32_t> candidates);

  // Erases the removed nodes and the copies of a value onto itself. Returns the
  // old positions of the others.
  std::vector<int64_t> Finish(std::vector<OriginId>& sites);

 private:
  // A node and one of its operands.
  using Slot = std::pair<uint32_t, uint32_t>;

  struct Tracked {
    Lifetime life;
    // 0 outside the arena.
    int64_t bytes = 0;
    // As UseLists has them. No merge changes these.
    bool input = false;
    bool escapes = false;
    bool may_alias = false;
    // Nothing if several use it.
    std::optional<uint8_t> stream;
    // Both may hold removed nodes. An update is among the writes.
    std::set<Slot> reads;
    std::set<Slot> writes;
  };

  struct Counted {
    InPlaceAlias step;
    int64_t bytes = 0;
  };

  // Element p of `from` is to be kept at element p of `to`.
  struct Move {
    Tensor from;
    Tensor to;
  };

  Tracked& Of(const Tensor& x) { return tracked_[Index(x.storage)]; }
  const Tracked& Of(const Tensor& x) const {
    return tracked_[Index(x.storage)];
  }
  Operand& At(Slot slot) const {
    return nodes_[slot.first].operands[slot.second];
  }

  bool TryTogether(Merge merge, llvm::ArrayRef<uint32_t> candidates);
  void RestoreAliases(InPlaceAlias step, int64_t most_bytes);
  bool IsFrozen(Lifetime nodes) const;
  bool CanVacate(const Tensor& x, uint32_t node) const;
  bool CanHost(const Move& move, uint32_t node, bool written) const;
  std::optional<Move> MoveFor(Merge merge, uint32_t node);
  bool Make(const Move& move, uint32_t node);
  Tensor NewScalarFor(uint32_t fill);
  bool MayTouch(const std::set<Slot>& slots, Lifetime when,
                const Tensor& x) const;
  bool Redirect(const Move& move, uint32_t node);
  void Account(const Move& move);
  void RecheckAlias(int64_t position, bool same_strides);
  void AddLive(Lifetime nodes, int64_t bytes);
  void RollBack(size_t mark);

  template <typename T>
  void Set(T& place, T value) {
    undo_.push_back([&place, old = std::exchange(place, std::move(value))] {
      place = old;
    });
  }

  Graph& graph_;
  std::vector<Node>& nodes_;
  int64_t alignment_;
  const std::set<int64_t>& frozen_;
  const std::vector<Nesting> nesting_;
  // By storage. A deque, since `undo_` points into it while it grows.
  std::deque<Tracked> tracked_;
  // By node: those that `live_` counts on. A merge adds none.
  std::vector<std::optional<Counted>> aliases_;
  // Those that the merges being tried have ended.
  std::vector<InPlaceAlias> lost_;
  LiveProfile live_;
  std::vector<bool> removed_;
  std::vector<uint32_t> merged_at_;
  std::vector<std::function<void()>> undo_;
};

// Runs `choose` on each entry point, and makes sure that no peak rose.
Rewritten MergeStorages(Graph graph, int64_t alignment,
                        llvm::function_ref<void(Merger&)> choose);

}  // namespace memplan
