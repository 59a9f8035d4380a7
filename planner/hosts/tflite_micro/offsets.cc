// The host puts each kernel's scratch into the lowest gap that our offsets
// leave for it, or else above the tensors, and each target asks for other
// sizes. So several layouts are tried, which keep different room free, and each
// is judged by repeating the host's planning for every target.
#include "planner/hosts/tflite_micro/offsets.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <map>
#include <numeric>
#include <set>
#include <tuple>
#include <utility>

#include "llvm/ADT/STLExtras.h"
#include "schema/limits.h"
#include "schema/support/error.h"

namespace memplan::tflite {
namespace {

// By tensor.
using Offsets = std::vector<int32_t>;
// A number of bytes for each target of the goal.
using PerTarget = std::vector<int64_t>;

// The most sets of overlaps that are considered.
constexpr size_t kOverlapSets = 32;
// A packing other than the first gets so many times less work.
constexpr int64_t kLesserWork = 8;

// The tensors as a placement problem.
struct Packing {
  struct Member {
    TensorIndex tensor = 0;
    size_t buffer = 0;
    int64_t offset = 0;
  };

  std::vector<Buffer> buffers;
  std::vector<Member> members;
  // By tick: the bytes that are live.
  std::vector<int64_t> load;
  size_t overlaps = 0;
};

// All that one operator's kernel asks for. The host finds room for the parts
// wherever there is room for their sum.
struct ScratchUse {
  Lifetime life;
  PerTarget bytes;
};

int64_t PeakOver(const Packing& packing, Lifetime life) {
  return *std::max_element(packing.load.begin() + life.begin,
                           packing.load.begin() + life.end);
}

// Blocks that overlap move together, as one buffer in the shape of a staircase:
//
//   offset ^  xxxx
//          |  xxx#yyy       # is the tick at which y is computed from x
//          |     #yyy
//          +-----------> tick
void AddStaircase(std::span<const Block* const> blocks,
                  std::span<const int64_t> depths, int64_t alignment,
                  Packing& packing) {
  Buffer buffer{
      .live = {blocks.front()->place.life.begin, blocks.back()->place.life.end},
      .alignment = alignment};
  int64_t last_high = 0;
  for (size_t i = 0; i < blocks.size(); ++i) {
    const int64_t low = depths.back() - depths[i];
    const int64_t high = low + RoundUp(blocks[i]->place.bytes, alignment);
    Lifetime alone = blocks[i]->place.life;
    if (i > 0) {
      buffer.gaps.push_back(
          {{alone.begin, alone.begin + 1}, low, std::max(high, last_high)});
      ++alone.begin;
    }
    if (i + 1 < blocks.size()) --alone.end;
    if (!alone.empty()) buffer.gaps.push_back({alone, low, high});
    buffer.size_bytes = std::max(buffer.size_bytes, high);
    last_high = high;
    for (const TensorIndex tensor : blocks[i]->tensors) {
      packing.members.push_back({tensor, packing.buffers.size(), low});
    }
  }
  std::erase_if(buffer.gaps, [&](const Piece& piece) {
    return piece.high - piece.low == buffer.size_bytes;
  });
  packing.buffers.push_back(std::move(buffer));
}

Packing Pack(std::span<const Block> blocks, std::span<const Handover> overlaps,
             size_t ticks, int64_t alignment) {
  std::map<TensorIndex, const Block*> block_of_first;
  for (const Block& block : blocks) block_of_first[block.tensors[0]] = &block;
  std::map<TensorIndex, std::pair<const Block*, int64_t>> heirs;
  for (const auto& [input, result, lead_bytes] : overlaps) {
    heirs[input] = {block_of_first.extract(result).mapped(),
                    RoundUp(*lead_bytes, alignment)};
  }
  Packing packing{.load = std::vector<int64_t>(ticks + 1),
                  .overlaps = overlaps.size()};
  for (const auto& [first, top] : block_of_first) {
    std::vector<const Block*> stairs = {top};
    std::vector<int64_t> depths = {0};
    for (auto next = heirs.find(top->tensors.back()); next != heirs.end();
         next = heirs.find(stairs.back()->tensors.back())) {
      stairs.push_back(next->second.first);
      depths.push_back(depths.back() + next->second.second);
    }
    AddStaircase(stairs, depths, alignment, packing);
    ForEachPiece(packing.buffers.back(), [&](const Piece& piece) {
      packing.load[piece.live.begin] += piece.high - piece.low;
      packing.load[piece.live.end] -= piece.high - piece.low;
    });
  }
  std::partial_sum(packing.load.begin(), packing.load.end(),
                   packing.load.begin());
  return packing;
}

class OffsetChooser {
 public:
  OffsetChooser(const Analysis& analysis, const ReplanGoal& goal)
      : analysis_(analysis),
        goal_(goal),
        always_online_(EntriesOfVariables(analysis.model)) {
    for (const TargetGoal& target : goal.targets) {
      may_overlap_ &= AllowsOverlaps(target.target);
      scratch_.push_back(
          ScratchRequests(analysis.model, analysis.timeline, target.target));
      for (const Request& request : scratch_.back()) {
        ScratchUse& use = uses_[request.life.begin];
        use.life = request.life;
        use.bytes.resize(goal.targets.size());
        use.bytes[scratch_.size() - 1] += request.bytes;
      }
    }
    const Offsets& own = analysis.plan.offsets;
    const PerTarget heads = HeadsWith(own);
    for (size_t i = 0; i < heads.size(); ++i) {
      tails_.push_back(goal.targets[i].bytes - heads[i]);
    }
    repairs_ = goal.at_any_size ||
               (!may_overlap_ &&
                !OverlapsIn(analysis.model, analysis.handovers, own).empty());
    if (!repairs_) best_rank_ = RankOf(heads, 0);
  }

