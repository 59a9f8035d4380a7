#include "profiler/gate/host_comparison.h"

#include <algorithm>
#include <functional>
#include <map>
#include <set>
#include <utility>

#include "llvm/ADT/STLExtras.h"
#include "schema/hosts.h"
#include "schema/limits.h"
#include "schema/support/error.h"

namespace memplan {
namespace {

const TargetNeed* FindNeed(const RankBaseline& rank,
                           const std::string& target) {
  const auto found = std::ranges::find(rank.needs, target, &TargetNeed::target);
  return found == rank.needs.end() ? nullptr : &*found;
}

bool InHead(const HostTraits& host, const std::string& part) {
  return llvm::is_contained(host.head_parts, part);
}

int64_t TailBytes(const HostTraits& host, const TargetNeed& need) {
  int64_t bytes = need.bytes;
  for (const char* part : host.head_parts) bytes -= need.BytesOf(part);
  return std::max<int64_t>(bytes, 0);
}

// Each part is listed once, for the target on which it grew most.
void AddPartCause(PartCause cause, std::vector<PartCause>& causes) {
  if (cause.added_bytes() <= 0) return;
  for (PartCause& listed : causes) {
    if (listed.now.name != cause.now.name) continue;
    if (cause.added_bytes() > listed.added_bytes()) listed = std::move(cause);
    return;
  }
  causes.push_back(std::move(cause));
}

// The operators, with the shapes of their results, of which `now` has more.
std::vector<std::string> AddedOperators(const RankBaseline& before,
                                        const RankBaseline& now) {
  const auto label = [&](const ValueGroup& group) -> std::string {
    if (group.space != Space::kArena || group.made.op == kCallerInput ||
        group.bytes < before.listed_from_bytes) {
      return "";
    }
    return group.made.op + " making " + group.shape;
  };
  std::map<std::string, int64_t> surplus;
  for (const ValueGroup& group : now.groups) {
    surplus[label(group)] += group.count;
  }
  for (const ValueGroup& group : before.groups) {
    int64_t& count = surplus[label(group)];
    count = std::max<int64_t>(count - group.count, 0);
  }
  std::vector<std::string> added;
  for (const ValueGroup& group : now.groups) {
    const std::string text = label(group);
    const int64_t count = std::exchange(surplus[text], 0);
    if (text.empty() || count == 0) continue;
    added.push_back(count == 1 ? text : Format("{0} ({1:N})", text, count));
  }
  return added;
}

// Of the need, only the refusals and unknowns that the baseline did not accept.
TargetNeed NewObstacles(const TargetNeed& before, const TargetNeed& now) {
  TargetNeed added{.target = now.target};
  // Refusals number their operators, so their words change too easily.
  if (before.refusals.empty()) added.refusals = now.refusals;
  std::multiset<std::string> known;
  for (const NeedUnknown& unknown : before.unknowns) {
    known.insert(unknown.digest);
  }
  for (const NeedUnknown& unknown : now.unknowns) {
    if (const auto same = known.find(unknown.digest); same != known.end()) {
      known.erase(same);
    } else {
      added.unknowns.push_back(unknown);
    }
  }
  return added;
}

void AddObstacleConditions(std::span<const TargetNeed> added,
                           GateResult& result) {
  if (const std::string list = ListRefusals(added); !list.empty()) {
    result.conditions.push_back({"runs on its host", result.updated,
                                 "The model no longer runs: " + list,
                                 "the host can no longer run the model"});
  }
  if (const std::string list = ListUnknowns(added); !list.empty()) {
    result.conditions.push_back(
        {"unknown memory", result.updated,
         "This may have grown, since what decides it is new or has changed: " +
             list +
             ". Measure it, correct --reserve, and run again with --update",
         "memory that memplan cannot count may have grown"});
  }
}

}  // namespace

std::vector<std::string> TargetsNotRecorded(const RankBaseline& before,
                                            const RankBaseline& now) {
  std::vector<std::string> targets;
  if (before.needs.empty()) return targets;
  for (const TargetNeed& need : now.needs) {
    if (FindNeed(before, need.target) != nullptr) continue;
    targets.push_back(need.target.empty() ? TraitsOf(now.host).title
                                          : need.target);
  }
  return targets;
}

void CompareNeeds(const RankBaseline& before, const RankBaseline& now,
                  GrowthTolerance tolerance, GateResult& result) {
  const HostTraits& host = TraitsOf(now.host);
  std::vector<TargetNeed> obstacles;
  bool regressed = false;
  bool cured_by_apply = true;
  for (const TargetNeed& need : now.needs) {
    const TargetNeed* const old = FindNeed(before, need.target);
    if (old == nullptr) continue;
    obstacles.push_back(NewObstacles(*old, need));
    const auto grew = [&](FigureChange::Figure figure, const char* label,
                          int64_t was, int64_t is) {
      result.figures.push_back({.figure = figure,
                                .before_bytes = was,
                                .now_bytes = is,
                                .outcome = JudgeGrowth(was, is, tolerance),
                                .label = label,
                                .target = need.target});
      return result.figures.back().regressed();
    };
    const bool whole = grew(FigureChange::Figure::kHostNeed, host.memory,
                            old->bytes, need.bytes);
    const bool tail = !host.head_parts.empty() &&
                      grew(FigureChange::Figure::kHostTail, "tail",
                           TailBytes(host, *old), TailBytes(host, need));
    if (!whole && !tail) continue;
    regressed = true;
    cured_by_apply &=
        !tail && need.applied_bytes.value_or(kMaxBytes) <= old->bytes;
    for (const NeedPart& part : need.parts) {
      if (!whole && InHead(host, part.name)) continue;
      AddPartCause({part, need.target, old->BytesOf(part.name)}, result.parts);
    }
  }
  AddObstacleConditions(obstacles, result);
  if (!regressed) return;
  std::ranges::stable_sort(result.parts, std::greater<>(),
                           &PartCause::added_bytes);
  result.added_operators = AddedOperators(before, now);
  if (cured_by_apply) {
    result.notes.push_back(Format(
        "`memplan apply` would undo the growth of the {0}.", host.memory));
  }
}

std::vector<PartCause> ListParts(const RankBaseline& now) {
  std::vector<PartCause> parts;
  if (now.needs.empty()) return parts;
  const TargetNeed& need = LargestNeed(now.needs);
  for (const NeedPart& part : need.parts) {
    if (part.bytes > 0) parts.push_back({part, need.target});
  }
  std::ranges::stable_sort(parts, std::greater<>(), &PartCause::added_bytes);
  return parts;
}

}  // namespace memplan
