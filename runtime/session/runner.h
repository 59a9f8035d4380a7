// Calls a plan's entry points on one rank, with whole tensors.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "profiler/measure/session.h"
#include "profiler/measure/tracer.h"
#include "profiler/ranks/interface.h"

namespace memplan {

// `options` as they hold for the job, with the whole of the weights' data,
// narrowed to the rank of `peers`.
SessionOptions OptionsOfRank(const Plan& plan, SessionOptions options,
                             Peers& peers);

// Every rank of the job makes the same calls in the same order. The state lasts
// from one to the next. Borrows the plan and the peers.
class Runner {
 public:
  // `options` are the job's.
  static llvm::Expected<Runner> Load(const Plan& plan,
                                     const SessionOptions& options,
                                     Peers& peers);

  // Returns when this rank's steps are done, which may be long before others'.
  llvm::Error Call(const Interface& interface, std::span<const Array> inputs,
                   int64_t lane = 0);

  // How long the last call's steps took, without writing its inputs.
  double seconds() const { return seconds_; }

  const Plan& plan() const { return *plan_; }
  const Session& session() const { return *session_; }

  llvm::Error ResetState() { return session_->ResetState(); }

  // Makes a call to see when each buffer dies, then resets the state. Later
  // calls of the entry point, which must take the same steps, overwrite the
  // arena's bytes wherever they are dead.
  llvm::Error StartPoisoning(const Interface& interface,
                             std::span<const Array> inputs);

  // The last call's outputs on rank 0, and none on the others.
  llvm::Expected<Outputs> Gather(const Interface& interface);

  // Sends one of the last call's outputs to every rank, without waiting. Each
  // receives what was shared when it likes, but in the same order, and before
  // the next Gather.
  llvm::Error Share(const WholePort& output);
  llvm::Expected<Array> Receive(const Interface& interface,
                                const WholePort& output);

 private:
  Runner(const Plan& plan, Peers& peers, std::unique_ptr<Session> session)
      : plan_(&plan), peers_(&peers), session_(std::move(session)) {}

  llvm::Error Prepare(const Interface& interface, std::span<const Array> inputs,
                      int64_t lane);

  const Plan* plan_;
  Peers* peers_;
  std::unique_ptr<Session> session_;
  // For each entry point that is poisoned.
  std::map<uint32_t, std::vector<ObservedValue>> observed_;
  double seconds_ = 0;
};

// Every rank calls it. Fails where the digest is not rank 0's; `what` says
// what it is of.
llvm::Error AgreeWithFirstRank(uint64_t digest, const char* what, Peers& peers);

// As Runner::Gather, of outputs that the rank has read already.
llvm::Expected<Outputs> GatherOutputs(const Plan& plan,
                                      const Interface& interface, Peers& peers,
                                      const Outputs& own);

}  // namespace memplan
