#include "runtime/cuda/libraries/cudnn_image.h"

#include <algorithm>

namespace memplan::cuda {
namespace {

std::vector<int64_t> PackedStrides(std::span<const int64_t> shape,
                                   cudnnTensorFormat_t format) {
  std::vector<int64_t> strides(shape.size());
  int64_t next = 1;
  const auto place = [&](size_t axis) {
    strides[axis] = next;
    next *= shape[axis];
  };
  if (format == CUDNN_TENSOR_NHWC) place(1);
  for (size_t axis = shape.size() - 1; axis >= 2; --axis) place(axis);
  if (format == CUDNN_TENSOR_NCHW) place(1);
  place(0);
  return strides;
}

std::vector<int64_t> ShapeOf(const TensorRef& tensor) {
  const auto shape = tensor.shape;
  if (shape.size() == 3) return {shape[0], shape[1], 1, shape[2]};
  return {shape.begin(), shape.end()};
}

std::vector<int> Narrowed(const std::vector<int64_t>& values) {
  return {values.begin(), values.end()};
}

}  // namespace

cudnnDataType_t CudnnTypeOf(DType dtype) {
  if (dtype == DType::kF32) return CUDNN_DATA_FLOAT;
  return dtype == DType::kF16 ? CUDNN_DATA_HALF : CUDNN_DATA_BFLOAT16;
}

bool IsPacked(const TensorRef& tensor, cudnnTensorFormat_t format) {
  const std::vector<int64_t> strides = PackedStrides(tensor.shape, format);
  for (size_t axis = 0; axis < tensor.rank(); ++axis) {
    if (tensor.shape[axis] > 1 && tensor.strides[axis] != strides[axis]) {
      return false;
    }
  }
  return IsLibraryType(tensor.dtype) && FitsInt(ElementCount(tensor.shape)) &&
         ExpectedAlignment(tensor) == kBufferAlignment;
}

std::vector<int> DimensionsOf(const TensorRef& tensor) {
  return Narrowed(ShapeOf(tensor));
}

Status DescribeImages(const TensorRef& tensor, cudnnTensorFormat_t format,
                      int64_t images, TensorDescriptor& descriptor) {
  std::vector<int64_t> shape = ShapeOf(tensor);
  shape[0] = images;
  MEMPLAN_CUDA_TRY(cudnnCreateTensorDescriptor, descriptor.out());
  MEMPLAN_CUDA_TRY(cudnnSetTensorNdDescriptor, descriptor.get(),
                   CudnnTypeOf(tensor.dtype), static_cast<int>(shape.size()),
                   Narrowed(shape).data(),
                   Narrowed(PackedStrides(shape, format)).data());
  return {};
}

std::optional<Sliding> SlidingOf(const math::Windows& windows, size_t rank) {
  Sliding sliding;
  for (const math::WindowAxis& axis :
       std::span(windows).last(std::max<size_t>(rank - 2, 2))) {
    if (!std::ranges::all_of(
            std::array{axis.taps, axis.pad_before, axis.stride, axis.dilation},
            FitsInt)) {
      return std::nullopt;
    }
    const int64_t reach = (axis.taps - 1) * axis.dilation + 1;
    const int64_t padded = axis.input + 2 * axis.pad_before;
    if (axis.pad_before >= reach || padded < reach || !FitsInt(padded) ||
        (padded - reach) / axis.stride + 1 != axis.output) {
      return std::nullopt;
    }
    sliding.taps.push_back(static_cast<int>(axis.taps));
    sliding.pads.push_back(static_cast<int>(axis.pad_before));
    sliding.strides.push_back(static_cast<int>(axis.stride));
    sliding.dilations.push_back(static_cast<int>(axis.dilation));
  }
  return sliding;
}

}  // namespace memplan::cuda
