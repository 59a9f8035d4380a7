#include "planner/placement/team.h"

#include <algorithm>
#include <array>

#include "planner/placement/clique.h"
#include "planner/placement/complete_search.h"
#include "planner/placement/local_search.h"

namespace memplan {
namespace {

// Beyond these, a complete search would spend its effort on a few attempts, and
// much memory on its contacts.
constexpr int64_t kMostBuffers = 4096;
constexpr int64_t kMostPairs = 400'000;
constexpr int64_t kWorkPerPair = 60;
constexpr int64_t kMostPiecesForPairs = 256;
// Bounds the memory of a team of local searches.
constexpr size_t kBuffersInHand = 2'000'000;

// None stands for a local search.
constexpr std::array<std::optional<Aim>, kLargestTeam> kRoles = {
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

SearchTeam::SearchTeam(const Part& part, uint32_t generation)
    : part_(part),
      greedy_(part),
      first_variant_(generation * kLargestTeam),
      pairs_(CountPairs(part)),
      searches_completely_(std::ssize(part.ids) <= kMostBuffers &&
                           pairs_ <= kMostPairs),
      members_(std::clamp<size_t>(kBuffersInHand / part.ids.size(), 2,
                                  kLargestTeam)) {}

int64_t SearchTeam::setup_work() const {
  return 100 * std::ssize(part_.ids) +
         (searches_completely_ ? kWorkPerPair * pairs_ : 0);
}

TurnResult SearchTeam::Turn(size_t member, const Bounds& bounds, int64_t work) {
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

std::unique_ptr<Strategy> SearchTeam::MakeStrategy(size_t member) {
  const auto variant = static_cast<uint32_t>(first_variant_ + member);
  if (!searches_completely_) return MakeLocalSearch(greedy_, variant);
  if (!kRoles[member]) {
    return MakeLocalSearch(
        greedy_,
        first_variant_ +
            std::count(kRoles.begin(), kRoles.begin() + member, std::nullopt));
  }
  std::call_once(contacts_once_, [&] { contacts_.emplace(part_); });
  if (!contacts_->complete && kRoles[member] == Aim::kProveBest &&
      CountPieces(part_) <= kMostPiecesForPairs) {
    return MakePairwiseSearch(part_.problem);
  }
  return MakeBottomUpSearch(*contacts_, greedy_.traits(), *kRoles[member],
                            variant);
}

}  // namespace memplan
