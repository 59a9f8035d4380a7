// What TFLite Micro cannot run, in any arena.
#pragma once

#include <string>
#include <vector>

#include "planner/hosts/tflite_micro/greedy_planner.h"
#include "planner/hosts/tflite_micro/offline_plan.h"
#include "planner/import/tflite/model.h"
#include "schema/plan_generated.h"

namespace memplan::tflite {

// A sentence for each cause, with the first place that has it. The host may
// stop while it loads or when it gets there, or not check and misread its data.
std::vector<std::string> Refusals(const Model& model, const Timeline& timeline,
                                  const OfflinePlan& plan, fb::Target);

}  // namespace memplan::tflite
