// Writes out the rounds of a graph's repeated stretch, one at a time.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "llvm/ADT/DenseMap.h"
#include "llvm/ADT/STLFunctionalExtras.h"
#include "planner/ir/repeats.h"

namespace memplan {

// Borrows the graph, whose versions must be numbered.
class Rounds {
 public:
  Rounds(const Graph& graph, const Repeat& repeat);

  // Whether a round leaves its values where the next looks for them. A rewrite
  // can undo that, and nothing below may then be used.
  bool follow_on() const { return follow_on_; }

  // The storages of the later rounds, which are numbered on from the graph's.
  // Each has the size and the place of its original.
  void ForEachCopy(
      llvm::function_ref<void(StorageId original, const std::string& name)>
          visit) const;

  // All the entry point's nodes, in runs that split no region.
  void ForEachRun(
      llvm::function_ref<void(const std::vector<Node>&)> visit) const;

  // An operand that follows the stretch, as it is after the last round.
  Operand AfterAll(Operand operand) const;

 private:
  void FindStorages();
  void FindEvents();
  void CheckTerms();
  void MoveToRound(Node& node, int64_t round) const;

  const Graph& graph_;
  const std::vector<Node>& nodes_;
  Repeat repeat_;
  bool follow_on_ = true;
  // Those that only the stretch uses, and each one's place among them.
  std::vector<StorageId> own_storages_;
  llvm::DenseMap<uint32_t, uint32_t> storage_places_;
  llvm::DenseMap<uint32_t, uint32_t> event_places_;
  uint32_t event_count_ = 0;
  // By storage: how many versions a round adds to one that all rounds share.
  std::vector<uint32_t> version_steps_;
};

}  // namespace memplan
