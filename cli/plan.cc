#include <algorithm>

#include "cli/commands.h"
#include "cli/output_files.h"
#include "planner/emit/c_firmware.h"
#include "planner/emit/c_header.h"
#include "planner/import/list/buffer_list.h"
#include "profiler/report/columns.h"
#include "profiler/report/inspection.h"
#include "profiler/report/json.h"
#include "profiler/report/text.h"
#include "schema/support/error.h"
#include "schema/targets.h"

namespace memplan {
namespace {

llvm::Error WriteFiles(const Flags& flags, std::span<const InputFile> inputs,
                       const Planned& planned, uint32_t peak_rank) {
  // Finding the sources parses an ONNX model again.
  if (!flags.output && !flags.buffers && !flags.weights_out && !flags.header &&
      !flags.firmware) {
    return llvm::Error::success();
  }
  MEMPLAN_ASSIGN_OR_RETURN(const auto sources, SourcePaths(inputs));
  OutputFiles files(sources);
  const auto write = [&](const std::optional<std::string>& path,
                         OutputFiles::Writer writer) {
    return path ? files.Write(*path, writer) : llvm::Error::success();
  };
  MEMPLAN_RETURN_IF_ERROR(write(flags.output, [&](llvm::raw_ostream& out) {
    out << planned.file();
    return llvm::Error::success();
  }));
  MEMPLAN_RETURN_IF_ERROR(write(flags.buffers, [&](llvm::raw_ostream& out) {
    const ArenaLayout& layout =
        planned.layouts[planned.plan.ProgramIndex(peak_rank)];
    WriteBufferList(layout.problem.buffers, layout.placement.offsets, out,
                    layout.arena_names, layout.placement.arena_of);
    return llvm::Error::success();
  }));
  MEMPLAN_RETURN_IF_ERROR(write(flags.header, [&](llvm::raw_ostream& out) {
    return WriteCHeader(planned.plan, *flags.header, out);
  }));
  MEMPLAN_RETURN_IF_ERROR(write(flags.weights_out, [&](llvm::raw_ostream& out) {
    return planned.weights.Write(out);
  }));
  if (const auto& source = flags.firmware) {
    MEMPLAN_RETURN_IF_ERROR(files.Write(
        *source,
        [&](llvm::raw_ostream& out) {
          return WriteFirmwareSource(planned.plan, planned.weights, *source,
                                     out);
        },
        Product::kFirmware));
    const std::string header = source->substr(0, source->size() - 1) + 'h';
    MEMPLAN_RETURN_IF_ERROR(files.Write(
        header,
        [&](llvm::raw_ostream& out) {
          WriteFirmwareHeader(planned.plan, planned.port_scales, *source, out);
          return llvm::Error::success();
        },
        Product::kFirmware));
  }
  return files.Commit();
}

llvm::Error ImplyFirmware(const std::string& source, PlanOptions& options) {
  MEMPLAN_RETURN_IF_ERROR(CheckFirmwarePath(source));
  if (!options.target) options.target = fb::Target::kCortexM4;
  if (!options.runtime) options.runtime = Runtime::kMemplan;
  if (!TraitsOf(*options.target).is_firmware ||
      options.runtime != Runtime::kMemplan ||
      !options.weights_in_rom.value_or(true)) {
    return BadInput(
        "--firmware is for --runtime memplan and --target cortex-m4, with "
        "--weights-in rom; leave those flags out");
  }
  options.with_weights = true;
  return llvm::Error::success();
}

// `side` is "inputs" or "outputs".
void AddScalesJson(std::span<const std::optional<PortScale>> scales,
                   llvm::StringRef side, llvm::json::Object& json) {
  for (size_t i = 0; i < scales.size(); ++i) {
    const std::optional<PortScale>& given = scales[i];
    if (!given) continue;
    llvm::json::Object& entry =
        *json.getArray("entry_points")->front().getAsObject();
    llvm::json::Object& port = *(*entry.getArray(side))[i].getAsObject();
    port["scale"] = static_cast<double>(given->scale);
    port["zero_point"] = given->zero_point;
  }
}

}  // namespace

llvm::Error PlanCommand(const Flags& flags, Report& report) {
  PlanOptions options = ToPlanOptions(flags.planning);
  options.observer = flags.caller.observer;
  options.with_weights = flags.weights_out.has_value();
  options.estimate_smallest = options.estimate_balanced = true;
  options.every_microbatch = flags.buffers.has_value();
  if (flags.firmware && flags.header) {
    return BadInput(
        "--header is for your own kernels and --firmware for memplan's; leave "
        "one of them out");
  }
  if (flags.firmware)
    MEMPLAN_RETURN_IF_ERROR(ImplyFirmware(*flags.firmware, options));
  // The header's users run the model's own operators, with their own kernels.
  if (flags.header && options.smallest) {
    return BadInput(
        "--header describes the graph as given, which --arena-budget min would "
        "rewrite; leave one of them out");
  }
  options.for_header = flags.header.has_value();
  MEMPLAN_ASSIGN_OR_RETURN(const auto inputs, OpenAll(flags.files));
  MEMPLAN_ASSIGN_OR_RETURN(const Planned planned, PlanFiles(inputs, options));
  if (ReportFindings(inputs[0].path(), planned.findings, report)) {
    return llvm::Error::success();
  }
  if (flags.firmware && planned.plan.rank_count() > 1) {
    return BadInput("--firmware is for a plan with one rank");
  }
  const Summary summary = ReportSummary(planned.plan, report);
  AddScalesJson(planned.port_scales.inputs, "inputs", report.json);
  AddScalesJson(planned.port_scales.outputs, "outputs", report.json);
  ReportNotes(planned.notes, report);
  const RankSummary& rank = summary.peak();
  if (flags.header && summary.fits() && rank.tensor_arena_bytes &&
      rank.NeedBytes(HostFigure::kApplied) != *rank.tensor_arena_bytes) {
    ReportNotes({Format("The header is for the file as it is, with a tensor "
                        "arena of {0:N} bytes. For the size after `memplan "
                        "apply`, write the header from its output",
                        *rank.tensor_arena_bytes)},
                report);
  }
  if (!summary.fits()) {
    const auto missed =
        std::ranges::find_if_not(summary.verdicts, &Verdict::fits);
    const Peak peak = ExplainPeak(planned.plan, missed->rank);
    AddPeakJson(peak, report.json);
    llvm::raw_string_ostream text(report.text);
    if (missed->is_too_large()) PrintPeakBuffers(peak, text);
    for (const Advice& advice :
         AdviseOnSettings(planned.plan, summary.ranks[missed->rank], peak)) {
      text << WrapLines(advice.text + '\n');
    }
    return llvm::Error::success();
  }
  return WriteFiles(flags, inputs, planned, summary.peak_rank);
}

}  // namespace memplan
