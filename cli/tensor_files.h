// The .npy files that `run` and `profile` read and write.
#pragma once

#include <string>
#include <vector>

#include "cli/execution.h"

namespace memplan {

llvm::Error MakeOutputFolder(const std::string& folder);

// One for each of the interface's inputs. Those of separate ranks that are in
// other processes stay empty.
llvm::Expected<std::vector<Array>> LoadInputs(const Flags& flags,
                                              const Interface& interface,
                                              Execution& execution);

// Writes output_N.npy for each output but None, in rank_R/ if the ranks are
// separate.
llvm::Error WriteOutputs(const Execution& execution, const Interface& interface,
                         const Outputs& outputs, const std::string& folder,
                         Report& report);

}  // namespace memplan
