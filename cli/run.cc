#include <algorithm>
#include <utility>

#include "cli/commands.h"
#include "cli/reporting.h"
#include "cli/tensor_files.h"
#include "profiler/ranks/runner.h"
#include "profiler/ranks/token_inputs.h"
#include "profiler/verify/verify.h"
#include "schema/error.h"

namespace memplan {
namespace {

// The median of `count` calls from the saved state, after one to warm up.
llvm::Expected<double> TimeCalls(Runner& runner, const Interface& interface,
                                 std::span<const Array> inputs, int64_t lane,
                                 int64_t count) {
  std::vector<double> seconds;
  for (int64_t call = 0; call <= count; ++call) {
    MEMPLAN_RETURN_IF_ERROR(runner.ResetState());
    MEMPLAN_RETURN_IF_ERROR(runner.Call(interface, inputs, lane));
    if (call > 0) seconds.push_back(runner.seconds());
  }
  std::ranges::sort(seconds);
  return (seconds[(count - 1) / 2] + seconds[count / 2]) / 2;
}

llvm::Error RunEntryPoint(const Flags& flags, Execution& execution,
                          Report& report) {
  uint32_t repeats = 0;
  if (flags.repeat &&
      (llvm::StringRef(*flags.repeat).trim().getAsInteger(10, repeats) ||
       repeats < 1)) {
    return BadInput("--repeat '{0}' is not a number from 1 up", *flags.repeat);
  }
  MEMPLAN_ASSIGN_OR_RETURN(const Interface interface,
                           ChooseEntryPoint(flags, execution, report));
  MEMPLAN_RETURN_IF_ERROR(LoadWeights(flags, execution));
  auto inputs = LoadInputs(flags, interface, execution);
  if (!inputs) {
    if (!IsTrainPlan(execution.plan)) return inputs.takeError();
    return BadInput(
        "{0}; `memplan train` takes token ids alone, and keeps the updated "
        "weights",
        llvm::toString(inputs.takeError()));
  }
  if (ReportFindings(flags.files[0], Verify(execution.plan), report)) {
    return llvm::Error::success();
  }
  Outputs outputs;
  const auto run = [&](Peers& peers) -> llvm::Error {
    MEMPLAN_ASSIGN_OR_RETURN(
        Runner runner, Runner::Load(execution.plan, execution.options, peers));
    MEMPLAN_RETURN_IF_ERROR(
        runner.Call(interface, *inputs, execution.options.lane));
    MEMPLAN_ASSIGN_OR_RETURN(Outputs gathered, runner.Gather(interface));
    if (peers.rank() == 0) outputs = std::move(gathered);
    if (repeats == 0) return llvm::Error::success();
    MEMPLAN_ASSIGN_OR_RETURN(
        const double seconds,
        TimeCalls(runner, interface, *inputs, execution.options.lane, repeats));
    if (peers.rank() != 0) return llvm::Error::success();
    report.json["run_seconds"] = seconds;
    report.text += Format("A call takes {0:F3} ms, the median of {1:N}.\n",
                          1000 * seconds, repeats);
    return llvm::Error::success();
  };
  MEMPLAN_RETURN_IF_ERROR(
      WithContext(flags.files[0], RunRanks(execution, run)));
  if (!execution.team.leads()) return llvm::Error::success();
  return WriteOutputs(execution, interface, outputs, *flags.output_dir, report);
}

}  // namespace

llvm::Error RunCommand(const Flags& flags, Report& report) {
  return WithExecution(flags, report, [&](Execution& execution) {
    return RunEntryPoint(flags, execution, report);
  });
}

}  // namespace memplan
