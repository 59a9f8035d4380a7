#include "planner/hosts/executorch/dataflow.h"

#include <algorithm>
#include <map>
#include <set>

#include "llvm/ADT/BitVector.h"
#include "llvm/ADT/STLExtras.h"
#include "schema/support/error.h"

namespace memplan::pte {
namespace {

using Tensors = llvm::SmallVector<uint32_t, 2>;
using Kind = Instruction::Kind;

constexpr size_t kMaxOpenJumps = 256;
constexpr size_t kMaxFindings = 20;

// The write that destroyed a value.
struct Loss {
  uint32_t writer = 0;
  uint32_t position = 0;
};

// What holds at one point of a method. Losses are kept by value, not by byte:
// after a cond, its result is either arm's tensor, and the other arm may have
// reused that tensor's bytes.
struct Facts {
  // On every path here.
  llvm::BitVector written;
  // On some path here.
  std::vector<std::optional<Loss>> lost;
  // Written and not overwritten since, on some path here.
  std::vector<uint32_t> intact;
  // Values that Move or et_view has pointed at other tensors' bytes.
  std::map<uint32_t, Tensors> handles;

  void Join(const Facts& other) {
    written &= other.written;
    for (size_t i = 0; i < lost.size(); ++i) {
      if (!lost[i]) lost[i] = other.lost[i];
    }
    Unite(intact, other.intact);
    for (auto& [value, targets] : handles) {
      if (!other.handles.contains(value)) Unite(targets, Tensors{value});
    }
    for (const auto& [value, targets] : other.handles) {
      Unite(handles.try_emplace(value, Tensors{value}).first->second, targets);
    }
  }

  template <typename List>
  static void Unite(List& into, const List& more) {
    into.insert(into.end(), more.begin(), more.end());
    std::ranges::sort(into);
    into.erase(std::unique(into.begin(), into.end()), into.end());
  }
};

class Walk {
 public:
  Walk(const Method& method, Budget& budget)
      : method_(method),
        budget_(budget),
        base_of_(method.data.size()),
        first_seen_(method.data.size()),
        moved_to_(method.data.size()),
        updated_(method.data.size()) {
    flow_.touches.resize(method.instructions.size() + 1);
    flow_.carried.resize(method.data.size());
    facts_.written.resize(method.data.size());
    facts_.lost.resize(method.data.size());
    for (const Instruction& instruction : method.instructions) {
      if (instruction.kind == Kind::kMove && instruction.alias) {
        moved_to_.set(*instruction.alias);
      }
    }
  }

  llvm::Expected<Dataflow> Run() {
    Enter();
    MEMPLAN_RETURN_IF_ERROR(FollowInstructions());
    for (const uint32_t output : method_.outputs) {
      const Tensors holders = Read(output);
      flow_.output_holders.emplace_back();
      if (holders.size() == 1) flow_.output_holders.back() = holders[0];
    }
    for (const uint32_t input : method_.inputs) {
      if (updated_[input]) Note(input, /*writes=*/false);
    }
    flow_.results = std::move(flow_.touches.back());
    flow_.touches.pop_back();
    MEMPLAN_RETURN_IF_ERROR(budget_.Check());
    return std::move(flow_);
  }

 private:
  const Place& PlaceOf(uint32_t data) const {
    return *method_.data[data].place;
  }

  std::string StepName(uint32_t position) const {
    if (position == method_.instructions.size()) return "the caller";
    const Origin& origin = method_.instructions[position].origin;
    return Format("{0} ({1})", origin.name, origin.op);
  }

  void Report(std::string finding) {
    if (flow_.findings.size() < kMaxFindings &&
        !llvm::is_contained(flow_.findings, finding)) {
      flow_.findings.push_back(std::move(finding));
    }
  }

  void ReportLoss(uint32_t needed, const Loss& loss) {
    Report(Format(
        "{0} needs '{1}', but {2} has overwritten it with '{3}', in bytes "
        "[{4}, {5})",
        StepName(position_), method_.NameOf(needed), StepName(loss.position),
        method_.NameOf(loss.writer), PlaceOf(loss.writer).begin,
        PlaceOf(loss.writer).end));
  }

