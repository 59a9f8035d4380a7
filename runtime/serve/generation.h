// Greedy decoding through a decode plan's entry points.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "profiler/ranks/runner.h"

namespace memplan {

// What a plan made with --mode decode offers.
struct DecodePlan {
  static llvm::Expected<DecodePlan> Of(const Plan& plan);

  // Whether the prompt's ids exist and the cache can hold them.
  llvm::Error CheckPrompt(std::span<const int64_t> prompt) const;

  Interface prefill;
  Interface decode;
  // Of each lane, over all data-parallel ranks.
  int64_t rows = 0;
  int64_t lanes = 1;
  int64_t stages = 1;
  int64_t cache_length = 0;
  int64_t vocabulary_size = 0;
};

struct GenerationRequest {
  // Each has passed CheckPrompt.
  std::vector<std::vector<int64_t>> prompts;
  // At least 1.
  int64_t max_new_tokens = 1;
  std::vector<int64_t> stop_tokens;
};

enum class StopReason : uint8_t { kStopToken, kMaxNewTokens, kCacheFull };

struct Completion {
  // With the stop token, if one ended it.
  std::vector<int64_t> tokens;
  StopReason stopped_by = StopReason::kMaxNewTokens;
  int64_t lane = 0;
  int64_t row = 0;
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

// Fails unless every rank has the same request. Processes read their own files.
llvm::Error AgreeOnRequest(const GenerationRequest& request, Peers& peers);

// Every rank calls it with the same request, and gets the same result.
llvm::Expected<Generation> GenerateGreedily(const DecodePlan& plan,
                                            const GenerationRequest& request,
                                            Runner& runner);

}  // namespace memplan
