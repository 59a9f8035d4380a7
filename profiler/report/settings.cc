#include "profiler/report/settings.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "llvm/ADT/StringExtras.h"
#include "profiler/verify/named_groups.h"
#include "runtime/session/names.h"
#include "schema/error.h"
#include "schema/limits.h"

namespace memplan {
namespace {

struct StoredSetting {
  std::string name;
  std::string value;
  bool given = false;
};

std::vector<StoredSetting> StoredSettings(const Plan& plan) {
  std::vector<StoredSetting> settings;
  if (!IsFromConfig(plan)) return settings;
  for (const fb::Setting* setting : *plan.root().options()->settings()) {
    settings.push_back({Printable(setting->name()->string_view()),
                        Printable(setting->value()->string_view()),
                        setting->given()});
  }
  return settings;
}

llvm::json::Value TypedSetting(const std::string& name,
                               const std::string& text) {
  // A list, which may have one item.
  if (name == "stage-layers") return text;
  if (text == "true" || text == "false") return text == "true";
  if (int64_t whole = 0; llvm::to_integer(text, whole, 10)) return whole;
  double real = 0;
  if (!text.empty() && llvm::to_float(text, real) && std::isfinite(real)) {
    return real;
  }
  return text;
}

std::string AxisName(const Plan& plan, uint32_t axis) {
  return Printable(plan.root().axes()->Get(axis)->string_view());
}

int64_t CoordinateOf(const Plan& plan, uint32_t rank, uint32_t axis) {
  return plan.root().ranks()->Get(rank)->coordinates()->Get(axis);
}

// Names each axis that is longer than 1, with the rank's coordinate and
// `added`. The last rank is at the end of every axis.
std::string ListLongAxes(const Plan& plan, uint32_t rank, int64_t added,
                         const char* separator) {
  std::vector<std::string> parts;
  for (uint32_t i = 0; HasAxes(plan) && i < plan.root().axes()->size(); ++i) {
    if (CoordinateOf(plan, plan.rank_count() - 1, i) == 0) continue;
    parts.push_back(Format("{0} {1}", AxisName(plan, i),
                           CoordinateOf(plan, rank, i) + added));
  }
  return llvm::join(parts, separator);
}

}  // namespace

std::string KeyOfSetting(std::string name) {
  std::ranges::replace(name, '-', '_');
  return name;
}

std::string SettingOfKey(std::string key) {
  std::ranges::replace(key, '_', '-');
  return key;
}

bool IsFromConfig(const Plan& plan) {
  const auto* settings = plan.root().options()->settings();
  return settings != nullptr && settings->size() > 0;
}

std::string SettingText(const Plan& plan, const std::string& name) {
  for (const StoredSetting& setting : StoredSettings(plan)) {
    if (setting.name == name) return setting.value;
  }
  return "";
}

int64_t SettingCount(const Plan& plan, const std::string& name) {
  int64_t count = 1;
  llvm::to_integer(SettingText(plan, name), count, 10);
  return std::max<int64_t>(count, 1);
}

bool HasAxes(const Plan& plan) {
  return plan.root().axes() != nullptr && plan.root().axes()->size() > 0;
}

std::optional<RequestCount> CountRequests(const Plan& plan) {
  const RequestCount count{SettingCount(plan, "batch"),
                           SettingCount(plan, "lanes"),
                           SettingCount(plan, "dp")};
  // Loading does not check settings.
  if (SettingText(plan, "mode") != "decode" ||
      count.batch > kMaxBytes / count.lanes / count.dp) {
    return std::nullopt;
  }
  return count;
}

void AddSettingsJson(const Plan& plan, llvm::json::Object& options) {
  if (!IsFromConfig(plan)) return;
  std::vector<std::string> typed;
  for (const auto& [name, value, given] : StoredSettings(plan)) {
    options.try_emplace(KeyOfSetting(name), TypedSetting(name, value));
    if (given) typed.push_back(KeyOfSetting(name));
  }
  std::ranges::sort(typed);
  options[kGivenSettingsKey] = llvm::json::Array(typed);
}

void AddGroupsJson(const Plan& plan, llvm::json::Object& options) {
  if (IsFromConfig(plan)) return;
  const std::map<std::string, RankSets> groups = NamedGroups(plan);
  if (groups.empty()) return;
  llvm::json::Array list;
  for (const auto& [name, sets] : groups) {
    if (plan.rank_count() > 1 && sets[0].size() == plan.rank_count()) continue;
    list.push_back(llvm::json::Object{{"name", Printable(name)},
                                      {"ranks", FormatRankSets(sets)}});
  }
  options["groups"] = std::move(list);
}

std::string DescribeAxes(const Plan& plan) {
  const std::string axes = ListLongAxes(plan, plan.rank_count() - 1, 1, " x ");
  return axes.empty() ? ""
                      : Format("{0} = {1:N} ranks", axes, plan.rank_count());
}

std::string DescribeCoordinates(const Plan& plan, uint32_t rank) {
  return ListLongAxes(plan, rank, 0, ", ");
}

std::string DescribeSettings(const Plan& plan) {
  std::vector<std::string> axes;
  for (uint32_t i = 0; HasAxes(plan) && i < plan.root().axes()->size(); ++i) {
    axes.push_back(AxisName(plan, i));
  }
  std::vector<std::string> parts;
  for (const auto& [name, value, given] : StoredSettings(plan)) {
    if (value == "false" || llvm::is_contained(axes, name)) continue;
    parts.push_back(value == "true" ? name : Format("{0} {1}", name, value));
  }
  return llvm::join(parts, ", ");
}

}  // namespace memplan
