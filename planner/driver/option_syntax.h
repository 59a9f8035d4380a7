// An option's value, and how it is written in a flag and in JSON.
#pragma once

#include <cstdint>
#include <limits>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "llvm/Support/Error.h"
#include "llvm/Support/JSON.h"
#include "profiler/verify/named_groups.h"

namespace memplan {

// What one use of a flag says. Most options have one item, without a name.
struct OptionItem {
  // A switch is 0 or 1, and a choice is the index of its word.
  using Value =
      std::variant<std::monostate, int64_t, double, std::string, RankSets>;

  std::string name;
  Value value;

  bool operator==(const OptionItem&) const = default;
};
using OptionItems = std::vector<OptionItem>;

struct OptionSyntax {
  enum Kind : uint8_t { kSwitch, kSize, kCount, kReal, kChoice, kRanks, kText };
  // All but the first are flags that repeat.
  enum Form : uint8_t { kValue, kNameAndValue, kOptionalName, kOptionalValue };

  Kind kind = kSwitch;
  // Stands for the value in the help. Empty if the flag takes none.
  std::string hint;
  // Ends the sentence "--flag 'text' is not ...".
  std::string expected;
  // A choice's, in the order of its enumeration; an empty one cannot be chosen.
  // Where a size and a switch share a flag, those that mean the switch.
  std::vector<std::string> words;
  // Of a count.
  int64_t min = 0;
  int64_t max = std::numeric_limits<int64_t>::max();
  Form form = kValue;
  // In JSON, named items are a list of objects with "name" and this key.
  // Without one, they are an object with the names as its keys.
  const char* value_key = nullptr;

  // `flag` has its dashes.
  llvm::Expected<OptionItem> Parse(const std::string& flag,
                                   llvm::StringRef text) const;
  // Null for a single value that is unset or out of range.
  llvm::json::Value ToJson(const OptionItems& items) const;
  // Nothing if ToJson could not have written it.
  std::optional<OptionItems> FromJson(const llvm::json::Value& json) const;
};

// "4096", "256MiB" or "1.5GB". `flag` names it in errors.
llvm::Expected<int64_t> ParseSize(const std::string& flag,
                                  llvm::StringRef text);

}  // namespace memplan
