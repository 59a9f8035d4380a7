// What the gate remembers of a plan. All text is Printable().
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "llvm/Support/Error.h"
#include "llvm/Support/JSON.h"
#include "llvm/Support/raw_ostream.h"
#include "profiler/report/buffer_facts.h"
#include "profiler/report/host_needs.h"

namespace memplan {

// Stand for an operator where the caller writes or reads a value.
inline constexpr const char* kCallerInput = "input";
inline constexpr const char* kCallerOutput = "output";
// Stands for the operator of a stored weight that no step reads.
inline constexpr const char* kUnreadWeight = "unread";

// A step, by what stays the same when a model is exported again.
struct StepMark {
  std::string op;
  std::string code;

  bool operator==(const StepMark&) const = default;
};

// Values that look alike, such as one from each layer. A buffer that steps
// overwrite in place holds several values in turn, so a step that stops
// running in place makes no new one.
struct ValueGroup {
  Space space = Space::kArena;
  // Only where a plan gives the buffer a role. Not part of the key.
  std::optional<MemoryKind> role;
  // Of weights and state, with numbers as '*'; of an input; and of a listed
  // buffer that is alone in its group.
  std::string name;
  // With numbers as '*'.
  std::string module;
  StepMark made;
  std::string shape;
  // Of each.
  int64_t bytes = 0;
  StepMark until;
  // The steps that name it after the first.
  int64_t uses = 0;
  // Its last use writes another value over it.
  bool overwritten = false;
  // The length of a life in a buffer list; 0 in a model.
  int64_t duration = 0;

  int64_t count = 0;
  // The most that are live together.
  int64_t at_once = 0;

  // The same for groups that differ at most in their counts.
  std::string Key() const;
};

// One value of the arena, or a weight, or state.
struct LiveValue {
  struct Use {
    int64_t time = 0;
    StepMark mark;
  };

  // Indexes RankBaseline::groups.
  size_t group = 0;
  std::string name;
  int64_t begin = 0;
  // For weights and state, the first step that uses them.
  std::optional<StepInfo> producer;
  // None for an output.
  std::optional<StepInfo> last_use;
  std::vector<Use> uses;
};

struct RankBaseline {
  // It stands for this many ranks in a row.
  uint32_t rank_count = 1;
  int64_t arena_bytes = 0;
  int64_t weight_bytes = 0;
  int64_t state_bytes = 0;
  int64_t lower_bound_bytes = 0;
  // Of a model as its file has it, which no rewrite changes. An older baseline
  // lacks them.
  std::optional<int64_t> as_given_bytes;
  std::optional<int64_t> stored_weight_bytes;
  // `as_given_bytes` with the inputs held for the whole call, as a PyTorch
  // caller holds them. A rewritten plan does not tell it.
  std::optional<int64_t> exported_peak_bytes;
  // What fusion, tiling and recomputation took off the live peak.
  int64_t rewritten_bytes = 0;
  double extra_flops_ratio = 0;
  // Of a host's model. An older baseline lacks them, and one in JSON lacks
  // `applied_bytes` and what each part is about.
  std::vector<TargetNeed> needs;
  // In the order of their first members.
  std::vector<ValueGroup> groups;
  // Smaller values are missing from `groups`.
  int64_t listed_from_bytes = 0;

  // These are known only from a plan.
  uint64_t fingerprint = 0;
  fb::Host host = fb::Host::kMemplan;
  int64_t peak_time = 0;
  std::optional<StepInfo> peak_step;
  // Those at the peak, the weights and the state.
  std::vector<LiveValue> held;
  // If `rewritten_bytes` is not 0, the first member of each arena group.
  std::vector<LiveValue> samples;
};

struct Baseline {
  // "memplan 0.3.0".
  std::string producer;
  // As `plan --json` prints them. The driver reads them by its table.
  llvm::json::Object options;
  // In the order of their ranks.
  std::vector<RankBaseline> runs;

  size_t CountRanks() const;
  const RankBaseline& OfRank(uint32_t rank) const;
};

Baseline CaptureBaseline(const Plan& plan, llvm::json::Object options);

// "layers.12.fc1" as "layers.*.fc1".
std::string FoldLayerNumbers(llvm::StringRef path);

// Teams commit these files, so every later release must open them: only add
// keys, and raise the version if an older memplan would misjudge a model
// without them.
void WriteBaselineJson(const Baseline& baseline, llvm::raw_ostream& out);

// Does not look inside the options.
llvm::Expected<Baseline> ReadBaselineJson(llvm::StringRef text);

// Adds the remedies to what is wrong with a baseline.
llvm::Error DamagedBaseline(const std::string& fault);

}  // namespace memplan
