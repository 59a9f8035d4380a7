#include <algorithm>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "llvm/ADT/DenseMap.h"
#include "llvm/ADT/STLExtras.h"
#include "planner/analysis/footprint.h"
#include "planner/analysis/lifetimes.h"
#include "planner/analysis/use_lists.h"
#include "planner/transform/schedule/schedule.h"
#include "planner/transform/schedule/task_order.h"
#include "schema/limits.h"

namespace memplan {
namespace {

// The nodes of one task.
struct NodeRange {
  uint32_t begin = 0;
  uint32_t end = 0;
};

// An entry point as it was given.
struct GivenOrder {
  const Graph& graph;
  const EntryPoint& entry;
  int64_t alignment = 1;
  UseLists uses{graph, entry};
  std::vector<Usage> usages = FindUsages(graph, entry);
  std::vector<int64_t> live_bytes = LiveBytes(graph, entry, alignment);
};

// Turns consecutive ranges into tasks, with one value for each storage named.
class TaskMaker {
 public:
  TaskMaker(const GivenOrder& given, std::span<const NodeRange> ranges)
      : given_(given), ranges_(ranges), tasks_(ranges.size()) {
    for (uint32_t id = 0; id < ranges.size(); ++id) Describe(id);
    for (uint32_t id = 0; id < ranges.size(); ++id) {
      auto& before = tasks_[id].predecessors;
      std::ranges::sort(before);
      before.erase(std::unique(before.begin(), before.end()), before.end());
      for (const uint32_t other : before) {
        tasks_[other].successors.push_back(id);
      }
    }
  }

  const std::vector<Task>& tasks() const { return tasks_; }
  size_t value_count() const { return values_.size(); }

 private:
  // The tasks that a later access to something must follow.
  struct Hazards {
    std::optional<uint32_t> writer;
    llvm::SmallVector<uint32_t, 2> readers;
  };

  struct Value {
    uint32_t number = 0;
    std::optional<uint32_t> last_user;
    Hazards hazards;
  };

  void Follow(Hazards& hazards, uint32_t id, bool writes) {
    const auto after = [&](uint32_t other) {
      if (other != id) tasks_[id].predecessors.push_back(other);
    };
    if (hazards.writer) after(*hazards.writer);
    if (writes) {
      llvm::for_each(hazards.readers, after);
      hazards = {id};
    } else {
      hazards.readers.push_back(id);
    }
  }

  void Describe(uint32_t id) {
    const auto [begin, end] = ranges_[id];
    if (end - begin > 1) {
      const auto live = std::span(given_.live_bytes).first(end).subspan(begin);
      tasks_[id].scratch_bytes = std::ranges::max(live) - live.front();
      overwritable_.clear();
    } else {
      overwritable_ =
          Overwritable(given_.graph, given_.entry, given_.uses, begin);
    }
    for (uint32_t at = begin; at < end; ++at) {
      const Node& node = given_.entry.nodes[at];
      if (HasEffects(node.op)) Follow(side_effects_, id, /*writes=*/true);
      for (const Operand& operand : node.operands) {
        if (operand.present()) Name(id, at, operand);
      }
    }
  }

  void Name(uint32_t id, uint32_t at, const Operand& operand) {
    const StorageId storage = operand.tensor.storage;
    const Value fresh{static_cast<uint32_t>(values_.size())};
    Value& value = values_.try_emplace(Index(storage), fresh).first->second;
    const bool stored = given_.graph.storage(storage).space != Space::kArena;
    const bool creates = !stored && !given_.uses.IsInput(storage) &&
                         given_.uses.of(storage).front().node == at;
    Follow(value.hazards, id, Writes(operand.access));
    if (given_.uses.MayAlias(storage)) {
      Follow(aliases_, id, Writes(operand.access) && !creates);
    }
    if (!stored && value.last_user != id) Count(id, storage, value);
    value.last_user = id;
  }

  void Count(uint32_t id, StorageId storage, const Value& value) {
    const auto [begin, end] = ranges_[id];
    const Usage& usage = given_.usages[Index(storage)];
    const bool born = *usage.first >= begin && !given_.uses.IsInput(storage);
    const bool dies =
        usage.end() <= ranges_.back().end && !given_.uses.Escapes(storage);
    // What stays inside a region is part of its scratch.
    if (*usage.first > begin && dies && usage.end() < end) return;

    Task& task = tasks_[id];
    const int64_t bytes =
        RoundUp(given_.graph.storage(storage).size_bytes(), given_.alignment);
    if (born) task.allocated_bytes += bytes;
    if (*usage.first > begin) {
      task.scratch_bytes = std::max<int64_t>(task.scratch_bytes - bytes, 0);
    }
    if (!dies) return;
    task.holds.push_back(
        {value.number, bytes, llvm::is_contained(overwritable_, storage)});
    if (!value.last_user) HoldForAliases(storage, {value.number, bytes});
  }

