#include <utility>

#include "planner/analysis/ordering.h"
#include "planner/analysis/use_lists.h"
#include "planner/ops/ops.h"
#include "planner/transform/simplify/simplify.h"

namespace memplan {
namespace {

// A write is needed if a needed step may read any of its storage afterwards.
class Need {
 public:
  Need(const Graph& graph, const EntryPoint& entry)
      : nodes_(entry.nodes),
        uses_(graph, entry),
        nesting_(FindNesting(entry.nodes)),
        needed_(entry.nodes.size()),
        settled_(graph.storages.size()) {
    for (uint32_t i = 0; i < nodes_.size(); ++i) {
      const Op op = nodes_[i].op;
      const auto asserts = RulesOf(op).is_assertion;
      if (HasEffects(op) || IsEvent(op) ||
          (asserts != nullptr && asserts(nodes_[i]))) {
        Keep(i);
      }
    }
    for (size_t i = 0; i < graph.storages.size(); ++i) {
      const auto id = static_cast<StorageId>(i);
      if (uses_.Escapes(id) || uses_.MayAlias(id)) {
        KeepWriters(id, std::ssize(nodes_));
      }
    }
    while (!pending_.empty()) {
      const uint32_t node = pending_.back();
      pending_.pop_back();
      KeepSources(node);
    }
  }

  bool OfNode(uint32_t node) const {
    const Op op = nodes_[node].op;
    const bool closes = op == Op::kElse || op == Op::kEnd;
    return needed_[closes ? *nesting_[node].opener : node];
  }

  bool OfResult(uint32_t node, StorageId id) const {
    const size_t settled = settled_[Index(id)];
    return settled > 0 && node <= uses_.of(id)[settled - 1].node;
  }

 private:
  void Keep(uint32_t node) {
    if (!needed_[node]) pending_.push_back(node);
    needed_[node] = true;
  }

  void KeepWriters(StorageId id, int64_t end) {
    const std::span<const Use> uses = uses_.of(id);
    for (size_t& i = settled_[Index(id)]; i < uses.size() && uses[i].node < end;
         ++i) {
      if (Writes(uses[i].access)) Keep(uses[i].node);
    }
  }

  void KeepSources(uint32_t node) {
    for (const Operand& operand : nodes_[node].operands) {
      if (Reads(operand.access)) {
        KeepWriters(operand.tensor.storage, nesting_[node].horizon);
      }
    }
    if (const auto around = nesting_[node].opener) Keep(*around);
  }

  const std::vector<Node>& nodes_;
  const UseLists uses_;
  const std::vector<Nesting> nesting_;
  std::vector<bool> needed_;
  // By storage: how many of its uses precede a needed read.
  std::vector<size_t> settled_;
  std::vector<uint32_t> pending_;
};

bool DropUnreadResults(const Need& need, uint32_t position, Node& node) {
  bool dropped = false;
  for (size_t i = 0; i < node.operands.size(); ++i) {
    Operand& result = node.operands[i];
    if (result.access == Access::kWrite &&
        RuleOf(node.op, i).Has(OperandRule::kOptional) &&
        !need.OfResult(position, result.tensor.storage)) {
      result = {};
      dropped = true;
    }
  }
  return dropped;
}

}  // namespace

Rewritten RemoveDeadCode(Graph graph) {
  std::vector<OriginId> sites;
  for (EntryPoint& entry : graph.entry_points) {
    const Need need(graph, entry);
    std::vector<Node> kept;
    kept.reserve(entry.nodes.size());
    for (uint32_t i = 0; i < entry.nodes.size(); ++i) {
      Node& node = entry.nodes[i];
      const bool needed = need.OfNode(i);
      if (needed ? DropUnreadResults(need, i, node) : !IsControl(node.op)) {
        sites.push_back(node.origin);
      }
      if (needed) kept.push_back(std::move(node));
    }
    entry.nodes = std::move(kept);
  }
  return {std::move(graph), std::move(sites)};
}

}  // namespace memplan
