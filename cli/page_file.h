// --html, which `inspect` and `profile` share.
#pragma once

#include "cli/commands.h"
#include "cli/output_files.h"
#include "profiler/html/page.h"

namespace memplan {

// Adds the page to `files` if the flags ask for one, titled after the input.
llvm::Error StagePage(const Flags& flags, const Plan& plan, PageOptions options,
                      OutputFiles& files, Report& report);

}  // namespace memplan
