// Images and sliding windows in cuDNN's terms. It has no one-dimensional
// images, so those gain a height of one.
#pragma once

#include <cudnn.h>

#include <optional>
#include <vector>

#include "runtime/cuda/check.h"
#include "runtime/cuda/libraries/common.h"
#include "runtime/math/image.h"

namespace memplan::cuda {

using TensorDescriptor =
    Owned<cudnnTensorDescriptor_t, cudnnDestroyTensorDescriptor>;

inline Status Check(cudnnStatus_t result, const char* what) noexcept {
  if (result == CUDNN_STATUS_SUCCESS) return {};
  return Failure(what, cudnnGetErrorString(result));
}

cudnnDataType_t CudnnTypeOf(DType dtype);

// Whether the tensor has no gaps in `format`, and a type, size and alignment
// that cuDNN takes. It cannot be told of less than kBufferAlignment.
bool IsPacked(const TensorRef& tensor, cudnnTensorFormat_t format);

// Of a packed tensor, in the order N, C, spatial axes, whatever its format.
std::vector<int> DimensionsOf(const TensorRef& tensor);

// Describes the first `images` images of a packed tensor.
Status DescribeImages(const TensorRef& tensor, cudnnTensorFormat_t format,
                      int64_t images, TensorDescriptor& descriptor);

// One entry for each spatial axis.
struct Sliding {
  int axes() const { return static_cast<int>(taps.size()); }

  std::vector<int> taps;
  std::vector<int> pads;
  std::vector<int> strides;
  std::vector<int> dilations;
};

// cuDNN pads both ends alike, so this is nothing unless padding both with
// `pad_before` gives the same outputs. `rank` is that of the images.
std::optional<Sliding> SlidingOf(const math::Windows& windows, size_t rank);

}  // namespace memplan::cuda
