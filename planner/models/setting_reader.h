// What the rules of a recipe's settings read their values with.
#pragma once

#include <cmath>
#include <cstdint>
#include <optional>
#include <string>

#include "llvm/ADT/StringExtras.h"
#include "planner/ir/refusal.h"
#include "planner/models/recipe.h"

namespace memplan::models {

inline llvm::SmallVector<llvm::StringRef> Alternatives(llvm::StringRef words) {
  return llvm::SmallVector<llvm::StringRef>(llvm::split(words, " or "));
}

// One setting, on its way into a recipe that has those before it in the table.
// Each method returns the value as the plan records it, or throws a Refusal.
struct SettingReader {
  const DecoderSpec& spec;
  Recipe& recipe;
  const char* name;
  // Of a choice, separated by " or ".
  const char* words;
  // Trimmed and in lower case.
  std::optional<std::string> text;

  [[noreturn]] void RefuseAsNot(const std::string& expected) const {
    Refuse("--{0} '{1}' is not {2}", name, text.value_or(""), expected);
  }

  std::string Count(int64_t& value, int64_t fallback, int64_t most,
                    int64_t least = 1) const {
    value = fallback;
    if (text && (llvm::StringRef(*text).getAsInteger(10, value) ||
                 value < least || value > most)) {
      RefuseAsNot(Format("a whole number from {0} to {1}", least, most));
    }
    return std::to_string(value);
  }

  // Leaves `value` as it is unless the flag is given.
  std::string Positive(double& value) const {
    constexpr double kLeast = 1e-30;
    constexpr double kMost = 1e30;
    if (text && (!llvm::to_float(*text, value) || std::isnan(value) ||
                 value < kLeast || value > kMost)) {
      RefuseAsNot("a number above 0, such as 1.0");
    }
    return ShortestText(value);
  }

  // `value` is an enumeration in the order of `words`, or a bool. It holds the
  // default.
  template <typename T>
  std::string Choice(T& value) const {
    const auto choices = Alternatives(words);
    if (!text) return choices[static_cast<size_t>(value)].str();
    const auto* const found = llvm::find(choices, *text);
    if (found == choices.end()) RefuseAsNot(words);
    value = static_cast<T>(found - choices.begin());
    return *text;
  }

  std::string FloatType(DType& value, DType fallback,
                        const char* expected) const {
    const std::optional<DType> dtype = text ? FloatTypeNamed(*text) : fallback;
    if (!dtype) RefuseAsNot(expected);
    value = *dtype;
    return std::string(DTypeName(value));
  }

  // Whether weights or caches are stored as `configured`, which they are unless
  // the flag says otherwise.
  template <typename T>
  bool Keeps(const std::optional<T>& configured) const {
    if (!configured) return false;
    if (!text || text == configured->method) return true;
    recipe.notes.push_back(Format("--{0} {1} replaces the config's {2}.", name,
                                  *text, configured->method));
    return false;
  }
};

// Those that divide a model among ranks (layout_settings.cc).
std::string ResolveTensorParallel(const SettingReader& in);
std::string ResolveSequenceParallel(const SettingReader& in);
std::string ResolvePipeline(const SettingReader& in);
std::string ResolveStageLayers(const SettingReader& in);
std::string ResolveExpertSets(const SettingReader& in);

}  // namespace memplan::models
