#include "profiler/report/settings.h"

#include <algorithm>
#include <vector>

#include "llvm/ADT/StringExtras.h"
#include "runtime/session/names.h"
#include "schema/error.h"
#include "schema/limits.h"

namespace memplan {
namespace {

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

std::string DescribeAxes(const Plan& plan) {
  const std::string axes = ListLongAxes(plan, plan.rank_count() - 1, 1, " x ");
  return axes.empty() ? ""
                      : Format("{0} = {1:N} ranks", axes, plan.rank_count());
}

std::string DescribeCoordinates(const Plan& plan, uint32_t rank) {
  return ListLongAxes(plan, rank, 0, ", ");
}

std::string DescribeSettings(const Plan& plan) {
  if (!IsFromConfig(plan)) return "";
  std::vector<std::string> axes;
  for (uint32_t i = 0; HasAxes(plan) && i < plan.root().axes()->size(); ++i) {
    axes.push_back(AxisName(plan, i));
  }
  std::vector<std::string> parts;
  for (const fb::Setting* setting : *plan.root().options()->settings()) {
    const std::string name = Printable(setting->name()->string_view());
    const std::string value = Printable(setting->value()->string_view());
    if (value == "false" || llvm::is_contained(axes, name)) continue;
    parts.push_back(value == "true" ? name : Format("{0} {1}", name, value));
  }
  return llvm::join(parts, ", ");
}

}  // namespace memplan
