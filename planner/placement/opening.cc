#include "planner/placement/opening.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "planner/placement/first_fit.h"
#include "planner/placement/greedy.h"
#include "planner/placement/priority.h"
#include "planner/placement/slots.h"

namespace memplan {
namespace {

constexpr int64_t kMostFirstFitWork = 250'000'000;
constexpr size_t kMostForGreedy = 100'000;
constexpr size_t kMostForEveryOrder = 10'000;

constexpr Style kFirstStyle{.size = kDoubling / 2, .load = 40 * kDoubling};

// Lower goes first.
__int128 Key(const Buffer& buffer, Opening opening) {
  const __int128 length = buffer.live.end - buffer.live.begin;
  if (opening == Opening::kByArea) return -length * buffer.size_bytes;
  if (opening == Opening::kByLength) return -length;
  if (opening == Opening::kByHint && buffer.hint) return INT64_MIN;
  return -buffer.size_bytes;
}

// By key, with ties as in the whole problem.
std::vector<int64_t> FirstFitPriorities(const Part& part, Opening opening) {
  std::vector<uint32_t> order(part.ids.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](uint32_t i) {
    return std::pair(Key(part.problem.buffers[i], opening), part.ids[i]);
  });
  std::vector<int64_t> priorities(order.size());
  for (size_t i = 0; i < order.size(); ++i) {
    priorities[order[i]] = -static_cast<int64_t>(i);
  }
  return priorities;
}

}  // namespace

std::vector<Opening> FurtherOpenings(const Part& part) {
  // They know nothing of a ground.
  if (!part.ground.empty()) return {};
  std::vector<Opening> openings;
  if (part.plain) openings.push_back(Opening::kSlots);
  if (part.ids.size() <= kMostForGreedy) openings.push_back(Opening::kBySize);
  if (part.ids.size() <= kMostForEveryOrder) {
    openings.push_back(Opening::kByArea);
    openings.push_back(Opening::kByLength);
  }
  if (part.hinted) openings.push_back(Opening::kByHint);
  return openings;
}

std::vector<int64_t> Open(const Part& part, Opening opening, int64_t& work) {
  work += 100 * std::ssize(part.ids);
  if (opening == Opening::kSlots) return FillSlots(part);
  if (opening == Opening::kSkyline) {
    const Greedy greedy(part);
    return greedy.Place(Fit::kSkyline, greedy.traits().Priorities(kFirstStyle),
                        work);
  }
  const bool hints = opening == Opening::kByHint;
  return FirstFit(part.problem, FirstFitPriorities(part, opening),
                  {hints, hints ? INT64_MAX : kMostFirstFitWork}, work);
}

}  // namespace memplan
