#include "profiler/ranks/job_report.h"

#include <utility>

#include "profiler/report/columns.h"
#include "profiler/report/json.h"
#include "profiler/report/text.h"
#include "schema/error.h"

namespace memplan {
namespace {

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
