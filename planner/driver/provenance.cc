#include "planner/driver/provenance.h"

#include <utility>

#include "llvm/ADT/STLExtras.h"
#include "planner/driver/config_input.h"
#include "planner/driver/formats.h"
#include "planner/driver/list_input.h"
#include "profiler/verify/findings.h"
#include "profiler/verify/named_groups.h"
#include "runtime/session/names.h"
#include "schema/support/error.h"

namespace memplan {
namespace {

// Whether `pool` is the one of that name, or a part of it under a cap.
bool IsPartOf(llvm::StringRef pool, llvm::StringRef name) {
  return pool == name || pool.rsplit('.').first == name;
}

// The plan has the model's buffers, but may have lost what they asked for.
void CheckConstraints(const Plan& plan, const Planned& model,
                      std::vector<std::string>& differences) {
  const Program program = plan.program(0);
  llvm::StringMap<fb::Buffer> placed;
  for (const fb::Buffer& buffer : program.buffers) {
    placed[plan.string(buffer.name())] = buffer;
  }
  const ListPools& asked = model.listed_pools;
  const std::vector<Buffer>& buffers = model.layouts[0].problem.buffers;
  const auto& pools = *program.table->pools();
  Findings findings;
  for (size_t i = 0; i < buffers.size(); ++i) {
    const Buffer& buffer = buffers[i];
    const fb::Buffer found = placed.lookup(buffer.name);
    const int64_t offset = found.offset();
    // A placed list names no pool when all that its model names are one.
    if ((pools.size() > 1 || asked.names.size() > 1) && pools.size() > 0 &&
        !asked.names.empty() && asked.of_buffer[i] &&
        found.space() == Space::kArena) {
      const std::string pool = pools[found.pool()]->name()->str();
      const std::string& wanted = asked.names[*asked.of_buffer[i]];
      if (!IsPartOf(pool, wanted)) {
        findings.Add("'{0}' is in pool '{1}', but the model puts it in '{2}'",
                     Printable(buffer.name), Printable(pool),
                     Printable(wanted));
      }
    }
    if (offset != buffer.pinned_offset.value_or(offset)) {
      findings.Add("'{0}' is at offset {1}, but the model pins it at {2}",
                   Printable(buffer.name), offset, *buffer.pinned_offset);
    } else if (offset % buffer.alignment != 0) {
      findings.Add("'{0}' is at offset {1}, but the model aligns it to {2}",
                   Printable(buffer.name), offset, buffer.alignment);
    }
  }
  llvm::append_range(differences, findings.messages());
}

// A list does not say which rewrites its model had. Replaces `model`, which is
// as given, by the schedule of it that has this fingerprint, if one does.
llvm::Error FindSchedule(std::span<const InputFile> file, PlanOptions options,
                         uint64_t fingerprint, Planned& model) {
  // Which schedule wins can depend on how well each is placed. The custom
  // target has those without the rewrites for speed.
  const std::optional<fb::Target> targets[] = {options.target,
                                               fb::Target::kCustom};
  for (const std::optional<fb::Target>& target : targets) {
    options.target = target;
    for (const Algorithm algorithm : {Algorithm::kGreedy, Algorithm::kAuto}) {
      for (const bool smallest : {false, true}) {
        if (Fingerprint(model.layouts[0].problem.buffers) == fingerprint ||
            model.plan.program(0).is_buffer_list()) {
          return llvm::Error::success();
        }
        options.algorithm = algorithm;
        options.smallest = smallest;
        MEMPLAN_ASSIGN_OR_RETURN(model, PlanFiles(file, options));
      }
    }
  }
  return llvm::Error::success();
}

std::vector<std::string> CompareGroups(const Plan& plan,
                                       const PlanOptions& options) {
  std::vector<std::string> differences;
  std::map<std::string, RankSets> recorded = NamedGroups(plan);
  for (const auto& [name, sets] : options.groups) {
    if (recorded[name] == sets) continue;
    differences.push_back(Format(
        "it was not made with --group {0}={1}: its group of that name is {2}",
        name, FormatRankSets(sets),
        recorded[name].empty() ? "absent" : FormatRankSets(recorded[name])));
  }
  return differences;
}

// Flags that were typed replace those that the plan was given.
llvm::Expected<std::vector<std::string>> CompareWithConfig(
    const Plan& plan, const InputFile& file, PlanOptions options) {
  const std::vector<std::string> different = {Format(
      "it was not made from {0}: the model, its sizes or its layout differ",
      file.path())};
  if (plan.program(0).is_buffer_list()) {
    return BadInput(
        "{0}: a buffer list does not say which layout and rank of a config it "
        "is of; verify it without --model, or verify the plan",
        file.path());
  }
  const auto* const recorded = plan.root().options()->settings();
  if (recorded == nullptr || recorded->size() == 0) return different;
  const PlanOptions typed = options;
  for (const fb::Setting* setting : *recorded) {
    if (setting->given()) {
      options.settings.try_emplace(setting->name()->str(),
                                   setting->value()->str());
    }
  }
  llvm::Expected<ConfigJob> built = BuildFromConfig(file, options);
  if (!built) {
    llvm::Error error = WithContext(file.path(), built.takeError());
    if (!typed.settings.empty() || !typed.dims.empty()) return error;
    // A config that reads well but cannot take the layout is another model's.
    if (llvm::errorToBool(ReadConfigFile(file, options).takeError()))
      return error;
    llvm::consumeError(std::move(error));
    return different;
  }
  const Job& job = built->job;
  if (job.ranks.size() != plan.rank_count()) return different;
  for (uint32_t rank = 0; rank < plan.rank_count(); ++rank) {
    if (plan.ProgramOfRank(rank).table->fingerprint() !=
        job.programs[job.ranks[rank].program].fingerprint) {
      return different;
    }
  }
  return std::vector<std::string>();
}

}  // namespace

llvm::Expected<std::vector<std::string>> CompareWithModels(
    const Plan& plan, std::span<const InputFile> models, PlanOptions options) {
  using Differences = std::vector<std::string>;
  if (models.size() == 1) {
    MEMPLAN_ASSIGN_OR_RETURN(const InputFormat* format, FormatOf(models[0]));
    if (format->takes_settings) {
      if (!options.groups.empty()) {
        return BadInput("--group is for .pt2 files, one for each rank");
      }
      return CompareWithConfig(plan, models[0], std::move(options));
    }
  }
  if (models.size() > 1 &&
      plan.root().options()->host() != fb::Host::kMemplan) {
    MEMPLAN_ASSIGN_OR_RETURN(const Planned fresh, PlanFiles(models, options));
    if (fresh.plan.program(0).table->fingerprint() ==
        plan.program(0).table->fingerprint()) {
      return Differences();
    }
    return Differences{"it was not made from these models, in this order"};
  }
  if (models.size() != plan.rank_count()) {
    return Differences{
        Format("the plan has {0} ranks, but {1} models were given",
               plan.rank_count(), models.size())};
  }
  const auto* recorded_dims = plan.root().options()->dims();
  const bool use_recorded = options.dims.empty() && recorded_dims != nullptr;
  if (use_recorded) {
    for (const fb::Dimension* dim : *recorded_dims) {
      options.dims.push_back({dim->name()->str(), dim->value()});
    }
  }
  options.algorithm = Algorithm::kNone;
  if (!options.alignment && plan.root().alignment() > 1) {
    options.alignment = plan.root().alignment();
  }

  // A fingerprint does not depend on the groups, so each model is read alone.
  Differences differences = CompareGroups(plan, options);
  options.groups.clear();
  for (uint32_t rank = 0; rank < models.size(); ++rank) {
    llvm::Expected<Planned> fresh = PlanFiles(models.subspan(rank, 1), options);
    if (!fresh && use_recorded) {
      // A model that reads well without the plan's dimensions is another one.
      PlanOptions unbound = options;
      unbound.dims.clear();
      if (auto other = PlanFiles(models.subspan(rank, 1), unbound)) {
        llvm::consumeError(fresh.takeError());
        fresh = std::move(other);
      } else {
        llvm::consumeError(other.takeError());
      }
    }
    if (!fresh) return fresh.takeError();
    const Program ours = plan.ProgramOfRank(rank);
    if (ours.is_buffer_list()) {
      MEMPLAN_RETURN_IF_ERROR(FindSchedule(models.subspan(rank, 1), options,
                                           ours.table->fingerprint(), *fresh));
    }
    const uint64_t fingerprint =
        ours.is_buffer_list() ? Fingerprint(fresh->layouts[0].problem.buffers)
                              : fresh->plan.program(0).table->fingerprint();
    if (fingerprint != ours.table->fingerprint()) {
      differences.push_back(Format(
          "it was not made from {0}: the {1} differ", models[rank].path(),
          ours.is_buffer_list()
              ? "buffers' ids, lifetimes or sizes (which --alignment rounds)"
              : "operators, edges or shapes"));
    } else if (ours.is_buffer_list()) {
      CheckConstraints(plan, *fresh, differences);
    }
  }
  return differences;
}

}  // namespace memplan
