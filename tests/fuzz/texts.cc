// The small readers: .npy files, baselines and token lists. Each sees every
// input.

#include <cstdlib>

#include "cli/token_text.h"
#include "planner/driver/option_table.h"
#include "profiler/gate/baseline.h"
#include "profiler/gate/gate_report.h"
#include "profiler/npy/npy.h"
#include "tests/fuzz/mutators/mutators.h"
#include "tests/fuzz/targets.h"

namespace memplan::fuzz {
namespace {

void CopyNpy(std::string_view file) {
  llvm::Expected<Array> array = ReadNpy(file);
  if (!Accepted(array)) return;
  std::string written;
  llvm::raw_string_ostream out(written);
  if (llvm::errorToBool(WriteNpy(*array, out))) return;
  llvm::Expected<Array> again = ReadNpy(written);
  if (!Accepted(again) || again->shape != array->shape ||
      (array->dtype != DType::kBF16 && *again != *array)) {
    std::abort();
  }
}

// A baseline is the old side of a comparison. The new side comes from a plan.
void CompareBaseline(std::string_view text) {
  llvm::Expected<Baseline> before = ReadBaselineJson(text);
  if (!Accepted(before)) return;
  WriteBaselineJson(*before, llvm::nulls());
  llvm::Expected<OptionValues> options = ReadOptionsJson(before->options);
  if (Accepted(options)) RecordOptions(ToPlanOptions(*options));
  Baseline now = *before;
  for (RankBaseline& rank : now.runs) {
    rank.arena_bytes = rank.weight_bytes = rank.state_bytes = 1 << 20;
    for (ValueGroup& group : rank.groups) group.bytes = 1 << 16;
  }
  GateResult result;
  CompareFigures(*before, now, {.percent = 1}, result);
  ExplainRegressions(*before, now, now, result);
  PrintGateText(result, llvm::nulls());
  PrintGateMarkdown(result, llvm::nulls());
  PrintGateJunit(result, llvm::nulls());
  llvm::json::Object report;
  AddGateJson(result, report);
}

}  // namespace

extern "C" int FuzzText(const uint8_t* data, size_t size) {
  CopyNpy(TextOf(data, size));
  CompareBaseline(TextOf(data, size));
  for (const bool lines_separate : {false, true}) {
    auto lists = ParseIdLists(TextOf(data, size), lines_separate);
    Accepted(lists);
  }
  return 0;
}

extern "C" size_t MutateText(uint8_t* data, size_t size, size_t max_size,
                             unsigned seed) {
  return MutateNumbers({data, size, max_size, seed});
}

}  // namespace memplan::fuzz
