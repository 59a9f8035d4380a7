// Whether a plan was made from a given model.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "planner/driver/planner.h"

namespace memplan {

// How the plan's source differs from the models, one for each rank; empty if it
// does not. The models are read with the dimensions that the plan records, or
// else `dims`. A placed buffer list belongs to a model if it has the buffers
// that `plan --buffers` would write.
llvm::Expected<std::vector<std::string>> CompareWithModels(
    const Plan& plan, std::span<const InputFile> models, PlanOptions options);

}  // namespace memplan
