#include "profiler/ranks/job_profile.h"

#include <algorithm>
#include <utility>

#include "profiler/ranks/message.h"
#include "profiler/verify/findings.h"
#include "runtime/session/runner.h"
#include "schema/error.h"

namespace memplan {

// Static and not anonymous, for Message to find them by their arguments.
// NOLINTBEGIN(misc-use-anonymous-namespace)
static void Carry(Message& message, StepTime& time) {
  message(time.step, time.op, time.seconds);
}

static void Carry(Message& message, DeviceMemory& device) {
  message(device.name, device.used_before_bytes, device.used_after_bytes,
          device.allocated_bytes);
}

static void Carry(Message& message, Profile& profile) {
  message(profile.completed, profile.measured_bytes,
          profile.measured_live_bytes, profile.workspace_bytes, profile.heap,
          profile.device, profile.steps_run, profile.fallback_launches,
          profile.run_seconds, profile.graph_seconds, profile.graphs,
          profile.graph_launches, profile.step_times, profile.executed,
          profile.outputs_match, profile.not_compared, profile.findings);
}
// NOLINTEND(misc-use-anonymous-namespace)

namespace {

template <typename Value>
llvm::Error PostReport(Peers& peers, uint32_t to, Value& value) {
  Message message;
  message(value);
  return peers.Post(to, Channel::kReports, message.bytes());
}

template <typename Value>
llvm::Error CollectReport(Peers& peers, uint32_t from, Value& value) {
  MEMPLAN_ASSIGN_OR_RETURN(auto bytes, peers.Collect(from, Channel::kReports));
  Message message(std::move(bytes));
  message(value);
  return llvm::Error::success();
}

// Rank 0's part: takes every rank's profiles, and answers with all findings.
llvm::Error AssembleProfiles(std::span<const EntryCall> calls, Peers& peers,
                             std::vector<RankProfile>& ranks) {
  Findings findings;
  ranks.resize(peers.rank_count());
  for (uint32_t rank = 0; rank < peers.rank_count(); ++rank) {
    std::vector<Profile>& profiles = ranks[rank].calls;
    MEMPLAN_RETURN_IF_ERROR(CollectReport(peers, rank, profiles));
    profiles.resize(calls.size());
    for (size_t i = 0; i < calls.size(); ++i) {
      findings.set_prefix(
          (peers.rank_count() > 1 ? Format("rank {0}: ", rank) : "") +
          (calls.size() > 1 ? calls[i].interface.name + ": " : ""));
      for (const std::string& text : std::exchange(profiles[i].findings, {})) {
        findings.Add("{0}", text);
      }
    }
  }
  std::vector<std::string> messages = findings.messages();
  for (uint32_t rank = 0; rank < peers.rank_count(); ++rank) {
    MEMPLAN_RETURN_IF_ERROR(PostReport(peers, rank, messages));
  }
  return llvm::Error::success();
}

}  // namespace

size_t RankProfile::Fullest() const {
  return std::ranges::max_element(calls, {}, &Profile::measured_live_bytes) -
         calls.begin();
}

Profile RankProfile::Overall() const {
  const Profile& fullest = calls[Fullest()];
  Profile overall = fullest;
  for (const Profile& call : calls) {
    if (&call == &fullest) continue;
    overall.measured_bytes =
        std::max(overall.measured_bytes, call.measured_bytes);
    overall.outputs_match &= call.outputs_match;
    if (!call.not_compared.empty()) overall.not_compared = call.not_compared;
    if (!overall.heap || !call.heap) continue;
    overall.heap->own_allocations += call.heap->own_allocations;
    overall.heap->library_allocations += call.heap->library_allocations;
    overall.heap->library_bytes += call.heap->library_bytes;
  }
  return overall;
}

llvm::Expected<JobProfile> MeasureJob(const Plan& plan,
                                      const SessionOptions& options,
                                      std::span<const EntryCall> calls,
                                      std::span<const uint32_t> detailed_ranks,
                                      Peers& peers) {
  const uint32_t rank = peers.rank();
  SessionOptions of_rank = OptionsOfRank(plan, options, peers);
  std::vector<Profile> own;
  for (const EntryCall& call : calls) {
    of_rank.entry_point = call.interface.entry_points[rank];
    MEMPLAN_ASSIGN_OR_RETURN(
        const auto inputs, CutInputs(plan, call.interface, rank, call.inputs));
    MEMPLAN_ASSIGN_OR_RETURN(own.emplace_back(),
                             MeasurePlan(plan, of_rank, inputs));
    if (std::ranges::count(detailed_ranks, rank) == 0) {
      own.back().step_times = {};
      own.back().executed = {};
    }
  }

  JobProfile job;
  // The same on every rank, since they agreed on each run.
  const bool completed = std::ranges::all_of(own, &Profile::completed);
  if (completed) {
    const auto part = [&](uint32_t port) { return *own[0].outputs[port]; };
    MEMPLAN_ASSIGN_OR_RETURN(
        job.outputs, GatherOutputs(plan, calls[0].interface, peers, part));
  }
  MEMPLAN_RETURN_IF_ERROR(PostReport(peers, 0, own));
  if (rank == 0) {
    MEMPLAN_RETURN_IF_ERROR(AssembleProfiles(calls, peers, job.ranks));
  }
  MEMPLAN_RETURN_IF_ERROR(CollectReport(peers, 0, job.findings));
  if (!completed) job.ranks.clear();
  return job;
}

}  // namespace memplan
