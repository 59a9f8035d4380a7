// kConv, kAttention and kAttentionBackward on cuDNN.
#pragma once

#include <cudnn.h>

#include <memory>

#include "runtime/core/device.h"
#include "runtime/cuda/check.h"
#include "runtime/cuda/libraries/common.h"

namespace memplan::cuda {

// Must outlive its steps, each of which sets its stream before every launch.
using Cudnn = Owned<cudnnHandle_t, cudnnDestroy>;

// Unless it is open already.
inline Status Open(Cudnn& library) {
  if (library.get() != nullptr) return {};
  const cudnnStatus_t result = cudnnCreate(library.out());
  if (result == CUDNN_STATUS_SUCCESS) return {};
  return Failure("cudnnCreate", cudnnGetErrorString(result));
}

// These leave `step` null if the library does not take the call, none of whose
// operands may be empty. They open `library` when it is first needed.
Status PrepareConv(const Call& call, const BackendOptions& options,
                   Cudnn& library, std::unique_ptr<LibraryStep>& step);
Status PrepareAttention(const Call& call, Cudnn& library,
                        std::unique_ptr<LibraryStep>& step);

}  // namespace memplan::cuda
