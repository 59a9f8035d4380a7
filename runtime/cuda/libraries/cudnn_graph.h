// cuDNN's graph API: operations on tensors in, one fused launch out.
#pragma once

#include <cudnn.h>

#include <cstdint>
#include <deque>
#include <memory>
#include <span>
#include <vector>

#include "runtime/cuda/libraries/common.h"

namespace memplan::cuda {

using CudnnDescriptor =
    Owned<cudnnBackendDescriptor_t, cudnnBackendDestroyDescriptor>;

cudnnDataType_t CudnnTypeOf(DType dtype);

// Strides count elements.
struct CudnnLayout {
  cudnnDataType_t type = CUDNN_DATA_FLOAT;
  std::vector<int64_t> shape;
  std::vector<int64_t> strides;

  // In C order.
  static CudnnLayout Packed(cudnnDataType_t type, std::vector<int64_t> shape);
  CudnnLayout Transposed(size_t first, size_t second) const;
};

// One entry for each spatial axis.
struct CudnnWindow {
  std::vector<int64_t> pads_before;
  std::vector<int64_t> pads_after;
  std::vector<int64_t> strides;
  std::vector<int64_t> dilations;
};

// Which tensor of a convolution is the result.
enum class ConvResult : uint8_t { kOutput, kInput, kFilter };

// What an engine may do. None may be nondeterministic, round its sums or its
// inputs, or use FFT or Winograd, which lose precision and spread a NaN to
// outputs whose windows do not hold it.
struct EngineRules {
  bool tensor_cores = true;
  // Compiling takes about a second for each shape.
  bool compiles = false;
  int64_t workspace_bytes = kLibraryWorkspaceBytes;
};

// Describe it, Build it, then Launch it. Every bound address must be aligned to
// kBufferAlignment. Borrows the library's handle.
class CudnnGraph {
 public:
  struct Value {
    cudnnBackendDescriptor_t descriptor = nullptr;
    CudnnLayout layout;
  };

  explicit CudnnGraph(cudnnHandle_t library) : library_(library) {}

  // Launch takes an address for each, in the order of these calls.
  Value Bound(CudnnLayout layout);
  // A value between two operations, which is never stored.
  Value Virtual(CudnnLayout layout);
  Value Number(float number);

  // These give `y` back.
  Value Pointwise(cudnnPointwiseMode_t mode, const std::vector<Value>& inputs,
                  Value y, int64_t index_axis = 0);
  Value Reduce(cudnnReduceTensorOp_t reduction, const Value& x, Value y);
  Value Matmul(const Value& a, const Value& b, Value y);
  Value Reshape(const Value& x, Value y);
  // Adds to the result if `accumulates`.
  void Convolve(ConvResult result, const CudnnWindow& window, const Value& x,
                const Value& filter, const Value& y, bool accumulates);

  enum class Outcome : uint8_t {
    kRefused,
    // A better engine needed more workspace.
    kSecondBest,
    kBest,
  };
  Outcome Build(const EngineRules& rules);

  int64_t workspace_bytes() const { return workspace_bytes_; }
  Status Launch(std::span<std::byte* const> addresses, std::byte* workspace,
                cudaStream_t stream) const noexcept;

 private:
  struct Attribute;

  static cudnnStatus_t Make(cudnnBackendDescriptorType_t type,
                            std::initializer_list<Attribute> attributes,
                            CudnnDescriptor& made) noexcept;
  // A failure is kept for Build.
  cudnnBackendDescriptor_t Add(cudnnBackendDescriptorType_t type,
                               std::initializer_list<Attribute> attributes);
  Value AddTensor(CudnnLayout layout, int64_t id, bool is_virtual,
                  bool by_value);
  // Takes the engine's plan if it keeps the rules.
  bool Adopt(cudnnBackendDescriptor_t config, const EngineRules& rules,
             bool& too_large);

  cudnnHandle_t library_;
  std::deque<CudnnDescriptor> descriptors_;
  std::vector<cudnnBackendDescriptor_t> operations_;
  bool refused_ = false;
  std::vector<int64_t> bound_ids_;
  std::vector<int64_t> number_ids_;
  std::vector<float> numbers_;
  std::unique_ptr<CudnnDescriptor> config_;
  std::unique_ptr<CudnnDescriptor> plan_;
  int64_t workspace_bytes_ = 0;
};

}  // namespace memplan::cuda
