#include "planner/analysis/lifetimes.h"

#include <algorithm>
#include <utility>

#include "llvm/ADT/StringSet.h"
#include "planner/analysis/ordering.h"
#include "planner/placement/problem.h"
#include "schema/limits.h"
#include "schema/support/error.h"

namespace memplan {
namespace {

class UsageFinder {
 public:
  UsageFinder(const Graph& graph, const EntryPoint& entry)
      : entry_(entry),
        nesting_(FindNesting(entry.nodes)),
        usages_(graph.storages.size()) {}

  std::vector<Usage> Find() {
    for (const Port& input : entry_.inputs) Touch(input.operand.tensor, 0);
    for (int64_t i = 0; i < std::ssize(entry_.nodes); ++i) {
      for (const Operand& operand : entry_.nodes[i].operands) {
        if (operand.present()) Touch(operand.tensor, i);
      }
    }
    for (const Tensor* x : KeptByCaller(entry_)) {
      Touch(*x, Duration(entry_) - 1);
    }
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

  // Innermost first. A loop's own kLoop and kEnd are outside it.
  llvm::SmallVector<Lifetime, 2> LoopsAround(int64_t position) const {
    llvm::SmallVector<Lifetime, 2> loops;
    if (nesting_.empty()) return loops;
    for (auto at = nesting_[position].opener; at; at = nesting_[*at].opener) {
      const int64_t end = nesting_[*at + 1].body.end;
      if (entry_.nodes[*at].op == Op::kLoop && position != end) {
        loops.push_back({*at, end + 1});
      }
    }
    return loops;
  }

  void Touch(const Tensor& tensor, int64_t position) {
    // A view that moves with a loop's index ties the iterations together.
    Lifetime when{position, position + 1};
    for (const Lifetime loop : LoopsAround(position)) {
      const uint32_t index = entry_.nodes[loop.begin].attributes.variable;
      for (const Term& term : tensor.terms) {
        if (Index(term.variable) == index) when = loop;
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
    for (const Lifetime loop : LoopsAround(*usage.first)) {
      if (last_end >= loop.end) usage.first = loop.begin;
    }
    for (int64_t& end : usage.ends) {
      if (end == 0) continue;
      for (const Lifetime loop : LoopsAround(end - 1)) {
        if (*usage.first <= loop.begin) end = loop.end;
      }
    }
  }

  const EntryPoint& entry_;
  std::vector<Nesting> nesting_;
  std::vector<Usage> usages_;
};

using Placed = std::pair<BufferId, const Usage*>;

// Pairs of buffers where the second is born after the first has died in the
// order of the list, but on a stream that has not waited for that.
void AddStreamConflicts(const HappensBefore& order,
                        const std::vector<Placed>& buffers,
                        std::vector<Conflict>& conflicts) {
  using Birth = std::pair<int64_t, BufferId>;
  std::vector<std::vector<Birth>> births(order.stream_count());
  for (const auto& [id, usage] : buffers) {
    births[usage->first_stream].emplace_back(*usage->first, id);
  }
  for (size_t stream = 0; stream < births.size(); ++stream) {
    std::ranges::sort(births[stream]);
    for (const auto& [id, usage] : buffers) {
      const int64_t free_from = order.FirstAfter(usage->ends, stream);
      for (auto birth = std::ranges::lower_bound(births[stream], usage->end(),
                                                 {}, &Birth::first);
           birth != births[stream].end() && birth->first < free_from; ++birth) {
        conflicts.push_back({id, birth->second});
      }
    }
  }
}

// A buffer list's ids must differ, and a model's names need not.
std::string UniqueName(const std::string& name, size_t number,
                       llvm::StringSet<>& taken) {
  std::string unique = name;
  while (unique.empty() || !taken.insert(unique).second) {
    unique += "#" + std::to_string(number);
  }
  return unique;
}

}  // namespace

std::vector<const Tensor*> KeptByCaller(const EntryPoint& entry) {
  std::vector<const Tensor*> kept;
  for (const Port& input : entry.inputs) {
    if (Reads(input.operand.access) ||
        input.policy != InputPolicy::kOverwrite) {
      kept.push_back(&input.operand.tensor);
    }
  }
  for (const Port& output : entry.outputs) {
    if (output.operand.present()) kept.push_back(&output.operand.tensor);
  }
  return kept;
}

std::vector<Usage> FindUsages(const Graph& graph, const EntryPoint& entry) {
  return UsageFinder(graph, entry).Find();
}

llvm::Expected<ArenaProblem> FindLifetimes(const Graph& graph,
                                           int64_t alignment) {
  int64_t total_bytes = 0;
  for (const Storage& storage : graph.storages) {
    total_bytes += RoundUp(storage.size_bytes(), alignment) + alignment;
    if (total_bytes > kMaxBytes) {
      return BadInput("the sizes overflow at '{0}': together they pass 2^60",
                      storage.name);
    }
  }

  ArenaProblem result;
  llvm::StringSet<> names;
  int64_t start = 0;
  for (const EntryPoint& entry : graph.entry_points) {
    const std::vector<Usage> usages = FindUsages(graph, entry);
    std::vector<Placed> placed;
    for (size_t i = 0; i < usages.size(); ++i) {
      const Storage& storage = graph.storages[i];
      const Usage& usage = usages[i];
      if (storage.space != Space::kArena || !usage.first) continue;
      placed.emplace_back(static_cast<BufferId>(result.storages.size()),
                          &usage);
      result.storages.push_back(static_cast<StorageId>(i));
      result.problem.buffers.push_back(
          {.name = UniqueName(storage.name, i, names),
           .live = {start + *usage.first, start + usage.end()},
           .size_bytes = RoundUp(storage.size_bytes(), alignment),
           .alignment = std::max(alignment, usage.widest_element_bytes)});
    }
    AddStreamConflicts(HappensBefore(entry.nodes), placed,
                       result.problem.conflicts);
    start += Duration(entry);
  }
  return result;
}

}  // namespace memplan
