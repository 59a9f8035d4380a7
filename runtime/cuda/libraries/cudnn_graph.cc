#include "runtime/cuda/libraries/cudnn_graph.h"

#include <algorithm>
#include <array>
#include <cassert>
#include <utility>

#include "runtime/cuda/check.h"

namespace memplan::cuda {
namespace {

// How the library names a C++ type.
template <typename T>
constexpr auto kTagOf = nullptr;
#define MEMPLAN_TAG(type, tag) \
  template <>                  \
  constexpr auto kTagOf<type> = tag
MEMPLAN_TAG(bool, CUDNN_TYPE_BOOLEAN);
MEMPLAN_TAG(int64_t, CUDNN_TYPE_INT64);
MEMPLAN_TAG(float, CUDNN_TYPE_FLOAT);
MEMPLAN_TAG(std::byte*, CUDNN_TYPE_VOID_PTR);
MEMPLAN_TAG(cudnnHandle_t, CUDNN_TYPE_HANDLE);
MEMPLAN_TAG(cudnnBackendDescriptor_t, CUDNN_TYPE_BACKEND_DESCRIPTOR);
MEMPLAN_TAG(cudnnDataType_t, CUDNN_TYPE_DATA_TYPE);
MEMPLAN_TAG(cudnnPointwiseMode_t, CUDNN_TYPE_POINTWISE_MODE);
MEMPLAN_TAG(cudnnReduceTensorOp_t, CUDNN_TYPE_REDUCTION_OPERATOR_TYPE);
MEMPLAN_TAG(cudnnConvolutionMode_t, CUDNN_TYPE_CONVOLUTION_MODE);
MEMPLAN_TAG(cudnnBackendHeurMode_t, CUDNN_TYPE_HEUR_MODE);
MEMPLAN_TAG(cudnnBackendNumericalNote_t, CUDNN_TYPE_NUMERICAL_NOTE);
MEMPLAN_TAG(cudnnBackendBehaviorNote_t, CUDNN_TYPE_BEHAVIOR_NOTE);
#undef MEMPLAN_TAG

constexpr size_t kMaxAddresses = 16;
// More than there are of either kind.
constexpr size_t kMaxNotes = 32;

// Gives the part of `values` that the attribute has; none on failure.
template <typename T>
std::span<T> Read(cudnnBackendDescriptor_t descriptor,
                  cudnnBackendAttributeName_t name, std::span<T> values) {
  int64_t count = 0;
  const cudnnStatus_t result = cudnnBackendGetAttribute(
      descriptor, name, kTagOf<T>, std::ssize(values), &count, values.data());
  if (result != CUDNN_STATUS_SUCCESS) return {};
  return values.first(std::min(count, std::ssize(values)));
}

bool KeepsRules(cudnnBackendDescriptor_t config, const EngineRules& rules) {
  CudnnDescriptor engine;
  if (cudnnBackendCreateDescriptor(CUDNN_BACKEND_ENGINE_DESCRIPTOR,
                                   engine.out()) != CUDNN_STATUS_SUCCESS ||
      Read(config, CUDNN_ATTR_ENGINECFG_ENGINE, std::span(engine.out(), 1))
          .empty()) {
    return false;
  }
  std::array<cudnnBackendNumericalNote_t, kMaxNotes> numerics{};
  for (const auto note : Read<cudnnBackendNumericalNote_t>(
           engine.get(), CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, numerics)) {
    if (note != CUDNN_NUMERICAL_NOTE_STRICT_NAN_PROP &&
        !(note == CUDNN_NUMERICAL_NOTE_TENSOR_CORE && rules.tensor_cores)) {
      return false;
    }
  }
  std::array<cudnnBackendBehaviorNote_t, kMaxNotes> behaviour{};
  return rules.compiles ||
         std::ranges::count(
             Read<cudnnBackendBehaviorNote_t>(
                 engine.get(), CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE, behaviour),
             CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION) == 0;
}

struct ConvNames {
  cudnnBackendDescriptorType_t operation;
  cudnnBackendAttributeName_t window, x, filter, y, alpha, beta;
};

// By ConvResult.
constexpr ConvNames kConvNames[] = {
    {CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR,
     CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC,
     CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X,
     CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W,
     CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y,
     CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA,
     CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA},
    {CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_ALPHA,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_BETA},
    {CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_ALPHA,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_BETA}};

}  // namespace

// Borrows its values. One without any is left unset.
struct CudnnGraph::Attribute {
  template <typename T>
  Attribute(cudnnBackendAttributeName_t of, std::span<T> all)
      : name(of),
        tag(kTagOf<std::remove_const_t<T>>),
        count(std::ssize(all)),
        values(static_cast<const void*>(all.data())) {}
  template <typename T>
  Attribute(cudnnBackendAttributeName_t of, const std::vector<T>& all)
      : Attribute(of, std::span(all)) {}
  template <typename T>
  Attribute(cudnnBackendAttributeName_t of, const T& value, bool is_set = true)
      : Attribute(of, std::span(&value, is_set ? 1 : 0)) {}

