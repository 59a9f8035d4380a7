// The graph: storages, and nodes that read and write views of them, in order.
// schema/ops/primitives.h says what each node takes, and how regions nest.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "llvm/ADT/STLFunctionalExtras.h"
#include "llvm/Support/Error.h"
#include "planner/ir/tensor.h"
#include "schema/ops/primitives.h"

namespace memplan {

using Attributes = fb::AttributesT;
using fb::InputPolicy;
using BufferRole = fb::Role;
using fb::VariableKind;

enum class OriginId : uint32_t {};

// Hands all the bytes of a storage to the sink, in order and in any pieces.
using ByteSink = llvm::function_ref<void(std::string_view)>;
using Contents = std::function<llvm::Error(ByteSink)>;

// Becomes one buffer. Its size is that of `shape` elements of `dtype`, and the
// weights file describes it so; views of it may differ in both.
struct Storage {
  std::string name;
  Space space = Space::kArena;
  DType dtype = DType::kU8;
  Dims shape;
  // Of weights and initial state. State without it starts as zeros. It fails
  // when the model was saved without data.
  Contents contents;
  // In their place, where they differ by Rank::shard.
  std::function<llvm::Error(uint32_t shard, ByteSink)> shard_contents;
  BufferRole role = BufferRole::kUnknown;

  bool has_contents() const { return contents || shard_contents; }

  int64_t size_bytes() const {
    return ElementCount(shape) * ElementBytes(dtype);
  }
};

// Takes the values 0 to count - 1. Loops that do not nest may share one.
struct Variable {
  std::string name;
  VariableKind kind = VariableKind::kLoopIndex;
  int64_t count = 1;
};

// See Operand in plan.fbs. NumberVersions sets `version`.
struct Operand {
  Tensor tensor;
  Access access = Access::kAbsent;
  uint32_t version = 0;
  bool may_alias = false;

  bool present() const { return access != Access::kAbsent; }
};

inline Operand Read(Tensor x) { return {std::move(x), Access::kRead}; }
inline Operand Write(Tensor x) { return {std::move(x), Access::kWrite}; }
inline Operand Update(Tensor x) { return {std::move(x), Access::kUpdate}; }

// Where a node came from in the source model. Any part may be empty.
struct Origin {
  std::string name;    // "mm_1"
  std::string op;      // "aten.mm.default"
  std::string module;  // "model.layers.0.mlp"
  std::string file;
  uint32_t line = 0;
  std::string code;
};

struct Node {
  Op op = Op::kOpaque;
  Attributes attributes;
  std::vector<Operand> operands;
  OriginId origin{};
  uint8_t stream = 0;

  const Tensor& tensor(size_t operand) const {
    return operands[operand].tensor;
  }
};

// An input is Write, or Update if the caller may read it back changed; it is
// dense and has an arena storage to itself. An output is Read, of any storage,
// or absent for None.
struct Port {
  std::string name;
  Operand operand;
  // Of an input.
  InputPolicy policy = InputPolicy::kOverwrite;
  fb::ShardingT sharding;
};

// Entry points share weights and state. An arena storage belongs to one.
struct EntryPoint {
  std::string name = "forward";
  std::vector<Port> inputs;
  std::vector<Node> nodes;
  std::vector<Port> outputs;
};

// The value of a dynamic dimension.
struct DimBinding {
  std::string name;
  int64_t value = 0;
};

// A group of ranks, as a program sees it.
struct Communicator {
  std::string name;
  uint32_t size = 1;
};

// A weight, or initial state, as a model's file holds it.
struct SavedWeight {
  std::string name;
  int64_t size_bytes = 0;
  // Other weights are computed from it, so it is read even if no step names it.
  bool folded = false;
};

struct Graph {
  std::vector<Storage> storages;
  std::vector<Variable> variables;
  // Entry 0 is the unknown origin.
  std::vector<Origin> origins = {Origin{}};
  std::vector<EntryPoint> entry_points;
  // Of the source model, so that it does not change with how we lower it.
  uint64_t fingerprint = 0;
  // Each bound dimension, named as `input.axis`.
  std::vector<DimBinding> dims;
  // Whether it computes gradients.
  bool training = false;
  // Its format has no literals, so a weight of one number may stand for one.
  bool weights_hold_literals = false;
  std::vector<Communicator> communicators;
  // Whether read or not. Absent if the storages are all that there is.
  std::optional<std::vector<SavedWeight>> saved_weights;
  // They count as weights, though no step reads them and the weights file lacks
  // them: a multimodal model's towers.
  std::vector<SavedWeight> idle_weights;
  // Whole sentences for the user, on what its maker assumed or left out. The
  // driver reports them with the plan.
  std::vector<std::string> notes;

  Storage& storage(StorageId id) { return storages[Index(id)]; }
  const Storage& storage(StorageId id) const { return storages[Index(id)]; }

  // A contiguous tensor over the whole of a new storage. The shape's size must
  // have been checked.
  Tensor AddTensor(std::string name, DType dtype, Dims shape,
                   Space space = Space::kArena);
  VariableId AddVariable(Variable variable);
  OriginId AddOrigin(Origin origin);
};

// Ranks that share a program differ by the values of its kRankBinding
// variables.
struct Rank {
  uint32_t program = 0;
  std::vector<int64_t> bindings;
  // See Rank in plan.fbs.
  std::vector<uint32_t> groups;
  std::vector<uint32_t> coordinates;
  // Ranks of one program and one shard have the same weights. All ranks of a
  // job have one, or none does and all see the whole weights file.
  std::optional<uint32_t> shard;
};

struct Job {
  std::vector<Graph> programs;
  std::vector<Rank> ranks;
  std::vector<std::vector<uint32_t>> groups;
  std::vector<std::string> axes;
  std::vector<fb::SettingT> settings;
};

// Whether `x` is every byte of its storage, once.
bool CoversStorage(const Graph& graph, const Tensor& x);

bool CopiesOntoItself(const Node& node);
bool HasEmptyOperand(const Node& node);

// What a runtime would refuse in this node's operands or attributes.
std::optional<const char*> SignatureFault(const Node& node);

// Whether operand `input` shares bytes with a result in a way that the node's
// kernel does not allow.
bool ClobbersInput(const Node& node, size_t input);

}  // namespace memplan
