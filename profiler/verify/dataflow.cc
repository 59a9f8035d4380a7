#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "llvm/ADT/SmallVector.h"
#include "profiler/verify/checks.h"
#include "profiler/verify/lives.h"

namespace memplan {
namespace {

// What a buffer holds at some point of the walk.
struct Value {
  uint32_t version = 0;
  // False while some way here leaves it unwritten.
  bool certain = false;
  // The steps that wrote it first and last; none before the call.
  std::optional<uint32_t> creator;
  std::optional<uint32_t> writer;
};

struct Region {
  uint32_t opener = 0;
  // Of a loop.
  std::set<uint32_t> carried;
  // Of an if: the buffers that it writes, as they were before it, and as the
  // first arm left them once the second has begun.
  std::map<uint32_t, Value> before;
  std::map<uint32_t, Value> first_arm;
};

// The steps that a later access must follow.
struct Accesses {
  std::optional<uint32_t> write;
  // The last of each stream.
  llvm::SmallVector<uint32_t, 2> reads;
};

class Walk {
 public:
  Walk(const Program& program, const StepOrder& order, const Names& names,
       Findings& findings)
      : program_(program),
        order_(order),
        names_(names),
        findings_(findings),
        values_(program.buffers.size()),
        accesses_(program.buffers.size()) {}

  void Run(const fb::EntryPoint& entry) {
    for (size_t i = 0; i < values_.size(); ++i) {
      const Space space = program_.buffers[i].space();
      if (space == Space::kWeight || space == Space::kState)
        values_[i] = {1, true};
    }
    for (const fb::Port& input : AsSpan(entry.inputs())) {
      const uint32_t buffer = program_.BufferOf(input.operand());
      if (values_[buffer].certain) {
        findings_.Add("two inputs share '{0}'", names_.Buffer(buffer));
      }
      values_[buffer] = {1, true};
    }
    const uint32_t begin = entry.steps()->begin();
    for (uint32_t i = begin; i < begin + entry.steps()->count(); ++i) {
      if (findings_.full()) return;
      Visit(i);
    }
    for (const fb::Port& input : UnchangedInputs(entry)) {
      if (const auto writer =
              values_[program_.BufferOf(input.operand())].writer) {
        findings_.Add("{0} overwrites input '{1}', which the caller keeps",
                      names_.Step(*writer), names_.Text(input.name()));
      }
    }
    for (const fb::Port& output : AsSpan(entry.outputs())) {
      if (output.operand().access() == Access::kAbsent) continue;
      CheckValue(output.operand(), [&] {
        return Format("output '{0}'", names_.Text(output.name()));
      });
    }
  }

 private:
  void Visit(uint32_t index) {
    const fb::Step& step = program_.steps[index];
    std::set<uint32_t> written;
    for (const fb::Operand& operand : program_.OperandsOf(step)) {
      if (operand.access() == Access::kAbsent) continue;
      CheckValue(operand, [&] { return names_.Step(index); });
      CheckOrdered(operand, index);
      CheckIndices(operand, index);
      if (Writes(operand.access())) written.insert(program_.BufferOf(operand));
    }
    if (!IsControl(step.op()) && !MayNestOperands(step.op())) {
      CheckOverlaps(index);
    }
    for (const uint32_t buffer : written) Overwrite(buffer, index);

    if (OpensRegion(step.op())) {
      regions_.push_back({index, std::move(written)});
    } else if (step.op() == Op::kElse) {
      for (const auto& [buffer, value] : regions_.back().before) {
        regions_.back().first_arm[buffer] =
            std::exchange(values_[buffer], value);
      }
    } else if (step.op() == Op::kEnd) {
      JoinArms(regions_.back());
      regions_.pop_back();
    }
  }

  void CheckValue(const fb::Operand& operand,
                  llvm::function_ref<std::string()> user) {
    const uint32_t buffer = program_.BufferOf(operand);
    const Value& value = values_[buffer];
    if (value.version > operand.version() && value.writer) {
      findings_.Add(
          "{0} needs version {1} of '{2}', but {3} has overwritten it", user(),
          operand.version(), names_.Buffer(buffer), names_.Step(*value.writer));
    } else if (value.version != operand.version()) {
      findings_.Add("{0} needs version {1} of '{2}', which is at version {3}",
                    user(), operand.version(), names_.Buffer(buffer),
                    value.version);
    } else if (Reads(operand.access()) && !value.certain &&
               !Extent(program_.LayoutOf(operand)).empty()) {
      findings_.Add("{0} reads '{1}', which may not have been written", user(),
                    names_.Buffer(buffer));
    }
  }

  void CheckOrdered(const fb::Operand& operand, uint32_t step) {
    const uint32_t buffer = program_.BufferOf(operand);
    if (program_.buffers[buffer].space() == Space::kWeight) return;
    const auto follow = [&](uint32_t earlier) {
      if (earlier == step || order_.Precedes(earlier, step)) return;
      findings_.Add(
          "{0} on stream {1} and {2} on stream {3} race for '{4}': no event "
          "orders them",
          names_.Step(earlier), int{program_.steps[earlier].stream()},
          names_.Step(step), int{program_.steps[step].stream()},
          names_.Buffer(buffer));
    };
    Accesses& seen = accesses_[buffer];
    if (seen.write) follow(*seen.write);
    if (Writes(operand.access())) {
      for (const uint32_t read : seen.reads) follow(read);
      seen = {step};
      return;
    }
    const auto* const same_stream =
        std::ranges::find_if(seen.reads, [&](uint32_t read) {
          return program_.steps[read].stream() == program_.steps[step].stream();
        });
    if (same_stream != seen.reads.end()) seen.reads.erase(same_stream);
    seen.reads.push_back(step);
  }

