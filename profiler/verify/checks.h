// The checks that Verify is made of, one source file each.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "profiler/verify/findings.h"
#include "runtime/core/plan.h"
#include "runtime/session/names.h"

namespace memplan {

// Which steps are certain to finish before which others start. It compares
// steps of one entry point, within one pass through any loop.
class StepOrder {
 public:
  explicit StepOrder(const Program& program);

  bool Precedes(uint32_t first, uint32_t second) const;

  // Records of an event that has one, and waits for an event that has none.
  const std::vector<uint32_t>& misused_events() const { return misused_; }

 private:
  std::span<const fb::Step> steps_;
  // knowledge_[knows_[step]][stream] is the last step of another stream that
  // the step has waited for.
  std::vector<std::vector<std::optional<uint32_t>>> knowledge_;
  std::vector<uint32_t> knows_;
  std::vector<uint32_t> misused_;
};

// A rank's place in the group that one of its communicators names.
struct Membership {
  uint32_t group = 0;
  uint32_t member = 0;
  std::span<const uint32_t> members;
};

// What tells the ranks of one program apart.
struct RankContext {
  uint32_t rank = 0;
  // One for each of the program's variables; 0 unless it is a rank binding.
  std::vector<int64_t> values;
  // One for each of its communicators.
  std::vector<Membership> memberships;
};

// For each program, its ranks in ascending order.
using RanksByProgram = std::vector<std::vector<RankContext>>;

RanksByProgram GroupRanksByProgram(const Plan& plan);

// Checks that every operand of an entry point finds the value that it expects,
// whatever the offsets are and however the streams interleave.
void CheckDataflow(const Program& program, const fb::EntryPoint& entry,
                   const StepOrder& order, const Names& names,
                   Findings& findings);

// Checks that each step of a streamed stretch finds its rows in its buffers.
void CheckRows(const Program& program, const fb::EntryPoint& entry,
               const Names& names, Findings& findings);

// Whether CheckCollectiveOverlaps judges how the step's operands overlap.
constexpr bool MayNestOperands(Op op) {
  return Communicates(op) && op != Op::kExchange && op != Op::kAllToAll;
}

// On each of the program's ranks, a collective's operands must either be apart
// or the smaller must be exactly that member's part of the larger.
void CheckCollectiveOverlaps(const Program& program,
                             std::span<const RankContext> ranks,
                             const Names& names, Findings& findings);

// Plays each entry point on all ranks, with every step that communicates
// blocking, in list order, until its partners have reached theirs. The order of
// play cannot change the outcome, since a step that can complete stays so.
// Takes a few operations for each transfer of each rank.
void CheckTransfers(const Plan& plan, const RanksByProgram& ranks_by_program,
                    Findings& findings);

// Ports of one name must agree in type and in whole shape, and the ranks' parts
// of an output must cover it. Ranks that came from separate models, with no
// layout between them, share no ports.
void CheckSharedPorts(const Plan& plan, const RanksByProgram& ranks_by_program,
                      Findings& findings);

}  // namespace memplan
