#include "profiler/gate/baseline.h"

#include <algorithm>
#include <utility>

#include "llvm/ADT/DenseMap.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringMap.h"
#include "profiler/report/json.h"
#include "profiler/report/settings.h"
#include "profiler/report/summary.h"
#include "schema/error.h"
#include "schema/limits.h"
#include "schema/rewrites.h"

namespace memplan {
namespace {

// The part of a buffer's life for which it holds one value.
struct Tenure {
  const Life* life = nullptr;
  int64_t begin = 0;
  int64_t end = 0;
  std::optional<uint32_t> producer;
  std::vector<uint32_t> uses;
  // What wrote it over an earlier value; null for a buffer's first.
  const fb::Operand* result = nullptr;
  bool was_read = false;
  bool overwritten = false;
};

// Cuts each life at the steps that overwrite the whole buffer in place.
std::vector<Tenure> SplitLives(const Program& program,
                               const Timeline& timeline) {
  std::vector<Tenure> tenures;
  tenures.reserve(timeline.lives.size());
  for (const Life& life : timeline.lives) {
    tenures.push_back({&life, life.begin, life.end, life.producer});
  }
  if (timeline.entry == nullptr) return tenures;

  llvm::DenseMap<uint32_t, size_t> latest;
  for (size_t i = 0; i < tenures.size(); ++i) {
    latest[tenures[i].life->buffer] = i;
  }
  const fb::Range& steps = *timeline.entry->steps();
  for (uint32_t i = steps.begin(); i < steps.begin() + steps.count(); ++i) {
    if (program.steps[i].op() == Op::kLoop) continue;
    for (const fb::Operand& operand : program.OperandsOf(program.steps[i])) {
      if (operand.access() == Access::kAbsent) continue;
      const auto found = latest.find(program.BufferOf(operand));
      if (found == latest.end()) continue;
      Tenure& tenure = tenures[found->second];
      if (tenure.producer == i) continue;
      const bool used = !tenure.uses.empty() && tenure.uses.back() == i;
      const bool reads = Reads(operand.access());
      tenure.was_read |= reads;
      // A tiled loop overwrites a value one slice at a time.
      const bool replaces =
          Writes(operand.access()) &&
          (program.TermsOf(operand).empty()
               ? (used || reads) &&
                     CoversBuffer(program.LayoutOf(operand),
                                  program.buffers[found->first].size())
               : tenure.was_read);
      if (!used && (reads || !replaces)) tenure.uses.push_back(i);
      if (replaces) {
        Tenure next{tenure.life, i, tenure.end, i, {}, &operand};
        tenure.end = i;
        tenure.overwritten = true;
        found->second = tenures.size();
        tenures.push_back(std::move(next));
      }
    }
  }
  for (Tenure& tenure : tenures) {
    // An opaque step may have made a view of it, which is used later.
    const auto last = static_cast<uint32_t>(tenure.end - 1);
    if (!tenure.overwritten && !tenure.life->to_end && !tenure.uses.empty() &&
        last > tenure.uses.back() && program.steps[last].op() != Op::kEnd) {
      tenure.uses.push_back(last);
    }
  }
  std::ranges::stable_sort(tenures, {}, &Tenure::begin);
  return tenures;
}

// For sizes that loading a plan does not check.
int64_t Bounded(int64_t bytes) {
  return std::clamp<int64_t>(bytes, 0, kMaxBytes);
}

class RankRecorder {
 public:
  RankRecorder(const Plan& plan, const RankSummary& summary)
      : plan_(plan),
        program_(plan.ProgramOfRank(summary.rank)),
        names_(plan, program_),
        rank_{.arena_bytes = summary.arena_bytes,
              .weight_bytes = summary.weight_bytes,
              .state_bytes = summary.state_bytes,
              .lower_bound_bytes = summary.lower_bound_bytes,
              .extra_flops_ratio = summary.extra_flops_ratio,
              .fingerprint = program_.table->fingerprint()} {
    if (program_.table->entry_points()->size() > 0) {
      rank_.as_given_bytes = Bounded(summary.as_given_bytes);
    }
    if (summary.stored_weight_bytes) {
      rank_.stored_weight_bytes = Bounded(*summary.stored_weight_bytes);
    }
    if (!program_.views.empty()) facts_ = DescribeBuffers(plan, summary.rank);
    for (const RewriteSummary& rewrite : summary.rewrites) {
      if (TraitsOf(rewrite.kind).needs_budget) {
        rank_.rewritten_bytes += rewrite.saved_bytes;
      }
    }
  }

