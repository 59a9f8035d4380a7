// Folds the steps that compute from weights alone.
#include <algorithm>
#include <map>

#include "llvm/ADT/IntEqClasses.h"
#include "llvm/ADT/STLExtras.h"
#include "planner/build/views.h"
#include "planner/ops/ops.h"
#include "planner/transform/speed/derived_weights.h"
#include "planner/transform/speed/handoffs.h"
#include "planner/transform/speed/speed.h"

namespace memplan::speed {
namespace {

// The constant steps of an entry point, in groups that their values connect.
// A slice, a lookup or an expansion may follow the size of an input, and so is
// none of them: plans of several sizes keep one set of weights.
class ConstantGroups {
 public:
  ConstantGroups(const Graph& graph, const EntryPoint& entry,
                 const WeightDeriver& deriver)
      : graph_(graph),
        nodes_(entry.nodes),
        uses_(graph, entry),
        deriver_(deriver),
        constant_(entry.nodes.size()) {}

  std::map<unsigned, std::vector<uint32_t>> Find() {
    llvm::IntEqClasses classes(nodes_.size());
    for (uint32_t i = 0; i < nodes_.size(); ++i) {
      constant_[i] = IsConstantStep(nodes_[i]);
      for (const Operand& x : nodes_[i].operands) {
        if (!constant_[i] || !Reads(x.access)) continue;
        if (const auto made = uses_.Definition(x.tensor.storage)) {
          classes.join(i, made->node);
        }
      }
    }
    std::map<unsigned, std::vector<uint32_t>> groups;
    for (uint32_t i = 0; i < nodes_.size(); ++i) {
      if (constant_[i]) groups[classes.findLeader(i)].push_back(i);
    }
    return groups;
  }

 private:
  bool IsWholeConstant(const Tensor& x) const {
    const std::optional<Use> made = uses_.Definition(x.storage);
    return (made ? constant_[made->node] : deriver_.IsConstant(x)) &&
           CoversStorage(graph_, Compact(x));
  }

  bool IsConstantStep(const Node& node) const {
    const OpRules& rules = RulesOf(node.op);
    if (KindOf(node.op) != OpKind::kPure || rules.sparse_operand ||
        rules.is_assertion != nullptr || HasEmptyOperand(node)) {
      return false;
    }
    int64_t most_read = 0;
    int64_t most_written = 0;
    for (const Operand& operand : node.operands) {
      if (!operand.present()) continue;
      const Tensor& x = operand.tensor;
      const bool reads = operand.access == Access::kRead;
      if (reads ? !IsWholeConstant(x)
                : !uses_.IsPrivate(x.storage) || !uses_.Definition(x.storage)) {
        return false;
      }
      int64_t& most = reads ? most_read : most_written;
      most = std::max(most, DistinctCount(x));
    }
    return most_written <= most_read;
  }

  const Graph& graph_;
  const std::vector<Node>& nodes_;
  const UseLists uses_;
  const WeightDeriver& deriver_;
  std::vector<bool> constant_;
};

// Whether the values that other steps read fit in place of the weights that no
// other step reads.
bool FreesEnough(const Graph& graph, llvm::ArrayRef<Node> steps,
                 const std::vector<int64_t>& counts) {
  std::map<StorageId, int64_t> inside;
  for (const Node& step : steps) {
    for (const Operand& x : step.operands) {
      if (x.present()) ++inside[x.tensor.storage];
    }
  }
  std::vector<int64_t> added;
  std::vector<int64_t> freed;
  for (const auto& [id, count] : inside) {
    const Storage& storage = graph.storage(id);
    const bool shared = count < counts[Index(id)];
    const bool stored = storage.space == Space::kWeight;
    if (stored && !shared) freed.push_back(storage.size_bytes());
    if (!stored && shared) added.push_back(storage.size_bytes());
  }
  return FitsInPlaceOf(added, freed);
}

// Makes literals of an elementwise step's numbers, which an activation can hold
// and a fusion can match. False if it has none. A number that only this step
// reads may be a trained one, and stays a weight unless it is a bound.
bool InlineNumbers(Node& node, const std::vector<int64_t>& counts,
                   WeightDeriver& deriver) {
  if (node.op != Op::kElementwise || !IsFloat(node.attributes.compute) ||
      HasEmptyOperand(node))
    return false;
  std::vector<fb::Literal>& literals = node.attributes.literals;
  const size_t known = literals.size();
  const size_t arity = Arity(node.attributes.function);
  // A step keeps at least one input.
  for (size_t slot = 0, input = 0; slot < arity && node.operands.size() > 2;
       ++slot) {
    if (std::ranges::count(literals, slot, &fb::Literal::slot) > 0) continue;
    const Tensor& x = node.tensor(input);
    const bool is_fixed =
        counts[Index(x.storage)] > 1 ||
        (node.attributes.function == Function::kClamp && slot > 0);
    if (const std::optional<double> number =
            is_fixed ? deriver.TakeNumber(x) : std::nullopt) {
      literals.emplace_back(0, *number, slot);
      node.operands.erase(node.operands.begin() + static_cast<int64_t>(input));
    } else {
      ++input;
    }
  }
  std::ranges::sort(literals, {}, &fb::Literal::slot);
  return literals.size() > known;
}

}  // namespace
}  // namespace memplan::speed

namespace memplan {

Rewritten FoldConstants(Graph graph) {
  std::vector<OriginId> sites;
  speed::WeightDeriver deriver(graph);
  const std::vector<int64_t> counts = speed::CountOperands(graph);
  for (EntryPoint& entry : graph.entry_points) {
    std::vector<bool> folded(entry.nodes.size());
    for (const auto& [leader, members] :
         speed::ConstantGroups(graph, entry, deriver).Find()) {
      std::vector<Node> steps;
      for (const uint32_t i : members) steps.push_back(entry.nodes[i]);
      if (!speed::FreesEnough(graph, steps, counts)) continue;
      deriver.Fold(steps);
      for (const uint32_t i : members) folded[i] = true;
      sites.push_back(steps.back().origin);
    }
    speed::EraseNodes(entry.nodes, folded);
    for (Node& node : entry.nodes) {
      if (graph.weights_hold_literals &&
          speed::InlineNumbers(node, counts, deriver))
        sites.push_back(node.origin);
    }
  }
  deriver.Finish();
  return {std::move(graph), std::move(sites)};
}

}  // namespace memplan
