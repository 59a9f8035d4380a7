#include "planner/transform/tile/stretch.h"

#include <algorithm>
#include <numeric>

#include "llvm/ADT/STLExtras.h"
#include "planner/analysis/footprint.h"
#include "planner/analysis/usage.h"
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
  size_t depth = 0;
  for (uint32_t i = 0; i < entry.nodes.size(); ++i) {
    const Node& node = entry.nodes[i];
    if (OpensRegion(node.op)) ++depth;
    if (node.op == Op::kEnd) --depth;
    depths.push_back(depth);
    fixed.push_back(HasEffects(node.op) || IsControl(node.op) ||
                    depth >= kMaxRegionDepth || ChangesAnAlias(node, uses));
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
// cut it alike. A sum is complete only after the loop, so has no other use.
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
    if (!period && !slicing.axis->summed) return false;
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

}  // namespace memplan
