// Words on the command line that are mistyped, or in a shell's order.
#pragma once

#include <string>
#include <vector>

namespace memplan {

struct CommandWords {
  std::string name;
  // The long ones, with their dashes.
  std::vector<std::string> flags;
};

// "plan, inspect or verify".
std::string ListCommands(const std::vector<CommandWords>& commands);

// For a word in the place of the command.
std::string ExplainUnknownCommand(const std::vector<CommandWords>& commands,
                                  const std::string& word);

// For a flag that `command` lacks, or an argument too many.
std::string ExplainUnknownArgument(const std::vector<CommandWords>& commands,
                                   const std::string& command,
                                   const std::string& word);

// For one run of arguments. A shell's wildcard puts rank10 before rank2. Paths
// in that order which differ only in their numbers are put in the numbers'
// order; any others stay.
std::vector<std::string> UndoWildcardOrder(std::vector<std::string> paths);

}  // namespace memplan
