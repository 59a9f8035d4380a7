// The cuDNN functions that the backend calls, on the host. They follow the
// documentation and refuse whatever it does not allow. The heuristics favour
// algorithms that the backend must pass over, which then refuse to run.

#include <cudnn.h>

#include <algorithm>
#include <functional>
#include <numeric>
#include <optional>
#include <vector>

#include "runtime/math/element.h"
#include "tests/runtime/cuda/emulator/libraries.h"
#include "tests/runtime/cuda/emulator/runtime.h"

namespace memplan::emulator {
namespace {

constexpr cudnnStatus_t kOk = CUDNN_STATUS_SUCCESS;
constexpr cudnnStatus_t kBad = CUDNN_STATUS_BAD_PARAM;
constexpr cudnnStatus_t kUnsupported = CUDNN_STATUS_NOT_SUPPORTED;

using Ints = std::vector<int>;

struct Library {
  cudaStream_t stream = nullptr;
};

// A tensor or a filter. Axes are N, C and the spatial ones, in any format.
struct Array {
  DType dtype = DType::kF32;
  Ints shape;
  Ints strides;

  Ints Plane() const { return {shape.begin() + 2, shape.end()}; }
  int64_t At(int n, int c, const Ints& place) const {
    return std::inner_product(place.begin(), place.end(), strides.begin() + 2,
                              int64_t{n} * strides[0] + c * strides[1]);
  }
};

struct Window {
  Ints pads;
  Ints strides;
  Ints dilations;

  // Whether `narrow` is the size of the output for `wide`.
  bool Joins(const Array& wide, const Ints& taps, const Array& narrow) const {
    const size_t axes = pads.size();
    if (axes == 0 || taps.size() != axes || wide.shape.size() != axes + 2 ||
        narrow.shape.size() != axes + 2 || wide.shape[0] != narrow.shape[0] ||
        wide.dtype != narrow.dtype) {
      return false;
    }
    for (size_t i = 0; i < axes; ++i) {
      const int room =
          wide.shape[2 + i] + 2 * pads[i] - ((taps[i] - 1) * dilations[i] + 1);
      if (room < 0 || narrow.shape[2 + i] != 1 + room / strides[i])
        return false;
    }
    return true;
  }

  // The place under one tap of one output; nothing in the padding.
  std::optional<Ints> Under(const Array& wide, Ints place,
                            const Ints& tap) const {
    for (size_t i = 0; i < place.size(); ++i) {
      place[i] = place[i] * strides[i] + tap[i] * dilations[i] - pads[i];
      if (place[i] < 0 || place[i] >= wide.shape[2 + i]) return std::nullopt;
    }
    return place;
  }
};

struct Convolution {
  Window window;
  int groups = 1;
  cudnnMathType_t math = CUDNN_DEFAULT_MATH;
};

struct Pool {
  Window window;
  Ints taps;
  bool counts_padding = false;
};

template <typename T>
T& As(void* descriptor) {
  return *static_cast<T*>(descriptor);
}

template <typename T, typename Handle>
cudnnStatus_t Create(Handle* handle) {
  Adopt(handle, new T);
  return kOk;
}

template <typename T>
cudnnStatus_t Destroy(void* descriptor) {
  Release(&As<T>(descriptor));
  return kOk;
}

bool AllAtLeast(const Ints& values, int least) {
  return std::ranges::all_of(values, [&](int x) { return x >= least; });
}

void ForEachPlace(const Ints& shape,
                  const std::function<void(const Ints&)>& visit) {
  Ints place(shape.size());
  for (size_t axis = 1; axis > 0;) {
    visit(place);
    for (axis = shape.size(); axis > 0; place[--axis] = 0) {
      if (++place[axis - 1] < shape[axis - 1]) break;
    }
  }
}

Ints PackedStrides(const Ints& shape, cudnnTensorFormat_t format) {
  // Outermost first.
  std::vector<size_t> order(shape.size());
  std::iota(order.begin(), order.end(), 0);
  if (format == CUDNN_TENSOR_NHWC) {
    std::rotate(order.begin() + 1, order.begin() + 2, order.end());
  }
  Ints strides(shape.size(), 1);
  for (size_t i = order.size() - 1; i > 0; --i) {
    strides[order[i - 1]] = strides[order[i]] * shape[order[i]];
  }
  return strides;
}

bool IsPacked(const Array& array, cudnnTensorFormat_t format) {
  return array.strides == PackedStrides(array.shape, format);
}

cudnnStatus_t SetShape(Array& array, cudnnDataType_t type, int rank,
                       const int* shape) {
  if (rank != 4 && rank != 5) return kUnsupported;
  if (type == CUDNN_DATA_HALF) {
    array.dtype = DType::kF16;
  } else if (type == CUDNN_DATA_BFLOAT16) {
    array.dtype = DType::kBF16;
  } else if (type != CUDNN_DATA_FLOAT) {
    return kUnsupported;
  }
  array.shape.assign(shape, shape + rank);
  return AllAtLeast(array.shape, 1) ? kOk : kBad;
}

cudnnStatus_t SetWindow(Window& window, int axes, const int* pads,
                        const int* strides, const int* dilations) {
  if (axes != 2 && axes != 3) return kUnsupported;
  window = {{pads, pads + axes},
            {strides, strides + axes},
            {dilations, dilations + axes}};
  return AllAtLeast(window.pads, 0) && AllAtLeast(window.strides, 1) &&
                 AllAtLeast(window.dilations, 1)
             ? kOk
             : kBad;
}

// y = alpha * result + beta * y, where a y that is scaled by zero is not read.
struct Blend {
  Blend(const void* alpha, const void* beta)
      : scale(*static_cast<const float*>(alpha)),
        keep(*static_cast<const float*>(beta)) {}

