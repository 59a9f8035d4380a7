// What NCCL's world needs from MPI's, which carries its ids and its failures.
#pragma once

#include <cstdint>
#include <functional>
#include <span>

#include "runtime/comm/diagnostic.h"
#include "runtime/comm/world.h"

namespace memplan::comm {

// Tags of Post that are the worlds' own.
enum OwnTag : uint32_t {
  kPlanTag = kMessageTags,
  kBarrierTag,
  kNcclIdTag,
  kSignalTag,
  // The plan's groups follow in order.
  kFirstGroupTag,
};

// Keeps a process in touch with the others of its job.
class Watch {
 public:
  virtual ~Watch() = default;

  // Answers the others' questions as a rank at work. Fails if the job has.
  virtual Status Pulse() = 0;

  // Repeats poll(done) until it is done. Fails if one of the `partners`, the
  // ranks that are awaited, does not answer within the timeout. With none, the
  // wait is for this rank's own device. Allocates nothing.
  template <typename Poll>
  Status Await(std::span<const uint32_t> partners, const Poll& poll) {
    return AwaitPoll(partners, std::cref(poll));
  }

  // Returns when each of the `partners` has answered, or fails as Await does.
  virtual Status CallRoll(std::span<const uint32_t> partners) = 0;

  // Tells the others, unless the job has failed already. Gives the job's fate.
  virtual Status Fail(const Diagnostic& diagnostic) = 0;

 private:
  virtual Status AwaitPoll(std::span<const uint32_t> partners,
                           const std::function<Status(bool&)>& poll) = 0;
};

class ProcessWorld : public World {
 public:
  virtual Watch& watch() = 0;

  // Fails if the calling thread may not use this world.
  virtual Status CheckThread() = 0;

  // Returns when every rank has called it.
  virtual Status Barrier() = 0;
};

}  // namespace memplan::comm
