// cuDNN's graph API on the host, with engines for a single convolution and for
// nothing else. The heuristic favours engines that the backend must pass over,
// which then refuse to run.

#include <cudnn.h>

#include <algorithm>
#include <cstring>
#include <functional>
#include <map>
#include <memory>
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

using Longs = std::vector<int64_t>;

struct Library {
  cudaStream_t stream = nullptr;
};

struct Engine {
  cudnnBackendNumericalNote_t note;
  bool runs;
  bool needs_workspace;
};

constexpr Engine kEngines[] = {
    {CUDNN_NUMERICAL_NOTE_WINOGRAD, false, false},
    {CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC, false, false},
    {CUDNN_NUMERICAL_NOTE_TENSOR_CORE, true, true},
    {CUDNN_NUMERICAL_NOTE_STRICT_NAN_PROP, true, true},
    {CUDNN_NUMERICAL_NOTE_STRICT_NAN_PROP, true, false}};

// An attribute's values are numbers, or copies of other descriptors.
struct Descriptor {
  cudnnBackendDescriptorType_t type;
  std::map<cudnnBackendAttributeName_t, Longs> numbers;
  std::map<cudnnBackendAttributeName_t, std::vector<Descriptor>> parts;
  const Engine* engine = nullptr;

  const Descriptor& Part(cudnnBackendAttributeName_t name) const {
    return parts.at(name)[0];
  }
};

Descriptor& DescriptorAt(void* handle) {
  return *static_cast<Descriptor*>(handle);
}

// Axes are N, C and the spatial ones, in any order in memory.
struct Array {
  explicit Array(const Descriptor& tensor)
      : id(tensor.numbers.at(CUDNN_ATTR_TENSOR_UNIQUE_ID)[0]),
        shape(tensor.numbers.at(CUDNN_ATTR_TENSOR_DIMENSIONS)),
        strides(tensor.numbers.at(CUDNN_ATTR_TENSOR_STRIDES)) {
    const int64_t type = tensor.numbers.at(CUDNN_ATTR_TENSOR_DATA_TYPE)[0];
    if (type == CUDNN_DATA_HALF) dtype = DType::kF16;
    if (type == CUDNN_DATA_BFLOAT16) dtype = DType::kBF16;
  }

  Longs Plane() const { return {shape.begin() + 2, shape.end()}; }
  int64_t At(int64_t n, int64_t c, const Longs& place) const {
    return std::inner_product(place.begin(), place.end(), strides.begin() + 2,
                              n * strides[0] + c * strides[1]);
  }

  int64_t id;
  DType dtype = DType::kF32;
  Longs shape;
  Longs strides;
};

void ForEachPlace(const Longs& shape,
                  const std::function<void(const Longs&)>& visit) {
  Longs place(shape.size());
  for (size_t axis = 1; axis > 0;) {
    visit(place);
    for (axis = shape.size(); axis > 0; place[--axis] = 0) {
      if (++place[axis - 1] < shape[axis - 1]) break;
    }
  }
}

enum : size_t { kInput, kFilter, kOutput };

struct Direction {
  cudnnBackendDescriptorType_t operation;
  size_t result;
  cudnnBackendAttributeName_t input, filter, output, window, beta;
};

constexpr Direction kDirections[] = {
    {CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR, kOutput,
     CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X,
     CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W,
     CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y,
     CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC,
     CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA},
    {CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR, kInput,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_BETA},
    {CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR, kFilter,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_BETA}};

struct Convolution {
  // Nothing for any other graph, or if the shapes do not agree.
  static std::optional<Convolution> Of(const Descriptor& graph) {
    const Descriptor& operation = graph.Part(CUDNN_ATTR_OPERATIONGRAPH_OPS);
    const auto* way =
        std::ranges::find(kDirections, operation.type, &Direction::operation);
    if (way == std::end(kDirections)) return std::nullopt;
    const auto& window = operation.Part(way->window).numbers;
    const Convolution conv{
        {Array(operation.Part(way->input)), Array(operation.Part(way->filter)),
         Array(operation.Part(way->output))},
        way->result,
        operation.numbers.at(way->beta)[0] != 0,
        window.at(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS),
        window.at(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES),
        window.at(CUDNN_ATTR_CONVOLUTION_DILATIONS)};
    for (size_t i = 0; i < conv.pads.size(); ++i) {
      const int64_t room =
          conv.arrays[kInput].shape[2 + i] + conv.pads[i] +
          window.at(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS)[i] -
          (conv.arrays[kFilter].shape[2 + i] - 1) * conv.dilations[i] - 1;
      if (room < 0 ||
          conv.arrays[kOutput].shape[2 + i] != 1 + room / conv.strides[i]) {
        return std::nullopt;
      }
    }
    return conv;
  }

