#include "planner/transform/fuse/sites.h"

#include <algorithm>
#include <set>
#include <utility>

#include "llvm/ADT/STLExtras.h"
#include "planner/analysis/footprint.h"
#include "planner/placement/live_profile.h"
#include "planner/transform/unused_storages.h"

namespace memplan::fuse {
namespace {

// Sites are judged together, so dropping one can expose another.
constexpr int kMaxRounds = 6;

// From the first node that the site replaces to its last.
Lifetime NodesOf(const Site& site) {
  uint32_t first = site.last;
  for (const uint32_t index : site.replaced) first = std::min(first, index);
  return {first, site.last + 1};
}

bool IsRunnable(const Node& node) {
  for (size_t i = 0; i < node.operands.size(); ++i) {
    if (Reads(node.operands[i].access) && ClobbersInput(node, i)) return false;
  }
  return !SignatureFault(node);
}

// No two of the sites replace one node, nor does one look through a node that
// another replaces.
std::vector<Site> FindSites(Graph& graph, const Flow& flow,
                            const LiveProfile& live, const Goal& goal,
                            SiteFinder find) {
  std::vector<Site> sites;
  std::vector<bool> taken(flow.size());
  std::vector<bool> passed(flow.size());
  for (uint32_t index = flow.size(); index-- > 0;) {
    if (taken[index]) continue;
    std::optional<Site> site = find(graph, flow, index, taken);
    std::vector<std::string> fixed = flow.TakeNumbersRead();
    if (!site || live.Peak(NodesOf(*site)) <= goal.bytes) continue;
    NodeList own = site->replaced;
    own.push_back(site->last);
    if (llvm::any_of(own, [&](uint32_t i) { return taken[i] || passed[i]; }) ||
        llvm::any_of(site->bypassed, [&](uint32_t i) { return taken[i]; }) ||
        !llvm::all_of(site->fused, IsRunnable)) {
      continue;
    }
    for (const uint32_t i : own) taken[i] = true;
    for (const uint32_t i : site->bypassed) passed[i] = true;
    for (Node& node : site->fused) {
      node.origin = flow.node(site->last).origin;
      node.stream = flow.node(site->last).stream;
    }
    site->fixed = std::move(fixed);
    sites.push_back(*std::move(site));
  }
  return sites;
}

std::vector<bool> RemovedNodes(const Flow& flow,
                               const std::vector<Site>& sites) {
  std::vector<bool> removed(flow.size());
  std::vector<bool> passed(flow.size());
  std::vector<bool> needed(flow.graph().storages.size());
  for (const Site& site : sites) {
    removed[site.last] = true;
    for (const uint32_t index : site.replaced) removed[index] = true;
    for (const uint32_t index : site.bypassed) passed[index] = true;
    for (const Node& node : site.fused) {
      for (const Operand& operand : node.operands) {
        if (Reads(operand.access)) needed[Index(operand.tensor.storage)] = true;
      }
    }
  }
  for (uint32_t index = flow.size(); index-- > 0;) {
    if (removed[index] || !passed[index] || flow.IsExposed(index) ||
        needed[Index(flow.result(index).storage)]) {
      continue;
    }
    removed[index] = llvm::all_of(flow.readers(index),
                                  [&](uint32_t i) { return removed[i]; });
  }
  return removed;
}

struct Trial {
  EntryPoint entry;
  // The bytes live at each node of the old entry point, or 0 if it is gone.
  std::vector<int64_t> live;
};

Trial Try(const Flow& flow, const EntryPoint& entry,
          const std::vector<Site>& sites, int64_t alignment) {
  const std::vector<bool> removed = RemovedNodes(flow, sites);
  Trial trial{{entry.name, entry.inputs, {}, entry.outputs},
              std::vector<int64_t>(flow.size())};
  std::vector<Node>& nodes = trial.entry.nodes;
  nodes.reserve(flow.size());
  std::vector<uint32_t> places;
  auto site = sites.begin();
  for (uint32_t index = 0; index < flow.size(); ++index) {
    if (!removed[index]) nodes.push_back(flow.node(index));
    if (site != sites.end() && site->last == index) {
      llvm::append_range(nodes, (site++)->fused);
    }
    places.resize(nodes.size(), index);
  }
  const std::vector<int64_t> live =
      LiveBytes(flow.graph(), trial.entry, alignment);
  for (size_t i = 0; i < places.size(); ++i) {
    trial.live[places[i]] = std::max(trial.live[places[i]], live[i]);
  }
  return trial;
}

void FuseEntry(Graph& graph, EntryPoint& entry, const Goal& goal,
               SiteFinder find, std::vector<OriginId>& origins) {
  if (entry.nodes.empty()) return;
  const LiveProfile before(LiveBytes(graph, entry, goal.alignment));
  if (before.Peak() <= goal.bytes) return;
  const Flow flow(graph, entry);
  std::vector<Site> sites = FindSites(graph, flow, before, goal, find);
  std::ranges::sort(sites, {}, &Site::last);
  for (int round = 0; round < kMaxRounds && !sites.empty(); ++round) {
    Trial trial = Try(flow, entry, sites, goal.alignment);
    const LiveProfile after(trial.live);
    const auto rises = [&](const Site& site) {
      return after.Peak(NodesOf(site)) > before.Peak(NodesOf(site));
    };
    if (std::erase_if(sites, rises) > 0) continue;
    if (after.Peak() > before.Peak()) return;
    std::set<std::string> fixed;
    for (const Site& site : sites) {
      origins.push_back(site.fused.back().origin);
      fixed.insert(site.fixed.begin(), site.fixed.end());
    }
    for (const std::string& fact : fixed) TieToWeights(fact, graph);
    entry = std::move(trial.entry);
    return;
  }
}

}  // namespace

bool Site::Encloses(const Flow& flow, llvm::ArrayRef<uint32_t> nodes) const {
  const auto is_own = [&](uint32_t i) {
    return i == last || llvm::is_contained(replaced, i);
  };
  return llvm::all_of(nodes, [&](uint32_t i) {
    return !flow.IsExposed(i) && llvm::all_of(flow.readers(i), is_own);
  });
}

Rewritten FuseSites(Graph graph, const Goal& goal, SiteFinder find) {
  std::vector<OriginId> origins;
  for (EntryPoint& entry : graph.entry_points) {
    FuseEntry(graph, entry, goal, find, origins);
  }
  return {std::move(graph), std::move(origins)};
}

}  // namespace memplan::fuse
