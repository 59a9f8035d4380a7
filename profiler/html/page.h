// A plan as one HTML file that needs nothing else; see docs/inspect.md.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "llvm/Support/Error.h"
#include "llvm/Support/raw_ostream.h"
#include "runtime/core/plan.h"

namespace memplan {

// Of a run of one entry point on PageOptions::rank. See Profile.
struct PageMeasurement {
  uint32_t entry_point = 0;
  int64_t bytes = 0;
  int64_t live_bytes = 0;
};

struct PageOptions {
  std::string title;
  // The one that the page opens on.
  uint32_t rank = 0;
  std::optional<PageMeasurement> measured;
  // What is wrong with the plan.
  std::vector<std::string> findings;
};

// The table scrolls through a box that is as tall as all its rows, and browsers
// limit a box's height.
inline constexpr int64_t kMaxPageBuffers = 250'000;

// If the ranks together have more than kMaxPageBuffers, the page holds only
// `options.rank`, and says so. If that rank has more, this fails.
llvm::Error WritePage(const Plan& plan, const PageOptions& options,
                      llvm::raw_ostream& out);

}  // namespace memplan
