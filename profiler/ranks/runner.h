// Calls a plan's entry points on one rank, with whole tensors.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <utility>

#include "profiler/measure/session.h"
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

  const Plan* plan_;
  Peers* peers_;
  std::unique_ptr<Session> session_;
};

// As Runner::Gather, of outputs that the rank has read already.
llvm::Expected<Outputs> GatherOutputs(const Plan& plan,
                                      const Interface& interface, Peers& peers,
                                      const Outputs& own);

}  // namespace memplan