  RankBaseline Record() && {
    const std::vector<Timeline> timelines = DeriveTimelines(plan_, program_);
    const Timeline* highest = nullptr;
    Level peak;
    for (const Timeline& timeline : timelines) {
      const Level level = PeakOf(LiveLevels(timeline.lives));
      if (level.bytes <= peak.bytes) continue;
      peak = level;
      highest = &timeline;
    }
    rank_.peak_time = peak.time;
    if (peak.time >= 0 && peak.time < std::ssize(program_.steps)) {
      rank_.peak_step = DescribeStep(names_, static_cast<uint32_t>(peak.time));
    }
    for (const Timeline& timeline : timelines) {
      AddTimeline(timeline, &timeline == highest);
    }
    AddStored(Space::kState);
    AddStored(Space::kWeight);
    AddUnread();
    return std::move(rank_);
  }

 private:
  StepMark MarkOf(uint32_t step) const {
    return {names_.Operator(step), names_.Text(names_.OriginOf(step).code())};
  }

  std::optional<MemoryKind> RoleOfBuffer(uint32_t buffer) const {
    if (program_.table->roles() == nullptr) return std::nullopt;
    return DeclaredKind(program_, buffer);
  }

  size_t Join(ValueGroup group) {
    const auto [place, added] =
        by_key_.try_emplace(group.Key(), rank_.groups.size());
    if (added) rank_.groups.push_back(std::move(group));
    ValueGroup& joined = rank_.groups[place->second];
    if (++joined.count > 1 && joined.duration > 0) joined.name.clear();
    return place->second;
  }

  static bool IsOutput(const Tenure& tenure) {
    return tenure.life->to_end && !tenure.overwritten;
  }

  ValueGroup GroupOf(const Tenure& tenure, bool listed) const {
    ValueGroup group{.role = RoleOfBuffer(tenure.life->buffer),
                     .bytes = tenure.life->bytes.size(),
                     .uses = std::ssize(tenure.uses),
                     .overwritten = tenure.overwritten};
    if (!tenure.producer) group.name = names_.Buffer(tenure.life->buffer);
    if (listed) {
      group.duration = tenure.end - tenure.begin;
      return group;
    }
    group.made = {kCallerInput};
    if (tenure.producer) {
      group.made = MarkOf(*tenure.producer);
      group.module = FoldLayerNumbers(
          names_.Text(names_.OriginOf(*tenure.producer).module_path()));
    }
    group.shape = tenure.result != nullptr
                      ? DescribeLayout(program_.LayoutOf(*tenure.result))
                      : facts_[tenure.life->buffer].shape;
    if (!tenure.uses.empty()) group.until = MarkOf(tenure.uses.back());
    if (IsOutput(tenure)) group.until = {kCallerOutput};
    return group;
  }

  LiveValue ValueOf(const Tenure& tenure, size_t group) const {
    LiveValue held{group, names_.Buffer(tenure.life->buffer), tenure.begin};
    if (tenure.producer) held.producer = DescribeStep(names_, *tenure.producer);
    // The buffer has the name of its first value.
    if (tenure.result != nullptr && !held.producer->name.empty()) {
      held.name = held.producer->name;
    }
    for (const uint32_t use : tenure.uses) {
      held.uses.push_back({use, MarkOf(use)});
    }
    if (!tenure.uses.empty() && !IsOutput(tenure)) {
      held.last_use = DescribeStep(names_, tenure.uses.back());
    }
    return held;
  }

