// What a plan records of the flags that built it from a model's configuration.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "runtime/core/plan.h"

namespace memplan {

bool IsFromConfig(const Plan& plan);

// Empty if the plan has no such setting.
std::string SettingText(const Plan& plan, const std::string& name);

// 1 if it has no such positive number.
int64_t SettingCount(const Plan& plan, const std::string& name);

// Empty if its ranks are separate models, and so have no coordinates.
std::vector<std::string> AxisNames(const Plan& plan);

// How many sequences a decode plan caches.
struct RequestCount {
  int64_t batch = 1;
  int64_t lanes = 1;
  int64_t dp = 1;

  int64_t on_a_rank() const { return batch * lanes; }
  int64_t total() const { return batch * lanes * dp; }
};

// Nothing for any other plan.
std::optional<RequestCount> CountRequests(const Plan& plan);

// Whole lines on the layout, as "pp 2 x tp 4 = 8 ranks", and the settings;
// empty for an exported model.
std::string DescribeBuild(const Plan& plan);

// "pp 1, tp 3", along the same axes.
std::string DescribeCoordinates(const Plan& plan, uint32_t rank);

}  // namespace memplan
