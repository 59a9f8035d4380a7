// The whole tensor arena that TFLite Micro needs.
//
//   | head: tensors and scratch |        | tail: tables, kernels' data |
//   | set-up, before there is a head -> | <- the tail grows as it goes |
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "llvm/Support/Error.h"
#include "planner/import/tflite/model.h"
#include "schema/plan_generated.h"

namespace memplan::tflite {

// What one such operator adds to the tail, without its tensors. `op.table` may
// be null for SLICE, PAD and CONCATENATION.
int64_t TailBytesOf(const Model& model, const OperatorInfo& op, fb::Target);

// What any tensor adds to the tail, even a constant.
int64_t TailBytesOfTensor(fb::Target);

// The least arena, aligned to 16, in which the host loads and runs the files as
// they are. Several share one allocator, and may be loaded in any order. On
// x86-64 the allocator is the Python package's, which records what it does.
llvm::Expected<fb::HostNeedT> TensorArenaOf(
    std::span<const std::span<const std::byte>> files, fb::Target);

}  // namespace memplan::tflite
