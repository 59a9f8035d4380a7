#pragma once

#include <vector>

#include "planner/hosts/tflite_micro/rewrite/draft.h"
#include "planner/import/tflite/model.h"

namespace memplan::tflite {

// Orders of the first subgraph's operators that differ from the file's and from
// each other: one with a lower peak of live bytes, and then one in which the
// readers of a tensor stand together. Operators that may have state or other
// effects keep their order.
std::vector<Draft> OtherOrders(const Model& model);

}  // namespace memplan::tflite
