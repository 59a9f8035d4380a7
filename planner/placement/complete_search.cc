#include "planner/placement/complete_search.h"

#include <algorithm>
#include <array>
#include <optional>

#include "planner/placement/pairwise.h"

namespace memplan {
namespace {

constexpr std::array<PriorityWeights, 4> kWeights = {{
    {.size = 0, .load = 40 * kDoubling},
    {.size = kDoubling / 2, .load = 0},
    {.size = kDoubling / 3, .load = 40 * kDoubling},
    {.size = kDoubling / 100, .load = 0},
}};

// A wrong choice near the bottom shows only near the top, and undoing it in
// order takes for ever. Short attempts in changing orders avoid that.
class Restarts : public Strategy {
 public:
  Restarts(const Contacts& contacts, const Traits& traits, Aim aim,
           uint32_t variant)
      : contacts_(contacts),
        traits_(traits),
        aim_(aim),
        search_(contacts),
        random_(variant),
        attempts_(variant) {}

  TurnResult Turn(const Bounds& bounds, int64_t work) override {
    TurnResult result;
    const int64_t before = search_.work();
    int64_t low = std::max(bounds.goal_bytes, ruled_out_);
    while (low < bounds.size_bytes && search_.work() < before + work) {
      if (!running_ || capacity_ < low || capacity_ >= bounds.size_bytes) {
        Begin(low, bounds.size_bytes - 1);
      }
      const Answer answer = search_.Continue(before + work, choices_);
      running_ = answer == Answer::kOpen && search_.choices() < choices_;
      if (running_) break;
      if (answer == Answer::kFits) {
        result.offsets = search_.offsets();
        caution_ = std::max(caution_ - 2, 0);
        break;
      }
      if (answer == Answer::kImpossible) {
        low = ruled_out_ = search_.floor_bytes();
      } else {
        caution_ = (caution_ + 1) % kMostCaution;
        persistence_ += persistence_ / 2;
      }
    }
    if (contacts_.complete) result.floor_bytes = ruled_out_;
    result.work = search_.work() - before;
    return result;
  }

 private:
  static constexpr int64_t kShortAttempt = 300;
  static constexpr int kMostCaution = 16;

  void Begin(int64_t low, int64_t high) {
    capacity_ = aim_ == Aim::kProveBest ? high : low;
    if (aim_ == Aim::kStep)
      capacity_ = high - ((high - low) >> (1 + caution_ / 3));
    const bool proving = aim_ == Aim::kRaiseFloor || aim_ == Aim::kProveBest;
    choices_ = std::ssize(contacts_.items) * 9 / 8 +
               (proving ? persistence_ : kShortAttempt);
    if (!proving) persistence_ = kShortAttempt;
    std::vector<int64_t> priorities =
        traits_.Priorities(kWeights[attempts_++ % kWeights.size()]);
    const int64_t shake = kDoubling >> Below(random_, 3);
    for (int64_t& priority : priorities) priority += Noise(random_, shake);
    search_.Start(capacity_, std::move(priorities));
  }

  const Contacts& contacts_;
  const Traits& traits_;
  Aim aim_;
  BottomUpSearch search_;
  Random random_;
  size_t attempts_;
  // The attempt: its capacity and its limit.
  bool running_ = false;
  int64_t capacity_ = 0;
  int64_t choices_ = 0;
  // This search can reach nothing smaller.
  int64_t ruled_out_ = 0;
  // Both grow with attempts that run out: steps get smaller, proofs longer.
  int caution_ = 0;
  int64_t persistence_ = kShortAttempt;
};

class Pairwise : public Strategy {
 public:
  explicit Pairwise(const Problem& problem) : problem_(problem) {}

  TurnResult Turn(const Bounds& bounds, int64_t work) override {
    int64_t before = search_ ? search_->work() : 0;
    if (size_bytes_ != bounds.size_bytes) {
      size_bytes_ = bounds.size_bytes;
      search_.emplace(problem_, size_bytes_ - 1);
      before = 0;
    }
    TurnResult result;
    const Answer answer = search_->Continue(before + work);
    if (answer == Answer::kFits) result.offsets = search_->offsets();
    if (answer == Answer::kImpossible) result.floor_bytes = size_bytes_;
    result.work = search_->work() - before;
    return result;
  }

 private:
  const Problem& problem_;
  // The size that `search_` tries to beat.
  int64_t size_bytes_ = 0;
  std::optional<PairwiseSearch> search_;
};

}  // namespace

std::unique_ptr<Strategy> MakeBottomUpSearch(const Contacts& contacts,
                                             const Traits& traits, Aim aim,
                                             uint32_t variant) {
  return std::make_unique<Restarts>(contacts, traits, aim, variant);
}

std::unique_ptr<Strategy> MakePairwiseSearch(const Problem& problem) {
  return std::make_unique<Pairwise>(problem);
}

}  // namespace memplan
