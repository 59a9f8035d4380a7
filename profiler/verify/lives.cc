#include "profiler/verify/lives.h"

#include <algorithm>
#include <map>
#include <utility>

#include "schema/limits.h"

namespace memplan {
namespace {

class LifeDeriver {
 public:
  LifeDeriver(const Plan& plan, const Program& program,
              const fb::EntryPoint& entry)
      : program_(program),
        entry_(entry),
        alignment_(plan.root().alignment()),
        begin_(entry.steps()->begin()),
        end_(begin_ + entry.steps()->count()) {}

  std::vector<Life> Derive() {
    for (const fb::Port& input : AsSpan(entry_.inputs())) {
      Life& life = LifeOf(input.operand(), begin_);
      life.from_start = true;
      life.to_end = input.operand().access() == Access::kUpdate;
    }
    for (const fb::Port& input : UnchangedInputs(entry_)) {
      LifeOf(input.operand(), begin_).to_end = true;
    }
    WalkSteps();
    for (const fb::Port& output : AsSpan(entry_.outputs())) {
      if (output.operand().access() == Access::kAbsent) continue;
      LifeOf(output.operand(), begin_).to_end = true;
    }
    for (uint32_t i = end_; i-- > begin_;) FollowPossibleViews(i);

    std::vector<Life> lives;
    for (auto& [buffer, life] : lives_) {
      if (program_.buffers[buffer].space() != Space::kArena) continue;
      Settle(life);
      lives.push_back(std::move(life));
    }
    return lives;
  }

 private:
  Life& LifeOf(const fb::Operand& operand, uint32_t time) {
    const uint32_t buffer = program_.BufferOf(operand);
    const ByteRange bytes{0,
                          RoundUp(program_.buffers[buffer].size(), alignment_)};
    return lives_.try_emplace(buffer, Life{buffer, bytes, time, time + 1})
        .first->second;
  }

  void NeedUntil(Life& life, uint32_t step) const {
    for (uint32_t& known : life.needed_until) {
      if (program_.steps[known].stream() == program_.steps[step].stream()) {
        known = std::max(known, step);
        return;
      }
    }
    life.needed_until.push_back(step);
  }

  void WalkSteps() {
    std::optional<uint32_t> loop;
    for (uint32_t i = begin_; i < end_; ++i) {
      const fb::Step& step = program_.steps[i];
      if (step.op() == Op::kEnd && loop == step.partner()) loop = Around(*loop);
      around_.push_back(loop);
      for (const fb::Operand& operand : program_.OperandsOf(step)) {
        if (operand.access() != Access::kAbsent) Use(operand, i);
      }
      if (step.op() == Op::kLoop) loop = i;
    }
  }

  void Use(const fb::Operand& operand, uint32_t step) {
    Life& life = LifeOf(operand, step);
    if (!life.producer && !life.from_start) life.producer = step;
    life.last_user = step;
    NeedUntil(life, step);
    // Each iteration may reach what the others left at other offsets.
    for (auto loop = Around(step); loop; loop = Around(*loop)) {
      const fb::Step& opener = program_.steps[*loop];
      for (const fb::Term& term : program_.TermsOf(operand)) {
        if (term.variable() == program_.AttributesOf(opener).variable()) {
          NeedUntil(life, opener.partner());
        }
      }
    }
  }

  void FollowPossibleViews(uint32_t step) {
    const auto operands = program_.OperandsOf(program_.steps[step]);
    for (const fb::Operand& base : operands) {
      if (!base.may_alias() || !Reads(base.access())) continue;
      for (const fb::Operand& view : operands) {
        if (!view.may_alias() || view.access() != Access::kWrite) continue;
        const Life of_view = LifeOf(view, step);
        Life& life = LifeOf(base, step);
        life.to_end |= of_view.to_end;
        for (const uint32_t use : of_view.needed_until) NeedUntil(life, use);
      }
    }
  }

  // The kLoop of the innermost loop whose body holds the step.
  std::optional<uint32_t> Around(uint32_t step) const {
    return around_[step - begin_];
  }

