#include "profiler/ranks/job_profile.h"

#include <algorithm>
#include <cstddef>
#include <type_traits>
#include <utility>

#include "profiler/report/columns.h"
#include "profiler/report/json.h"
#include "profiler/report/text.h"
#include "profiler/verify/findings.h"
#include "runtime/session/runner.h"
#include "schema/support/error.h"

namespace memplan {
namespace {

// Values as bytes, from one process of a job to another. It writes or reads, so
// that one list of a type's fields serves both ways.
class Message {
 public:
  // To write.
  Message() = default;
  // To read. Values beyond the end stay as they are.
  explicit Message(std::vector<std::byte> bytes)
      : bytes_(std::move(bytes)), reading_(true) {}

  std::span<const std::byte> bytes() const { return bytes_; }

  template <typename... Values>
  void Carry(Values&... values) {
    (One(values), ...);
  }

 private:
  template <typename Value>
  void One(Value& value) {
    if constexpr (std::is_trivially_copyable_v<Value>) {
      Raw(std::as_writable_bytes(std::span(&value, 1)));
    } else if constexpr (requires { value.resize(0); }) {
      uint64_t size = value.size();
      One(size);
      value.resize(size);
      for (auto& element : value) One(element);
    } else {
      bool present = value.has_value();
      One(present);
      if (present) One(value ? *value : value.emplace());
    }
  }

  void One(StepTime& time) { Carry(time.step, time.op, time.seconds); }

  void One(DeviceMemory& device) {
    Carry(device.name, device.used_before_bytes, device.used_after_bytes,
          device.allocated_bytes);
  }

  void One(Profile& profile) {
    Carry(profile.completed, profile.measured_bytes,
          profile.measured_live_bytes, profile.workspace_bytes, profile.heap,
          profile.device, profile.steps_run, profile.fallback_launches,
          profile.run_seconds, profile.graph_seconds, profile.graphs,
          profile.graph_launches, profile.step_times, profile.executed,
          profile.outputs_match, profile.not_compared, profile.findings);
  }

  void Raw(std::span<std::byte> value) {
    if (!reading_) {
      bytes_.insert(bytes_.end(), value.begin(), value.end());
    } else if (value.size() <= bytes_.size() - read_) {
      std::ranges::copy(bytes().subspan(read_, value.size()), value.begin());
      read_ += value.size();
    }
  }

  std::vector<std::byte> bytes_;
  bool reading_ = false;
  size_t read_ = 0;
};

template <typename Value>
llvm::Error PostReport(Peers& peers, uint32_t to, Value& value) {
  Message message;
  message.Carry(value);
  return peers.Post(to, Channel::kReports, message.bytes());
}

template <typename Value>
llvm::Error CollectReport(Peers& peers, uint32_t from, Value& value) {
  MEMPLAN_ASSIGN_OR_RETURN(auto bytes, peers.Collect(from, Channel::kReports));
  Message message(std::move(bytes));
  message.Carry(value);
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

void AddRankProfileJson(std::span<const EntryCall> calls,
                        const RankProfile& rank, llvm::json::Object& object) {
  AddProfileJson(rank.Overall(), object);
  llvm::json::Array entries;
  for (size_t i = 0; i < calls.size(); ++i) {
    llvm::json::Object entry{{"name", calls[i].interface.name}};
    AddProfileJson(rank.calls[i], entry);
    entry.erase("step_times");
    entries.push_back(std::move(entry));
  }
  object["measured_entry_points"] = std::move(entries);
  object["fullest_entry_point"] = calls[rank.Fullest()].interface.name;
}

void PrintMeasuredRanks(const Summary& summary,
                        std::span<const EntryCall> calls, const JobProfile& job,
                        llvm::raw_ostream& out) {
  constexpr const char* kRow = "{0,6}  {1,-12}{2,12}{3,12}{4,12}{5,12}{6,11}\n";
  constexpr int kNameColumns = 12;
  out << Format(kRow, "rank", "entry point", "arena", "measured", "bound",
                "live", "ms");
  for (const RankSummary& planned : summary.ranks) {
    for (size_t i = 0; i < calls.size(); ++i) {
      const Profile& profile = job.ranks[planned.rank].calls[i];
      out << Format(
          kRow, planned.rank, ClipEnd(calls[i].interface.name, kNameColumns),
          FormatBytes(planned.arena_bytes), FormatBytes(profile.measured_bytes),
          FormatBytes(planned.lower_bound_bytes),
          FormatBytes(profile.measured_live_bytes),
          Format("{0:F3}", 1000 * profile.run_seconds));
    }
  }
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

void AddJobProfileJson(const Summary& summary, std::span<const EntryCall> calls,
                       const JobProfile& job, llvm::json::Object& report) {
  AddRankProfileJson(calls, job.ranks[summary.peak_rank], report);
  llvm::json::Array& ranks = *report.getArray("ranks");
  for (size_t i = 0; i < ranks.size(); ++i) {
    llvm::json::Object& rank = *ranks[i].getAsObject();
    AddRankProfileJson(calls, job.ranks[i], rank);
    rank.erase("step_times");
  }
}

void PrintJobProfile(const Summary& summary, std::span<const EntryCall> calls,
                     const JobProfile& job, uint32_t rank,
                     llvm::raw_ostream& out) {
  const RankProfile& measured = job.ranks[rank];
  if (job.ranks.size() > 1 || calls.size() > 1) {
    PrintMeasuredRanks(summary, calls, job, out);
    out << Format("\nRank {0}, which is fullest in {1}\n", rank,
                  calls[measured.Fullest()].interface.name);
  }
  PrintProfile(summary.ranks[rank], measured.Overall(), out);
}

}  // namespace memplan