  llvm::Expected<std::optional<Offsets>> Choose() {
    const std::vector<Block> blocks =
        ChainBlocks(analysis_, goal_.sharing, analysis_.tensors);
    const Packing packing = PackWith(blocks, {});
    MEMPLAN_RETURN_IF_ERROR(TryLayouts(packing, 1));
    if (goal_.sharing == Sharing::kInPlace) {
      // Longer blocks can be harder to place.
      const std::vector<Block> apart =
          ChainBlocks(analysis_, Sharing::kHost, analysis_.tensors);
      if (apart.size() != blocks.size()) {
        MEMPLAN_RETURN_IF_ERROR(TryLayouts(PackWith(apart, {}), kLesserWork));
      }
      if (may_overlap_) MEMPLAN_RETURN_IF_ERROR(TryOverlaps(blocks, packing));
    }
    if (repairs_ && !best_) {
      return BadInput(
          "the tensors need more than the 2 GiB at which TFLite Micro's "
          "offsets end");
    }
    return std::move(best_);
  }

 private:
  // The largest need, the sum of the needs, and the number of overlaps.
  using Rank = std::tuple<int64_t, int64_t, size_t>;

  Packing PackWith(std::span<const Block> blocks,
                   std::span<const Handover> overlaps) const {
    return Pack(blocks, overlaps, analysis_.timeline.ticks.size(),
                goal_.alignment);
  }

  PerTarget HeadsWith(const Offsets& offsets) const {
    const std::vector<Request> tensors =
        TensorRequests(analysis_.model, analysis_.timeline, offsets);
    PerTarget heads;
    for (const std::vector<Request>& scratch : scratch_) {
      heads.push_back(PlaceLikeHost(tensors, scratch).bytes);
    }
    return heads;
  }

  Rank PlainRank(const PerTarget& heads, size_t overlaps) const {
    int64_t largest = 0;
    int64_t sum = 0;
    for (size_t i = 0; i < heads.size(); ++i) {
      largest = std::max(largest, heads[i] + tails_[i]);
      sum += heads[i] + tails_[i];
    }
    return {largest, sum, overlaps};
  }

