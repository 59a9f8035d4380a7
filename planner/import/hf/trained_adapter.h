// The adapter that --lora-rank trains, as PEFT would name, start and save it.
#pragma once

#include <memory>

#include "llvm/Support/Error.h"
#include "planner/import/hf/folder.h"
#include "planner/models/recipe.h"

namespace memplan::hf {

// Chooses the recipe's adapted modules, and gives the folder's weights together
// with their factors. If the folder has an adapter, it decides the modules, the
// scale and the first values, and the flags must agree with it.
llvm::Expected<std::shared_ptr<models::WeightSource>> AddTrainedAdapter(
    const Folder& folder, models::Recipe& recipe);

}  // namespace memplan::hf
