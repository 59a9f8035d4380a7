// A .tflite file with every index checked and every tensor sized.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "llvm/Support/Error.h"
#include "planner/ir/tensor.h"

namespace memplan::tflite {

namespace wire {
struct Buffer;
struct Metadata;
struct Model;
struct Operator;
struct Quantization;
}  // namespace wire

// Tensors are numbered through all subgraphs, as in an offline plan.
using TensorIndex = uint32_t;

enum class Home : uint8_t {
  // The part of the host's arena that a plan lays out.
  kHead,
  kConstant,
  kVariable,
  // The result of VAR_HANDLE, which lies in the kernel's own data.
  kHandle,
};

struct TensorInfo {
  std::string name;
  Home home = Home::kHead;
  DType dtype = DType::kU8;
  // Not 0 if narrower than `dtype`, though the host gives each element a byte.
  int packed_bits = 0;
  Dims shape;
  // Of a constant, as stored.
  int64_t bytes = 0;
  // Of a constant in this file.
  std::string_view data;
  // Of a constant in another file.
  uint32_t external_buffer = 0;
  bool sparse = false;
  const wire::Quantization* quantization = nullptr;

  std::span<const float> Scales() const;
  // The one for that scale. It is 0 if the file has none.
  int64_t ZeroPoint(size_t i) const;
};

struct OperatorInfo {
  // A builtin's, such as CONV_2D, or a custom operator's own.
  std::string name;
  bool custom = false;
  // Nothing for an omitted operand.
  std::vector<std::optional<TensorIndex>> inputs;
  std::vector<TensorIndex> outputs;
  // The subgraphs that it enters, in the order in which the host walks them.
  std::vector<uint32_t> callees;
  const wire::Operator* table = nullptr;

  bool Is(std::string_view builtin) const { return !custom && name == builtin; }
  bool IsCustom(std::string_view code) const { return custom && name == code; }
};

// Of a VAR_HANDLE: a container, and a name within it.
using ResourceName = std::pair<std::string_view, std::string_view>;
ResourceName NameOfResource(const OperatorInfo& op);

struct SubgraphInfo {
  std::string name;
  // Its tensors are [begin, end).
  TensorIndex begin = 0;
  TensorIndex end = 0;
  std::vector<TensorIndex> inputs;
  std::vector<TensorIndex> outputs;
  std::vector<OperatorInfo> operators;
};

// Borrows from the file.
struct Model {
  const wire::Model* root = nullptr;
  std::vector<const wire::Buffer*> buffers;
  std::vector<const wire::Metadata*> metadata;
  std::vector<TensorInfo> tensors;
  std::vector<SubgraphInfo> subgraphs;
  // An operator whose subgraphs the host's planner does not walk.
  std::optional<std::string> unwalked_caller;
  // A tensor with an axis that the converter left dynamic.
  std::optional<std::string> dynamic_tensor;
  // They concern the host.
  std::vector<std::string> notes;

  // Null if the operator has no such input.
  const TensorInfo* Input(const OperatorInfo& op, size_t position) const {
    return position < op.inputs.size() && op.inputs[position]
               ? &tensors[*op.inputs[position]]
               : nullptr;
  }
};

// Replaces the stored shapes that the host's kernels rewrite before it plans,
// and sets each tensor's `bytes`. The last step of ParseModel.
llvm::Error SizeTensors(Model& model);

llvm::Expected<Model> ParseModel(std::span<const std::byte> file);

}  // namespace memplan::tflite
