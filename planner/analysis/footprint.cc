#include "planner/analysis/footprint.h"

#include <algorithm>
#include <map>
#include <optional>

#include "llvm/ADT/STLExtras.h"
#include "planner/analysis/lifetimes.h"
#include "planner/analysis/ordering.h"
#include "planner/ir/relocation.h"
#include "planner/ops/ops.h"
#include "schema/limits.h"

namespace memplan {
namespace {

// The place of the node's first result, if that begins a storage and fills it.
std::optional<uint32_t> FreshResult(const Graph& graph, const Node& node,
                                    uint32_t position, const UseLists& uses) {
  const auto result =
      std::ranges::find(node.operands, Access::kWrite, &Operand::access);
  if (result == node.operands.end()) return std::nullopt;
  const StorageId id = result->tensor.storage;
  const std::span<const Use> all = uses.of(id);
  if (graph.storage(id).space != Space::kArena || uses.IsInput(id) ||
      all[0].node != position || (all.size() > 1 && all[1].node == position) ||
      graph.storage(id).size_bytes() == 0 ||
      !CoversStorage(graph, result->tensor)) {
    return std::nullopt;
  }
  return all[0].operand;
}

// Whether MayOverwrite holds, and only listed uses can see the operand.
bool CanGiveUp(const Graph& graph, const Node& node, uint32_t operand,
               const Tensor& result, const UseLists& uses) {
  const StorageId id = node.tensor(operand).storage;
  return MayOverwrite(graph, node, operand, result) && !uses.Escapes(id) &&
         !uses.MayAlias(id);
}

bool KeepsUnitStrides(const Tensor& before, const Tensor& after) {
  for (size_t axis = 0; axis < before.rank(); ++axis) {
    if (before.shape[axis] > 1 && before.strides[axis] == 1 &&
        after.strides[axis] != 1) {
      return false;
    }
  }
  return true;
}

// Whether every user of `result` can follow it into the layout of `place`.
bool CanRelocate(const EntryPoint& entry, const UseLists& uses,
                 const Tensor& result, const Tensor& place) {
  if (!uses.IsPrivate(result.storage)) return false;
  const Relocation relocation(result, place);
  return llvm::all_of(uses.of(result.storage), [&](const Use& use) {
    const Node& user = entry.nodes[use.node];
    if (user.op == Op::kLoop) return true;
    const Tensor& view = user.operands[use.operand].tensor;
    const std::optional<Tensor> moved = relocation.Apply(view);
    const auto takes_rows = RulesOf(user.op).takes_rows_in_any_order;
    return moved && takes_rows != nullptr && takes_rows(user) &&
           KeepsUnitStrides(view, *moved);
  });
}

class AliasFinder {
 public:
  AliasFinder(const Graph& graph, const EntryPoint& entry, const UseLists& uses,
              const std::vector<Usage>& usages)
      : graph_(graph),
        entry_(entry),
        uses_(uses),
        usages_(usages),
        order_(entry.nodes) {}

  std::vector<InPlaceAlias> Find() {
    const std::vector<Nesting> nesting = FindNesting(entry_.nodes);
    std::vector<InPlaceAlias> found;
    for (uint32_t i = 0; i < entry_.nodes.size(); ++i) {
      const Node& node = entry_.nodes[i];
      const std::optional<uint32_t> result =
          FreshResult(graph_, node, i, uses_);
      if (!result) continue;
      // Another arm, or another iteration, would find other versions.
      const Usage& usage = UsageOf(node.operands[*result].tensor);
      if (usage.first != i || usage.end() > nesting[i].body.end) continue;
      if (const auto operand = Choose(i, node.operands[*result].tensor)) {
        found.push_back({i, *operand, *result});
      }
    }
    return found;
  }

 private:
  const Usage& UsageOf(const Tensor& x) const {
    return usages_[Index(x.storage)];
  }

  bool DiesAt(const Tensor& x, uint32_t position) const {
    const Usage& usage = UsageOf(x);
    return usage.end() == position + 1 &&
           order_.FirstAfter(usage.ends, entry_.nodes[position].stream) <=
               position;
  }

  // Prefers an operand that leaves the result its layout.
  std::optional<uint32_t> Choose(uint32_t position, const Tensor& result) {
    const Node& node = entry_.nodes[position];
    std::optional<std::pair<uint32_t, Tensor>> fallback;
    for (uint32_t i = 0; i < node.operands.size(); ++i) {
      const Tensor& x = node.operands[i].tensor;
      if (!CanGiveUp(graph_, node, i, result, uses_) || !DiesAt(x, position)) {
        continue;
      }
      const auto moved = relocated_.find(x.storage);
      const Tensor place =
          moved == relocated_.end() ? x : *moved->second.Apply(x);
      if (SameElements(place.layout(), result.layout())) return i;
      if (!fallback && CanRelocate(entry_, uses_, result, place)) {
        fallback = {i, place};
      }
    }
    if (!fallback) return std::nullopt;
    relocated_.emplace(result.storage, Relocation(result, fallback->second));
    return fallback->first;
  }

