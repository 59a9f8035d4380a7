// The graph under construction.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "planner/import/onnx/constants.h"
#include "planner/import/onnx/model.h"
#include "planner/import/onnx/sizing.h"
#include "planner/import/onnx/type.h"

namespace memplan::onnx {

// A tensor of the source model, or a sequence of them.
struct Value {
  Type type;
  // In elements.
  Dims shape;
  // Of that type and shape; or, if the type is packed, the bytes, of rank 1.
  Tensor tensor;
  Sizing sizing;
  // Set for a sequence, which has no type, shape or tensor of its own.
  std::shared_ptr<const std::vector<Value>> items;

  static Value Of(const Tensor& x) { return {x.dtype, x.shape, x}; }
  static Value Sequence(std::vector<Value> items);

  // The items of a sequence, or else the value itself.
  std::span<const Value> tensors() const {
    return items ? std::span(*items) : std::span(this, 1);
  }
};

// Refuses a sequence that would be too long to plan item by item.
void CheckSequenceLength(int64_t length);

// "float32[2, 3]".
std::string Describe(const Value& value);

// Refuses a shape that is negative, has too many axes or overflows.
void CheckShape(Type type, const Dims& shape);

class Scope;

// An attribute, and the scope whose names its graphs capture.
struct BoundAttribute {
  const Attribute* attribute = nullptr;
  Scope* scope = nullptr;
};

using BoundAttributes = std::map<std::string, BoundAttribute, std::less<>>;

// A node where it is called: a function's nodes have a site for each call.
struct Site {
  const SourceNode& node;
  Scope& scope;
  int64_t opset = 0;
  std::vector<std::optional<Value>> inputs;
  BoundAttributes attributes;
  Origin origin;
  // Goes before the names of its results, to tell calls of a function apart.
  std::string prefix;

  std::string ResultName(size_t index) const {
    return prefix + node.outputs[index];
  }
  // The least certain of its inputs'.
  Sizing sizing() const;
};

class Builder {
 public:
  explicit Builder(std::string model_path);

  Graph& graph() { return graph_; }
  EntryPoint& entry() { return graph_.entry_points.front(); }

  // Contiguous, in a new arena storage.
  Value Add(std::string name, Type type, const Dims& shape);
  // The same weight for each use of the tensor.
  Value Weight(const SourceTensor& tensor, const std::string& name);
  // A constant without elements.
  Value Empty(std::string name, Type type, const Dims& shape);
  Tensor Literal(std::string name, DType dtype, const Dims& shape,
                 const std::vector<Scalar>& elements);

  bool IsConstant(const Tensor& x) const;
  std::vector<Scalar> Numbers(const Tensor& x) {
    return constants_->Numbers(x);
  }

  // Makes weights of all that the steps write, instead of running them.
  void Fold(std::vector<Node> steps);

  // Those of the entry point and those folded.
  int64_t step_count() const {
    return std::ssize(graph_.entry_points.front().nodes) + folded_steps_;
  }

  // Drops the storages that nothing uses.
  Graph Finish() &&;

 private:
  void MakeStored(StorageId id, Contents contents);

  std::string model_path_;
  Graph graph_;
  // Shared with the `contents` of computed weights.
  std::shared_ptr<Constants> constants_ = std::make_shared<Constants>();
  std::map<const SourceTensor*, Value> weights_;
  int64_t folded_steps_ = 0;
};

}  // namespace memplan::onnx