  // A loop's index means nothing outside the loop.
  void CheckIndices(const fb::Operand& operand, uint32_t step) {
    for (const fb::Term& term : program_.TermsOf(operand)) {
      const fb::Variable& variable = program_.variables[term.variable()];
      if (variable.kind() != fb::VariableKind::kLoopIndex) continue;
      const bool inside = std::ranges::any_of(regions_, [&](const Region& r) {
        const fb::Step& opener = program_.steps[r.opener];
        return opener.op() == Op::kLoop &&
               program_.AttributesOf(opener).variable() == term.variable();
      });
      if (!inside) {
        findings_.Add("{0} uses the index '{1}' outside its loop",
                      names_.Step(step), names_.Text(variable.name()));
      }
    }
  }

  void CheckOverlaps(uint32_t index) {
    const fb::Step& step = program_.steps[index];
    const auto operands = program_.OperandsOf(step);
    const auto first_result =
        std::ranges::find(operands, Access::kWrite, &fb::Operand::access);
    for (const fb::Operand& result : operands) {
      // An unknown operator's mutations are the model's own business.
      if (!Writes(result.access()) ||
          (step.op() == Op::kOpaque && result.access() == Access::kUpdate)) {
        continue;
      }
      for (size_t i = 0; i < operands.size(); ++i) {
        const bool may_coincide = first_result != operands.end() &&
                                  &result == &*first_result &&
                                  operands[i].access() == Access::kRead &&
                                  IsInPlaceSafe(step.op(), i);
        if (&operands[i] != &result &&
            Collide(operands[i], result, may_coincide)) {
          findings_.Add(
              "{0} overwrites its operand {1} in '{2}' while using it",
              names_.Step(index), i, names_.Buffer(program_.BufferOf(result)));
        }
      }
    }
  }

  bool Collide(const fb::Operand& a, const fb::Operand& b,
               bool may_coincide) const {
    if (a.access() == Access::kAbsent ||
        program_.BufferOf(a) != program_.BufferOf(b)) {
      return false;
    }
    const auto key = [](const fb::Term& term) {
      return std::pair(term.variable(), term.stride());
    };
    if (!std::ranges::equal(program_.TermsOf(a), program_.TermsOf(b), {}, key,
                            key)) {
      return true;
    }
    const Layout first = program_.LayoutOf(a);
    const Layout second = program_.LayoutOf(b);
    return !(may_coincide && SameElements(first, second)) &&
           MayOverlap(first, second);
  }

  void Overwrite(uint32_t buffer, uint32_t step) {
    Value& value = values_[buffer];
    for (Region& region : regions_) {
      if (program_.steps[region.opener].op() == Op::kIf) {
        region.before.try_emplace(buffer, value);
      } else if (value.version > 0 && value.creator < region.opener &&
                 !region.carried.contains(buffer)) {
        findings_.Add(
            "{0} overwrites '{1}', which the loop's next iteration needs",
            names_.Step(step), names_.Buffer(buffer));
      }
    }
    value = {value.version + 1, value.version == 0 || value.certain,
             value.version == 0 ? step : value.creator, step};
  }

  void JoinArms(Region& region) {
    region.first_arm.insert(region.before.begin(), region.before.end());
    for (const auto& [buffer, other] : region.first_arm) {
      Value& value = values_[buffer];
      const bool certain = value.certain && other.certain;
      if (other.version > value.version) value = other;
      value.certain = certain;
    }
  }

  const Program& program_;
  const StepOrder& order_;
  const Names& names_;
  Findings& findings_;
  std::vector<Value> values_;
  std::vector<Accesses> accesses_;
  std::vector<Region> regions_;
};

}  // namespace

void CheckDataflow(const Program& program, const fb::EntryPoint& entry,
                   const StepOrder& order, const Names& names,
                   Findings& findings) {
  Walk(program, order, names, findings).Run(entry);
}

StepOrder::StepOrder(const Program& program) : steps_(program.steps) {
  const uint32_t streams = program.table->streams();
  knowledge_.emplace_back(streams);
  std::vector<std::optional<uint32_t>> recorder(program.table->events());
  for (const fb::EntryPoint* entry : *program.table->entry_points()) {
    const uint32_t begin = entry->steps()->begin();
    std::vector<uint32_t> current(streams, 0);
    for (uint32_t i = begin; i < begin + entry->steps()->count(); ++i) {
      const fb::Step& step = steps_[i];
      if (IsEvent(step.op())) {
        auto& record = recorder[program.AttributesOf(step).event()];
        const bool recorded = record >= begin;
        if (recorded != (step.op() == Op::kWait)) {
          misused_.push_back(i);
        } else if (!recorded) {
          record = i;
        } else {
          auto known = knowledge_[knows_[*record]];
          known[steps_[*record].stream()] = record;
          for (uint32_t s = 0; s < streams; ++s) {
            known[s] =
                std::max(known[s], knowledge_[current[step.stream()]][s]);
          }
          current[step.stream()] = static_cast<uint32_t>(knowledge_.size());
          knowledge_.push_back(std::move(known));
        }
      }
      knows_.push_back(current[step.stream()]);
    }
  }
}

bool StepOrder::Precedes(uint32_t first, uint32_t second) const {
  const uint8_t stream = steps_[first].stream();
  if (stream == steps_[second].stream()) return first < second;
  return knowledge_[knows_[second]][stream] >= first;
}

}  // namespace memplan