  void Hold(uint32_t data) {
    facts_.written.set(data);
    facts_.lost[data].reset();
    budget_.Spend(facts_.intact.size());
    if (!llvm::is_contained(facts_.intact, data)) facts_.intact.push_back(data);
  }

  void Enter() {
    std::vector<uint32_t> inputs;
    for (const uint32_t input : method_.inputs) {
      if (budget_.spent()) return;
      if (!IsPlanned(method_.data[input]) || facts_.written[input]) continue;
      for (const uint32_t other : inputs) {
        if (!PlaceOf(other).Overlaps(PlaceOf(input))) continue;
        Report(Format("the inputs '{0}' and '{1}' share bytes",
                      method_.NameOf(other), method_.NameOf(input)));
      }
      inputs.push_back(input);
      Hold(input);
    }
    for (uint32_t i = 0; i < method_.data.size() && !budget_.spent(); ++i) {
      const Data& data = method_.data[i];
      if (IsPlanned(data) && !facts_.written[i] &&
          (data.initialised || !data.name.empty())) {
        flow_.carried[i] = Carried::kYes;
        Hold(i);
      }
    }
  }

  // Walks the body of each loop a second time, for what it does to values that
  // its next iteration needs.
  llvm::Error FollowInstructions() {
    std::map<uint32_t, Facts> waiting;
    std::set<uint32_t> repeated;
    bool reachable = true;
    const auto wait_at = [&](uint32_t position) {
      const auto [found, added] = waiting.try_emplace(position, facts_);
      if (!added) found->second.Join(facts_);
      budget_.Spend(4 * method_.data.size());
    };
    while (true) {
      if (auto arriving = waiting.extract(position_)) {
        if (reachable) arriving.mapped().Join(facts_);
        facts_ = std::move(arriving.mapped());
        reachable = true;
      }
      if (position_ == method_.instructions.size()) {
        return llvm::Error::success();
      }
      const Instruction& instruction = method_.instructions[position_];
      if (reachable) Execute(instruction);
      uint32_t next = position_ + 1;
      if (reachable && instruction.kind == Kind::kJump) {
        const bool forwards = instruction.destination > position_;
        if (forwards) wait_at(instruction.destination);
        if (!forwards && repeated.insert(position_).second) {
          if (!instruction.always_jumps) wait_at(next);
          next = instruction.destination;
        } else {
          reachable = !instruction.always_jumps;
        }
      }
      position_ = next;
      MEMPLAN_RETURN_IF_ERROR(budget_.Check(1));
      if (waiting.size() > kMaxOpenJumps) {
        return BadInput("its jumps nest more than {0} deep", kMaxOpenJumps);
      }
    }
  }

  void Note(uint32_t data, bool writes) {
    // Costly, since it is kept.
    constexpr size_t kCost = 64;
    budget_.Spend(kCost);
    flow_.touches[position_].push_back({data, writes});
    if (writes) updated_.set(data);
  }

  // The planned tensors whose bytes the value may have.
  Tensors TargetsOf(uint32_t value) const {
    const auto handle = facts_.handles.find(value);
    if (handle != facts_.handles.end()) {
      Tensors targets = handle->second;
      llvm::erase_if(targets,
                     [&](uint32_t t) { return !IsPlanned(method_.data[t]); });
      return targets;
    }
    if (!IsPlanned(method_.data[value])) return {};
    return {base_of_[value].value_or(value)};
  }

  // Whether nothing has told yet where the value's contents come from.
  bool IsNew(uint32_t value) const {
    return IsPlanned(method_.data[value]) && !first_seen_[value] &&
           !facts_.written[value] && !facts_.handles.contains(value);
  }

  bool CouldBeViewOf(uint32_t view, uint32_t base) const {
    const Data& whole = method_.data[base];
    return whole.dtype == method_.data[view].dtype &&
           (PlaceOf(base) == PlaceOf(view) ||
            (whole.dynamic && PlaceOf(base).begin == PlaceOf(view).begin &&
             PlaceOf(base).Contains(PlaceOf(view))));
  }

