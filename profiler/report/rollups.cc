#include "profiler/report/rollups.h"

#include <algorithm>
#include <map>
#include <set>
#include <span>
#include <tuple>
#include <utility>

#include "llvm/ADT/StringExtras.h"
#include "schema/limits.h"
#include "schema/support/error.h"

namespace memplan {
namespace {

// Bounds the recursion. What lies deeper stays part of the last label.
constexpr int kMaxModuleDepth = 16;

struct ModuleNode {
  ModuleShare share;
  std::set<std::string> instances;
  // Some bytes are the module's own, not its children's.
  bool has_own = false;
  std::map<std::string, std::unique_ptr<ModuleNode>> children;
};

void AddToModules(ModuleNode& root, llvm::StringRef module,
                  int64_t ModuleShare::* figure, int64_t bytes) {
  llvm::SmallVector<llvm::StringRef> parts;
  module.split(parts, '.', kMaxModuleDepth);
  ModuleNode* node = &root;
  for (const llvm::StringRef part : parts) {
    auto& child = node->children[FoldLayers(part)];
    if (!child) child = std::make_unique<ModuleNode>();
    node = child.get();
    // Unsigned, because a damaged plan's sizes can add up to anything.
    node->share.*figure = static_cast<int64_t>(
        static_cast<uint64_t>(node->share.*figure) + bytes);
    node->instances.emplace(module.begin(), part.end());
  }
  node->has_own = true;
}

void ListModules(const ModuleNode& parent, const std::string& prefix, int depth,
                 std::vector<ModuleShare>& list) {
  std::vector<std::pair<std::string, const ModuleNode*>> children;
  for (const auto& [label, child] : parent.children) {
    children.emplace_back(label, child.get());
  }
  std::ranges::stable_sort(children, std::greater<>(), [](const auto& child) {
    return std::pair(child.second->share.live_bytes,
                     child.second->share.weight_bytes);
  });
  for (auto& [label, node] : children) {
    // A mere wrapper shares its child's row.
    while (!node->has_own && node->children.size() == 1) {
      label += '.' + node->children.begin()->first;
      node = node->children.begin()->second.get();
    }
    ModuleShare& share = list.emplace_back(node->share);
    share.path = prefix + label;
    share.label = label;
    share.depth = depth;
    share.instances = std::ssize(node->instances);
    ListModules(*node, prefix + label + '.', depth + 1, list);
  }
}

// Buffers with an empty key are left out, or with `singles` stand alone.
std::vector<BufferGroup> GroupByKey(const Peak& peak,
                                    std::string (*key_of)(const PeakBuffer&),
                                    bool singles = false) {
  std::vector<BufferGroup> groups;
  std::map<std::string, size_t> known;
  for (size_t i = 0; i < peak.buffers.size(); ++i) {
    const PeakBuffer& buffer = peak.buffers[i];
    const std::string key = buffer.producer ? key_of(buffer) : "";
    if (key.empty() && !singles) continue;
    const size_t group = key.empty()
                             ? groups.size()
                             : known.emplace(key, groups.size()).first->second;
    if (group == groups.size()) groups.push_back({i});
    ++groups[group].count;
    groups[group].bytes += buffer.bytes;
  }
  std::ranges::stable_sort(groups, std::greater<>(), &BufferGroup::bytes);
  return groups;
}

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

std::string FoldLayers(std::string_view module) {
  llvm::SmallVector<llvm::StringRef> parts;
  llvm::StringRef(module).split(parts, '.');
  for (llvm::StringRef& part : parts) {
    if (!part.empty() && llvm::all_of(part, llvm::isDigit)) part = "*";
  }
  return llvm::join(parts, ".");
}

KindShares RollUpKinds(const Plan& plan, uint32_t rank, const Peak& peak) {
  const Program program = plan.ProgramOfRank(rank);
  KindShares shares;
  // Each region's figure, less what belongs to other kinds, so that they add
  // up.
  int64_t weights = program.table->weight_bytes();
  int64_t state = program.table->state_bytes();
  int64_t live = peak.peak.bytes;
  const auto take = [&](MemoryKind kind, int64_t bytes, int64_t& from) {
    bytes = std::min(bytes, from);
    shares[kind] += bytes;
    from -= bytes;
  };
  for (uint32_t i = 0; i < program.buffers.size(); ++i) {
    const fb::Buffer& buffer = program.buffers[i];
    const bool weight = buffer.space() == Space::kWeight;
    if (!weight && buffer.space() != Space::kState) continue;
    take(DeclaredKind(program, i).value_or(MemoryKind::kState),
         RoundUp(buffer.size(), plan.root().alignment()),
         weight ? weights : state);
  }
  for (const PeakBuffer& buffer : peak.buffers) {
    if (buffer.kind != MemoryKind::kActivations) {
      take(buffer.kind, buffer.bytes, live);
      continue;
    }
    if (buffer.role == CallerRole::kOutput ||
        (buffer.role == CallerRole::kInputThenOutput &&
         buffer.value_at_peak + 1 == buffer.values.size())) {
      shares.output_bytes += buffer.bytes;
    } else if (buffer.is_input && (buffer.value_at_peak == 0 ||
                                   buffer.role == CallerRole::kMutatedInput)) {
      shares.input_bytes += buffer.bytes;
    }
  }
  shares[MemoryKind::kWeights] += weights;
  shares[MemoryKind::kState] += state;
  shares[MemoryKind::kActivations] += live;
  return shares;
}

std::vector<StateGroup> GroupState(const Plan& plan, uint32_t rank) {
  std::vector<StateGroup> groups;
  if (plan.ProgramOfRank(rank).table->state_bytes() == 0) return groups;
  std::map<std::tuple<std::string, MemoryKind, std::string>, size_t> known;
  for (const BufferFacts& facts : DescribeBuffers(plan, rank)) {
    if (facts.space != Space::kState) continue;
    const std::string folded = FoldLayers(facts.name);
    const auto [place, added] =
        known.try_emplace({folded, facts.kind, facts.shape}, groups.size());
    if (added) groups.push_back({facts.name, facts.kind, facts.shape});
    StateGroup& group = groups[place->second];
    if (++group.count > 1) group.name = folded;
    group.bytes += facts.bytes;
  }
  std::ranges::stable_sort(groups, std::greater<>(), &StateGroup::bytes);
  return groups;
}

std::vector<ModuleShare> RollUpModules(const Plan& plan, uint32_t rank,
                                       const Peak& peak) {
  const Program program = plan.ProgramOfRank(rank);
  if (program.is_buffer_list()) return {};
  const Names names(plan, program);
  ModuleNode root;
  for (const PeakBuffer& buffer : peak.buffers) {
    AddToModules(root, buffer.producer ? buffer.producer->module : "",
                 &ModuleShare::live_bytes, buffer.bytes);
  }
  struct Owner {
    std::string module;
    int64_t first_offset = 0;
  };
  std::map<uint32_t, Owner> owners;
  for (uint32_t i = 0; i < program.steps.size(); ++i) {
    for (const fb::Operand& operand : program.OperandsOf(program.steps[i])) {
      if (operand.access() == Access::kAbsent) continue;
      const uint32_t index = program.BufferOf(operand);
      const Space space = program.buffers[index].space();
      if (space != Space::kWeight && space != Space::kState) continue;
      const Owner user{names.Text(names.OriginOf(i).module_path()),
                       program.views[operand.view()].offset()};
      Owner& owner = owners.try_emplace(index, user).first->second;
      const auto parent = [](const Owner& of) {
        return llvm::StringRef(of.module).rsplit('.').first.str();
      };
      if (space == Space::kWeight && user.first_offset != owner.first_offset &&
          user.module != owner.module && parent(user) == parent(owner)) {
        owner.module = parent(user);
      }
    }
  }
  for (const auto& [index, owner] : owners) {
    const fb::Buffer& buffer = program.buffers[index];
    AddToModules(root, owner.module,
                 buffer.space() == Space::kWeight ? &ModuleShare::weight_bytes
                                                  : &ModuleShare::state_bytes,
                 buffer.size());
  }
  std::vector<ModuleShare> list;
  ListModules(root, "", 0, list);
  if (list.size() == 1 && list[0].instances == 1) list.clear();
  return list;
}

std::vector<BufferGroup> GroupByLine(const Peak& peak) {
  return GroupByKey(peak, [](const PeakBuffer& buffer) {
    // Files in different folders may share a name.
    const StepInfo& made = *buffer.producer;
    return made.source.empty() ? "" : made.source + '\n' + made.code;
  });
}

std::vector<BufferGroup> GroupByOperator(const Peak& peak) {
  return GroupByKey(
      peak, [](const PeakBuffer& buffer) { return buffer.producer->op; });
}

std::vector<BufferGroup> GroupAlike(const Peak& peak) {
  const auto key_of = [](const PeakBuffer& buffer) {
    std::string key = buffer.shape + (buffer.is_output ? "\noutput" : "");
    for (const auto& step : {buffer.producer, buffer.last_use}) {
      key += '\n' + step->op + '\n' + FoldLayers(step->module) + '\n' +
             step->source;
    }
    return key;
  };
  return GroupByKey(peak, key_of, /*singles=*/true);
}

std::vector<LocalPeak> FindLocalPeaks(const Plan& plan, uint32_t rank,
                                      const Peak& peak) {
  const Program program = plan.ProgramOfRank(rank);
  const Names names(plan, program);
  std::vector<Level> levels = peak.levels;
  llvm::append_range(levels, peak.other_levels);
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
