#include "planner/driver/host_apply.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "planner/driver/assembly.h"
#include "planner/driver/host_input.h"
#include "planner/driver/host_needs.h"
#include "planner/driver/tensor_arena_fit.h"
#include "schema/limits.h"
#include "schema/support/error.h"
#include "schema/targets.h"

namespace memplan {
namespace {

// Packs each of the host's arenas by itself. With `reported`, the result is not
// what `apply` writes, and the limits are not on it.
llvm::Expected<ArenaLayout> LayOutForHost(const HostModel& model,
                                          LayoutTask task, PlanOptions options,
                                          bool reported) {
  ArenaLayout layout = EmptyLayout(model, std::move(task));
  PoolPlacement& placement = layout.placement;
  std::vector<LayoutTask> tasks(placement.arenas.size());
  for (size_t i = 0; i < layout.storages.size(); ++i) {
    tasks[placement.arena_of[i]].problem.buffers.push_back(
        layout.problem.buffers[i]);
  }
  if (tasks.size() == 1 && !reported) {
    tasks[0].stored = layout.stored;
  } else {
    // They bound the sum, which is least when each arena is.
    options.arena_budget = options.capacity = std::nullopt;
  }
  // The gate compares the result, and has no time limit. Under one, the plan
  // that `apply` writes has had the time.
  const bool quick = reported && options.time_limit_seconds;
  LayoutSearch search(options, tasks.size());
  std::vector<ArenaLayout> arenas;
  for (LayoutTask& each : tasks) {
    search.NextProgram();
    MEMPLAN_ASSIGN_OR_RETURN(
        arenas.emplace_back(),
        search.Place(std::move(each), quick ? Effort::kQuick : Effort::kFull));
  }
  std::vector<size_t> taken(arenas.size());
  for (size_t i = 0; i < layout.storages.size(); ++i) {
    const uint32_t arena = placement.arena_of[i];
    placement.offsets[i] = arenas[arena].placement.offsets[taken[arena]++];
  }
  for (size_t i = 0; i < arenas.size(); ++i) {
    placement.arenas[i].size_bytes = arenas[i].placement.total_bytes;
    placement.total_bytes += arenas[i].placement.total_bytes;
    placement.floor_bytes += arenas[i].placement.floor_bytes;
    layout.ending = std::max(layout.ending, arenas[i].ending);
    layout.work_limit = arenas[i].work_limit;
  }
  return layout;
}

// State lies at the bottom of its arena, and `layout` above it. With
// `keep_smaller`, an arena that would not shrink stays as the file has it.
HostPlan ToHostPlan(const HostModel& model, const ArenaLayout& layout,
                    int64_t alignment, bool keep_smaller) {
  const std::vector<Storage>& storages = model.graph.storages;
  HostPlan plan{std::vector<int64_t>(storages.size()),
                std::vector<int64_t>(model.arenas.size())};
  for (const bool fixed : {true, false}) {
    for (size_t i = 0; i < storages.size(); ++i) {
      const std::optional<HostSlot>& slot = model.slots[i];
      if (!slot || storages[i].space != Space::kState || slot->fixed != fixed)
        continue;
      int64_t& top = plan.arena_bytes[slot->arena];
      plan.offsets[i] = fixed ? slot->offset : top;
      top = std::max(
          top, RoundUp(plan.offsets[i] + storages[i].size_bytes(), alignment));
    }
  }
  for (size_t i = 0; i < layout.storages.size(); ++i) {
    plan.offsets[Index(layout.storages[i])] =
        plan.arena_bytes[layout.placement.arena_of[i]] +
        layout.placement.offsets[i];
  }
  std::vector<bool> kept;
  for (size_t i = 0; i < model.arenas.size(); ++i) {
    const HostArena& arena = model.arenas[i];
    int64_t& bytes = plan.arena_bytes[i];
    bytes += layout.placement.arenas[i].size_bytes + arena.slack_bytes;
    kept.push_back(keep_smaller && bytes >= arena.host_bytes);
    if (kept.back()) bytes = arena.host_bytes;
  }
  for (size_t i = 0; i < storages.size(); ++i) {
    const std::optional<HostSlot>& slot = model.slots[i];
    if (slot && kept[slot->arena]) plan.offsets[i] = slot->offset;
  }
  return plan;
}

// Whether a new plan could bring some offset to a multiple of `alignment`.
bool CanRealign(const HostModel& model, int64_t alignment) {
  // Without a plan, the offsets depend on the target.
  if (!model.has_plan && alignment > model.alignment) return true;
  return std::ranges::any_of(
      model.slots, [&](const std::optional<HostSlot>& slot) {
        return slot && !slot->fixed && slot->offset % alignment != 0;
      });
}

// A file's plan, and what may be done about it.
struct Survey {
  HostModel model;
  Audit audit;
  // Of a new plan.
  int64_t alignment = 1;
  // See ReplanGoal.
  bool at_any_size = false;
  // The plan is invalid, and cannot be redone.
  bool beyond_repair = false;
  std::vector<std::string> notes;

