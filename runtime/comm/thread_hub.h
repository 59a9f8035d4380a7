// What the ranks of one process share: a lock, a way to wait, and a fate.
#pragma once

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <optional>
#include <vector>

#include "runtime/comm/clock.h"
#include "runtime/comm/diagnostic.h"

namespace memplan::comm {

class ThreadHub {
 public:
  using Lock = std::unique_lock<std::mutex>;

  ThreadHub(uint32_t ranks, double timeout_seconds)
      : timeout_seconds_(timeout_seconds), seats_(ranks) {}

  Lock Acquire() { return Lock(mutex_); }

  Status status() const { return failed_ ? diagnostic_.status() : Status{}; }

  // Notes that the rank is at work.
  Status Pulse(uint32_t rank) {
    seats_[rank].worked_at.store(NowSeconds(), std::memory_order_relaxed);
    return status();
  }

  // The calls below need the lock.

  // Returns once the rank has been woken since its last sleep. Fails if neither
  // `awaited` nor any rank that it in turn waits for works within the timeout.
  Status Sleep(Lock& lock, uint32_t rank, uint32_t awaited) {
    Seat& seat = seats_[rank];
    seat.awaited = awaited;
    double latest = NowSeconds();
    while (!seat.bell.wait_for(lock,
                               WaitOf(latest + timeout_seconds_ - NowSeconds()),
                               [&] { return seat.woken || failed_; })) {
      // The chain of waits ends at a rank that waits for nobody, or is a
      // circle.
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

  void Wake(uint32_t rank) {
    seats_[rank].woken = true;
    seats_[rank].bell.notify_one();
  }

  // The first diagnostic stands.
  Status Fail(const Diagnostic& diagnostic) {
    if (!failed_) {
      diagnostic_ = diagnostic;
      failed_ = true;
      for (Seat& seat : seats_) seat.bell.notify_one();
    }
    return status();
  }

  // Runs work(), which may touch any rank's memory, without the lock.
  template <typename Work>
  Status Unlocked(Lock& lock, uint32_t rank, const Work& work) {
    MEMPLAN_TRY(status());
    ++workers_;
    lock.unlock();
    const Status outcome = work();
    lock.lock();
    if (--workers_ == 0) idle_.notify_all();
    return outcome.ok() ? Pulse(rank)
                        : Fail(Diagnostic::Failed(rank, outcome.message));
  }

  // After a failure, returns when such work has ended for good.
  void AwaitWorkers(Lock& lock) {
    idle_.wait(lock, [&] { return workers_ == 0; });
  }

 private:
  struct Seat {
    std::condition_variable bell;
    bool woken = false;
    std::optional<uint32_t> awaited;
    std::atomic<double> worked_at = 0;
  };

  double timeout_seconds_;
  std::mutex mutex_;
  std::vector<Seat> seats_;
  std::condition_variable idle_;
  int workers_ = 0;
  std::atomic<bool> failed_ = false;
  Diagnostic diagnostic_;
};

}  // namespace memplan::comm
