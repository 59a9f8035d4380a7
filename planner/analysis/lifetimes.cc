#include "planner/analysis/lifetimes.h"

#include <algorithm>
#include <utility>

#include "llvm/ADT/StringSet.h"
#include "planner/analysis/happens_before.h"
#include "schema/error.h"
#include "schema/limits.h"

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
    if (op == Op::kLoop || op == Op::kIf) open.push_back(end);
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

// When one storage is used within one entry point.
struct Usage {
  std::optional<int64_t> first;
  size_t first_stream = 0;
  // By stream: one past the last use, or 0 for none.
  llvm::SmallVector<int64_t, 2> ends;
  int64_t widest_element_bytes = 1;

  void UseUntil(size_t stream, int64_t end) {
    if (ends.size() <= stream) ends.resize(stream + 1);
    ends[stream] = std::max(ends[stream], end);
  }
  int64_t end() const { return *std::ranges::max_element(ends); }
};

class UsageFinder {
 public:
  UsageFinder(const Graph& graph, const EntryPoint& entry)
      : entry_(entry),
        around_(EnclosingLoops(entry.nodes)),
        usages_(graph.storages.size()) {}

  // Even without nodes, inputs and outputs need a moment to exist in.
  int64_t duration() const {
    return std::max<int64_t>(std::ssize(entry_.nodes), 1);
  }

  std::vector<Usage> Find() {
    for (const Port& input : entry_.inputs) Touch(input.operand.tensor, 0);
    for (int64_t i = 0; i < std::ssize(entry_.nodes); ++i) {
      for (const Operand& operand : entry_.nodes[i].operands) {
        if (operand.present()) Touch(operand.tensor, i);
      }
    }
    for (const Port& input : entry_.inputs) {
      if (Reads(input.operand.access)) KeepToEnd(input.operand);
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
    if (operand.present()) Touch(operand.tensor, duration() - 1);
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
      int64_t free_from = 0;
      for (size_t source = 0; source < usage->ends.size(); ++source) {
        if (usage->ends[source] == 0) continue;
        free_from =
            std::max(free_from,
                     order.FirstAfter(source, usage->ends[source] - 1, stream));
      }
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
    UsageFinder finder(graph, entry);
    const std::vector<Usage> usages = finder.Find();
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
    start += finder.duration();
  }
  return result;
}

}  // namespace memplan
