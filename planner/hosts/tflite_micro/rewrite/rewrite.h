// Rewrites a model with stock operators, so that its tensor arena is smaller.
#pragma once

#include <cstddef>
#include <span>

#include "planner/hosts/host.h"

namespace memplan::tflite {

llvm::Expected<RewrittenModel> RewriteModel(std::span<const std::byte> file,
                                            const RewriteGoal& goal);

}  // namespace memplan::tflite
