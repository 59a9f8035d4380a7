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

llvm::Error RunEntryPoint(const Flags& flags, Execution& execution,
                          Report& report) {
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
    return llvm::Error::success();
  };
  MEMPLAN_RETURN_IF_ERROR(
      WithContext(flags.files[0], execution.team.OnEachRank(run)));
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
