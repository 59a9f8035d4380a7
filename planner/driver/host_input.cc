#include "planner/driver/host.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "planner/driver/assembly.h"
#include "planner/driver/host_layout.h"
#include "planner/driver/target.h"
#include "planner/transform/versions.h"
#include "schema/error.h"

namespace memplan {
namespace {

Sharing SharingOf(const PlanOptions& options) {
  return options.in_place ? Sharing::kInPlace : Sharing::kHost;
}

// With the defaults that depend on the file filled in.
PlanOptions Resolved(const HostFormat& format, PlanOptions options,
                     int64_t alignment) {
  options.alignment = alignment;
  options.weights_in_rom =
      options.weights_in_rom.value_or(format.weights_in_rom);
  return options;
}

Job JobOf(const HostModel& model) {
  Job job{.ranks = {Rank{}}};
  job.programs.push_back(NumberVersions(model.graph));
  return job;
}

llvm::Expected<Planned> AssembleForHost(const HostFormat& format,
                                        const HostModel& model, const Job& job,
                                        const PlanOptions& options,
                                        ArenaLayout layout) {
  fb::OptionsT recorded = Record(options, {});
  recorded.host = format.host;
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

// `options` go into the plan, so that their limits are judged.
llvm::Expected<HostAudit> Audit(const HostFormat& format,
                                std::span<const std::byte> file,
                                PlanOptions options) {
  MEMPLAN_ASSIGN_OR_RETURN(const HostModel model,
                           format.read(file, Sharing::kAsInFile));
  MEMPLAN_ASSIGN_OR_RETURN(
      const int64_t alignment,
      ResolveAlignment(options, AlignmentInFile(model, model.alignment)));
  options = Resolved(format, options, alignment);
  HostAudit audit{model.has_plan, std::nullopt, SlotFaults(model, alignment),
                  model.notes, HostBytes(model)};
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

struct Replanned {
  Planned planned;
  // None if the file should stay as it is.
  std::optional<HostPlan> plan;
  // Of a plan in the file that cannot be redone.
  std::vector<std::string> faults;
};

llvm::Expected<Replanned> Replan(const HostFormat& format,
                                 std::span<const std::byte> file,
                                 PlanOptions options) {
  MEMPLAN_RETURN_IF_ERROR(
      RefuseTarget(options, "give what the host's kernels need to --reserve"));
  if (!options.tiers.empty() || options.max_allocation) {
    return BadInput(
        "the host decides its arenas, so --pool and --max-allocation need "
        "--runtime memplan");
  }
  MEMPLAN_ASSIGN_OR_RETURN(const HostModel model,
                           format.read(file, SharingOf(options)));
  PlanOptions as_it_is = options;
  as_it_is.alignment.reset();
  MEMPLAN_ASSIGN_OR_RETURN(HostAudit before, Audit(format, file, as_it_is));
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
  options = Resolved(format, options, alignment);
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
      !sound && (format.aliases_by_offset || model.untouchable);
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
  if (keep_smaller && model.has_plan && applied_bytes == HostBytes(model)) {
    return Replanned{std::move(planned)};
  }
  return Replanned{std::move(planned), std::move(plan)};
}

llvm::Error CheckHostOptions(const PlanOptions& options) {
  if (!options.dims.empty()) {
    return BadInput(
        "its sizes were fixed when it was exported, so it has no dimensions to "
        "bind");
  }
  if (options.with_weights) {
    return BadInput(
        "only its own runtime can run it, so there are no weights to write; "
        "see `memplan apply`");
  }
  if (!options.input_rules.empty()) {
    return BadInput(
        "the file decides where its inputs lie; --input-policy is for .pt2 and "
        ".onnx models");
  }
  return CheckLayoutOptions(options);
}

}  // namespace

llvm::Expected<Planned> PlanHostFile(const HostFormat& format,
                                     std::span<const std::byte> file,
                                     const PlanOptions& options) {
  MEMPLAN_RETURN_IF_ERROR(CheckHostOptions(options));
  if (options.runtime != Runtime::kMemplan) {
    MEMPLAN_ASSIGN_OR_RETURN(Replanned replanned,
                             Replan(format, file, options));
    return std::move(replanned.planned);
  }
  MEMPLAN_ASSIGN_OR_RETURN(const HostModel model,
                           format.read(file, SharingOf(options)));
  return PlanJob(
      JobOf(model),
      Resolved(format, options, options.alignment.value_or(model.alignment)));
}

llvm::Expected<HostAudit> AuditHostFile(const HostFormat& format,
                                        std::span<const std::byte> file,
                                        std::optional<int64_t> alignment) {
  return Audit(format, file, {.alignment = alignment});
}

llvm::Expected<Applied> ApplyToHostFile(const HostFormat& format,
                                        std::span<const std::byte> file,
                                        const PlanOptions& options) {
  MEMPLAN_RETURN_IF_ERROR(CheckHostOptions(options));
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
      format.write(file, SharingOf(options), *replanned.plan));
  const std::span<const std::byte> bytes = std::as_bytes(std::span(written));
  // What the host will read is checked, not what was meant.
  MEMPLAN_ASSIGN_OR_RETURN(HostAudit after, Audit(format, bytes, {}));
  applied.planned.findings = std::move(after.findings);
  // Read as the old file was, so that both figures count the same scratch.
  MEMPLAN_ASSIGN_OR_RETURN(const HostModel model,
                           format.read(bytes, SharingOf(options)));
  applied.applied_bytes = HostBytes(model);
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