  const Graph& graph_;
  const EntryPoint& entry_;
  const UseLists& uses_;
  const std::vector<Usage>& usages_;
  const HappensBefore order_;
  // The results so far that have taken on another layout.
  std::map<StorageId, Relocation> relocated_;
};

// One figure for each moment of Duration(entry).
std::vector<int64_t> BytesOverTime(const Graph& graph, const EntryPoint& entry,
                                   int64_t alignment, bool in_place) {
  const std::vector<Usage> usages = FindUsages(graph, entry);
  std::vector<__int128> changes(Duration(entry) + 1);
  const auto add = [&](const Storage& storage, int64_t begin, int64_t end,
                       int sign) {
    const int64_t bytes = sign * RoundUp(storage.size_bytes(), alignment);
    changes[begin] += bytes;
    changes[end] -= bytes;
  };
  for (size_t i = 0; i < usages.size(); ++i) {
    if (usages[i].first && graph.storages[i].space == Space::kArena) {
      add(graph.storages[i], *usages[i].first, usages[i].end(), 1);
    }
  }
  if (in_place) {
    const UseLists uses(graph, entry);
    for (const InPlaceAlias& step :
         AliasFinder(graph, entry, uses, usages).Find()) {
      const Tensor& y = entry.nodes[step.node].operands[step.result].tensor;
      add(graph.storage(y.storage), step.node, step.node + 1, -1);
    }
  }
  std::vector<int64_t> live(Duration(entry));
  __int128 sum = 0;
  for (size_t i = 0; i < live.size(); ++i) {
    sum += changes[i];
    live[i] = static_cast<int64_t>(std::min(sum, __int128{kMaxBytes}));
  }
  return live;
}

}  // namespace

bool MayOverwrite(const Graph& graph, const Node& node, uint32_t operand,
                  const Tensor& result) {
  if (node.operands[operand].access != Access::kRead ||
      !IsInPlaceSafe(node.op, operand)) {
    return false;
  }
  const Tensor& x = node.tensor(operand);
  const bool same_width =
      RulesOf(node.op).pointwise
          ? ElementBytes(x.dtype) == ElementBytes(result.dtype)
          : x.dtype == result.dtype;
  // A result on a part of a storage would keep all of it alive.
  if (!same_width || x.shape != result.shape || !CoversStorage(graph, x)) {
    return false;
  }
  for (uint32_t i = 0; i < node.operands.size(); ++i) {
    const Operand& other = node.operands[i];
    if (i == operand || !other.present() || other.tensor.storage != x.storage) {
      continue;
    }
    // Of equal operands, the first stands for all.
    if (i < operand || other.access != Access::kRead ||
        !IsInPlaceSafe(node.op, i) || !SameElements(other.tensor, x)) {
      return false;
    }
  }
  return true;
}

llvm::SmallVector<StorageId, 2> Overwritable(const Graph& graph,
                                             const EntryPoint& entry,
                                             const UseLists& uses,
                                             uint32_t node) {
  const Node& step = entry.nodes[node];
  const std::optional<uint32_t> result = FreshResult(graph, step, node, uses);
  if (!result) return {};
  const Tensor& y = step.operands[*result].tensor;
  llvm::SmallVector<StorageId, 2> found;
  for (uint32_t i = 0; i < step.operands.size(); ++i) {
    const Tensor& x = step.operands[i].tensor;
    if (CanGiveUp(graph, step, i, y, uses) &&
        (SameElements(x.layout(), y.layout()) ||
         CanRelocate(entry, uses, y, x))) {
      found.push_back(x.storage);
    }
  }
  return found;
}

std::vector<InPlaceAlias> FindInPlaceAliases(const Graph& graph,
                                             const EntryPoint& entry,
                                             const UseLists& uses) {
  return AliasFinder(graph, entry, uses, FindUsages(graph, entry)).Find();
}

std::vector<int64_t> LiveBytes(const Graph& graph, const EntryPoint& entry,
                               int64_t alignment, bool in_place) {
  if (entry.nodes.empty()) return {};
  return BytesOverTime(graph, entry, alignment, in_place);
}

int64_t PeakBytes(const Graph& graph, int64_t alignment, bool in_place) {
  int64_t peak = 0;
  for (const EntryPoint& entry : graph.entry_points) {
    peak = std::max(peak, std::ranges::max(BytesOverTime(graph, entry,
                                                         alignment, in_place)));
  }
  return peak;
}

}  // namespace memplan
