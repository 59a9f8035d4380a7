// The folder that `train` saves and resumes from. docs/train.md has the format.
#pragma once

#include <cstdint>
#include <string>

#include "cli/output_files.h"
#include "profiler/ranks/training.h"

namespace memplan {

inline constexpr const char* kTrainedModelFile = "model.safetensors";
inline constexpr const char* kOptimizerFile = "optimizer.safetensors";

struct SavedTraining {
  TrainingState state;
  AdamWSettings adamw;
  // Of the ids and targets, and which of their batches comes next.
  uint64_t tokens_digest = 0;
  int64_t next_batch = 0;
};

// `saved` may be empty, for a trial that is never committed.
llvm::Error StageTraining(const std::string& folder,
                          const Interface& parameters,
                          const SavedTraining& saved, OutputFiles& files);

// Checks that it is of the model with these parameters.
llvm::Expected<SavedTraining> ReadTraining(const std::string& folder,
                                           const Interface& parameters);

}  // namespace memplan
