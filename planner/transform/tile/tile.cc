#include "planner/transform/tile/tile.h"

#include <algorithm>
#include <deque>
#include <limits>
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "planner/analysis/footprint.h"
#include "planner/ir/visit.h"
#include "planner/ops/ops.h"
#include "planner/transform/tile/stretch.h"
#include "schema/limits.h"

namespace memplan {
namespace {

constexpr int64_t kMaxEfficientSlices = 64;
constexpr int64_t kMaxSlices = 1024;
// Each node may end a stretch of each length, and each is costed node by node.
// Longer graphs get shorter stretches, to bound that work.
constexpr int64_t kLongestStretch = 64;
constexpr int64_t kLongestStretchOfMany = 16;
constexpr size_t kManyNodes = 10'000;

struct Candidate {
  uint32_t begin = 0;
  uint32_t end = 0;
  // Of the last node.
  const TileAxis* axis = nullptr;
  StretchCost cost;
  // Units in a slice, at the least.
  int64_t thinnest = 1;
};

struct ChosenLoop {
  const Candidate* candidate = nullptr;
  // Units in a slice.
  int64_t count = 0;
};

// The thickest slice that keeps within `bytes`, which the thinnest must.
int64_t ChooseThickness(const Candidate& candidate, int64_t bytes) {
  const StretchCost& cost = candidate.cost;
  const auto fitting = static_cast<int64_t>(std::min<__int128>(
      __int128{bytes - cost.whole_bytes} * cost.units / cost.sliced_bytes,
      cost.units / 2));
  // A few more slices are better than the body twice, for a remainder.
  const int64_t fewest = DivideUp(cost.units, fitting);
  for (int64_t slices = fewest;
       slices < 2 * fewest && cost.units / slices >= candidate.thinnest;
       ++slices) {
    if (cost.units % slices == 0) return cost.units / slices;
  }
  return std::max(DivideUp(cost.units, fewest), candidate.thinnest);
}

// Covers the nodes of one entry point with stretches that do not overlap.
class Cover {
 public:
  Cover(const Graph& graph, const EntryPoint& entry, const Goal& goal,
        Grain grain)
      : longest_(entry.nodes.size() > kManyNodes ? kLongestStretchOfMany
                                                 : kLongestStretch),
        facts_(graph, entry, goal.alignment, longest_),
        live_(LiveBytes(graph, entry, goal.alignment)) {
    const int64_t bytes = std::max(goal.bytes, facts_.floor_bytes);
    // One past the latest node that holds too much.
    int64_t pressed = 0;
    for (uint32_t last = 0; last < entry.nodes.size(); ++last) {
      if (live_[last] > bytes) pressed = last + 1;
      if (pressed == 0 || last - pressed >= longest_) continue;
      for (const TileAxis& axis : facts_.axes[last]) {
        if (!axis.folded) AddCandidates(last, axis, bytes, grain);
      }
    }
  }

  const TilingFacts& facts() const { return facts_; }

  int64_t LowestPeak() const {
    std::vector<int64_t> lowest(size() + 1);
    auto next = candidates_.begin();
    for (uint32_t end = 1; end <= size(); ++end) {
      lowest[end] = std::max(lowest[end - 1], live_[end - 1]);
      for (; next != candidates_.end() && next->end == end; ++next) {
        lowest[end] = std::min(lowest[end],
                               std::max(lowest[next->begin],
                                        next->cost.PeakBytes(next->thinnest)));
      }
    }
    return lowest.back();
  }

  // In order. `bytes` is at least LowestPeak.
  std::vector<ChosenLoop> CheapestWithin(int64_t bytes) const {
    constexpr double kNever = std::numeric_limits<double>::infinity();
    std::vector<double> costs(size() + 1);
    std::vector<ChosenLoop> ending_at(size() + 1);
    auto next = candidates_.begin();
    for (uint32_t end = 1; end <= size(); ++end) {
      costs[end] = live_[end - 1] <= bytes ? costs[end - 1] : kNever;
      for (; next != candidates_.end() && next->end == end; ++next) {
        if (next->cost.PeakBytes(next->thinnest) > bytes) continue;
        const int64_t count = ChooseThickness(*next, bytes);
        const double cost =
            costs[next->begin] +
            next->cost.overhead_bytes *
                static_cast<double>(DivideUp(next->cost.units, count) - 1);
        if (cost >= costs[end]) continue;
        costs[end] = cost;
        ending_at[end] = {&*next, count};
      }
    }
    std::vector<ChosenLoop> chosen;
    for (uint32_t end = size(); end > 0;) {
      const ChosenLoop& loop = ending_at[end];
      if (loop.candidate != nullptr) chosen.push_back(loop);
      end = loop.candidate != nullptr ? loop.candidate->begin : end - 1;
    }
    std::ranges::reverse(chosen);
    return chosen;
  }

