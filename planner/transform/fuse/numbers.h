// Single numbers that a graph holds, exactly as a kernel would read them.
#pragma once

#include <optional>

#include "planner/ir/graph.h"

namespace memplan::fuse {

// Unchanged unless the type is a floating-point one.
double RoundedTo(DType dtype, double number);

// What a kFill puts everywhere, before rounding. Nothing if it counts, or for
// an integer that some type would change.
std::optional<double> FilledNumber(const Node& fill);

// The first element of `x`. Nothing unless its storage is a weight of a few
// bytes that has its data.
std::optional<double> StoredNumber(const Storage& storage, const Tensor& x);

}  // namespace memplan::fuse
