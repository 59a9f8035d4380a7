// Chooses layouts. Convolutions ask for channels-last images, and norms for
// rows. The wish spreads through the steps that are fast in any layout that
// their operands share. A storage keeps its layout if any of its users objects.
#include <algorithm>
#include <deque>
#include <map>
#include <set>

#include "llvm/ADT/STLExtras.h"
#include "planner/analysis/footprint.h"
#include "planner/build/views.h"
#include "planner/ir/relocation.h"
#include "planner/ops/ops.h"
#include "planner/transform/speed/handoffs.h"
#include "planner/transform/speed/speed.h"
#include "schema/limits.h"

namespace memplan::speed {
namespace {

// A convolution reads so few channels as quickly from planes.
constexpr int64_t kFewChannels = 4;
// These bound the work: for one storage, and for keeping the peak.
constexpr int kMaxProposals = 4;
constexpr int kMaxRetreats = 16;

using Relocations = std::map<StorageId, Relocation>;

// A step would be faster with this axis of its operand innermost.
struct Wish {
  Tensor x;
  size_t axis = 0;
};

std::vector<Wish> WishesOf(const std::vector<Node>& nodes) {
  std::vector<Wish> wishes;
  for (const Node& node : nodes) {
    if (HasEmptyOperand(node)) continue;
    if (IsConvolution(node)) {
      const Tensor& x = node.tensor(ConvOp::kX);
      if (x.shape[1] > kFewChannels) wishes.push_back({x, 1});
      wishes.push_back({node.tensor(ConvOp::kY), 1});
    } else if (node.op == Op::kNorm && node.attributes.axes == 1) {
      const Tensor& x = node.tensor(NormOp::kX);
      if (x.strides.back() > 1 && node.tensor(NormOp::kY).strides.back() == 1) {
        wishes.push_back({x, x.rank() - 1});
      }
    }
  }
  return wishes;
}

// Splits the axis of a copy along which `operand` passes a multiple of
// `stride`.
void SplitCopyAt(Node& copy, size_t operand, int64_t stride) {
  const Tensor x = copy.tensor(operand);
  for (size_t axis = 0; axis < x.rank() && x.rank() < kMaxRank; ++axis) {
    if (x.strides[axis] < 1 || stride % x.strides[axis] != 0) continue;
    const int64_t inner = stride / x.strides[axis];
    if (inner == 1 || inner >= x.shape[axis] || x.shape[axis] % inner != 0) {
      continue;
    }
    Dims shape = WithAxis(x.shape, axis + 1, inner);
    shape[axis] /= inner;
    for (Operand& side : copy.operands)
      side.tensor = ViewAs(side.tensor, shape);
    return;
  }
}

// A copy that merges the channels with a neighbour, as cutting an image into
// patches does, could not follow them to another place.
void UnmergeCopies(std::vector<Node>& nodes, const UseLists& uses,
                   const std::vector<Wish>& wishes) {
  std::set<std::pair<StorageId, int64_t>> borders;
  for (const auto& [x, axis] : wishes) {
    if (x.strides[axis] < 2 || !uses.IsPrivate(x.storage)) continue;
    borders.emplace(x.storage, x.strides[axis]);
    borders.emplace(x.storage, x.strides[axis] * x.shape[axis]);
  }
  for (const auto& [id, stride] : borders) {
    for (const Use& use : uses.of(id)) {
      Node& user = nodes[use.node];
      if (user.op == Op::kCopy && !HasEmptyOperand(user)) {
        SplitCopyAt(user, use.operand, stride);
      }
    }
  }
}

// Sees the storage as [outer, axis, inner] and makes it [outer, inner, axis].
// The view may be a part of it, as one input of a concatenation is.
std::optional<Relocation> WithAxisInnermost(const Graph& graph, const Tensor& x,
                                            size_t axis) {
  const Storage& storage = graph.storage(x.storage);
  const int64_t inner = x.strides[axis];
  const int64_t count = ElementCount(storage.shape);
  int64_t period = count;
  for (size_t i = 0; i < x.rank(); ++i) {
    if (x.shape[i] > 1 && x.strides[i] >= inner * x.shape[axis]) {
      period = std::min(period, x.strides[i]);
    }
  }
  if (period % inner != 0 || count % period != 0) return std::nullopt;
  const Dims shape = {count / period, period / inner, inner};
  return Relocation({x.storage, storage.dtype, shape, {period, inner, 1}},
                    {x.storage, storage.dtype, shape, {period, 1, shape[1]}});
}

bool Welcomes(const Node& user, size_t operand, const Tensor& view) {
  if (KindOf(user.op) != OpKind::kPure) return false;
  const bool has_rows =
      view.rank() > 0 && view.shape.back() > 1 && view.strides.back() == 1;
  return RulesOf(user.op).follows_layout || has_rows ||
         TakesLayout(user, operand, view);
}

class LayoutChooser {
 public:
  LayoutChooser(const Graph& graph, const EntryPoint& entry,
                const UseLists& uses)
      : graph_(graph),
        nodes_(entry.nodes),
        uses_(uses),
        proposals_(graph.storages.size()) {}

