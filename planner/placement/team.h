// The strategies that work on one part.
#pragma once

#include <cstddef>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "planner/placement/contacts.h"
#include "planner/placement/greedy.h"
#include "planner/placement/part.h"
#include "planner/placement/strategy.h"

namespace memplan {

// The most members of a team, and so the most cores that one part keeps busy.
constexpr size_t kLargestTeam = 16;

class SearchTeam {
 public:
  // Borrows `part`. Each generation searches differently.
  SearchTeam(const Part& part, uint32_t generation);

  // What it costs to form, apart from its turns.
  int64_t setup_work() const;

  size_t size() const { return members_.size(); }

  // Different members may take their turns at the same time.
  TurnResult Turn(size_t member, const Bounds& bounds, int64_t work);

 private:
  std::unique_ptr<Strategy> MakeStrategy(size_t member);

  const Part& part_;
  Greedy greedy_;
  size_t first_variant_;
  int64_t pairs_;
  bool searches_completely_;
  std::once_flag contacts_once_;
  std::optional<Contacts> contacts_;
  // Each is made for its first turn.
  std::vector<std::unique_ptr<Strategy>> members_;
};

}  // namespace memplan
