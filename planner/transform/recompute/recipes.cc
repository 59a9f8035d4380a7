#include "planner/transform/recompute/recipes.h"

#include <algorithm>
#include <optional>

#include "llvm/ADT/STLExtras.h"
#include "planner/analysis/counts.h"
#include "planner/analysis/footprint.h"
#include "planner/analysis/use_lists.h"
#include "schema/limits.h"

namespace memplan::recompute {
namespace {

// Low enough that arithmetic decides wherever there is any to speak of.
constexpr double kPricePerByte = 0.25;
// Past so many writes to other parts of an input, it counts as changed.
constexpr int kMaxDisjointWrites = 64;

void KeepEachOnce(llvm::SmallVectorImpl<StorageId>& ids) {
  llvm::sort(ids);
  ids.erase(std::unique(ids.begin(), ids.end()), ids.end());
}

class RecipeFinder {
 public:
  RecipeFinder(const Graph& graph, const EntryPoint& entry)
      : graph_(graph),
        entry_(entry),
        uses_(graph, entry),
        one_stream_(llvm::all_of(
            entry.nodes, [](const Node& node) { return node.stream == 0; })),
        read_unfinished_(graph.storages.size()) {}

  Recipes Find(int64_t alignment) {
    ListStages();
    found_.recipes.resize(graph_.storages.size());
    for (uint32_t i = 0; i < graph_.storages.size(); ++i) {
      const auto id = static_cast<StorageId>(i);
      if (!InArena(id)) continue;
      Recipe& recipe = found_.recipes[i];
      recipe.bytes = RoundUp(graph_.storage(id).size_bytes(), alignment);
      if (!uses_.IsPrivate(id) || !Collect(id, recipe)) recipe.stages.clear();
    }
    for (uint32_t i = 0; i < graph_.storages.size(); ++i) {
      Recipe& recipe = found_.recipes[i];
      if (read_unfinished_[i]) recipe.stages.clear();
      if (recipe.stages.empty()) recipe.inputs.clear();
      for (const StorageId input : recipe.inputs) {
        found_.recipes[Index(input)].readers.push_back(
            static_cast<StorageId>(i));
      }
    }
    return std::move(found_);
  }

 private:
  bool InArena(StorageId id) const {
    return graph_.storage(id).space == Space::kArena;
  }

  void ListStages() {
    int depth = 0;
    for (uint32_t i = 0; i < entry_.nodes.size(); ++i) {
      const Node& node = entry_.nodes[i];
      if (depth == 0) found_.stages.push_back({.begin = i});
      stage_of_.push_back(found_.stages.size() - 1);
      Stage& stage = found_.stages.back();
      stage.end = i + 1;
      for (const Operand& operand : node.operands) {
        if (operand.present() && InArena(operand.tensor.storage)) {
          stage.named.push_back(operand.tensor.storage);
        }
      }
      if (depth == 0 && !IsControl(node.op)) Describe(node, stage);
      if (OpensRegion(node.op)) ++depth;
      if (node.op == Op::kEnd) --depth;
      if (depth == 0) KeepEachOnce(stage.named);
    }
  }

  void Describe(const Node& node, Stage& stage) const {
    stage.overwritable = Overwritable(graph_, entry_, uses_, stage.begin);
    stage.flops = CountFlops(node);
    stage.price = stage.flops + 1;
    for (size_t i = 0; i < node.operands.size(); ++i) {
      const Operand& operand = node.operands[i];
      if (!operand.present() || IsRunningStatistic(node, i)) continue;
      const Tensor& x = operand.tensor;
      stage.price += kPricePerByte * static_cast<double>(DistinctCount(x)) *
                     static_cast<double>(ElementBytes(x.dtype));
      if (!InArena(x.storage)) continue;
      llvm::SmallVectorImpl<StorageId>* list = &stage.read;
      if (Writes(operand.access)) list = &stage.written;
      if (!llvm::is_contained(*list, x.storage)) list->push_back(x.storage);
    }
  }