  // A possible view keeps its base alive without naming it.
  void HoldForAliases(StorageId storage, Hold hold) {
    const int64_t last = given_.usages[Index(storage)].end() - 1;
    const auto holder =
        std::ranges::upper_bound(ranges_, last, {}, &NodeRange::end);
    if (given_.uses.of(storage).back().node < holder->begin) {
      tasks_[holder - ranges_.begin()].holds.push_back(hold);
    }
  }

  const GivenOrder& given_;
  std::span<const NodeRange> ranges_;
  std::vector<Task> tasks_;
  llvm::DenseMap<uint32_t, Value> values_;
  // Of the task being described.
  llvm::SmallVector<StorageId, 2> overwritable_;
  // Any storage that may have an alias is taken to be any other that may.
  Hazards aliases_;
  Hazards side_effects_;
};

// Lists the positions of the given nodes in their new order.
class Sequencer {
 public:
  explicit Sequencer(const GivenOrder& given)
      : given_(given), nodes_(given.entry.nodes) {
    AppendAll(0, nodes_.size());
  }

  const std::vector<uint32_t>& positions() const { return positions_; }
  // The first node of each stretch that changed.
  const std::vector<OriginId>& sites() const { return sites_; }

 private:
  uint32_t EndOfTask(uint32_t at) const {
    int depth = 0;
    do {
      const Op op = nodes_[at++].op;
      if (OpensRegion(op)) ++depth;
      if (op == Op::kEnd) --depth;
    } while (depth > 0);
    return at;
  }

  // Streams run side by side, so their order in the list would save nothing.
  void AppendAll(uint32_t begin, uint32_t end) {
    std::vector<NodeRange> run;
    for (uint32_t at = begin; at < end;) {
      const Op op = nodes_[at].op;
      const bool fixed = IsControl(op) && op != Op::kLoop && op != Op::kIf;
      if (fixed || (at > begin && nodes_[at].stream != nodes_[at - 1].stream)) {
        AppendRun(std::exchange(run, {}));
      }
      if (fixed) {
        positions_.push_back(at++);
      } else {
        run.push_back({at, EndOfTask(at)});
        at = run.back().end;
      }
    }
    AppendRun(run);
  }

  void AppendRun(const std::vector<NodeRange>& run) {
    const TaskMaker maker(given_, run);
    TaskOrder order(maker.tasks(), maker.value_count());
    LowerPeaks(order);
    uint32_t settled = 0;
    for (uint32_t at = 0; at < run.size(); ++at) {
      const uint32_t id = order.ids()[at];
      const auto [begin, end] = run[id];
      if (id != at && settled == at) sites_.push_back(nodes_[begin].origin);
      settled = std::max(settled, id + 1);
      positions_.push_back(begin);
      if (end - begin > 1) AppendAll(begin + 1, end);
    }
  }

  const GivenOrder& given_;
  const std::vector<Node>& nodes_;
  std::vector<uint32_t> positions_;
  std::vector<OriginId> sites_;
};

}  // namespace

Rewritten Reorder(Graph graph, int64_t alignment) {
  std::vector<OriginId> sites;
  for (EntryPoint& entry : graph.entry_points) {
    const GivenOrder given{graph, entry, alignment};
    const Sequencer sequencer(given);
    if (sequencer.sites().empty()) continue;
    std::vector<Node> other(entry.nodes.size());
    const auto exchange_nodes = [&] {
      for (size_t i = 0; i < other.size(); ++i) {
        std::swap(other[i], entry.nodes[sequencer.positions()[i]]);
      }
    };
    exchange_nodes();
    entry.nodes.swap(other);
    // Tasks only estimate branches, aliases and results that change layout.
    if (std::ranges::max(LiveBytes(graph, entry, alignment)) <=
        std::ranges::max(given.live_bytes)) {
      llvm::append_range(sites, sequencer.sites());
    } else {
      entry.nodes.swap(other);
      exchange_nodes();
    }
  }
  return {std::move(graph), std::move(sites)};
}

}  // namespace memplan