  Relocations Choose(const std::vector<Wish>& wishes) && {
    for (const auto& [x, axis] : wishes) Propose(x, axis);
    for (; !settled_.empty(); settled_.pop_front()) Spread(settled_.front());
    return std::move(chosen_);
  }

 private:
  void Propose(const Tensor& x, size_t axis) {
    int& proposals = proposals_[Index(x.storage)];
    if (proposals >= kMaxProposals || x.shape[axis] < 2 ||
        x.strides[axis] < 1 || !uses_.IsPrivate(x.storage)) {
      return;
    }
    ++proposals;
    if (x.strides[axis] != 1) {
      const std::optional<Relocation> relocation =
          WithAxisInnermost(graph_, x, axis);
      const auto agrees = [&](const Use& use) {
        const Node& user = nodes_[use.node];
        const auto view = relocation->Apply(user.tensor(use.operand));
        return view && Welcomes(user, use.operand, *view);
      };
      if (!relocation || !llvm::all_of(uses_.of(x.storage), agrees)) return;
      chosen_.emplace(x.storage, *relocation);
    }
    proposals = kMaxProposals;
    settled_.push_back(x.storage);
  }

  void Spread(StorageId id) {
    const auto relocation = chosen_.find(id);
    for (const Use& use : uses_.of(id)) {
      const Node& user = nodes_[use.node];
      if (!RulesOf(user.op).follows_layout || IsConvolution(user) ||
          HasEmptyOperand(user)) {
        continue;
      }
      Tensor x = user.tensor(use.operand);
      if (relocation != chosen_.end()) x = *relocation->second.Apply(x);
      for (size_t axis = 0; axis < x.rank(); ++axis) {
        if (x.strides[axis] != 1) continue;
        for (const Operand& other : user.operands) {
          if (other.present() && axis < other.tensor.rank() &&
              other.tensor.shape[axis] == x.shape[axis]) {
            Propose(other.tensor, axis);
          }
        }
      }
    }
  }

  const Graph& graph_;
  const std::vector<Node>& nodes_;
  const UseLists& uses_;
  // By storage. It is at the limit once the layout is settled.
  std::vector<int> proposals_;
  // Those whose neighbours have yet to be asked.
  std::deque<StorageId> settled_;
  Relocations chosen_;
};

EntryPoint Relocated(EntryPoint entry, const UseLists& uses,
                     const Relocations& relocations) {
  for (const auto& [id, relocation] : relocations) {
    for (const Use& use : uses.of(id)) {
      Tensor& x = entry.nodes[use.node].operands[use.operand].tensor;
      x = *relocation.Apply(x);
    }
  }
  return entry;
}

// A step between two layouts cannot run in place. Where that raises the peak,
// both of its sides stay as they were, which moves the border by a step.
void RelayEntry(const Graph& graph, EntryPoint& entry, int64_t alignment,
                std::vector<OriginId>& sites) {
  const std::vector<Wish> wishes = WishesOf(entry.nodes);
  if (wishes.empty()) return;
  const UseLists uses(graph, entry);
  EntryPoint unmerged = entry;
  UnmergeCopies(unmerged.nodes, uses, wishes);
  Relocations chosen = LayoutChooser(graph, unmerged, uses).Choose(wishes);
  if (chosen.empty()) return;
  const int64_t peak = std::ranges::max(LiveBytes(graph, entry, alignment));
  const std::vector<InPlaceAlias> aliases =
      FindInPlaceAliases(graph, entry, uses);
  for (int i = 0; i < kMaxRetreats; ++i) {
    EntryPoint trial = Relocated(unmerged, uses, chosen);
    const std::vector<int64_t> live = LiveBytes(graph, trial, alignment);
    if (std::ranges::max(live) <= peak) {
      for (const auto& [id, relocation] : chosen) {
        sites.push_back(entry.nodes[uses.of(id).front().node].origin);
      }
      entry = std::move(trial);
      return;
    }
    size_t undone = 0;
    for (const InPlaceAlias& step : aliases) {
      if (live[step.node] <= peak) continue;
      const Node& node = entry.nodes[step.node];
      undone += chosen.erase(node.tensor(step.operand).storage) +
                chosen.erase(node.tensor(step.result).storage);
    }
    if (undone == 0) return;
  }
}

}  // namespace
}  // namespace memplan::speed

namespace memplan {

Rewritten PutChannelsLast(Graph graph, int64_t alignment) {
  std::vector<OriginId> sites;
  for (EntryPoint& entry : graph.entry_points) {
    speed::RelayEntry(graph, entry, alignment, sites);
  }
  return {std::move(graph), std::move(sites)};
}

}  // namespace memplan
