// The order in which consecutive nodes take turns at a few rows each, and the
// line buffers that this leaves of the images between them.
#pragma once

#include "llvm/ADT/DenseMap.h"
#include "planner/transform/stream/rows.h"

namespace memplan::stream {

// A result of one plane, whose finished rows move to where the used rows of an
// input's first plane lay. No node of the stretch reads the result or writes
// the input.
struct Takeover {
  StorageId result{};
  StorageId input{};
};

struct PipelineSpec {
  // The nodes.
  uint32_t begin = 0;
  uint32_t end = 0;
  // The storages that no other node uses.
  llvm::ArrayRef<StorageId> inner;
  // The units in a turn, but for a node's first and last.
  int64_t thickness = 1;
  // Or else a node that writes inner storages does just what is needed of it.
  bool all_alike = true;
  std::optional<Takeover> takeover;
};

// Rows are made on demand, each once, and kept until their last reader has
// passed them. Rows above all that their readers still need are skipped.
class Pipeline {
 public:
  struct Buffer {
    StorageId storage{};
    int64_t height = 0;
    // It is read soon after each write and then holds nothing, so others can
    // have its bytes in between.
    bool transient = true;
  };

  // A turn's use of a buffer, which must then hold `rows`.
  struct Hold {
    uint32_t buffer = 0;
    RowRange rows;
    // Where the rows that were written before this turn end.
    int64_t written = 0;
    // The image's row that lies first in the buffer, before and during the
    // turn.
    int64_t old_top = 0;
    int64_t top = 0;

    // Those that slide up before the turn.
    int64_t kept_rows() const {
      return top == old_top ? 0 : std::max<int64_t>(written - top, 0);
    }
  };

  struct Turn {
    // Without one, `units` are rows of the takeover's result that move.
    std::optional<uint32_t> node;
    RowRange units;
    llvm::SmallVector<Hold, 3> holds;
    // A transient buffer holds rows for a later turn.
    bool continues = false;
  };

  Pipeline(const Rows& rows, const PipelineSpec& spec);

  const PipelineSpec& spec() const { return spec_; }
  // One for each inner storage, and then one for a takeover's result.
  const std::vector<Buffer>& buffers() const { return buffers_; }
  const std::vector<Turn>& turns() const { return turns_; }

  // The most that the buffers take at once.
  int64_t PeakBytes(int64_t alignment) const;

 private:
  // A node's pass down a storage.
  struct User {
    uint32_t node = 0;
    const Pass* pass = nullptr;
  };

  struct Shared {
    llvm::SmallVector<User, 4> users;
    std::optional<uint32_t> buffer;
    bool inner = false;
    int64_t written = 0;
    // The turn that last wrote its buffer.
    size_t filled_at = 0;
  };

  // A transient buffer's rows exist over the turns [first, last].
  struct Episode {
    uint32_t buffer = 0;
    size_t first = 0;
    size_t last = 0;
  };

  int64_t& Done(uint32_t node) { return done_[node - spec_.begin]; }
  Shared& SharedOf(StorageId id);
  std::optional<int64_t> NextRow(const User& user);
  // The first row that those of its users for which `counts` holds still need.
  int64_t FirstNeeded(StorageId id, bool (*counts)(Access));
  bool IsInner(uint32_t node);
  void SkipUnread(uint32_t node);
  void Advance(uint32_t node, int64_t until);
  void TakeTurn(uint32_t node, RowRange units);
  void AddHold(StorageId id, RowRange rows, bool writes);
  void MoveFinishedRows();
  void SettleBuffers();

  const Rows& rows_;
  PipelineSpec spec_;
  std::vector<int64_t> done_;
  llvm::SmallDenseMap<uint32_t, Shared, 16> shared_;
  std::vector<Buffer> buffers_;
  std::vector<Turn> turns_;
  std::vector<Episode> episodes_;
  // Of the takeover's result.
  int64_t moved_rows_ = 0;
};

}  // namespace memplan::stream