  bool left_alone() const { return model.untouchable && !beyond_repair; }
};

llvm::Expected<Survey> SurveyFile(const InputFormat& format,
                                  std::span<const std::byte> file,
                                  const PlanOptions& options) {
  if (!options.pools.empty() || options.max_allocation) {
    return BadInput(
        "the host decides its arenas, so --pool and --max-allocation need "
        "--runtime memplan");
  }
  MEMPLAN_ASSIGN_OR_RETURN(HostModel read,
                           format.host->read(file, SharingOf(options)));
  PlanOptions as_it_is = options;
  as_it_is.alignment.reset();
  MEMPLAN_ASSIGN_OR_RETURN(Audit audit, AuditHostFile(format, file, as_it_is));
  Survey survey{std::move(read), std::move(audit)};
  const HostModel& model = survey.model;
  const std::vector<std::string>& faults = survey.audit.findings;
  if (faults.empty() && model.untouchable) {
    survey.notes.push_back("Its plan is left alone: " + *model.untouchable);
    return survey;
  }
  MEMPLAN_ASSIGN_OR_RETURN(survey.alignment,
                           ResolveAlignment(options, model.alignment));
  if (survey.alignment < model.least_alignment) {
    return BadInput(
        "the host puts its own buffers right after ours, so an --alignment "
        "below {0} needs --runtime memplan",
        model.least_alignment);
  }
  // Only what is asked for is worth a larger arena.
  survey.at_any_size =
      !faults.empty() || options.algorithm == Algorithm::kNone ||
      (options.alignment && CanRealign(model, survey.alignment));
  if (faults.empty()) return survey;
  survey.beyond_repair = format.host->aliases_by_offset || model.untouchable;
  survey.notes.push_back(
      (survey.beyond_repair
           ? "The plan that it carries is invalid, so the host may compute "
             "wrong numbers and `apply` refuses it: "
           : "The plan that it carries is invalid, so `apply` replaces it: ") +
      faults[0]);
  return survey;
}

// The plan that a sound file has, beside the sizes before and after `apply`.
llvm::Expected<Planned> PlanAsInFile(const InputFormat& format,
                                     const HostModel& model,
                                     PlanOptions options, int64_t host_bytes,
                                     int64_t applied_bytes) {
  options.alignment =
      AlignmentInFile(model, options.alignment.value_or(model.alignment));
  const Job job = JobOf(model);
  MEMPLAN_ASSIGN_OR_RETURN(LayoutTask task,
                           TaskFor(job.programs[0], *options.alignment));
  ArenaLayout layout = LayoutInFile(model, std::move(task), *options.alignment);
  layout.host_bytes = host_bytes;
  layout.applied_bytes = applied_bytes;
  return AssembleForHost(format, model, job, options, std::move(layout));
}

struct Placed {
  Planned planned;
  // For Host::write. None if the file should stay as it is.
  std::optional<HostPlan> plan;
};

// memplan's own placement of the tensors. A host with `replan` gets another
// one, of `fitted_bytes`.
llvm::Expected<Placed> PlaceTensors(const InputFormat& format,
                                    const Survey& survey, PlanOptions options,
                                    std::optional<int64_t> fitted_bytes) {
  const HostModel& model = survey.model;
  const bool writes = format.host->write != nullptr;
  options.alignment = survey.alignment;
  const Job job = JobOf(model);
  MEMPLAN_ASSIGN_OR_RETURN(LayoutTask task,
                           TaskFor(job.programs[0], survey.alignment));
  MEMPLAN_ASSIGN_OR_RETURN(
      ArenaLayout layout,
      LayOutForHost(model, std::move(task), options, /*reported=*/!writes));
  layout.applied_bytes = fitted_bytes;
  std::optional<HostPlan> plan;
  if (writes && !survey.beyond_repair) {
    plan = ToHostPlan(model, layout, survey.alignment, !survey.at_any_size);
    layout.applied_bytes =
        std::reduce(plan->arena_bytes.begin(), plan->arena_bytes.end());
    if (!survey.at_any_size && layout.applied_bytes == model.host_bytes()) {
      plan.reset();
    }
  }
  MEMPLAN_ASSIGN_OR_RETURN(
      Planned planned,
      AssembleForHost(format, model, job, options, std::move(layout)));
  return Placed{std::move(planned), std::move(plan)};
}

// For a host that takes our placement as it is.
llvm::Expected<Applied> WritePlacement(const InputFormat& format,
                                       std::span<const std::byte> file,
                                       const Survey& survey,
                                       const PlanOptions& options) {
  MEMPLAN_ASSIGN_OR_RETURN(Placed placed,
                           PlaceTensors(format, survey, options, std::nullopt));
  Applied applied{std::move(placed.planned)};
  std::vector<std::string>& findings = applied.planned.findings;
  if (survey.beyond_repair) {
    findings = survey.audit.findings;
    findings.emplace_back(
        "the plan cannot be redone from the file alone. If the file is as "
        "exported and has a `cond`, pass each result of one through an "
        "operator before anything else uses it");
  }
  if (!placed.plan || !findings.empty()) return applied;
  MEMPLAN_ASSIGN_OR_RETURN(
      applied.file, format.host->write(file, SharingOf(options), *placed.plan));
  const std::span<const std::byte> bytes = NewOrOld(applied.file, file);
  // What the host will read is checked, not what was meant.
  MEMPLAN_ASSIGN_OR_RETURN(Audit after, AuditHostFile(format, bytes, {}));
  findings = std::move(after.findings);
  if (std::ranges::equal(bytes, file)) applied.file.reset();
  return applied;
}

// For a host that judges placements itself.
llvm::Expected<Applied> WriteFitted(const InputFormat& format,
                                    std::span<const std::byte> file,
                                    const Survey& survey,
                                    const PlanOptions& options) {
  MEMPLAN_ASSIGN_OR_RETURN(
      FittedFile fitted, FitTensorArena(format, file, options, survey.alignment,
                                        survey.at_any_size));
  const std::span<const std::byte> bytes = NewOrOld(fitted.file, file);
  MEMPLAN_ASSIGN_OR_RETURN(const Audit after, AuditHostFile(format, bytes, {}));
  if (!after.findings.empty()) {
    return BadInput("the model cannot take a plan: {0}", after.findings[0]);
  }
  MEMPLAN_ASSIGN_OR_RETURN(const HostModel model,
                           format.host->read(bytes, Sharing::kAsInFile));
  MEMPLAN_ASSIGN_OR_RETURN(
      Planned planned,
      PlanAsInFile(format, model, options, survey.model.host_bytes(),
                   model.host_bytes()));
  if (AlignmentInFile(model, survey.alignment) < survey.alignment) {
    planned.notes.push_back(Format(
        "Some offsets are the host's to choose, and are not multiples of {0}",
        survey.alignment));
  }
  return Applied{std::move(planned), std::move(fitted.file),
                 std::move(fitted.rewritten)};
}

llvm::Expected<Applied> Change(const InputFormat& format,
                               std::span<const std::byte> file, Survey& survey,
                               const PlanOptions& options) {
  if (survey.left_alone()) {
    return Applied{.planned = std::move(*survey.audit.planned),
                   .rewritten = {.held_by = "Its plan is left alone: " +
                                            *survey.model.untouchable}};
  }
  if (format.host->replan == nullptr || survey.beyond_repair) {
    return WritePlacement(format, file, survey, options);
  }
  MEMPLAN_ASSIGN_OR_RETURN(Applied applied,
                           WriteFitted(format, file, survey, options));
  if (applied.file || survey.model.has_plan) return applied;
  // The host's own offsets differ by target, so ours are shown, as by `plan`.
  MEMPLAN_ASSIGN_OR_RETURN(
      Placed placed,
      PlaceTensors(format, survey, options, survey.model.host_bytes()));
  applied.planned = std::move(placed.planned);
  return applied;
}

// Where a new plan may have enlarged the host's need.
void AddCaveats(std::span<const fb::HostNeedT> needs, Applied& applied) {
  std::vector<std::string>& notes = applied.planned.notes;
  for (size_t i = 0; i < needs.size(); ++i) {
    const std::vector<std::string>& before = applied.old_needs[i].refusals;
    if (needs[i].refusals.size() >= before.size()) continue;
    notes.push_back("Its plan is replaced, whatever that costs: " +
                    before.back());
    break;
  }
  if (!needs.front().unknowns.empty()) {
    notes.emplace_back(
        "The new offsets leave no room for scratch that memplan does not know; "
        "compare the arenas of both files on the device");
  }
}

// Limits bound the need of the targets that can run the model, if there are
// any.
void LeaveOutRefusing(std::vector<fb::HostNeedT>& needs, Applied& applied) {
  const auto runs = [](const fb::HostNeedT& need) {
    return need.refusals.empty();
  };
  if (std::ranges::none_of(needs, runs)) return;
  for (auto i = std::ssize(needs); i-- > 0;) {
    if (runs(needs[i])) continue;
    applied.planned.notes.push_back(
        Format("This leaves out {0}, which cannot run the model in any arena: "
               "{1}. Name your device's with --target",
               TraitsOf(needs[i].target).name, needs[i].refusals.front()));
    needs.erase(needs.begin() + i);
    applied.old_needs.erase(applied.old_needs.begin() + i);
  }
}

// The tensors of the file as it is, with the file that `apply` would write.
llvm::Expected<Applied> Foresee(const InputFormat& format,
                                std::span<const std::byte> file, Survey& survey,
                                const PlanOptions& options) {
  if (survey.left_alone()) return Change(format, file, survey, options);
  std::optional<std::string> written;
  std::optional<int64_t> fitted_bytes;
  if (format.host->replan != nullptr && !survey.beyond_repair) {
    if (auto applied = WriteFitted(format, file, survey, options)) {
      written = std::move(applied->file);
      fitted_bytes = applied->planned.layouts[0].applied_bytes;
    } else {
      survey.notes.push_back("`apply` would refuse it: " +
                             llvm::toString(applied.takeError()));
    }
  }
  MEMPLAN_ASSIGN_OR_RETURN(Placed placed,
                           PlaceTensors(format, survey, options, fitted_bytes));
  // The file may have overlaps, or the result of a longer search.
  const int64_t host_bytes = survey.model.host_bytes();
  if (fitted_bytes && !survey.at_any_size &&
      placed.planned.layouts[0].placement.total_bytes > host_bytes) {
    MEMPLAN_ASSIGN_OR_RETURN(const HostModel model,
                             format.host->read(file, Sharing::kAsInFile));
    MEMPLAN_ASSIGN_OR_RETURN(
        placed.planned,
        PlanAsInFile(format, model, options, host_bytes, *fitted_bytes));
  }
  return Applied{std::move(placed.planned), std::move(written)};
}

}  // namespace

llvm::Expected<Applied> PlanForHost(const InputFormat& format,
                                    std::span<const std::byte> file,
                                    const PlanOptions& options) {
  MEMPLAN_ASSIGN_OR_RETURN(Survey survey, SurveyFile(format, file, options));
  MEMPLAN_ASSIGN_OR_RETURN(Applied applied,
                           Foresee(format, file, survey, options));
  applied.was_invalid = !survey.audit.findings.empty();
  llvm::append_range(applied.planned.notes, survey.notes);
  return applied;
}

llvm::Expected<Applied> ApplyToHostFile(const InputFormat& format,
                                        std::span<const std::byte> file,
                                        PlanOptions options) {
  MEMPLAN_RETURN_IF_ERROR(CheckOptionsFor(format, /*ranks=*/1, options));
  MEMPLAN_RETURN_IF_ERROR(CheckLayoutOptions(options));
  options = WithDefaults(format, std::move(options));
  if (options.runtime == Runtime::kMemplan) {
    return BadInput("`apply` plans for the host; leave out --runtime memplan");
  }
  MEMPLAN_ASSIGN_OR_RETURN(Survey survey, SurveyFile(format, file, options));
  MEMPLAN_ASSIGN_OR_RETURN(Applied applied,
                           Change(format, file, survey, options));
  if (!applied.planned.findings.empty()) return applied;
  llvm::append_range(applied.planned.notes, survey.notes);
  const std::span<const std::byte> old_files[] = {file};
  const std::span<const std::byte> files[] = {NewOrOld(applied.file, file)};
  MEMPLAN_ASSIGN_OR_RETURN(applied.old_needs,
                           HostNeeds(format, old_files, options));
  MEMPLAN_ASSIGN_OR_RETURN(std::vector<fb::HostNeedT> needs,
                           HostNeeds(format, files, options));
  if (applied.file && format.host->replan != nullptr && survey.notes.empty()) {
    AddCaveats(needs, applied);
  }
  LeaveOutRefusing(needs, applied);
  MEMPLAN_ASSIGN_OR_RETURN(applied.planned,
                           WithHostNeeds(std::move(applied.planned), files,
                                         std::move(needs), options));
  return applied;
}

}  // namespace memplan
