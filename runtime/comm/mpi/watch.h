// Finds the rank that holds a job up, and spreads the news.
//
// A rank that has waited a while asks its partners how they are. They answer
// between steps and from inside their own waits, so only one that is dead,
// stopped or stuck stays silent, and only those that wait for it directly run
// out of time. They then tell everybody.
#pragma once

#include <mpi.h>

#include <cstdint>
#include <memory>
#include <vector>

#include "runtime/comm/process_world.h"

namespace memplan::comm {

// After a failure it calls MPI no more, and neither may its users: requests
// that are left over name memory that may be gone.
class MpiWatch final : public Watch {
 public:
  MpiWatch(MPI_Comm all, double timeout_seconds);

  MPI_Comm all() const { return all_; }
  uint32_t rank() const { return rank_; }
  uint32_t size() const { return static_cast<uint32_t>(peers_.size()); }
  Status status() const {
    return failed_ ? fate_.diagnostic.status() : Status{};
  }

  Status Pulse() override;
  Status CallRoll(std::span<const uint32_t> partners) override;
  Status Fail(const Diagnostic& diagnostic) override;

  // Fails the job if a call that concerns `peer` has failed.
  Status Check(int result, uint32_t peer);

  // Before MPI is finalised.
  void Close();

 private:
  struct Signal {
    enum class Kind : uint8_t { kQuestion, kAnswer, kDiagnostic };
    Kind kind = Kind::kQuestion;
    // Since the sender, or any rank that it waits for, last worked.
    double idle_seconds = 0;
    Diagnostic diagnostic;
  };

  struct Peer {
    // A peer has one question open at most, so one answer is on its way.
    Signal answer;
    bool asked = false;
    double heard_at = 0;
    double worked_at = 0;
    MPI_Request diagnostic = MPI_REQUEST_NULL;
  };

  Status AwaitPoll(std::span<const uint32_t> partners,
                   const std::function<Status(bool&)>& poll) override;
  // Asks the partners again, and judges by their earlier answers.
  Status Review(std::span<const uint32_t> partners, double since,
                double& worked_at);
  void Listen(double idle_seconds);
  void ExpectSignal();
  void Send(const Signal& signal, uint32_t peer);

  MPI_Comm all_;
  double timeout_seconds_;
  uint32_t rank_ = 0;
  std::vector<Peer> peers_;
  Signal question_;
  Signal incoming_;
  MPI_Request listening_ = MPI_REQUEST_NULL;
  double pulsed_at_ = 0;
  bool failed_ = false;
  Signal fate_;
};

// For operands in the host's memory. Borrows everything.
std::unique_ptr<Transport> MakeMpiTransport(const Plan& plan, Backend& backend,
                                            MpiWatch& watch);

}  // namespace memplan::comm
