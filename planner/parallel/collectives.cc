#include "planner/parallel/collectives.h"

#include <utility>
#include <vector>

#include "planner/analysis/use_lists.h"

namespace memplan {
namespace {

void NestEntry(const Graph& graph, EntryPoint& entry, const Mesh& mesh) {
  const UseLists uses(graph, entry);
  std::vector<bool> taken(graph.storages.size());
  for (uint32_t at = 0; at < entry.nodes.size(); ++at) {
    const Node& node = entry.nodes[at];
    const bool gathers = node.op == Op::kAllGather;
    if (!gathers && node.op != Op::kReduceScatter) continue;
    Tensor part = node.tensor(CollectiveOp::kX);
    Tensor whole = node.tensor(CollectiveOp::kY);
    if (!gathers) std::swap(part, whole);
    const auto is_free = [&](const Tensor& x) {
      return !taken[Index(x.storage)] && uses.IsPrivate(x.storage) &&
             CoversStorage(graph, x);
    };
    if (!is_free(part) || !is_free(whole)) continue;
    const std::span<const Use> of_part = uses.of(part.storage);
    const std::span<const Use> of_whole = uses.of(whole.storage);
    const std::span<const Use> before = gathers ? of_part : of_whole;
    const std::span<const Use> after = gathers ? of_whole : of_part;
    if (before.back().node != at || after.front().node != at ||
        of_part.back().node - of_part.front().node > 1) {
      continue;
    }
    const Term place{mesh.groups()[node.attributes.communicator].member,
                     ElementCount(part.shape)};
    for (const Use& use : of_part) {
      Tensor& x = entry.nodes[use.node].operands[use.operand].tensor;
      x.storage = whole.storage;
      x.terms.push_back(place);
    }
    taken[Index(part.storage)] = taken[Index(whole.storage)] = true;
  }
}

}  // namespace

Graph NestCollectives(Graph graph, const Mesh& mesh) {
  for (EntryPoint& entry : graph.entry_points) NestEntry(graph, entry, mesh);
  return graph;
}

}  // namespace memplan
