#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "planner/ir/graph.h"

namespace memplan {

// An operand of a node.
struct Use {
  uint32_t node = 0;
  uint32_t operand = 0;
  Access access = Access::kAbsent;
};

// Where the nodes of one entry point name each storage. It describes the graph
// as it was when this was made, and borrows nothing.
class UseLists {
 public:
  UseLists(const Graph& graph, const EntryPoint& entry);

  // In order of nodes, then of operands.
  std::span<const Use> of(StorageId id) const;

  bool IsInput(StorageId id) const { return facts_[Index(id)].input; }

  // Its bytes matter after the last node: it is an output, an input that the
  // caller keeps, or outside the arena.
  bool Escapes(StorageId id) const { return facts_[Index(id)].escapes; }

  // An opaque node's result might be a view of it, or it of that node's input,
  // so it may have uses that are not listed.
  bool MayAlias(StorageId id) const { return facts_[Index(id)].may_alias; }

  // Nothing but the listed uses can see it.
  bool IsPrivate(StorageId id) const {
    return !IsInput(id) && !Escapes(id) && !MayAlias(id);
  }

  // If the storage has a single value: the one use that writes it, which is the
  // first and covers all of it. Never for an input, nor outside the arena.
  std::optional<Use> Definition(StorageId id) const {
    return facts_[Index(id)].definition;
  }

  // Whether a node of [begin, end) writes it, or a storage that might be it.
  bool IsWrittenIn(StorageId id, uint32_t begin, uint32_t end) const;

 private:
  struct Facts {
    // Into `uses_`.
    uint32_t begin = 0;
    uint32_t count = 0;
    bool input = false;
    bool escapes = false;
    bool may_alias = false;
    std::optional<Use> definition;
    // The nodes that write it, in order.
    llvm::SmallVector<uint32_t, 2> writers;
  };

  void ListUses(const std::vector<Node>& nodes);

  std::vector<Facts> facts_;
  std::vector<Use> uses_;
  // The nodes that change a storage which may have an alias, in order.
  std::vector<uint32_t> alias_writers_;
};

}  // namespace memplan
