#include "planner/driver/host_needs.h"

#include <algorithm>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/Path.h"
#include "planner/driver/assembly.h"
#include "planner/driver/host_apply.h"
#include "planner/driver/host_input.h"
#include "planner/driver/tensor_arena_fit.h"
#include "runtime/session/names.h"
#include "schema/hosts.h"
#include "schema/support/digest.h"
#include "schema/support/error.h"

namespace memplan {
namespace {

using FileBytes = std::span<const std::byte>;

// Adds a host's graph as further entry points, with `label` before its names.
void AppendModel(Graph added, const std::string& label, Graph& graph) {
  const size_t first_storage = graph.storages.size();
  const size_t first_origin = graph.origins.size();
  const auto renumber = [&](Operand& operand) {
    if (!operand.present()) return;
    operand.tensor.storage =
        static_cast<StorageId>(first_storage + Index(operand.tensor.storage));
  };
  for (Storage& storage : added.storages) {
    storage.name.insert(0, label + '/');
    graph.storages.push_back(std::move(storage));
  }
  for (Origin& origin : added.origins) {
    origin.module = label;
    graph.origins.push_back(std::move(origin));
  }
  for (EntryPoint& entry : added.entry_points) {
    entry.name = label;
    for (Port& port : entry.inputs) renumber(port.operand);
    for (Port& port : entry.outputs) renumber(port.operand);
    for (Node& node : entry.nodes) {
      node.origin = static_cast<OriginId>(first_origin + Index(node.origin));
      for (Operand& operand : node.operands) renumber(operand);
    }
    graph.entry_points.push_back(std::move(entry));
  }
  Digest digest;
  digest.AddNumber(static_cast<int64_t>(graph.fingerprint));
  digest.AddNumber(static_cast<int64_t>(added.fingerprint));
  graph.fingerprint = digest.value();
}

// The models run in turn, so their activations share the host's one arena.
llvm::Expected<Planned> PlanInTurn(const InputFormat& format,
                                   std::span<const InputFile> files,
                                   std::span<const Applied> each,
                                   PlanOptions options) {
  HostModel all;
  int64_t host_bytes = 0;
  int64_t applied_bytes = 0;
  int64_t alignment = 1;
  for (size_t i = 0; i < files.size(); ++i) {
    const InputFile& file = files[i];
    const Planned& alone = each[i].planned;
    const ArenaLayout& layout = alone.layouts[0];
    host_bytes = std::max(host_bytes, layout.host_bytes.value_or(0));
    applied_bytes = std::max(applied_bytes, layout.applied_bytes.value_or(0));
    alignment = std::max(alignment, alone.plan.root().alignment());
    const std::string label = llvm::sys::path::stem(file.path()).str();
    for (const std::string& note : alone.notes) {
      all.notes.push_back(label + ": " + note);
    }
    MEMPLAN_ASSIGN_OR_RETURN(
        HostModel model,
        WithContext(file.path(),
                    format.host->read(file.bytes(), SharingOf(options))));
    all.arenas = std::move(model.arenas);
    AppendModel(std::move(model.graph), label, all.graph);
  }
  options.alignment = alignment;
  const Job job = JobOf(all);
  std::vector<LayoutTask> tasks(1);
  MEMPLAN_ASSIGN_OR_RETURN(tasks[0], TaskFor(job.programs[0], alignment));
  PlanOptions unlimited = options;
  unlimited.arena_budget = unlimited.capacity = std::nullopt;
  MEMPLAN_ASSIGN_OR_RETURN(std::vector<ArenaLayout> layouts,
                           LayOut(std::move(tasks), unlimited));
  ArenaLayout& layout = layouts[0];
  layout.arena_names = {all.arenas.front().name};
  layout.as_given_bytes = layout.placement.live_peak_bytes;
  layout.host_bytes = host_bytes;
  layout.applied_bytes = applied_bytes;
  return AssembleForHost(format, all, job, options, std::move(layout));
}

// What does not lie in the head, where models overwrite each other.
int64_t TailOf(const InputFormat& format, const fb::HostNeedT& need) {
  int64_t bytes = need.bytes;
  for (const auto& part : need.parts) {
    if (llvm::is_contained(TraitsOf(format.host->id).head_parts, part->name)) {
      bytes -= part->bytes;
    }
  }
  return bytes;
}

// Each file's part of the budget for an arena that they share: what the others'
// tails leave. It is given as `apply` takes it for that file alone.
class BudgetSharer {
 public:
  // `each` was planned with the whole budget.
  BudgetSharer(const InputFormat& format, std::span<const InputFile> files,
               const PlanOptions& options, std::span<Applied> each)
      : format_(format),
        files_(files),
        options_(options),
        each_(each),
        budget_bytes_(options.arena_budget.value()),
        shares_(files.size(), budget_bytes_) {}

