#include "planner/transform/tile/stretch.h"

#include <algorithm>
#include <numeric>

#include "llvm/ADT/STLExtras.h"
#include "planner/analysis/footprint.h"
#include "planner/analysis/lifetimes.h"
#include "planner/ops/ops.h"
#include "schema/limits.h"

namespace memplan {
namespace {

// A node is small if some storage of the loop is this many times its own.
constexpr int64_t kSmallRatio = 64;

// A write to a storage that may have an alias conflicts with unlisted uses.
bool ChangesAnAlias(const Node& node, const UseLists& uses) {
  return llvm::any_of(node.operands, [&](const Operand& operand) {
    const StorageId id = operand.tensor.storage;
    return Writes(operand.access) && uses.MayAlias(id) && !uses.Definition(id);
  });
}

bool CrossesStreams(const EntryPoint& entry, std::span<const Use> uses) {
  return llvm::any_of(uses, [&](const Use& use) {
    return entry.nodes[use.node].stream != entry.nodes[uses[0].node].stream;
  });
}

// The bytes that are live just before each node, and after the last. Each life
// leaves out `margin` nodes after its first use and before its last.
std::vector<int64_t> WaitingBytes(const TilingFacts& facts,
                                  const std::vector<Usage>& usages,
                                  int64_t margin) {
  const auto count = std::ssize(facts.entry.nodes);
  std::vector<int64_t> bytes(count + 2);
  for (size_t i = 0; i < usages.size(); ++i) {
    const auto id = static_cast<StorageId>(i);
    if (!usages[i].first) continue;
    const int64_t from = facts.uses.IsInput(id)
                             ? 0
                             : std::min(*usages[i].first + 1 + margin, count);
    const int64_t to =
        facts.uses.Escapes(id) ? count + 1 : usages[i].end() - margin;
    if (from >= to) continue;
    bytes[from] += facts.ArenaBytes(id);
    bytes[to] -= facts.ArenaBytes(id);
  }
  bytes.pop_back();
  std::partial_sum(bytes.begin(), bytes.end(), bytes.begin());
  return bytes;
}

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

TilingFacts::TilingFacts(const Graph& graph_in, const EntryPoint& entry_in,
                         int64_t alignment_in, int64_t longest)
    : graph(graph_in),
      entry(entry_in),
      alignment(alignment_in),
      uses(graph, entry) {
  for (size_t i = 0; i < graph.storages.size(); ++i) {
    const Storage& storage = graph.storages[i];
    crosses_streams.push_back(
        CrossesStreams(entry, uses.of(static_cast<StorageId>(i))));
    arena_bytes.push_back(storage.space == Space::kArena
                              ? RoundUp(storage.size_bytes(), alignment)
                              : 0);
  }
  for (uint32_t i = 0; i < entry.nodes.size(); ++i) {
    const Node& node = entry.nodes[i];
    fixed.push_back(HasEffects(node.op) || IsControl(node.op) ||
                    nesting[i].depth >= kMaxRegionDepth ||
                    ChangesAnAlias(node, uses));
    axes.push_back(TileAxes(node));
    overwritable.push_back(Overwritable(graph, entry, uses, i));
  }
  if (entry.nodes.empty()) return;
  const std::vector<Usage> usages = FindUsages(graph, entry);
  waiting_bytes = WaitingBytes(*this, usages, 0);
  floor_bytes = std::ranges::max(WaitingBytes(*this, usages, longest));
}

std::optional<Stretch> Stretch::From(const TilingFacts& facts, uint32_t last,
                                     const TileAxis& axis) {
  Stretch stretch(facts, last + 1);
  if (facts.fixed[last] || !stretch.CanSliceNext({&axis})) return std::nullopt;
  stretch.Take(Role::kInside, {&axis});
  return stretch;
}

bool Stretch::Grow() {
  const bool awaits_a_writer = llvm::any_of(touched_, [&](const Touched& x) {
    return x.period && !x.usage(Role::kBefore).written &&
           facts_->ArenaBytes(x.storage) > 0 &&
           facts_->uses.of(x.storage).front().node < begin();
  });
  if (!awaits_a_writer || facts_->fixed[begin() - 1] ||
      next().stream != facts_->entry.nodes[begin()].stream) {
    return false;
  }
  const bool hoisted = NextConflictsWith(Role::kBefore);
  if (const auto slicing = hoisted ? std::nullopt : SliceNext()) {
    Take(Role::kInside, *slicing);
  } else {
    // Before the loop, a node would take all that it reads there too.
    Take(hoisted || NextConflictsWith(Role::kInside) ? Role::kBefore
                                                     : Role::kAfter);
  }
  return true;
}

Stretch::Touched Stretch::Describe(StorageId id) const {
  const UseLists& uses = facts_->uses;
  Touched x{id};
  if (facts_->ArenaBytes(id) == 0) return x;
  if (!uses.IsInput(id)) x.birth = uses.of(id).front().node;
  x.unused_later =
      !uses.Escapes(id) && !uses.MayAlias(id) && uses.of(id).back().node < end_;
  return x;
}

const Stretch::Touched* Stretch::Find(StorageId id) const {
  const auto found = std::ranges::find(touched_, id, &Touched::storage);
  return found == touched_.end() ? nullptr : &*found;
}

bool Stretch::NextConflictsWith(Role role) const {
  return llvm::any_of(next().operands, [&](const Operand& operand) {
    const Touched* x =
        operand.present() ? Find(operand.tensor.storage) : nullptr;
    return x != nullptr && x->usage(role).ConflictsWith(operand.access);
  });
}

// Slices are independent if all the uses of each storage that is written inside
// cut it alike. A sum, or a carried state, is complete only after the loop, so
// has no other use.
bool Stretch::CanSliceNext(Slicing slicing) const {
  if (std::gcd(units_, slicing.units()) < 2) return false;
  const std::vector<Operand>& operands = next().operands;
  const auto period_of = [&](size_t i) {
    return PeriodOf(facts_->graph, next(), slicing, i);
  };
  for (size_t i = 0; i < operands.size(); ++i) {
    const Operand& operand = operands[i];
    if (!operand.present()) continue;
    const std::optional<int64_t> period = period_of(i);
    const Touched* x = Find(operand.tensor.storage);
    if (x != nullptr && x->usage(Role::kInside).ConflictsWith(operand.access) &&
        (!period || period != x->period)) {
      return false;
    }
    if (!Writes(operand.access)) continue;
    const bool is_carried =
        slicing.axis->carried && !slicing.axis->of_operand[i];
    if (!period && !slicing.axis->summed && !is_carried) return false;
    for (size_t j = 0; j < operands.size(); ++j) {
      if (j != i && operands[j].present() &&
          operands[j].tensor.storage == operand.tensor.storage &&
          (!period || period != period_of(j))) {
        return false;
      }
    }
  }
  return true;
}

// Follows the cut of a storage that it shares with the nodes inside, a result
// before an input, along the axis that leaves the most units.
std::optional<Slicing> Stretch::SliceNext() const {
  const std::vector<Operand>& operands = next().operands;
  for (size_t i = operands.size(); i-- > 0;) {
    const Touched* x =
        operands[i].present() ? Find(operands[i].tensor.storage) : nullptr;
    if (x == nullptr || !x->period) continue;
    std::optional<Slicing> best;
    int64_t most_units = 0;
    for (const TileAxis& axis : facts_->axes[begin() - 1]) {
      const auto slicing = SlicingFor(next(), axis, i, *x->period);
      const int64_t units = slicing ? std::gcd(units_, slicing->units()) : 0;
      if (units > most_units && CanSliceNext(*slicing)) {
        best = slicing;
        most_units = units;
      }
    }
    if (best && IsNextWorth(*best)) return best;
  }
  return std::nullopt;
}

// A small node, such as one that shifts a batch's labels, had better stay out
// than leave the large ones only a few thick slices.
bool Stretch::IsNextWorth(Slicing slicing) const {
  if (std::gcd(units_, slicing.units()) >= std::min(units_, kSmallRatio)) {
    return true;
  }
  int64_t bytes = 0;
  for (const Operand& operand : next().operands) {
    if (!operand.present()) continue;
    bytes = std::max(bytes, facts_->ArenaBytes(operand.tensor.storage));
  }
  return llvm::none_of(touched_, [&](const Touched& x) {
    return x.period && facts_->ArenaBytes(x.storage) / kSmallRatio > bytes;
  });
}

void Stretch::Take(Role role, Slicing slicing) {
  Member member{role, slicing};
  const Node& node = next();
  for (size_t i = 0; i < node.operands.size(); ++i) {
    const Operand& operand = node.operands[i];
    if (!operand.present()) continue;
    const Touched* found = Find(operand.tensor.storage);
    member.touched.push_back(found == nullptr ? touched_.size()
                                              : found - touched_.data());
    if (found == nullptr) touched_.push_back(Describe(operand.tensor.storage));
    Touched& x = touched_[member.touched.back()];
    Usage& usage = x.by_role[static_cast<size_t>(role)];
    if (role == Role::kInside) {
      const auto period = PeriodOf(facts_->graph, node, slicing, i);
      x.period = !usage.used || period == x.period ? period : std::nullopt;
    }
    usage = {true, usage.written || Writes(operand.access)};
  }
  if (role == Role::kInside) units_ = std::gcd(units_, slicing.units());
  members_.push_back(std::move(member));
}

std::vector<TileAlias> FindTileAliases(const Stretch& stretch) {
  const TilingFacts& facts = stretch.facts();
  const std::vector<Stretch::Touched>& touched = stretch.touched();
  // The other arm of a branch may need the result and the source apart.
  if (facts.nesting[stretch.begin()].opener) return {};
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
