// Greedy decoding through a decode plan's entry points.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "runtime/session/runner.h"

namespace memplan {

// `prefill` or `decode`, and the index of each of its ports.
struct DecodeEntryPoint {
  Interface interface;
  uint32_t ids = 0;
  uint32_t positions = 0;
  uint32_t lengths = 0;
  std::optional<uint32_t> prompt_lengths;
  uint32_t next_ids = 0;
  // Of each lane, over all data-parallel ranks.
  int64_t rows = 0;
  // The most tokens that a call takes for one row.
  int64_t width = 0;
};

// What a plan made with --mode decode offers.
struct DecodePlan {
  static llvm::Expected<DecodePlan> Of(const Plan& plan);

  // Fails unless the prompt's ids exist and the cache can hold them.
  llvm::Error CheckPrompt(std::span<const int64_t> prompt) const;

  DecodeEntryPoint prefill;
  DecodeEntryPoint decode;
  int64_t lanes = 1;
  int64_t stages = 1;
  int64_t cache_length = 0;
  int64_t vocabulary_size = 0;
};

enum class StopReason : uint8_t {
  kNone,
  kStopToken,
  kMaxNewTokens,
  kCacheFull
};

struct Completion {
  // With the stop token, if one ended it.
  std::vector<int64_t> tokens;
  // Stays kNone if the caller ended it.
  StopReason stopped_by = StopReason::kNone;
  int64_t lane = 0;
  int64_t row = 0;
};

struct GenerationRequest {
  // Each has passed CheckPrompt.
  std::vector<std::vector<int64_t>> prompts;
  // At least 1.
  int64_t max_new_tokens = 1;
  std::vector<int64_t> stop_tokens;
  // If set, rank 0 calls it whenever a prompt's completion has grown by a
  // token. Returning false ends that completion.
  std::function<bool(size_t prompt, const Completion&)> on_token;
};

// Of this rank's calls of one entry point.
struct CallTally {
  int64_t calls = 0;
  double seconds = 0;
};

struct Generation {
  // In the prompts' order.
  std::vector<Completion> completions;
  CallTally prefill;
  CallTally decode;
};

// Fails unless every process has the same prompts and limits.
llvm::Expected<Generation> GenerateGreedily(const DecodePlan& plan,
                                            const GenerationRequest& request,
                                            Engine& engine);

}  // namespace memplan