  // Plans anew the files that exceed their shares, and names the shares.
  llvm::Expected<std::string> Run() {
    bool lowered = true;
    for (int round = 0; lowered && round < kMostRounds; ++round) {
      lowered = false;
      for (size_t i = 0; i < files_.size(); ++i) {
        MEMPLAN_ASSIGN_OR_RETURN(const bool now,
                                 WithContext(files_[i].path(), Lower(i)));
        lowered |= now;
      }
    }
    for (size_t i = 0; i < files_.size(); ++i) {
      MEMPLAN_RETURN_IF_ERROR(WithContext(files_[i].path(), ShortenTail(i)));
    }
    std::vector<std::string> sizes;
    for (size_t i = 0; i < files_.size(); ++i) {
      MEMPLAN_ASSIGN_OR_RETURN(const auto own, NeedsOf(i, 1));
      sizes.push_back(Format("{0} for {1}",
                             std::max(shares_[i], BudgetFor(own)),
                             files_[i].path()));
    }
    return "The models' tails add up, so the figures after `memplan apply` "
           "take an --arena-budget of " +
           llvm::join(sizes, ", ");
  }

 private:
  // A rewrite adds to its file's tail, and so takes from the other shares.
  static constexpr int kMostRounds = 8;

  llvm::Expected<std::vector<fb::HostNeedT>> NeedsOf(size_t first,
                                                     size_t count) const {
    std::vector<FileBytes> bytes;
    for (size_t i = first; i < first + count; ++i) {
      bytes.push_back(NewOrOld(each_[i].file, files_[i].bytes()));
    }
    return HostNeeds(format_, bytes, options_);
  }

  int64_t ReserveFor(const fb::HostNeedT& need) const {
    return need.unknowns.empty() ? 0 : options_.reserve;
  }

  // The least that these needs meet.
  int64_t BudgetFor(std::span<const fb::HostNeedT> needs) const {
    int64_t bytes = 0;
    for (const fb::HostNeedT& need : needs) {
      bytes = std::max(bytes, need.bytes + ReserveFor(need));
    }
    return bytes;
  }

  int64_t LargestHead(std::span<const fb::HostNeedT> needs) const {
    int64_t bytes = 0;
    for (const fb::HostNeedT& need : needs) {
      bytes = std::max(bytes, need.bytes - TailOf(format_, need));
    }
    return bytes;
  }

  llvm::Expected<Applied> PlanWithin(size_t i, int64_t share_bytes) const {
    PlanOptions alone = options_;
    alone.arena_budget = share_bytes;
    return PlanForHost(format_, files_[i].bytes(), alone);
  }

  // Where the budget is missed, a file may have a smaller tail with another
  // share. Stripes below a head that another file needs only add to it.
  llvm::Error ShortenTail(size_t i) {
    MEMPLAN_ASSIGN_OR_RETURN(const auto all, NeedsOf(0, files_.size()));
    int64_t least_bytes = BudgetFor(all);
    for (int round = 0; round < kMostRounds && least_bytes > budget_bytes_;
         ++round) {
      MEMPLAN_ASSIGN_OR_RETURN(const auto own, NeedsOf(i, 1));
      const int64_t own_bytes = BudgetFor(own);
      const int64_t spare_bytes = LargestHead(all) - LargestHead(own);
      const int64_t before_bytes = least_bytes;
      for (const int64_t share_bytes :
           {own_bytes + spare_bytes, own_bytes - 1}) {
        // These would give the same file.
        if (share_bytes == own_bytes ||
            std::max(share_bytes, shares_[i]) < own_bytes)
          continue;
        MEMPLAN_ASSIGN_OR_RETURN(Applied other, PlanWithin(i, share_bytes));
        std::swap(each_[i], other);
        MEMPLAN_ASSIGN_OR_RETURN(const auto now, NeedsOf(0, files_.size()));
        if (BudgetFor(now) < least_bytes) {
          least_bytes = BudgetFor(now);
          shares_[i] = share_bytes;
          break;
        }
        each_[i] = std::move(other);
      }
      if (least_bytes == before_bytes) break;
    }
    return llvm::Error::success();
  }

  // Whether the file got a smaller share.
  llvm::Expected<bool> Lower(size_t i) {
    MEMPLAN_ASSIGN_OR_RETURN(const auto own, NeedsOf(i, 1));
    const int64_t own_bytes = BudgetFor(own);
    // It is at its smallest.
    if (own_bytes > shares_[i]) return false;
    MEMPLAN_ASSIGN_OR_RETURN(const auto all, NeedsOf(0, files_.size()));
    int64_t excess_bytes = 0;
    for (size_t t = 0; t < all.size(); ++t) {
      const int64_t head_bytes = own[t].bytes - TailOf(format_, own[t]);
      excess_bytes =
          std::max(excess_bytes, head_bytes + TailOf(format_, all[t]) +
                                     ReserveFor(all[t]) - budget_bytes_);
    }
    if (excess_bytes == 0) return false;
    shares_[i] = std::max<int64_t>(own_bytes - excess_bytes, 0);
    MEMPLAN_ASSIGN_OR_RETURN(each_[i], PlanWithin(i, shares_[i]));
    return true;
  }

