// What training keeps between steps, as whole tensors that suit any layout.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "llvm/ADT/STLFunctionalExtras.h"
#include "runtime/serve/training.h"
#include "schema/decoder_ports.h"

namespace memplan {

// The parameters come first, and then AdamW's moments.
inline constexpr std::array kTrainedSuffixes = {
    decoder_ports::kMasterSuffix, decoder_ports::kFirstMomentSuffix,
    decoder_ports::kSecondMomentSuffix};

struct TrainingState {
  // The name of the first parameter that has a value which is not finite.
  std::optional<std::string> FindNonFinite(const TrainPlan& plan) const;

  // For each suffix, an array for each output of the entry point `parameters`.
  // A buffer's moments are zeros, and are not saved.
  std::array<std::vector<Array>, kTrainedSuffixes.size()> tensors;
  // The updates so far.
  int64_t steps = 0;

  // The rest is the caller's, and is saved with the tensors: the last settings,
  // the digest of the tokens, and which of their batches comes next.
  AdamWSettings adamw = kDefaultAdamW;
  uint64_t tokens_digest = 0;
  int64_t next_batch = 0;
};

// Only the process with rank 0 gets the tensors.
llvm::Expected<TrainingState> GatherTrainingState(const TrainPlan& plan,
                                                  Engine& engine);

// The arrays must have their ports' types and shapes. Fails unless every
// process has the same.
llvm::Error RestoreTrainingState(const TrainPlan& plan,
                                 const TrainingState& state, Engine& engine);

// One of the files in which training is saved. The caller stores
// the bytes.
struct TrainingFile {
  using Sink = llvm::function_ref<void(std::string_view)>;

  const char* name;
  // Gives the file to `sink`, piece by piece.
  void (*write)(const TrainPlan& plan, const TrainingState& state, Sink sink);
  // Adds its part to `state`, if the file is of the plan's model. Null if
  // resuming does not need it.
  llvm::Error (*read)(const TrainPlan& plan, std::string_view file,
                      TrainingState& state);
};

// The model's or its adapter's, and the optimizer's, which must be read in this
// order. An adapter's configuration follows.
std::span<const TrainingFile> TrainingFiles(const TrainPlan& plan);

}  // namespace memplan
