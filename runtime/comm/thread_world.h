#pragma once

#include <memory>

#include "runtime/comm/world.h"

namespace memplan {

// All of the plan's ranks, in this process and on one device. Borrows the plan.
std::unique_ptr<World> MakeThreadWorld(const Plan& plan,
                                       const WorldOptions& options);

}  // namespace memplan
