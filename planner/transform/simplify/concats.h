#pragma once

#include <cstdint>

#include "planner/transform/rewrite.h"

namespace memplan {

// Lets the producers of a value write it where it would be copied to, in a part
// of a larger one. Never raises the live peak. Runs before NumberVersions.
Rewritten ElideConcats(Graph graph, int64_t alignment);

}  // namespace memplan
