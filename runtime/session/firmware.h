// What firmware holds of a plan, and what it takes in all.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "runtime/core/plan.h"
#include "runtime/reference/routines.h"

namespace memplan {

struct Firmware {
  // The plan without what only reports read.
  std::string plan;
  // One for each step.
  std::vector<reference::Choice> steps;
  // With pointers of four bytes.
  int64_t instance_bytes = 0;
  // The RAM beside the arenas and the state.
  int64_t runtime_bytes = 0;
  // The weights, the plan and the code.
  int64_t flash_bytes = 0;
};

Firmware FirmwareOf(const Plan& plan, uint32_t rank);

}  // namespace memplan
