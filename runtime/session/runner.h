// Calls a plan's entry points with whole tensors, whichever ranks hold their
// parts.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "runtime/session/interface.h"
#include "runtime/session/local_ranks.h"
#include "runtime/session/session.h"
#include "schema/support/error.h"

namespace memplan {

// `options` as they hold for the job, with the whole of the weights' data,
// narrowed to the rank of `peers`.
SessionOptions OptionsOfRank(const Plan& plan, SessionOptions options,
                             Peers& peers);

// Every rank calls it. Rank 0 gets the whole outputs, and the others none.
// `read_part` gives this rank's part by the index of its port.
llvm::Expected<Outputs> GatherOutputs(
    const Plan& plan, const Interface& interface, Peers& peers,
    llvm::function_ref<llvm::Expected<Array>(uint32_t)> read_part);

// One rank. Every rank of the job makes the same calls in the same order, and
// the state lasts from one to the next. Borrows the peers.
class Runner {
 public:
  // Sets the rank's inputs and runs the session, watching it as it likes.
  using Instrument =
      std::function<llvm::Error(Session&, std::span<const Array>)>;

  Runner(Peers& peers, std::unique_ptr<Session> session)
      : peers_(&peers), session_(std::move(session)) {}

  // Returns when this rank's steps are done, which may be long before others'.
  llvm::Error Call(const Interface& interface, std::span<const Array> inputs,
                   int64_t lane = 0, RowScalars row = {});

  // Every rank calls it. Rank 0 gets the last call's whole outputs.
  llvm::Expected<Outputs> Gather(const Interface& interface);

  // How long the last call's steps took.
  double seconds() const { return seconds_; }

  // Later calls go through it.
  void set_instrument(Instrument instrument) {
    instrument_ = std::move(instrument);
  }

  Peers& peers() const { return *peers_; }
  Session& session() const { return *session_; }

  // Sends one of the last call's outputs to every rank, without waiting. Each
  // receives what was shared when it likes, but in the same order, and before
  // it next gathers outputs.
  llvm::Error Share(const WholePort& output);
  llvm::Expected<Array> Receive(const Interface& interface,
                                const WholePort& output);

 private:
  Peers* peers_;
  std::unique_ptr<Session> session_;
  Instrument instrument_;
  double seconds_ = 0;
};

// A runner for each rank of this process. Every process of the job makes the
// same calls in the same order. Borrows the plan and the ranks.
class Engine {
 public:
  // `options` are the job's. Takes all the memory that the plan needs.
  static llvm::Expected<Engine> Load(const Plan& plan,
                                     const SessionOptions& options,
                                     LocalRanks& ranks);

  LocalRanks& ranks() const { return *ranks_; }
  // Of the first rank here.
  Session& session() const { return runners_[0]->session(); }

  // As LocalRanks::OnEachRank.
  llvm::Error OnEachRank(llvm::function_ref<llvm::Error(Runner&)> work);

  // The same, giving the result of the first rank here.
  template <typename Result>
  llvm::Expected<Result> Compute(
      llvm::function_ref<llvm::Expected<Result>(Runner&)> work) {
    Result first{};
    MEMPLAN_RETURN_IF_ERROR(OnEachRank([&](Runner& runner) -> llvm::Error {
      MEMPLAN_ASSIGN_OR_RETURN(Result result, work(runner));
      if (&runner == &*runners_[0]) first = std::move(result);
      return llvm::Error::success();
    }));
    return first;
  }

  // Only the process with rank 0 gets the outputs.
  llvm::Expected<Outputs> Call(const Interface& interface,
                               std::span<const Array> inputs, int64_t lane = 0);

  // To what the model was saved with.
  llvm::Error ResetState();

 private:
  explicit Engine(LocalRanks& ranks)
      : ranks_(&ranks), runners_(ranks.numbers().size()) {}

  std::optional<Runner>& RunnerOf(const Peers& peers) {
    return runners_[peers.rank() - ranks_->numbers()[0]];
  }

  LocalRanks* ranks_;
  std::vector<std::optional<Runner>> runners_;
};

}  // namespace memplan
