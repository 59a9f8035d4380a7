#include "runtime/comm/thread_hub.h"

#include <algorithm>

#include "runtime/comm/clock.h"

namespace memplan::comm {

Status ThreadHub::Pulse(uint32_t rank) {
  seats_[rank].worked_at.store(NowSeconds(), std::memory_order_relaxed);
  return status();
}

Status ThreadHub::Sleep(Lock& lock, uint32_t rank, uint32_t awaited) {
  Seat& seat = seats_[rank];
  seat.awaited = awaited;
  double latest = NowSeconds();
  while (!seat.bell.wait_for(lock,
                             WaitOf(latest + timeout_seconds_ - NowSeconds()),
                             [&] { return seat.woken || failed_; })) {
    // The chain of waits ends at a rank that waits for nobody, or is a circle.
    std::optional<uint32_t> next = awaited;
    uint32_t last = awaited;
    for (size_t hops = 0; next && hops < seats_.size(); ++hops) {
      last = *next;
      latest = std::max(latest, seats_[last].worked_at.load());
      next = seats_[last].awaited;
    }
    if (NowSeconds() < latest + timeout_seconds_) continue;
    seat.awaited.reset();
    return Fail(next ? Diagnostic::Circular(awaited, rank, timeout_seconds_)
                     : Diagnostic::Silent(last, timeout_seconds_));
  }
  seat.woken = false;
  seat.awaited.reset();
  return Pulse(rank);
}

void ThreadHub::Wake(uint32_t rank) {
  seats_[rank].woken = true;
  seats_[rank].bell.notify_one();
}

Status ThreadHub::Fail(const Diagnostic& diagnostic) {
  if (!failed_) {
    diagnostic_ = diagnostic;
    failed_ = true;
    for (Seat& seat : seats_) seat.bell.notify_one();
  }
  return status();
}

void ThreadHub::AwaitWorkers(Lock& lock) {
  idle_.wait(lock, [&] { return workers_ == 0; });
}

}  // namespace memplan::comm
