#include "cli/usage.h"

#include <algorithm>
#include <optional>

#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringRef.h"
#include "llvm/Support/Path.h"
#include "schema/support/error.h"

namespace memplan {
namespace {

std::vector<std::string> CommandNames(
    const std::vector<CommandWords>& commands) {
  std::vector<std::string> names;
  names.reserve(commands.size());
  for (const CommandWords& command : commands) names.push_back(command.name);
  return names;
}

std::string JoinInProse(const std::vector<std::string>& words,
                        const char* conjunction) {
  if (words.size() == 1) return words[0];
  return llvm::join(words.begin(), words.end() - 1, ", ") + conjunction +
         words.back();
}

// The word that `typed` is a slip of the fingers from, or else a part of.
std::optional<std::string> LikelyMeant(const std::string& typed,
                                       const std::vector<std::string>& words) {
  const std::string bare = llvm::StringRef(typed).ltrim('-').lower();
  // Two edits undo a swap of letters, but would turn any short word into any.
  unsigned fewest_edits = bare.size() < 4 ? 2 : 3;
  std::optional<std::string> nearest;
  for (const std::string& word : words) {
    const llvm::StringRef known = llvm::StringRef(word).ltrim('-');
    const unsigned edits = std::is_permutation(known.begin(), known.end(),
                                               bare.begin(), bare.end())
                               ? 1
                               : known.edit_distance(bare);
    if (edits < fewest_edits) {
      fewest_edits = edits;
      nearest = word;
    }
  }
  if (nearest || bare.size() < 3) return nearest;
  for (const std::string& word : words) {
    if (llvm::StringRef(word).contains(bare)) return word;
  }
  return std::nullopt;
}

// The path with each run of digits as one '0'.
std::string WithoutNumbers(const std::string& path) {
  std::string pattern;
  for (const char c : path) {
    if (!llvm::isDigit(c)) {
      pattern += c;
    } else if (!pattern.ends_with('0')) {
      pattern += '0';
    }
  }
  return pattern;
}

}  // namespace

std::string ListCommands(const std::vector<CommandWords>& commands) {
  return JoinInProse(CommandNames(commands), " or ");
}

std::string ExplainUnknownCommand(const std::vector<CommandWords>& commands,
                                  const std::string& word) {
  if (word.starts_with('-')) {
    return Format("name a command before {0}: {1}", word,
                  ListCommands(commands));
  }
  const std::string unknown = Format("'{0}' is not a command", word);
  if (llvm::sys::path::has_extension(word)) {
    return Format("{0}; to explain its memory, try `memplan inspect {1}`",
                  unknown, word);
  }
  std::vector<std::string> words = CommandNames(commands);
  words.insert(words.end(), {"--help", "--version"});
  if (const auto meant = LikelyMeant(word, words)) {
    return Format("{0}; did you mean `memplan {1}`?", unknown, *meant);
  }
  return Format("{0}; choose {1}", unknown, ListCommands(commands));
}

std::string ExplainUnknownArgument(const std::vector<CommandWords>& commands,
                                   const std::string& command,
                                   const std::string& word) {
  if (!word.starts_with('-')) {
    return Format("'{0}' is one argument too many for `{1}`", word, command);
  }
  const std::string flag = word.substr(0, word.find('='));
  std::vector<std::string> others;
  std::optional<std::string> meant;
  for (const CommandWords& each : commands) {
    if (each.name == command) {
      meant = LikelyMeant(flag, each.flags);
    } else if (llvm::is_contained(each.flags, flag)) {
      others.push_back(each.name);
    }
  }
  std::string text = Format("`{0}` has no flag {1}", command, flag);
  if (!others.empty()) text += ", which is for " + JoinInProse(others, " and ");
  if (meant) text += Format("; did you mean {0}?", *meant);
  return text;
}

std::vector<std::string> UndoWildcardOrder(std::vector<std::string> paths) {
  const bool one_pattern = std::ranges::all_of(paths, [&](const auto& path) {
    return WithoutNumbers(path) == WithoutNumbers(paths[0]);
  });
  // Most locales skip punctuation when they sort; C does not.
  const auto letters_and_digits = [](std::string path) {
    std::erase_if(path, [](char c) { return !llvm::isAlnum(c); });
    return path;
  };
  if (one_pattern && (std::ranges::is_sorted(paths) ||
                      std::ranges::is_sorted(paths, {}, letters_and_digits))) {
    std::ranges::stable_sort(paths, [](llvm::StringRef a, llvm::StringRef b) {
      return a.compare_numeric(b) < 0;
    });
  }
  return paths;
}

}  // namespace memplan
