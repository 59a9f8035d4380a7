#include "planner/analysis/lifetimes.h"

#include <algorithm>
#include <utility>

#include "llvm/ADT/StringSet.h"
#include "planner/analysis/ordering.h"
#include "planner/analysis/usage.h"
#include "schema/error.h"
#include "schema/limits.h"

namespace memplan {
namespace {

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
