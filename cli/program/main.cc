#include <csignal>
#include <string>
#include <vector>

#include "cli/outcome.h"
#include "cli/program/cut_files.h"
#include "cli/program/terminal.h"
#include "llvm/ADT/STLExtras.h"

namespace memplan {
namespace {

int Main(const std::vector<std::string>& arguments) {
  // Exceeding a file size limit is then an error that we can report.
  std::signal(SIGXFSZ, SIG_IGN);
  // From the raw arguments, so that it holds when they do not parse.
  const bool json = llvm::is_contained(arguments, "--json");
  ExitWhenAFileIsCut(json);
  SearchWatch watch;
  Outcome outcome = RunCommandLine(arguments, {.observer = &watch,
                                               .colour = WantsColour(),
                                               .may_run_plans = true,
                                               .remarks = &llvm::errs()});

  const bool prints = !outcome.report.only_errors;
  if (prints && json) {
    PrintJson(outcome, llvm::outs());
  } else if (prints) {
    llvm::outs() << outcome.report.text;
  }
  llvm::outs().flush();
  for (const std::string& objection : outcome.report.objections) {
    llvm::errs() << "memplan: " << objection << '\n';
  }
  if (const std::error_code code = llvm::outs().error()) {
    llvm::outs().clear_error();
    llvm::errs() << "memplan: cannot write the report: " << code.message()
                 << '\n';
    return kEnvironment;
  }
  return outcome.status;
}

}  // namespace
}  // namespace memplan

// NOLINTNEXTLINE(bugprone-exception-escape): anything else thrown is a bug.
int main(int argc, char** argv) {
  return memplan::Main({argv + 1, argv + argc});
}
