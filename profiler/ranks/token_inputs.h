// The inputs of a plan that was built from a decoder's configuration, which
// planner/import/hf/decoder.h describes.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "profiler/ranks/interface.h"

namespace memplan {

bool IsPlanOfConfig(const Plan& plan);

// One of Options.settings, if it is there and is a number.
std::optional<int64_t> NumericSetting(const Plan& plan, std::string_view name);

// The length of the last axis of the logits, if there are any.
std::optional<int64_t> VocabularySize(const Interface& interface);

// To and from an array of i64.
Array ArrayOfIntegers(std::vector<int64_t> shape,
                      std::span<const int64_t> values);
std::vector<int64_t> IntegersOf(const Array& array);

// Widens integers for a port of i64, and gives a lone row its batch axis. Any
// other array stays as it is.
Array AdaptTokenInput(const WholePort& port, Array array);

llvm::Error CheckTokenId(int64_t id, int64_t vocabulary_size);

// Under tensor parallelism no rank can tell a bad id from another rank's, so
// the caller must. `inputs` have passed CheckInput.
llvm::Error CheckTokenInputs(const Plan& plan, const Interface& interface,
                             std::span<const Array> inputs);

// Zeros, but for a decoder's `lengths`, which are as great as they can be.
std::vector<Array> MadeUpInputs(const Plan& plan, const Interface& interface);

}  // namespace memplan
