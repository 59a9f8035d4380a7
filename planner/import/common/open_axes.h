#pragma once

#include <span>
#include <vector>

#include "planner/import/common/dynamic_axes.h"
#include "planner/ir/refusal.h"
#include "planner/ir/unbound.h"

namespace memplan {

// Leaves a reader as UnboundDimensions.
class UnboundRefusal : public Refusal {
 public:
  // `listed` are the axes that the message asks for, one for each symbol.
  UnboundRefusal(std::span<const NamedAxis> listed, std::vector<OpenAxis> all);

  llvm::Error ToError() const {
    return llvm::make_error<UnboundDimensions>(what(), axes_);
  }

 private:
  std::vector<OpenAxis> axes_;
};

}  // namespace memplan