  // Makes the value a view of the tensor that holds its bytes, if one does.
  bool FindBase(uint32_t value, bool or_part) {
    budget_.Spend(facts_.intact.size());
    std::optional<uint32_t> found;
    for (const uint32_t held : facts_.intact) {
      if (!PlaceOf(held).Contains(PlaceOf(value)) || !facts_.written[held] ||
          facts_.lost[held] || !(or_part || CouldBeViewOf(value, held))) {
        continue;
      }
      flow_.ties.emplace_back(value, held);
      if (!found || PlaceOf(held) == PlaceOf(value)) found = held;
    }
    base_of_[value] = found;
    return found.has_value();
  }

  // The exporter numbers a view after its base, and nothing between the two can
  // have had the same bytes. So the base is known even if it has been lost.
  void CheckBaseSurvives(uint32_t view) {
    for (uint32_t base = view; base-- > 0;) {
      budget_.Spend(1);
      if (!facts_.written[base] || !CouldBeViewOf(view, base)) continue;
      const std::optional<Loss>& loss = facts_.lost[base];
      if (loss && (loss->writer > view || !CouldBeViewOf(view, loss->writer))) {
        ReportLoss(base, *loss);
      }
      return;
    }
  }

  Tensors Read(uint32_t value, bool writes = false) {
    if (IsNew(value)) {
      first_seen_[value] = position_;
      if (!moved_to_[value]) CheckBaseSurvives(value);
      FindBase(value, /*or_part=*/true);
    }
    const bool is_handle = facts_.handles.contains(value);
    const Tensors targets = TargetsOf(value);
    for (const uint32_t target : targets) {
      Note(target, writes);
      if (moved_to_[target]) {
        flow_.untouchable = Format(
            "'{0}' is the target of a move, but may also be read without one",
            method_.NameOf(target));
      }
      if ((!is_handle || target == value) && !facts_.written[target]) {
        flow_.carried[target] = Carried::kYes;
        Hold(target);
      }
    }
    const uint32_t holder = is_handle ? value : base_of_[value].value_or(value);
    if (facts_.lost[holder]) ReportLoss(holder, *facts_.lost[holder]);
    return targets;
  }

  // Ties a result to an operand that it overlaps, and says if that survives.
  bool Survives(uint32_t operand, uint32_t result, Overlap allowed) {
    flow_.ties.emplace_back(operand, result);
    const Place& a = PlaceOf(operand);
    const Place& b = PlaceOf(result);
    if (allowed == Overlap::kAnyhow && (a.Contains(b) || b.Contains(a))) {
      return true;
    }
    if (allowed == Overlap::kNone || a.begin != b.begin || a.end < b.end) {
      Report(Format("{0} writes '{1}' over its operand '{2}' while using it",
                    StepName(position_), method_.NameOf(result),
                    method_.NameOf(operand)));
    }
    return allowed == Overlap::kCopies && a == b;
  }

  // `operands` gains the tensors written.
  void Write(uint32_t value, Overlap allowed, Tensors& operands) {
    if (!first_seen_[value]) first_seen_[value] = position_;
    const bool is_handle = facts_.handles.contains(value);
    for (const uint32_t target : TargetsOf(value)) {
      Note(target, /*writes=*/true);
      if (!is_handle) {
        Overwrite(target, allowed, operands);
        Hold(target);
      }
      operands.push_back(target);
    }
    facts_.lost[value].reset();
  }

  void Overwrite(uint32_t target, Overlap allowed, const Tensors& operands) {
    const auto overlaps = [&](uint32_t other) {
      return other != target && IsPlanned(method_.data[other]) &&
             PlaceOf(other).Overlaps(PlaceOf(target));
    };
    const auto may_be_same_state = [&](uint32_t other) {
      return flow_.carried[target] != Carried::kNo &&
             flow_.carried[other] != Carried::kNo &&
             PlaceOf(other) == PlaceOf(target);
    };
    Tensors spared;
    for (const uint32_t operand : operands) {
      if (overlaps(operand) && Survives(operand, target, allowed)) {
        spared.push_back(operand);
      }
    }
    const auto destroys = [&](uint32_t other) {
      // The same bytes under another name are spared too, and so are parts of
      // a whole that the plan assembles in place.
      return overlaps(other) && !may_be_same_state(other) &&
             llvm::none_of(spared, [&](uint32_t kept) {
               return PlaceOf(kept).Overlaps(PlaceOf(other));
             });
    };
    const Loss loss{target, position_};
    budget_.Spend(operands.size() + facts_.intact.size() * (spared.size() + 1));
    std::erase_if(facts_.intact, [&](uint32_t held) {
      if (!destroys(held)) return false;
      facts_.lost[held] = loss;
      return true;
    });
    for (const auto& [handle, targets] : facts_.handles) {
      budget_.Spend(targets.size() + 1);
      if (!facts_.lost[handle] && llvm::any_of(targets, destroys)) {
        facts_.lost[handle] = loss;
      }
    }
  }

