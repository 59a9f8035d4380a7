// What the ranks of one process share: a lock, a way to wait, and a fate.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <optional>
#include <vector>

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
  Status Pulse(uint32_t rank);

  // The calls below need the lock.

  // Returns once the rank has been woken since its last sleep. Fails if neither
  // `awaited` nor any rank that it in turn waits for works within the timeout.
  Status Sleep(Lock& lock, uint32_t rank, uint32_t awaited);
  void Wake(uint32_t rank);

  // The first diagnostic stands.
  Status Fail(const Diagnostic& diagnostic);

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
  void AwaitWorkers(Lock& lock);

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
