// The largest value of a dynamic dimension, or of a configuration's setting,
// at which a model fits a capacity.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "planner/driver/planner.h"

namespace memplan {

struct Trial {
  int64_t value = 0;
  Planned planned;
};

struct Fitted {
  // As `--dim` takes it, or the setting.
  std::string dimension;
  // Nothing if not even the least value fits.
  std::optional<Trial> largest;
  // The next value up, which does not fit. Nothing if the model has none.
  std::optional<Trial> next;
  // Without `next`: the reader's refusal of it, or empty at the range's end.
  std::string refusal;
  int trials = 0;
};

// `vary` is a name that `--dim` takes, or `batch`, `seq` or `context`; for
// a configuration, those three, `lanes` or `microbatches`. The options'
// capacity only judges: the plans are made without it. Assumes that memory does
// not fall as the value grows.
llvm::Expected<Fitted> Fit(std::span<const InputFile> files,
                           const std::string& vary, PlanOptions options);

}  // namespace memplan
