// cuBLASLt for matmul, and cuDNN for convolution and attention.
#pragma once

#include <cublasLt.h>
#include <cudnn.h>

#include <map>
#include <memory>
#include <vector>

#include "runtime/core/device.h"
#include "runtime/cuda/check.h"
#include "runtime/cuda/libraries/common.h"
#include "runtime/cuda/step.h"

namespace memplan::cuda {

// Must outlive its steps. It holds no stream and no workspace, so steps on
// different streams can share it.
using CublasLt = Owned<cublasLtHandle_t, cublasLtDestroy>;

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
Status PrepareMatmul(const Call& call, const BackendOptions& options,
                     CublasLt& library, std::unique_ptr<LibraryStep>& step);
Status PrepareConv(const Call& call, const BackendOptions& options,
                   Cudnn& library, std::unique_ptr<LibraryStep>& step);
Status PrepareAttention(const Call& call, Cudnn& library,
                        std::unique_ptr<LibraryStep>& step);

// Owns the libraries' handles, which it creates when a step first needs them,
// and the steps that it prepares. Serves one backend.
class Libraries {
 public:
  explicit Libraries(const BackendOptions& options) : options_(options) {}

  // Leaves `step` null for a call that no library takes, of any primitive.
  Status Prepare(const Call& call, const LibraryStep*& step);

 private:
  BackendOptions options_;
  CublasLt cublas_lt_;
  Cudnn cudnn_;
  // Null for a call that was turned down. Destroyed before the handles.
  std::map<std::vector<int64_t>, std::unique_ptr<LibraryStep>> steps_;
};

}  // namespace memplan::cuda
