// Converts options from one form to the next, by the rows of the table.

#include <algorithm>
#include <cmath>
#include <memory>
#include <utility>
#include <vector>

#include "llvm/ADT/StringExtras.h"
#include "planner/driver/option_table.h"
#include "runtime/session/names.h"
#include "schema/support/error.h"

namespace memplan {
namespace {

using RecordedField = OptionMember<fb::OptionsT>;

// The plan has it as text, and may be from a release that knows more options.
llvm::json::Value SettingJson(const std::string& key, const std::string& text) {
  // A list, which may have one item.
  const Option* const row = FindOption(key);
  if (row != nullptr && row->syntax.hint.ends_with("...")) return text;
  if (text == "true" || text == "false") return text == "true";
  if (int64_t whole = 0; llvm::to_integer(text, whole, 10)) return whole;
  double real = 0;
  if (!text.empty() && llvm::to_float(text, real) && std::isfinite(real)) {
    return real;
  }
  return text;
}

llvm::Error ReadOptionJson(const Option& row, const llvm::json::Value& json,
                           OptionValues& values) {
  constexpr size_t kMaxQuoted = 40;
  const OptionSyntax& syntax = row.syntax;
  if (std::optional<OptionItems> items = syntax.FromJson(json)) {
    values[row.key] = std::move(*items);
    return llvm::Error::success();
  }
  return BadInput(
      "options.{0} must be {1}, not {2}", row.key,
      syntax.form == OptionSyntax::kValue && !syntax.expected.empty()
          ? syntax.expected
          : "as `plan --json` writes it",
      Format("{0}", json).substr(0, kMaxQuoted));
}

}  // namespace

llvm::Error ParseFlag(llvm::StringRef flag, llvm::StringRef text,
                      OptionValues& values) {
  for (const Option& row : OptionTable()) {
    if (flag != row.flag) continue;
    MEMPLAN_ASSIGN_OR_RETURN(OptionItem item,
                             row.syntax.Parse("--" + flag.str(), text));
    values[row.key].push_back(std::move(item));
  }
  return llvm::Error::success();
}

PlanOptions ToPlanOptions(const OptionValues& values) {
  PlanOptions options;
  for (const auto& [key, items] : values) {
    const Option& row = *FindOption(key);
    if (row.is_setting()) {
      options.settings[row.flag] = std::get<std::string>(items.back().value);
    } else {
      row.member.set(items, options);
    }
  }
  return options;
}

fb::OptionsT RecordOptions(const PlanOptions& options,
                           std::span<const Option> table) {
  fb::OptionsT recorded;
  for (const Option& row : table) {
    if (row.is_setting() || row.Has(Option::kNotRecorded)) continue;
    const OptionItems items = row.member.get(options);
    if (const auto* field = std::get_if<RecordedField>(&row.record)) {
      field->set(items, recorded);
    } else if (!std::holds_alternative<Option::Derive>(row.record) &&
               items != row.member.get({})) {
      // Defaults are left out, so that a new option changes no plan without it.
      const llvm::json::Value value = row.syntax.ToJson(items);
      const auto word = value.getAsString();
      recorded.others.push_back(std::make_unique<fb::SettingT>(
          fb::SettingT{.name = row.key,
                       .value = word ? word->str() : Format("{0}", value)}));
    }
  }
  return recorded;
}

llvm::json::Object OptionsJson(const Plan& plan,
                               std::span<const Option> table) {
  fb::OptionsT recorded;
  plan.root().options()->UnPackTo(&recorded);
  llvm::json::Object json;
  for (const Option& row : table) {
    if (row.is_setting() || row.Has(Option::kNotRecorded)) continue;
    std::optional<OptionItems> items = row.member.get({});
    if (const auto* field = std::get_if<RecordedField>(&row.record)) {
      items = field->get(recorded);
    } else if (const auto* derive = std::get_if<Option::Derive>(&row.record)) {
      items = (*derive)(plan);
    }
    if (!items) continue;
    llvm::json::Value value = row.syntax.ToJson(*items);
    if (row.Has(Option::kOmittedIfUnset) && value.getAsNull()) continue;
    json[row.key] = std::move(value);
  }
  // These replace their defaults.
  for (const auto& other : recorded.others) {
    const std::string key = Printable(other->name);
    json[key] = SettingJson(key, Printable(other->value));
  }
  if (recorded.settings.empty()) return json;
  std::vector<std::string> given;
  for (const auto& setting : recorded.settings) {
    const std::string key = KeyOfFlag(Printable(setting->name));
    json.try_emplace(key, SettingJson(key, Printable(setting->value)));
    if (setting->given) given.push_back(key);
  }
  std::ranges::sort(given);
  json["given"] = llvm::json::Array(given);
  return json;
}

llvm::Expected<OptionValues> ReadOptionsJson(const llvm::json::Object& json) {
  const auto find = [&](llvm::StringRef key) {
    const llvm::json::Value* value = json.get(key);
    return value != nullptr && value->getAsNull() ? nullptr : value;
  };
  OptionValues values;
  for (const Option& row : OptionTable()) {
    if (row.is_setting() || row.Has(Option::kNotRecorded) ||
        find(row.key) == nullptr) {
      continue;
    }
    MEMPLAN_RETURN_IF_ERROR(ReadOptionJson(row, *find(row.key), values));
  }
  std::vector<std::string> given;
  llvm::json::Path::Root ignored;
  if (const llvm::json::Value* list = find("given");
      list != nullptr && !(llvm::json::fromJSON(*list, given, ignored) &&
                           llvm::all_of(given, find))) {
    return BadInput("options.given must be a list of the keys beside it");
  }
  for (const std::string& key : given) {
    // A switch that is off is as good as not given.
    if (json.getBoolean(key) == false) continue;
    const Option* const row = FindOption(key);
    if (row == nullptr || !row->is_setting()) {
      return BadInput(
          "options.given names '{0}', but this version of memplan has no flag "
          "for that setting",
          key);
    }
    MEMPLAN_RETURN_IF_ERROR(ReadOptionJson(*row, *find(key), values));
  }
  return values;
}

}  // namespace memplan
