#pragma once

#include "runtime/core/backend.h"

namespace memplan {

// Plain loops for every primitive but the backward ones, with no heap, threads
// or workspace. It has no state, so all executors share it. Never delete it.
Backend& ReferenceBackend();

}  // namespace memplan
