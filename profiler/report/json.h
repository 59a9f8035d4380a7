// Reports as JSON. Scripts depend on these keys: only ever add to them.
#pragma once

#include <cstddef>
#include <functional>

#include "llvm/Support/JSON.h"
#include "profiler/measure/profile.h"
#include "profiler/report/inspection.h"
#include "profiler/report/summary.h"

namespace memplan {

// A JSON list whose objects are made as they are printed. Each would take
// kilobytes to hold, and a job can have 65,536 ranks.
struct JsonRows {
  size_t size = 0;
  std::function<llvm::json::Object(size_t)> at;

  llvm::json::Array All() const {
    llvm::json::Array all;
    for (size_t i = 0; i < size; ++i) all.push_back(at(i));
    return all;
  }
};

inline constexpr int kJsonSchemaVersion = 1;

llvm::json::Value OrNull(const auto& maybe) {
  return maybe ? llvm::json::Value(*maybe) : nullptr;
}

inline llvm::json::Value TextOrNull(const std::string& text) {
  return text.empty() ? nullptr : llvm::json::Value(text);
}

llvm::json::Array JsonList(const auto& items, const auto& to_json) {
  llvm::json::Array list;
  for (const auto& item : items) list.push_back(to_json(item));
  return list;
}

// These add their keys to a report. The first returns the value of "ranks",
// which does not borrow the plan.
[[nodiscard]] JsonRows AddSummaryJson(const Plan& plan, const Summary& summary,
                                      llvm::json::Object& report);
void AddPeakJson(const Peak& peak, llvm::json::Object& report);
void AddInspectionJson(const Inspection& inspection,
                       llvm::json::Object& report);
void AddProfileJson(const Profile& profile, llvm::json::Object& report);

}  // namespace memplan
