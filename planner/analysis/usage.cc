#include "planner/analysis/usage.h"

#include <utility>

#include "llvm/ADT/STLExtras.h"
#include "planner/placement/problem.h"

namespace memplan {
namespace {

struct Loop {
  Lifetime nodes;
  VariableId variable{};
};

// Outermost first.
using Loops = llvm::SmallVector<Loop, 0>;

// The loops around each node. A loop's own kLoop and kEnd are outside it.
std::vector<Loops> EnclosingLoops(const std::vector<Node>& nodes) {
  std::vector<Loops> around(nodes.size() + 1);
  std::vector<int64_t> open;
  for (int64_t end = 0; end < std::ssize(nodes); ++end) {
    const Op op = nodes[end].op;
    if (OpensRegion(op)) open.push_back(end);
    if (op != Op::kEnd) continue;
    const int64_t begin = open.back();
    open.pop_back();
    if (nodes[begin].op != Op::kLoop) continue;
    const Loop loop{{begin, end + 1},
                    static_cast<VariableId>(nodes[begin].attributes.variable)};
    for (int64_t i = begin + 1; i < end; ++i) {
      around[i].insert(around[i].begin(), loop);
    }
  }
  return around;
}

class UsageFinder {
 public:
  UsageFinder(const Graph& graph, const EntryPoint& entry)
      : entry_(entry),
        around_(EnclosingLoops(entry.nodes)),
        usages_(graph.storages.size()) {}

  std::vector<Usage> Find() {
    for (const Port& input : entry_.inputs) Touch(input.operand.tensor, 0);
    for (int64_t i = 0; i < std::ssize(entry_.nodes); ++i) {
      for (const Operand& operand : entry_.nodes[i].operands) {
        if (operand.present()) Touch(operand.tensor, i);
      }
    }
    for (const Port& input : entry_.inputs) {
      if (CallerKeeps(input)) KeepToEnd(input.operand);
    }
    for (const Port& output : entry_.outputs) KeepToEnd(output.operand);
    // Backwards, so that a possible view of a possible view reaches the base.
    for (size_t i = entry_.nodes.size(); i-- > 0;) {
      ExtendPossibleBases(entry_.nodes[i]);
    }
    for (Usage& usage : usages_) {
      if (usage.first) SpanCrossedLoops(usage);
    }
    return std::move(usages_);
  }

 private:
  Usage& UsageOf(const Tensor& x) { return usages_[Index(x.storage)]; }

  void Touch(const Tensor& tensor, int64_t position) {
    // A view that moves with a loop's index ties the iterations together.
    Lifetime when{position, position + 1};
    for (const Loop& loop : llvm::reverse(around_[position])) {
      for (const Term& term : tensor.terms) {
        if (term.variable == loop.variable) when = loop.nodes;
      }
    }
    const size_t stream =
        entry_.nodes.empty() ? 0 : entry_.nodes[position].stream;
    Usage& usage = UsageOf(tensor);
    if (!usage.first || when.begin < *usage.first) {
      usage.first = when.begin;
      usage.first_stream = stream;
    }
    usage.UseUntil(stream, when.end);
    usage.widest_element_bytes =
        std::max(usage.widest_element_bytes, ElementBytes(tensor.dtype));
  }

  void KeepToEnd(const Operand& operand) {
    if (operand.present()) Touch(operand.tensor, Duration(entry_) - 1);
  }

  void ExtendPossibleBases(const Node& node) {
    Usage of_results;
    for (const Operand& result : node.operands) {
      if (!result.may_alias || result.access != Access::kWrite) continue;
      Absorb(UsageOf(result.tensor), of_results);
    }
    for (const Operand& base : node.operands) {
      if (base.may_alias && Reads(base.access)) {
        Absorb(of_results, UsageOf(base.tensor));
      }
    }
  }

  static void Absorb(const Usage& from, Usage& into) {
    for (size_t stream = 0; stream < from.ends.size(); ++stream) {
      into.UseUntil(stream, from.ends[stream]);
    }
  }

  // What is used both inside and outside a loop must survive all of it.
  void SpanCrossedLoops(Usage& usage) const {
    const int64_t last_end = usage.end();
    for (const Loop& loop : llvm::reverse(around_[*usage.first])) {
      if (last_end >= loop.nodes.end) usage.first = loop.nodes.begin;
    }
    for (int64_t& end : usage.ends) {
      if (end == 0) continue;
      for (const Loop& loop : llvm::reverse(around_[end - 1])) {
        if (*usage.first <= loop.nodes.begin) end = loop.nodes.end;
      }
    }
  }

  const EntryPoint& entry_;
  std::vector<Loops> around_;
  std::vector<Usage> usages_;
};

}  // namespace

std::vector<Usage> FindUsages(const Graph& graph, const EntryPoint& entry) {
  return UsageFinder(graph, entry).Find();
}

}  // namespace memplan
