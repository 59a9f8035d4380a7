// Reports as JSON. Scripts depend on these keys: only ever add to them.
#pragma once

#include "llvm/Support/JSON.h"
#include "profiler/measure/profile.h"
#include "profiler/report/inspection.h"
#include "profiler/report/json_rows.h"
#include "profiler/report/summary.h"

namespace memplan {

inline constexpr int kJsonSchemaVersion = 1;

// These add their keys to a report. The first returns the value of "ranks",
// which does not borrow the plan.
[[nodiscard]] JsonRows AddSummaryJson(const Plan& plan, const Summary& summary,
                                      llvm::json::Object& report);
void AddPeakJson(const Peak& peak, llvm::json::Object& report);
void AddInspectionJson(const Inspection& inspection,
                       llvm::json::Object& report);
void AddProfileJson(const Profile& profile, llvm::json::Object& report);

}  // namespace memplan
