// Parts of a report that several commands share.
#pragma once

#include <string>
#include <vector>

#include "cli/commands.h"
#include "cli/output_files.h"
#include "profiler/html/page.h"
#include "profiler/report/summary.h"

namespace memplan {

// The plan's options and figures, with an objection for each limit not met.
Summary ReportSummary(const Plan& plan, Report& report);

// Objects with each finding about the file at `path`. True if there was one.
bool ReportFindings(const std::string& path,
                    const std::vector<std::string>& findings, Report& report);

// The value of --rank or --lane, of which the plan has `count`.
llvm::Expected<uint32_t> ParseIndex(const char* noun, llvm::StringRef text,
                                    size_t count);

// The one that --rank names, or else the one that needs most.
llvm::Expected<uint32_t> ChooseRank(const Flags& flags, const Summary& summary);

void ReportNotes(const std::vector<std::string>& notes, Report& report);

// Adds the page to `files` if --html asks for one, titled after the input.
llvm::Error StagePage(const Flags& flags, const Plan& plan, PageOptions options,
                      OutputFiles& files, Report& report);

}  // namespace memplan
