#include "planner/driver/host_input.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "planner/driver/assembly.h"
#include "planner/driver/host_apply.h"
#include "planner/transform/versions.h"
#include "schema/limits.h"
#include "schema/support/error.h"

namespace memplan {
namespace {

const HostSlot& SlotOf(const HostModel& model, StorageId id) {
  return model.slots[Index(id)].value();
}

}  // namespace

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

int64_t AlignmentInFile(const HostModel& model, int64_t alignment) {
  for (const std::optional<HostSlot>& slot : model.slots) {
    if (slot) alignment = std::gcd(alignment, slot->offset);
  }
  return alignment;
}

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
              model.notes};
  if (audit.findings.empty()) {
    const Job job = JobOf(model);
    MEMPLAN_ASSIGN_OR_RETURN(LayoutTask task,
                             TaskFor(job.programs[0], alignment));
    ArenaLayout layout = LayoutInFile(model, std::move(task), alignment);
    if (model.untouchable) layout.applied_bytes = model.host_bytes();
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
    MEMPLAN_ASSIGN_OR_RETURN(Applied applied,
                             PlanForHost(format, file, options));
    return std::move(applied.planned);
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

}  // namespace memplan
