// kConv. A transposed convolution is cuDNN's gradient of the data.

#include <algorithm>
#include <array>
#include <utility>

#include "runtime/cuda/libraries/cudnn_image.h"
#include "runtime/cuda/libraries/cudnn_steps.h"

namespace memplan::cuda {
namespace {

enum : int { kX, kWeight, kBias, kY };

struct Conv {
  cudnnTensorFormat_t image_format;
  cudnnTensorFormat_t filter_format;
  Sliding sliding;
};

std::optional<Conv> ConvOf(const Call& call) {
  const auto o = call.operands;
  const DType dtype = o[kY].dtype;
  if (o[kX].dtype != dtype || o[kWeight].dtype != dtype ||
      (o[kBias].present() && o[kBias].dtype != dtype)) {
    return std::nullopt;
  }
  const bool transposed = call.attributes->transposed();
  const std::optional<Sliding> sliding = SlidingOf(
      math::WindowsOf(*call.attributes, o[transposed ? kY : kX],
                      o[transposed ? kX : kY], o[kWeight].shape.subspan(2)),
      o[kX].rank());
  if (!sliding) return std::nullopt;
  for (const auto& [images, filter] :
       {std::pair(CUDNN_TENSOR_NCHW, CUDNN_TENSOR_NCHW),
        std::pair(CUDNN_TENSOR_NHWC, CUDNN_TENSOR_NHWC),
        std::pair(CUDNN_TENSOR_NHWC, CUDNN_TENSOR_NCHW)}) {
    if (IsPacked(o[kX], images) && IsPacked(o[kY], images) &&
        IsPacked(o[kWeight], filter)) {
      return Conv{images, filter, *sliding};
    }
  }
  return std::nullopt;
}

cudnnMathType_t MathOf(DType dtype, const BackendOptions& options) {
  if (dtype != DType::kF32) return CUDNN_TENSOR_OP_MATH;
  // cuDNN's default is to use TF32.
  return options.allow_tf32 ? CUDNN_DEFAULT_MATH : CUDNN_FMA_MATH;
}

// Whether an algorithm just sums products. FFT and Winograd lose precision, and
// spread a NaN to outputs whose windows do not hold it.
bool IsDirect(cudnnConvolutionFwdAlgo_t algorithm) {
  return algorithm == CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_GEMM ||
         algorithm == CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM ||
         algorithm == CUDNN_CONVOLUTION_FWD_ALGO_GEMM;
}

bool IsDirect(cudnnConvolutionBwdDataAlgo_t algorithm) {
  return algorithm == CUDNN_CONVOLUTION_BWD_DATA_ALGO_0 ||
         algorithm == CUDNN_CONVOLUTION_BWD_DATA_ALGO_1;
}

// The queries give either kind of status for a problem that has no code.
bool IsRefusal(cudnnStatus_t result) {
  const int category = CUDNN_STATUS_CATEGORY(result);
  return category == CUDNN_STATUS_NOT_SUPPORTED ||
         category == CUDNN_STATUS_BAD_PARAM;
}

int64_t ImageBytes(const TensorRef& tensor) {
  return ElementCount(tensor.shape.subspan(1)) * ElementBytes(tensor.dtype);
}

struct Algorithm {
  // A cudnnConvolutionFwdAlgo_t, or if transposed a BwdDataAlgo_t.
  int id = 0;
  size_t workspace_bytes = 0;

  bool Fits() const { return workspace_bytes <= kLibraryWorkspaceBytes; }
};

// Works through the batch `images` at a time.
class ConvStep final : public LibraryStep {
 public:
  ConvStep(cudnnHandle_t library, int64_t images)
      : library_(library), images_(images) {}

