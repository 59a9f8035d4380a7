#include "planner/placement/local_search.h"

#include <algorithm>
#include <array>
#include <utility>

#include "planner/placement/place.h"

namespace memplan {
namespace {

// No one set of weights suits every list, so walks take them in turn.
constexpr std::array<PriorityWeights, 8> kLocalWeights = {{
    {.size = kDoubling / 3, .load = 10'000 * kDoubling},
    {.size = kDoubling, .load = 40 * kDoubling},
    {.size = kDoubling / 3, .load = 0},
    {.earliness = 64},
    {.size = kDoubling, .load = 10'000 * kDoubling},
    {.size = 0, .load = 40 * kDoubling},
    {.size = 3 * kDoubling, .load = 40 * kDoubling},
    {.size = 16 * kDoubling, .earliness = 64},
}};

// A walk through priorities. Each step promotes the buffers that ended up too
// high, and shakes all a little.
class LocalSearch : public Strategy {
 public:
  LocalSearch(const Greedy& greedy, uint32_t variant)
      : greedy_(greedy),
        part_(greedy.part()),
        random_(variant),
        walks_(variant) {
    // A skyline knows nothing of pins, gaps and conflicts.
    if (!part_.plain && variant % 2 == 1) fit_ = Fit::kFirst;
  }

  TurnResult Turn(const Bounds& bounds, int64_t work) override {
    TurnResult best;
    int64_t best_bytes = bounds.size_bytes;
    do {
      if (patience_ == 0) BeginWalk();
      std::vector<int64_t> offsets = greedy_.Place(fit_, Shaken(), best.work);
      const int64_t bytes = Height(part_.problem, offsets);
      Learn(offsets, bytes, bounds.goal_bytes);
      best.work += 20 * std::ssize(offsets);
      if (bytes < best_bytes) {
        best_bytes = bytes;
        best.offsets = std::move(offsets);
      }
    } while (best.work < work && best_bytes > bounds.goal_bytes);
    return best;
  }

 private:
  static constexpr int64_t kPatience = 48;

  void BeginWalk() {
    PriorityWeights weights = kLocalWeights[walks_++ % kLocalWeights.size()];
    if (fit_ == Fit::kFirst) weights.size *= 1 + Below(random_, 8);
    priorities_ = greedy_.traits().Priorities(weights);
    shake_ = 0;
    walk_bytes_ = INT64_MAX;
    patience_ = kPatience;
  }

  std::vector<int64_t> Shaken() {
    std::vector<int64_t> shaken = priorities_;
    if (shake_ == 0) return shaken;
    for (int64_t& priority : shaken) priority += Noise(random_, shake_);
    return shaken;
  }

  void Learn(std::span<const int64_t> offsets, int64_t bytes,
             int64_t goal_bytes) {
    patience_ = bytes < walk_bytes_ ? kPatience : patience_ - 1;
    walk_bytes_ = std::min(walk_bytes_, bytes);
    shake_ = kDoubling >> Below(random_, 5);
    const int64_t too_high = goal_bytes + (walk_bytes_ - goal_bytes) / 2;
    for (size_t i = 0; i < offsets.size(); ++i) {
      if (offsets[i] + part_.problem.buffers[i].size_bytes <= too_high)
        continue;
      priorities_[i] += Below(random_, 4 * kDoubling);
    }
  }

  const Greedy& greedy_;
  const Part& part_;
  Fit fit_ = Fit::kSkyline;
  Random random_;
  size_t walks_;
  std::vector<int64_t> priorities_;
  int64_t shake_ = 0;
  // The walk's best, and how many more steps it gets to beat that.
  int64_t walk_bytes_ = 0;
  int64_t patience_ = 0;
};

}  // namespace

std::unique_ptr<Strategy> MakeLocalSearch(const Greedy& greedy,
                                          uint32_t variant) {
  return std::make_unique<LocalSearch>(greedy, variant);
}

}  // namespace memplan