  const InputFormat& format_;
  std::span<const InputFile> files_;
  const PlanOptions& options_;
  std::span<Applied> each_;
  int64_t budget_bytes_;
  std::vector<int64_t> shares_;
};

}  // namespace

std::vector<fb::Target> HostTargets(const InputFormat& format,
                                    const PlanOptions& options) {
  if (options.target) return {*options.target};
  std::vector<fb::Target> targets;
  for (const HostTarget& row : TraitsOf(format.host->id).targets) {
    targets.push_back(row.target);
  }
  return targets;
}

llvm::Expected<std::vector<fb::HostNeedT>> HostNeeds(
    const InputFormat& format, std::span<const FileBytes> files,
    const PlanOptions& options) {
  std::vector<fb::HostNeedT> needs;
  for (const fb::Target target : HostTargets(format, options)) {
    MEMPLAN_ASSIGN_OR_RETURN(needs.emplace_back(),
                             format.host->need(files, target));
  }
  return needs;
}

llvm::Expected<Planned> WithHostNeeds(Planned planned,
                                      std::span<const FileBytes> files,
                                      std::vector<fb::HostNeedT> needs,
                                      const PlanOptions& options) {
  fb::PlanT plan;
  planned.plan.root().UnPackTo(&plan);
  plan.options->target = options.target.value_or(fb::Target::kNone);
  fb::ProgramT& program = *plan.programs.front();
  program.host_needs.clear();
  for (fb::HostNeedT& need : needs) {
    program.host_needs.push_back(
        std::make_unique<fb::HostNeedT>(std::move(need)));
  }
  int64_t file_bytes = 0;
  for (const FileBytes file : files) file_bytes += std::ssize(file);
  program.stored_weight_bytes = file_bytes;
  planned.bytes =
      std::make_unique<const std::vector<std::byte>>(Serialize(plan));
  MEMPLAN_RETURN_IF_ERROR(ToError(Plan::Load(*planned.bytes, planned.plan)));
  return planned;
}

llvm::Expected<Planned> PlanOnHost(const InputFormat& format,
                                   std::span<const InputFile> files,
                                   const PlanOptions& options) {
  std::vector<Applied> each;
  each.reserve(files.size());
  std::vector<FileBytes> bytes;
  std::string paths;
  for (const InputFile& file : files) {
    MEMPLAN_ASSIGN_OR_RETURN(
        Applied planned,
        WithContext(file.path(), PlanForHost(format, file.bytes(), options)));
    each.push_back(std::move(planned));
    bytes.push_back(file.bytes());
    paths += (paths.empty() ? "" : ", ") + file.path();
  }
  std::string shares;
  if (files.size() > 1 && options.arena_budget && !options.smallest &&
      !options.as_given) {
    MEMPLAN_ASSIGN_OR_RETURN(shares,
                             BudgetSharer(format, files, options, each).Run());
  }
  // Of the files that `apply` would write, which alone tell what they need.
  std::vector<FileBytes> applied_bytes;
  for (size_t i = 0; i < files.size(); ++i) {
    if (each[i].planned.layouts[0].applied_bytes) {
      applied_bytes.push_back(NewOrOld(each[i].file, files[i].bytes()));
    }
  }
  MEMPLAN_ASSIGN_OR_RETURN(Planned planned,
                           files.size() > 1
                               ? PlanInTurn(format, files, each, options)
                               : std::move(each[0].planned));
  if (!shares.empty()) planned.notes.push_back(std::move(shares));
  MEMPLAN_ASSIGN_OR_RETURN(
      std::vector<fb::HostNeedT> needs,
      WithContext(paths, HostNeeds(format, bytes, options)));
  // Overlapping tensors would otherwise pass for a smaller model.
  if (std::ranges::any_of(each, &Applied::was_invalid)) {
    for (fb::HostNeedT& need : needs) {
      need.refusals.emplace_back("the plan that it carries is invalid");
    }
  }
  const ArenaLayout& layout = planned.layouts[0];
  if (TraitsOf(format.host->id).has_tensor_arena()) {
    std::vector<fb::HostNeedT> applied;
    if (applied_bytes.size() == files.size()) {
      MEMPLAN_ASSIGN_OR_RETURN(
          applied,
          WithContext(paths, HostNeeds(format, applied_bytes, options)));
    }
    for (size_t i = 0; i < applied.size(); ++i) {
      needs[i].applied_bytes = applied[i].bytes;
    }
  } else if (layout.host_bytes && layout.applied_bytes) {
    for (fb::HostNeedT& need : needs) {
      need.applied_bytes =
          need.bytes - *layout.host_bytes + *layout.applied_bytes;
    }
  }
  return WithHostNeeds(std::move(planned), bytes, std::move(needs), options);
}

}  // namespace memplan
