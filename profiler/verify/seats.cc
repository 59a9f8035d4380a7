#include "profiler/verify/seats.h"

#include <algorithm>

namespace memplan {

Seating SeatRanks(const Plan& plan) {
  Seating seating(plan.program_count());
  for (uint32_t rank = 0; rank < plan.rank_count(); ++rank) {
    const fb::Rank& table = *plan.root().ranks()->Get(rank);
    const Program program = plan.program(table.program());
    SeatedRank& seated = seating[table.program()].emplace_back();
    seated.rank = rank;
    uint32_t bound = 0;
    for (const fb::Variable& variable : program.variables) {
      seated.values.push_back(variable.kind() == fb::VariableKind::kRankBinding
                                  ? table.bindings()->Get(bound++)
                                  : 0);
    }
    for (uint32_t i = 0; i < program.communicators.size(); ++i) {
      const auto members = plan.Members(rank, i);
      const auto place = std::ranges::lower_bound(members, rank);
      seated.seats.push_back({table.groups()->Get(i),
                              static_cast<uint32_t>(place - members.begin()),
                              members});
    }
  }
  return seating;
}

}  // namespace memplan
