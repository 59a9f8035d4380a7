// The gate's judgement of a plan, and the values that make it need more than
// its baseline.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "profiler/gate/baseline.h"

namespace memplan {

// Values that changed in the same way, such as one in each layer.
struct GrowthCause {
  // Equal sizes are listed in this order. kHeld is no change: the value is
  // among the largest at the peak, and nothing more is known.
  enum class Change : uint8_t { kLivesLonger, kGrew, kAppeared, kHeld };

  Change change = Change::kHeld;
  // What they add to the live peak, the weights or the state.
  int64_t added_bytes = 0;
  int64_t count = 1;
  // Of the first of them.
  std::string name;
  std::optional<StepInfo> producer;
  std::optional<StepInfo> last_use;
  ValueGroup now;
  std::optional<ValueGroup> before;
  std::vector<uint32_t> ranks;
};

// The largest first. `now` must come from a plan. For the arena, it gives the
// values at the peak as kHeld if it finds no change.
std::vector<GrowthCause> FindGrowthCauses(const RankBaseline& before,
                                          const RankBaseline& now, Space space);

// The values at the peak as kHeld, the largest first.
std::vector<GrowthCause> ListHeldValues(const RankBaseline& now);

// A part of what a host needs.
struct PartCause {
  NeedPart now;
  std::string target;
  // None if it is listed for its size, and not for a change.
  std::optional<int64_t> before_bytes;

  int64_t added_bytes() const { return now.bytes - before_bytes.value_or(0); }
};

// By how much each figure may grow. At most one is not 0.
struct GrowthTolerance {
  int64_t bytes = 0;
  double percent = 0;
};

// One figure of a run of equal ranks.
struct FigureChange {
  // kUnrewrittenPeak is the live peak before fusion, tiling and recomputation.
  // Under a limit they would otherwise absorb a regression. The next two are
  // of the model as its file has it: what a runtime without our rewrites pays.
  // The last two are all that a host needs on one target, and the part of that
  // which no plan changes.
  enum class Figure : uint8_t {
    kArena,
    kWeights,
    kState,
    kUnrewrittenPeak,
    kExportedPeak,
    kStoredWeights,
    kHostNeed,
    kHostTail
  };
  enum class Outcome : uint8_t { kSame, kImproved, kTolerated, kRegressed };

  uint32_t rank = 0;
  uint32_t rank_count = 1;
  Figure figure = Figure::kArena;
  int64_t before_bytes = 0;
  int64_t now_bytes = 0;
  Outcome outcome = Outcome::kSame;
  // Of a host's figure: what the host calls it, and its target, if it has one.
  const char* label = nullptr;
  std::string target;

  bool regressed() const { return outcome == Outcome::kRegressed; }
  bool of_host() const { return figure >= Figure::kHostNeed; }
};

FigureChange::Outcome JudgeGrowth(int64_t before_bytes, int64_t now_bytes,
                                  GrowthTolerance tolerance);

// A test of the whole plan, such as a capacity.
struct GateCondition {
  std::string name;
  bool met = false;
  std::string sentence;
  // For a report that fails by it.
  const char* headline = "the model does not fit";
};

struct GateResult {
  // What was checked, and against what; the latter may be empty.
  std::string model;
  std::string baseline;
  size_t rank_count = 1;
  std::vector<FigureChange> figures;
  // Of the figures that regressed; the changes first, and the largest of them.
  std::vector<GrowthCause> causes;
  // Of a host's need, the largest first, and the operators that may have made
  // them grow.
  std::vector<PartCause> parts;
  std::vector<std::string> added_operators;
  std::vector<GateCondition> conditions;
  std::vector<std::string> notes;
  // As DescribeScope gives it.
  std::string scope;
  // The baseline is rewritten, so no difference from it is a failure.
  bool updated = false;

  bool passed() const;
};

// Adds figures, notes and a condition on the number of ranks.
void CompareFigures(const Baseline& before, const Baseline& now,
                    GrowthTolerance tolerance, GateResult& result);

// Whether the peak as exported regressed on a rank where the plan's did not, so
// that the plan cannot show why.
bool RewritesHideRegression(const GateResult& result);

// Adds the causes of the figures that regressed. `exported` is the model as
// given, and is read only if RewritesHideRegression.
void ExplainRegressions(const Baseline& before, const Baseline& now,
                        const Baseline& exported, GateResult& result);

}  // namespace memplan
