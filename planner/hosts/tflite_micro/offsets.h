// Chooses one set of offsets for all the targets that a model is planned for.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "llvm/Support/Error.h"
#include "planner/hosts/host.h"
#include "planner/hosts/tflite_micro/blocks.h"

namespace memplan::tflite {

// By tensor. Nothing if the file's own serve the goal as well as any found.
// What is tried does not depend on the file's offsets, so a file that has the
// answer gets no other.
llvm::Expected<std::optional<std::vector<int32_t>>> ChooseOffsets(
    const Analysis& analysis, const ReplanGoal& goal);

}  // namespace memplan::tflite
