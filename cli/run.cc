#include "cli/commands.h"
#include "cli/execution.h"
#include "cli/reporting.h"
#include "profiler/verify/verify.h"
#include "schema/error.h"

namespace memplan {

llvm::Error RunCommand(const Flags& flags, Report& report) {
  MEMPLAN_ASSIGN_OR_RETURN(const Execution execution,
                           LoadExecution(flags, report));
  if (ReportFindings(flags.files[0], Verify(execution.plan), report)) {
    return llvm::Error::success();
  }
  MEMPLAN_ASSIGN_OR_RETURN(const auto session,
                           Session::Load(execution.plan, execution.options));
  MEMPLAN_RETURN_IF_ERROR(session->SetInputs(execution.inputs));
  MEMPLAN_RETURN_IF_ERROR(
      WithContext(flags.files[0], ToError(session->Run(), &session->names())));
  MEMPLAN_ASSIGN_OR_RETURN(const Outputs outputs, session->ReadOutputs());
  return WriteOutputs(execution, outputs, *flags.output_dir, report);
}

}  // namespace memplan