  void Store(DType dtype, void* y, int64_t at, double result) const {
    const double kept = keep == 0 ? 0 : keep * math::Load<double>(dtype, y, at);
    math::Store(dtype, y, at, scale * result + kept);
  }

  double scale;
  double keep;
};

// Forwards, `wide` is x and `narrow` is y; backwards they are dx and dy.
struct Problem {
  Problem(void* x, void* w, void* descriptor, void* y)
      : wide(As<Array>(x)),
        filter(As<Array>(w)),
        conv(As<Convolution>(descriptor)),
        narrow(As<Array>(y)) {}

  cudnnStatus_t Check() const {
    if (filter.shape.empty() ||
        !conv.window.Joins(wide, filter.Plane(), narrow) ||
        filter.dtype != wide.dtype || narrow.shape[1] != filter.shape[0] ||
        wide.shape[1] != filter.shape[1] * conv.groups ||
        filter.shape[0] % conv.groups != 0) {
      return kBad;
    }
    const bool known = IsPacked(filter, CUDNN_TENSOR_NCHW) ||
                       (IsPacked(wide, CUDNN_TENSOR_NHWC) &&
                        IsPacked(narrow, CUDNN_TENSOR_NHWC));
    return known && Libraries().has_algorithms ? kOk : kUnsupported;
  }

  size_t WorkspaceBytes(bool fast) const {
    return fast ? wide.shape[0] * Libraries().workspace_bytes_per_image : 0;
  }

  // One sum for each element of the result, by its offset.
  std::vector<double> Sums(bool forwards, const void* in, const void* w) const {
    const Array& result = forwards ? narrow : wide;
    std::vector<double> sums(static_cast<size_t>(result.shape[0]) *
                             result.strides[0]);
    const bool tf32 = wide.dtype == DType::kF32 && conv.math != CUDNN_FMA_MATH;
    const auto load = [&](const void* data, int64_t at) -> double {
      return Factor(math::Load<float>(wide.dtype, data, at), tf32);
    };
    const int fan = filter.shape[1];
    ForEachPlace(narrow.Plane(), [&](const Ints& place) {
      ForEachPlace(filter.Plane(), [&](const Ints& tap) {
        const std::optional<Ints> under = conv.window.Under(wide, place, tap);
        for (int n = 0; under && n < wide.shape[0]; ++n) {
          for (int k = 0; k < filter.shape[0]; ++k) {
            const int group = k / (filter.shape[0] / conv.groups);
            const int64_t j = narrow.At(n, k, place);
            for (int c = 0; c < fan; ++c) {
              const int64_t i = wide.At(n, group * fan + c, *under);
              sums.at(forwards ? j : i) +=
                  load(w, filter.At(k, c, tap)) * load(in, forwards ? i : j);
            }
          }
        }
      });
    });
    return sums;
  }

