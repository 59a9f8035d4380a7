#include "planner/driver/host_input.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "planner/driver/assembly.h"
#include "planner/driver/target.h"
#include "planner/transform/versions.h"
#include "schema/limits.h"
#include "schema/support/error.h"

namespace memplan {
namespace {

const HostSlot& SlotOf(const HostModel& model, StorageId id) {
  return model.slots[Index(id)].value();
}

// With the host's arenas, all empty.
ArenaLayout EmptyLayout(const HostModel& model, LayoutTask task) {
  ArenaLayout layout{.problem = std::move(task.problem),
                     .storages = std::move(task.storages),
                     .stored = std::move(task.stored),
                     .host_bytes = model.host_bytes()};
  for (const HostArena& arena : model.arenas)
    layout.arena_names.push_back(arena.name);
  if (model.arenas.empty()) layout.arena_names.emplace_back(kDefaultPool);
  PoolPlacement& placement = layout.placement;
  placement.arenas.resize(layout.arena_names.size());
  placement.offsets.resize(layout.storages.size());
  for (const StorageId id : layout.storages) {
    placement.arena_of.push_back(SlotOf(model, id).arena);
  }
  layout.as_given_bytes = placement.live_peak_bytes = LivePeak(layout.problem);
  return layout;
}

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

// The layout that the file has. SlotFaults must have found none.
ArenaLayout LayoutInFile(const HostModel& model, LayoutTask task,
                         int64_t alignment) {
  ArenaLayout layout = EmptyLayout(model, std::move(task));
  PoolPlacement& placement = layout.placement;
  // State below the other buffers is counted as state, not again as arena.
  std::vector<int64_t> bases(placement.arenas.size(), kMaxBytes);
  for (const StorageId id : layout.storages) {
    const HostSlot& slot = SlotOf(model, id);
    bases[slot.arena] = std::min(bases[slot.arena], slot.offset);
  }
  std::vector<int64_t> state_tops(bases.size());
  for (size_t i = 0; i < model.slots.size(); ++i) {
    const Storage& storage = model.graph.storages[i];
    if (!model.slots[i] || storage.space != Space::kState) continue;
    const auto [arena, offset, fixed] = *model.slots[i];
    const int64_t top = RoundUp(offset + storage.size_bytes(), alignment);
    if (top <= bases[arena])
      state_tops[arena] = std::max(state_tops[arena], top);
  }
  for (size_t i = 0; i < layout.storages.size(); ++i) {
    const HostSlot& slot = SlotOf(model, layout.storages[i]);
    placement.offsets[i] = slot.offset - state_tops[slot.arena];
    int64_t& bytes = placement.arenas[slot.arena].size_bytes;
    bytes = std::max(
        bytes, placement.offsets[i] + layout.problem.buffers[i].size_bytes);
  }
  for (const auto& arena : placement.arenas)
    placement.total_bytes += arena.size_bytes;
  placement.floor_bytes = placement.live_peak_bytes;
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

Sharing SharingOf(const PlanOptions& options) {
  return options.in_place ? Sharing::kInPlace : Sharing::kHost;
}

Job JobOf(const HostModel& model) {
  Job job{.ranks = {Rank{}}};
  job.programs.push_back(NumberVersions(model.graph));
  return job;
}

llvm::Expected<Planned> AssembleForHost(const InputFormat& format,
                                        const HostModel& model, const Job& job,
                                        const PlanOptions& options,
                                        ArenaLayout layout) {
  fb::OptionsT recorded = Record(options, {});
  recorded.host = format.host->id;
  std::vector<ArenaLayout> layouts;
  layouts.push_back(std::move(layout));
  MEMPLAN_ASSIGN_OR_RETURN(
      Planned planned,
      Assemble(job, options.alignment.value(), std::move(recorded),
               WeightsFile(job), std::move(layouts)));
  planned.notes = model.notes;
  return planned;
}

// A file does not record its alignment, and its host does not check it. This is
// the most, up to `alignment`, that its offsets keep to.
int64_t AlignmentInFile(const HostModel& model, int64_t alignment) {
  for (const std::optional<HostSlot>& slot : model.slots) {
    if (slot) alignment = std::gcd(alignment, slot->offset);
  }
  return alignment;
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
  std::string remedy = "give what the host's kernels need to --reserve";
  if (format.host->lower != nullptr)
    remedy.insert(0, "add --runtime memplan to `plan`, or ");
  MEMPLAN_RETURN_IF_ERROR(RefuseTarget(options, remedy.c_str()));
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

llvm::Expected<Audit> AuditHostFile(const InputFormat& format,
                                    std::span<const std::byte> file,
                                    PlanOptions options) {
  MEMPLAN_ASSIGN_OR_RETURN(const HostModel model,
                           format.host->read(file, Sharing::kAsInFile));
  MEMPLAN_ASSIGN_OR_RETURN(
      const int64_t alignment,
      ResolveAlignment(options, AlignmentInFile(model, model.alignment)));
  options = WithDefaults(format, std::move(options));
  options.alignment = alignment;
  Audit audit{model.has_plan, std::nullopt, SlotFaults(model, alignment),
              model.notes, model.host_bytes()};
  if (audit.findings.empty()) {
    const Job job = JobOf(model);
    MEMPLAN_ASSIGN_OR_RETURN(LayoutTask task,
                             TaskFor(job.programs[0], alignment));
    ArenaLayout layout = LayoutInFile(model, std::move(task), alignment);
    if (model.untouchable) layout.applied_bytes = audit.host_bytes;
    MEMPLAN_ASSIGN_OR_RETURN(
        audit.planned,
        AssembleForHost(format, model, job, options, std::move(layout)));
    audit.findings = audit.planned->findings;
  }
  audit.findings.insert(audit.findings.begin(), model.findings.begin(),
                        model.findings.end());
  return audit;
}

llvm::Expected<Planned> PlanHostFile(const InputFormat& format,
                                     std::span<const std::byte> file,
                                     PlanOptions options) {
  options = WithDefaults(format, std::move(options));
  if (options.runtime == Runtime::kHost) {
    MEMPLAN_ASSIGN_OR_RETURN(Replanned replanned,
                             Replan(format, file, options));
    return std::move(replanned.planned);
  }
  MEMPLAN_ASSIGN_OR_RETURN(const HostModel model,
                           format.host->read(file, SharingOf(options)));
  if (!options.alignment) options.alignment = model.alignment;
  const bool runs = options.with_weights || !options.input_rules.empty();
  // Other kernels than memplan's take the model's operators one by one.
  if (format.host->lower == nullptr || options.in_place ||
      (options.as_given && !runs)) {
    return PlanJob(JobOf(model), options);
  }
  MEMPLAN_ASSIGN_OR_RETURN(auto lowered, format.host->lower(file));
  if (const std::string* why = std::get_if<std::string>(&lowered)) {
    if (runs) return BadInput("memplan cannot run it: {0}", *why);
    Job job = JobOf(model);
    job.programs[0].notes.push_back(
        "All its operators stay opaque, since memplan cannot run it: " + *why);
    return PlanJob(std::move(job), options);
  }
  Graph& graph = std::get<Graph>(lowered);
  graph.fingerprint = model.graph.fingerprint;
  Job job{.ranks = {Rank{}}};
  job.programs.push_back(Normalize(std::move(graph)));
  MEMPLAN_ASSIGN_OR_RETURN(Planned planned, PlanJob(std::move(job), options));
  planned.port_scales = model.port_scales;
  return planned;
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
