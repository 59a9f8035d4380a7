// Recognises the activation functions that models write out in steps.
#pragma once

#include <optional>

#include "planner/ir/graph.h"

namespace memplan::speed {

// The one function that a product's links and literals amount to, if any.
std::optional<Function> NamedActivation(const Attributes& activation);

}  // namespace memplan::speed