 private:
  uint32_t size() const { return facts_.entry.nodes.size(); }

  void AddCandidates(uint32_t last, const TileAxis& axis, int64_t goal_bytes,
                     Grain grain) {
    std::optional<Stretch> stretch = Stretch::From(facts_, last, axis);
    int64_t untiled_bytes = live_[last];
    for (int64_t length = 1; stretch && length < longest_ && stretch->Grow();
         ++length) {
      const uint32_t begin = stretch->begin();
      untiled_bytes = std::max(untiled_bytes, live_[begin]);
      if (untiled_bytes <= goal_bytes ||
          stretch->member(begin).role != Stretch::Role::kInside) {
        continue;
      }
      const StretchCost cost = CostOf(*stretch);
      const int64_t slices =
          grain == Grain::kAny
              ? kMaxSlices
              : std::min(cost.efficient_slices, kMaxEfficientSlices);
      const int64_t thinnest =
          std::min(DivideUp(cost.units, slices), cost.units / 2);
      if (slices > 1 && cost.sliced_bytes > 0 &&
          cost.PeakBytes(thinnest) < untiled_bytes) {
        candidates_.push_back({begin, last + 1, &axis, cost, thinnest});
      }
    }
  }

  int64_t longest_;
  TilingFacts facts_;
  std::vector<int64_t> live_;
  // In order of their ends.
  std::vector<Candidate> candidates_;
};

// The stretch's nodes with those inside it as a loop over slices of `count`
// units, and once more for any remainder. Adds their storages to `graph`, which
// began as a copy of the stretch's. `index` counts the whole slices.
class LoopWriter {
 public:
  LoopWriter(const Stretch& stretch, Graph& graph)
      : stretch_(stretch),
        source_(stretch.facts().entry.nodes),
        graph_(graph) {}

  std::vector<Node> Emit(int64_t count, VariableId index) && {
    const int64_t units = stretch_.units();
    const Node& last = source_[stretch_.end() - 1];
    CopyAll(Role::kBefore);
    ForEach(Role::kInside, [&](const Node& node, Slicing slicing) {
      if (slicing.axis->summed) StartSum(node);
    });
    Add(Op::kLoop, last, {}).attributes.variable = Index(index);
    AddSlice({units, 0, count, index}, ".slice");
    Add(Op::kEnd, last, {});
    if (const int64_t rest = units % count; rest > 0) {
      AddSlice({units, units - rest, rest}, ".rest");
    }
    CopyAll(Role::kAfter);
    return std::move(nodes_);
  }

 private:
  using Role = Stretch::Role;

  void ForEach(Role role,
               llvm::function_ref<void(const Node&, Slicing)> visit) const {
    for (uint32_t i = stretch_.begin(); i < stretch_.end(); ++i) {
      const Stretch::Member& member = stretch_.member(i);
      if (member.role == role) visit(source_[i], member.slicing);
    }
  }

  void CopyAll(Role role) {
    ForEach(role, [&](const Node& node, Slicing) { nodes_.push_back(node); });
  }

  Node& Add(Op op, const Node& like, std::vector<Operand> operands) {
    return nodes_.emplace_back(
        Node{op, {}, std::move(operands), like.origin, like.stream});
  }

  Attributes& Apply(Function function, const Node& like,
                    std::vector<Operand> operands) {
    Node& node = Add(Op::kElementwise, like, std::move(operands));
    node.attributes.function = function;
    node.attributes.compute = node.operands.back().tensor.dtype;
    return node.attributes;
  }

  static std::optional<ScaledBias> TakeBias(Node& node) {
    const auto take = RulesOf(node.op).take_bias;
    return take != nullptr ? take(node) : std::nullopt;
  }

