// Packs parts of a problem into single arenas, all from one allowance of work.
#pragma once

#include <cstdint>
#include <optional>

#include "planner/placement/pools/arena.h"
#include "planner/placement/portfolio.h"

namespace memplan {

enum class Method : uint8_t { kSearch, kGreedyBySize, kApart };

struct Packed {
  Arenas arenas;
  // Proved: no single arena for these buffers is smaller. 0 with several.
  int64_t floor_bytes = 0;
};

// Borrows the problem.
class Packer {
 public:
  // Ignores the options' budget.
  Packer(const Problem& problem, Method method, SearchOptions options);

  const Problem& problem() const { return *problem_; }
  int64_t work_left() const { return work_left_; }
  // The furthest that any search was from an answer.
  SearchEnd end() const { return end_; }

  // Work for a step that must leave some to others. It stays moderate however
  // large the allowance, which may be one that only a clock ends.
  int64_t Share(int64_t parts) const;

  // The smallest arena that `work` finds, or the first within `goal_bytes`. If
  // that passes `limit_bytes`, half the work goes to getting under it.
  Packed Pack(Ids ids, std::optional<int64_t> goal_bytes,
              std::optional<int64_t> limit_bytes, int64_t work);

  // Packs each arena again, and keeps what is smaller.
  void Tighten(Arenas& arenas, int64_t work);

  // Counts one node of an exhaustive search. False once no more than
  // `reserved_work` is left, or the caller wants the answer.
  bool Step(int64_t reserved_work);

  // Counts work that no limit on work ends. False once a little has been done
  // since the caller asked for the answer, and from then on.
  bool GoesOn(int64_t work);
  bool overdue() const { return grace_work_ < 0; }

  // Calls `use` with a packer for a few small searches, on one thread. Their
  // work counts here, and how they end does not.
  template <typename Use>
  auto Probe(Use use) {
    constexpr int64_t kProbeWork = 8'000'000;
    Packer probe(*problem_, method_,
                 {.work_limit = kProbeWork,
                  .threads = 1,
                  .should_stop = options_.should_stop});
    auto result = use(probe);
    work_left_ -= kProbeWork - probe.work_left_;
    return result;
  }

 private:
  SearchResult Run(const Problem& part, std::optional<int64_t> budget_bytes,
                   int64_t work);

  const Problem* problem_;
  Method method_;
  SearchOptions options_;
  // Negative once overdrawn: a first answer is found whatever the limit.
  int64_t work_left_;
  // A fraction of a second, in which small problems are still split well.
  int64_t grace_work_ = kDefaultWork / 16;
  SearchEnd end_ = SearchEnd::kAnswered;
};

}  // namespace memplan