  // Nothing if a target would need more than it may.
  std::optional<Rank> RankOf(const PerTarget& heads, size_t overlaps) const {
    for (size_t i = 0; i < heads.size() && !repairs_; ++i) {
      if (heads[i] + tails_[i] > goal_.targets[i].most_bytes)
        return std::nullopt;
    }
    return PlainRank(heads, overlaps);
  }

  // No head is smaller.
  PerTarget FloorsOf(const Packing& packing) const {
    int64_t peak = std::ranges::max(packing.load);
    for (const Buffer& buffer : packing.buffers) {
      peak = std::max(peak, buffer.size_bytes);
    }
    PerTarget floors(scratch_.size(), peak);
    for (const auto& [tick, use] : uses_) {
      const int64_t live = PeakOver(packing, use.life);
      for (size_t i = 0; i < floors.size(); ++i) {
        floors[i] = std::max(floors[i], live + use.bytes[i]);
      }
    }
    return floors;
  }

  // The room to keep free so that each target's head stays within its limit.
  // The tensors must stay within the lowest limit, and a target with a higher
  // one can put scratch above them. What does not fit there gets a gap anywhere
  // if there is room for that and `in_gaps`, or else pushes the tensors down.
  std::vector<Buffer> RoomWithin(const Packing& packing,
                                 const PerTarget& limits, bool in_gaps) const {
    const int64_t lowest = std::ranges::min(limits);
    std::vector<Buffer> room;
    for (const auto& [tick, use] : uses_) {
      int64_t gap = 0;
      int64_t dent = 0;
      for (size_t i = 0; i < limits.size(); ++i) {
        const int64_t excess = use.bytes[i] - (limits[i] - lowest);
        if (excess <= 0) continue;
        gap = std::max(gap, use.bytes[i]);
        dent = std::max(dent, excess);
      }
      if (gap == 0) continue;
      Buffer& buffer = room.emplace_back(Buffer{
          .live = use.life, .size_bytes = gap, .alignment = kHostAlignment});
      // The scratch of a subgraph's operators may coexist, and dents must not.
      if (use.life.end - use.life.begin == 1 &&
          (!in_gaps || PeakOver(packing, use.life) + gap > lowest)) {
        buffer.size_bytes = dent;
        buffer.pinned_offset = lowest - dent;
      }
    }
    return room;
  }

  // A gap for the largest scratch among the targets [begin, end).
  std::vector<Buffer> RoomFor(size_t begin, size_t end) const {
    std::vector<Buffer> room;
    for (const auto& [tick, use] : uses_) {
      int64_t gap = 0;
      for (size_t i = begin; i < end; ++i) gap = std::max(gap, use.bytes[i]);
      if (gap == 0) continue;
      room.push_back(
          {.live = use.life, .size_bytes = gap, .alignment = kHostAlignment});
    }
    return room;
  }

  // The most promising first.
  std::vector<std::vector<Buffer>> Layouts(const Packing& packing,
                                           const PerTarget& floors) const {
    std::vector<std::vector<Buffer>> layouts;
    const auto add = [&](std::vector<Buffer> room) {
      if (!llvm::is_contained(layouts, room))
        layouts.push_back(std::move(room));
    };
    add(RoomWithin(packing, floors, /*in_gaps=*/true));
    add(RoomFor(0, floors.size()));
    add(RoomFor(0, 0));
    add(RoomWithin(packing, floors, /*in_gaps=*/false));
    for (size_t i = 0; i < floors.size(); ++i) add(RoomFor(i, i + 1));
    return layouts;
  }

