// The heap that one XNNPACK delegate takes, as of ExecuTorch 1.6.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "llvm/Support/Error.h"
#include "planner/hosts/executorch/program.h"
#include "planner/hosts/executorch/xnnpack_graph.h"
#include "planner/hosts/executorch/xnnpack_operators.h"

namespace memplan::pte::xnnpack {

// Each size is below kTooManyBytes.
struct DelegateMemory {
  // All delegates share one, of the largest size.
  int64_t workspace_bytes = 0;
  int64_t packed_bytes = 0;
  int64_t operator_bytes = 0;
  int64_t pointer_bytes = 0;
  // Held only while it loads, and only while it plans its workspace.
  int64_t loading_bytes = 0;
  int64_t planning_bytes = 0;
  NamedSizes named;
};

// For a call with arguments of these shapes. An error says why it is unknown.
llvm::Expected<DelegateMemory> MemoryOfDelegate(
    std::span<const std::byte> blob, std::span<const Shape> arguments,
    const Processor& processor, Budget& budget);

}  // namespace memplan::pte::xnnpack
