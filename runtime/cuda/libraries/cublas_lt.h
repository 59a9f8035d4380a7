// kMatmul on cuBLASLt.
#pragma once

#include <cublasLt.h>

#include <memory>

#include "runtime/core/device.h"
#include "runtime/cuda/libraries/common.h"

namespace memplan::cuda {

// Must outlive its steps. It holds no stream and no workspace, so steps on
// different streams can share it.
using CublasLt = Owned<cublasLtHandle_t, cublasLtDestroy>;

// Leaves `step` null if the library does not take the call, none of whose
// operands may be empty. Creates `library` when it is first needed.
Status PrepareMatmul(const Call& call, const BackendOptions& options,
                     CublasLt& library, std::unique_ptr<LibraryStep>& step);

}  // namespace memplan::cuda
