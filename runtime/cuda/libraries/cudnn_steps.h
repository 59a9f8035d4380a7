// kConv and kPool on cuDNN.
#pragma once

#include <cudnn.h>

#include <memory>

#include "runtime/core/device.h"
#include "runtime/cuda/libraries/common.h"

namespace memplan::cuda {

// Must outlive its steps, each of which sets its stream before every launch.
using Cudnn = Owned<cudnnHandle_t, cudnnDestroy>;

// These leave `step` null if the library does not take the call, none of whose
// operands may be empty. They create `library` when it is first needed.
Status PrepareConv(const Call& call, const BackendOptions& options,
                   Cudnn& library, std::unique_ptr<LibraryStep>& step);
Status PreparePool(const Call& call, Cudnn& library,
                   std::unique_ptr<LibraryStep>& step);

}  // namespace memplan::cuda
