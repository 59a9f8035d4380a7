// The one table of planning options. Flags, help, Python's keywords, the plan's
// record, the JSON `options` object and baselines all follow from its rows:
//
//   flags ────────────┬─▶ OptionValues ─▶ PlanOptions ─▶ plan ─▶ JSON
//   a baseline's JSON ┘
#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <variant>

#include "planner/driver/option_member.h"
#include "planner/driver/option_syntax.h"
#include "planner/driver/options.h"
#include "runtime/core/plan.h"

namespace memplan {

struct Option {
  // Without these, the option is recorded, all planning commands but `verify`
  // take it, and `check` refuses a flag that contradicts the baseline.
  enum Trait : unsigned {
    kInVerify = 1 << 0,
    kNotInApply = 1 << 1,
    // The plan does not depend on it, so neither plans nor baselines have it.
    kNotRecorded = 1 << 2,
    // JSON leaves out its key, rather than give null.
    kOmittedIfUnset = 1 << 3,
    // A flag replaces only those of a baseline's items whose names it gives.
    kMergedByName = 1 << 4,
    // Its items name parts of the model, which a later export may lack.
    kNamesModelParts = 1 << 5,
    // It changes a plan only under a capacity, so without one a flag may
    // differ.
    kNeedsCapacity = 1 << 6,
    // `check` plans with the baseline's value, and only judges by the flag's.
    kOnlyJudges = 1 << 7,
    // `check` plans without it.
    kNotReplayed = 1 << 8,
  };
  // For an option that follows from the rest of a plan. Nothing if it is
  // absent.
  using Derive = std::optional<OptionItems> (*)(const Plan&);

  // Without its dashes.
  const char* flag = nullptr;
  OptionSyntax syntax;
  // Null if an earlier row declares the flag.
  const char* help = nullptr;
  // Where the planner finds it. A row without one is a config's setting: it
  // goes to PlanOptions::settings as text, for the decoder's recipe to resolve.
  OptionMember<PlanOptions> member;
  // By default the plan has it in Options.others. A list needs its own field.
  std::variant<std::monostate, OptionMember<fb::OptionsT>, Derive> record;
  unsigned traits = 0;
  // In JSON. By default the flag, with '_' for '-'.
  std::string key;

  bool Has(unsigned trait) const { return (traits & trait) != 0; }
  bool is_setting() const { return !member.get; }
};

// In the order of the help.
std::span<const Option> OptionTable();

// Null if no row has that JSON key.
const Option* FindOption(llvm::StringRef key);

// "prefill-chunk" as "prefill_chunk".
std::string KeyOfFlag(std::string flag);

// The options that a command line or a baseline gives, by their JSON keys.
using OptionValues = std::map<std::string, OptionItems>;

// Adds one use of a flag. A switch's text is "true".
llvm::Error ParseFlag(llvm::StringRef flag, llvm::StringRef text,
                      OptionValues& values);

PlanOptions ToPlanOptions(const OptionValues& values);

// All but a config's settings, which the plan takes from its job.
fb::OptionsT RecordOptions(const PlanOptions& options,
                           std::span<const Option> table = OptionTable());

// The resolved options that the plan was made with. Of a config's settings,
// those that are not defaults are listed under "given".
llvm::json::Object OptionsJson(const Plan& plan,
                               std::span<const Option> table = OptionTable());

// Takes what OptionsJson wrote, and skips unknown keys. Of a config's settings
// it keeps those that were given, so that the rest follow the config again.
llvm::Expected<OptionValues> ReadOptionsJson(const llvm::json::Object& json);

}  // namespace memplan
