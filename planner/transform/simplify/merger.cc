#include "planner/transform/simplify/merger.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>

#include "llvm/ADT/STLExtras.h"
#include "planner/analysis/lifetimes.h"
#include "planner/ir/relocation.h"
#include "planner/ops/ops.h"
#include "schema/limits.h"

namespace memplan {
namespace {

// Of one storage, for one merge. Past it the merge is declined, so that the
// work stays linear.
constexpr int kMaxOverlapTests = 1024;
constexpr int kMaxMergeAttempts = 4;

Lifetime HullOf(Lifetime a, Lifetime b) {
  return {std::min(a.begin, b.begin), std::max(a.end, b.end)};
}

// x + 0 is not among them for floats: it turns -0 into 0.
bool IsExactIdentity(const Attributes& attributes, DType dtype) {
  if (attributes.literals.size() != 1) return false;
  const fb::Literal& literal = attributes.literals[0];
  const bool real = IsFloat(attributes.compute);
  if (real != IsFloat(dtype) ||
      ElementBytes(attributes.compute) < ElementBytes(dtype)) {
    return false;
  }
  const bool one = real ? literal.real() == 1 : literal.integer() == 1;
  const bool zero = real ? literal.real() == 0 : literal.integer() == 0;
  switch (attributes.function) {
    case Function::kMul:
      return one;
    case Function::kDiv:
    case Function::kPow:
      return one && literal.slot() == 1;
    case Function::kAdd:
      return zero && !real;
    case Function::kSub:
      return zero && literal.slot() == 1 && !std::signbit(literal.real());
    default:
      return false;
  }
}

// Whether no element comes twice. It may miss that of interleaved axes, and
// then says false.
bool HasDistinctElements(const Tensor& x) {
  llvm::SmallVector<std::pair<int64_t, int64_t>, 4> axes;
  for (size_t i = 0; i < x.rank(); ++i) {
    if (x.shape[i] > 1) axes.emplace_back(std::abs(x.strides[i]), x.shape[i]);
  }
  llvm::sort(axes);
  int64_t reach = 0;
  for (const auto& [stride, extent] : axes) {
    if (stride <= reach) return false;
    reach += stride * (extent - 1);
  }
  return true;
}

// As Relocation does, and with the terms of `to` and of the view.
std::optional<Tensor> MovedView(const Tensor& view, const Tensor& from,
                                const Tensor& to) {
  std::optional<Tensor> moved;
  if (view.dtype == to.dtype && HaveEqualStrides(from, to)) {
    moved = view;
    moved->storage = to.storage;
    moved->offset += to.offset;
  } else {
    moved = Relocation(from, to).Apply(view);
  }
  if (moved) moved->terms.append(to.terms);
  return moved;
}

bool ClobbersAnOperand(const Node& node) {
  for (size_t i = 0; i < node.operands.size(); ++i) {
    if (node.operands[i].present() && ClobbersInput(node, i)) return true;
  }
  return false;
}

// True unless the peak rose; then `frozen` gains the places where it did.
bool MergeWithinPeak(Graph& graph, EntryPoint& entry, int64_t alignment,
                     int64_t peak, llvm::function_ref<void(Merger&)> choose,
                     std::set<int64_t>& frozen, std::vector<OriginId>& sites) {
  Merger merger(graph, entry, alignment, frozen);
  choose(merger);
  const std::vector<int64_t> positions = merger.Finish(sites);
  if (sites.empty()) return true;
  const std::vector<int64_t> live = LiveBytes(graph, entry, alignment);
  bool within = true;
  for (size_t i = 0; i < live.size(); ++i) {
    if (live[i] <= peak) continue;
    within = false;
    frozen.insert(positions[i]);
    // An input that nothing reads is live at whichever node comes first.
    if (i == 0) frozen.insert(0);
  }
  return within;
}

}  // namespace

bool IsPlainCopy(const Node& node) {
  if (node.operands.size() != CopyOp::kCount) return false;
  const DType dtype = node.tensor(CopyOp::kX).dtype;
  return dtype == node.tensor(CopyOp::kY).dtype &&
         (node.op == Op::kCopy || (node.op == Op::kElementwise &&
                                   IsExactIdentity(node.attributes, dtype)));
}

Merger::Merger(Graph& graph, EntryPoint& entry, int64_t alignment,
               const std::set<int64_t>& frozen)
    : graph_(graph),
      nodes_(entry.nodes),
      alignment_(alignment),
      frozen_(frozen),
      nesting_(FindNesting(entry.nodes)),
      tracked_(graph.storages.size()),
      aliases_(entry.nodes.size()),
      live_(LiveBytes(graph, entry, alignment)),
      removed_(entry.nodes.size()) {
  const UseLists lists(graph, entry);
  const std::vector<Usage> usages = FindUsages(graph, entry);
  for (size_t i = 0; i < usages.size(); ++i) {
    const auto id = static_cast<StorageId>(i);
    const std::span<const Use> uses = lists.of(id);
    if (uses.empty()) continue;
    Tracked& tracked = tracked_[i];
    tracked.life = {*usages[i].first, usages[i].end()};
    if (graph.storages[i].space == Space::kArena) {
      tracked.bytes = RoundUp(graph.storages[i].size_bytes(), alignment);
    }
    tracked.input = lists.IsInput(id);
    tracked.escapes = lists.Escapes(id);
    tracked.may_alias = lists.MayAlias(id);
    tracked.stream = nodes_[uses[0].node].stream;
    for (const Use& use : uses) {
      if (tracked.stream != nodes_[use.node].stream) tracked.stream.reset();
      std::set<Slot>& slots =
          Writes(use.access) ? tracked.writes : tracked.reads;
      slots.emplace_hint(slots.end(), use.node, use.operand);
    }
  }
  for (const InPlaceAlias& step : FindInPlaceAliases(graph, entry, lists)) {
    aliases_[step.node] = {step, Of(At({step.node, step.result}).tensor).bytes};
  }
}

Lifetime Merger::LifeOf(uint32_t node, size_t operand) const {
  return Of(nodes_[node].operands[operand].tensor).life;
}

void Merger::Try(Merge merge, llvm::ArrayRef<uint32_t> candidates) {
  size_t count = candidates.size();
  while (count > 1 && !TryTogether(merge, candidates.take_front(count))) {
    count -= std::max<size_t>(count / 4, 1);
  }
  for (const uint32_t node : candidates.drop_front(count > 1 ? count : 0)) {
    TryTogether(merge, node);
  }
}

bool Merger::TryTogether(Merge merge, llvm::ArrayRef<uint32_t> candidates) {
  const size_t vacated = merge == Merge::kIntoSource ? CopyOp::kY : CopyOp::kX;
  Lifetime affected = LifeOf(candidates[0], vacated);
  for (const uint32_t node : candidates) {
    affected = HullOf(affected, LifeOf(node, vacated));
  }
  if (IsFrozen(affected)) return false;

  const int64_t peak = live_.Peak(affected);
  const size_t merged_before = merged_at_.size();
  for (const uint32_t node : candidates) {
    const size_t mark = undo_.size();
    const std::optional<Move> move = MoveFor(merge, node);
    if (move && Make(*move, node)) {
      merged_at_.push_back(node);
    } else {
      RollBack(mark);
    }
  }
  if (merge == Merge::kIntoDestination) {
    for (const InPlaceAlias& step : std::vector(lost_))
      RestoreAliases(step, peak);
  }
  const bool pays = live_.Peak(affected) <= peak;
  if (!pays) {
    RollBack(0);
    merged_at_.resize(merged_before);
  }
  undo_.clear();
  lost_.clear();
  return pays;
}

// A step that now writes a part of a storage runs in place again if its operand
// is made there too, as with a convolution and a ReLU before a concatenation.
// The step before it may then be in the same position. Values that share a
// storage hide from fusion, so only a chain of moves that gains is kept.
void Merger::RestoreAliases(InPlaceAlias step, int64_t most_bytes) {
  Lifetime chain = {step.node, step.node + 1};
  int64_t best_bytes = live_.Peak(chain);
  size_t mark = undo_.size();
  while (step.node == chain.begin && !removed_[step.node]) {
    const Move move = {At({step.node, step.operand}).tensor,
                       At({step.node, step.result}).tensor};
    const Lifetime life = Of(move.from).life;
    if (move.from.dtype != move.to.dtype || life.end != step.node + 1 ||
        IsFrozen(life) || !CanVacate(move.from, step.node) ||
        !CanHost(move, step.node, /*written=*/true)) {
      break;
    }
    const int64_t earlier_bytes = live_.Peak({life.begin, step.node});
    most_bytes = std::max(most_bytes, earlier_bytes);
    best_bytes = std::max(best_bytes, earlier_bytes);
    if (!Redirect(move, step.node)) break;
    Account(move);
    chain.begin = life.begin;
    const int64_t bytes = live_.Peak(chain);
    if (bytes < best_bytes && bytes <= most_bytes) {
      best_bytes = bytes;
      mark = undo_.size();
    }
    step = lost_.back();
  }
  RollBack(mark);
}

bool Merger::IsFrozen(Lifetime nodes) const {
  const auto frozen = frozen_.lower_bound(nodes.begin);
  return frozen != frozen_.end() && *frozen < nodes.end;
}

// Whether `x` is a whole temporary that is born and dies each time that the
// node runs.
bool Merger::CanVacate(const Tensor& x, uint32_t node) const {
  const Tracked& moving = Of(x);
  const Lifetime body = nesting_[node].body;
  return body.begin <= moving.life.begin && moving.life.end <= body.end &&
         moving.bytes > 0 && moving.stream && !moving.input &&
         !moving.escapes && !moving.may_alias && CoversStorage(graph_, x);
}

// Whether the new place is free for the value's life before the node, in which
// it may be `written`, and keeps the value after the node.
bool Merger::CanHost(const Move& move, uint32_t node, bool written) const {
  const Tracked& moving = Of(move.from);
  const Tracked& host = Of(move.to);
  const bool constant = graph_.storage(move.to.storage).space == Space::kWeight;
  if (move.to.storage == move.from.storage || host.may_alias ||
      (!constant && host.stream != moving.stream) ||
      MayTouch(host.writes, {node + 1, moving.life.end}, move.to)) {
    return false;
  }
  const Lifetime before = {moving.life.begin, node};
  return !written ||
         (host.bytes > 0 && !host.input && HasDistinctElements(move.to) &&
          !MayTouch(host.reads, {before.begin, node + 1}, move.to) &&
          !MayTouch(host.writes, before, move.to));
}

std::optional<Merger::Move> Merger::MoveFor(Merge merge, uint32_t node) {
  const std::vector<Operand>& operands = nodes_[node].operands;
  const bool backwards = merge == Merge::kIntoDestination;
  const Tensor from = (backwards ? operands.front() : operands.back()).tensor;
  if (!CanVacate(from, node) || (!backwards && Of(from).life.begin != node)) {
    return std::nullopt;
  }
  if (merge == Merge::kIntoScalar) {
    if (Of(from).bytes <= RoundUp(ElementBytes(from.dtype), alignment_)) {
      return std::nullopt;
    }
    return Move{from, NewScalarFor(node)};
  }
  Move move = {from, (backwards ? operands.back() : operands.front()).tensor};
  if (!CanHost(move, node, backwards)) return std::nullopt;
  return move;
}

bool Merger::Make(const Move& move, uint32_t node) {
  if (nodes_[node].op != Op::kFill) {
    removed_[node] = true;
    undo_.push_back([this, node] { removed_[node] = false; });
  }
  if (!Redirect(move, node)) return false;
  Account(move);
  return true;
}

Tensor Merger::NewScalarFor(uint32_t fill) {
  const Tensor whole = nodes_[fill].tensor(FillOp::kY);
  const Tensor scalar =
      graph_.AddTensor(graph_.storage(whole.storage).name, whole.dtype, {});
  tracked_.push_back({.life = {fill, fill},
                      .bytes = RoundUp(ElementBytes(whole.dtype), alignment_)});
  Set(At({fill, FillOp::kY}).tensor, scalar);
  return *Broadcast(scalar, whole.shape);
}

bool Merger::MayTouch(const std::set<Slot>& slots, Lifetime when,
                      const Tensor& x) const {
  int tests = 0;
  for (auto slot = slots.lower_bound({static_cast<uint32_t>(when.begin), 0});
       slot != slots.end() && slot->first < when.end; ++slot) {
    if (++tests > kMaxOverlapTests ||
        (!removed_[slot->first] && MayOverlap(At(*slot).tensor, x))) {
      return true;
    }
  }
  return false;
}

// Fails, perhaps half way, if the storage changes after the node or a user
// cannot follow it.
bool Merger::Redirect(const Move& move, uint32_t node) {
  llvm::SmallVector<uint32_t, 8> users;
  for (const auto member : {&Tracked::reads, &Tracked::writes}) {
    std::set<Slot>& joined = Of(move.to).*member;
    for (const Slot& slot : Of(move.from).*member) {
      // A fill has been given its scalar already.
      if (removed_[slot.first] ||
          At(slot).tensor.storage != move.from.storage) {
        continue;
      }
      if (member == &Tracked::writes && slot.first > node) return false;
      std::optional<Tensor> view =
          MovedView(At(slot).tensor, move.from, move.to);
      if (!view || !TakesLayout(nodes_[slot.first], slot.second, *view)) {
        return false;
      }
      Set(At(slot).tensor, std::move(*view));
      joined.insert(slot);
      undo_.push_back([&joined, slot] { joined.erase(slot); });
      users.push_back(slot.first);
    }
  }
  return llvm::none_of(
      users, [&](uint32_t user) { return ClobbersAnOperand(nodes_[user]); });
}

void Merger::Account(const Move& move) {
  const Tracked& moving = Of(move.from);
  Tracked& host = Of(move.to);
  const Lifetime old = host.life;
  Set(host.life, HullOf(old, moving.life));
  AddLive(moving.life, -moving.bytes);
  AddLive({host.life.begin, old.begin}, host.bytes);
  AddLive({old.end, host.life.end}, host.bytes);
  const bool same_strides = HaveEqualStrides(move.from, move.to);
  for (const Lifetime life : {old, moving.life}) {
    if (life.begin == life.end) continue;
    RecheckAlias(life.begin, same_strides);
    RecheckAlias(life.end - 1, same_strides);
  }
}

// A step that loses the operand that it overwrote may have another.
void Merger::RecheckAlias(int64_t position, bool same_strides) {
  std::optional<Counted>& counted = aliases_[position];
  if (!counted) return;
  const Node& node = nodes_[position];
  const Tensor& y = node.operands[counted->step.result].tensor;
  const StorageId before = node.tensor(counted->step.operand).storage;
  const auto gives_way = [&](uint32_t operand) {
    const Tensor& x = node.tensor(operand);
    return MayOverwrite(graph_, node, operand, y) &&
           Of(x).life.end == position + 1 && !Of(x).escapes &&
           !Of(x).may_alias &&
           (SameElements(x.layout(), y.layout()) ||
            (same_strides && x.storage == before));
  };
  if (!removed_[position] && Of(y).life.begin == position &&
      CoversStorage(graph_, y)) {
    for (uint32_t i = 0; i < node.operands.size(); ++i) {
      if (gives_way(i)) return Set(counted->step.operand, i);
    }
  }
  AddLive({position, position + 1}, counted->bytes);
  lost_.push_back(counted->step);
  undo_.push_back([this] { lost_.pop_back(); });
  Set(counted, {});
}

void Merger::AddLive(Lifetime nodes, int64_t bytes) {
  live_.Add(nodes, bytes);
  undo_.push_back([this, nodes, bytes] { live_.Add(nodes, -bytes); });
}

void Merger::RollBack(size_t mark) {
  for (; undo_.size() > mark; undo_.pop_back()) undo_.back()();
}

std::vector<int64_t> Merger::Finish(std::vector<OriginId>& sites) {
  for (uint32_t i = 0; i < nodes_.size(); ++i) {
    if (!removed_[i] && !frozen_.contains(i) && IsPlainCopy(nodes_[i]) &&
        SameElements(nodes_[i].tensor(CopyOp::kX),
                     nodes_[i].tensor(CopyOp::kY))) {
      removed_[i] = true;
      merged_at_.push_back(i);
    }
  }
  llvm::sort(merged_at_);
  for (const uint32_t node : merged_at_) sites.push_back(nodes_[node].origin);
  std::vector<int64_t> positions;
  for (size_t i = 0; i < nodes_.size(); ++i) {
    if (removed_[i]) continue;
    if (positions.size() != i) nodes_[positions.size()] = std::move(nodes_[i]);
    positions.push_back(static_cast<int64_t>(i));
  }
  nodes_.resize(positions.size());
  return positions;
}

// The merger applies MayOverwrite only to the steps next to a merge. It misses
// one that ran in place thanks to the layout of a distant value, so the result
// is counted again.
Rewritten MergeStorages(Graph graph, int64_t alignment,
                        llvm::function_ref<void(Merger&)> choose) {
  std::vector<OriginId> sites;
  for (EntryPoint& entry : graph.entry_points) {
    if (entry.nodes.empty()) continue;
    const int64_t peak = std::ranges::max(LiveBytes(graph, entry, alignment));
    std::set<int64_t> frozen;
    for (int i = 0; i < kMaxMergeAttempts && peak < kMaxBytes; ++i) {
      EntryPoint merged = entry;
      std::vector<OriginId> found;
      if (MergeWithinPeak(graph, merged, alignment, peak, choose, frozen,
                          found)) {
        entry = std::move(merged);
        llvm::append_range(sites, found);
        break;
      }
    }
  }
  return {std::move(graph), std::move(sites)};
}

}  // namespace memplan