  int64_t WorkspaceBytes(const Engine& engine) const {
    return engine.needs_workspace
               ? arrays[kInput].shape[0] * Libraries().workspace_bytes_per_image
               : 0;
  }

  // Calls visit(offsets) for each three elements that a product joins.
  void ForEachProduct(const std::function<void(const Longs&)>& visit) const {
    const Array& input = arrays[kInput];
    const Array& filter = arrays[kFilter];
    const int64_t fan = filter.shape[1];
    const int64_t per_group = filter.shape[0] / (input.shape[1] / fan);
    ForEachPlace(arrays[kOutput].Plane(), [&](const Longs& place) {
      ForEachPlace(filter.Plane(), [&](const Longs& tap) {
        Longs under = place;
        for (size_t i = 0; i < under.size(); ++i) {
          under[i] = place[i] * strides[i] + tap[i] * dilations[i] - pads[i];
          if (under[i] < 0 || under[i] >= input.shape[2 + i]) return;
        }
        ForEachPlace(
            {input.shape[0], filter.shape[0], fan}, [&](const Longs& i) {
              visit({input.At(i[0], i[1] / per_group * fan + i[2], under),
                     filter.At(i[1], i[2], tap),
                     arrays[kOutput].At(i[0], i[1], place)});
            });
      });
    });
  }

  void Run(const std::vector<void*>& data, bool tf32) const {
    const Array& y = arrays[result];
    std::map<int64_t, double> sums;
    ForEachPlace(y.shape, [&](const Longs& i) {
      const int64_t at = y.At(i[0], i[1], {i.begin() + 2, i.end()});
      sums[at] =
          accumulates ? math::Load<double>(y.dtype, data[result], at) : 0;
    });
    ForEachProduct([&](const Longs& at) {
      const auto factor = [&](size_t i) -> double {
        return Factor(math::Load<float>(y.dtype, data[i % 3], at[i % 3]), tf32);
      };
      sums.at(at[result]) += factor(result + 1) * factor(result + 2);
    });
    for (const auto& [at, sum] : sums) {
      math::Store(y.dtype, data[result], at, sum);
    }
  }

  std::vector<Array> arrays;
  size_t result;
  bool accumulates;
  Longs pads;
  Longs strides;
  Longs dilations;
};

// A configuration is its heuristic's descriptor, with an engine.
Convolution ConvolutionOfPlan(const Descriptor& plan, const Engine*& engine) {
  const Descriptor& config = plan.Part(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG);
  engine = config.engine;
  return *Convolution::Of(config.Part(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH));
}

}  // namespace
}  // namespace memplan::emulator

using namespace memplan;
using namespace memplan::emulator;

size_t cudnnGetVersion() { return CUDNN_VERSION; }

const char* cudnnGetErrorString(cudnnStatus_t status) {
  return status == kUnsupported ? "not supported" : "bad parameter";
}

cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) {
  if (CheckNotCapturing() != cudaSuccess) return CUDNN_STATUS_NOT_INITIALIZED;
  Adopt(handle, new Library);
  return kOk;
}

cudnnStatus_t cudnnDestroy(cudnnHandle_t handle) {
  Release(reinterpret_cast<Library*>(handle));
  return kOk;
}

cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) {
  reinterpret_cast<Library*>(handle)->stream = stream;
  return kOk;
}

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t type,
                                           cudnnBackendDescriptor_t* made) {
  Adopt(made, new Descriptor{type});
  return kOk;
}