  Status Describe(const Call& call, const Conv& conv,
                  const BackendOptions& options) {
    const auto o = call.operands;
    MEMPLAN_TRY(DescribeImages(o[kX], conv.image_format, images_, x_));
    MEMPLAN_TRY(DescribeImages(o[kY], conv.image_format, images_, y_));
    const std::vector<int> dimensions = DimensionsOf(o[kWeight]);
    MEMPLAN_CUDA_TRY(cudnnCreateFilterDescriptor, filter_.out());
    MEMPLAN_CUDA_TRY(cudnnSetFilterNdDescriptor, filter_.get(),
                     CudnnTypeOf(o[kWeight].dtype), conv.filter_format,
                     static_cast<int>(dimensions.size()), dimensions.data());
    const Sliding& sliding = conv.sliding;
    MEMPLAN_CUDA_TRY(cudnnCreateConvolutionDescriptor, conv_.out());
    MEMPLAN_CUDA_TRY(cudnnSetConvolutionNdDescriptor, conv_.get(),
                     sliding.axes(), sliding.pads.data(),
                     sliding.strides.data(), sliding.dilations.data(),
                     CUDNN_CROSS_CORRELATION, CUDNN_DATA_FLOAT);
    MEMPLAN_CUDA_TRY(cudnnSetConvolutionGroupCount, conv_.get(),
                     static_cast<int>(call.attributes->groups()));
    MEMPLAN_CUDA_TRY(cudnnSetConvolutionMathType, conv_.get(),
                     MathOf(o[kX].dtype, options));
    return {};
  }

  // The direct and deterministic algorithms, the heuristic's favourite first.
  Status Rank(const Call& call, std::vector<Algorithm>& ranking) const {
    if (call.attributes->transposed()) {
      return RankWith<cudnnConvolutionBwdDataAlgoPerf_t>(
          cudnnGetConvolutionBackwardDataAlgorithm_v7,
          cudnnGetConvolutionBackwardDataWorkspaceSize, filter_.get(), x_.get(),
          ranking);
    }
    return RankWith<cudnnConvolutionFwdAlgoPerf_t>(
        cudnnGetConvolutionForwardAlgorithm_v7,
        cudnnGetConvolutionForwardWorkspaceSize, x_.get(), filter_.get(),
        ranking);
  }

  void Choose(Algorithm algorithm) { algorithm_ = algorithm; }

  int64_t workspace_bytes() const override {
    return static_cast<int64_t>(algorithm_.workspace_bytes);
  }

  bool Accepts(const Call& call) const noexcept override {
    return std::ranges::all_of(std::array{kX, kWeight, kY}, [&](int i) {
      return ActualAlignment(call.operands[i]) == kBufferAlignment;
    });
  }

  Status Launch(const Call& call,
                const Context& context) const noexcept override {
    const auto o = call.operands;
    if (o[kBias].present()) {
      std::array<int64_t, 2 + math::kSpatialAxes> strides{};
      strides[1] = math::StrideOf(o[kBias], 0);
      TensorRef bias = o[kBias];
      bias.shape = o[kY].shape;
      bias.strides = std::span(strides).first(o[kY].rank());
      MEMPLAN_TRY(StageBias(call, bias, o[kY], context));
    }
    const float alpha = 1;
    const float beta = o[kBias].present() ? 1 : 0;
    MEMPLAN_CUDA_TRY(cudnnSetStream, library_, context.stream);
    for (int64_t image = 0; image < o[kX].shape[0]; image += images_) {
      const std::byte* x = o[kX].data + image * ImageBytes(o[kX]);
      std::byte* y = o[kY].data + image * ImageBytes(o[kY]);
      if (call.attributes->transposed()) {
        MEMPLAN_CUDA_TRY(
            cudnnConvolutionBackwardData, library_, &alpha, filter_.get(),
            o[kWeight].data, x_.get(), x, conv_.get(),
            static_cast<cudnnConvolutionBwdDataAlgo_t>(algorithm_.id),
            context.workspace.data(), algorithm_.workspace_bytes, &beta,
            y_.get(), y);
      } else {
        MEMPLAN_CUDA_TRY(cudnnConvolutionForward, library_, &alpha, x_.get(), x,
                         filter_.get(), o[kWeight].data, conv_.get(),
                         static_cast<cudnnConvolutionFwdAlgo_t>(algorithm_.id),
                         context.workspace.data(), algorithm_.workspace_bytes,
                         &beta, y_.get(), y);
      }
    }
    return {};
  }

