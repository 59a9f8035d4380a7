#include <algorithm>
#include <utility>

#include "llvm/ADT/DenseMap.h"
#include "llvm/ADT/STLExtras.h"
#include "planner/ir/relocation.h"
#include "planner/transform/simplify/merger.h"
#include "planner/transform/simplify/simplify.h"

namespace memplan {
namespace {

// Bounds the search; models have tens.
constexpr int64_t kMaxHeadGroups = 1024;

// Whether a copy made each `times` neighbouring heads of x[B,G,S,D] the same.
bool RepeatsEachHead(const EntryPoint& entry, const UseLists& uses,
                     const Tensor& x, int64_t times) {
  const std::optional<Use> definition = uses.Definition(x.storage);
  if (!definition || uses.MayAlias(x.storage)) return false;
  const Node& copy = entry.nodes[definition->node];
  if (!IsPlainCopy(copy)) return false;
  Tensor split = Unsqueeze(Slice(x, 1, 0, x.shape[1] / times, times), 2);
  split.shape[2] = times;
  split.strides[2] = x.strides[1];
  const std::optional<Tensor> source =
      Relocation(copy.tensor(CopyOp::kY), copy.tensor(CopyOp::kX)).Apply(split);
  return source && source->strides[2] == 0;
}

// Attention shares a key and value head among queries by itself. No strides can
// say "each four times", so the copies that repeat heads could not go
// otherwise.
void ReadRepeatedHeadsOnce(const Graph& graph, EntryPoint& entry,
                           std::vector<OriginId>& sites) {
  const UseLists uses(graph, entry);
  for (Node& node : entry.nodes) {
    if (node.op != Op::kAttention) continue;
    Tensor& k = node.operands[AttentionOp::kK].tensor;
    Tensor& v = node.operands[AttentionOp::kV].tensor;
    if (ElementCount(k.shape) == 0 || ElementCount(v.shape) == 0) continue;
    const int64_t heads = k.shape[1];
    for (int64_t groups = 1; groups <= std::min(heads / 2, kMaxHeadGroups);
         ++groups) {
      const int64_t times = heads / groups;
      if (heads % groups != 0 || !RepeatsEachHead(entry, uses, k, times) ||
          !RepeatsEachHead(entry, uses, v, times)) {
        continue;
      }
      k = Slice(k, 1, 0, groups, times);
      v = Slice(v, 1, 0, groups, times);
      sites.push_back(node.origin);
      break;
    }
  }
}

// The plain copies, gathered by the storage of one operand. Groups are in the
// order of their first nodes.
std::vector<std::vector<uint32_t>> GroupCopies(const Merger& merger,
                                               size_t operand) {
  std::vector<std::vector<uint32_t>> groups;
  llvm::DenseMap<uint32_t, size_t> group_of;
  for (uint32_t i = 0; i < merger.nodes().size(); ++i) {
    const Node& node = merger.nodes()[i];
    if (merger.IsRemoved(i) || !IsPlainCopy(node)) continue;
    const auto [place, added] = group_of.try_emplace(
        Index(node.operands[operand].tensor.storage), groups.size());
    if (added) groups.emplace_back();
    groups[place->second].push_back(i);
  }
  return groups;
}

// Each pass goes the way that moves a value in a chain of copies only once.
void MergeWholeCopies(Merger& merger) {
  for (std::vector<uint32_t>& copies : GroupCopies(merger, CopyOp::kX)) {
    // The result that dies first keeps the source alive least.
    std::ranges::stable_sort(copies, {}, [&](uint32_t copy) {
      return merger.LifeOf(copy, CopyOp::kY).end;
    });
    merger.Try(Merge::kIntoSource, copies);
  }
  const std::vector<Node>& nodes = merger.nodes();
  for (auto i = static_cast<uint32_t>(nodes.size()); i-- > 0;) {
    if (!merger.IsRemoved(i) && IsPlainCopy(nodes[i]) &&
        CoversStorage(merger.graph(), nodes[i].tensor(CopyOp::kY))) {
      merger.Try(Merge::kIntoDestination, i);
    }
  }
  for (uint32_t i = 0; i < nodes.size(); ++i) {
    if (nodes[i].op == Op::kFill && nodes[i].attributes.literals.size() == 1) {
      merger.Try(Merge::kIntoScalar, i);
    }
  }
}

// Outer concatenations first, so that each value moves once.
void MergePartsIntoWholes(Merger& merger) {
  std::vector<std::vector<uint32_t>> wholes = GroupCopies(merger, CopyOp::kY);
  std::ranges::sort(wholes, std::greater<>(),
                    [](const auto& copies) { return copies.back(); });
  for (std::vector<uint32_t>& copies : wholes) {
    std::erase_if(copies, [&](uint32_t copy) {
      return CoversStorage(merger.graph(),
                           merger.nodes()[copy].tensor(CopyOp::kY));
    });
    // The youngest part brings the whole's birth forward least.
    std::ranges::stable_sort(copies, std::greater<>(), [&](uint32_t copy) {
      return merger.LifeOf(copy, CopyOp::kX).begin;
    });
    merger.Try(Merge::kIntoDestination, copies);
  }
}

}  // namespace

Rewritten ElideCopies(Graph graph, int64_t alignment) {
  std::vector<OriginId> sites;
  for (EntryPoint& entry : graph.entry_points) {
    ReadRepeatedHeadsOnce(graph, entry, sites);
  }
  Rewritten merged =
      MergeStorages(std::move(graph), alignment, MergeWholeCopies);
  llvm::append_range(merged.sites, sites);
  return merged;
}

Rewritten ElideConcats(Graph graph, int64_t alignment) {
  return MergeStorages(std::move(graph), alignment, MergePartsIntoWholes);
}

}  // namespace memplan
