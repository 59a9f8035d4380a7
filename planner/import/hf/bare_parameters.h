// Routers and stacked experts, which are not linear layers in transformers.
// They once were, so in some families PEFT takes their old names for targets,
// and adapts them as its `target_parameters`.
#pragma once

#include <optional>
#include <string>

#include "planner/import/hf/config.h"

namespace memplan::hf {

// Where transformers' modules have a matrix, and the name that
// `target_modules` knows it by.
struct TargetPlace : SavedPlace {
  std::string target;

  // Such a matrix has twice the adapter's rank and alpha.
  bool is_gate_and_up() const { return stacked && period != rows; }

  // What the names of its factors start with. PEFT wraps the experts' module
  // once for each parameter, and for that of down last.
  std::string FactorModule(bool adapts_down) const;
};

// The planner's parameter or module by its name in transformers' modules.
std::string NameInModules(const Config& config, const std::string& name);

// Whether the family is one of those.
bool AdaptsBareParameters(const Config& config);

// Nothing for any other parameter, or in any other family.
std::optional<TargetPlace> FindBareParameter(const Config& config,
                                             const std::string& name,
                                             const Dims& shape);

// The planner's module of down, for any module of the same experts.
std::string DownOfExperts(const std::string& module);

}  // namespace memplan::hf
