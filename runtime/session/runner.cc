#include "runtime/session/runner.h"

#include <algorithm>

#include "runtime/comm/clock.h"
#include "runtime/session/port_part.h"

namespace memplan {
namespace {

// The index of the rank's port, if the rank is the one to send that part.
std::optional<uint32_t> PartToSend(const WholePort& output, uint32_t rank) {
  const auto holder =
      std::ranges::lower_bound(output.holders, rank, {}, &RankPort::rank);
  if (holder == output.holders.end() || holder->rank != rank) {
    return std::nullopt;
  }
  return holder->index;
}

llvm::Expected<Array> JoinParts(const Plan& plan, const Interface& interface,
                                const WholePort& output, Peers& peers) {
  Array whole = ZerosFor(output);
  for (const RankPort& holder : output.holders) {
    const PortPart part(plan, holder.rank, interface.entry_points[holder.rank],
                        PortSide::kOutput, holder.index);
    MEMPLAN_ASSIGN_OR_RETURN(const auto bytes,
                             peers.Collect(holder.rank, Channel::kOutputs));
    if (std::ssize(bytes) != part.size_bytes()) {
      return BadInput(
          "rank {0} sent {1} bytes of '{2}', not {3}; give every rank the same "
          "flags",
          holder.rank, bytes.size(), output.name, part.size_bytes());
    }
    part.Paste(bytes, whole);
  }
  return whole;
}

}  // namespace

SessionOptions OptionsOfRank(const Plan& plan, SessionOptions options,
                             Peers& peers) {
  options.rank = peers.rank();
  options.weights = plan.WeightsOf(peers.rank(), options.weights);
  if (plan.rank_count() > 1 || !plan.ProgramOfRank(0).communicators.empty()) {
    options.peers = &peers;
  }
  return options;
}

llvm::Expected<Outputs> GatherOutputs(
    const Plan& plan, const Interface& interface, Peers& peers,
    llvm::function_ref<llvm::Expected<Array>(uint32_t)> read_part) {
  Outputs wholes;
  for (const WholePort& output : interface.outputs) {
    if (peers.rank() == 0) wholes.emplace_back();
    if (output.absent) continue;
    if (const auto index = PartToSend(output, peers.rank())) {
      MEMPLAN_ASSIGN_OR_RETURN(const Array part, read_part(*index));
      MEMPLAN_RETURN_IF_ERROR(peers.Post(0, Channel::kOutputs, part.bytes));
    }
    if (peers.rank() != 0) continue;
    MEMPLAN_ASSIGN_OR_RETURN(wholes.back(),
                             JoinParts(plan, interface, output, peers));
  }
  return wholes;
}

llvm::Error Runner::Call(const Interface& interface,
                         std::span<const Array> inputs, int64_t lane,
                         RowScalars row) {
  Session& session = *session_;
  const uint32_t rank = peers_->rank();
  MEMPLAN_ASSIGN_OR_RETURN(const auto parts,
                           CutInputs(session.plan(), interface, rank, inputs));
  MEMPLAN_RETURN_IF_ERROR(
      session.Select(interface.entry_points[rank], lane, row));
  if (!instrument_) MEMPLAN_RETURN_IF_ERROR(session.SetInputs(parts));
  const double start = comm::NowSeconds();
  llvm::Error outcome = instrument_ ? instrument_(session, parts)
                                    : ToError(session.Run(), &session.names());
  seconds_ = comm::NowSeconds() - start;
  const auto& check_weights = session.options().check_weights;
  if (outcome || !check_weights) return outcome;
  return check_weights();
}

llvm::Expected<Outputs> Runner::Gather(const Interface& interface) {
  return GatherOutputs(
      session_->plan(), interface, *peers_, [&](uint32_t port) {
        return session_->ReadPort(*session_->entry().outputs()->Get(port));
      });
}

llvm::Error Runner::Share(const WholePort& output) {
  const auto index = PartToSend(output, peers_->rank());
  if (!index) return llvm::Error::success();
  MEMPLAN_ASSIGN_OR_RETURN(
      const Array part,
      session_->ReadPort(*session_->entry().outputs()->Get(*index)));
  for (uint32_t to = 0; to < peers_->rank_count(); ++to) {
    MEMPLAN_RETURN_IF_ERROR(peers_->Post(to, Channel::kOutputs, part.bytes));
  }
  return llvm::Error::success();
}

llvm::Expected<Array> Runner::Receive(const Interface& interface,
                                      const WholePort& output) {
  return JoinParts(session_->plan(), interface, output, *peers_);
}

llvm::Expected<Engine> Engine::Load(const Plan& plan,
                                    const SessionOptions& options,
                                    LocalRanks& ranks) {
  Engine engine(ranks);
  MEMPLAN_RETURN_IF_ERROR(ranks.OnEachRank([&](Peers& peers) -> llvm::Error {
    MEMPLAN_ASSIGN_OR_RETURN(
        auto session, Session::Load(plan, OptionsOfRank(plan, options, peers)));
    return engine.RunnerOf(peers)
        .emplace(peers, std::move(session))
        .session()
        .Connect();
  }));
  return engine;
}

llvm::Error Engine::OnEachRank(llvm::function_ref<llvm::Error(Runner&)> work) {
  return ranks_->OnEachRank(
      [&](Peers& peers) { return work(*RunnerOf(peers)); });
}

llvm::Expected<Outputs> Engine::Call(const Interface& interface,
                                     std::span<const Array> inputs,
                                     int64_t lane) {
  return Compute<Outputs>([&](Runner& runner) -> llvm::Expected<Outputs> {
    MEMPLAN_RETURN_IF_ERROR(runner.Call(interface, inputs, lane));
    return runner.Gather(interface);
  });
}

llvm::Error Engine::ResetState() {
  return OnEachRank(
      [](Runner& runner) { return runner.session().ResetState(); });
}

}  // namespace memplan