  // A life that crosses either edge of a loop covers all of it.
  void Settle(Life& life) const {
    for (uint32_t& use : life.needed_until) {
      for (auto loop = Around(use); loop && *loop >= life.begin;
           loop = Around(*loop)) {
        use = program_.steps[*loop].partner();
      }
      life.end = std::max<int64_t>(life.end, use + 1);
    }
    if (life.to_end) life.end = std::max<int64_t>(life.end, end_);
    if (!life.producer) return;
    for (auto loop = Around(*life.producer);
         loop && program_.steps[*loop].partner() < life.end;
         loop = Around(*loop)) {
      life.begin = *loop;
    }
  }

  const Program& program_;
  const fb::EntryPoint& entry_;
  int64_t alignment_;
  uint32_t begin_;
  uint32_t end_;
  std::vector<std::optional<uint32_t>> around_;
  std::map<uint32_t, Life> lives_;
};

}  // namespace

std::vector<fb::Port> UnchangedInputs(const fb::EntryPoint& entry) {
  std::vector<fb::Port> unchanged;
  const auto* policies = entry.input_policies();
  if (policies == nullptr) return unchanged;
  for (uint32_t i = 0; i < entry.inputs()->size(); ++i) {
    const fb::Port& port = *entry.inputs()->Get(i);
    if (port.operand().access() == Access::kWrite &&
        policies->GetEnum<fb::InputPolicy>(i) != fb::InputPolicy::kOverwrite) {
      unchanged.push_back(port);
    }
  }
  return unchanged;
}

std::vector<Timeline> DeriveTimelines(const Plan& plan,
                                      const Program& program) {
  std::vector<Timeline> timelines;
  for (const fb::EntryPoint* entry : *program.table->entry_points()) {
    timelines.push_back({entry, LifeDeriver(plan, program, *entry).Derive()});
  }
  if (timelines.empty()) {
    std::vector<Life>& lives = timelines.emplace_back().lives;
    lives.reserve(program.table->spans()->size());
    for (const fb::Span& span : AsSpan(program.table->spans())) {
      lives.push_back(
          {span.buffer(), {span.low(), span.high()}, span.begin(), span.end()});
    }
  }
  for (Timeline& timeline : timelines) {
    const auto order = [](const Life& life) {
      return std::pair(life.begin, !life.from_start);
    };
    if (!std::ranges::is_sorted(timeline.lives, {}, order)) {
      std::ranges::stable_sort(timeline.lives, {}, order);
    }
  }
  return timelines;
}

std::vector<Level> LiveLevels(std::span<const Life> lives) {
  std::vector<Level> changes;
  changes.reserve(2 * lives.size());
  for (const Life& life : lives) {
    changes.push_back({life.begin, life.bytes.size()});
  }
  for (const Life& life : lives) {
    changes.push_back({life.end, -life.bytes.size()});
  }
  // A timeline's births are in order already.
  const auto births = std::span(changes).first(lives.size());
  const auto deaths = std::span(changes).last(lives.size());
  if (!std::ranges::is_sorted(births, {}, &Level::time)) {
    std::ranges::sort(births, {}, &Level::time);
  }
  std::ranges::sort(deaths, {}, &Level::time);
  std::ranges::inplace_merge(changes, changes.begin() + std::ssize(lives), {},
                             &Level::time);
  std::vector<Level> levels;
  levels.reserve(changes.size());
  // Unsigned, because a damaged plan's spans can add up to anything.
  uint64_t live = 0;
  for (const Level& change : changes) {
    if (levels.empty() || levels.back().time != change.time) {
      levels.push_back(change);
    }
    live += change.bytes;
    levels.back().bytes = static_cast<int64_t>(live);
  }
  return levels;
}

Level PeakOf(std::span<const Level> levels) {
  return levels.empty() ? Level{} : std::ranges::max(levels, {}, &Level::bytes);
}

}  // namespace memplan
