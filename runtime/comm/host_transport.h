// The order of transfers that the host carries out, whatever carries them.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "runtime/comm/transfer.h"
#include "runtime/core/transport.h"

namespace memplan::comm {

// A transfer begins once those before it on its stream, in its group and behind
// the events that its stream waited for are complete. So a stream, and a group,
// has one under way at most, and the oldest is always under way.
class HostTransport : public Transport {
 public:
  Status Start(const Call& call) noexcept final;
  Status Complete(uint32_t stream) noexcept final;
  Status Record(uint32_t stream, uint32_t event) noexcept final;
  Status Wait(uint32_t stream, uint32_t event) noexcept final;
  Status Finish(Status status) noexcept final;

 protected:
  HostTransport(const Plan& plan, uint32_t rank, Backend& backend);

  uint32_t rank() const { return rank_; }
  uint32_t streams() const { return streams_; }

  // Tells the others that this rank is at work. Fails if the job has.
  virtual Status Pulse() noexcept = 0;
  // The transfer stays where it is until it is complete.
  virtual Status Begin(const Transfer& transfer) noexcept = 0;
  // Does what can be done without waiting.
  virtual Status Advance(const Transfer& transfer, bool& done) noexcept = 0;
  // Returns when one of the transfers under way may be able to advance.
  virtual Status AwaitChange(const Transfer& oldest) noexcept = 0;
  // Fails the job, and returns when nothing uses this rank's memory.
  virtual void GiveUp(const char* reason) noexcept = 0;

 private:
  // For each stream, a number of its transfers.
  using Counts = std::array<uint64_t, kMaxStreams>;

  struct Queued {
    Transfer transfer;
    Counts after = {};
    bool begun = false;
  };

  std::span<uint64_t> CountsOfEvent(uint32_t event);
  bool Reached(const Counts& counts) const;
  bool MayBegin(size_t place) const;
  Status Progress();
  template <typename Condition>
  Status ProgressUntil(const Condition& holds);

  const Plan* plan_;
  uint32_t rank_;
  Backend* backend_;
  uint32_t streams_;
  Counts completed_ = {};
  // What the next step of each stream must follow.
  std::vector<Counts> stream_counts_;
  std::vector<uint64_t> event_counts_;
  std::vector<Queued> storage_;
  // All of `storage_`. The first `pending_` are in use, the oldest first.
  std::vector<Queued*> queue_;
  size_t pending_ = 0;
};

}  // namespace memplan::comm
