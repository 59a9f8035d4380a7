// TFLite Micro, the host of .tflite files.
#pragma once

#include "planner/hosts/host.h"
#include "planner/hosts/tflite_micro/tensor_arena.h"
#include "planner/import/tflite/lower.h"

namespace memplan::tflite {

// One arena, the head of the tensor arena, and a step for each operator and
// each entry into a subgraph.
llvm::Expected<HostModel> ReadHostModel(std::span<const std::byte> file,
                                        Sharing sharing);

// Writes the OfflineMemoryAllocation metadata.
llvm::Expected<std::optional<std::string>> ReplanFile(
    std::span<const std::byte> file, const ReplanGoal& goal);

// A model that is rewritten for its smallest arena gets a metadata entry that
// says so, or each further request would add its share of arithmetic again.
llvm::Expected<RewrittenModel> RewriteFile(std::span<const std::byte> file,
                                           const RewriteGoal& goal);

inline constexpr Host kHost = {.id = fb::Host::kTfliteMicro,
                               .read = ReadHostModel,
                               .replan = ReplanFile,
                               .lower = LowerModel,
                               .need = TensorArenaOf,
                               .rewrite = RewriteFile};

}  // namespace memplan::tflite
