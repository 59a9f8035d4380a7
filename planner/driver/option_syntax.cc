#include "planner/driver/option_syntax.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "llvm/ADT/StringExtras.h"
#include "runtime/session/names.h"
#include "schema/limits.h"
#include "schema/support/error.h"

namespace memplan {
namespace {

llvm::Error NotASize(const std::string& flag, llvm::StringRef text) {
  return BadInput("{0} '{1}' is not a size such as 4096, 256MiB or 1.5GB", flag,
                  text);
}

llvm::Expected<int64_t> UnitBytes(const std::string& flag, llvm::StringRef text,
                                  llvm::StringRef number,
                                  llvm::StringRef unit) {
  const std::string lower = unit.lower();
  if (lower.empty() || lower == "b") return 1;
  const size_t power = llvm::StringRef("kmgt").find(lower[0]);
  if (power == llvm::StringRef::npos) return NotASize(flag, text);
  const std::string rest = lower.substr(1);
  if (rest.empty()) {
    return BadInput("{0} {1} is ambiguous: write {2}{3}iB or {2}{3}B", flag,
                    text, number, llvm::toUpper(lower[0]));
  }
  if (rest != "b" && rest != "ib") return NotASize(flag, text);
  int64_t bytes = 1;
  for (size_t i = 0; i <= power; ++i) bytes *= rest == "b" ? 1000 : 1024;
  return bytes;
}

// "0-3/4,6", as FormatRankSets writes it.
std::optional<RankSets> ParseRankSets(llvm::StringRef text) {
  RankSets sets;
  for (const llvm::StringRef set : llvm::split(text, '/')) {
    std::vector<uint32_t>& members = sets.emplace_back();
    for (const llvm::StringRef range : llvm::split(set, ',')) {
      const auto [from, to] =
          range.contains('-') ? range.split('-') : std::pair(range, range);
      uint32_t first = 0;
      uint32_t last = 0;
      if (from.trim().getAsInteger(10, first) ||
          to.trim().getAsInteger(10, last) || first > last ||
          last >= kMaxWorldSize) {
        return std::nullopt;
      }
      while (first <= last) members.push_back(first++);
    }
    if (members.empty()) return std::nullopt;
    std::ranges::sort(members);
  }
  if (sets.empty()) return std::nullopt;
  return sets;
}

bool InRange(const OptionSyntax& syntax, int64_t number) {
  if (syntax.kind == OptionSyntax::kChoice) {
    return number >= 0 && number < std::ssize(syntax.words) &&
           !syntax.words[number].empty();
  }
  return number >= syntax.min &&
         number <=
             (syntax.kind == OptionSyntax::kSize ? kMaxBytes : syntax.max);
}

// Of any kind but a size. Unset if the text is wrong.
OptionItem::Value ValueFromText(const OptionSyntax& syntax,
                                llvm::StringRef text) {
  const int64_t word =
      std::ranges::find(syntax.words, text.lower()) - syntax.words.begin();
  if (syntax.kind == OptionSyntax::kText) return text.str();
  if (syntax.kind == OptionSyntax::kChoice && InRange(syntax, word))
    return word;
  if (syntax.kind == OptionSyntax::kSwitch) {
    return int64_t{syntax.words.empty() || word < std::ssize(syntax.words)};
  }
  if (int64_t count = 0; syntax.kind == OptionSyntax::kCount &&
                         llvm::to_integer(text, count, 10) &&
                         InRange(syntax, count)) {
    return count;
  }
  if (double real = 0; syntax.kind == OptionSyntax::kReal && !text.empty() &&
                       llvm::to_float(text, real) && std::isfinite(real)) {
    return real;
  }
  if (syntax.kind != OptionSyntax::kRanks) return {};
  if (auto sets = ParseRankSets(text)) return std::move(*sets);
  return {};
}

// Unset if the JSON is wrong.
OptionItem::Value ValueFromJson(const OptionSyntax& syntax,
                                const llvm::json::Value& json) {
  if (syntax.kind == OptionSyntax::kSwitch) {
    if (const auto on = json.getAsBoolean()) return int64_t{*on};
  } else if (syntax.kind == OptionSyntax::kSize ||
             syntax.kind == OptionSyntax::kCount) {
    const auto number = json.getAsInteger();
    if (number && InRange(syntax, *number)) return *number;
  } else if (syntax.kind == OptionSyntax::kReal) {
    if (const auto real = json.getAsNumber()) return *real;
  } else {
    if (const auto text = json.getAsString())
      return ValueFromText(syntax, *text);
    if (syntax.kind == OptionSyntax::kText) return Format("{0}", json);
  }
  return {};
}

llvm::json::Value ValueToJson(const OptionSyntax& syntax,
                              const OptionItem::Value& value) {
  if (const auto* text = std::get_if<std::string>(&value)) {
    return Printable(*text);
  }
  if (const auto* sets = std::get_if<RankSets>(&value)) {
    return FormatRankSets(*sets);
  }
  const auto* real = std::get_if<double>(&value);
  if (real != nullptr && std::isfinite(*real)) return *real;
  const auto* number = std::get_if<int64_t>(&value);
  if (number == nullptr || !InRange(syntax, *number)) return nullptr;
  if (syntax.kind == OptionSyntax::kChoice) return syntax.words[*number];
  if (syntax.kind == OptionSyntax::kSwitch) return *number != 0;
  return *number;
}

}  // namespace

llvm::Expected<int64_t> ParseSize(const std::string& flag,
                                  llvm::StringRef text) {
  const llvm::StringRef trimmed = text.trim();
  const llvm::StringRef number =
      trimmed.take_while([](char c) { return llvm::isDigit(c) || c == '.'; });
  const auto [whole, fraction] = number.split('.');
  MEMPLAN_ASSIGN_OR_RETURN(
      const int64_t unit,
      UnitBytes(flag, text, number, trimmed.drop_front(number.size()).ltrim()));
  uint64_t digits = 0;
  constexpr size_t kMaxDecimals = 18;
  if (llvm::StringRef((whole + fraction).str()).getAsInteger(10, digits) ||
      fraction.size() > kMaxDecimals || (unit == 1 && !fraction.empty())) {
    return NotASize(flag, text);
  }
  __int128 bytes = __int128{digits} * unit;
  for (size_t i = 0; i < fraction.size(); ++i) bytes /= 10;
  if (bytes > kMaxBytes)
    return BadInput("{0} {1} passes the limit of 2^60 bytes", flag, text);
  return static_cast<int64_t>(bytes);
}

llvm::Expected<OptionItem> OptionSyntax::Parse(const std::string& flag,
                                               llvm::StringRef text) const {
  const bool named = form != kValue && text.contains('=');
  if (form == kOptionalValue && !named) return OptionItem{text.trim().str()};
  const auto [name, value] =
      named ? text.rsplit('=') : std::pair(llvm::StringRef(), text);
  OptionItem item{name.trim().str(), ValueFromText(*this, value.trim())};
  if (kind == kSize && !llvm::is_contained(words, value.trim().lower())) {
    MEMPLAN_ASSIGN_OR_RETURN(item.value, ParseSize(flag, value));
  }
  const bool needs_name =
      form == kNameAndValue || (form == kOptionalName && named);
  if ((needs_name && item.name.empty()) ||
      (kind != kSize && std::holds_alternative<std::monostate>(item.value))) {
    return BadInput("{0} '{1}' is not {2}", flag, text, expected);
  }
  return item;
}

llvm::json::Value OptionSyntax::ToJson(const OptionItems& items) const {
  if (form == kValue) return ValueToJson(*this, items[0].value);
  llvm::json::Object by_name;
  llvm::json::Array list;
  for (const auto& [name, value] : items) {
    if (value_key == nullptr) {
      by_name[Printable(name)] = ValueToJson(*this, value);
      continue;
    }
    list.push_back(llvm::json::Object{
        {"name", name.empty() ? llvm::json::Value(nullptr) : Printable(name)},
        {value_key, ValueToJson(*this, value)}});
  }
  if (value_key == nullptr) return by_name;
  return list;
}

std::optional<OptionItems> OptionSyntax::FromJson(
    const llvm::json::Value& json) const {
  OptionItems items;
  const auto add = [&](llvm::StringRef name, const llvm::json::Value* value) {
    items.push_back({name.str()});
    if (name.empty() && form != kValue && form != kOptionalName) return false;
    if (value == nullptr || value->getAsNull()) return form == kOptionalValue;
    items.back().value = ValueFromJson(*this, *value);
    return !std::holds_alternative<std::monostate>(items.back().value);
  };
  if (form == kValue) {
    if (!add("", &json)) return std::nullopt;
  } else if (value_key == nullptr) {
    if (json.getAsObject() == nullptr) return std::nullopt;
    for (const auto& member : *json.getAsObject()) {
      if (!member.second.getAsNull() && !add(member.first, &member.second))
        return std::nullopt;
    }
    std::ranges::sort(items, {}, &OptionItem::name);
  } else {
    if (json.getAsArray() == nullptr) return std::nullopt;
    for (const llvm::json::Value& element : *json.getAsArray()) {
      const llvm::json::Object* item = element.getAsObject();
      if (item == nullptr) return std::nullopt;
      const llvm::json::Value* name = item->get("name");
      const bool named = name != nullptr && !name->getAsNull();
      if ((named && !name->getAsString()) ||
          !add(named ? *name->getAsString() : "", item->get(value_key))) {
        return std::nullopt;
      }
    }
  }
  return items;
}

}  // namespace memplan
