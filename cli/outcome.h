// How a command ends, whoever called it.
#pragma once

#include <span>
#include <string>

#include "cli/commands.h"

namespace memplan {

enum ExitStatus { kYes = 0, kNo = 1, kBadInput = 2, kEnvironment = 3 };

struct Outcome {
  ExitStatus status = kYes;
  // After an error, that is its only objection.
  Report report;
};

Outcome RunCommandLine(std::span<const std::string> arguments,
                       const Caller& caller);

// What --json prints. Uses up the report's JSON.
void PrintJson(Outcome& outcome, llvm::raw_ostream& out);

}  // namespace memplan
