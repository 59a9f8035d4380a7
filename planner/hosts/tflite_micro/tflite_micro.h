// TFLite Micro, the host of .tflite files.
#pragma once

#include "planner/hosts/host.h"
#include "planner/hosts/tflite_micro/rewrite/rewrite.h"
#include "planner/hosts/tflite_micro/tensor_arena.h"
#include "planner/import/tflite/lower.h"

namespace memplan::tflite {

// One arena, the head of the tensor arena, and a step for each operator and
// each entry into a subgraph.
llvm::Expected<HostModel> ReadHostModel(std::span<const std::byte> file,
                                        Sharing sharing);

// Writes the OfflineMemoryAllocation metadata. If a plan that seems no larger
// would enlarge the head once the host adds its kernels' scratch, the file's
// own offsets are written instead: -1 where it has none.
llvm::Expected<std::string> WriteHostPlan(std::span<const std::byte> file,
                                          Sharing sharing,
                                          const HostPlan& plan);

inline constexpr Host kHost = {.id = fb::Host::kTfliteMicro,
                               .read = ReadHostModel,
                               .write = WriteHostPlan,
                               .lower = LowerModel,
                               .need = TensorArenaOf,
                               .rewrite = RewriteModel};

}  // namespace memplan::tflite