  Array wide;
  Array filter;
  Convolution conv;
  Array narrow;
};

cudnnStatus_t CheckLaunch(cudnnHandle_t handle,
                          std::initializer_list<const void*> addresses) {
  for (const void* address : addresses) {
    if (address == nullptr) return CUDNN_STATUS_BAD_PARAM_NULL_POINTER;
    if (!IsAligned(address, 16))
      return CUDNN_STATUS_BAD_PARAM_MISALIGNED_POINTER;
  }
  return CheckStream(As<Library>(handle).stream) == cudaSuccess
             ? kOk
             : CUDNN_STATUS_EXECUTION_FAILED;
}

cudnnStatus_t Convolve(cudnnHandle_t handle, const Problem& p, bool forwards,
                       bool fast, Blend blend, const void* in, const void* w,
                       void* out, void* workspace, size_t workspace_bytes) {
  for (const cudnnStatus_t fault :
       {p.Check(), CheckLaunch(handle, {in, w, out})}) {
    if (fault != kOk) return fault;
  }
  if (workspace_bytes < p.WorkspaceBytes(fast) || !IsAligned(workspace, 16)) {
    return kBad;
  }
  ++Libraries().convolutions;
  Enqueue(As<Library>(handle).stream, [=] {
    std::fill_n(static_cast<uint8_t*>(workspace), workspace_bytes, 0xff);
    const std::vector<double> sums = p.Sums(forwards, in, w);
    for (int64_t i = 0; i < std::ssize(sums); ++i) {
      blend.Store(p.wide.dtype, out, i, sums[i]);
    }
  });
  return kOk;
}

template <typename Estimate>
cudnnStatus_t List(const Problem& problem,
                   std::initializer_list<Estimate> estimates, int requested,
                   int* returned, Estimate* results) {
  if (requested < 1) return kBad;
  if (const cudnnStatus_t fault = problem.Check(); fault != kOk) return fault;
  *returned = std::min(requested, static_cast<int>(estimates.size()));
  std::copy_n(estimates.begin(), *returned, results);
  return kOk;
}

constexpr auto kFastForwards = CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_PRECOMP_GEMM;
constexpr auto kLeanForwards = CUDNN_CONVOLUTION_FWD_ALGO_IMPLICIT_GEMM;
constexpr auto kFastBackwards = CUDNN_CONVOLUTION_BWD_DATA_ALGO_1;

}  // namespace
}  // namespace memplan::emulator

using namespace memplan;
using namespace memplan::emulator;

const char* cudnnGetErrorString(cudnnStatus_t status) {
  return status == kUnsupported ? "not supported" : "bad parameter";
}

cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) {
  if (CheckNotCapturing() != cudaSuccess) return CUDNN_STATUS_NOT_INITIALIZED;
  return Create<Library>(handle);
}

cudnnStatus_t cudnnDestroy(cudnnHandle_t handle) {
  return Destroy<Library>(handle);
}

cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) {
  As<Library>(handle).stream = stream;
  return kOk;
}

cudnnStatus_t cudnnCreateTensorDescriptor(cudnnTensorDescriptor_t* tensor) {
  return Create<Array>(tensor);
}

cudnnStatus_t cudnnDestroyTensorDescriptor(cudnnTensorDescriptor_t tensor) {
  return Destroy<Array>(tensor);
}

cudnnStatus_t cudnnSetTensorNdDescriptor(cudnnTensorDescriptor_t tensor,
                                         cudnnDataType_t type, int rank,
                                         const int shape[],
                                         const int strides[]) {
  Array& array = As<Array>(tensor);
  const cudnnStatus_t fault = SetShape(array, type, rank, shape);
  if (fault != kOk) return fault;
  array.strides.assign(strides, strides + rank);
  return IsPacked(array, CUDNN_TENSOR_NCHW) ||
                 IsPacked(array, CUDNN_TENSOR_NHWC)
             ? kOk
             : kUnsupported;
}

cudnnStatus_t cudnnCreateFilterDescriptor(cudnnFilterDescriptor_t* filter) {
  return Create<Array>(filter);
}

cudnnStatus_t cudnnDestroyFilterDescriptor(cudnnFilterDescriptor_t filter) {
  return Destroy<Array>(filter);
}

cudnnStatus_t cudnnSetFilterNdDescriptor(cudnnFilterDescriptor_t filter,
                                         cudnnDataType_t type,
                                         cudnnTensorFormat_t format, int rank,
                                         const int shape[]) {
  Array& array = As<Array>(filter);
  const cudnnStatus_t fault = SetShape(array, type, rank, shape);
  if (fault == kOk) array.strides = PackedStrides(array.shape, format);
  return fault;
}

