#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

#include "llvm/Support/Error.h"
#include "planner/hosts/tflite_micro/offline_plan.h"
#include "planner/import/tflite/model.h"

namespace memplan::tflite {

// The file with these offsets, one for each tensor, as its plan. A plan that it
// has is overwritten where it lies; otherwise the file gains a prefix. Nothing
// is unpacked, so fields that we do not know survive. Only in the root table,
// which the prefix copies, are they refused.
llvm::Expected<std::string> WithOffsets(std::span<const std::byte> file,
                                        const Model& model,
                                        const OfflinePlan& old_plan,
                                        std::span<const int32_t> offsets);

}  // namespace memplan::tflite
