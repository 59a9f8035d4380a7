#include "profiler/gate/baseline.h"

#include <algorithm>
#include <utility>

#include "llvm/ADT/DenseMap.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringMap.h"
#include "profiler/report/settings.h"
#include "profiler/report/summary.h"
#include "schema/limits.h"
#include "schema/rewrites.h"
#include "schema/support/error.h"

namespace memplan {
namespace {

// The steps over which a buffer holds one value.
struct ValueLiveRange {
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
std::vector<ValueLiveRange> SplitLives(const Program& program,
                                       const Timeline& timeline) {
  std::vector<ValueLiveRange> values;
  values.reserve(timeline.lives.size());
  for (const Life& life : timeline.lives) {
    values.push_back({&life, life.begin, life.end, life.producer});
  }
  if (timeline.entry == nullptr) return values;

  llvm::DenseMap<uint32_t, size_t> latest;
  for (size_t i = 0; i < values.size(); ++i) {
    latest[values[i].life->buffer] = i;
  }
  const fb::Range& steps = *timeline.entry->steps();
  for (uint32_t i = steps.begin(); i < steps.begin() + steps.count(); ++i) {
    if (program.steps[i].op() == Op::kLoop) continue;
    for (const fb::Operand& operand : program.OperandsOf(program.steps[i])) {
      if (operand.access() == Access::kAbsent) continue;
      const auto found = latest.find(program.BufferOf(operand));
      if (found == latest.end()) continue;
      ValueLiveRange& range = values[found->second];
      if (range.producer == i) continue;
      const bool used = !range.uses.empty() && range.uses.back() == i;
      const bool reads = Reads(operand.access());
      range.was_read |= reads;
      // A tiled loop overwrites a value one slice at a time.
      const bool replaces =
          Writes(operand.access()) &&
          (program.TermsOf(operand).empty()
               ? (used || reads) &&
                     CoversBuffer(program.LayoutOf(operand),
                                  program.buffers[found->first].size())
               : range.was_read);
      if (!used && (reads || !replaces)) range.uses.push_back(i);
      if (replaces) {
        ValueLiveRange next{range.life, i, range.end, i, {}, &operand};
        range.end = i;
        range.overwritten = true;
        found->second = values.size();
        values.push_back(std::move(next));
      }
    }
  }
  for (ValueLiveRange& range : values) {
    // An opaque step may have made a view of it, which is used later.
    const auto last = static_cast<uint32_t>(range.end - 1);
    if (!range.overwritten && !range.life->to_end && !range.uses.empty() &&
        last > range.uses.back() && program.steps[last].op() != Op::kEnd) {
      range.uses.push_back(last);
    }
  }
  std::ranges::stable_sort(values, {}, &ValueLiveRange::begin);
  return values;
}

// For sizes that loading a plan does not check.
int64_t Bounded(int64_t bytes) {
  return std::clamp<int64_t>(bytes, 0, kMaxBytes);
}

int64_t PeakHoldingInputs(const std::vector<Timeline>& timelines) {
  int64_t peak_bytes = 0;
  for (const Timeline& timeline : timelines) {
    std::vector<Life> lives = timeline.lives;
    int64_t end = 0;
    for (const Life& life : lives) end = std::max(end, life.end);
    for (Life& life : lives) {
      if (life.from_start) life.end = end;
    }
    peak_bytes = std::max(peak_bytes, PeakOf(LiveLevels(lives)).bytes);
  }
  return peak_bytes;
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
              .needs = summary.needs,
              .fingerprint = program_.table->fingerprint(),
              .host = plan.root().options()->host()} {
    if (!program_.is_buffer_list()) {
      rank_.as_given_bytes = Bounded(summary.as_given_bytes);
    }
    // A host's file grows with its names, too.
    if (summary.stored_weight_bytes && summary.needs.empty()) {
      rank_.stored_weight_bytes = Bounded(*summary.stored_weight_bytes);
    }
    if (!program_.views.empty()) facts_ = DescribeBuffers(plan, summary.rank);
    // Most targets get the fusions without a budget too.
    const fb::Options& options = *plan.root().options();
    const bool limited =
        options.smallest() || options.arena_budget() || options.capacity() ||
        (options.tiers() != nullptr && options.tiers()->size() > 0);
    for (const RewriteSummary& rewrite : summary.rewrites) {
      if (limited && TraitsOf(rewrite.kind).needs_budget) {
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
    // An exported model's plan without rewrites has the export's own steps.
    const auto* const rewrites = program_.table->rewrites();
    if (rank_.stored_weight_bytes && rank_.as_given_bytes == peak.bytes &&
        (rewrites == nullptr || rewrites->size() == 0)) {
      rank_.exported_peak_bytes = Bounded(PeakHoldingInputs(timelines));
    }
    if (const auto held = program_.table->held_input_bytes();
        held && rank_.as_given_bytes) {
      rank_.exported_peak_bytes =
          Bounded(*rank_.as_given_bytes + Bounded(*held));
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

  static bool IsOutput(const ValueLiveRange& range) {
    return range.life->to_end && !range.overwritten;
  }

  ValueGroup GroupOf(const ValueLiveRange& range, bool listed) const {
    ValueGroup group{.role = RoleOfBuffer(range.life->buffer),
                     .bytes = range.life->bytes.size(),
                     .uses = std::ssize(range.uses),
                     .overwritten = range.overwritten};
    if (!range.producer) group.name = names_.Buffer(range.life->buffer);
    if (listed) {
      group.duration = range.end - range.begin;
      return group;
    }
    group.made = {kCallerInput};
    if (range.producer) {
      group.made = MarkOf(*range.producer);
      group.module = FoldLayerNumbers(
          names_.Text(names_.OriginOf(*range.producer).module_path()));
    }
    group.shape = range.result != nullptr
                      ? DescribeLayout(program_.LayoutOf(*range.result))
                      : facts_[range.life->buffer].shape;
    if (!range.uses.empty()) group.until = MarkOf(range.uses.back());
    if (IsOutput(range)) group.until = {kCallerOutput};
    return group;
  }

  LiveValue ValueOf(const ValueLiveRange& range, size_t group) const {
    LiveValue held{group, names_.Buffer(range.life->buffer), range.begin};
    if (range.producer) held.producer = DescribeStep(names_, *range.producer);
    // The buffer has the name of its first value.
    if (range.result != nullptr && !held.producer->name.empty()) {
      held.name = held.producer->name;
    }
    for (const uint32_t use : range.uses) {
      held.uses.push_back({use, MarkOf(use)});
    }
    if (!range.uses.empty() && !IsOutput(range)) {
      held.last_use = DescribeStep(names_, range.uses.back());
    }
    return held;
  }

  void AddTimeline(const Timeline& timeline, bool has_peak) {
    // For each group, a heap of the times at which its live members end.
    llvm::DenseMap<size_t, std::vector<int64_t>> endings;
    for (const ValueLiveRange& range : SplitLives(program_, timeline)) {
      if (range.life->bytes.empty()) continue;
      const size_t group = Join(GroupOf(range, timeline.entry == nullptr));
      std::vector<int64_t>& ends = endings[group];
      while (!ends.empty() && ends.front() <= range.begin) {
        std::ranges::pop_heap(ends, std::greater<>());
        ends.pop_back();
      }
      ends.push_back(range.end);
      std::ranges::push_heap(ends, std::greater<>());
      int64_t& at_once = rank_.groups[group].at_once;
      at_once = std::max<int64_t>(at_once, std::ssize(ends));
      if (has_peak && range.begin <= rank_.peak_time &&
          rank_.peak_time < range.end) {
        rank_.held.push_back(ValueOf(range, group));
      }
      if (rank_.rewritten_bytes > 0 && rank_.groups[group].count == 1) {
        rank_.samples.push_back(ValueOf(range, group));
      }
    }
  }

  void Hold(LiveValue held, ValueGroup group) {
    group.name = FoldLayerNumbers(held.name);
    held.group = Join(std::move(group));
    ++rank_.groups[held.group].at_once;
    rank_.held.push_back(std::move(held));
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
      if (const auto use = first_use.find(i); use != first_use.end()) {
        held.producer = DescribeStep(names_, use->second);
      }
      Hold(std::move(held),
           {.space = space, .role = RoleOfBuffer(i), .bytes = buffer.size()});
    }
  }

  void AddUnread() {
    if (program_.table->unread_weights() == nullptr) return;
    for (const fb::UnreadWeight* weight : *program_.table->unread_weights()) {
      Hold({.name = names_.Text(weight->name())},
           {.space = Space::kWeight,
            .made = {kUnreadWeight},
            .bytes = Bounded(weight->size())});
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

Baseline CaptureBaseline(const Plan& plan, llvm::json::Object options) {
  Baseline baseline{Printable(plan.root().producer()->string_view()),
                    std::move(options)};
  const bool has_axes = !AxisNames(plan).empty();
  std::optional<uint32_t> previous;
  for (const RankSummary& rank : Summarize(plan).ranks) {
    if (has_axes && std::exchange(previous, rank.program) == rank.program) {
      ++baseline.runs.back().rank_count;
    } else {
      baseline.runs.push_back(RankRecorder(plan, rank).Record());
    }
  }
  return baseline;
}

}  // namespace memplan