cudnnStatus_t cudnnCreateConvolutionDescriptor(
    cudnnConvolutionDescriptor_t* conv) {
  return Create<Convolution>(conv);
}

cudnnStatus_t cudnnDestroyConvolutionDescriptor(
    cudnnConvolutionDescriptor_t conv) {
  return Destroy<Convolution>(conv);
}

cudnnStatus_t cudnnSetConvolutionNdDescriptor(cudnnConvolutionDescriptor_t conv,
                                              int axes, const int pads[],
                                              const int strides[],
                                              const int dilations[],
                                              cudnnConvolutionMode_t mode,
                                              cudnnDataType_t compute) {
  if (mode != CUDNN_CROSS_CORRELATION || compute != CUDNN_DATA_FLOAT) {
    return kUnsupported;
  }
  return SetWindow(As<Convolution>(conv).window, axes, pads, strides,
                   dilations);
}

cudnnStatus_t cudnnSetConvolutionGroupCount(cudnnConvolutionDescriptor_t conv,
                                            int groups) {
  if (groups < 1) return kBad;
  As<Convolution>(conv).groups = groups;
  return kOk;
}

cudnnStatus_t cudnnSetConvolutionMathType(cudnnConvolutionDescriptor_t conv,
                                          cudnnMathType_t type) {
  // That would compute f32 in f16.
  if (type == CUDNN_TENSOR_OP_MATH_ALLOW_CONVERSION) return kUnsupported;
  As<Convolution>(conv).math = type;
  return kOk;
}

cudnnStatus_t cudnnGetConvolutionForwardAlgorithm_v7(
    cudnnHandle_t, cudnnTensorDescriptor_t x, cudnnFilterDescriptor_t w,
    cudnnConvolutionDescriptor_t conv, cudnnTensorDescriptor_t y, int requested,
    int* returned, cudnnConvolutionFwdAlgoPerf_t* results) {
  return List({x, w, conv, y},
              {{.algo = CUDNN_CONVOLUTION_FWD_ALGO_WINOGRAD,
                .determinism = CUDNN_DETERMINISTIC},
               {.algo = kFastForwards, .determinism = CUDNN_DETERMINISTIC},
               {.algo = kLeanForwards, .determinism = CUDNN_DETERMINISTIC},
               {.algo = CUDNN_CONVOLUTION_FWD_ALGO_GEMM,
                .status = kUnsupported,
                .determinism = CUDNN_DETERMINISTIC}},
              requested, returned, results);
}

cudnnStatus_t cudnnGetConvolutionBackwardDataAlgorithm_v7(
    cudnnHandle_t, cudnnFilterDescriptor_t w, cudnnTensorDescriptor_t dy,
    cudnnConvolutionDescriptor_t conv, cudnnTensorDescriptor_t dx,
    int requested, int* returned, cudnnConvolutionBwdDataAlgoPerf_t* results) {
  return List({dx, w, conv, dy},
              {{.algo = CUDNN_CONVOLUTION_BWD_DATA_ALGO_0,
                .determinism = CUDNN_NON_DETERMINISTIC},
               {.algo = CUDNN_CONVOLUTION_BWD_DATA_ALGO_FFT,
                .determinism = CUDNN_DETERMINISTIC},
               {.algo = kFastBackwards, .determinism = CUDNN_DETERMINISTIC}},
              requested, returned, results);
}

cudnnStatus_t cudnnGetConvolutionForwardWorkspaceSize(
    cudnnHandle_t, cudnnTensorDescriptor_t x, cudnnFilterDescriptor_t w,
    cudnnConvolutionDescriptor_t conv, cudnnTensorDescriptor_t y,
    cudnnConvolutionFwdAlgo_t algorithm, size_t* bytes) {
  const Problem problem(x, w, conv, y);
  *bytes = problem.WorkspaceBytes(algorithm == kFastForwards);
  return problem.Check();
}

cudnnStatus_t cudnnGetConvolutionBackwardDataWorkspaceSize(
    cudnnHandle_t, cudnnFilterDescriptor_t w, cudnnTensorDescriptor_t dy,
    cudnnConvolutionDescriptor_t conv, cudnnTensorDescriptor_t dx,
    cudnnConvolutionBwdDataAlgo_t algorithm, size_t* bytes) {
  const Problem problem(dx, w, conv, dy);
  *bytes = problem.WorkspaceBytes(algorithm == kFastBackwards);
  return problem.Check();
}

