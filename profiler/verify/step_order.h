// Which steps of a program are certain to finish before which others start.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "runtime/core/plan.h"

namespace memplan {

// Compares steps of one entry point, within one pass through any loop.
class StepOrder {
 public:
  explicit StepOrder(const Program& program);

  bool Precedes(uint32_t first, uint32_t second) const;

  // Records of an event that has one, and waits for an event that has none.
  const std::vector<uint32_t>& misused_events() const { return misused_; }

 private:
  std::span<const fb::Step> steps_;
  // knowledge_[knows_[step]][stream] is the last step of another stream that
  // the step has waited for.
  std::vector<std::vector<std::optional<uint32_t>>> knowledge_;
  std::vector<uint32_t> knows_;
  std::vector<uint32_t> misused_;
};

}  // namespace memplan
