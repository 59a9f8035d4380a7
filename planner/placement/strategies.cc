#include "planner/placement/strategies.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <utility>

#include "planner/placement/bottom_up.h"
#include "planner/placement/pairwise.h"
#include "planner/placement/place.h"
#include "planner/placement/priority.h"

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

// Greedy placements on a walk through priorities. Each step promotes the
// buffers that ended up too high, and shakes all a little.
class LocalSearch : public Strategy {
 public:
  // Borrows `greedy`. Each `variant` searches differently.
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

// Which capacities a complete search is asked about.
enum class Aim : uint8_t {
  // Many short attempts to reach the goal.
  kGoal,
  // The same for some size between the goal and the best.
  kStep,
  // Ever longer attempts to show that the goal is out of reach.
  kRaiseFloor,
  // The same for anything below the best.
  kProveBest,
};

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
        caution_ = (caution_ + 1) % kMaxCaution;
        persistence_ += persistence_ / 2;
      }
    }
    if (contacts_.complete) result.floor_bytes = ruled_out_;
    result.work = search_.work() - before;
    return result;
  }

 private:
  static constexpr int64_t kShortAttempt = 300;
  static constexpr int kMaxCaution = 16;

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

constexpr int64_t kMaxCliqueWork = 50'000'000;

// A lower bound that, unlike the live peak, takes conflicts into account:
// the total size of some buffers of which no two may share a byte. They are
// found greedily, so there may be a larger set. Adds to `work`.
int64_t CliqueBytes(const Contacts& contacts, int64_t& work) {
  const std::vector<Contacts::Item>& items = contacts.items;
  const auto largest_first = [&](uint32_t id) {
    return std::pair(-items[id].size_bytes, id);
  };
  std::vector<uint32_t> seeds(items.size());
  std::iota(seeds.begin(), seeds.end(), 0);
  std::ranges::sort(seeds, {}, largest_first);

  const int64_t work_limit = work + kMaxCliqueWork;
  int64_t most_bytes = 0;
  // How many of the clique's members each buffer meets.
  std::vector<size_t> meets(items.size());
  for (size_t i = 0; i < seeds.size() && work < work_limit; ++i) {
    std::ranges::fill(meets, 0);
    std::vector<uint32_t> candidates = {seeds[i]};
    for (const auto& other : items[seeds[i]].above)
      candidates.push_back(other.id);
    std::ranges::sort(candidates.begin() + 1, candidates.end(), {},
                      largest_first);
    work += 20 * std::ssize(candidates) + std::ssize(meets) / 8;
    size_t members = 0;
    int64_t bytes = 0;
    for (const uint32_t id : candidates) {
      const Contacts::Item& item = items[id];
      if (meets[id] < members || !item.solid) continue;
      ++members;
      bytes += item.size_bytes;
      for (const auto& other : item.above) ++meets[other.id];
      work += std::ssize(item.above);
    }
    most_bytes = std::max(most_bytes, bytes);
  }
  return most_bytes;
}

// Beyond these, a complete search would spend its effort on a few attempts, and
// much memory on its contacts.
constexpr int64_t kMaxBuffers = 4096;
constexpr int64_t kMaxPairs = 400'000;
constexpr int64_t kWorkPerPair = 60;
constexpr int64_t kMaxPiecesForPairs = 256;
// Bounds the memory of a set of local searches.
constexpr size_t kBuffersInHand = 2'000'000;

// None stands for a local search.
constexpr std::array<std::optional<Aim>, kMaxStrategies> kRoles = {
    std::nullopt, Aim::kGoal,       std::nullopt, Aim::kProveBest,
    Aim::kStep,   Aim::kRaiseFloor, Aim::kGoal,   std::nullopt,
    Aim::kStep,   Aim::kGoal,       Aim::kStep,   Aim::kProveBest,
    std::nullopt, Aim::kGoal,       Aim::kStep,   Aim::kGoal};

// No fewer than the pairs of buffers that meet.
int64_t CountPairs(const Part& part) {
  const std::vector<Buffer>& buffers = part.problem.buffers;
  int64_t pairs = std::ssize(part.problem.conflicts);
  for (auto at = buffers.begin(); at != buffers.end(); ++at) {
    pairs += std::partition_point(
                 at + 1, buffers.end(),
                 [&](const Buffer& b) { return b.live.begin < at->live.end; }) -
             (at + 1);
  }
  return pairs;
}

int64_t CountPieces(const Part& part) {
  int64_t pieces = 0;
  for (const Buffer& buffer : part.problem.buffers) {
    ForEachPiece(buffer, [&](const Piece&) { ++pieces; });
  }
  return pieces;
}

}  // namespace

StrategySet::StrategySet(const Part& part, uint32_t generation)
    : part_(part),
      greedy_(part),
      first_variant_(generation * kMaxStrategies),
      pairs_(CountPairs(part)),
      searches_completely_(std::ssize(part.ids) <= kMaxBuffers &&
                           pairs_ <= kMaxPairs),
      members_(std::clamp<size_t>(kBuffersInHand / part.ids.size(), 2,
                                  kMaxStrategies)) {}

int64_t StrategySet::setup_work() const {
  return 100 * std::ssize(part_.ids) +
         (searches_completely_ ? kWorkPerPair * pairs_ : 0);
}

TurnResult StrategySet::Turn(size_t member, const Bounds& bounds,
                             int64_t work) {
  const bool is_new = !members_[member];
  if (is_new) members_[member] = MakeStrategy(member);
  TurnResult result = members_[member]->Turn(bounds, work);
  if (is_new && kRoles[member] == Aim::kRaiseFloor && searches_completely_ &&
      !part_.problem.conflicts.empty()) {
    result.floor_bytes =
        std::max(result.floor_bytes, CliqueBytes(*contacts_, result.work));
  }
  return result;
}

std::unique_ptr<Strategy> StrategySet::MakeStrategy(size_t member) {
  const auto variant = static_cast<uint32_t>(first_variant_ + member);
  if (!searches_completely_) {
    return std::make_unique<LocalSearch>(greedy_, variant);
  }
  if (!kRoles[member]) {
    return std::make_unique<LocalSearch>(
        greedy_,
        first_variant_ +
            std::count(kRoles.begin(), kRoles.begin() + member, std::nullopt));
  }
  std::call_once(contacts_once_, [&] { contacts_.emplace(part_); });
  if (!contacts_->complete && kRoles[member] == Aim::kProveBest &&
      CountPieces(part_) <= kMaxPiecesForPairs) {
    return std::make_unique<Pairwise>(part_.problem);
  }
  return std::make_unique<Restarts>(*contacts_, greedy_.traits(),
                                    *kRoles[member], variant);
}

}  // namespace memplan