cudnnStatus_t cudnnConvolutionForward(
    cudnnHandle_t handle, const void* alpha, cudnnTensorDescriptor_t x_layout,
    const void* x, cudnnFilterDescriptor_t w_layout, const void* w,
    cudnnConvolutionDescriptor_t conv, cudnnConvolutionFwdAlgo_t algorithm,
    void* workspace, size_t workspace_bytes, const void* beta,
    cudnnTensorDescriptor_t y_layout, void* y) {
  if (algorithm != kFastForwards && algorithm != kLeanForwards) {
    return kUnsupported;
  }
  return Convolve(handle, {x_layout, w_layout, conv, y_layout}, true,
                  algorithm == kFastForwards, {alpha, beta}, x, w, y, workspace,
                  workspace_bytes);
}

cudnnStatus_t cudnnConvolutionBackwardData(
    cudnnHandle_t handle, const void* alpha, cudnnFilterDescriptor_t w_layout,
    const void* w, cudnnTensorDescriptor_t dy_layout, const void* dy,
    cudnnConvolutionDescriptor_t conv, cudnnConvolutionBwdDataAlgo_t algorithm,
    void* workspace, size_t workspace_bytes, const void* beta,
    cudnnTensorDescriptor_t dx_layout, void* dx) {
  if (algorithm != kFastBackwards) return kUnsupported;
  return Convolve(handle, {dx_layout, w_layout, conv, dy_layout}, false, true,
                  {alpha, beta}, dy, w, dx, workspace, workspace_bytes);
}

cudnnStatus_t cudnnCreatePoolingDescriptor(cudnnPoolingDescriptor_t* pool) {
  return Create<Pool>(pool);
}

cudnnStatus_t cudnnDestroyPoolingDescriptor(cudnnPoolingDescriptor_t pool) {
  return Destroy<Pool>(pool);
}

cudnnStatus_t cudnnSetPoolingNdDescriptor(cudnnPoolingDescriptor_t descriptor,
                                          cudnnPoolingMode_t mode,
                                          cudnnNanPropagation_t, int axes,
                                          const int taps[], const int pads[],
                                          const int strides[]) {
  Pool& pool = As<Pool>(descriptor);
  pool.counts_padding = mode == CUDNN_POOLING_AVERAGE_COUNT_INCLUDE_PADDING;
  if (!pool.counts_padding &&
      mode != CUDNN_POOLING_AVERAGE_COUNT_EXCLUDE_PADDING) {
    return kUnsupported;
  }
  const int dilations[] = {1, 1, 1};
  const cudnnStatus_t fault =
      SetWindow(pool.window, axes, pads, strides, dilations);
  if (fault != kOk) return fault;
  pool.taps.assign(taps, taps + axes);
  return std::ranges::equal(pool.window.pads, pool.taps, std::less()) ? kOk
                                                                      : kBad;
}

cudnnStatus_t cudnnPoolingForward(cudnnHandle_t handle,
                                  cudnnPoolingDescriptor_t descriptor,
                                  const void* alpha,
                                  cudnnTensorDescriptor_t x_layout,
                                  const void* x, const void* beta,
                                  cudnnTensorDescriptor_t y_layout, void* y) {
  const Pool pool = As<Pool>(descriptor);
  const Array wide = As<Array>(x_layout);
  const Array narrow = As<Array>(y_layout);
  if (!pool.window.Joins(wide, pool.taps, narrow) ||
      wide.shape[1] != narrow.shape[1]) {
    return kBad;
  }
  if (wide.strides.back() != 1 || narrow.strides.back() != 1)
    return kUnsupported;
  const cudnnStatus_t fault = CheckLaunch(handle, {x, y});
  if (fault != kOk) return fault;
  ++Libraries().poolings;
  const Blend blend(alpha, beta);
  Enqueue(As<Library>(handle).stream, [=] {
    ForEachPlace(narrow.shape, [&](const Ints& at) {
      const Ints place(at.begin() + 2, at.end());
      double sum = 0;
      double count = 0;
      ForEachPlace(pool.taps, [&](const Ints& tap) {
        const std::optional<Ints> under = pool.window.Under(wide, place, tap);
        if (under || pool.counts_padding) ++count;
        if (!under) return;
        sum += math::Load<double>(wide.dtype, x, wide.At(at[0], at[1], *under));
      });
      blend.Store(wide.dtype, y, narrow.At(at[0], at[1], place), sum / count);
    });
  });
  return kOk;
}