  void AddTimeline(const Timeline& timeline, bool has_peak) {
    // For each group, a heap of the times at which its live members end.
    llvm::DenseMap<size_t, std::vector<int64_t>> endings;
    for (const Tenure& tenure : SplitLives(program_, timeline)) {
      if (tenure.life->bytes.empty()) continue;
      const size_t group = Join(GroupOf(tenure, timeline.entry == nullptr));
      std::vector<int64_t>& ends = endings[group];
      while (!ends.empty() && ends.front() <= tenure.begin) {
        std::ranges::pop_heap(ends, std::greater<>());
        ends.pop_back();
      }
      ends.push_back(tenure.end);
      std::ranges::push_heap(ends, std::greater<>());
      int64_t& at_once = rank_.groups[group].at_once;
      at_once = std::max<int64_t>(at_once, std::ssize(ends));
      if (has_peak && tenure.begin <= rank_.peak_time &&
          rank_.peak_time < tenure.end) {
        rank_.held.push_back(ValueOf(tenure, group));
      }
      if (rank_.rewritten_bytes > 0 && rank_.groups[group].count == 1) {
        rank_.samples.push_back(ValueOf(tenure, group));
      }
    }
  }

  void AddStored(Space space) {
    llvm::DenseMap<uint32_t, uint32_t> first_use;
    for (uint32_t i = 0; i < program_.steps.size(); ++i) {
      for (const fb::Operand& each : program_.OperandsOf(program_.steps[i])) {
        if (each.access() == Access::kAbsent) continue;
        first_use.try_emplace(program_.BufferOf(each), i);
      }
    }
    for (uint32_t i = 0; i < program_.buffers.size(); ++i) {
      const fb::Buffer& buffer = program_.buffers[i];
      if (buffer.space() != space || buffer.size() == 0) continue;
      LiveValue held{.name = names_.Buffer(i)};
      held.group = Join({.space = space,
                         .role = RoleOfBuffer(i),
                         .name = FoldLayerNumbers(held.name),
                         .bytes = buffer.size()});
      ++rank_.groups[held.group].at_once;
      if (const auto use = first_use.find(i); use != first_use.end()) {
        held.producer = DescribeStep(names_, use->second);
      }
      rank_.held.push_back(std::move(held));
    }
  }

  void AddUnread() {
    if (program_.table->unread_weights() == nullptr) return;
    for (const fb::UnreadWeight* weight : *program_.table->unread_weights()) {
      LiveValue held{.name = names_.Text(weight->name())};
      held.group = Join({.space = Space::kWeight,
                         .name = FoldLayerNumbers(held.name),
                         .made = {kUnreadWeight},
                         .bytes = Bounded(weight->size())});
      ++rank_.groups[held.group].at_once;
      rank_.held.push_back(std::move(held));
    }
  }

  const Plan& plan_;
  Program program_;
  Names names_;
  RankBaseline rank_;
  // Empty for a buffer list.
  std::vector<BufferFacts> facts_;
  llvm::StringMap<size_t> by_key_;
};

}  // namespace

std::string ValueGroup::Key() const {
  if (duration > 0) {
    return std::to_string(bytes) + ' ' + std::to_string(duration);
  }
  return llvm::join_items('\n', space == Space::kArena ? "" : name, module,
                          made.op, made.code, shape, until.op, until.code,
                          Format("{0} {1} {2} {3}", static_cast<int>(space),
                                 bytes, uses, overwritten));
}

std::string FoldLayerNumbers(llvm::StringRef path) {
  std::string folded;
  while (!path.empty()) {
    const llvm::StringRef word = path.take_while(llvm::isAlnum);
    const bool number = !word.empty() && llvm::all_of(word, llvm::isDigit);
    folded += number ? "*" : word.str();
    folded += path.substr(word.size(), 1).str();
    path = path.substr(word.size() + 1);
  }
  return folded;
}

size_t Baseline::CountRanks() const {
  size_t count = 0;
  for (const RankBaseline& run : runs) count += run.rank_count;
  return count;
}

const RankBaseline& Baseline::OfRank(uint32_t rank) const {
  auto run = runs.begin();
  for (; rank >= run->rank_count; ++run) rank -= run->rank_count;
  return *run;
}

Baseline CaptureBaseline(const Plan& plan) {
  Baseline baseline{Printable(plan.root().producer()->string_view()),
                    OptionsJson(plan)};
  std::optional<uint32_t> previous;
  for (const RankSummary& rank : Summarize(plan).ranks) {
    if (HasAxes(plan) &&
        std::exchange(previous, rank.program) == rank.program) {
      ++baseline.runs.back().rank_count;
    } else {
      baseline.runs.push_back(RankRecorder(plan, rank).Record());
    }
  }
  return baseline;
}

}  // namespace memplan
