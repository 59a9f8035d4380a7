// The graph under construction.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "planner/build/fold/constant_folder.h"
#include "planner/build/graph_importer.h"
#include "planner/import/onnx/model.h"
#include "planner/import/onnx/type.h"
#include "planner/ir/refusal.h"

namespace memplan::onnx {

// How far a shape, or a constant that is computed from one, can be relied on. A
// result takes the least certain of its inputs'.
struct Sizing {
  enum Kind : uint8_t {
    kExact,
    // At most this, as a flag or the file says.
    kStated,
    // At most this, as follows from an operator's inputs.
    kDerived,
    // A constant that may be larger when a derived extent stays below its
    // bound, as `100 - count` is. It must not decide a shape.
    kOpposed,
  };

  Kind kind = kExact;
  // The axis whose bound it follows from, as --dim names it. May be empty.
  std::string axis;

  bool exact() const { return kind == kExact; }
  bool derived() const { return kind == kDerived || kind == kOpposed; }
  // Keeps the less certain of the two, and of equals this one.
  void Merge(const Sizing& other) {
    if (other.exact() || other.kind == kind || kind == kOpposed) return;
    if (exact() || other.derived()) *this = other;
  }
};

// What an extent that depends on data can be.
struct ExtentRange {
  int64_t least = 0;
  int64_t most = 0;
};

template <typename... Values>
[[noreturn]] void RefuseShapes(const char* format, Values&&... values) {
  throw Misfit(Format(format, std::forward<Values>(values)...));
}

struct OnnxValue;
using OnnxValues = std::vector<OnnxValue>;

// A tensor of the source model, or a sequence of them.
struct OnnxValue {
  Type type;
  // In elements.
  Dims shape;
  // Of that type and shape; or, if the type is packed, the bytes, of rank 1.
  Tensor tensor;
  Sizing sizing;
  // Set for a sequence, which has no type, shape or tensor of its own.
  std::shared_ptr<const OnnxValues> items;
  std::optional<Padding> padding;

  static OnnxValue Of(const Tensor& x) { return {x.dtype, x.shape, x}; }
  static OnnxValue Sequence(OnnxValues items);

  // The items of a sequence, or else the value itself.
  std::span<const OnnxValue> tensors() const {
    return items ? std::span(*items) : std::span(this, 1);
  }
};

// Refuses a sequence that would be too long to plan item by item.
void CheckSequenceLength(int64_t length);

// "float32[2, 3]".
std::string Describe(const OnnxValue& value);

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
  std::vector<std::optional<OnnxValue>> inputs;
  BoundAttributes attributes;
  Origin origin;
  // Goes before the names of its results, to tell calls of a function apart.
  std::string prefix;

  bool Wants(size_t index) const {
    return index < node.outputs.size() && !node.outputs[index].empty();
  }
  std::string ResultName(size_t index) const {
    return Wants(index) ? prefix + node.outputs[index] : origin.name;
  }
  // The least certain of its inputs'.
  Sizing sizing() const;
};

class ModelImporter : public GraphImporter {
 public:
  explicit ModelImporter(std::string model_path)
      : GraphImporter("index"), model_path_(std::move(model_path)) {}

  ConstantFolder& constants() { return constants_; }

  // Contiguous, in a new arena storage.
  OnnxValue Add(std::string name, Type type, const Dims& shape);
  // The same weight for each use of the tensor.
  OnnxValue Weight(const SourceTensor& tensor, const std::string& name);
  // A contiguous weight. One without elements needs no contents.
  OnnxValue AddWeight(std::string name, Type type, const Dims& shape,
                      Contents contents = {});
  Tensor Literal(std::string name, DType dtype, const Dims& shape,
                 const std::vector<Scalar>& elements);

  // Those of the entry point and those folded.
  int64_t step_count() {
    return std::ssize(entry().nodes) + constants_.folded_steps();
  }

 private:
  std::string model_path_;
  ConstantFolder constants_{graph_};
  std::map<const SourceTensor*, OnnxValue> weights_;
};

}  // namespace memplan::onnx