cudnnStatus_t cudnnBackendDestroyDescriptor(cudnnBackendDescriptor_t handle) {
  Release(&DescriptorAt(handle));
  return kOk;
}

cudnnStatus_t cudnnBackendSetAttribute(cudnnBackendDescriptor_t handle,
                                       cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type,
                                       int64_t count, const void* values) {
  Descriptor& descriptor = DescriptorAt(handle);
  const bool wide = type == CUDNN_TYPE_INT64 || type == CUDNN_TYPE_VOID_PTR;
  const int64_t width = wide ? 8 : type == CUDNN_TYPE_BOOLEAN ? 1 : 4;
  for (int64_t i = 0; i < count; ++i) {
    if (type == CUDNN_TYPE_BACKEND_DESCRIPTOR) {
      descriptor.parts[name].push_back(
          DescriptorAt(static_cast<void* const*>(values)[i]));
    } else {
      std::memcpy(&descriptor.numbers[name].emplace_back(),
                  static_cast<const char*>(values) + i * width, width);
    }
  }
  return kOk;
}

cudnnStatus_t cudnnBackendFinalize(cudnnBackendDescriptor_t handle) {
  const Descriptor& descriptor = DescriptorAt(handle);
  if (descriptor.type != CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR) return kOk;
  return Libraries().has_algorithms && Convolution::Of(descriptor)
             ? kOk
             : kUnsupported;
}

cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t handle,
                                       cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t /*type*/,
                                       int64_t room, int64_t* count,
                                       void* values) {
  const Descriptor& descriptor = DescriptorAt(handle);
  const auto fill = [&](int64_t i, const Engine* engine) {
    Descriptor& filled = DescriptorAt(static_cast<void**>(values)[i]);
    filled.parts = descriptor.parts;
    filled.engine = engine;
  };
  *count = 1;
  if (name == CUDNN_ATTR_ENGINEHEUR_RESULTS) {
    *count = std::ssize(kEngines);
    for (int64_t i = 0; i < std::min(room, *count); ++i) fill(i, &kEngines[i]);
  } else if (name == CUDNN_ATTR_ENGINECFG_ENGINE) {
    fill(0, descriptor.engine);
  } else if (name == CUDNN_ATTR_ENGINE_NUMERICAL_NOTE) {
    *static_cast<cudnnBackendNumericalNote_t*>(values) =
        descriptor.engine->note;
  } else if (name == CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE) {
    const Engine* engine = nullptr;
    const Convolution conv = ConvolutionOfPlan(descriptor, engine);
    *static_cast<int64_t*>(values) = conv.WorkspaceBytes(*engine);
  } else {
    *count = 0;
  }
  return kOk;
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t handle,
                                  cudnnBackendDescriptor_t plan,
                                  cudnnBackendDescriptor_t pack) {
  const Engine* engine = nullptr;
  const Convolution conv = ConvolutionOfPlan(DescriptorAt(plan), engine);
  if (!engine->runs || Libraries().refuses_launches) return kUnsupported;
  const auto& given = DescriptorAt(pack).numbers;
  const Longs& ids = given.at(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS);
  std::vector<void*> data;
  for (const Array& array : conv.arrays) {
    data.push_back(std::bit_cast<void*>(
        given.at(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS)
            .at(std::ranges::find(ids, array.id) - ids.begin())));
    if (data.back() == nullptr || !IsAligned(data.back(), 16)) return kBad;
  }
  cudaStream_t stream = reinterpret_cast<Library*>(handle)->stream;
  if (CheckStream(stream) != cudaSuccess) return CUDNN_STATUS_EXECUTION_FAILED;
  auto* workspace =
      std::bit_cast<uint8_t*>(given.at(CUDNN_ATTR_VARIANT_PACK_WORKSPACE)[0]);
  const int64_t workspace_bytes = conv.WorkspaceBytes(*engine);
  const bool tf32 = conv.arrays[kInput].dtype == DType::kF32 &&
                    engine->note == CUDNN_NUMERICAL_NOTE_TENSOR_CORE;
  ++Libraries().convolutions;
  Enqueue(stream, [=] {
    std::fill_n(workspace, workspace_bytes, 0xff);
    conv.Run(data, tf32);
  });
  return kOk;
}