 private:
  // The two directions take the same descriptors, but for the first two's
  // order.
  template <typename Estimate>
  Status RankWith(auto heuristic, auto measure, auto first, auto second,
                  std::vector<Algorithm>& ranking) const {
    // An algorithm may be listed with tensor cores and without.
    constexpr int kMostEstimates = 2 * CUDNN_CONVOLUTION_FWD_ALGO_COUNT;
    std::array<Estimate, kMostEstimates> estimates{};
    int count = 0;
    const cudnnStatus_t listed =
        heuristic(library_, first, second, conv_.get(), y_.get(),
                  kMostEstimates, &count, estimates.data());
    if (IsRefusal(listed)) return {};
    MEMPLAN_TRY(Check(listed, "listing cuDNN's convolution algorithms"));
    for (const Estimate& estimate : std::span(estimates).first(count)) {
      if (estimate.status != CUDNN_STATUS_SUCCESS || !IsDirect(estimate.algo) ||
          estimate.determinism != CUDNN_DETERMINISTIC) {
        continue;
      }
      // The estimate's own size may be for another math type than ours.
      size_t bytes = 0;
      const cudnnStatus_t measured =
          measure(library_, first, second, conv_.get(), y_.get(), estimate.algo,
                  &bytes);
      if (IsRefusal(measured)) continue;
      MEMPLAN_TRY(Check(measured, "sizing cuDNN's convolution workspace"));
      ranking.push_back({estimate.algo, bytes});
    }
    return {};
  }

  cudnnHandle_t library_;
  int64_t images_;
  TensorDescriptor x_;
  TensorDescriptor y_;
  Owned<cudnnFilterDescriptor_t, cudnnDestroyFilterDescriptor> filter_;
  Owned<cudnnConvolutionDescriptor_t, cudnnDestroyConvolutionDescriptor> conv_;
  Algorithm algorithm_;
};

// Whether the batch has so many equal parts, all aligned.
bool Splits(const Call& call, int64_t parts) {
  const auto o = call.operands;
  const int64_t images = o[kX].shape[0] / parts;
  return parts == 1 || (o[kX].shape[0] % parts == 0 &&
                        images * ImageBytes(o[kX]) % kBufferAlignment == 0 &&
                        images * ImageBytes(o[kY]) % kBufferAlignment == 0);
}

}  // namespace

Status PrepareConv(const Call& call, const BackendOptions& options,
                   Cudnn& library, std::unique_ptr<LibraryStep>& step) {
  const std::optional<Conv> conv = ConvOf(call);
  if (!conv) return {};
  if (library.get() == nullptr) MEMPLAN_CUDA_TRY(cudnnCreate, library.out());
  // The best algorithm's workspace often grows with the batch, since it holds
  // the images in another layout. Splitting the batch keeps that algorithm;
  // failing that, the first that fitted stays.
  const int64_t batch = call.operands[kX].shape[0];
  for (int64_t parts = 1; parts <= std::min(batch, kMostLibraryCalls);
       ++parts) {
    if (!Splits(call, parts)) continue;
    auto candidate = std::make_unique<ConvStep>(library.get(), batch / parts);
    std::vector<Algorithm> ranking;
    MEMPLAN_TRY(candidate->Describe(call, *conv, options));
    MEMPLAN_TRY(candidate->Rank(call, ranking));
    if (ranking.empty()) break;
    const auto fitting = std::ranges::find_if(ranking, &Algorithm::Fits);
    const bool best = fitting == ranking.begin();
    if (best || (fitting != ranking.end() && step == nullptr)) {
      candidate->Choose(*fitting);
      step = std::move(candidate);
    }
    if (best) break;
  }
  return {};
}

}  // namespace memplan::cuda
