// What streaming a run of consecutive nodes would take, in memory and time.
#pragma once

#include <map>

#include "planner/analysis/lifetimes.h"
#include "planner/analysis/ordering.h"
#include "planner/analysis/step_times.h"
#include "planner/analysis/use_lists.h"
#include "planner/transform/stream/pipeline.h"
#include "schema/targets.h"

namespace memplan::stream {

struct PipelineCost {
  int64_t buffer_bytes = 0;
  double delay = 0;
};

// Nodes [begin, end), and what they do with storages.
struct RowStretch {
  uint32_t begin = 0;
  uint32_t end = 0;
  std::vector<StorageId> inner;
  // Of the storages that are live during it, less the inner ones.
  int64_t whole_bytes = 0;
  std::optional<Takeover> takeover;
  // The powers of two to try.
  int64_t thinnest = 1;
  int64_t thickest = 1;
  // By thickness and by whether the takeover is made.
  std::map<std::pair<int64_t, bool>, PipelineCost> costs;

  PipelineSpec Spec(int64_t thickness, bool takes_over) const {
    return {begin,     end,  inner,
            thickness, true, takes_over ? takeover : std::nullopt};
  }
};

// Of one entry point. It borrows the graph, and remembers its answers. Time is
// counted in flops.
class RowStretches {
 public:
  RowStretches(const Graph& graph, const EntryPoint& entry, int64_t alignment,
               const StepCosts& costs);

  uint32_t size() const { return entry_.nodes.size(); }
  double total_time() const { return total_time_; }

  // Rounded up, and 0 outside the arena.
  int64_t BytesOf(StorageId id) const;
  // One past the storage's last node, or past the end if the caller reads it.
  int64_t EndOf(StorageId id) const;
  // Live just before the node, or after the last.
  int64_t waiting_bytes(uint32_t node) const { return waiting_bytes_[node]; }
  bool CanStream(uint32_t node) const;

  // All of the nodes must be ones that CanStream.
  RowStretch& Describe(uint32_t begin, uint32_t end);
  // Once its work has run out, one that it has not tried takes all memory.
  PipelineCost CostOf(RowStretch& stretch, int64_t thickness, bool takes_over);
  // About as much or less, and much quicker to find.
  PipelineCost LeastCostOf(const RowStretch& stretch, int64_t thickness) const;

 private:
  std::optional<Takeover> FindTakeover(const RowStretch& stretch,
                                       llvm::ArrayRef<StorageId> dying,
                                       llvm::ArrayRef<StorageId> born) const;
  double DelayOf(const Pipeline& pipeline) const;

  const Graph& graph_;
  const EntryPoint& entry_;
  int64_t alignment_;
  StepCosts costs_;
  Rows rows_;
  UseLists uses_;
  std::vector<Nesting> nesting_;
  std::vector<Usage> usages_;
  std::vector<int64_t> waiting_bytes_;
  // By node.
  std::vector<StepTiming> timings_;
  double total_time_ = 0;
  int64_t turns_tried_ = 0;
  std::map<std::pair<uint32_t, uint32_t>, RowStretch> described_;
};

}  // namespace memplan::stream
