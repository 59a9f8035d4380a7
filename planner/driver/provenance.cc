#include "planner/driver/provenance.h"

#include <utility>

#include "profiler/verify/findings.h"
#include "profiler/verify/names.h"
#include "schema/error.h"

namespace memplan {
namespace {

// The plan has the problem's buffers, but may have lost what they asked for.
void CheckConstraints(const Plan& plan, const Problem& problem,
                      std::vector<std::string>& differences) {
  llvm::StringMap<int64_t> offsets;
  for (const fb::Buffer& buffer : plan.program(0).buffers) {
    offsets[plan.string(buffer.name())] = buffer.offset();
  }
  Findings findings;
  for (const Buffer& buffer : problem.buffers) {
    const int64_t offset = offsets.lookup(buffer.name);
    if (offset != buffer.pinned_offset.value_or(offset)) {
      findings.Add("'{0}' is at offset {1}, but the model pins it at {2}",
                   Printable(buffer.name), offset, *buffer.pinned_offset);
    } else if (offset % buffer.alignment != 0) {
      findings.Add("'{0}' is at offset {1}, but the model aligns it to {2}",
                   Printable(buffer.name), offset, buffer.alignment);
    }
  }
  differences.insert(differences.end(), findings.messages().begin(),
                     findings.messages().end());
}

}  // namespace

llvm::Expected<std::vector<std::string>> CompareWithModels(
    const Plan& plan, std::span<const InputFile> models, PlanOptions options) {
  using Differences = std::vector<std::string>;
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

  Differences differences;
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
    const fb::Program& ours = *plan.ProgramOfRank(rank).table;
    const uint64_t fingerprint =
        ours.entry_points()->size() == 0
            ? Fingerprint(fresh->layouts[0].problem.buffers)
            : fresh->plan.program(0).table->fingerprint();
    if (fingerprint != ours.fingerprint()) {
      differences.push_back(Format(
          "it was not made from {0}: the {1} differ", models[rank].path(),
          ours.entry_points()->size() == 0
              ? "buffers' ids, lifetimes or sizes (which --alignment rounds)"
              : "operators, edges or shapes"));
    } else if (ours.entry_points()->size() == 0) {
      CheckConstraints(plan, fresh->layouts[0].problem, differences);
    }
  }
  return differences;
}

}  // namespace memplan
