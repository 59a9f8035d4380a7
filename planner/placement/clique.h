// A lower bound that, unlike the live peak, takes conflicts into account.
#pragma once

#include <cstdint>

#include "planner/placement/contacts.h"

namespace memplan {

// The total size of some buffers of which no two may share a byte. They are
// found greedily, so there may be a larger set. Adds to `work`.
int64_t CliqueBytes(const Contacts& contacts, int64_t& work);

}  // namespace memplan
