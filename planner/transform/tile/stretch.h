// Consecutive nodes, of which some run in one loop, a slice at a time, and the
// others wholly before or after it.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <vector>

#include "planner/analysis/ordering.h"
#include "planner/analysis/use_lists.h"
#include "planner/transform/tile/slicing.h"

namespace memplan {

// What is asked again and again about one entry point. Borrows the graph.
struct TilingFacts {
  // A stretch has at most `longest` nodes.
  TilingFacts(const Graph& graph, const EntryPoint& entry, int64_t alignment,
              int64_t longest);

  int64_t ArenaBytes(StorageId id) const { return arena_bytes[Index(id)]; }

  const Graph& graph;
  const EntryPoint& entry;
  int64_t alignment;
  UseLists uses;
  // By storage: rounded up, and 0 outside the arena.
  std::vector<int64_t> arena_bytes;
  // By storage: whether more than one stream uses it.
  std::vector<bool> crosses_streams;
  // The rest are by node.
  std::vector<std::vector<TileAxis>> axes;
  std::vector<llvm::SmallVector<StorageId, 2>> overwritable;
  std::vector<Nesting> nesting = FindNesting(entry.nodes);
  // No node may move across it.
  std::vector<bool> fixed;
  // Live just before it. The last entry is for after the last node.
  std::vector<int64_t> waiting_bytes;
  // No stretches bring the peak below this.
  int64_t floor_bytes = 0;
};

// Grows from its last node towards the start, since a reader decides how the
// storage that it reads must be cut.
class Stretch {
 public:
  // In the order in which they run.
  enum class Role : uint8_t { kBefore, kInside, kAfter };

  struct Member {
    Role role = Role::kBefore;
    // Of a node inside.
    Slicing slicing;
    // For each operand that is present, its place in `touched`.
    llvm::SmallVector<uint16_t, 6> touched;
  };

  // How the nodes of one role use a storage.
  struct Usage {
    bool used = false;
    bool written = false;

    bool ConflictsWith(Access access) const {
      return written || (used && Writes(access));
    }
  };

  struct Touched {
    StorageId storage{};
    std::array<Usage, 3> by_role;
    // That of all the uses inside, if they have one.
    std::optional<int64_t> period;
    // Its value begins in this stretch if that reaches back to this node.
    std::optional<uint32_t> birth;
    // Neither a later node nor the caller needs it.
    bool unused_later = false;

    const Usage& usage(Role role) const {
      return by_role[static_cast<size_t>(role)];
    }
  };

  // Nothing if the node cannot be sliced along that axis.
  static std::optional<Stretch> From(const TilingFacts& facts, uint32_t last,
                                     const TileAxis& axis);

  // Takes the node before the first. False once that is of no use.
  bool Grow();

  const TilingFacts& facts() const { return *facts_; }
  uint32_t begin() const { return end_ - members_.size(); }
  uint32_t end() const { return end_; }
  const Member& member(uint32_t node) const {
    return members_[end_ - 1 - node];
  }
  const std::vector<Touched>& touched() const { return touched_; }
  // What the slices share out: it divides the units of every node inside.
  int64_t units() const { return units_; }

  // No earlier node, nor the caller, has given it a value.
  bool IsBornHere(const Touched& x) const { return x.birth >= begin(); }
  // No later node, nor the caller, needs it.
  bool DiesHere(const Touched& x) const {
    // Inside a region, an older value may serve another iteration or arm.
    return x.unused_later &&
           (!facts_->nesting[end_ - 1].opener || IsBornHere(x));
  }
  // Only one slice of it need exist at a time.
  bool IsSliceOnly(const Touched& x) const {
    return x.period && x.unused_later && IsBornHere(x) &&
           !x.usage(Role::kBefore).used && !x.usage(Role::kAfter).used;
  }

 private:
  Stretch(const TilingFacts& facts, uint32_t end) : facts_(&facts), end_(end) {}

  const Node& next() const { return facts_->entry.nodes[begin() - 1]; }
  const Touched* Find(StorageId id) const;
  Touched Describe(StorageId id) const;
  bool NextConflictsWith(Role role) const;
  bool CanSliceNext(Slicing slicing) const;
  std::optional<Slicing> SliceNext() const;
  bool IsNextWorth(Slicing slicing) const;
  void Take(Role role, Slicing slicing = {});

  const TilingFacts* facts_;
  uint32_t end_;
  // The last node first.
  std::vector<Member> members_;
  std::vector<Touched> touched_;
  int64_t units_ = 0;
};

// A result that takes the place of a value which the loop uses up, slice by
// slice.
struct TileAlias {
  StorageId result{};
  StorageId source{};
};

std::vector<TileAlias> FindTileAliases(const Stretch& stretch);

// What a stretch would need, in memory and time, for any size of slice.
struct StretchCost {
  // The most that is live before and after the loop.
  int64_t outside_bytes = 0;
  // Live throughout the loop.
  int64_t whole_bytes = 0;
  // The peak of the storages that shrink with the slice, were it everything.
  int64_t sliced_bytes = 0;
  int64_t units = 1;
  // More would leave kernels waiting for memory.
  int64_t efficient_slices = 1;
  // What each slice adds to the time, as bytes that it reads again.
  double overhead_bytes = 0;

  // With slices of `count` units. Leaves out their rounding to the alignment.
  int64_t PeakBytes(int64_t count) const;
};

StretchCost CostOf(const Stretch& stretch);

}  // namespace memplan
