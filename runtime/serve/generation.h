// Greedy decoding through a decode plan's entry points.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <vector>

#include "runtime/serve/decoder.h"

namespace memplan {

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

struct Generation {
  // In the prompts' order.
  std::vector<Completion> completions;
  CallTally prefill;
  CallTally decode;
};

// Fails unless every process has the same prompts and limits.
llvm::Expected<Generation> GenerateGreedily(const GenerationRequest& request,
                                            Decoder& decoder);

}  // namespace memplan
