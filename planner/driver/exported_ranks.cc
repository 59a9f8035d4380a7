#include "planner/driver/exported_ranks.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <optional>
#include <set>
#include <utility>

#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/StringExtras.h"
#include "planner/import/pt2/collectives.h"
#include "planner/parallel/streams.h"
#include "planner/transform/unused_storages.h"
#include "planner/transform/versions.h"
#include "profiler/verify/checks.h"
#include "profiler/verify/named_groups.h"
#include "schema/support/error.h"

namespace memplan {
namespace {

// A process group's name, as the files use it.
struct GroupUsers {
  // By rank.
  std::map<uint32_t, pt2::GroupClues> clues;
  // Those that any of them states.
  std::set<int64_t> sizes;
  int64_t least_size = 1;
};

class GroupResolver {
 public:
  GroupResolver(const Job& job, std::span<const InputFile> files,
                const PlanOptions& options)
      : files_(files), given_(options.groups) {
    for (uint32_t rank = 0; rank < files.size(); ++rank) {
      for (auto& [name, clues] : pt2::FindProcessGroups(job.programs[rank])) {
        GroupUsers& users = used_[name];
        users.sizes.insert(clues.sizes.begin(), clues.sizes.end());
        users.least_size =
            std::max({users.least_size, clues.least_size,
                      clues.sizes.empty() ? 1 : *clues.sizes.rbegin()});
        users.clues[rank] = std::move(clues);
      }
    }
  }

  // "the files use the groups '0', '1' (2 ranks)".
  std::string ListNames() const {
    if (used_.empty()) return "no file has a collective that names a group";
    std::vector<std::string> names;
    for (const auto& [name, users] : used_) {
      RankSets ranks(1);
      llvm::append_range(ranks[0], llvm::make_first_range(users.clues));
      names.push_back(Format(
          "'{0}' ({1}on {2} {3})", name,
          users.sizes.empty() ? "" : Format("size {0}, ", users.least_size),
          ranks[0].size() == 1 ? "rank" : "ranks", FormatRankSets(ranks)));
    }
    return "the files' groups are " + llvm::join(names, ", ");
  }

  llvm::Error CheckFlags() const {
    for (const auto& [name, sets] : given_) {
      if (!used_.contains(name)) {
        return BadInput("--group {0}: there is no such group; {1}", name,
                        ListNames());
      }
      MEMPLAN_RETURN_IF_ERROR(CheckSets(name, sets));
    }
    return llvm::Error::success();
  }

  // A note, if the files show that some are missing. An all-reduce does not say
  // how many take part, but a file alone is hardly the whole job.
  std::optional<std::string> MissingRanks() const {
    for (const auto& [name, users] : used_) {
      const bool too_few = users.least_size > std::ssize(files_);
      if (given_.contains(name) ||
          !(too_few || (files_.size() == 1 && users.sizes.empty()))) {
        continue;
      }
      return Format(
          "The collectives stay opaque, since group '{0}' {1}. Give every "
          "rank's file, in order, to verify and run them and count their bytes",
          name,
          too_few ? Format("has at least {0} ranks", users.least_size)
                  : "has no other rank here");
    }
    return std::nullopt;
  }

  // A note for each group whose size nothing in the files confirms.
  std::vector<std::string> AssumedGroups() const {
    std::vector<std::string> notes;
    for (const auto& [name, users] : used_) {
      if (given_.contains(name) || !users.sizes.empty()) continue;
      notes.push_back(Format(
          "The files do not record the size of group '{0}', so it is taken to "
          "be all {1} ranks; --group {0}=RANKS says otherwise",
          name, files_.size()));
    }
    return notes;
  }

  llvm::Expected<std::map<std::string, RankSets>> Resolve() const {
    std::map<std::string, RankSets> groups = given_;
    for (const auto& [name, users] : used_) {
      if (groups.contains(name)) continue;
      RankSets& sets = groups[name];
      if (users.sizes == std::set<int64_t>{1}) {
        for (const auto& user : users.clues) sets.push_back({user.first});
      } else {
        sets.emplace_back(files_.size());
        std::iota(sets[0].begin(), sets[0].end(), 0);
      }
      MEMPLAN_RETURN_IF_ERROR(CheckSets(name, sets));
    }
    return groups;
  }

