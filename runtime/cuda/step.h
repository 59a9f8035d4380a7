// What the CUDA backend asks of a primitive's implementation.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <span>

#include "runtime/core/backend.h"

namespace memplan::cuda {

// Everything here may be captured into a CUDA graph: a launch only enqueues on
// `stream`, and never allocates, synchronises or reads device memory.
struct Context {
  cudaStream_t stream = nullptr;
  // This stream's part of the workspace, aligned to kWorkspaceAlignment.
  std::span<std::byte> workspace;
  // A kernel that meets an index out of range skips it and stores
  // Call::step + 1 here, with a plain write.
  uint32_t* bad_index_step = nullptr;
  // Our kernels are then loaded onto the GPU, and not launched.
  bool only_loads = false;
};

// A step that a library runs, prepared at load. Equal steps share one.
class LibraryStep {
 public:
  virtual ~LibraryStep() = default;

  virtual int64_t workspace_bytes() const = 0;
  // Whether the operands' addresses are as aligned as the prepared algorithm
  // needs. If not, the backend runs our own kernel instead.
  virtual bool Accepts(const Call& call) const noexcept = 0;
  // Code::kNoKernel means that the library has refused, and that no input has
  // changed, so our own kernel can still do the step.
  virtual Status Launch(const Call& call,
                        const Context& context) const noexcept = 0;
};

}  // namespace memplan::cuda
