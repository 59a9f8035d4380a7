// Training steps, through the entry points that schema/decoder_ports.h
// describes.
#pragma once

#include <cstdint>
#include <vector>

#include "runtime/serve/saved_parameters.h"
#include "runtime/serve/token_inputs.h"
#include "runtime/session/runner.h"

namespace memplan {

// What a plan made with --mode train offers.
struct TrainPlan {
  static llvm::Expected<TrainPlan> Of(const Plan& plan);

  // Takes [steps, rows, seq] or [rows, seq] of any usual integer type, and
  // checks each token. Gives i64 with all three axes.
  llvm::Expected<Array> Batches(Array tokens, TokenUse use) const;

  Interface step;
  Interface parameters;
  // For each of its outputs, whether it is trained and so has moments. The
  // others are the model's buffers.
  std::vector<bool> trained;
  SavedParameters saved;
  // Indexes of the step's inputs.
  uint32_t ids = 0;
  uint32_t targets = 0;
  uint32_t adamw = 0;
  int64_t vocabulary_size = 0;
  // Of a plan that trains adapters, and else 0.
  int64_t lora_rank = 0;
  double lora_alpha = 0;
  bool has_bf16_moments = false;
};

// Each token's target is the next in its row, and the last one's is ignored.
Array NextTokenTargets(const Array& ids);

struct TrainingRequest {
  // Of the ids and the targets.
  uint64_t TokensDigest() const;

  // From Batches, and of one shape. After the last batch comes the first again.
  Array ids;
  Array targets;
  int64_t first_batch = 0;
  int64_t steps = 1;
  AdamWSettings adamw = kDefaultAdamW;
};

struct TrainingResult {
  // Before each update. Training ends with one that is not finite.
  std::vector<double> losses;
  std::vector<double> step_seconds;
};

// Goes on from the engine's state. Fails unless every process has the same
// request.
llvm::Expected<TrainingResult> Train(const TrainPlan& plan,
                                     const TrainingRequest& request,
                                     Engine& engine);

// The elements of the loss or of a parameter, which are f32 or f64.
std::vector<double> RealsOf(const Array& array);

}  // namespace memplan
