#include "cli/arguments.h"

#include <algorithm>

#include "llvm/ADT/StringExtras.h"
#include "planner/driver/formats.h"
#include "runtime/session/names.h"
#include "schema/error.h"

namespace memplan {
namespace {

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

llvm::Expected<std::vector<InputFile>> OpenAll(
    const std::vector<std::string>& paths) {
  std::vector<InputFile> files;
  for (const std::string& path : paths) {
    MEMPLAN_ASSIGN_OR_RETURN(files.emplace_back(), InputFile::Open(path));
  }
  return files;
}

llvm::Expected<std::vector<std::string>> SourcePaths(
    std::span<const InputFile> inputs) {
  std::vector<std::string> paths;
  for (const InputFile& input : inputs) {
    paths.push_back(input.path());
    MEMPLAN_ASSIGN_OR_RETURN(const InputFormat* format, FormatOf(input));
    if (format->side_files == nullptr) continue;
    MEMPLAN_ASSIGN_OR_RETURN(const auto data, format->side_files(input));
    llvm::append_range(paths, data);
  }
  return paths;
}

llvm::Expected<Plan> LoadPlan(const InputFile& file) {
  Plan plan;
  MEMPLAN_RETURN_IF_ERROR(
      WithContext(file.path(), ToError(Plan::Load(file.bytes(), plan))));
  return plan;
}

}  // namespace memplan
