#include "profiler/report/settings.h"

#include <algorithm>

#include "llvm/ADT/StringExtras.h"
#include "profiler/report/columns.h"
#include "runtime/session/names.h"
#include "schema/limits.h"
#include "schema/support/error.h"

namespace memplan {
namespace {

int64_t CoordinateOf(const Plan& plan, uint32_t rank, uint32_t axis) {
  return plan.root().ranks()->Get(rank)->coordinates()->Get(axis);
}

// Names each axis that is longer than 1, with the rank's coordinate and
// `added`. The last rank is at the end of every axis.
std::string ListLongAxes(const Plan& plan, uint32_t rank, int64_t added,
                         const char* separator) {
  std::vector<std::string> parts;
  const std::vector<std::string> axes = AxisNames(plan);
  for (uint32_t i = 0; i < axes.size(); ++i) {
    if (CoordinateOf(plan, plan.rank_count() - 1, i) == 0) continue;
    parts.push_back(
        Format("{0} {1}", axes[i], CoordinateOf(plan, rank, i) + added));
  }
  return llvm::join(parts, separator);
}

}  // namespace

bool IsFromConfig(const Plan& plan) {
  const auto* settings = plan.root().options()->settings();
  return settings != nullptr && settings->size() > 0;
}

std::string SettingText(const Plan& plan, const std::string& name) {
  if (!IsFromConfig(plan)) return "";
  for (const fb::Setting* setting : *plan.root().options()->settings()) {
    if (setting->name()->string_view() == name)
      return Printable(setting->value()->string_view());
  }
  return "";
}

int64_t SettingCount(const Plan& plan, const std::string& name) {
  int64_t count = 1;
  llvm::to_integer(SettingText(plan, name), count, 10);
  return std::max<int64_t>(count, 1);
}

std::vector<std::string> AxisNames(const Plan& plan) {
  std::vector<std::string> names;
  if (plan.root().axes() == nullptr) return names;
  for (const auto* axis : *plan.root().axes()) {
    names.push_back(Printable(axis->string_view()));
  }
  return names;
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

std::string DescribeCoordinates(const Plan& plan, uint32_t rank) {
  return ListLongAxes(plan, rank, 0, ", ");
}

std::string DescribeBuild(const Plan& plan) {
  std::string text = ListLongAxes(plan, plan.rank_count() - 1, 1, " x ");
  if (!text.empty()) {
    text = Format("Layout: {0} = {1:N} ranks.\n", text, plan.rank_count());
  }
  if (!IsFromConfig(plan)) return WrapLines(text);
  std::vector<std::string> parts;
  for (const fb::Setting* setting : *plan.root().options()->settings()) {
    const std::string name = Printable(setting->name()->string_view());
    const std::string value = Printable(setting->value()->string_view());
    if (value == "false" || llvm::is_contained(AxisNames(plan), name)) continue;
    parts.push_back(value == "true" ? name : Format("{0} {1}", name, value));
  }
  if (!parts.empty()) text += "Settings: " + llvm::join(parts, ", ") + ".\n";
  return WrapLines(text);
}

}  // namespace memplan
