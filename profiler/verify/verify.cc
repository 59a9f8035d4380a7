#include "profiler/verify/verify.h"

#include <algorithm>
#include <set>

#include "llvm/ADT/StringExtras.h"
#include "profiler/verify/address_map.h"
#include "profiler/verify/checks.h"
#include "profiler/verify/lives.h"
#include "schema/limits.h"

namespace memplan {
namespace {

class ProgramVerifier {
 public:
  ProgramVerifier(const Plan& plan, const Program& program, Findings& findings)
      : plan_(plan),
        program_(program),
        names_(plan, program),
        order_(program),
        findings_(findings) {}

  void Run() {
    for (const uint32_t step : order_.misused_events()) {
      findings_.Add(
          program_.steps[step].op() == Op::kWait
              ? "{0} waits for event {1}, which no earlier step records"
              : "{0} records event {1} a second time",
          names_.Step(step),
          program_.AttributesOf(program_.steps[step]).event());
    }
    int64_t peak_bytes = 0;
    for (const Timeline& timeline : DeriveTimelines(plan_, program_)) {
      if (timeline.entry != nullptr) {
        CheckDataflow(program_, *timeline.entry, order_, names_, findings_);
        CheckRows(program_, *timeline.entry, names_, findings_);
      }
      CheckSharing(timeline);
      peak_bytes =
          std::max(peak_bytes, PeakOf(LiveLevels(timeline.lives)).bytes);
    }
    CheckOffsets();
    CheckFigure("lower bound", program_.table->lower_bound_bytes(), peak_bytes);
    CheckFigure("size of the weights", program_.table->weight_bytes(),
                CheckApart(Space::kWeight) + IdleWeightBytes());
    CheckApart(Space::kState);
    CheckExternal();
  }

 private:
  // Each byte's owners must follow one another. That relation is transitive, so
  // it is enough to hold each owner against the one before.
  void CheckSharing(const Timeline& timeline) {
    std::vector<AddressMap<const Life*>> pools(program_.table->pools()->size());
    for (const Life& life : timeline.lives) {
      if (findings_.full()) return;
      const fb::Buffer& buffer = program_.buffers[life.buffer];
      const ByteRange range{buffer.offset() + life.bytes.begin,
                            buffer.offset() + life.bytes.end};
      AddressMap<const Life*>& owners = pools[buffer.pool()];
      const Life* longest = &life;
      owners.ForEach(range, [&](const Life* earlier, ByteRange shared) {
        CheckHandover(*earlier, life, shared);
        if (earlier->end > longest->end) longest = earlier;
      });
      // After a collision, keep the owner that has more left to collide with.
      if (longest == &life) owners.Claim(range, &life);
    }
  }

  // The end of a message: the first step from `time` on that reads the buffer,
  // if one does. Micro-batches share their origins, so it takes the step's
  // other operands to tell which one it is in.
  std::string NextReader(const Life& life, int64_t time) const {
    if (!life.last_user) return "";
    for (int64_t step = time; step <= *life.last_user; ++step) {
      bool reads = false;
      std::set<std::string> others;
      for (const fb::Operand& operand :
           program_.OperandsOf(program_.steps[step])) {
        if (operand.access() == Access::kAbsent) continue;
        const uint32_t buffer = program_.BufferOf(operand);
        if (buffer == life.buffer) {
          reads |= Reads(operand.access());
        } else {
          others.insert("'" + names_.Buffer(buffer) + "'");
        }
      }
      if (!reads) continue;
      return Format(
          "; {0} still reads '{1}'{2}{3}",
          names_.Step(static_cast<uint32_t>(step)), names_.Buffer(life.buffer),
          others.empty() ? "" : ", and also uses ", llvm::join(others, ", "));
    }
    return "";
  }

  void CheckHandover(const Life& earlier, const Life& later, ByteRange shared) {
    const auto both = [&] {
      return Format("'{0}' and '{1}' share bytes [{2}, {3})",
                    names_.Buffer(earlier.buffer), names_.Buffer(later.buffer),
                    shared.begin, shared.end);
    };
    if (later.begin < earlier.end) {
      findings_.Add("{0} while both are live, over steps [{1}, {2}){3}", both(),
                    later.begin, std::min(earlier.end, later.end),
                    NextReader(earlier, later.begin));
      return;
    }
    for (const uint32_t use : earlier.needed_until) {
      const auto birth = static_cast<uint32_t>(later.begin);
      if (order_.Precedes(use, birth)) continue;
      findings_.Add(
          "{0}, but no event orders {1} on stream {2} before {3} on stream {4}",
          both(), names_.Step(use), int{program_.steps[use].stream()},
          names_.Step(birth), int{program_.steps[birth].stream()});
    }
  }

  void CheckAligned(uint32_t buffer, int64_t alignment) {
    const int64_t offset = program_.buffers[buffer].offset();
    if (offset % alignment == 0) return;
    findings_.Add("'{0}' is at offset {1}, which is not a multiple of {2}",
                  names_.Buffer(buffer), offset, alignment);
  }

  void CheckOffsets() {
    for (uint32_t i = 0; i < program_.buffers.size(); ++i) {
      if (program_.buffers[i].space() != Space::kWeight) {
        CheckAligned(i, plan_.root().alignment());
      }
    }
    for (const fb::Constraint& asked : AsSpan(program_.table->constraints())) {
      CheckAligned(asked.buffer(), asked.alignment());
      const int64_t offset = program_.buffers[asked.buffer()].offset();
      if (asked.pinned() && offset != asked.pinned_offset()) {
        findings_.Add("'{0}' is pinned at offset {1}, but placed at {2}",
                      names_.Buffer(asked.buffer()), asked.pinned_offset(),
                      offset);
      }
    }
  }

