#pragma once

#include <memory>

#include "runtime/comm/mpi/watch.h"
#include "runtime/core/plan.h"
#include "runtime/core/transport.h"

namespace memplan::comm {

// For operands in the host's memory. Borrows everything.
std::unique_ptr<Transport> MakeMpiTransport(const Plan& plan, Backend& backend,
                                            MpiWatch& watch);

}  // namespace memplan::comm
