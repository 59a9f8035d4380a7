#include "profiler/verify/named_groups.h"

#include "llvm/ADT/StringExtras.h"
#include "schema/support/error.h"

namespace memplan {

std::map<std::string, RankSets> NamedGroups(const Plan& plan) {
  std::map<std::string, RankSets> groups;
  for (uint32_t rank = 0; rank < plan.rank_count(); ++rank) {
    const Program program = plan.ProgramOfRank(rank);
    for (uint32_t i = 0; i < program.communicators.size(); ++i) {
      const auto members = plan.Members(rank, i);
      if (members.front() != rank) continue;
      groups[std::string(plan.string(program.communicators[i].name()))]
          .emplace_back(members.begin(), members.end());
    }
  }
  return groups;
}

std::string FormatRankSets(const RankSets& sets) {
  std::vector<std::string> texts;
  for (const std::vector<uint32_t>& set : sets) {
    std::vector<std::string> runs;
    for (size_t first = 0; first < set.size();) {
      size_t last = first;
      while (last + 1 < set.size() && set[last + 1] == set[last] + 1) ++last;
      if (last == first + 1) last = first;
      runs.push_back(last == first ? Format("{0}", set[first])
                                   : Format("{0}-{1}", set[first], set[last]));
      first = last + 1;
    }
    texts.push_back(llvm::join(runs, ","));
  }
  return llvm::join(texts, "/");
}

}  // namespace memplan
