#include "planner/transform/tile/stretch_cost.h"

#include <algorithm>

#include "llvm/ADT/STLExtras.h"
#include "planner/ops/ops.h"
#include "schema/limits.h"

namespace memplan {
namespace {

using Role = Stretch::Role;

// Starting a step takes about as long as reading this much.
constexpr double kStepBytes = 64 << 10;
// Operands this small stay in a cache, so a few thin slices cost little.
constexpr double kCachedBytes = 1 << 20;
constexpr int64_t kCachedSlices = 4;

// The first and the last node of one role that use a storage.
struct Reach {
  uint32_t first = UINT32_MAX;
  uint32_t last = 0;
};

using Reaches = llvm::SmallVector<Reach, 64>;

Reaches ReachesOf(const Stretch& stretch, Role role) {
  Reaches reaches(stretch.touched().size());
  for (uint32_t node = stretch.begin(); node < stretch.end(); ++node) {
    const Stretch::Member& member = stretch.member(node);
    if (member.role != role) continue;
    for (const uint16_t x : member.touched) {
      reaches[x] = {std::min(reaches[x].first, node), node};
    }
  }
  return reaches;
}

bool IsBornIn(const Stretch& stretch, const Stretch::Touched& x, Role role) {
  return x.usage(role).used && stretch.IsBornHere(x) &&
         std::none_of(x.by_role.begin(),
                      x.by_role.begin() + static_cast<int>(role),
                      [](Stretch::Usage usage) { return usage.used; });
}

bool DiesIn(const Stretch& stretch, const Stretch::Touched& x, Role role) {
  return x.usage(role).used && stretch.DiesHere(x) &&
         std::none_of(x.by_role.begin() + static_cast<int>(role) + 1,
                      x.by_role.end(),
                      [](Stretch::Usage usage) { return usage.used; });
}

// Runs the nodes of one role from `live_bytes`, and returns their peak. Inside
// the loop, only storages that hold one slice come and go.
int64_t Simulate(const Stretch& stretch, Role role, int64_t& live_bytes) {
  const TilingFacts& facts = stretch.facts();
  Reaches reaches = ReachesOf(stretch, role);
  int64_t peak_bytes = live_bytes;
  for (uint32_t node = stretch.begin(); node < stretch.end(); ++node) {
    const Stretch::Member& member = stretch.member(node);
    if (member.role != role) continue;
    int64_t born_bytes = 0;
    int64_t dead_bytes = 0;
    int64_t reused_bytes = 0;
    for (const uint16_t i : member.touched) {
      const Stretch::Touched& x = stretch.touched()[i];
      if (role == Role::kInside && !stretch.IsSliceOnly(x)) continue;
      const int64_t bytes = facts.ArenaBytes(x.storage);
      // The resets keep a storage that is named twice from counting twice.
      if (reaches[i].first == node && IsBornIn(stretch, x, role)) {
        reaches[i].first = UINT32_MAX;
        born_bytes += bytes;
      }
      if (reaches[i].last == node && DiesIn(stretch, x, role)) {
        reaches[i].last = UINT32_MAX;
        dead_bytes += bytes;
        if (llvm::is_contained(facts.overwritable[node], x.storage)) {
          reused_bytes = bytes;
        }
      }
    }
    live_bytes += born_bytes;
    peak_bytes =
        std::max(peak_bytes, live_bytes - std::min(reused_bytes, born_bytes));
    live_bytes -= dead_bytes;
  }
  return peak_bytes;
}

// Whether the one node that uses both gives the same answer if they are one.
bool CanCoincide(Node node, TileAlias alias) {
  for (Operand& operand : node.operands) {
    if (operand.present() && operand.tensor.storage == alias.result) {
      operand.tensor.storage = alias.source;
    }
  }
  for (size_t i = 0; i < node.operands.size(); ++i) {
    if (node.operands[i].present() && ClobbersInput(node, i) &&
        node.operands[i].access != Access::kWrite) {
      return false;
    }
  }
  return true;
}

void AddOverheads(const Stretch& stretch, uint32_t index, StretchCost& cost) {
  const Node& node = stretch.facts().entry.nodes[index];
  const TileAxis& axis = *stretch.member(index).slicing.axis;
  double again_bytes = 0;
  for (size_t i = 0; i < node.operands.size(); ++i) {
    if (!node.operands[i].present()) continue;
    const Tensor x = OperandAlong(node, axis, i);
    if (!axis.of_operand[i] || x.strides[*axis.of_operand[i]] == 0) {
      if (RulesOf(node.op).sparse_operand == i) continue;
      again_bytes += static_cast<double>(Extent(x.layout()).size());
    }
  }
  cost.overhead_bytes += kStepBytes + again_bytes;
  cost.efficient_slices =
      std::min(cost.efficient_slices,
               std::max(axis.extent / axis.efficient_extent,
                        again_bytes <= kCachedBytes ? kCachedSlices : 1));
}

}  // namespace

std::vector<TileAlias> FindTileAliases(const Stretch& stretch) {
  const TilingFacts& facts = stretch.facts();
  const std::vector<Stretch::Touched>& touched = stretch.touched();
  // The other arm of a branch may need the result and the source apart.
  if (facts.depths[stretch.begin()] > 0) return {};
  llvm::SmallVector<size_t, 4> results;
  llvm::SmallVector<size_t, 4> sources;
  for (size_t i = 0; i < touched.size(); ++i) {
    const Stretch::Touched& x = touched[i];
    if (!x.period || stretch.IsSliceOnly(x)) continue;
    // Another stream's use may be listed earlier and yet run later.
    if (DiesIn(stretch, x, Role::kInside) &&
        !facts.crosses_streams[Index(x.storage)]) {
      sources.push_back(i);
    }
    if (IsBornIn(stretch, x, Role::kInside) &&
        !facts.uses.MayAlias(x.storage)) {
      results.push_back(i);
    }
  }
  if (sources.empty() || results.empty()) return {};
  const Reaches reaches = ReachesOf(stretch, Role::kInside);
  std::vector<TileAlias> aliases;
  for (const size_t y : results) {
    const Storage& result = facts.graph.storage(touched[y].storage);
    auto* const found = llvm::find_if(sources, [&](size_t x) {
      const Storage& source = facts.graph.storage(touched[x].storage);
      return touched[x].period == touched[y].period &&
             ElementBytes(source.dtype) == ElementBytes(result.dtype) &&
             source.size_bytes() == result.size_bytes() &&
             (reaches[x].last < reaches[y].first ||
              (reaches[x].last == reaches[y].first &&
               llvm::is_contained(facts.overwritable[reaches[x].last],
                                  touched[x].storage) &&
               CanCoincide(facts.entry.nodes[reaches[x].last],
                           {touched[y].storage, touched[x].storage})));
    });
    if (found == sources.end()) continue;
    aliases.push_back({touched[y].storage, touched[*found].storage});
    sources.erase(found);
  }
  return aliases;
}

int64_t StretchCost::PeakBytes(int64_t count) const {
  const auto slice_bytes = static_cast<int64_t>(
      (__int128{sliced_bytes} * count + units - 1) / units);
  return std::max(outside_bytes, whole_bytes + slice_bytes);
}

StretchCost CostOf(const Stretch& stretch) {
  const TilingFacts& facts = stretch.facts();
  StretchCost cost{.units = stretch.units(),
                   .efficient_slices = stretch.units()};
  int64_t live_bytes = facts.waiting_bytes[stretch.begin()];
  cost.outside_bytes = Simulate(stretch, Role::kBefore, live_bytes);

  cost.whole_bytes = live_bytes;
  for (const Stretch::Touched& x : stretch.touched()) {
    if (stretch.IsSliceOnly(x)) continue;
    const int64_t bytes = facts.ArenaBytes(x.storage);
    if (IsBornIn(stretch, x, Role::kInside)) {
      cost.whole_bytes += bytes;
      live_bytes += bytes;
    }
    if (DiesIn(stretch, x, Role::kInside)) live_bytes -= bytes;
  }
  for (const TileAlias& alias : FindTileAliases(stretch)) {
    cost.whole_bytes -= facts.ArenaBytes(alias.result);
  }
  int64_t part_bytes = 0;
  for (uint32_t i = stretch.begin(); i < stretch.end(); ++i) {
    const Stretch::Member& member = stretch.member(i);
    if (member.role != Role::kInside) continue;
    AddOverheads(stretch, i, cost);
    const Node& node = facts.entry.nodes[i];
    // A node that cannot add to its result leaves its part beside it.
    if (member.slicing.axis->summed && RulesOf(node.op).accumulate == nullptr) {
      const Tensor& sum = node.operands.back().tensor;
      part_bytes = std::max(
          part_bytes, RoundUp(ElementCount(sum.shape) * ElementBytes(sum.dtype),
                              facts.alignment));
    }
  }
  cost.whole_bytes += part_bytes;
  int64_t none = 0;
  cost.sliced_bytes = Simulate(stretch, Role::kInside, none);
  cost.outside_bytes =
      std::max(cost.outside_bytes, Simulate(stretch, Role::kAfter, live_bytes));
  return cost;
}

}  // namespace memplan
