// A choice of what to compute again, with the bytes live under that choice.
//
// Each stage may be preceded by repeats of earlier ones, in their first order,
// which make some storages anew. A storage is visited wherever a stage or a
// repeat names it, and held from one visit to the next unless that makes it:
//
//   stage   0    1    2    3    4    5    6
//   x       M----v----v              M----v      M makes x, v visits it
//
// So a repeat lengthens the life of each input that is not made along with it,
// and what is made once serves all later visits.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "llvm/ADT/ArrayRef.h"
#include "planner/placement/live_profile.h"
#include "planner/transform/recompute/recipes.h"

namespace memplan::recompute {

struct Visit {
  uint32_t stage = 0;
  // The stage itself and the recipes that need the storage there.
  uint32_t users = 0;
  bool makes = false;
};

// The visits of a storage on either side of the moment before a stage. Either
// may be null. They are valid until the timeline changes.
struct Around {
  const Visit* before = nullptr;
  const Visit* from = nullptr;

  bool held() const { return before && from && !from->makes; }
};

class Timeline {
 public:
  struct Change {
    StorageId storage{};
    Visit was;
  };

  // With nothing repeated. Borrows `recipes`.
  Timeline(const Graph& graph, const EntryPoint& entry, const Recipes& recipes,
           int64_t alignment);

  const Recipes& recipes() const { return *recipes_; }
  uint32_t size() const { return blocks_.size(); }
  double added_flops() const { return added_flops_; }
  // Grows with the time spent on this timeline.
  int64_t work() const { return work_; }

  // The most bytes live in these stages and the repeats before each.
  int64_t Peak(uint32_t begin, uint32_t end) const {
    return levels_.Peak({begin, end});
  }
  int64_t Peak() const { return Peak(0, size()); }

  // No choice gets below this.
  int64_t Floor() const;

  Around VisitsAround(StorageId id, uint32_t stage) const;
  // The gap in which the storage is held over `stage` without being used.
  std::optional<Around> IdleOver(StorageId id, uint32_t stage) const;

  llvm::ArrayRef<StorageId> RemadeBefore(uint32_t stage) const {
    return blocks_[stage].remade;
  }
  llvm::ArrayRef<uint32_t> RepeatsBefore(uint32_t stage) const {
    return blocks_[stage].repeats;
  }

  // Makes the storage at one of its visits, where its recipe must work.
  void Remake(StorageId id, uint32_t stage);
  // The reverse. What was made for its sake alone goes too, or is put off until
  // its next visit.
  void Hold(StorageId id, uint32_t stage);
  // Brings the figures up to date after the two above.
  void Settle();

  llvm::ArrayRef<Change> changes() const { return changes_; }
  void KeepChanges() { changes_.clear(); }
  void RevertChanges();

 private:
  struct Block {
    llvm::SmallVector<StorageId, 0> remade;
    llvm::SmallVector<uint32_t, 0> repeats;
    // The peak of the storages visited here.
    int64_t bytes = 0;
    double flops = 0;
    // Not above 0: a region does not hold all that it names at once.
    int64_t correction = 0;
    bool stale = false;
  };

  // Where in a block a storage is first and last named.
  struct Span {
    int64_t block_stamp = -1;
    uint32_t first = 0;
    uint32_t last = 0;
    bool arrives = false;
    bool stays = false;
  };

  void AddFirstVisits(const EntryPoint& entry);
  Visit VisitAt(StorageId id, uint32_t stage) const;
  // Without users it is removed.
  void Put(StorageId id, Visit visit);
  void PutRevertibly(StorageId id, Visit visit);
  void MarkStale(uint32_t stage);
  int64_t MeasureBlock(uint32_t stage);

  const Recipes* recipes_;
  std::vector<StorageId> inputs_;
  // By storage, in order. The caller visits what it keeps at stage size().
  std::vector<llvm::SmallVector<Visit, 3>> visits_;
  std::vector<Block> blocks_;
  LiveProfile levels_;
  double added_flops_ = 0;
  int64_t work_ = 0;
  std::vector<uint32_t> stale_;
  std::vector<Change> changes_;
  // By storage, for MeasureBlock.
  std::vector<Span> spans_;
};

}  // namespace memplan::recompute
