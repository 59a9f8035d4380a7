// An exported program as the file states it, with every symbol evaluated and
// every name resolved. torch/_export/serde/schema.py defines the format.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "llvm/ADT/StringMap.h"
#include "llvm/ADT/StringRef.h"
#include "planner/import/common/scalar.h"
#include "planner/import/pt2/archive.h"
#include "planner/ir/graph.h"

namespace memplan::pt2 {

enum class ValueId : uint32_t {};

// A tensor of the source graph. Values are numbered in order of definition.
struct Value {
  llvm::StringRef name;
  // The layout that it had for the example inputs; `storage` means nothing.
  Tensor example;
  std::string device;
  // Why `example` is unusable, to follow the name in a message. It is an error
  // only if the value is needed.
  std::string fault;
  // By an output or by a node that computes.
  bool used = false;
};

struct SourceGraph;

struct Argument {
  enum class Kind {
    kNone,
    kTensor,
    kNumber,
    kText,  // Also dtypes, layouts, memory formats and operators, by name.
    kDevice,
    kList,
    kGraph,
    kUnknown,  // A number that depends on data, or an object.
  };

  Kind kind = Kind::kNone;
  ValueId value{};
  Scalar number;
  llvm::StringRef text;
  std::vector<Argument> items;
  std::unique_ptr<SourceGraph> graph;

  // Every tensor in it, in order.
  void CollectTensors(std::vector<ValueId>& tensors) const {
    if (kind == Kind::kTensor) tensors.push_back(value);
    for (const Argument& item : items) item.CollectTensors(tensors);
  }
};

struct NamedArgument {
  llvm::StringRef name;
  Argument argument;
};

struct SourceNode {
  // "aten.add.Tensor" is space "aten", name "add" and overload "Tensor".
  llvm::StringRef target;
  llvm::StringRef space;
  llvm::StringRef name;
  llvm::StringRef overload;
  // In the order of the operator's schema. Defaults are left out.
  std::vector<NamedArgument> arguments;
  // The tensors among its results, with lists flattened.
  std::vector<ValueId> results;
  bool returns_nothing = false;
  llvm::StringRef module_stack;
  llvm::StringRef stack_trace;
};

// Without assertions and arithmetic on sizes, which the parser has settled.
struct SourceGraph {
  std::vector<Argument> inputs;
  std::vector<SourceNode> nodes;
  std::vector<Argument> outputs;
};

struct InputSpec {
  enum class Kind { kUser, kWeight, kOther };

  Kind kind = Kind::kOther;
  // A weight's name in the state dict; otherwise the input's.
  llvm::StringRef name;
};

struct OutputSpec {
  enum class Kind { kUser, kMutation, kToken };

  Kind kind = Kind::kUser;
  // The input that a mutation replaces.
  ValueId target{};
};

// Where the archive keeps a weight.
struct Payload {
  std::string entry;
  bool pickled = false;
  // Its layout in the entry.
  Value value;
};

struct Program {
  // Keeps the text that every StringRef here points into.
  std::shared_ptr<void> text;
  std::vector<Value> values;
  SourceGraph graph;
  // One for each input and each output of `graph`.
  std::vector<InputSpec> input_specs;
  std::vector<OutputSpec> output_specs;
  llvm::StringMap<Payload> payloads;
  std::vector<DimBinding> dims;

  const Value& value(ValueId id) const { return values[Index(id)]; }
};

Program ParseProgram(const Archive& archive, std::span<const DimBinding> dims);

// Covers operators, arguments, edges, types and shapes; not names or devices.
uint64_t Fingerprint(const Program& program);

Origin OriginOf(const Program& program, const SourceNode& node);

// The name of its first result, or else of its operator.
llvm::StringRef NodeName(const Program& program, const SourceNode& node);

}  // namespace memplan::pt2
