#include "planner/transform/recompute/recompute.h"

#include <algorithm>
#include <utility>

#include "llvm/ADT/STLExtras.h"
#include "planner/analysis/footprint.h"
#include "planner/transform/recompute/sweep.h"
#include "schema/limits.h"

namespace memplan {
namespace recompute {
namespace {

// The search for the lowest peak stops within this part of it, or after so many
// sweeps.
constexpr int64_t kPeakPrecision = 512;
constexpr int kMaxSweeps = 16;
// A sweep, and the search, give up beyond these, which keeps them near-linear.
constexpr int64_t kSearchWorkPerStage = 1200;
constexpr int64_t kLeastSearchWork = 20'000'000;
constexpr int64_t kSweepWorkPerStage = 1000;
constexpr int64_t kLeastSweepWork = 1'000'000;
// The timeline can be off where a step in place changes a layout, or in a
// region. A result that misses the goal by that is tried with a lower one.
constexpr int kMaxAims = 3;

// One for each entry point.
using Timelines = std::vector<Timeline>;

int64_t PeakOfAll(const Timelines& timelines) {
  int64_t peak = 0;
  for (const Timeline& timeline : timelines) {
    peak = std::max(peak, timeline.Peak());
  }
  return peak;
}

// As Relieve, with the arithmetic shared between the entry points.
int64_t RelieveAll(Timelines& timelines, int64_t target, double max_flops) {
  for (Timeline& timeline : timelines) {
    const int64_t reached =
        Relieve(timeline, target, max_flops,
                kLeastSweepWork + kSweepWorkPerStage * timeline.size());
    if (reached > target) return reached;
    max_flops -= timeline.added_flops();
  }
  return target;
}

Timelines ChooseRepeats(const Timelines& given, int64_t goal,
                        double max_flops) {
  int64_t low = goal;
  for (const Timeline& timeline : given) low = std::max(low, timeline.Floor());
  Timelines best = given;
  int64_t high = PeakOfAll(best);
  int64_t target = low;
  int64_t work_left = kLeastSearchWork;
  for (const Timeline& timeline : given) {
    work_left += kSearchWorkPerStage * timeline.size();
  }
  for (int sweep = 0; sweep < kMaxSweeps && low < high && work_left > 0;
       ++sweep) {
    Timelines tried = given;
    const int64_t reached = RelieveAll(tried, target, max_flops);
    for (const Timeline& timeline : tried) work_left -= timeline.work();
    if (reached <= target) {
      best = std::move(tried);
      high = PeakOfAll(best);
    } else {
      low = target + 1;
    }
    if (high - low < high / kPeakPrecision) break;
    // Where a sweep got stuck is often just what can be reached.
    const int64_t middle = low + (high - low) / 2;
    target =
        reached > target && sweep % 2 == 0 ? std::min(reached, middle) : middle;
  }
  for (Timeline& timeline : best) HoldWhatFits(timeline, std::max(high, goal));
  return best;
}

// Writes the repeats of a timeline into its entry point.
class RepeatWriter {
 public:
  RepeatWriter(const Timeline& timeline, Rewritten& result)
      : timeline_(timeline), result_(result) {}

  std::vector<Node> Write(const std::vector<Node>& given) {
    const std::vector<Stage>& stages = timeline_.recipes().stages;
    std::vector<Node> nodes;
    for (uint32_t i = 0; i < stages.size(); ++i) {
      const llvm::ArrayRef<StorageId> remade = timeline_.RemadeBefore(i);
      for (const StorageId id : remade) latest_[id] = AddTwin(id);
      for (const uint32_t repeat : timeline_.RepeatsBefore(i)) {
        nodes.push_back(Repeated(given[stages[repeat].begin], remade));
      }
      if (!remade.empty()) result_.sites.push_back(nodes.back().origin);
      for (uint32_t k = stages[i].begin; k < stages[i].end; ++k) {
        for (Operand& operand : nodes.emplace_back(given[k]).operands) {
          Rename(latest_, operand);
        }
      }
    }
    return nodes;
  }

 private:
  StorageId AddTwin(StorageId id) {
    const Storage& first = result_.graph.storage(id);
    return AddRelatedTensor(result_.graph, id, ".recomputed", first.dtype,
                            first.shape)
        .storage;
  }

  // Results that nobody asked for go to spare storages: without them a backend
  // might choose another kernel, which rounds differently.
  Node Repeated(Node node, llvm::ArrayRef<StorageId> remade) {
    Renaming spares;
    for (size_t i = 0; i < node.operands.size(); ++i) {
      Operand& operand = node.operands[i];
      const StorageId id = operand.tensor.storage;
      if (IsRunningStatistic(node, i)) {
        operand = {};
      } else if (Writes(operand.access) && !llvm::is_contained(remade, id)) {
        const auto [spare, is_new] = spares.try_emplace(id);
        if (is_new) spare->second = AddTwin(id);
        operand.tensor.storage = spare->second;
      } else {
        Rename(latest_, operand);
      }
    }
    return node;
  }

  const Timeline& timeline_;
  Rewritten& result_;
  Renaming latest_;
};

Rewritten WithRepeats(const Graph& graph, const Timelines& timelines) {
  Rewritten result{graph};
  for (size_t i = 0; i < timelines.size(); ++i) {
    result.graph.entry_points[i].nodes =
        RepeatWriter(timelines[i], result).Write(graph.entry_points[i].nodes);
  }
  return result;
}

// Beyond this, sums of sizes might overflow, and the graph is refused later.
bool HasSummableSizes(const Graph& graph, int64_t alignment) {
  __int128 total = 0;
  for (const Storage& storage : graph.storages) {
    total += __int128{storage.size_bytes()} + alignment;
  }
  return total <= kMaxBytes;
}

}  // namespace
}  // namespace recompute

Rewritten Recompute(Graph graph, const Goal& goal, double max_added_flops) {
  using namespace recompute;
  int64_t peak = PeakBytes(graph, goal.alignment);
  if (peak <= goal.bytes || !HasSummableSizes(graph, goal.alignment)) {
    return {std::move(graph)};
  }
  std::vector<Recipes> recipes;
  for (const EntryPoint& entry : graph.entry_points) {
    recipes.push_back(FindRecipes(graph, entry, goal.alignment));
  }
  Timelines given;
  int64_t aim = goal.bytes;
  for (size_t i = 0; i < recipes.size(); ++i) {
    given.emplace_back(graph, graph.entry_points[i], recipes[i],
                       goal.alignment);
  }

  std::optional<Rewritten> best;
  for (int attempt = 0; attempt < kMaxAims; ++attempt) {
    const Timelines chosen = ChooseRepeats(given, aim, max_added_flops);
    const int64_t expected = PeakOfAll(chosen);
    if (expected >= PeakOfAll(given)) break;
    Rewritten result = WithRepeats(graph, chosen);
    const int64_t reached = PeakBytes(result.graph, goal.alignment);
    if (reached < peak) {
      best = std::move(result);
      peak = reached;
    }
    if (reached <= goal.bytes || expected > aim) break;
    aim = expected - (reached - goal.bytes);
  }
  return best ? std::move(*best) : Rewritten{std::move(graph)};
}

}  // namespace memplan