  void Offer(const Packing& packing, std::span<const int64_t> placed) {
    Offsets offsets(always_online_.size(), kOnline);
    for (const auto& [tensor, buffer, offset] : packing.members) {
      if (always_online_[tensor]) continue;
      if (placed[buffer] + offset + analysis_.tensors[tensor].bytes >
          std::numeric_limits<int32_t>::max()) {
        return;
      }
      offsets[tensor] = static_cast<int32_t>(placed[buffer] + offset);
    }
    const std::optional<Rank> rank =
        RankOf(HeadsWith(offsets), packing.overlaps);
    if (!Improves(rank)) return;
    best_rank_ = rank;
    best_ = std::move(offsets);
  }

  bool Improves(const std::optional<Rank>& rank) const {
    return rank && (!best_rank_ || *rank < *best_rank_);
  }

  llvm::Error TryLayouts(const Packing& packing, int64_t work_divisor) {
    const PerTarget floors = FloorsOf(packing);
    const std::vector<std::vector<Buffer>> layouts = Layouts(packing, floors);
    for (const std::vector<Buffer>& room : layouts) {
      if (!Improves(RankOf(floors, packing.overlaps))) break;
      Problem problem{packing.buffers};
      llvm::append_range(problem.buffers, room);
      MEMPLAN_ASSIGN_OR_RETURN(
          const std::vector<int64_t> placed,
          goal_.place(problem, work_divisor * std::ssize(layouts)));
      Offer(packing, placed);
    }
    return llvm::Error::success();
  }

  // Each overlap lengthens a staircase, so each set that is tried has only the
  // overlaps at ticks with some load or more.
  llvm::Error TryOverlaps(std::span<const Block> blocks, const Packing& apart) {
    const auto load_at = [&](const Handover& overlap) {
      const Lifetime life = analysis_.tensors[overlap.result].life;
      const auto use = uses_.find(life.begin);
      return apart.load[life.begin] +
             (use == uses_.end() ? 0 : std::ranges::max(use->second.bytes));
    };
    std::vector<Handover> overlaps;
    std::set<int64_t> loads;
    for (const Handover& handover : analysis_.handovers) {
      if (handover.lead_bytes && !always_online_[handover.input] &&
          !always_online_[handover.result] &&
          RoundUp(*handover.lead_bytes, goal_.alignment) <
              analysis_.model.tensors[handover.result].bytes) {
        overlaps.push_back(handover);
        loads.insert(load_at(handover));
      }
    }
    std::map<Rank, Packing> packings;
    const size_t step = 1 + loads.size() / kOverlapSets;
    size_t count = 0;
    for (const int64_t load : loads) {
      if (count++ % step != 0) continue;
      std::erase_if(overlaps, [&](const Handover& overlap) {
        return load_at(overlap) < load;
      });
      Packing packing = PackWith(blocks, overlaps);
      packings.emplace(PlainRank(FloorsOf(packing), overlaps.size()),
                       std::move(packing));
    }
    // Neighbours are alike, so few are tried but for the most promising.
    count = 0;
    for (const auto& [rank, packing] : packings) {
      if (!std::has_single_bit(++count)) continue;
      MEMPLAN_RETURN_IF_ERROR(TryLayouts(packing, kLesserWork));
    }
    return llvm::Error::success();
  }

  const Analysis& analysis_;
  const ReplanGoal& goal_;
  // By tensor.
  std::vector<bool> always_online_;
  // By target.
  std::vector<std::vector<Request>> scratch_;
  // What each needs beside the head.
  PerTarget tails_;
  // By the first tick.
  std::map<int64_t, ScratchUse> uses_;
  bool may_overlap_ = true;
  // The file's own offsets must go, whatever it costs.
  bool repairs_ = false;
  std::optional<Rank> best_rank_;
  std::optional<Offsets> best_;
};

}  // namespace

llvm::Expected<std::optional<std::vector<int32_t>>> ChooseOffsets(
    const Analysis& analysis, const ReplanGoal& goal) {
  return OffsetChooser(analysis, goal).Choose();
}

}  // namespace memplan::tflite
