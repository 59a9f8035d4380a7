// The safetensors files in which training is saved. Whoever calls these stores
// the bytes.
#pragma once

#include <array>
#include <string_view>

#include "llvm/ADT/STLFunctionalExtras.h"
#include "runtime/serve/training_state.h"

namespace memplan {

struct TrainingFile {
  using Sink = llvm::function_ref<void(std::string_view)>;

  const char* name;
  // Gives the file to `sink`, piece by piece.
  void (*write)(const TrainPlan& plan, const TrainingState& state, Sink sink);
  // Adds its part to `state`, if the file is of the plan's model.
  llvm::Error (*read)(const TrainPlan& plan, std::string_view file,
                      TrainingState& state);
};

// The model's and the optimizer's, which must be read in this order.
extern const std::array<TrainingFile, 2> kTrainingFiles;

}  // namespace memplan
