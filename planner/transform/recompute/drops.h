// The best way to stop holding one storage over one stage.
#pragma once

#include <cstdint>
#include <vector>

#include "planner/transform/recompute/timeline.h"

namespace memplan::recompute {

enum class Reuse : uint8_t {
  // Inputs that exist or are made after the stage are held for the drop's sake.
  kFreely,
  // There is no room for that, so each input that is not there counts in full.
  kSparingly,
};

struct Drop {
  // The storage's next visit, before which it is made.
  uint32_t stage = 0;
  // The storage, then the inputs made along with it, each after a reader.
  llvm::SmallVector<StorageId, 8> remade;
  // Those of them that were made later, and are now held until then.
  llvm::SmallVector<StorageId, 4> advanced;
  // For each byte of excess that it removes.
  double price = 0;
};

class DropFinder {
 public:
  // Borrows the timeline, and follows its changes.
  explicit DropFinder(const Timeline& timeline)
      : timeline_(timeline), is_missed_(timeline.recipes().recipes.size()) {}

  // Nothing if the storage is not idle over `crowded`, cannot be made again, or
  // needs as many bytes held for that. Bytes below `target` are worth nothing.
  std::optional<Drop> Find(StorageId id, uint32_t crowded, int64_t target,
                           Reuse reuse);

  // The inputs that the last search missed. Its answer holds until the visits
  // of one of them change, or `crowded` passes one.
  llvm::ArrayRef<StorageId> missed() const { return missed_; }

 private:
  // An input that must be held longer, unless it is made too.
  struct Missing {
    StorageId id{};
    int64_t bytes = 0;
    // Its part of them, if the other readers of the input are dropped as well.
    double share = 0;
    bool made_later = false;
    bool can_make = false;
  };

  void Include(StorageId id, Drop& drop);
  void Require(StorageId id, uint32_t stage);
  int IdleReaders(StorageId id) const;

  const Timeline& timeline_;
  uint32_t crowded_ = 0;
  Reuse reuse_ = Reuse::kFreely;
  std::vector<Missing> missing_;
  std::vector<StorageId> missed_;
  // By storage.
  std::vector<bool> is_missed_;
};

// Leaves the timeline settled, with its changes neither kept nor reverted.
void ApplyDrop(const Drop& drop, Timeline& timeline);

}  // namespace memplan::recompute