  // A sum starts as the node's bias.
  void StartSum(Node node) {
    const Tensor& sum = node.operands.back().tensor;
    if (const std::optional<ScaledBias> bias = TakeBias(node)) {
      Apply(Function::kMul, node, {Read(bias->x), Write(sum)}).literals = {
          {0, bias->scale, 1}};
    } else {
      Add(Op::kFill, node, {Write(sum)}).attributes.literals = {{}};
    }
  }

  void AddToSum(Node node) {
    const Tensor sum = node.operands.back().tensor;
    TakeBias(node);
    if (const auto accumulate = RulesOf(node.op).accumulate) {
      accumulate(node);
      return nodes_.push_back(std::move(node));
    }
    const Tensor part =
        AddRelatedTensor(graph_, sum.storage, ".part", sum.dtype, sum.shape);
    node.operands.back().tensor = part;
    nodes_.push_back(node);
    Apply(Function::kAdd, node, {Read(sum), Read(part), Write(sum)});
  }

  void AddSlice(const Portion& portion, const char* suffix) {
    Renaming sliced;
    for (const Stretch::Touched& x : stretch_.touched()) {
      if (!stretch_.IsSliceOnly(x)) continue;
      const Storage& whole = stretch_.facts().graph.storage(x.storage);
      sliced[x.storage] =
          AddRelatedTensor(graph_, x.storage, suffix, whole.dtype,
                           {portion.Of(ElementCount(whole.shape))})
              .storage;
    }
    ForEach(Role::kInside, [&](const Node& node, Slicing slicing) {
      Node slice = SliceNode(node, slicing, portion, sliced);
      if (slicing.axis->summed) return AddToSum(std::move(slice));
      nodes_.push_back(std::move(slice));
    });
  }

  const Stretch& stretch_;
  const std::vector<Node>& source_;
  Graph& graph_;
  std::vector<Node> nodes_;
};

class Tiler {
 public:
  explicit Tiler(const Graph& graph) : result_{graph} {}

  void Rewrite(size_t entry, const TilingFacts& facts,
               const std::vector<ChosenLoop>& loops) {
    std::vector<Node>& old = result_.graph.entry_points[entry].nodes;
    std::vector<Node> nodes;
    uint32_t done = 0;
    const auto keep_until = [&](uint32_t end) {
      for (; done < end; ++done) nodes.push_back(std::move(old[done]));
    };
    for (const auto& [candidate, count] : loops) {
      const auto index = IndexOver(candidate->cost.units / count);
      if (!index) continue;
      Stretch stretch =
          Stretch::From(facts, candidate->end - 1, *candidate->axis).value();
      while (stretch.begin() > candidate->begin) stretch.Grow();
      keep_until(stretch.begin());
      for (Node& node :
           LoopWriter(stretch, result_.graph).Emit(count, *index)) {
        nodes.push_back(std::move(node));
      }
      for (const auto& [result, source] : FindTileAliases(stretch)) {
        renamed_[result] = Renamed(renamed_, source);
      }
      result_.sites.push_back(old[stretch.end() - 1].origin);
      done = stretch.end();
    }
    keep_until(old.size());
    old = std::move(nodes);
  }

  Rewritten Finish() && {
    ForEachTensor(result_.graph,
                  [&](Tensor& x) { x.storage = Renamed(renamed_, x.storage); });
    return std::move(result_);
  }

 private:
  // These loops never nest, so those of one length share their index.
  std::optional<VariableId> IndexOver(int64_t count) {
    if (!indices_.contains(count)) {
      if (result_.graph.variables.size() >= kMaxVariables) return std::nullopt;
      indices_[count] =
          result_.graph.AddVariable({"slice", VariableKind::kLoopIndex, count});
    }
    return indices_[count];
  }

  Rewritten result_;
  // The storage that each result has taken over.
  Renaming renamed_;
  std::map<int64_t, VariableId> indices_;
};

}  // namespace

Rewritten Tile(const Graph& graph, const Goal& goal, Grain grain) {
  std::deque<Cover> covers;
  int64_t bytes = goal.bytes;
  for (const EntryPoint& entry : graph.entry_points) {
    bytes = std::max(
        bytes, covers.emplace_back(graph, entry, goal, grain).LowestPeak());
  }
  Tiler tiler(graph);
  for (size_t i = 0; i < covers.size(); ++i) {
    tiler.Rewrite(i, covers[i].facts(), covers[i].CheapestWithin(bytes));
  }
  return std::move(tiler).Finish();
}

}  // namespace memplan
