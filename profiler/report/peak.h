// Explains a rank's live peak.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "profiler/report/buffer_facts.h"

namespace memplan {

// What the caller has to do with a buffer.
enum class CallerRole : uint8_t {
  kNone,
  kInput,
  kOutput,
  // An input that must be the same after the call.
  kKeptInput,
  // An input that the model itself changes.
  kMutatedInput,
  // An input until steps overwrite it with an output.
  kInputThenOutput,
};

// One of the model's values, which a buffer holds from `step` on.
struct HeldValue {
  std::string name;
  // None for an input.
  std::optional<uint32_t> step;
};

// A way in which steps see a buffer, other than whole and in its own shape.
struct BufferView {
  std::string shape;
  // "reshaped", "permuted", "part" or "slices".
  const char* how = "";
  // The first that does.
  uint32_t step = 0;
};

// `bytes` are those that are live at the peak.
struct PeakBuffer : BufferFacts {
  std::string pool_name;
  CallerRole role = CallerRole::kNone;
  std::vector<HeldValue> values;
  // Indexes `values`: the one that it holds at the peak.
  size_t value_at_peak = 0;
  std::vector<BufferView> views;
  // How many steps in a row, the peak among them, do not name it.
  int64_t idle_steps = 0;
  // The first step after the peak that names it.
  std::shared_ptr<const StepInfo> next_use;
  // The step with which it dies, where that is later than `last_use`: the end
  // of a loop, or the last use of a result that may be a view of it.
  std::shared_ptr<const StepInfo> kept_by;
  bool kept_by_loop = false;
};

struct Peak {
  // Of the entry point that holds the peak.
  std::vector<Level> levels;
  // Of the others, one after another.
  std::vector<Level> other_levels;
  Level peak;
  std::optional<StepInfo> step;
  // The largest first.
  std::vector<PeakBuffer> buffers;
};

Peak ExplainPeak(const Plan& plan, uint32_t rank);

}  // namespace memplan
