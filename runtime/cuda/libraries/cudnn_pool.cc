// kPool's averages. Maxima stay with our kernel: cuDNN gives no indices, and
// does not promise that the maximum of a window of -inf is -inf.

#include <utility>

#include "runtime/cuda/libraries/cudnn_image.h"
#include "runtime/cuda/libraries/cudnn_steps.h"

namespace memplan::cuda {
namespace {

enum : int { kX, kY };

std::optional<Sliding> PoolOf(const Call& call) {
  const auto o = call.operands;
  const Pooling pooling = call.attributes->pooling();
  // Pooling has no query to ask at load, so it gets only the layout that the
  // documentation is sure of.
  if (pooling == Pooling::kMax || o[kX].dtype != o[kY].dtype ||
      !IsPacked(o[kX], CUDNN_TENSOR_NCHW) ||
      !IsPacked(o[kY], CUDNN_TENSOR_NCHW)) {
    return std::nullopt;
  }
  const bool adaptive = pooling == Pooling::kAdaptiveAverage;
  math::Windows windows =
      math::WindowsOf(*call.attributes, o[kX], o[kY],
                      adaptive ? std::span<const int64_t>()
                               : AsSpan(call.attributes->window()));
  for (math::WindowAxis& axis : windows) {
    if (adaptive) {
      if (axis.input % axis.output != 0) return std::nullopt;
      axis.taps = axis.stride = axis.input / axis.output;
    }
    // cuDNN has no dilation, and never shortens a window at the padding's end.
    if (axis.dilation != 1 || axis.PaddedTaps(axis.output - 1) != axis.taps) {
      return std::nullopt;
    }
  }
  return SlidingOf(windows, o[kX].rank());
}

class PoolStep final : public LibraryStep {
 public:
  explicit PoolStep(cudnnHandle_t library) : library_(library) {}

  Status Describe(const Call& call, const Sliding& sliding) {
    const auto o = call.operands;
    MEMPLAN_TRY(DescribeImages(o[kX], CUDNN_TENSOR_NCHW, o[kX].shape[0], x_));
    MEMPLAN_TRY(DescribeImages(o[kY], CUDNN_TENSOR_NCHW, o[kY].shape[0], y_));
    MEMPLAN_CUDA_TRY(cudnnCreatePoolingDescriptor, pooling_.out());
    MEMPLAN_CUDA_TRY(cudnnSetPoolingNdDescriptor, pooling_.get(),
                     call.attributes->pooling() == Pooling::kAverageInside
                         ? CUDNN_POOLING_AVERAGE_COUNT_EXCLUDE_PADDING
                         : CUDNN_POOLING_AVERAGE_COUNT_INCLUDE_PADDING,
                     CUDNN_PROPAGATE_NAN, sliding.axes(), sliding.taps.data(),
                     sliding.pads.data(), sliding.strides.data());
    return {};
  }

  int64_t workspace_bytes() const override { return 0; }

  bool Accepts(const Call& call) const noexcept override {
    return ActualAlignment(call.operands[kX]) == kBufferAlignment &&
           ActualAlignment(call.operands[kY]) == kBufferAlignment;
  }

  Status Launch(const Call& call,
                const Context& context) const noexcept override {
    const float alpha = 1;
    const float beta = 0;
    MEMPLAN_CUDA_TRY(cudnnSetStream, library_, context.stream);
    MEMPLAN_CUDA_TRY(cudnnPoolingForward, library_, pooling_.get(), &alpha,
                     x_.get(), call.operands[kX].data, &beta, y_.get(),
                     call.operands[kY].data);
    return {};
  }

 private:
  cudnnHandle_t library_;
  TensorDescriptor x_;
  TensorDescriptor y_;
  Owned<cudnnPoolingDescriptor_t, cudnnDestroyPoolingDescriptor> pooling_;
};

}  // namespace

Status PreparePool(const Call& call, Cudnn& library,
                   std::unique_ptr<LibraryStep>& step) {
  const std::optional<Sliding> sliding = PoolOf(call);
  if (!sliding) return {};
  if (library.get() == nullptr) MEMPLAN_CUDA_TRY(cudnnCreate, library.out());
  auto pool = std::make_unique<PoolStep>(library.get());
  MEMPLAN_TRY(pool->Describe(call, *sliding));
  step = std::move(pool);
  return {};
}

}  // namespace memplan::cuda
