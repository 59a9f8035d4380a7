// The answer of `fit`, and what limits it.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "llvm/Support/JSON.h"
#include "llvm/Support/raw_ostream.h"
#include "profiler/report/json.h"
#include "profiler/report/summary.h"

namespace memplan {

struct FitPoint {
  int64_t value = 0;
  Plan plan;
  Summary summary;
};

// See Fitted. At least one of the points is there.
struct FitResult {
  std::string dimension;
  std::optional<FitPoint> largest;
  std::optional<FitPoint> next;
  std::string refusal;

  const FitPoint& shown() const { return largest ? *largest : next.value(); }
};

void PrintFit(const FitResult& result, llvm::raw_ostream& out);
// Returns the value of "ranks".
[[nodiscard]] JsonRows AddFitJson(const FitResult& result,
                                  llvm::json::Object& report);

// Why the next value does not fit. Requires that there is one.
std::string DescribeMiss(const FitResult& result);

}  // namespace memplan
