#include "profiler/verify/rank_contexts.h"

#include <algorithm>

namespace memplan {

RanksByProgram GroupRanksByProgram(const Plan& plan) {
  RanksByProgram ranks_by_program(plan.program_count());
  for (uint32_t rank = 0; rank < plan.rank_count(); ++rank) {
    const fb::Rank& table = *plan.root().ranks()->Get(rank);
    const Program program = plan.program(table.program());
    RankContext& context = ranks_by_program[table.program()].emplace_back();
    context.rank = rank;
    uint32_t bound = 0;
    for (const fb::Variable& variable : program.variables) {
      context.values.push_back(variable.kind() == fb::VariableKind::kRankBinding
                                   ? table.bindings()->Get(bound++)
                                   : 0);
    }
    for (uint32_t i = 0; i < program.communicators.size(); ++i) {
      const auto members = plan.Members(rank, i);
      const auto place = std::ranges::lower_bound(members, rank);
      context.memberships.push_back(
          {table.groups()->Get(i),
           static_cast<uint32_t>(place - members.begin()), members});
    }
  }
  return ranks_by_program;
}

}  // namespace memplan