  cudnnBackendAttributeName_t name;
  cudnnBackendAttributeType_t tag;
  int64_t count;
  const void* values;
};

cudnnDataType_t CudnnTypeOf(DType dtype) {
  if (dtype == DType::kF32) return CUDNN_DATA_FLOAT;
  return dtype == DType::kF16 ? CUDNN_DATA_HALF : CUDNN_DATA_BFLOAT16;
}

CudnnLayout CudnnLayout::Packed(cudnnDataType_t type,
                                std::vector<int64_t> shape) {
  std::vector<int64_t> strides(shape.size(), 1);
  for (size_t axis = shape.size() - 1; axis > 0; --axis) {
    strides[axis - 1] = strides[axis] * shape[axis];
  }
  return {type, std::move(shape), std::move(strides)};
}

CudnnLayout CudnnLayout::Transposed(size_t first, size_t second) const {
  CudnnLayout result = *this;
  std::swap(result.shape[first], result.shape[second]);
  std::swap(result.strides[first], result.strides[second]);
  return result;
}

cudnnStatus_t CudnnGraph::Make(cudnnBackendDescriptorType_t type,
                               std::initializer_list<Attribute> attributes,
                               CudnnDescriptor& made) noexcept {
  cudnnStatus_t result = cudnnBackendCreateDescriptor(type, made.out());
  for (const Attribute& a : attributes) {
    if (result != CUDNN_STATUS_SUCCESS || a.count == 0) continue;
    result =
        cudnnBackendSetAttribute(made.get(), a.name, a.tag, a.count, a.values);
  }
  return result == CUDNN_STATUS_SUCCESS ? cudnnBackendFinalize(made.get())
                                        : result;
}

cudnnBackendDescriptor_t CudnnGraph::Add(
    cudnnBackendDescriptorType_t type,
    std::initializer_list<Attribute> attributes) {
  CudnnDescriptor& made = descriptors_.emplace_back();
  refused_ = refused_ || Make(type, attributes, made) != CUDNN_STATUS_SUCCESS;
  return made.get();
}

CudnnGraph::Value CudnnGraph::AddTensor(CudnnLayout layout, int64_t id,
                                        bool is_virtual, bool by_value) {
  return {Add(CUDNN_BACKEND_TENSOR_DESCRIPTOR,
              {{CUDNN_ATTR_TENSOR_DATA_TYPE, layout.type},
               {CUDNN_ATTR_TENSOR_DIMENSIONS, layout.shape},
               {CUDNN_ATTR_TENSOR_STRIDES, layout.strides},
               {CUDNN_ATTR_TENSOR_UNIQUE_ID, id},
               {CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, kBufferAlignment},
               {CUDNN_ATTR_TENSOR_IS_VIRTUAL, is_virtual},
               {CUDNN_ATTR_TENSOR_IS_BY_VALUE, by_value}}),
          std::move(layout)};
}

CudnnGraph::Value CudnnGraph::Bound(CudnnLayout layout) {
  bound_ids_.push_back(std::ssize(descriptors_) + 1);
  return AddTensor(std::move(layout), bound_ids_.back(), false, false);
}

CudnnGraph::Value CudnnGraph::Virtual(CudnnLayout layout) {
  return AddTensor(std::move(layout), std::ssize(descriptors_) + 1, true,
                   false);
}

CudnnGraph::Value CudnnGraph::Number(float number) {
  numbers_.push_back(number);
  number_ids_.push_back(std::ssize(descriptors_) + 1);
  return AddTensor(CudnnLayout::Packed(CUDNN_DATA_FLOAT, {1, 1, 1, 1}),
                   number_ids_.back(), false, true);
}

CudnnGraph::Value CudnnGraph::Pointwise(cudnnPointwiseMode_t mode,
                                        const std::vector<Value>& inputs,
                                        Value y, int64_t index_axis) {
  const cudnnDataType_t compute = y.layout.type == CUDNN_DATA_BOOLEAN
                                      ? CUDNN_DATA_BOOLEAN
                                      : CUDNN_DATA_FLOAT;
  const auto input = [&](cudnnBackendAttributeName_t name, size_t i) {
    return Attribute(name, inputs[i < inputs.size() ? i : 0].descriptor,
                     i < inputs.size());
  };
  operations_.push_back(
      Add(CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR,
          {{CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR,
            Add(CUDNN_BACKEND_POINTWISE_DESCRIPTOR,
                {{CUDNN_ATTR_POINTWISE_MODE, mode},
                 {CUDNN_ATTR_POINTWISE_MATH_PREC, compute},
                 {CUDNN_ATTR_POINTWISE_AXIS, index_axis,
                  mode == CUDNN_POINTWISE_GEN_INDEX}})},
           input(CUDNN_ATTR_OPERATION_POINTWISE_XDESC, 0),
           input(CUDNN_ATTR_OPERATION_POINTWISE_BDESC, 1),
           input(CUDNN_ATTR_OPERATION_POINTWISE_TDESC, 2),
           {CUDNN_ATTR_OPERATION_POINTWISE_YDESC, y.descriptor}}));
  return y;
}

CudnnGraph::Value CudnnGraph::Reduce(cudnnReduceTensorOp_t reduction,
                                     const Value& x, Value y) {
  operations_.push_back(
      Add(CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR,
          {{CUDNN_ATTR_OPERATION_REDUCTION_DESC,
            Add(CUDNN_BACKEND_REDUCTION_DESCRIPTOR,
                {{CUDNN_ATTR_REDUCTION_COMP_TYPE, CUDNN_DATA_FLOAT},
                 {CUDNN_ATTR_REDUCTION_OPERATOR, reduction}})},
           {CUDNN_ATTR_OPERATION_REDUCTION_XDESC, x.descriptor},
           {CUDNN_ATTR_OPERATION_REDUCTION_YDESC, y.descriptor}}));
  return y;
}

CudnnGraph::Value CudnnGraph::Matmul(const Value& a, const Value& b, Value y) {
  operations_.push_back(
      Add(CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR,
          {{CUDNN_ATTR_OPERATION_MATMUL_DESC,
            Add(CUDNN_BACKEND_MATMUL_DESCRIPTOR,
                {{CUDNN_ATTR_MATMUL_COMP_TYPE, CUDNN_DATA_FLOAT}})},
           {CUDNN_ATTR_OPERATION_MATMUL_ADESC, a.descriptor},
           {CUDNN_ATTR_OPERATION_MATMUL_BDESC, b.descriptor},
           {CUDNN_ATTR_OPERATION_MATMUL_CDESC, y.descriptor}}));
  return y;
}

CudnnGraph::Value CudnnGraph::Reshape(const Value& x, Value y) {
  operations_.push_back(
      Add(CUDNN_BACKEND_OPERATION_RESHAPE_DESCRIPTOR,
          {{CUDNN_ATTR_OPERATION_RESHAPE_XDESC, x.descriptor},
           {CUDNN_ATTR_OPERATION_RESHAPE_YDESC, y.descriptor}}));
  return y;
}

void CudnnGraph::Convolve(ConvResult result, const CudnnWindow& window,
                          const Value& x, const Value& filter, const Value& y,
                          bool accumulates) {
  const ConvNames& names = kConvNames[static_cast<size_t>(result)];
  operations_.push_back(Add(
      names.operation,
      {{names.window,
        Add(CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR,
            {{CUDNN_ATTR_CONVOLUTION_COMP_TYPE, CUDNN_DATA_FLOAT},
             {CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_CROSS_CORRELATION},
             {CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, std::ssize(window.strides)},
             {CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, window.pads_before},
             {CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, window.pads_after},
             {CUDNN_ATTR_CONVOLUTION_DILATIONS, window.dilations},
             {CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, window.strides}})},
       {names.x, x.descriptor},
       {names.filter, filter.descriptor},
       {names.y, y.descriptor},
       {names.alpha, 1.0F},
       {names.beta, accumulates ? 1.0F : 0.0F}}));
}

bool CudnnGraph::Adopt(cudnnBackendDescriptor_t config,
                       const EngineRules& rules, bool& too_large) {
  plan_ = std::make_unique<CudnnDescriptor>();
  if (!KeepsRules(config, rules) ||
      Make(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR,
           {{CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, config},
            {CUDNN_ATTR_EXECUTION_PLAN_HANDLE, library_}},
           *plan_) != CUDNN_STATUS_SUCCESS ||
      Read(plan_->get(), CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE,
           std::span(&workspace_bytes_, 1))
          .empty()) {
    return false;
  }
  too_large |= workspace_bytes_ > rules.workspace_bytes;
  return workspace_bytes_ <= rules.workspace_bytes;
}

CudnnGraph::Outcome CudnnGraph::Build(const EngineRules& rules) {
  assert(bound_ids_.size() + numbers_.size() <= kMaxAddresses);
  bound_ids_.insert(bound_ids_.end(), number_ids_.begin(), number_ids_.end());
  cudnnBackendDescriptor_t graph =
      Add(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR,
          {{CUDNN_ATTR_OPERATIONGRAPH_OPS, operations_},
           {CUDNN_ATTR_OPERATIONGRAPH_HANDLE, library_}});
  if (refused_) return Outcome::kRefused;
  bool too_large = false;
  for (const auto mode : {CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_FALLBACK}) {
    CudnnDescriptor heuristic;
    int64_t count = 0;
    if (Make(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR,
             {{CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, graph},
              {CUDNN_ATTR_ENGINEHEUR_MODE, mode}},
             heuristic) != CUDNN_STATUS_SUCCESS ||
        cudnnBackendGetAttribute(heuristic.get(), CUDNN_ATTR_ENGINEHEUR_RESULTS,
                                 CUDNN_TYPE_BACKEND_DESCRIPTOR, 0, &count,
                                 nullptr) != CUDNN_STATUS_SUCCESS) {
      continue;
    }
    // The library fills in descriptors that we make, the fastest first.
    std::vector<std::unique_ptr<CudnnDescriptor>> owners;
    std::vector<cudnnBackendDescriptor_t> configs;
    for (int64_t i = 0; i < count; ++i) {
      CudnnDescriptor& config =
          *owners.emplace_back(std::make_unique<CudnnDescriptor>());
      if (cudnnBackendCreateDescriptor(CUDNN_BACKEND_ENGINECFG_DESCRIPTOR,
                                       config.out()) != CUDNN_STATUS_SUCCESS) {
        return Outcome::kRefused;
      }
      configs.push_back(config.get());
    }
    const size_t listed =
        Read(heuristic.get(), CUDNN_ATTR_ENGINEHEUR_RESULTS, std::span(configs))
            .size();
    for (size_t i = 0; i < listed; ++i) {
      if (Adopt(configs[i], rules, too_large)) {
        config_ = std::move(owners[i]);
        return too_large ? Outcome::kSecondBest : Outcome::kBest;
      }
      // The others would need as much, and take seconds to say so.
      if (too_large && rules.compiles) return Outcome::kRefused;
    }
  }
  return Outcome::kRefused;
}

Status CudnnGraph::Launch(std::span<std::byte* const> addresses,
                          std::byte* workspace,
                          cudaStream_t stream) const noexcept {
  std::array<std::byte*, kMaxAddresses> all{};
  auto* next = std::ranges::copy(addresses, all.data()).out;
  for (const float& number : numbers_) {
    *next++ = reinterpret_cast<std::byte*>(const_cast<float*>(&number));
  }
  CudnnDescriptor pack;
  cudnnStatus_t result = cudnnSetStream(library_, stream);
  if (result == CUDNN_STATUS_SUCCESS) {
    result = Make(
        CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR,
        {{CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, std::span(all.data(), next)},
         {CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, bound_ids_},
         {CUDNN_ATTR_VARIANT_PACK_WORKSPACE, workspace}},
        pack);
  }
  if (result == CUDNN_STATUS_SUCCESS) {
    result = cudnnBackendExecute(library_, plan_->get(), pack.get());
  }
  if (result == CUDNN_STATUS_SUCCESS) return {};
  return Refusal(Failure("cuDNN", cudnnGetErrorString(result)));
}

}  // namespace memplan::cuda
