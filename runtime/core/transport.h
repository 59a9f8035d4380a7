// What the executor asks of whatever joins its rank to the others.
#pragma once

#include <cstdint>

#include "runtime/core/backend.h"

namespace memplan {

// Serves one executor, and all of its communicators. No call waits for another
// rank beyond a deadline; it then fails with Code::kRankLost.
class Transport {
 public:
  virtual ~Transport() = default;

  // Begins a step that communicates, after its stream's earlier steps. The call
  // lasts only until this returns, the memory that it names until it completes.
  virtual Status Start(const Call& call) noexcept = 0;

  // Steps that the backend is given for the stream from now on must follow its
  // transfers. The defaults suit a transport that enqueues on the device.
  virtual Status Complete(uint32_t /*stream*/) noexcept { return {}; }

  // As the backend's, and called just before them, for the transfers.
  virtual Status Record(uint32_t /*stream*/, uint32_t /*event*/) noexcept {
    return {};
  }
  virtual Status Wait(uint32_t /*stream*/, uint32_t /*event*/) noexcept {
    return {};
  }

  // Whether Start only enqueues on the backend's streams, so that the backend
  // may replay it. After a replay, AwaitReplay waits for the transfers in it.
  virtual bool enqueues() const noexcept { return false; }
  virtual Status AwaitReplay() noexcept { return {}; }

  // Ends the transfers of a run that has gone as `status` says so far, and
  // gives its outcome. Afterwards none uses this rank's memory. A run may go on
  // after a success.
  virtual Status Finish(Status status) noexcept = 0;
};

}  // namespace memplan
