#include <algorithm>

#include "cli/commands.h"
#include "cli/execution.h"
#include "profiler/verify/verify.h"
#include "runtime/serve/token_inputs.h"
#include "runtime/session/runner.h"
#include "schema/support/error.h"

namespace memplan {
namespace {

// The median of `count` calls from the saved state, after one to warm up.
llvm::Expected<double> TimeCalls(Runner& runner, const Interface& interface,
                                 std::span<const Array> inputs, int64_t lane,
                                 int64_t count) {
  std::vector<double> seconds;
  for (int64_t call = 0; call <= count; ++call) {
    MEMPLAN_RETURN_IF_ERROR(runner.session().ResetState());
    MEMPLAN_RETURN_IF_ERROR(runner.Call(interface, inputs, lane));
    if (call > 0) seconds.push_back(runner.seconds());
  }
  std::ranges::sort(seconds);
  return (seconds[(count - 1) / 2] + seconds[count / 2]) / 2;
}

}  // namespace

llvm::Error RunCommand(const Flags& flags, Execution& execution,
                       Report& report) {
  MEMPLAN_ASSIGN_OR_RETURN(
      const int64_t repeats,
      ParseCountFromOne("--repeat", flags.repeat.value_or("1")));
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
  const int64_t lane = execution.options.lane;
  const auto run = [&](Engine& engine) -> llvm::Error {
    MEMPLAN_ASSIGN_OR_RETURN(outputs, engine.Call(interface, *inputs, lane));
    if (!flags.repeat) return llvm::Error::success();
    const auto time = [&](Runner& runner) {
      return TimeCalls(runner, interface, *inputs, lane, repeats);
    };
    MEMPLAN_ASSIGN_OR_RETURN(const double seconds,
                             engine.Compute<double>(time));
    report.json["run_seconds"] = seconds;
    report.text += Format("A call takes {0:F3} ms, the median of {1:N}.\n",
                          1000 * seconds, repeats);
    return llvm::Error::success();
  };
  MEMPLAN_RETURN_IF_ERROR(WithEngine(execution, run));
  if (!execution.ranks.has_rank_zero()) return llvm::Error::success();
  return WriteOutputs(execution, interface, outputs, *flags.output_dir, report);
}

}  // namespace memplan
