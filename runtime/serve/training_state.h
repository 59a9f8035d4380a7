// What a training step keeps between calls, as whole tensors that suit any
// layout.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "profiler/ranks/runner.h"

namespace memplan {

// Beside each state buffer UNIT.master lie two of the same layout.
inline constexpr std::array kTrainedSuffixes = {".master", ".exp_avg",
                                                ".exp_avg_sq"};

struct TrainingState {
  // For each suffix, an array for each output of the entry point `parameters`.
  std::array<std::vector<Array>, kTrainedSuffixes.size()> tensors;
  // The updates so far.
  int64_t steps = 0;
};

// Every rank calls it, and rank 0 gets the tensors.
llvm::Expected<TrainingState> GatherTrainingState(const Interface& parameters,
                                                  Runner& runner, Peers& peers);

// Sets this rank's part. The arrays must have their ports' types and shapes.
llvm::Error RestoreTrainingState(const Interface& parameters,
                                 const TrainingState& state, Runner& runner);

}  // namespace memplan
