#include "planner/driver/config_input.h"

#include <algorithm>
#include <any>
#include <array>
#include <memory>
#include <utility>

#include "planner/import/hf/trained_adapter.h"
#include "planner/models/decoder.h"
#include "schema/limits.h"
#include "schema/support/error.h"

namespace memplan {
namespace {

// `fit` builds a model many times, and its folder may list 200,000 tensors.
llvm::Expected<hf::Folder> ReadFolderOnce(const InputFile& file,
                                          const PlanOptions& options) {
  struct Reading {
    // All that ReadConfigFile takes from the options.
    std::array<bool, 3> key;
    hf::Folder folder;
  };
  const std::array key = {options.with_weights,
                          options.settings.contains("dtype"),
                          options.settings.contains("lora-rank")};
  const auto* const kept = std::any_cast<Reading>(&file.memo());
  if (kept != nullptr && kept->key == key) return kept->folder;
  MEMPLAN_ASSIGN_OR_RETURN(hf::Folder folder, ReadConfigFile(file, options));
  file.memo() = Reading{key, folder};
  return folder;
}

llvm::Error RefuseToRunQuantized(const hf::Config& config,
                                 const models::Recipe& recipe) {
  if (recipe.moments == models::MomentType::kInt8) {
    return BadInput(
        "--optimizer-dtype int8 is sized for planning, but cannot be run; "
        "leave out --weights-out, or give bf16 or f32");
  }
  const auto refuse = [](const std::string& method, const char* what) {
    return BadInput(
        "{0} {1} are sized for planning, but cannot be run; leave out "
        "--weights-out, or use a floating-point model and types",
        method, what);
  };
  for (const auto* weights : {&config.quantization, &recipe.quantization}) {
    if (*weights) return refuse((*weights)->method, "weights");
  }
  if (recipe.kv_quantization)
    return refuse(recipe.kv_quantization->method, "caches");
  return llvm::Error::success();
}

// A training step under each policy that keeps less than its own.
std::vector<JobVariant> StricterCheckpoints(const InputFile& file,
                                            const PlanOptions& options,
                                            const Job& job) {
  const auto own =
      std::ranges::find(job.settings, "checkpoint", &fb::SettingT::name);
  if (own == job.settings.end() || own->value == "full") return {};
  std::vector<JobVariant> variants;
  for (const char* policy : {"selective", "full"}) {
    if (own->value == policy) continue;
    variants.emplace_back([&file, &options, policy]() -> llvm::Expected<Job> {
      PlanOptions stricter = options;
      stricter.settings["checkpoint"] = policy;
      MEMPLAN_ASSIGN_OR_RETURN(ConfigJob built,
                               BuildFromConfig(file, stricter));
      return std::move(built.job);
    });
  }
  return variants;
}

// Each program's arenas under balanced routing, by the same rewrites.
llvm::Expected<std::vector<int64_t>> BalancedArenas(const InputFile& file,
                                                    PlanOptions options,
                                                    const ConfigJob& worst) {
  // With all experts on each rank, any routing is as much work for each.
  if (worst.expert_sets == 1)
    return std::vector(worst.job.programs.size(), kMaxBytes);
  options.balanced_routing = true;
  options.estimate_smallest = options.with_weights = false;
  // No verdict depends on it, and a search would cost more than all the rest.
  if (options.algorithm == Algorithm::kAuto)
    options.algorithm = Algorithm::kGreedy;
  std::vector<ParkedNodes> parked;
  MEMPLAN_ASSIGN_OR_RETURN(ConfigJob built,
                           BuildFromConfig(file, options, &parked));
  const std::vector<JobVariant> variants =
      StricterCheckpoints(file, options, built.job);
  return SizeArenas(std::move(built.job), options, variants, std::move(parked));
}

llvm::Expected<Planned> BuildAndPlan(const InputFile& file,
                                     const PlanOptions& options) {
  std::vector<ParkedNodes> parked;
  MEMPLAN_ASSIGN_OR_RETURN(ConfigJob built,
                           BuildFromConfig(file, options, &parked));
  // Past so many steps, the hint would cost more than the plan.
  constexpr size_t kMaxNodesToEstimate = 20'000;
  size_t nodes = 0;
  for (const ParkedNodes& of_program : parked) nodes += of_program.size();
  for (const Graph& graph : built.job.programs) {
    for (const EntryPoint& entry : graph.entry_points)
      nodes += entry.nodes.size();
  }
  PlanOptions sparing = options;
  // The balanced figure takes the other half of that.
  if (built.expert_sets > 1) nodes *= 2;
  sparing.estimate_smallest &= nodes <= kMaxNodesToEstimate;
  const std::vector<JobVariant> variants =
      StricterCheckpoints(file, options, built.job);
  std::vector<int64_t> balanced;
  if (options.estimate_balanced && built.expert_sets > 0) {
    MEMPLAN_ASSIGN_OR_RETURN(balanced, BalancedArenas(file, options, built));
  }
  MEMPLAN_ASSIGN_OR_RETURN(Planned planned,
                           PlanJob(std::move(built.job), sparing, variants,
                                   std::move(parked), balanced));
  llvm::append_range(planned.notes, built.notes);
  return planned;
}

}  // namespace

llvm::Expected<ConfigJob> BuildFromConfig(const InputFile& file,
                                          const PlanOptions& options,
                                          std::vector<ParkedNodes>* parked) {
  if (!options.dims.empty()) {
    return BadInput(
        "--dim is for exported models; size a config with --batch and --seq");
  }
  MEMPLAN_ASSIGN_OR_RETURN(const hf::Folder folder,
                           ReadFolderOnce(file, options));
  const hf::Config& config = folder.config;
  MEMPLAN_ASSIGN_OR_RETURN(models::Recipe recipe,
                           models::ResolveRecipe(config, options.settings));
  std::shared_ptr<models::WeightSource> weights = folder.checkpoint;
  if (recipe.lora.rank > 0) {
    MEMPLAN_ASSIGN_OR_RETURN(weights, hf::AddTrainedAdapter(folder, recipe));
  } else if (folder.adapter && recipe.mode == models::Mode::kTrain) {
    return BadInput(
        "--mode train trains every parameter, not the adapter of "
        "adapter_config.json; give --lora-rank {0} to train that, merge it, or "
        "move it out of the folder",
        folder.adapter->rank);
  }
  if (options.with_weights) {
    MEMPLAN_RETURN_IF_ERROR(RefuseToRunQuantized(config, recipe));
  }
  recipe.balanced_routing = recipe.abridged = options.balanced_routing;
  const auto on_built = [&](Graph& graph) {
    graph = Normalize(std::move(graph));
    if (parked != nullptr) parked->emplace_back(graph);
  };
  MEMPLAN_ASSIGN_OR_RETURN(
      Job job,
      models::BuildDecoder(config, recipe, weights,
                           /*may_repeat=*/!options.every_microbatch, on_built));
  job.settings = std::move(recipe.resolved);
  llvm::append_range(recipe.notes, config.notes);
  return ConfigJob{std::move(job), std::move(recipe.notes), recipe.ep};
}

llvm::Expected<Planned> PlanConfigFile(const InputFile& file,
                                       const PlanOptions& options) {
  return llvm::handleExpected(
      BuildAndPlan(file, options),
      [&] {
        PlanOptions in_full = options;
        in_full.every_microbatch = true;
        return BuildAndPlan(file, in_full);
      },
      [](std::unique_ptr<llvm::StringError> error) -> llvm::Error {
        if (error->convertToErrorCode() == std::errc::not_supported) {
          return llvm::Error::success();
        }
        return {std::move(error)};
      });
}

}  // namespace memplan
