// The inputs of a plan that was built from a decoder's configuration, which
// planner/import/hf/decoder.h describes.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "profiler/ranks/interface.h"

namespace memplan {

// A target that does not count.
inline constexpr int64_t kNoTarget = -100;

enum class TokenUse : uint8_t { kId, kTarget };

// The defaults are PyTorch's.
struct AdamWSettings {
  // A training step's input `adamw`.
  Array AsInput() const;

  double learning_rate = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double epsilon = 1e-8;
  double weight_decay = 1e-2;
};

bool IsPlanOfConfig(const Plan& plan);
bool IsTrainPlan(const Plan& plan);

// One of Options.settings, if it is there and is a number.
std::optional<int64_t> NumericSetting(const Plan& plan, std::string_view name);

// By the logits or the embedding, if either is an output.
std::optional<int64_t> VocabularySize(const Interface& interface);

// The elements of an array whose type is `Stored`.
template <typename Wide, typename Stored>
std::vector<Wide> ElementsAs(const Array& array) {
  std::vector<Stored> values(array.bytes.size() / sizeof(Stored));
  std::ranges::copy(array.bytes,
                    std::as_writable_bytes(std::span(values)).begin());
  return {values.begin(), values.end()};
}

// To and from an array of i64.
Array ArrayOfIntegers(std::vector<int64_t> shape,
                      std::span<const int64_t> values);
std::vector<int64_t> IntegersOf(const Array& array);

// Widens integers for a port of i64, and gives a lone row its batch axis. Any
// other array stays as it is.
Array AdaptTokenInput(const WholePort& port, Array array);

llvm::Error CheckTokenId(int64_t id, int64_t vocabulary_size);

// Of a whole array of i64. An error says where the token is.
llvm::Error CheckTokens(const Array& tokens, TokenUse use,
                        int64_t vocabulary_size);

// Under tensor parallelism no rank can tell a bad id from another rank's, so
// the caller must. `inputs` have passed CheckInput.
llvm::Error CheckTokenInputs(const Plan& plan, const Interface& interface,
                             std::span<const Array> inputs);

// Zeros, but for a decoder's `lengths`, which are as great as they can be, and
// a training step's settings, which are the defaults. Every target counts.
std::vector<Array> MadeUpInputs(const Plan& plan, const Interface& interface);

}  // namespace memplan
