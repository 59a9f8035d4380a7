#include "planner/placement/heuristics.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <queue>
#include <utility>

#include "planner/placement/place.h"
#include "planner/placement/priority.h"

namespace memplan {
namespace {

constexpr int64_t kMaxFirstFitWork = 250'000'000;
constexpr size_t kMaxForGreedy = 100'000;
constexpr size_t kMaxForEveryOrder = 10'000;

constexpr PriorityWeights kFirstWeights{.size = kDoubling / 2,
                                        .load = 40 * kDoubling};

// Lower goes first.
__int128 Key(const Buffer& buffer, Heuristic heuristic) {
  const __int128 length = buffer.live.end - buffer.live.begin;
  if (heuristic == Heuristic::kByArea) return -length * buffer.size_bytes;
  if (heuristic == Heuristic::kByLength) return -length;
  if (heuristic == Heuristic::kByHint && buffer.hint) return INT64_MIN;
  return -buffer.size_bytes;
}

// By key, with ties as in the whole problem.
std::vector<int64_t> FirstFitPriorities(const Part& part, Heuristic heuristic) {
  std::vector<uint32_t> order(part.ids.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](uint32_t i) {
    return std::pair(Key(part.problem.buffers[i], heuristic), part.ids[i]);
  });
  std::vector<int64_t> priorities(order.size());
  for (size_t i = 0; i < order.size(); ++i) {
    priorities[order[i]] = -static_cast<int64_t>(i);
  }
  return priorities;
}

}  // namespace

std::vector<int64_t> Greedy::Place(Fit fit, std::span<const int64_t> priorities,
                                   int64_t& work) const {
  if (fit == Fit::kFirst) return FirstFit(part_.problem, priorities, {}, work);
  std::vector<int64_t> offsets = skyline_.Fill(priorities, work);
  if (part_.plain) return offsets;
  // The skyline's order from the bottom up, with every constraint obeyed.
  for (int64_t& offset : offsets) offset = -offset;
  return FirstFit(part_.problem, offsets, {}, work);
}

std::vector<int64_t> FillSlots(const Part& part) {
  const std::vector<Buffer>& buffers = part.problem.buffers;
  using EndAndSlot = std::pair<int64_t, size_t>;
  std::priority_queue<EndAndSlot, std::vector<EndAndSlot>, std::greater<>> busy;
  std::vector<std::vector<uint32_t>> slots;
  for (uint32_t id = 0; id < buffers.size(); ++id) {
    size_t slot = slots.size();
    if (!busy.empty() && busy.top().first <= buffers[id].live.begin) {
      slot = busy.top().second;
      busy.pop();
    } else {
      slots.emplace_back();
    }
    slots[slot].push_back(id);
    busy.emplace(buffers[id].live.end, slot);
  }
  std::vector<int64_t> offsets(buffers.size());
  int64_t top = 0;
  for (const std::vector<uint32_t>& slot : slots) {
    const int64_t bottom = top;
    for (const uint32_t id : slot) {
      offsets[id] = AlignUp(bottom, buffers[id].alignment);
      top = std::max(top, offsets[id] + buffers[id].size_bytes);
    }
  }
  return offsets;
}

std::vector<Heuristic> FallbackHeuristics(const Part& part) {
  // They know nothing of a ground.
  if (!part.ground.empty()) return {};
  std::vector<Heuristic> heuristics;
  if (part.plain) heuristics.push_back(Heuristic::kSlots);
  if (part.ids.size() <= kMaxForGreedy)
    heuristics.push_back(Heuristic::kBySize);
  if (part.ids.size() <= kMaxForEveryOrder) {
    heuristics.push_back(Heuristic::kByArea);
    heuristics.push_back(Heuristic::kByLength);
  }
  if (part.hinted) heuristics.push_back(Heuristic::kByHint);
  return heuristics;
}

std::vector<int64_t> RunHeuristic(const Part& part, Heuristic heuristic,
                                  int64_t& work) {
  work += 100 * std::ssize(part.ids);
  if (heuristic == Heuristic::kSlots) return FillSlots(part);
  if (heuristic == Heuristic::kSkyline) {
    const Greedy greedy(part);
    return greedy.Place(Fit::kSkyline,
                        greedy.traits().Priorities(kFirstWeights), work);
  }
  const bool hints = heuristic == Heuristic::kByHint;
  return FirstFit(part.problem, FirstFitPriorities(part, heuristic),
                  {hints, hints ? INT64_MAX : kMaxFirstFitWork}, work);
}

}  // namespace memplan
