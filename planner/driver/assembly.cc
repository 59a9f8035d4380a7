#include "planner/driver/assembly.h"

#include <bit>
#include <utility>

#include "llvm/ADT/STLExtras.h"
#include "planner/analysis/counts.h"
#include "planner/analysis/lifetimes.h"
#include "planner/driver/option_table.h"
#include "planner/emit/rounds.h"
#include "profiler/verify/verify.h"
#include "runtime/session/names.h"
#include "schema/limits.h"
#include "schema/support/error.h"

namespace memplan {
namespace {

// The rewrites saw one round. Their share of the arithmetic stays as it is.
void CountEveryRound(const Graph& graph, const Repeat& repeat,
                     ArenaLayout& layout) {
  Graph round{.variables = graph.variables};
  llvm::append_range(round.entry_points.emplace_back().nodes,
                     std::span(graph.entry_points[0].nodes)
                         .first(repeat.end)
                         .subspan(repeat.begin));
  const double growth = 1 + static_cast<double>(repeat.rounds - 1) *
                                CountFlops(round) / CountFlops(graph);
  layout.flops *= growth;
  for (fb::RewriteT& rewrite : layout.rewrites) rewrite.added_flops *= growth;
}

}  // namespace

llvm::Expected<int64_t> ResolveAlignment(const PlanOptions& options,
                                         int64_t by_default) {
  const int64_t alignment = options.alignment.value_or(by_default);
  if (alignment < 1 || alignment > kMaxAlignment ||
      !std::has_single_bit(static_cast<uint64_t>(alignment))) {
    return BadInput("the alignment must be a power of two up to 2^30, not {0}",
                    alignment);
  }
  return alignment;
}

fb::OptionsT Record(PlanOptions options, std::span<const DimBinding> dims) {
  options.dims.assign(dims.begin(), dims.end());
  options.target.reset();
  return RecordOptions(options);
}

llvm::Expected<Planned> Check(std::vector<std::byte> bytes, WeightsFile weights,
                              std::vector<ArenaLayout> layouts) {
  auto owned = std::make_unique<const std::vector<std::byte>>(std::move(bytes));
  Plan plan;
  MEMPLAN_RETURN_IF_ERROR(ToError(Plan::Load(*owned, plan)));
  // Pools that are known to be too small are a verdict, not a fault.
  const bool overflows = llvm::any_of(layouts, [](const ArenaLayout& layout) {
    return layout.placement.overflows;
  });
  return Planned{std::move(owned), plan,
                 overflows ? VerifyPlacement(plan) : Verify(plan),
                 std::move(weights), std::move(layouts)};
}

llvm::Expected<LayoutTask> TaskFor(const Graph& graph, int64_t alignment) {
  MEMPLAN_ASSIGN_OR_RETURN(ArenaProblem found, FindLifetimes(graph, alignment));
  LayoutTask task{std::move(found.problem), std::move(found.storages)};
  task.uses = CountUses(graph, task.storages);
  task.stored = LayOutStored(graph, alignment);
  return task;
}

llvm::Expected<Planned> Assemble(const Job& job, int64_t alignment,
                                 fb::OptionsT options, WeightsFile weights,
                                 std::vector<ArenaLayout> layouts,
                                 std::span<const ParkedNodes> parked) {
  std::vector<std::byte> bytes;
  {
    PlanWriter writer(alignment, std::move(options), weights);
    for (size_t i = 0; i < layouts.size(); ++i) {
      std::optional<Graph> restored;
      if (!parked.empty() && parked[i].size() > 0) {
        parked[i].Restore(restored.emplace(job.programs[i]));
      }
      const Graph& graph = restored ? *restored : job.programs[i];
      if (const std::optional<Repeat> repeat = FindRepeat(graph)) {
        if (!Rounds(graph, *repeat).follow_on()) {
          return llvm::createStringError(std::errc::not_supported,
                                         "its rewritten steps do not repeat");
        }
        CountEveryRound(graph, *repeat, layouts[i]);
      }
      writer.AddGraph(graph, layouts[i]);
    }
    bytes = writer.Finish(job);
  }
  return Check(std::move(bytes), std::move(weights), std::move(layouts));
}

}  // namespace memplan
