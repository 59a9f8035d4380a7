#include "profiler/report/peak.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "runtime/session/names.h"

namespace memplan {
namespace {

// Follows the buffers of a peak through their entry point's steps.
class PeakUseTracker {
 public:
  PeakUseTracker(const Plan& plan, const Program& program, Peak& peak)
      : program_(program), names_(plan, program), time_(peak.peak.time) {
    for (PeakBuffer& buffer : peak.buffers) {
      trails_.emplace(buffer.buffer, Trail{&buffer, buffer.begin - 1});
    }
  }

  void Follow(const fb::EntryPoint& entry) {
    for (const fb::Port& port : AsSpan(entry.inputs())) {
      if (Trail* trail = TrailOf(port.operand())) {
        trail->buffer->values = {{names_.Text(port.name())}};
        trail->written = &port.operand();
        trail->mutated = port.operand().access() == Access::kUpdate;
      }
    }
    const fb::Range& steps = *entry.steps();
    for (uint32_t i = steps.begin(); i < steps.begin() + steps.count(); ++i) {
      // A loop updates what it carries in name only.
      if (program_.steps[i].op() == Op::kLoop) continue;
      for (const fb::Operand& operand :
           program_.OperandsOf(program_.steps[i])) {
        Trail* trail = TrailOf(operand);
        if (trail == nullptr) continue;
        NoteUse(i, *trail);
        NoteView(i, operand, *trail);
        if (Writes(operand.access())) NoteWrite(i, operand, *trail);
      }
    }
    for (const auto& [index, trail] : trails_) Conclude(trail);
  }

 private:
  struct Trail {
    PeakBuffer* buffer;
    // The last use up to the peak.
    int64_t used_at;
    // The first write of the value that it holds.
    const fb::Operand* written = nullptr;
    bool mutated = false;
    bool overwritten = false;
    // Views are told apart by their axes that are longer than 1.
    std::set<std::pair<std::string_view, std::vector<int64_t>>> views;
  };

  Trail* TrailOf(const fb::Operand& operand) {
    if (operand.access() == Access::kAbsent) return nullptr;
    const auto found = trails_.find(program_.BufferOf(operand));
    return found == trails_.end() ? nullptr : &found->second;
  }

  std::shared_ptr<const StepInfo> Describe(uint32_t step) const {
    return std::make_shared<StepInfo>(DescribeStep(names_, step));
  }

  void NoteUse(uint32_t step, Trail& trail) const {
    if (step <= time_) {
      trail.used_at = step;
    } else if (!trail.buffer->next_use) {
      trail.buffer->next_use = Describe(step);
    }
  }

  void NoteView(uint32_t step, const fb::Operand& operand, Trail& trail) const {
    Layout layout = program_.LayoutOf(operand);
    // Broadcasts are how steps read, not views that the model took.
    std::vector<int64_t> shape(layout.shape.begin(), layout.shape.end());
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      if (layout.strides[axis] == 0 && shape[axis] > 1) shape[axis] = 1;
    }
    layout.shape = shape;
    const char* how = IsContiguous(layout) ? "reshaped" : "permuted";
    if (!CoversBuffer(layout, program_.buffers[trail.buffer->buffer].size())) {
      how = program_.TermsOf(operand).empty() ? "part" : "slices";
    }
    std::string described = DescribeLayout(layout);
    std::erase(shape, 1);
    const bool first = trail.views.empty();
    if (!trail.views.emplace(how, std::move(shape)).second) return;
    if (described == trail.buffer->shape &&
        (first || how == std::string_view("reshaped"))) {
      return;
    }
    trail.buffer->views.push_back({std::move(described), how, step});
  }

  void NoteWrite(uint32_t step, const fb::Operand& operand,
                 Trail& trail) const {
    PeakBuffer& buffer = *trail.buffer;
    trail.overwritten = true;
    // The parts of a concatenation are one value.
    if (trail.written != nullptr &&
        !MayOverlap(program_.LayoutOf(*trail.written),
                    program_.LayoutOf(operand))) {
      return;
    }
    trail.written = &operand;
    std::string name = names_.Text(names_.OriginOf(step).name());
    if (name.empty()) name = names_.Operator(step);
    if (!buffer.values.empty() && buffer.values.back().name == name) return;
    if (step <= time_) buffer.value_at_peak = buffer.values.size();
    buffer.values.push_back({std::move(name), step});
  }

  static CallerRole RoleOf(const Trail& trail) {
    const PeakBuffer& buffer = *trail.buffer;
    if (!buffer.is_input) {
      return buffer.is_output ? CallerRole::kOutput : CallerRole::kNone;
    }
    if (!buffer.is_output) return CallerRole::kInput;
    if (trail.mutated) return CallerRole::kMutatedInput;
    return trail.overwritten ? CallerRole::kInputThenOutput
                             : CallerRole::kKeptInput;
  }

  void Conclude(const Trail& trail) const {
    PeakBuffer& buffer = *trail.buffer;
    buffer.role = RoleOf(trail);
    if (trail.used_at < time_) {
      buffer.idle_steps =
          (buffer.next_use ? buffer.next_use->step : buffer.end) -
          trail.used_at - 1;
    }
    if (!buffer.is_output && buffer.last_use &&
        buffer.last_use->step + 1 < buffer.end) {
      const auto last = static_cast<uint32_t>(buffer.end - 1);
      buffer.kept_by = Describe(last);
      buffer.kept_by_loop = program_.steps[last].op() == Op::kEnd;
    }
  }

  const Program& program_;
  Names names_;
  int64_t time_;
  std::map<uint32_t, Trail> trails_;
};

}  // namespace

Peak ExplainPeak(const Plan& plan, uint32_t rank) {
  const Program program = plan.ProgramOfRank(rank);
  Peak result;
  Timeline highest;
  for (Timeline& timeline : DeriveTimelines(plan, program)) {
    std::vector<Level> levels = LiveLevels(timeline.lives);
    if (const Level peak = PeakOf(levels); peak.bytes > result.peak.bytes) {
      result.peak = peak;
      result.levels.swap(levels);
      highest = std::move(timeline);
    }
    result.other_levels.insert(result.other_levels.end(), levels.begin(),
                               levels.end());
  }
  const int64_t time = result.peak.time;
  if (result.peak.bytes > 0 && time >= 0 && time < std::ssize(program.steps)) {
    result.step =
        DescribeStep(Names(plan, program), static_cast<uint32_t>(time));
  }

  std::vector<Life>& lives = highest.lives;
  std::erase_if(lives, [&](const Life& life) {
    return life.begin > time || life.end <= time || life.bytes.empty();
  });
  std::ranges::stable_sort(lives, std::greater<>(),
                           [](const Life& life) { return life.bytes.size(); });
  result.buffers.reserve(lives.size());
  for (BufferFacts& facts : DescribeLives(plan, program, lives)) {
    facts.bytes = lives[result.buffers.size()].bytes.size();
    const fb::Pool& pool = *program.table->pools()->Get(facts.pool);
    result.buffers.push_back(
        {std::move(facts), Printable(pool.name()->string_view())});
  }
  if (highest.entry != nullptr) {
    PeakUseTracker(plan, program, result).Follow(*highest.entry);
  }
  return result;
}

}  // namespace memplan
