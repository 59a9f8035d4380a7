// cuBLASLt for matmul, and cuDNN for convolution and attention.
#pragma once

#include <memory>

#include "runtime/core/device.h"
#include "runtime/cuda/step.h"

namespace memplan::cuda {

// Owns the libraries' handles, which it creates when a step first needs them,
// and the steps that it prepares. Serves one backend.
class Libraries {
 public:
  virtual ~Libraries() = default;

  // Leaves `step` null for a call that no library takes, of any primitive.
  virtual Status Prepare(const Call& call, const LibraryStep*& step) = 0;
};

std::unique_ptr<Libraries> MakeLibraries(const BackendOptions& options);

}  // namespace memplan::cuda
