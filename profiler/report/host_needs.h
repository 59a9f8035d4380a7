// All that another runtime needs for a model, as a plan records it. All text is
// Printable(), and all sizes are from 0 to kMaxBytes.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "runtime/core/plan.h"

namespace memplan {

// These three are HostPart, HostUnknown and HostNeed in plan.fbs.
struct NeedPart {
  std::string name;
  int64_t bytes = 0;
  std::string about;
};

struct NeedUnknown {
  std::string what;
  // In hexadecimal.
  std::string digest;
};

struct TargetNeed {
  // Empty for a host that has no choice of targets.
  std::string target;
  int64_t bytes = 0;
  std::optional<int64_t> applied_bytes;
  std::vector<NeedPart> parts;
  std::vector<std::string> refusals;
  std::vector<NeedUnknown> unknowns;

  // 0 if it has no such part.
  int64_t BytesOf(const std::string& part) const;
  // " on x86-64", or nothing.
  std::string Where() const { return target.empty() ? "" : " on " + target; }
};

// None for a plan of memplan's own runtime, or of an earlier release.
std::vector<TargetNeed> ReadNeeds(const Program& program);

// The first of the largest. There must be one.
const TargetNeed& LargestNeed(std::span<const TargetNeed> needs);

// Each refusal, or each unknown, once, and with its targets unless all have it.
// Empty if there is none; of many, only the first few.
std::string ListRefusals(std::span<const TargetNeed> needs);
std::string ListUnknowns(std::span<const TargetNeed> needs);

}  // namespace memplan
