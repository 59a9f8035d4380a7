#include "planner/driver/host_apply.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "planner/driver/assembly.h"
#include "planner/driver/host_input.h"
#include "schema/limits.h"
#include "schema/support/error.h"

namespace memplan {
namespace {

// Packs each of the host's arenas by itself.
llvm::Expected<ArenaLayout> LayOutForHost(const HostModel& model,
                                          LayoutTask task,
                                          PlanOptions options) {
  ArenaLayout layout = EmptyLayout(model, std::move(task));
  PoolPlacement& placement = layout.placement;
  std::vector<LayoutTask> tasks(placement.arenas.size());
  for (size_t i = 0; i < layout.storages.size(); ++i) {
    tasks[placement.arena_of[i]].problem.buffers.push_back(
        layout.problem.buffers[i]);
  }
  if (tasks.size() == 1) {
    tasks[0].stored = layout.stored;
  } else {
    // They bound the sum, which is least when each arena is.
    options.arena_budget = options.capacity = std::nullopt;
  }
  MEMPLAN_ASSIGN_OR_RETURN(const std::vector<ArenaLayout> arenas,
                           LayOut(std::move(tasks), options));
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
                std::vector<int64_t>(model.arenas.size()), !keep_smaller};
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
  return std::ranges::any_of(
      model.slots, [&](const std::optional<HostSlot>& slot) {
        return slot && !slot->fixed && slot->offset % alignment != 0;
      });
}

struct Replanned {
  Planned planned;
  // None if the file should stay as it is.
  std::optional<HostPlan> plan;
  // Of a plan in the file that cannot be redone.
  std::vector<std::string> faults;
};

llvm::Expected<Replanned> Replan(const InputFormat& format,
                                 std::span<const std::byte> file,
                                 PlanOptions options) {
  if (!options.pools.empty() || options.max_allocation) {
    return BadInput(
        "the host decides its arenas, so --pool and --max-allocation need "
        "--runtime memplan");
  }
  MEMPLAN_ASSIGN_OR_RETURN(const HostModel model,
                           format.host->read(file, SharingOf(options)));
  PlanOptions as_it_is = options;
  as_it_is.alignment.reset();
  MEMPLAN_ASSIGN_OR_RETURN(Audit before, AuditHostFile(format, file, as_it_is));
  const bool sound = before.findings.empty();
  if (sound && model.untouchable) {
    before.planned->notes.push_back("Its plan is left alone: " +
                                    *model.untouchable);
    return Replanned{std::move(*before.planned)};
  }

  MEMPLAN_ASSIGN_OR_RETURN(const int64_t alignment,
                           ResolveAlignment(options, model.alignment));
  if (alignment < model.least_alignment) {
    return BadInput(
        "the host puts its own buffers right after ours, so an --alignment "
        "below {0} needs --runtime memplan",
        model.least_alignment);
  }
  // Only what is asked for is worth a larger arena.
  const bool realign = options.alignment && CanRealign(model, alignment);
  options.alignment = alignment;
  const Job job = JobOf(model);
  MEMPLAN_ASSIGN_OR_RETURN(LayoutTask task,
                           TaskFor(job.programs[0], alignment));
  MEMPLAN_ASSIGN_OR_RETURN(ArenaLayout layout,
                           LayOutForHost(model, std::move(task), options));
  const bool keep_smaller =
      sound && !realign && options.algorithm != Algorithm::kNone;
  HostPlan plan = ToHostPlan(model, layout, alignment, keep_smaller);
  const int64_t applied_bytes =
      std::reduce(plan.arena_bytes.begin(), plan.arena_bytes.end());
  const bool beyond_repair =
      !sound && (format.host->aliases_by_offset || model.untouchable);
  if (!beyond_repair) layout.applied_bytes = applied_bytes;
  MEMPLAN_ASSIGN_OR_RETURN(
      Planned planned,
      AssembleForHost(format, model, job, options, std::move(layout)));
  if (beyond_repair) {
    planned.notes.push_back(
        "The plan that it carries is invalid, so the host may compute wrong "
        "numbers and `apply` refuses it: " +
        before.findings[0]);
    before.findings.emplace_back(
        "the plan cannot be redone from the file alone. If the file is as "
        "exported and has a `cond`, pass each result of one through an "
        "operator before anything else uses it");
    return Replanned{std::move(planned), std::nullopt,
                     std::move(before.findings)};
  }
  if (!sound) {
    planned.notes.push_back(
        "The plan that it carries is invalid, so `apply` replaces it: " +
        before.findings[0]);
  }
  if (keep_smaller && model.has_plan && applied_bytes == model.host_bytes()) {
    return Replanned{std::move(planned)};
  }
  return Replanned{std::move(planned), std::move(plan)};
}

}  // namespace

llvm::Expected<Planned> PlanForHost(const InputFormat& format,
                                    std::span<const std::byte> file,
                                    const PlanOptions& options) {
  MEMPLAN_ASSIGN_OR_RETURN(Replanned replanned, Replan(format, file, options));
  return std::move(replanned.planned);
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
  MEMPLAN_ASSIGN_OR_RETURN(Replanned replanned, Replan(format, file, options));
  const int64_t host_bytes = replanned.planned.layouts[0].host_bytes.value();
  Applied applied{std::move(replanned.planned), std::nullopt, host_bytes,
                  host_bytes};
  if (!replanned.faults.empty())
    applied.planned.findings = std::move(replanned.faults);
  if (!replanned.plan || !applied.planned.findings.empty()) return applied;

  MEMPLAN_ASSIGN_OR_RETURN(
      std::string written,
      format.host->write(file, SharingOf(options), *replanned.plan));
  const std::span<const std::byte> bytes = std::as_bytes(std::span(written));
  // What the host will read is checked, not what was meant.
  MEMPLAN_ASSIGN_OR_RETURN(Audit after, AuditHostFile(format, bytes, {}));
  applied.planned.findings = std::move(after.findings);
  // Read as the old file was, so that both figures count the same scratch.
  MEMPLAN_ASSIGN_OR_RETURN(const HostModel model,
                           format.host->read(bytes, SharingOf(options)));
  applied.applied_bytes = model.host_bytes();
  if (const int64_t asked = options.alignment.value_or(1);
      AlignmentInFile(model, asked) < asked) {
    applied.planned.notes.push_back(Format(
        "Some offsets are the host's to choose, and are not multiples of {0}",
        asked));
  }
  if (!std::ranges::equal(bytes, file)) applied.file = std::move(written);
  return applied;
}

}  // namespace memplan