  // Whether a mention that the file leaves in doubt gives the value its
  // contents. If the bytes belong to a tensor that it could be a view of, it is
  // taken for one: that only keeps the tensor longer.
  bool Defines(const Instruction& instruction, uint32_t value) {
    if (first_seen_[value] == position_) return true;
    if (!IsNew(value)) return false;
    first_seen_[value] = position_;
    if (!FindBase(value, /*or_part=*/instruction.kind != Kind::kDelegate)) {
      flow_.carried[value] = Carried::kPerhaps;
    }
    return true;
  }

  void Point(const Instruction& instruction) {
    const uint32_t alias = *instruction.alias;
    const uint32_t source = instruction.mentions[0].data;
    Tensors targets = TargetsOf(source);
    if (instruction.kind == Kind::kKernel) {
      // It may return its operand, or fill the tensor that it was given.
      Facts::Unite(targets, TargetsOf(alias));
    }
    const Data& from = method_.data[source];
    const Data& to = method_.data[alias];
    // Some releases of et_view insist that the two start at one address.
    if (instruction.kind == Kind::kView && from.place && to.place &&
        from.place->memory == to.place->memory &&
        from.place->begin == to.place->begin) {
      flow_.ties.emplace_back(source, alias);
    }
    facts_.handles[alias] = std::move(targets);
    facts_.lost[alias].reset();
  }

  // Whether the innermost loop around the current instruction holds that one.
  bool InThisLoop(uint32_t position) {
    for (uint32_t end = position_; end < method_.instructions.size(); ++end) {
      budget_.Spend(1);
      const Instruction& jump = method_.instructions[end];
      if (jump.kind == Kind::kJump && jump.destination <= position_) {
        return jump.destination <= position && position <= end;
      }
    }
    return false;
  }

  void Execute(const Instruction& instruction) {
    Tensors operands;
    Tensors results;
    for (const auto [value, role] : instruction.mentions) {
      if (budget_.spent()) return;
      const bool doubtful = role == Role::kUnknown || role == Role::kOverwrite;
      const bool defined = doubtful && Defines(instruction, value);
      if (defined && role == Role::kUnknown && base_of_[value]) {
        // If it is no view after all, it has just been written.
        Hold(*base_of_[value]);
      } else if (defined || role == Role::kWrite || role == Role::kOverwrite) {
        results.push_back(value);
        continue;
      }
      const Tensors targets = Read(value, role == Role::kUpdate);
      operands.append(targets);
      // The results of a cond's arms, which may go on sharing.
      for (const uint32_t target : targets) {
        if (PlaceOf(target) == PlaceOf(targets[0]) && target != targets[0]) {
          flow_.ties.emplace_back(target, targets[0]);
        }
      }
    }
    for (const uint32_t value : results) {
      if (budget_.spent()) return;
      const std::optional<Loss> earlier = facts_.lost[value];
      Write(value, instruction.overlap, operands);
      // One new row does not bring back those of the earlier turns.
      if (instruction.writes_a_row && earlier &&
          InThisLoop(earlier->position)) {
        facts_.lost[value] = earlier;
      }
    }
    if (instruction.alias) Point(instruction);
  }

  const Method& method_;
  Budget& budget_;
  Dataflow flow_;
  Facts facts_;
  // One past the last instruction stands for the caller.
  uint32_t position_ = 0;
  // These four are by tensor. The first is set for static views.
  std::vector<std::optional<uint32_t>> base_of_;
  std::vector<std::optional<uint32_t>> first_seen_;
  llvm::BitVector moved_to_;
  llvm::BitVector updated_;
};

}  // namespace

llvm::Expected<Dataflow> FollowValues(const Method& method, Budget& budget) {
  return Walk(method, budget).Run();
}

}  // namespace memplan::pte
