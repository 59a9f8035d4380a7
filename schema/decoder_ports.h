// The entry points and ports of a decoder's plan. The planner writes these
// names, and the generation and training loops look for them.
//
// --mode forward:
//   forward     input_ids[batch, seq] -> logits[batch, seq or 1, vocabulary]
//
// --mode decode has two entry points, which share the caches:
//   prefill     input_ids[batch, chunk] positions[batch] lengths[batch]
//   decode      input_ids[batch, 1]     positions[batch] lengths[batch]
//               -> logits[batch, tokens or 1, vocabulary] next_ids[batch]
// A row's first `lengths` ids are its tokens from `positions` on. Its other ids
// are ignored, and a row of length 0 leaves its cache alone. A prefill at
// position 0 clears the row's cache. `next_ids` is the argmax of the logits
// after a row's last token. Where RoPE depends on a row's length, prefill also
// takes prompt_lengths[batch], the lengths of the whole prompts.
//
// Unless it is quantised or old, it also has entry points for the one row that
// the call scalar `row` names:
//   prefill_N   input_ids[1, N] and the rest as prefill, for a few widths N
//               -> logits[1, 1, vocabulary] next_ids[1]
//   clear       lengths[1]
// These pieces of a prefill clear nothing, and nor does prefill if the call
// scalar `cleared` is 1. Before a new request, `clear` must then be given the
// most tokens that the row has had since it was last empty.
//
// --mode train:
//   train       input_ids[rows, seq] adamw[5] targets[rows, seq] -> loss
//   parameters  -> each parameter, by its name in the checkpoint; with
//                  --lora-rank, only the adapters' factors
// `rows` is batch x microbatches x fsdp x dp. A target is the token that
// follows the id at its place. The loss is the mean over the targets that are
// not ignored, before the update.
//
// Ids, positions and lengths are i64. Only a pipeline's first stage takes the
// ids, and only its last has outputs. Data-parallel ranks split the rows.
#pragma once

#include <cstdint>

namespace memplan::decoder_ports {

// Entry points.
inline constexpr const char* kForward = "forward";
inline constexpr const char* kPrefill = "prefill";
inline constexpr const char* kDecode = "decode";
inline constexpr const char* kPiecePrefix = "prefill_";
inline constexpr const char* kClear = "clear";
inline constexpr const char* kTrain = "train";
inline constexpr const char* kParameters = "parameters";

// Inputs.
inline constexpr const char* kInputIds = "input_ids";
inline constexpr const char* kPositions = "positions";
inline constexpr const char* kLengths = "lengths";
inline constexpr const char* kPromptLengths = "prompt_lengths";
inline constexpr const char* kTargets = "targets";
inline constexpr const char* kAdamW = "adamw";

// Outputs.
inline constexpr const char* kLogits = "logits";
inline constexpr const char* kNextIds = "next_ids";
inline constexpr const char* kLoss = "loss";
// Of kParameters. Its first axis is the vocabulary.
inline constexpr const char* kEmbeddingTable = "model.embed_tokens.weight";

// Call scalars. A lane is one of several sets of caches.
inline constexpr const char* kLane = "lane";
inline constexpr const char* kRow = "row";
inline constexpr const char* kCleared = "cleared";
// No step reads this one. If a plan has it, keys are stale once a row is longer
// than its count: a row that outgrows it is to be prefilled again, whole.
inline constexpr const char* kRefillAfter = "refill_after";

// A plan that trains adapters has no kEmbeddingTable. The count of this call
// scalar, which no step reads, is the size of its vocabulary.
inline constexpr const char* kVocabulary = "vocabulary";

// A target that does not count towards the loss.
inline constexpr int64_t kIgnoredTarget = -100;

// PEFT saves a module's factors under the prefix, its name and a suffix.
inline constexpr const char* kAdapterPrefix = "base_model.model.";
inline constexpr const char* kLoraASuffix = ".lora_A.weight";
inline constexpr const char* kLoraBSuffix = ".lora_B.weight";

// The elements of kAdamW, which are f64.
enum AdamWElement : uint8_t {
  kLearningRate,
  kBeta1,
  kBeta2,
  kEpsilon,
  kWeightDecay,
  kAdamWElements,
};

// The state of a training plan: a counter, and three buffers for each unit of
// parameters, whose names end in these suffixes.
inline constexpr const char* kStepCounter = "optimizer.steps";
inline constexpr const char* kMasterSuffix = ".master";
inline constexpr const char* kFirstMomentSuffix = ".exp_avg";
inline constexpr const char* kSecondMomentSuffix = ".exp_avg_sq";

}  // namespace memplan::decoder_ports
