// The inputs of a plan that was built from a decoder's configuration, which
// schema/decoder_ports.h describes.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "runtime/session/interface.h"
#include "schema/decoder_ports.h"

namespace memplan {

enum class TokenUse : uint8_t { kId, kTarget };

// A training step's input `adamw`, indexed by decoder_ports::AdamWElement.
using AdamWSettings = std::array<double, decoder_ports::kAdamWElements>;

// PyTorch's.
inline constexpr AdamWSettings kDefaultAdamW = {1e-3, 0.9, 0.999, 1e-8, 1e-2};

bool IsPlanOfConfig(const Plan& plan);
bool IsTrainPlan(const Plan& plan);

// One of Options.settings, if it is there and is a number.
std::optional<int64_t> NumericSetting(const Plan& plan, std::string_view name);
// Empty if the plan lacks it. Borrows from the plan.
llvm::StringRef TextOfSetting(const Plan& plan, std::string_view name);

// Read off the logits or the embedding table, if either is an output.
std::optional<int64_t> VocabularySize(const Interface& interface);
// The same for a training plan, whose parameters may be only adapters.
std::optional<int64_t> TrainedVocabularySize(const Plan& plan,
                                             const Interface& parameters);

// Widens integers for a port of i64, and gives a lone row its batch axis. Any
// other array stays as it is.
Array AdaptTokenInput(const WholePort& port, Array array);

llvm::Error CheckTokenId(int64_t id, int64_t vocabulary_size);

// Checks every id in an array of i64. An error says where the bad one is.
llvm::Error CheckTokens(const Array& tokens, TokenUse use,
                        int64_t vocabulary_size);

// Under tensor parallelism no rank can tell a bad id from another rank's, so
// the caller must. `inputs` have passed CheckInput. Those of any other kind of
// plan pass.
llvm::Error CheckTokenInputs(const Plan& plan, const Interface& interface,
                             std::span<const Array> inputs);

// Zeros, but for a decoder's `lengths`, which are as great as they can be, and
// a training step's settings, which are the defaults. Every target counts.
std::vector<Array> MadeUpInputs(const Plan& plan, const Interface& interface);

}  // namespace memplan
