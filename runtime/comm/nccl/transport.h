#pragma once

#include <cstdint>
#include <memory>

#include "runtime/comm/nccl/communicators.h"
#include "runtime/core/transport.h"

namespace memplan::comm {

// Enqueues transfers on the backend's own streams. Borrows everything.
Status MakeNcclTransport(const Plan& plan, uint32_t rank, Backend& backend,
                         NcclCommunicators& communicators, Watch& watch,
                         std::unique_ptr<Transport>& transport);

}  // namespace memplan::comm