 private:
  llvm::Error CheckSets(const std::string& name, const RankSets& sets) const {
    const auto refuse = [&](const std::string& fault) {
      if (given_.contains(name)) {
        return BadInput("--group {0}={1}: {2}; {3}", name, FormatRankSets(sets),
                        fault, ListNames());
      }
      return BadInput(
          "group '{0}' is taken to be all {1} ranks, but {2}; list its members "
          "as in --group {0}=0,1/2,3; {3}",
          name, files_.size(), fault, ListNames());
    };
    // By rank: the size of its set.
    std::vector<int64_t> sizes(files_.size());
    for (const std::vector<uint32_t>& set : sets) {
      for (const uint32_t rank : set) {
        if (rank >= files_.size()) {
          return refuse(
              Format("rank {0} has no file; give one for every rank", rank));
        }
        if (std::exchange(sizes[rank], std::ssize(set)) != 0) {
          return refuse(Format("rank {0} is listed twice", rank));
        }
      }
    }
    for (const auto& [rank, clues] : used_.at(name).clues) {
      const std::string who =
          Format("rank {0} ({1})", rank, files_[rank].path());
      if (sizes[rank] == 0) return refuse(who + " uses it and is in no set");
      for (const int64_t size : clues.sizes) {
        if (size == sizes[rank]) continue;
        return refuse(Format("{0} was exported for a group of {1}, not {2}",
                             who, size, sizes[rank]));
      }
      if (clues.least_size > sizes[rank]) {
        return refuse(Format("{0} receives from member {1}, in a group of {2}",
                             who, clues.least_size - 1, sizes[rank]));
      }
    }
    return llvm::Error::success();
  }

  std::span<const InputFile> files_;
  const std::map<std::string, RankSets>& given_;
  std::map<std::string, GroupUsers> used_;
};

// A note for each input whose values no rank uses.
std::vector<std::string> NoteUnreadInputs(const Plan& plan) {
  std::map<std::string, bool> is_used;
  for (uint32_t i = 0; i < plan.program_count(); ++i) {
    const Program program = plan.program(i);
    std::vector<bool> used(program.buffers.size());
    const auto use = [&](const fb::Operand& operand) {
      if (operand.access() == Access::kAbsent) return;
      used[program.BufferOf(operand)] = true;
    };
    for (const fb::Step& step : program.steps) {
      for (const fb::Operand& operand : program.OperandsOf(step)) use(operand);
    }
    for (const fb::EntryPoint* entry : *program.table->entry_points()) {
      for (const fb::Port* port : *entry->outputs()) use(port->operand());
      for (const fb::Port* port : *entry->inputs()) {
        const uint32_t buffer = program.BufferOf(port->operand());
        is_used[std::string(plan.string(port->name()))] |=
            used[buffer] || program.buffers[buffer].size() == 0;
      }
    }
  }
  std::vector<std::string> notes;
  for (const auto& [name, used] : is_used) {
    if (used) continue;
    notes.push_back(Format(
        "Input '{0}' is never read, so its values do not affect the results",
        name));
  }
  return notes;
}

void ConnectRanks(const std::map<std::string, RankSets>& groups, Job& job) {
  // By rank and communicator.
  std::vector<std::vector<uint32_t>> members(job.ranks.size());
  for (const auto& [name, sets] : groups) {
    for (const std::vector<uint32_t>& set : sets) {
      const auto size = static_cast<uint32_t>(set.size());
      for (uint32_t member = 0; member < size; ++member) {
        const uint32_t rank = set[member];
        job.programs[rank].communicators.push_back({name, size});
        job.ranks[rank].groups.push_back(job.groups.size());
        members[rank].push_back(member);
      }
      job.groups.push_back(set);
    }
  }
  for (size_t rank = 0; rank < members.size(); ++rank) {
    if (members[rank].empty()) continue;
    Graph& graph = job.programs[rank];
    graph =
        pt2::LowerCollectives(ForgetVersions(std::move(graph)), members[rank]);
    graph = NumberVersions(DropUnusedStorages(JoinStreams(std::move(graph))));
  }
}

}  // namespace

llvm::Expected<Planned> PlanExportedRanks(Job job,
                                          std::span<const InputFile> files,
                                          const PlanOptions& options) {
  const GroupResolver resolver(job, files, options);
  MEMPLAN_RETURN_IF_ERROR(resolver.CheckFlags());
  const std::optional<std::string> missing = resolver.MissingRanks();
  if (!missing) {
    MEMPLAN_ASSIGN_OR_RETURN(const auto groups, resolver.Resolve());
    ConnectRanks(groups, job);
  }
  MEMPLAN_ASSIGN_OR_RETURN(Planned planned, PlanJob(job, options));
  llvm::append_range(planned.notes, missing ? std::vector{*missing}
                                            : resolver.AssumedGroups());
  llvm::append_range(planned.notes, NoteUnreadInputs(planned.plan));
  if (planned.findings.empty()) return planned;
  // No rewrite adds, drops or reorders a transfer, so these are the files'.
  Findings disagreements;
  CheckTransfers(planned.plan, GroupRanksByProgram(planned.plan),
                 disagreements);
  if (disagreements.messages().empty()) return planned;
  return BadInput(
      "the files' collectives do not match: {0}. Give the files of one job in "
      "the order of their ranks, and --group for each group that is not all "
      "ranks; {1}",
      llvm::join(disagreements.messages(), "; "), resolver.ListNames());
}

}  // namespace memplan
