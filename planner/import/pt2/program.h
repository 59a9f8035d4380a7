// An exported program as the file states it, with every symbol evaluated and
// every name resolved. torch/_export/serde/schema.py defines the format.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "llvm/ADT/StringMap.h"
#include "llvm/ADT/StringRef.h"
#include "planner/import/pt2/archive.h"
#include "planner/ir/graph.h"
#include "planner/ir/scalar.h"

namespace memplan::pt2 {

enum class ValueId : uint32_t {};
enum class NumberId : uint32_t {};

inline constexpr const char* kDataFault =
    "has a size or offset that depends on data";

// A tensor of the source graph. Values are numbered in order of definition.
struct SourceValue {
  llvm::StringRef name;
  // The layout that it had for the example inputs; `storage` means nothing.
  Tensor example;
  std::string device;
  // Why `example` is unusable, to follow the name in a message. It is an error
  // only if the value is needed.
  std::string fault;
  // By an output or by a node that computes.
  bool used = false;
  // Its layout depends on data, and `example` has the largest that --dim
  // allows.
  bool bounded = false;
};

// A number that only a run can tell, such as `x.item() > 0`.
struct RunNumber {
  llvm::StringRef name;
  DType dtype = DType::kI64;
  // It follows from a size that depends on data, which no run can tell either.
  bool from_bounded = false;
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
  // Of kUnknown, unless it is an object.
  std::optional<NumberId> run_number;
  llvm::StringRef text;
  std::vector<Argument> items;
  std::unique_ptr<SourceGraph> graph;

  bool is_tensor() const { return kind == Kind::kTensor; }

  // Every tensor in it, in order.
  void CollectTensors(std::vector<ValueId>& tensors) const {
    if (kind == Kind::kTensor) tensors.push_back(value);
    for (const Argument& item : items) item.CollectTensors(tensors);
  }

  bool HasTensors() const {
    return kind == Kind::kTensor ||
           std::ranges::any_of(items, &Argument::HasTensors);
  }
  // Every tensor and number in it, in order.
  void CollectLeaves(std::vector<const Argument*>& leaves) const {
    if (kind == Kind::kTensor || kind == Kind::kNumber || run_number) {
      leaves.push_back(this);
    }
    for (const Argument& item : items) item.CollectLeaves(leaves);
  }
};

using Leaves = std::vector<const Argument*>;

inline Leaves LeavesOf(std::span<const Argument> arguments) {
  Leaves leaves;
  for (const Argument& argument : arguments) argument.CollectLeaves(leaves);
  return leaves;
}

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
  // All its results, as the file nests them.
  std::vector<Argument> outputs;
  bool returns_nothing = false;
  // Its one result is a RunNumber, and it has no other effect.
  bool computes_number = false;
  // An assertion that only a run can decide.
  bool asserts = false;
  llvm::StringRef module_stack;
  llvm::StringRef stack_trace;
};

// Without the assertions and arithmetic on sizes that the parser has settled.
struct SourceGraph {
  std::vector<Argument> inputs;
  std::vector<SourceNode> nodes;
  std::vector<Argument> outputs;
  // Why it cannot run with these values of --dim, if so. An arm that is never
  // taken may say that.
  std::string objection;
};

// `torch.cond`. The arguments after the arms are the inputs of both.
struct Branch {
  const Argument* predicate = nullptr;
  // For true, then for false.
  std::array<const SourceGraph*, 2> arms = {};

  // Null unless the predicate is known before the run.
  const SourceGraph* Taken() const {
    if (predicate->kind != Argument::Kind::kNumber) return nullptr;
    return arms[predicate->number.real != 0 ? 0 : 1];
  }
};

std::optional<Branch> AsBranch(const SourceNode& node);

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
  SourceValue value;
};

struct Program {
  // Keeps the text that every StringRef here points into.
  std::shared_ptr<void> text;
  std::vector<SourceValue> values;
  std::vector<RunNumber> numbers;
  // Whether one of them decides a branch or is an output.
  bool needs_numbers = false;
  // What to tell the user after kDataFault.
  std::string data_remedy;
  SourceGraph graph;
  // One for each input and each output of `graph`.
  std::vector<InputSpec> input_specs;
  std::vector<OutputSpec> output_specs;
  // Whether the signature calls an output a loss or a gradient.
  bool names_gradients = false;
  // The inputs and outputs that it calls so.
  std::vector<ValueId> parameters;
  std::vector<ValueId> gradients;
  llvm::StringMap<Payload> payloads;
  std::vector<DimBinding> dims;

  const SourceValue& value(ValueId id) const { return values[Index(id)]; }
};

Program ParseProgram(const Archive& archive, std::span<const DimBinding> dims);

// Covers operators, arguments, edges, types and shapes; not names or devices.
uint64_t Fingerprint(const Program& program);

}  // namespace memplan::pt2
