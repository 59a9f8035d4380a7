#include "planner/analysis/use_lists.h"

#include <algorithm>

#include "planner/analysis/lifetimes.h"

namespace memplan {

UseLists::UseLists(const Graph& graph, const EntryPoint& entry)
    : facts_(graph.storages.size()) {
  ListUses(entry.nodes);
  for (const Port& input : entry.inputs) {
    facts_[Index(input.operand.tensor.storage)].input = true;
  }
  for (const Tensor* x : KeptByCaller(entry)) {
    facts_[Index(x->storage)].escapes = true;
  }
  for (size_t i = 0; i < facts_.size(); ++i) {
    Facts& facts = facts_[i];
    const bool stored = graph.storages[i].space != Space::kArena;
    facts.escapes |= stored;
    const std::span<const Use> uses = of(static_cast<StorageId>(i));
    for (const Use& use : uses) {
      if (!Writes(use.access)) continue;
      facts.writers.push_back(use.node);
      const Operand& operand = entry.nodes[use.node].operands[use.operand];
      // Making a possible view changes nothing.
      const bool makes_view = operand.may_alias && use.access == Access::kWrite;
      if (facts.may_alias && !makes_view) alias_writers_.push_back(use.node);
    }
    if (stored || facts.input || facts.writers.size() != 1 ||
        uses[0].access != Access::kWrite) {
      continue;
    }
    const Node& first = entry.nodes[uses[0].node];
    if (CoversStorage(graph, first.operands[uses[0].operand].tensor)) {
      facts.definition = uses[0];
    }
  }
  std::ranges::sort(alias_writers_);
}

void UseLists::ListUses(const std::vector<Node>& nodes) {
  for (const Node& node : nodes) {
    for (const Operand& operand : node.operands) {
      if (operand.present()) ++facts_[Index(operand.tensor.storage)].count;
    }
  }
  uint32_t total = 0;
  for (Facts& facts : facts_) {
    facts.begin = total;
    total += facts.count;
    facts.count = 0;
  }
  uses_.resize(total);
  for (uint32_t node = 0; node < nodes.size(); ++node) {
    for (uint32_t i = 0; i < nodes[node].operands.size(); ++i) {
      const Operand& operand = nodes[node].operands[i];
      if (!operand.present()) continue;
      Facts& facts = facts_[Index(operand.tensor.storage)];
      uses_[facts.begin + facts.count++] = {node, i, operand.access};
      facts.may_alias |= operand.may_alias;
    }
  }
}

std::span<const Use> UseLists::of(StorageId id) const {
  const Facts& facts = facts_[Index(id)];
  return std::span(uses_).subspan(facts.begin, facts.count);
}

bool UseLists::IsWrittenIn(StorageId id, uint32_t begin, uint32_t end) const {
  const auto any_within = [&](llvm::ArrayRef<uint32_t> nodes) {
    const uint32_t* const first = std::ranges::lower_bound(nodes, begin);
    return first != nodes.end() && *first < end;
  };
  return any_within(facts_[Index(id)].writers) ||
         (MayAlias(id) && any_within(alias_writers_));
}

}  // namespace memplan
