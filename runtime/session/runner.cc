#include "profiler/ranks/runner.h"

#include <algorithm>

#include "profiler/measure/port_part.h"
#include "profiler/measure/reaper.h"
#include "profiler/measure/step_timer.h"
#include "schema/error.h"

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

llvm::Expected<Runner> Runner::Load(const Plan& plan,
                                    const SessionOptions& options,
                                    Peers& peers) {
  MEMPLAN_ASSIGN_OR_RETURN(
      auto session, Session::Load(plan, OptionsOfRank(plan, options, peers)));
  MEMPLAN_RETURN_IF_ERROR(session->Connect());
  return Runner(plan, peers, std::move(session));
}

llvm::Error Runner::Prepare(const Interface& interface,
                            std::span<const Array> inputs, int64_t lane) {
  const uint32_t rank = peers_->rank();
  MEMPLAN_ASSIGN_OR_RETURN(const auto parts,
                           CutInputs(*plan_, interface, rank, inputs));
  MEMPLAN_RETURN_IF_ERROR(session_->Select(interface.entry_points[rank], lane));
  if (observed_.contains(interface.entry_points[rank])) {
    for (const std::span<std::byte> pool : session_->pools()) {
      MEMPLAN_RETURN_IF_ERROR(ToError(session_->device().Fill(pool, kPoison)));
    }
  }
  return session_->SetInputs(parts);
}

llvm::Error Runner::Call(const Interface& interface,
                         std::span<const Array> inputs, int64_t lane) {
  MEMPLAN_RETURN_IF_ERROR(Prepare(interface, inputs, lane));
  const auto values = observed_.find(session_->options().entry_point);
  std::optional<Reaper> poisoner;
  if (values != observed_.end())
    poisoner.emplace(Poisoner(*session_, values->second));
  const Stopwatch watch;
  const Status status = session_->Run(poisoner ? &*poisoner : nullptr);
  seconds_ = watch.seconds();
  if (const auto& check = session_->options().check_weights) {
    MEMPLAN_RETURN_IF_ERROR(check());
  }
  return ToError(status, &session_->names());
}

llvm::Error Runner::StartPoisoning(const Interface& interface,
                                   std::span<const Array> inputs) {
  MEMPLAN_RETURN_IF_ERROR(Prepare(interface, inputs, 0));
  Findings findings;
  Tracer tracer(*session_, findings);
  MEMPLAN_RETURN_IF_ERROR(ToError(session_->Run(&tracer), &session_->names()));
  observed_[session_->options().entry_point] = tracer.Finish();
  if (findings.messages().empty()) return session_->ResetState();
  return BadInput("the plan is at fault: {0}", findings.messages()[0]);
}

llvm::Expected<Outputs> Runner::Gather(const Interface& interface) {
  Outputs own(session_->entry().outputs()->size());
  for (const WholePort& output : interface.outputs) {
    if (const auto index = PartToSend(output, peers_->rank())) {
      MEMPLAN_ASSIGN_OR_RETURN(own[*index], session_->ReadOutput(*index));
    }
  }
  return GatherOutputs(*plan_, interface, *peers_, own);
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
  return JoinParts(*plan_, interface, output, *peers_);
}

llvm::Error AgreeWithFirstRank(uint64_t digest, const char* what,
                               Peers& peers) {
  const auto own = static_cast<int64_t>(digest);
  MEMPLAN_ASSIGN_OR_RETURN(const int64_t first,
                           peers.Sum(peers.rank() == 0 ? own : 0));
  if (own == first) return llvm::Error::success();
  return BadInput(
      "its {0} differ from rank 0's; give every process the same flags and "
      "files",
      what);
}

llvm::Expected<Outputs> GatherOutputs(const Plan& plan,
                                      const Interface& interface, Peers& peers,
                                      const Outputs& own) {
  Outputs wholes;
  for (const WholePort& output : interface.outputs) {
    const auto index = PartToSend(output, peers.rank());
    if (index && own[*index]) {
      MEMPLAN_RETURN_IF_ERROR(
          peers.Post(0, Channel::kOutputs, own[*index]->bytes));
    }
    if (peers.rank() != 0) continue;
    wholes.emplace_back();
    if (output.absent) continue;
    MEMPLAN_ASSIGN_OR_RETURN(wholes.back(),
                             JoinParts(plan, interface, output, peers));
  }
  return wholes;
}

}  // namespace memplan
