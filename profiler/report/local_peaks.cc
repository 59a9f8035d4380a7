#include "profiler/report/local_peaks.h"

#include <algorithm>
#include <set>
#include <span>
#include <string>
#include <utility>

#include "profiler/report/rollups.h"
#include "schema/error.h"

namespace memplan {
namespace {

constexpr size_t kLocalPeaksKept = 5;
// A level is a peak of its own if live bytes fall by one part in this many
// before they rise above it. Otherwise it is the flank of a higher one.
constexpr int64_t kValleyParts = 20;
// Repeats differ by at most one part in this many. A list has nothing but
// heights to tell them by.
constexpr int64_t kRepeatParts = 20;
constexpr int64_t kListRepeatParts = 100;

// For each level, the lowest bytes between it and the nearest earlier level
// that tops it; 0 if none does.
std::vector<int64_t> ValleysBefore(std::span<const Level> levels,
                                   bool equal_tops) {
  struct Ridge {
    int64_t bytes;
    // Since the ridge before it.
    int64_t valley;
  };
  std::vector<Ridge> ridges;
  std::vector<int64_t> valleys;
  valleys.reserve(levels.size());
  for (const Level& level : levels) {
    int64_t valley = level.bytes;
    while (!ridges.empty() &&
           (ridges.back().bytes < level.bytes ||
            (ridges.back().bytes == level.bytes && !equal_tops))) {
      valley = std::min(valley, ridges.back().valley);
      ridges.pop_back();
    }
    valleys.push_back(ridges.empty() ? 0 : valley);
    ridges.push_back({level.bytes, valley});
  }
  return valleys;
}

// The highest first. Of equal levels with no valley between, the first counts.
std::vector<Level> ProminentLevels(std::vector<Level> levels) {
  std::ranges::reverse(levels);
  const std::vector<int64_t> after = ValleysBefore(levels, false);
  std::ranges::reverse(levels);
  const std::vector<int64_t> before = ValleysBefore(levels, true);
  std::vector<Level> prominent;
  for (size_t i = 0; i < levels.size(); ++i) {
    const int64_t bytes = levels[i].bytes;
    const int64_t valley = std::max(before[i], after[levels.size() - 1 - i]);
    if (bytes > 0 && valley < bytes - bytes / kValleyParts) {
      prominent.push_back(levels[i]);
    }
  }
  std::ranges::stable_sort(prominent, std::greater<>(), &Level::bytes);
  return prominent;
}

bool HasLineAndModule(const StepInfo& info) {
  return !info.module.empty() && !info.source.empty();
}

// The same for a step and its counterparts in other layers.
std::string PlaceInLayer(const Program& program, const StepInfo& info) {
  if (HasLineAndModule(info)) {
    return FoldLayers(info.module) + '\n' + info.source;
  }
  std::string place = info.op + '\n' + info.source;
  for (const fb::Operand& operand :
       program.OperandsOf(program.steps[info.step])) {
    place += FormatShape(program.LayoutOf(operand).shape);
  }
  return place;
}

}  // namespace

std::vector<LocalPeak> FindLocalPeaks(const Plan& plan, uint32_t rank,
                                      const Peak& peak) {
  const Program program = plan.ProgramOfRank(rank);
  const Names names(plan, program);
  std::vector<Level> levels = peak.levels;
  levels.insert(levels.end(), peak.other_levels.begin(),
                peak.other_levels.end());
  const int64_t parts =
      program.is_buffer_list() ? kListRepeatParts : kRepeatParts;

  std::vector<LocalPeak> local_peaks;
  std::vector<std::string> places;
  // The places of the peaks' repeats, with the modules that they are in.
  std::set<std::pair<std::string, std::string>> visited;
  for (const Level& level : ProminentLevels(std::move(levels))) {
    LocalPeak found{level};
    std::string place;
    if (level.time >= 0 && level.time < std::ssize(program.steps)) {
      found.step = DescribeStep(names, static_cast<uint32_t>(level.time));
      place = PlaceInLayer(program, *found.step);
    }
    size_t i = 0;
    for (; i < local_peaks.size(); ++i) {
      const int64_t top = local_peaks[i].level.bytes;
      if (places[i] == place && level.bytes >= top - top / parts) break;
    }
    // A lower peak that the same line makes in the same module goes with it.
    const bool known = found.step && HasLineAndModule(*found.step) &&
                       !visited.emplace(place, found.step->module).second;
    if (i < local_peaks.size()) {
      ++local_peaks[i].count;
    } else if (i < kLocalPeaksKept && !known) {
      local_peaks.push_back(std::move(found));
      places.push_back(std::move(place));
    }
  }
  return local_peaks;
}

}  // namespace memplan
