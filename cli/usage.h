// What to say about a word that the command line's grammar does not know.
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

}  // namespace memplan
