#include "planner/transform/stream/stretches.h"

#include <bit>
#include <numeric>

#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/SetVector.h"
#include "planner/ops/ops.h"
#include "planner/transform/stream/loops.h"
#include "schema/limits.h"

namespace memplan::stream {
namespace {

// Bounds the work for an image of any height.
constexpr int64_t kMostTurns = 1024;
// Bounds the work of the whole search, in turns that are tried out.
constexpr int64_t kMostTurnsTried = 500'000;

}  // namespace

RowStretches::RowStretches(const Graph& graph, const EntryPoint& entry,
                           int64_t alignment, const StepCosts& costs)
    : graph_(graph),
      entry_(entry),
      alignment_(alignment),
      costs_(costs),
      rows_(graph, entry.nodes),
      uses_(graph, entry),
      nesting_(FindNesting(entry.nodes)),
      usages_(FindUsages(graph, entry)),
      waiting_bytes_(size() + 2),
      timings_(TimeSteps(graph, entry, costs)) {
  for (uint32_t i = 0; i < usages_.size(); ++i) {
    const auto id = static_cast<StorageId>(i);
    if (!usages_[i].first) continue;
    waiting_bytes_[uses_.IsInput(id) ? 0 : *usages_[i].first + 1] +=
        BytesOf(id);
    waiting_bytes_[EndOf(id)] -= BytesOf(id);
  }
  std::partial_sum(waiting_bytes_.begin(), waiting_bytes_.end(),
                   waiting_bytes_.begin());
  for (const StepTiming& step : timings_) total_time_ += step.runs * step.time;
}

int64_t RowStretches::BytesOf(StorageId id) const {
  const Storage& storage = graph_.storage(id);
  return storage.space == Space::kArena
             ? RoundUp(storage.size_bytes(), alignment_)
             : 0;
}

int64_t RowStretches::EndOf(StorageId id) const {
  return uses_.Escapes(id) ? size() + 1 : usages_[Index(id)].end();
}

bool RowStretches::CanStream(uint32_t index) const {
  const Node& node = entry_.nodes[index];
  const auto is_assertion = RulesOf(node.op).is_assertion;
  return KindOf(node.op) == OpKind::kPure && node.stream == 0 &&
         !HasEmptyOperand(node) &&
         nesting_[index].depth + kDeepestRowLoops <= kMaxRegionDepth &&
         (is_assertion == nullptr || !is_assertion(node)) &&
         llvm::all_of(rows_.sweep(index).passes, [&](const Pass& pass) {
           return !uses_.MayAlias(pass.storage) &&
                  usages_[Index(pass.storage)].ends.size() == 1;
         });
}

RowStretch& RowStretches::Describe(uint32_t begin, uint32_t end) {
  const auto [place, is_new] = described_.try_emplace({begin, end});
  RowStretch& stretch = place->second;
  if (!is_new) return stretch;
  stretch = {begin, end, {}, waiting_bytes_[begin]};
  llvm::SmallSetVector<uint32_t, 16> touched;
  int64_t units = 1;
  for (uint32_t i = begin; i < end; ++i) {
    units = std::max(units, rows_.sweep(i).units);
    for (const Pass& pass : rows_.sweep(i).passes)
      touched.insert(Index(pass.storage));
  }
  stretch.thickest = std::bit_floor<uint64_t>(units - 1);
  stretch.thinnest = std::bit_ceil<uint64_t>(DivideUp(units, kMostTurns));
  std::vector<StorageId> dying;
  std::vector<StorageId> born;
  for (const uint32_t index : touched) {
    const auto id = static_cast<StorageId>(index);
    const bool is_born = !uses_.IsInput(id) && usages_[index].first >= begin;
    if (BytesOf(id) == 0) continue;
    if (EndOf(id) <= end) {
      (is_born ? stretch.inner : dying).push_back(id);
    } else if (is_born) {
      born.push_back(id);
      stretch.whole_bytes += BytesOf(id);
    }
  }
  stretch.takeover = FindTakeover(stretch, dying, born);
  return stretch;
}

std::optional<Takeover> RowStretches::FindTakeover(
    const RowStretch& stretch, llvm::ArrayRef<StorageId> dying,
    llvm::ArrayRef<StorageId> born) const {
  const auto size_of = [&](StorageId id) {
    return graph_.storage(id).size_bytes();
  };
  const auto has_rows = [&](StorageId id) { return rows_.image(id).rows > 1; };
  std::optional<StorageId> input;
  for (const StorageId id : dying) {
    if (has_rows(id) && !uses_.IsWrittenIn(id, stretch.begin, stretch.end) &&
        (!input || size_of(id) > size_of(*input))) {
      input = id;
    }
  }
  std::optional<Takeover> best;
  for (const StorageId id : born) {
    const bool is_only_made = llvm::all_of(uses_.of(id), [&](const Use& use) {
      return use.access ==
             (use.node < stretch.end ? Access::kWrite : Access::kRead);
    });
    if (input && has_rows(id) && rows_.image(id).planes == 1 && is_only_made &&
        size_of(id) <= size_of(*input) &&
        (!best || size_of(id) > size_of(best->result))) {
      best = {id, *input};
    }
  }
  return best;
}

PipelineCost RowStretches::LeastCostOf(const RowStretch& stretch,
                                       int64_t thickness) const {
  PipelineCost cost;
  // Buffers under overlapping windows are never transient.
  llvm::SmallDenseMap<uint32_t, int64_t, 16> heights;
  for (uint32_t i = stretch.begin; i < stretch.end; ++i) {
    const int64_t turns = DivideUp(rows_.sweep(i).units, thickness);
    cost.delay +=
        timings_[i].runs * timings_[i].fixed * static_cast<double>(turns - 1);
    for (const Pass& pass : rows_.sweep(i).passes) {
      const Reach& reach = pass.reach;
      if (Writes(pass.access) || reach.first.count() <= reach.step ||
          reach.step == 0 || rows_.sweep(i).units < 3 * thickness) {
        continue;
      }
      int64_t& height = heights[Index(pass.storage)];
      height = std::max(height, reach.Of({thickness, 2 * thickness}).count());
    }
  }
  for (const StorageId id : stretch.inner)
    cost.buffer_bytes += rows_.image(id).BytesOf(heights.lookup(Index(id)));
  return cost;
}

PipelineCost RowStretches::CostOf(RowStretch& stretch, int64_t thickness,
                                  bool takes_over) {
  const std::pair key(thickness, takes_over);
  if (!stretch.costs.contains(key)) {
    if (turns_tried_ > kMostTurnsTried) return {kMaxBytes};
    const Pipeline pipeline(rows_, stretch.Spec(thickness, takes_over));
    turns_tried_ += std::ssize(pipeline.turns());
    stretch.costs[key] = {pipeline.PeakBytes(alignment_), DelayOf(pipeline)};
  }
  return stretch.costs[key];
}

double RowStretches::DelayOf(const Pipeline& pipeline) const {
  const auto real = [](int64_t count) { return static_cast<double>(count); };
  const PipelineSpec& spec = pipeline.spec();
  double time = 0;
  for (uint32_t i = spec.begin; i < spec.end; ++i) time -= timings_[i].fixed;
  for (const Pipeline::Turn& turn : pipeline.turns()) {
    for (const Pipeline::Hold& hold : turn.holds) {
      const Image& image = rows_.image(pipeline.buffers()[hold.buffer].storage);
      const int64_t kept = hold.kept_rows();
      const int64_t moved = turn.node ? 0 : turn.units.count();
      const int64_t copies =
          (kept > 0 ? DivideUp(kept, hold.top - hold.old_top) : 0) +
          (moved > 0 ? 1 : 0);
      time += costs_.step * real(copies) +
              costs_.copied_byte * real(image.BytesOf(kept + moved));
    }
    if (!turn.node) continue;
    const StepTiming& timing = timings_[*turn.node];
    const int64_t units = rows_.sweep(*turn.node).units;
    time += timing.fixed;
    if (turn.units.count() < units)
      time += timing.if_thin * real(turn.units.count() % kWinogradRows) /
              real(units);
  }
  return std::max(time, 0.0) * timings_[spec.begin].runs;
}

}  // namespace memplan::stream
