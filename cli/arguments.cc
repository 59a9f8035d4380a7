#include "cli/arguments.h"

#include <algorithm>
#include <utility>

#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringSwitch.h"
#include "planner/driver/formats.h"
#include "runtime/session/names.h"
#include "schema/error.h"
#include "schema/limits.h"
#include "schema/targets.h"

namespace memplan {
namespace {

llvm::Expected<int64_t> UnitBytes(const char* flag, llvm::StringRef text,
                                  llvm::StringRef number,
                                  llvm::StringRef unit) {
  const std::string lower = unit.lower();
  if (lower.empty() || lower == "b") return 1;
  const size_t power = llvm::StringRef("kmgt").find(lower[0]);
  if (power != llvm::StringRef::npos) {
    const std::string rest = lower.substr(1);
    if (rest.empty()) {
      return BadInput("{0} {1} is ambiguous: write {2}{3}iB or {2}{3}B", flag,
                      text, number, llvm::toUpper(lower[0]));
    }
    int64_t bytes = 1;
    for (size_t i = 0; i <= power; ++i) bytes *= rest == "b" ? 1000 : 1024;
    if (rest == "b" || rest == "ib") return bytes;
  }
  return BadInput("{0} '{1}' is not a size such as 4096, 256MiB or 1.5GB", flag,
                  text);
}

llvm::Expected<DimBinding> ParseDim(llvm::StringRef text) {
  const auto [name, digits] = text.rsplit('=');
  int64_t value = 0;
  if (name.trim().empty() || digits.trim().getAsInteger(10, value) ||
      value < 0) {
    return BadInput("--dim '{0}' is not NAME=N, such as batch=8 or x.0=8",
                    text);
  }
  return DimBinding{name.trim().str(), value};
}

llvm::Expected<Pool> ParsePool(llvm::StringRef text) {
  const auto [name, size] = text.split('=');
  Pool pool{name.trim().str()};
  if (text.contains('=')) {
    MEMPLAN_ASSIGN_OR_RETURN(pool.capacity_bytes, ParseSize("--pool", size));
  }
  return pool;
}

llvm::Expected<InputRule> ParseInputRule(llvm::StringRef text) {
  const bool named = text.contains('=');
  const auto [name, word] =
      named ? text.rsplit('=') : std::pair(llvm::StringRef(), text);
  const auto policy =
      llvm::StringSwitch<std::optional<InputPolicy>>(word.trim())
          .CaseLower("overwrite", InputPolicy::kOverwrite)
          .CaseLower("preserve", InputPolicy::kPreserve)
          .CaseLower("external", InputPolicy::kExternal)
          .Default(std::nullopt);
  if (!policy || (named && name.trim().empty())) {
    return BadInput(
        "--input-policy '{0}' is not overwrite, preserve or external, alone or "
        "after NAME=",
        text);
  }
  return InputRule{name.trim().str(), *policy};
}

// Adds to the sets that the name already has.
llvm::Error ParseGroup(llvm::StringRef text, PlanOptions& options) {
  const auto [name, listed] = text.rsplit('=');
  const auto malformed = [&] {
    return BadInput(
        "--group '{0}' is not NAME=RANKS, such as 1=0,1/2,3 or 0=0-7, with "
        "ranks below {1}",
        text, kMaxWorldSize);
  };
  if (name.trim().empty() || listed.empty()) return malformed();
  auto& sets = options.groups[name.trim().str()];
  for (const llvm::StringRef set : llvm::split(listed, '/')) {
    std::vector<uint32_t>& members = sets.emplace_back();
    for (const llvm::StringRef range : llvm::split(set, ',')) {
      const auto [from, to] =
          range.contains('-') ? range.split('-') : std::pair(range, range);
      uint32_t first = 0;
      uint32_t last = 0;
      if (from.trim().getAsInteger(10, first) ||
          to.trim().getAsInteger(10, last) || first > last ||
          last >= kMaxWorldSize) {
        return malformed();
      }
      while (first <= last) members.push_back(first++);
    }
    if (members.empty()) return malformed();
    std::ranges::sort(members);
  }
  std::ranges::sort(sets);
  return llvm::Error::success();
}

llvm::Error ParseSearchFlags(const Flags& flags, PlanOptions& options) {
  for (const std::string& pool : flags.pools) {
    MEMPLAN_ASSIGN_OR_RETURN(options.pools.emplace_back(), ParsePool(pool));
  }
  if (flags.max_allocation) {
    MEMPLAN_ASSIGN_OR_RETURN(
        options.max_allocation,
        ParseSize("--max-allocation", *flags.max_allocation));
  }
  if (flags.time_limit) {
    const llvm::StringRef text = llvm::StringRef(*flags.time_limit).trim();
    if (text.empty() ||
        !llvm::to_float(text, options.time_limit_seconds.emplace())) {
      return BadInput("--time-limit '{0}' is not seconds, such as 30 or 0.5",
                      text);
    }
  }
  constexpr unsigned kMostThreads = 1024;
  if (flags.threads &&
      (llvm::StringRef(*flags.threads)
           .trim()
           .getAsInteger(10, options.threads) ||
       options.threads < 1 || options.threads > kMostThreads)) {
    return BadInput("--threads '{0}' is not a number from 1 to {1}",
                    *flags.threads, kMostThreads);
  }
  return llvm::Error::success();
}

llvm::Error ParseTarget(const Flags& flags, PlanOptions& options) {
  // The grammar has checked the name.
  for (size_t i = 0; i < std::size(kTargets); ++i) {
    if (flags.target == kTargets[i].name) options.target = fb::Target(i);
  }
  if (!flags.target_threads) return llvm::Error::success();
  if (flags.target && !TraitsOf(*options.target).is_cpu) {
    return BadInput("--target-threads is for --target cpu, not {0}",
                    *flags.target);
  }
  constexpr uint32_t kMostTargetThreads = 1024;
  uint32_t& threads = options.target_threads.emplace();
  if (llvm::StringRef(*flags.target_threads).trim().getAsInteger(10, threads) ||
      threads < 1 || threads > kMostTargetThreads) {
    return BadInput("--target-threads '{0}' is not a number from 1 to {1}",
                    *flags.target_threads, kMostTargetThreads);
  }
  return llvm::Error::success();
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

llvm::Expected<int64_t> ParseSize(const char* flag, llvm::StringRef text) {
  const llvm::StringRef trimmed = text.trim();
  const llvm::StringRef number =
      trimmed.take_while([](char c) { return llvm::isDigit(c) || c == '.'; });
  const auto [whole, fraction] = number.split('.');
  MEMPLAN_ASSIGN_OR_RETURN(
      const int64_t unit,
      UnitBytes(flag, text, number, trimmed.drop_front(number.size()).ltrim()));
  uint64_t digits = 0;
  constexpr size_t kMostDecimals = 18;
  if (llvm::StringRef((whole + fraction).str()).getAsInteger(10, digits) ||
      fraction.size() > kMostDecimals || (unit == 1 && !fraction.empty())) {
    return BadInput("{0} '{1}' is not a size such as 4096, 256MiB or 1.5GB",
                    flag, text);
  }
  __int128 bytes = __int128{digits} * unit;
  for (size_t i = 0; i < fraction.size(); ++i) bytes /= 10;
  if (bytes > kMaxBytes)
    return BadInput("{0} {1} passes the limit of 2^60 bytes", flag, text);
  return static_cast<int64_t>(bytes);
}

bool HasPlanningFlags(const Flags& flags) {
  return flags.as_given || flags.algorithm || flags.alignment ||
         !flags.dims.empty() || flags.arena_budget || flags.capacity ||
         flags.reserve || flags.weights_in || !flags.pools.empty() ||
         flags.max_allocation || flags.time_limit || flags.threads ||
         flags.target || flags.target_threads || flags.runtime ||
         flags.in_place || !flags.input_policies.empty() ||
         !flags.settings.empty() || !flags.groups.empty();
}

llvm::Expected<PlanOptions> ParsePlanOptions(const Flags& flags) {
  PlanOptions options{.as_given = flags.as_given,

                      .with_weights = flags.weights_out.has_value(),
                      .in_place = flags.in_place,
                      .settings = flags.settings};
  if (flags.weights_in) options.weights_in_rom = flags.weights_in == "rom";
  MEMPLAN_RETURN_IF_ERROR(ParseTarget(flags, options));
  if (flags.runtime) {
    options.runtime =
        flags.runtime == "host" ? Runtime::kHost : Runtime::kMemplan;
  }
  if (flags.algorithm == "greedy") options.algorithm = Algorithm::kGreedy;
  if (flags.algorithm == "none") options.algorithm = Algorithm::kNone;
  if (flags.alignment) {
    MEMPLAN_ASSIGN_OR_RETURN(options.alignment,
                             ParseSize("--alignment", *flags.alignment));
  }
  options.smallest = llvm::StringRef(flags.arena_budget.value_or(""))
                         .trim()
                         .equals_insensitive("min");
  if (flags.arena_budget && !options.smallest) {
    MEMPLAN_ASSIGN_OR_RETURN(options.arena_budget,
                             ParseSize("--arena-budget", *flags.arena_budget));
  }
  if (flags.capacity) {
    MEMPLAN_ASSIGN_OR_RETURN(options.capacity,
                             ParseSize("--capacity", *flags.capacity));
  }
  if (flags.reserve) {
    MEMPLAN_ASSIGN_OR_RETURN(options.reserve,
                             ParseSize("--reserve", *flags.reserve));
  }
  for (const std::string& dim : flags.dims) {
    MEMPLAN_ASSIGN_OR_RETURN(options.dims.emplace_back(), ParseDim(dim));
  }
  for (const std::string& rule : flags.input_policies) {
    MEMPLAN_ASSIGN_OR_RETURN(options.input_rules.emplace_back(),
                             ParseInputRule(rule));
  }
  for (const std::string& group : flags.groups) {
    MEMPLAN_RETURN_IF_ERROR(ParseGroup(group, options));
  }
  MEMPLAN_RETURN_IF_ERROR(ParseSearchFlags(flags, options));
  return options;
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