  // False if the storage cannot be computed again.
  bool Collect(StorageId id, Recipe& recipe) {
    recipe.deadline = found_.stages.size();
    for (const Use& use : uses_.of(id)) {
      const Node& node = entry_.nodes[use.node];
      if (node.stream != 0) return false;
      // A trainer that clips by the gradients' norm keeps them until it has it.
      if (node.op == Op::kReduce && !Writes(use.access) &&
          graph_.storage(id).role == BufferRole::kGradient) {
        return false;
      }
      if (!Writes(use.access)) continue;
      const uint32_t index = stage_of_[use.node];
      const Stage& stage = found_.stages[index];
      if (HasEffects(node.op) || stage.end != stage.begin + 1 ||
          IsRunningStatistic(node, use.operand) ||
          !AddOperands(id, use.node, recipe)) {
        return false;
      }
      if (recipe.stages.empty() || recipe.stages.back() != index) {
        recipe.stages.push_back(index);
      }
    }
    KeepEachOnce(recipe.inputs);
    return recipe.stages.empty() || recipe.stages.back() < recipe.deadline;
  }

  bool AddOperands(StorageId result, uint32_t position, Recipe& recipe) {
    const Node& node = entry_.nodes[position];
    for (size_t i = 0; i < node.operands.size(); ++i) {
      const Operand& operand = node.operands[i];
      const StorageId id = operand.tensor.storage;
      if (!operand.present() || id == result || IsRunningStatistic(node, i)) {
        continue;
      }
      if (operand.access == Access::kUpdate) return false;
      if (operand.access == Access::kWrite) {
        if (!InArena(id)) return false;
        continue;
      }
      if (InArena(id)) recipe.inputs.push_back(id);
      const std::optional<uint32_t> change =
          NextChange(operand.tensor, position);
      if (!change) continue;
      // A writer on another stream waits for the original read alone.
      if (!one_stream_) return false;
      recipe.deadline = std::min(recipe.deadline, stage_of_[*change]);
    }
    return true;
  }

  // The first node from `position` on that may change `x`.
  std::optional<uint32_t> NextChange(const Tensor& x, uint32_t position) {
    const auto end = static_cast<uint32_t>(entry_.nodes.size());
    if (!uses_.IsWrittenIn(x.storage, position, end)) return std::nullopt;
    uint32_t node = NextWriter(x.storage, position, end);
    if (uses_.MayAlias(x.storage) || node == position) return node;
    for (int skipped = 0; skipped < kMaxDisjointWrites; ++skipped) {
      for (const Operand& operand : entry_.nodes[node].operands) {
        if (Writes(operand.access) && MayOverlap(operand.tensor, x))
          return node;
      }
      read_unfinished_[Index(x.storage)] = true;
      if (!uses_.IsWrittenIn(x.storage, node + 1, end)) return std::nullopt;
      node = NextWriter(x.storage, node + 1, end);
    }
    return node;
  }

  // There must be one in [begin, end).
  uint32_t NextWriter(StorageId id, uint32_t begin, uint32_t end) const {
    while (end - begin > 1) {
      const uint32_t middle = begin + (end - begin) / 2;
      (uses_.IsWrittenIn(id, begin, middle) ? end : begin) = middle;
    }
    return begin;
  }

  const Graph& graph_;
  const EntryPoint& entry_;
  const UseLists uses_;
  const bool one_stream_;
  // By storage: a recipe reads one part of it before another is written. Such a
  // storage gets no recipe, which might need that one and so go in a circle.
  std::vector<bool> read_unfinished_;
  // By node.
  std::vector<uint32_t> stage_of_;
  Recipes found_;
};

}  // namespace

bool IsRunningStatistic(const Node& node, size_t operand) {
  return RuleOf(node.op, operand).Has(OperandRule::kRunningStatistic) &&
         node.operands[operand].access == Access::kUpdate;
}

Recipes FindRecipes(const Graph& graph, const EntryPoint& entry,
                    int64_t alignment) {
  return RecipeFinder(graph, entry).Find(alignment);
}

}  // namespace memplan::recompute
