// Transfers between ranks that share an address space. Whichever end comes last
// copies straight from one rank's operand to the other's.
#pragma once

#include <bitset>
#include <cstdint>
#include <memory>
#include <vector>

#include "runtime/comm/thread_hub.h"
#include "runtime/comm/transfer.h"
#include "runtime/core/device.h"
#include "runtime/core/transport.h"

namespace memplan::comm {

// Where a group's members show their transfers. The hub's lock guards it.
struct Rendezvous {
  struct Offer {
    // Null unless one is under way.
    const Transfer* transfer = nullptr;
    // An exchange's payloads that have found their other ends, and arrived.
    std::bitset<kMaxOperands> matched;
    std::bitset<kMaxOperands> moved;
  };

  std::vector<Offer> offers;
  // Of the current collective. Its work has one part for each member.
  uint32_t arrived = 0;
  uint32_t parts_taken = 0;
  uint32_t parts_done = 0;
};

// Borrows everything. There is one rendezvous for each of the plan's groups.
std::unique_ptr<Transport> MakeThreadTransport(
    const Plan& plan, uint32_t rank, Backend& backend, Device& device,
    ThreadHub& hub, std::span<Rendezvous> rendezvous_of_group);

}  // namespace memplan::comm
