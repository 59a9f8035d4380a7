// Training steps through the entry points that planner/import/hf/train/step.h
// describes.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "profiler/ranks/runner.h"
#include "profiler/ranks/token_inputs.h"
#include "profiler/ranks/training_state.h"

namespace memplan {

// What a plan made with --mode train offers.
struct TrainPlan {
  static llvm::Expected<TrainPlan> Of(const Plan& plan);

  // Takes [steps, rows, seq] or [rows, seq] of any usual integer type, and
  // checks each token. Gives i64 with all three axes.
  llvm::Expected<Array> Batches(Array tokens, TokenUse use) const;

  Interface step;
  Interface parameters;
  // Indexes of the step's inputs.
  uint32_t ids = 0;
  uint32_t targets = 0;
  uint32_t adamw = 0;
  int64_t vocabulary_size = 0;
};

// Each token's target is the next in its row, and the last one's is ignored.
Array NextTokenTargets(const Array& ids);

inline std::string_view BytesOf(const Array& array) {
  return {reinterpret_cast<const char*>(array.bytes.data()),
          array.bytes.size()};
}

struct TrainingRequest {
  // Of the ids and the targets.
  uint64_t TokensDigest() const;

  // From Batches, and of one shape. Steps go round them.
  Array ids;
  Array targets;
  int64_t first_batch = 0;
  int64_t steps = 1;
  // In place of the state that the plan starts with.
  std::optional<TrainingState> resumed;
  AdamWSettings adamw;
  bool poison = false;
  bool wants_state = false;
};

struct TrainingResult {
  // Before each update. Training ends with one that is not finite.
  std::vector<double> losses;
  std::vector<double> step_seconds;
  // On rank 0, if it was wanted and every loss is finite.
  TrainingState state;
  // The first that has a value which is not finite.
  std::optional<std::string> spoilt_parameter;
};

// Every rank calls it, with the same request or else it fails.
llvm::Expected<TrainingResult> Train(const TrainPlan& plan,
                                     const TrainingRequest& request,
                                     Runner& runner, Peers& peers);

}  // namespace memplan
