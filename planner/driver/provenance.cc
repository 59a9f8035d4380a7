#include "planner/driver/provenance.h"

#include <utility>

#include "schema/error.h"

namespace memplan {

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
    MEMPLAN_ASSIGN_OR_RETURN(const Planned fresh,
                             PlanFiles(models.subspan(rank, 1), options));
    const fb::Program& ours = *plan.ProgramOfRank(rank).table;
    const uint64_t fingerprint =
        ours.entry_points()->size() == 0
            ? Fingerprint(fresh.layouts[0].problem.buffers)
            : fresh.plan.program(0).table->fingerprint();
    if (fingerprint != ours.fingerprint()) {
      differences.push_back(Format(
          "it was not made from {0}: the {1} differ", models[rank].path(),
          ours.entry_points()->size() == 0 ? "buffers' ids, lifetimes or sizes"
                                           : "operators, edges or shapes"));
    }
  }
  return differences;
}

}  // namespace memplan
