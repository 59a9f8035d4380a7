// The entry points of a plan that was made with --mode decode.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "runtime/session/interface.h"

namespace memplan {

// `prefill`, a piece of it or `decode`, and the index of each of its ports.
struct DecodeEntryPoint {
  Interface interface;
  uint32_t ids = 0;
  uint32_t positions = 0;
  uint32_t lengths = 0;
  std::optional<uint32_t> prompt_lengths;
  uint32_t next_ids = 0;
  // Of one call, over all data-parallel ranks.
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
  // Those for one row of each data-parallel rank, the narrowest first. With a
  // batch of one, the last is `prefill` again. A plan without `clear` has none.
  std::vector<DecodeEntryPoint> pieces;
  std::optional<Interface> clear;
  int64_t lanes = 1;
  int64_t stages = 1;
  int64_t cache_length = 0;
  int64_t vocabulary_size = 0;
  // See decoder_ports::kRefillAfter.
  std::optional<int64_t> refill_after;
};

}  // namespace memplan
