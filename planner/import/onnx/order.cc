// SortNodes: the standard demands sorted nodes, and converters do not all obey.

#include <utility>

#include "llvm/ADT/StringMap.h"
#include "planner/import/onnx/model.h"
#include "planner/ir/refusal.h"

namespace memplan::onnx {
namespace {

// The node that makes each value; none for an input or an initializer.
using Producers = llvm::StringMap<std::optional<size_t>>;

Producers FindProducers(const SourceGraph& graph) {
  Producers producers;
  const auto define = [&](const std::string& name, std::optional<size_t> node) {
    if (!name.empty() && !producers.try_emplace(name, node).second) {
      Refuse("value '{0}' is defined twice", name);
    }
  };
  for (const ValueInfo& input : graph.inputs) define(input.name, {});
  for (const auto& [name, tensor] : graph.initializers) define(name, {});
  for (size_t i = 0; i < graph.nodes.size(); ++i) {
    for (const std::string& output : graph.nodes[i].outputs) define(output, i);
  }
  return producers;
}

// For each node, those that it reads from. Notes the captures on the way.
std::vector<std::vector<size_t>> FindNeeds(SourceGraph& graph) {
  const Producers producers = FindProducers(graph);
  const auto use = [&](const std::string& name, std::vector<size_t>& needs) {
    const auto found = producers.find(name);
    if (found == producers.end()) {
      if (!name.empty()) graph.captures.insert(name);
    } else if (found->second) {
      needs.push_back(*found->second);
    }
  };
  std::vector<std::vector<size_t>> all;
  for (const SourceNode& node : graph.nodes) {
    std::vector<size_t>& needs = all.emplace_back();
    for (const std::string& input : node.inputs) use(input, needs);
    for (const Attribute& attribute : node.attributes) {
      for (const SourceGraph& inner : attribute.graphs) {
        for (const std::string& name : inner.captures) use(name, needs);
      }
    }
  }
  std::vector<size_t> of_outputs;
  for (const std::string& output : graph.outputs) use(output, of_outputs);
  return all;
}

}  // namespace

void SortNodes(SourceGraph& graph) {
  enum class Mark { kNew, kOpen, kPlaced };
  const std::vector<std::vector<size_t>> needs = FindNeeds(graph);
  std::vector<Mark> marks(needs.size());
  std::vector<size_t> needs_seen(needs.size());
  std::vector<SourceNode> sorted;
  for (size_t first = 0; first < needs.size(); ++first) {
    if (marks[first] == Mark::kPlaced) continue;
    // Not by recursion: a chain can be as long as the graph.
    std::vector<size_t> path = {first};
    while (!path.empty()) {
      const size_t node = path.back();
      marks[node] = Mark::kOpen;
      if (needs_seen[node] == needs[node].size()) {
        marks[node] = Mark::kPlaced;
        sorted.push_back(std::move(graph.nodes[node]));
        path.pop_back();
        continue;
      }
      const size_t next = needs[node][needs_seen[node]++];
      if (marks[next] == Mark::kOpen) {
        Refuse("node '{0}' depends on its own result: the graph has a cycle",
               graph.nodes[next].origin.name);
      }
      if (marks[next] == Mark::kNew) path.push_back(next);
    }
  }
  graph.nodes = std::move(sorted);
}

}  // namespace memplan::onnx