  // Weights and state never share. Returns their total size.
  int64_t CheckApart(Space space) {
    AddressMap<uint32_t> owners;
    int64_t total_bytes = 0;
    for (uint32_t i = 0; i < program_.buffers.size(); ++i) {
      const fb::Buffer& buffer = program_.buffers[i];
      if (buffer.space() != space) continue;
      const ByteRange range{buffer.offset(), buffer.offset() + buffer.size()};
      owners.ForEach(range, [&](uint32_t other, ByteRange) {
        findings_.Add("'{0}' and '{1}' overlap outside the arena",
                      names_.Buffer(other), names_.Buffer(i));
      });
      owners.Claim(range, i);
      total_bytes += RoundUp(buffer.size(), plan_.root().alignment());
    }
    return total_bytes;
  }

  int64_t IdleWeightBytes() const {
    const auto* const unread = program_.table->unread_weights();
    if (unread == nullptr || program_.table->stored_weight_bytes()) return 0;
    int64_t bytes = 0;
    for (const fb::UnreadWeight* weight : *unread)
      bytes += std::clamp<int64_t>(weight->size(), 0, kMaxBytes - bytes);
    return bytes;
  }

  void CheckExternal() {
    std::set<uint16_t> taken;
    for (uint32_t i = 0; i < program_.buffers.size(); ++i) {
      const fb::Buffer& buffer = program_.buffers[i];
      if (buffer.space() != Space::kCaller ||
          taken.insert(buffer.pool()).second)
        continue;
      findings_.Add("'{0}' shares the caller's memory with another input",
                    names_.Buffer(i));
    }
  }

  void CheckFigure(const char* what, int64_t claimed, int64_t derived) {
    if (claimed == derived) return;
    findings_.Add("the plan gives the {0} as {1} bytes, but it is {2}", what,
                  claimed, derived);
  }

  const Plan& plan_;
  const Program& program_;
  Names names_;
  StepOrder order_;
  Findings& findings_;
};

void CheckPoolLimits(const Plan& plan, const Program& program,
                     Findings& findings) {
  for (const auto& [tier, bytes] : TierUses(plan, program)) {
    if (bytes <= tier->capacity().value_or(bytes)) continue;
    findings.Add("pool '{0}' holds {1} bytes, but its size is {2}",
                 Printable(tier->name()->string_view()), bytes,
                 *tier->capacity());
  }
  const auto cap = plan.root().options()->max_allocation();
  for (const fb::Pool* pool : *program.table->pools()) {
    if (!cap || pool->size() <= *cap) continue;
    findings.Add("arena '{0}' has {1} bytes, but one allocation may have {2}",
                 Printable(pool->name()->string_view()), pool->size(), *cap);
  }
}

std::vector<std::string> VerifyPrograms(const Plan& plan, bool with_limits) {
  Findings findings;
  const RanksByProgram ranks_by_program = GroupRanksByProgram(plan);
  for (uint32_t i = 0; i < plan.program_count(); ++i) {
    if (plan.program_count() > 1)
      findings.set_prefix(Format("program {0}: ", i));
    const Program program = plan.program(i);
    ProgramVerifier(plan, program, findings).Run();
    CheckCollectiveOverlaps(program, ranks_by_program[i], Names(plan, program),
                            findings);
    if (with_limits) CheckPoolLimits(plan, program, findings);
  }
  CheckTransfers(plan, ranks_by_program, findings);
  CheckSharedPorts(plan, ranks_by_program, findings);
  return findings.messages();
}

}  // namespace

std::vector<std::string> Verify(const Plan& plan) {
  return VerifyPrograms(plan, /*with_limits=*/true);
}

std::vector<std::string> VerifyPlacement(const Plan& plan) {
  return VerifyPrograms(plan, /*with_limits=*/false);
}

std::vector<TierUse> TierUses(const Plan& plan, const Program& program) {
  std::vector<TierUse> uses;
  const auto* tiers = plan.root().options()->tiers();
  if (tiers == nullptr || tiers->size() == 0) return uses;
  for (const fb::Tier* tier : *tiers) uses.push_back({tier});
  for (const fb::Pool* pool : *program.table->pools()) {
    uses[pool->tier()].bytes += pool->size();
  }
  return uses;
}

RanksByProgram GroupRanksByProgram(const Plan& plan) {
  RanksByProgram ranks_by_program(plan.program_count());
  for (uint32_t rank = 0; rank < plan.rank_count(); ++rank) {
    const fb::Rank& table = *plan.root().ranks()->Get(rank);
    const Program program = plan.program(table.program());
    RankContext& context = ranks_by_program[table.program()].emplace_back();
    context.rank = rank;
    uint32_t bound = 0;
    for (const fb::Variable& variable : program.variables) {
      context.values.push_back(variable.kind() == fb::VariableKind::kRankBinding
                                   ? table.bindings()->Get(bound++)
                                   : 0);
    }
    for (uint32_t i = 0; i < program.communicators.size(); ++i) {
      const auto members = plan.Members(rank, i);
      const auto place = std::ranges::lower_bound(members, rank);
      context.memberships.push_back(
          {table.groups()->Get(i),
           static_cast<uint32_t>(place - members.begin()), members});
    }
  }
  return ranks_by_program;
}

}  // namespace memplan
